"""`astm-fast predict`."""

import csv
import json
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from astm_fast.cli.evaluate import Device
from astm_fast.cli.model_options import Imports, import_models

if TYPE_CHECKING:
    from astm_fast.data import Clip
    from astm_fast.inference import Prediction, Recognizer, Stream

LayoutName = Annotated[str | None, Option("--layout", metavar="NAME|FILE", help="The clips' skeleton.")]
Scored = Annotated[bool | None, Option(help="Whether a third channel is a confidence, if files do not say.")]
Row = dict[str, Any]


def predict(
    run: Annotated[Path, Argument(help="A run's folder, or a checkpoint.")],
    files: Annotated[
        list[Path], Argument(help="Clips or folders of clips; or - to read a frame a line, as JSON, live.")
    ],
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
    as_csv: Annotated[bool, Option("--csv", help="Print CSV.")] = False,
    top: Annotated[int, Option(min=1, metavar="K", help="How many of the likeliest classes to give.")] = 3,
    crops: Annotated[int, Option(min=1, metavar="N", help="Average this many temporal crops.")] = 1,
    timeline: Annotated[bool, Option("--timeline", help="Cut long recordings into labelled parts.")] = False,
    window: Annotated[
        int | None, Option(help="Frames in a sliding window; by default the training clips' typical length.")
    ] = None,
    hop: Annotated[int | None, Option(help="Frames between windows; by default an eighth of one.")] = None,
    together: Annotated[
        bool | None,
        Option("--together/--apart", help="In windows, label people as one scene, or each alone."),
    ] = None,
    layout: LayoutName = None,
    scored: Scored = None,
    device: Device = "cpu",
    imports: Imports = None,
) -> None:
    """Classify clips, label long recordings, or follow a live stream."""
    live = Path("-") in files
    if as_json and as_csv:
        raise ValueError("give --json or --csv, not both")
    if live and (len(files) > 1 or timeline or as_csv):
        raise ValueError("- stands alone, without other files, --timeline or --csv; it prints JSON lines")
    if (live or timeline) and crops > 1:
        raise ValueError("--crops is for whole clips; windows overlap already")
    if not (live or timeline) and (window, hop, together) != (None, None, None):
        raise ValueError("--window, --hop, --together and --apart need --timeline or -")

    from astm_fast.inference import Recognizer
    from astm_fast.layouts import get_layout

    import_models(imports)
    recognizer = Recognizer.load(run, device)
    reading: Any = {"layout": layout and get_layout(layout), "scored": scored}
    if live:
        return _follow(recognizer.stream(window, hop, together=bool(together), unknown=True, **reading), top)
    faults: list[str] = []
    clips = _read_all(recognizer, files, reading, faults)
    rows: Iterable[Row]
    if timeline:
        rows = (row for clip in clips for row in _segments(recognizer, clip, window, hop, together))
    else:
        rows = _classify(recognizer, clips, crops, top)
    printer: Callable[[Iterable[Row]], None] = (
        _print_json if as_json else _print_csv if as_csv else _print_text
    )
    printer(rows)
    if faults:
        raise ValueError(
            faults[0] if len(faults) == 1 else "\n  ".join([f"{len(faults)} bad files:", *faults])
        )


def _read_all(
    recognizer: "Recognizer", files: list[Path], reading: Row, faults: list[str]
) -> Iterator["Clip"]:
    """Each good clip, named by its path. A bad one goes into `faults`, and does not stop the rest."""
    from dataclasses import replace

    from astm_fast.data import list_clips
    from astm_fast.data.loading.sources import layout_file_near
    from astm_fast.layouts import get_layout

    @cache
    def layout_in(folder: Path) -> Any:
        return reading["layout"] or ((file := layout_file_near(folder)) and get_layout(file))

    for given in files:
        paths = list_clips(given) if given.is_dir() else [given]
        if not paths:
            faults.append(f"{given}: it holds no clips")
        for path in paths:
            try:
                yield replace(
                    recognizer.read(path, layout=layout_in(path.parent), scored=reading["scored"]),
                    name=str(path),
                )
            except ValueError as error:
                faults.append(str(error))


def _segments(
    recognizer: "Recognizer", clip: "Clip", window: int | None, hop: int | None, together: bool | None
) -> list[Row]:
    segments = recognizer.timeline(clip, window, hop, together=together)
    if not segments:
        typer.echo(f"{clip.name}: unknown throughout, so it has no segments", err=True)
    return [{"file": clip.name} | asdict(segment) for segment in segments]


def _classify(recognizer: "Recognizer", clips: Iterable["Clip"], crops: int, top: int) -> Iterator[Row]:
    for clip, prediction in recognizer.classify(clips, crops):
        recognizer.warn_if_long(clip, prediction)
        yield {"file": clip.name} | _describe(prediction, top)


def _describe(prediction: "Prediction", top: int) -> Row:
    return {
        "label": prediction.label if prediction.known else "unknown",
        "confidence": prediction.confidence,
        "top": [{"label": label, "probability": probability} for label, probability in prediction.top(top)],
        "left_out": list(prediction.left_out),
        "known": prediction.known,
        "familiarity": prediction.familiarity,
        "oddity": prediction.oddity,
    }


def _follow(stream: "Stream", top: int) -> None:
    from astm_fast.data.readers.errors import naming
    from astm_fast.inference.json_lines import follow

    answers = follow(stream, sys.stdin.buffer)
    while True:
        with naming("standard input"):
            answer = next(answers, None)
        if answer is None:
            return
        people = [{"id": person} | _describe(prediction, top) for person, prediction in answer.items()]
        typer.echo(json.dumps({"frame": stream.frames - 1, "people": people}))


def _print_json(rows: Iterable[Row]) -> None:
    typer.echo(json.dumps(list(rows), indent=2))


def _print_text(rows: Iterable[Row]) -> None:
    for row in rows:
        if "top" in row:
            answer = ", ".join(f"{it['label']} {it['probability']:.1%}" for it in row["top"])
            if not row["known"]:
                why = f" ({row['oddity']})" if row["oddity"] else ""
                answer = f"unknown{why}; the likeliest: {answer}"
            if row["left_out"]:
                answer += f" (no slot for person {', '.join(map(str, row['left_out']))})"
        else:
            who = "" if row["person"] is None else f"person {row['person']}, "
            answer = f"{who}frames {row['start']} to {row['end']}: {row['label']} {row['confidence']:.1%}"
        typer.echo(f"{row['file']}: {answer}")


def _print_csv(rows: Iterable[Row]) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    for number, row in enumerate(rows):
        row = _flat(row) if "top" in row else row
        if not number:
            writer.writerow(row)
        writer.writerow(map(_cell, row.values()))


def _flat(row: Row) -> Row:
    flat = {key: row[key] for key in ("file", "label", "confidence")}
    for rank, it in enumerate(row["top"][1:], 2):
        flat |= {f"label_{rank}": it["label"], f"confidence_{rank}": it["probability"]}
    flat["left_out"] = " ".join(map(str, row["left_out"]))
    flat |= {key: row[key] for key in ("known", "familiarity", "oddity")}
    return flat | {"likeliest": row["top"][0]["label"]}


def _cell(value: Any) -> Any:
    """A spreadsheet runs text that looks like a formula, unless an apostrophe comes first."""
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"
    return f"{value:.6f}" if isinstance(value, float) else value
