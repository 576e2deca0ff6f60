"""BORIS's exports: aggregated events, with a row for each action, and tabular ones, with START and STOP."""

import re
from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import accumulate
from pathlib import Path

from astm_fast.data.classes import class_key
from astm_fast.data.readers.annotation_formats.common import Context, Head, cells_of
from astm_fast.data.readers.annotations import (
    Annotation,
    named_columns,
    parse_seconds,
    person_id,
    read_table,
    subjects_share_a_file,
)

# Each role's plain names, in versions 7 and 8.
_COLUMNS = {
    "observation": "observationid",
    "file": "mediafilename mediafilepath mediafile",
    "playlist": "source",
    "lengths": "mediadurations",
    "total": "totallength",
    "offset": "timeoffsets",
    "fps": "fps fpsframes",
    "subject": "subject",
    "label": "behavior",
    "status": "status behaviortype",
    "start": "starts time",
    "end": "stops",
}
# A recording may be so many seconds shorter or longer than its video; a judgement.
_LENGTH_TOLERANCE = 0.5

_Rows = dict[int, dict[str, str]]


def is_boris(head: Head) -> bool:
    return any(
        names >= {"subject", "behavior"}
        and names & {"observationid", "mediafilepath"}
        and names & {"status", "behaviortype"}
        and names & {"starts", "time"}
        for names, _, _ in head.titles
    )


def read_boris(path: Path, context: Context) -> Iterator[Annotation]:
    needed = ["file", "subject", "label", "status", "start"]
    rows = read_table(path, partial(named_columns, names=_COLUMNS), needed).rows
    preamble = [cells_of(line) for line in Head(path).lines if line.lower().startswith("time offset")]
    offsets = {row.get("offset", "") for row in rows.values()} | {"".join(row[1:2]) for row in preamble}
    if any(re.search("[1-9]", offset) for offset in offsets):
        raise ValueError("an observation has a time offset; set it to 0 in BORIS, and export again")
    has_people = subjects_share_a_file(rows)
    observations: dict[str, _Rows] = defaultdict(dict)
    for line, row in rows.items():
        observations[row.get("observation", "")][line] = row
    for own in observations.values():
        events = sorted(_events(own), key=lambda event: event[1])
        first = own[events[0][0]]
        fps = next(iter(_numbers(first.get("fps", ""))), None) or None
        videos, starts = _playlist([own[line] for line, _, _ in events], events[0][0], fps, context)
        for line, start, end in events:
            label, person = own[line]["label"], person_id(own[line]["subject"]) if has_people else ""
            for video, *times in _divide(start, end, starts):
                yield Annotation(line, videos[video], times[0], times[1], label, person, "seconds", fps=fps)


def _events(rows: _Rows) -> Iterator[tuple[int, float, float]]:
    """Each event's line, start and end, on the observation's clock."""
    running: dict[tuple[str, str], deque[int]] = defaultdict(deque)
    times = {line: parse_seconds(row["start"], line, "the time") for line, row in rows.items()}
    for line in sorted(rows, key=times.__getitem__):
        row, status = rows[line], rows[line]["status"].upper()
        begun = running[row["subject"], class_key(row["label"])]
        if status == "POINT":
            yield line, times[line], times[line]
        elif "end" in row:
            yield line, times[line], parse_seconds(row["end"], line, "the stop")
        elif status == "START":
            begun.append(line)
        elif status == "STOP" and begun:
            yield begun[0], times[begun.popleft()], times[line]
        else:
            raise ValueError(f"line {line}: {row['status']!r} of {row['label']!r} follows no START")
    if unpaired := [line for lines in running.values() for line in lines]:
        raise ValueError(f"line {min(unpaired)}: this START has no STOP; fix the unpaired events in BORIS")


def _first_player(cell: str) -> list[str]:
    """From `player #1:a.mp4;b.mp4|player #2:c.mp4`, or from these videos' lengths or rates."""
    return re.sub(r"(?i)^player #1: *", "", cell.partition("|")[0]).split(";")


def _numbers(cell: str) -> list[float]:
    with suppress(ValueError):  # BORIS writes NA for what it does not know
        return [parse_seconds(number, 0, "") for number in _first_player(cell)]
    return []


def _playlist(
    rows: list[dict[str, str]], line: int, fps: float | None, context: Context
) -> tuple[list[str], list[float]]:
    """The videos that an observation plays in a row, and when each starts. `rows` are in order of time."""
    videos, lengths = _first_player(rows[0].get("playlist", "")), _numbers(rows[0].get("lengths", ""))
    if not all(videos) or len(videos) != len(lengths):  # version 7 states only the sum of the lengths
        videos, lengths = list(dict.fromkeys(row["file"] for row in rows)), []
    if not lengths and (len(videos) > 1 or rows[0].get("total")):
        total = parse_seconds(rows[0].get("total", ""), line, "the total length")
        try:
            lengths = [context.seconds_of(video, fps) for video in videos]
        except ValueError:
            if len(videos) > 1:
                raise
            lengths = [total]  # whoever matches the rows with the recordings says what is wrong
        # Even a single video may have had others before it, on which nothing was marked.
        if abs(sum(lengths) - total) > _LENGTH_TOLERANCE * len(videos):
            raise ValueError(
                f"line {line}: the observation lasts {total:g} s and its {len(videos)} recordings with "
                f"events {sum(lengths):g} s, so it is open when each starts; export it with BORIS 8 or later"
            )
    return videos, list(accumulate(lengths[:-1], initial=0.0))


def _divide(start: float, end: float, starts: list[float]) -> Iterator[tuple[int, float, float]]:
    """Each video that an event touches, with its start and end there."""
    video = bisect_right(starts, start) - 1
    while video + 1 < len(starts) and end > starts[video + 1]:
        yield video, start - starts[video], starts[video + 1] - starts[video]
        video, start = video + 1, starts[video + 1]
    yield video, start - starts[video], end - starts[video]
