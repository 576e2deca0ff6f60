"""What `astm-fast predict --explain` does: draw why a clip, or each action of a recording, got its class."""

import importlib
import importlib.util
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from astm_fast import NEEDS_FULL_PACKAGE
from astm_fast.cli.rows import Row
from astm_fast.files import write_atomically

if TYPE_CHECKING:
    from astm_fast.data import Clip
    from astm_fast.inference import Explanation, Recognizer

ExplainOption = Annotated[
    Path | None, Option(metavar="FILE", help="Write a GIF of the joints and frames that decided the class.")
]
AgainstOption = Annotated[
    str | None, Option(metavar="CLASS", help="With --explain, the other class; by default the runner-up.")
]

# The runtime has `predict`, but cannot draw. So this is imported by name, and only when it is asked for.
_DRAWING = "astm_fast.report"
# A GIF of more would be too long to watch.
_MOST_ACTIONS = 10


def check_explain_flags(out: Path | None, against: str | None, files: list[Path], live: bool) -> None:
    """Before anything is read."""
    if out is None:
        if against is not None:
            raise ValueError("--against needs --explain")
        return
    if live or len(files) != 1:
        raise ValueError("--explain draws one clip or recording; give a single file")
    if out.suffix.lower() != ".gif":
        raise ValueError(f"{out}: the name after --explain must end in .gif")
    if not importlib.util.find_spec(_DRAWING):
        raise ValueError(f"--explain {NEEDS_FULL_PACKAGE}. `Recognizer.explain` gives the numbers here too")


def only_clip(clips: Iterable["Clip"], given: Path) -> list["Clip"]:
    """The one clip that `given` holds, or none if it is a bad file."""
    if len(found := list(islice(clips, 2))) > 1:
        raise ValueError(f"{given}: it holds several clips, and --explain draws one")
    return found


def draw_explanation(
    run: Path,
    recognizer: "Recognizer",
    clips: Iterable["Clip"],
    rows: Iterable[Row],
    against: str | None,
    out: Path,
) -> None:
    """`rows` are what was printed for the only one of the `clips`: its class, or its actions."""
    from astm_fast.inference import Segment

    (clip,), rows, report = clips, list(rows), importlib.import_module(_DRAWING)
    explanations = []
    for row in rows:
        if "top" in row:
            explanations.append(recognizer.explain(clip, against, label=row["top"][0]["label"]))
        elif row["label"] != against and len(explanations) < _MOST_ACTIONS:
            action = Segment(row["start"], row["end"], row["label"], person=row["person"])
            explanations.append(recognizer.explain(clip, against, action=action))
    if not explanations:
        raise ValueError(f"{clip.name}: there is no action to explain, so {out} is not written")
    for explanation in explanations:
        typer.echo(_in_words(explanation), err=True)

    examples = None
    try:
        examples = list(map(report.TrainingExamples(run, recognizer).nearest, explanations))
    except (ValueError, OSError) as error:
        typer.echo(f"No training example is drawn: {error}", err=True)
    up, fps = recognizer.preprocessing.up, clip.fps or recognizer.checkpoint.frame_rate
    gif = report.explanation_gif(explanations, examples, up=up, fps=fps)
    out.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(out, gif)
    some = f", of {len(explanations)} of the {len(rows)} actions" if len(explanations) < len(rows) else ""
    typer.echo(f"Explanation: {out}{some}", err=True)


def _in_words(explanation: "Explanation") -> str:
    joints = ", ".join(f"{name} {loss:+.1f}" for name, loss in explanation.top())
    frame, loss = explanation.frame_numbers[explanation.peak], explanation.frames[explanation.peak]
    moment = f"around frame {frame} {loss:+.1f}" if round(loss, 1) > 0 else "no single moment"
    return f"{explanation.label} leads {explanation.against} by {explanation.lead:.1f}: {joints}; {moment}"
