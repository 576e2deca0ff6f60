"""`astm-fast report`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument

from astm_fast.cli.model_options import Device, Imports, import_models


def report(
    run: Annotated[Path, Argument(help="A run's folder.")],
    data: Annotated[
        Path | None, Argument(help="Labelled clips or recordings; by default the run's own.")
    ] = None,
    device: Device = "auto",
    imports: Imports = None,
) -> None:
    """Write report.html into a run: curves, mistakes or timelines, robustness and learned graphs."""
    from astm_fast.report import write_report

    import_models(imports)
    typer.echo(f"Report: {write_report(run, data, device=device)}")
