"""The answers of `astm-fast predict`, a row for each clip, action or class, as text, JSON or CSV."""

import csv
import json
import math
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import typer

if TYPE_CHECKING:
    from astm_fast.inference import Prediction

Row = dict[str, Any]
TOTAL_FIELDS = ("file", "label", "count", "frames", "seconds")


def describe(prediction: "Prediction", top: int) -> Row:
    return {
        "label": prediction.label if prediction.known else "unknown",
        "confidence": prediction.confidence,
        "top": [{"label": label, "probability": probability} for label, probability in prediction.top(top)],
        "left_out": list(prediction.left_out),
        "known": prediction.known,
        "familiarity": prediction.familiarity,
        "oddity": prediction.oddity,
    }


def totals(file: str, classes: Sequence[str], actions: Sequence[Row], timed: bool) -> list[Row]:
    """A row of `TOTAL_FIELDS` for each class. The seconds are None unless the file's frames are `timed`."""
    rows = []
    for label in classes:
        own = [action for action in actions if action["label"] == label]
        frames = sum(action["end"] - action["start"] for action in own)
        seconds = math.fsum(one["end_seconds"] - one["start_seconds"] for one in own) if timed else None
        rows.append(dict(zip(TOTAL_FIELDS, (file, label, len(own), frames, seconds), strict=True)))
    return rows


def print_json(rows: Iterable[Row]) -> None:
    typer.echo(json.dumps(list(rows), indent=2))


def print_text(rows: Iterable[Row]) -> None:
    for row in rows:
        text = _prediction_text if "top" in row else _total_text if "count" in row else action_text
        typer.echo(f"{row['file']}: {text(row)}")


def print_csv(rows: Iterable[Row], header: Sequence[str] = ()) -> None:
    """Without a `header`, the first row gives it."""
    writer = csv.writer(sys.stdout, lineterminator="\n")
    if header:
        writer.writerow(header)
    for number, row in enumerate(rows):
        row = _flat(row) if "top" in row else row
        if not number and not header:
            writer.writerow(row)
        writer.writerow(map(_cell, row.values()))


def action_text(row: Row) -> str:
    """Of the fields of a `Segment`."""
    person = row["person_id"] or row["person"]
    who = "" if person is None else f"person {person}, "
    return f"{who}{span_text(row)}: {row['label']} {row['confidence']:.1%}"


def span_text(row: Row) -> str:
    when = f"frames {row['start']} to {row['end']}"
    if row["start_seconds"] is not None:
        when += f" ({row['start_seconds']:.2f} to {row['end_seconds']:.2f} s)"
    return when


def _total_text(row: Row) -> str:
    if not row["count"]:
        return f"{row['label']}: 0 times"
    times = "once" if row["count"] == 1 else f"{row['count']} times"
    seconds = "" if row["seconds"] is None else f" ({row['seconds']:.2f} s)"
    return f"{row['label']}: {times}, {row['frames']} frames{seconds}"


def _prediction_text(row: Row) -> str:
    answer = ", ".join(f"{guess['label']} {guess['probability']:.1%}" for guess in row["top"])
    if not row["known"]:
        why = f" ({row['oddity']})" if row["oddity"] else ""
        answer = f"unknown{why}; the likeliest: {answer}"
    if row["left_out"]:
        answer += f" (no slot for person {', '.join(map(str, row['left_out']))})"
    return answer


def _flat(row: Row) -> Row:
    flat = {key: row[key] for key in ("file", "label", "confidence")}
    for rank, guess in enumerate(row["top"][1:], 2):
        flat |= {f"label_{rank}": guess["label"], f"confidence_{rank}": guess["probability"]}
    flat["left_out"] = " ".join(map(str, row["left_out"]))
    flat |= {key: row[key] for key in ("known", "familiarity", "oddity")}
    return flat | {"likeliest": row["top"][0]["label"]}


def _cell(value: Any) -> Any:
    """A spreadsheet runs text that looks like a formula, unless an apostrophe comes first."""
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"
    return f"{value:.6f}" if isinstance(value, float) else value
