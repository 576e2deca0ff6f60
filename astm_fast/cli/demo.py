"""`astm-fast demo`."""

import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from astm_fast.cli.rows import action_text
from astm_fast.cli.train import Overwrite, Report, train_and_report

_OWN_FOLDER = Path("runs/demo")
# The puppet's actions differ so plainly that a small model learns them in seconds.
_QUICK: dict[str, Any] = {"widths": (32, 32), "window": 96, "frames": 16}


def demo(
    out: Annotated[Path, Option("--out", metavar="RUN", help="The run's folder.")] = _OWN_FOLDER,
    epochs: Annotated[int, Option(help="Passes over the training clips.")] = 10,
    overwrite: Overwrite = False,
    report: Report = True,
) -> None:
    """Train and score a small model on built-in synthetic skeletons, then find actions in a recording."""
    from astm_fast.data.datasets import SYNTHETIC
    from astm_fast.training.runs import Run

    typer.echo(
        "These clips are synthetic, animated by formulas. Their score says nothing about real recordings."
    )
    # An earlier demo takes seconds to make again, so in its own folder it is replaced without asking.
    overwrite = overwrite or (out == _OWN_FOLDER and Run(out).exists() and Run(out).record()["synthetic"])
    train_and_report(SYNTHETIC, out, report, preset="shallow", epochs=epochs, overwrite=overwrite)
    _find_actions(epochs)


def _find_actions(epochs: int) -> None:
    from astm_fast.data.synthetic import synthetic_recordings
    from astm_fast.inference import Recognizer
    from astm_fast.training import train

    store = synthetic_recordings(train=6, test=1)
    typer.echo("\nTraining a class for each frame on 6 uncut synthetic recordings ...")
    with tempfile.TemporaryDirectory() as folder:
        recognizer = Recognizer.load(train(store, folder, quiet=True, epochs=epochs, **_QUICK))
    assert store.annotations
    true = store.annotations[-1].actions
    typer.echo(f"Found in a seventh, which has {len(true)} actions:")
    for found in recognizer.timeline(store[len(store) - 1]):
        nearest = max(true, key=lambda action: min(action.end, found.end) - max(action.start, found.start))
        line = action_text(asdict(found) | {"person": None})
        typer.echo(f"  {line:<58} true: {nearest.label}, {nearest.start} to {nearest.end}")
