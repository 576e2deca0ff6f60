"""Feeding a stream from JSON lines, one frame a line, as a pose estimator prints them."""

import json
import reprlib
from collections import deque
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import numpy as np

from astm_fast.data.readers.errors import naming
from astm_fast.data.readers.json_files import FRAME_KEYS, TIME_KEYS, parse_frame
from astm_fast.data.readers.timing import index_times, parse_times
from astm_fast.inference.stream import LivePrediction, Stream

_ID_KEYS = ("id", "track_id")
# The frame rate is judged from so many lines.
_RECENT = 32


def follow(stream: Stream, lines: Iterable[bytes]) -> Iterator[dict[Hashable, LivePrediction]]:
    """What `stream.push` answers to each line that is not blank, before the next line is read.

    Frames that the lines' numbers or times pass over are pushed as empty ones.
    """
    times: deque[float] = deque(maxlen=_RECENT)
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        with naming(f"line {number}"):
            content = _decode(line)
            frame, ids = parse_frame(content), _track_ids(content)
            for _ in range(_dropped_frames(content, times)):
                stream.push(None)
            answer = stream.push(frame, ids)
        yield answer


def _decode(line: bytes) -> Any:
    try:
        return json.loads(line.decode("utf-8-sig", errors="replace"))
    except json.JSONDecodeError as error:
        raise ValueError(
            f"not JSON: {error.msg} at column {error.pos + 1}; expected a frame a line"
        ) from None


def _dropped_frames(content: Any, times: deque[float]) -> int:
    """How many frames are missing before this line. Its number or time joins the recent `times`."""
    stamps = (
        [content[key] for key in FRAME_KEYS + TIME_KEYS if key in content]
        if isinstance(content, dict)
        else []
    )
    time = parse_times(stamps[:1]) if stamps else None
    if time is None:
        times.clear()
        return 0
    times.append(time[0])
    frames = index_times(np.array(times))
    return int(frames[-1] - frames[-2]) - 1 if len(frames) > 1 else 0


def _track_ids(content: Any) -> list[Hashable] | None:
    """The ids of the people that `parse_frame` finds, if the frame gives any."""
    people = content.get("people", [content]) if isinstance(content, dict) else content
    named = [person for person in people or () if _id(person) is not None]
    if not named:
        return None
    ids = [_id(person) for person in people if parse_frame([person]) is not None]
    if odd := [it for it in ids if not isinstance(it, int | float | str)]:
        raise ValueError(f"each person needs an `id`, a number or a string; found {reprlib.repr(odd[0])}")
    return ids


def _id(person: Any) -> Any:
    # A joint can have an `id` too.
    if not isinstance(person, dict) or "x" in person or "X" in person:
        return None
    return next((person[key] for key in _ID_KEYS if key in person), None)
