"""Formats with a line for each frame: MS-TCN's labels, and SimBA's and daart's columns of 0 and 1."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import dropwhile
from pathlib import Path

from astm_fast.data.limits import MAX_FRAMES, check_count
from astm_fast.data.readers import simba
from astm_fast.data.readers.annotation_formats.common import Context, Head, cells_of, separator_of
from astm_fast.data.readers.annotations import Annotation, plain_name
from astm_fast.data.readers.keys import with_role
from astm_fast.data.readers.text_files import holds_numbers

_FLAG = re.compile(r"[01]([.,]0*)?")
_ROLES_IN_CLIPS = ("frame", "time", "person", "label", "video")
# SimBA's own features that can be all 0 and 1: counts of doubtful parts, and those of regions of interest.
_SIMBA_FEATURE = re.compile(r"(?i)low_prob_detections.*|.* (in zone|facing)")

_Rows = Iterator[tuple[int, list[str]]]


def _runs(file: str, frames: Iterable[tuple[int, list[str]]]) -> Iterator[Annotation]:
    """From each frame's line and labels. The last row has no label, and spans all the frames."""
    running: dict[str, tuple[int, int]] = {}
    count = line = 0
    for line, labels in frames:
        now = {label: running.pop(label, (line, count)) for label in dict.fromkeys(labels)}
        for label, (first, start) in running.items():
            yield Annotation(first, file, start, count, label, unit="rows")
        running, count = now, count + 1
        check_count(count, MAX_FRAMES, "frames")
    for label, (first, start) in running.items():
        yield Annotation(first, file, start, count, label, unit="rows")
    yield Annotation(line, file, 0, count, "", unit="rows")


def is_ms_tcn(head: Head) -> bool:
    return plain_name(head.path.absolute().parent.name) == "groundtruth" and not holds_numbers(str(head.path))


def read_ms_tcn(path: Path, _: Context) -> Iterator[Annotation]:
    lines = enumerate(path.read_text("utf-8-sig").rstrip().splitlines(), 1)
    return _runs(path.name, ((line, text.strip().splitlines()) for line, text in lines))


def _trimmed(cells: list[str]) -> list[str]:
    """Without the empty ones at the end."""
    while cells and not cells[-1].strip():
        cells.pop()
    return cells


def _top(head: Head) -> list[list[str]]:
    """The header and the first rows. Titles above the header are narrower."""
    rows = [_trimmed(cells_of(line, _separator(head))) for line in head.lines]
    widest = max(map(len, rows), default=0)
    return list(dropwhile(lambda row: len(row) < widest, rows))


def _separator(head: Head) -> str:
    return separator_of(head.lines[len(head.lines) // 2])


def _rows(path: Path) -> _Rows:
    """The lines and cells of the header and of the rows below it, which all have its width."""
    head = Head(path)
    width = len(_top(head)[0])
    with path.open(encoding="utf-8-sig", newline="") as file:
        reader = csv.reader(file, delimiter=_separator(head))
        for row in dropwhile(lambda row: len(row) < width, filter(None, map(_trimmed, reader))):
            if len(row) != width:
                raise ValueError(f"line {reader.line_num} has {len(row)} columns, and the header {width}")
            yield reader.line_num, row


def _in_step(rows: _Rows) -> _Rows:
    """Rows are taken in their order, so one that is missing or out of place would move the later labels."""
    previous = step = None
    for line, row in rows:
        number = int(row[0]) if row[0].strip().isdecimal() else None
        if number is not None and previous is not None:
            step = step or number - previous
            if step <= 0 or number != previous + step:
                raise ValueError(
                    f"line {line}: frame {number} follows {previous}; give every frame, in order"
                )
        previous = number
        yield line, row


def _flagged(rows: _Rows, first: int) -> Iterator[tuple[int, list[str]]]:
    """Each row's line, and the names of those columns from `first` on in which it has a 1."""
    names = next(rows)[1][first:]
    for line, row in rows:
        flags = dict(zip(names, map(str.strip, row[first:]), strict=True))
        if odd := [name for name, flag in flags.items() if not _FLAG.fullmatch(flag)]:
            raise ValueError(f"line {line}: {odd[0]} is neither 0 nor 1")
        yield line, [name for name, flag in flags.items() if flag.startswith("1")]


def is_one_hot(head: Head) -> bool:
    """Most rows decide, so that a bad one is named when the file is read."""
    if not head.titles or head.titles[-1].has_coordinates:
        return False
    names, *rows = _top(head)
    flagged = sum(all(map(_FLAG.fullmatch, row[1:])) for row in rows)
    return len(names) > 1 and plain_name(names[0]) in ("", "frame") and 2 * flagged > len(rows)


def read_one_hot(path: Path, _: Context) -> Iterator[Annotation]:
    return _runs(path.stem.removesuffix("_labels"), _flagged(_in_step(_rows(path)), 1))


def _first_behaviour(names: list[str], rows: Iterable[list[str]]) -> int:
    """Behaviours are the last columns that hold only 0 and 1. Those with a probability are predictions."""
    first, known = 3 * len(simba.body_parts(names)) + 1, set(names)
    facts = {name for role in _ROLES_IN_CLIPS for name in with_role(role, names[first:])}
    for i, name in enumerate(names[first:], first):
        if name in facts or _SIMBA_FEATURE.fullmatch(name) or f"Probability_{name}" in known:
            first = i + 1
    for row in rows:  # an empty cell is a fault in a behaviour, and no sign of a feature
        others = (i for i in reversed(range(first, len(row))) if not _FLAG.fullmatch(row[i].strip() or "0"))
        first = next(others, first - 1) + 1
    return first


def is_simba(head: Head) -> bool:
    if not head.titles or not any(name.endswith("p") for name in head.titles[-1].names):
        return False
    names, *rows = _top(head)
    return bool(rows and simba.body_parts(names)) and _first_behaviour(names, rows) < len(names)


def read_simba(path: Path, _: Context) -> Iterator[Annotation]:
    rows = (row for _, row in _rows(path))
    names = next(rows)
    if (first := _first_behaviour(names, rows)) == len(names):
        raise ValueError(f"its last column, {names[-1]}, starts as a behaviour but is not all 0 and 1")
    return _runs(path.name, _flagged(_rows(path), first))
