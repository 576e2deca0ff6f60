"""Feeding a stream from JSON lines, one frame a line, as a pose estimator prints them."""

import json
from collections import deque
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import numpy as np

from astm_fast.data.readers.errors import naming
from astm_fast.data.readers.json_files import Frame, parse_frame
from astm_fast.data.readers.keys import with_role
from astm_fast.data.readers.timing import choose_time_unit, index_times, parse_times
from astm_fast.inference.stream import LivePrediction, Stream

_ID_KEYS = ("id", "track_id")
# The frame rate is judged from so many lines.
_RECENT = 32
# So many gaps between time stamps tell seconds from milliseconds.
_STAMPS_FOR_UNIT = 3


def follow(
    stream: Stream, lines: Iterable[bytes], fps: float | None = None
) -> Iterator[dict[Hashable, LivePrediction]]:
    """What `stream.push` answers to each line that is not blank, before the next line is read.

    Frames that the lines' numbers or times pass over are pushed as empty ones, and their events join the
    line's. `fps` is the rate of the frames that the lines number, and replaces their time stamps.
    """
    recent: deque[float] = deque(maxlen=_RECENT)
    timer = _Timer(fps)
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        with naming(f"line {number}"):
            content = _decode(line)
            frame = parse_frame(content)
            ids = _track_ids(frame, content)
            earlier = []
            for _ in range(_dropped_frames(_stamp(content, "frame", "time"), recent)):
                stream.push(None)
                earlier += stream.events
            answer = stream.push(frame, ids, timer.seconds(content))
        stream.events[:0] = earlier
        yield answer


def _decode(line: bytes) -> Any:
    try:
        return json.loads(line.decode("utf-8-sig", errors="replace"))
    except json.JSONDecodeError as error:
        raise ValueError(
            f"not JSON: {error.msg} at column {error.pos + 1}; expected a frame a line"
        ) from None


def _stamp(content: Any, *roles: str) -> float | None:
    if not isinstance(content, dict):
        return None
    stamps = [content[key] for role in roles for key in with_role(role, content)]
    times = parse_times(stamps[:1]) if stamps else None
    return None if times is None else float(times[0])


def _dropped_frames(stamp: float | None, recent: deque[float]) -> int:
    """How many frames are missing before the line with this number or time, which joins the `recent` ones."""
    if stamp is None:
        recent.clear()
        return 0
    recent.append(stamp)
    frames = index_times(np.array(recent))
    return int(frames[-1] - frames[-2]) - 1 if len(frames) > 1 else 0


class _Timer:
    """Each line's seconds since the first: from its number if `fps` is stated, else from its time."""

    def __init__(self, fps: float | None) -> None:
        self._role = "frame" if fps else "time"
        self._unit = 1 / fps if fps else None
        self._first: float | None = None
        self._stamps = 0

    def seconds(self, content: Any) -> float | None:
        if (stamp := _stamp(content, self._role)) is None:
            return None
        if self._first is None:
            self._first = stamp
        if self._unit is None and self._stamps >= _STAMPS_FOR_UNIT and stamp > self._first:
            self._unit = choose_time_unit((stamp - self._first) / self._stamps)
        self._stamps += 1
        return self._unit and (stamp - self._first) * self._unit


def _track_ids(frame: Frame | None, content: Any) -> list[Hashable] | None:
    """The people's ids, if the frame gives any. One that the line has as a number stays a number."""
    if frame is None or frame.ids is None:
        return None
    if not all(frame.ids):
        raise ValueError("each person needs an `id`, or none does")
    people = content.get("people", [content]) if isinstance(content, dict) else content
    given = [person.get(key) for person in people if isinstance(person, dict) for key in _ID_KEYS]
    numbers = {str(it): it for it in given if isinstance(it, int | float)}
    return [numbers.get(it, it) for it in frame.ids]
