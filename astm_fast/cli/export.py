"""`astm-fast export`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from astm_fast.cli.model_options import Imports, PictureOption, import_models, parse_picture


def export(
    run: Annotated[Path, Argument(help="A run's folder, or a checkpoint.")],
    out: Annotated[
        Path, Option("--out", metavar="FILE", help="A .astm or .onnx file, or .pt2 for torch.export.")
    ],
    frames: Annotated[
        int | None,
        Option(help="Fix a graph's length. By default it is free for clips, and the run's own for windows."),
    ] = None,
    people: Annotated[
        int | None, Option(help="People in a graph's clip; by default the model's slots.")
    ] = None,
    network_only: Annotated[
        bool,
        Option(
            "--network-only", help="Write a graph of the models alone, with fixed shapes, for accelerators."
        ),
    ] = False,
    fps: Annotated[
        float | None, Option(help="The rate of a graph's clips; by default as in training.")
    ] = None,
    picture: PictureOption = None,
    precision: Annotated[
        str, Option(metavar="fp32|int8", help="int8 makes an .astm file quicker, and a quarter of the size.")
    ] = "fp32",
    imports: Imports = None,
) -> None:
    """Write a run as one file for the runtime, or as a graph for other runtimes, and check it."""
    from astm_fast.export.writing import write_export
    from astm_fast.inference import Recognizer
    from astm_fast.runs.exported import is_export

    import_models(imports)
    recognizer = Recognizer.load(run)
    if not is_export(out):
        typer.echo("Tracing the graph; a large model or ensemble takes minutes.", err=True)
    exported = write_export(
        recognizer, out, frames, people, network_only, fps, parse_picture(picture), precision
    )
    typer.echo(f"{out}: {exported.signature or f'{len(exported.content) / 1e6:.1f} MB'}")
    if out.suffix.lower() == ".onnx":
        typer.echo(f"{out}.json: its class names and other metadata")
    typer.echo(f"Checked on generated clips: its answers are within {exported.difference:.1g} of the run's.")
