"""`astm-fast demo`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from astm_fast.cli.train import Overwrite, Report, train_and_report

_OWN_FOLDER = Path("runs/demo")


def demo(
    out: Annotated[Path, Option("--out", metavar="RUN", help="The run's folder.")] = _OWN_FOLDER,
    epochs: Annotated[int, Option(help="Passes over the training clips.")] = 10,
    overwrite: Overwrite = False,
    report: Report = True,
) -> None:
    """Train and score a small model on built-in synthetic skeletons."""
    from astm_fast.training.datasets import SYNTHETIC
    from astm_fast.training.runs import Run

    typer.echo(
        "These clips are synthetic, animated by formulas. Their score says nothing about real recordings."
    )
    # An earlier demo takes seconds to make again, so in its own folder it is replaced without asking.
    overwrite = overwrite or (out == _OWN_FOLDER and Run(out).exists() and Run(out).record()["synthetic"])
    train_and_report(SYNTHETIC, out, report, preset="shallow", epochs=epochs, overwrite=overwrite)
