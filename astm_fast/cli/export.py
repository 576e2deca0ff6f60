"""`astm-fast export`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from astm_fast.cli.model_options import Imports, import_models


def export(
    run: Annotated[Path, Argument(help="A run's folder, or a checkpoint.")],
    out: Annotated[Path, Option("--out", metavar="FILE", help="A .onnx file, or .pt2 for torch.export.")],
    frames: Annotated[
        int | None,
        Option(help="Fix the length. By default it is free for clips, and the run's own for windows."),
    ] = None,
    people: Annotated[int | None, Option(help="People in a clip; by default the model's slots.")] = None,
    imports: Imports = None,
) -> None:
    """Write a run as one graph, from raw points to probabilities, and check it."""
    from astm_fast.export import export as write
    from astm_fast.export import input_shape
    from astm_fast.inference import Recognizer

    import_models(imports)
    recognizer = Recognizer.load(run)
    typer.echo("Tracing the graph; a large model or ensemble takes minutes.", err=True)
    error = write(recognizer, out, frames, people)
    shape = input_shape(recognizer, frames, people)
    per_frame = [shape[2]] if recognizer.checkpoint.framing else []
    answers = ["batch", *per_frame, len(recognizer.checkpoint.classes)]
    given, returned = (", ".join(map(str, sizes)) for sizes in (shape, answers))
    typer.echo(f"{out}: points ({given}) -> probabilities ({returned})")
    typer.echo(f"Checked on generated clips: its probabilities are within {error:.1g} of the run's.")
