"""Tables of actions, tables of cut clips' labels, and Audacity's labels."""

import re
from collections.abc import Iterator
from pathlib import Path

from astm_fast.data.readers.annotation_formats.common import Context, Head
from astm_fast.data.readers.annotations import (
    Annotation,
    find_columns,
    named_columns,
    parse_seconds,
    read_annotations,
    read_table,
)

# A table with one of these holds a model's answers, as those that `predict` writes do.
_PREDICTION_COLUMNS = {"confidence", "probability"}
_CLIP_COLUMNS = {"group": "group", "split": "split subset"}
# Audacity always writes decimals. A third such number would make the line a point in space.
_AUDACITY_LINE = re.compile(r"\d+[.,]\d+\t\d+[.,]\d+(\t(?!-?\d+[.,]\d+\s*$)[^\t]*)?\t*")


def _header_roles(head: Head) -> frozenset[str]:
    """Those of the first line that names a file and a label, unless it heads keypoints or predictions."""
    for titles in head.titles:
        if titles.roles >= {"file", "label"}:
            is_other = titles.has_coordinates or titles.names & _PREDICTION_COLUMNS
            return titles.roles if head.vouched or not is_other else frozenset()
    return frozenset()


def is_action_table(head: Head) -> bool:
    return _header_roles(head) >= {"start", "end"}


def read_action_table(path: Path, _: Context) -> list[Annotation]:
    return read_annotations(path)


def is_label_table(head: Head) -> bool:
    roles = _header_roles(head)
    return bool(roles) and roles.isdisjoint({"start", "end"})


def read_label_table(path: Path, _: Context) -> Iterator[Annotation]:
    """A label without times holds for the whole file."""
    table = read_table(
        path, lambda header: find_columns(header) | named_columns(header, _CLIP_COLUMNS), ["file", "label"]
    )
    has_groups = any(row.get("group") for row in table.rows.values())
    for line, row in table.rows.items():
        for role in ("file", "group") if has_groups and row["label"] else ("file",):
            if not row[role]:
                raise ValueError(f"line {line} has no {role}")
        group, split = row.get("group", ""), row.get("split", "")
        yield Annotation(line, row["file"], None, None, row["label"], group=group, split=split)


def _is_frequency_range(line: str) -> bool:
    """Audacity puts one below a label that was drawn on a spectrogram."""
    return line.startswith("\\")


def is_audacity(head: Head) -> bool:
    lines = [line for line in head.lines if not _is_frequency_range(line)]
    labels = [line for line in lines if _AUDACITY_LINE.fullmatch(line)]
    return 2 * len(labels) > len(lines) and any(line.split()[2:] for line in labels)


def read_audacity(path: Path, _: Context) -> Iterator[Annotation]:
    for number, line in enumerate(path.read_text("utf-8-sig").splitlines(), 1):
        if line.strip() and not _is_frequency_range(line):
            start, end, label = f"{line}\t\t".split("\t", 2)
            times = parse_seconds(start.strip(), number, "start"), parse_seconds(end.strip(), number, "end")
            yield Annotation(number, path.name, *times, label, unit="seconds")
