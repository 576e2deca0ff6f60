"""Feeding a stream from JSON lines, one frame a line, as a pose estimator prints them."""

import json
from collections import deque
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, Protocol, TypeVar

import numpy as np

from astm_fast.data.readers.errors import naming
from astm_fast.data.readers.json_files import parse_frame
from astm_fast.data.readers.keys import stated_time_unit, with_role
from astm_fast.data.readers.raw_clip import Frame
from astm_fast.data.readers.timing import choose_time_unit, index_times, parse_times, usual_period

_ID_KEYS = ("id", "track_id")
# Dropped frames and the unit of time are judged from so many lines: 4 s at 30 frames a second, in which
# even a clock of whole seconds shows its steps.
_RECENT = 128

Answer_co = TypeVar("Answer_co", covariant=True)


class Follower(Protocol[Answer_co]):
    """What takes a frame at a time: a `Stream`, or a counter of repetitions."""

    events: list[Any]

    def push(
        self, frame_points: Any, track_ids: Iterable[Hashable] | None = None, seconds: float | None = None
    ) -> Answer_co: ...

    def close(self) -> list[Any]: ...


def follow(
    stream: Follower[Answer_co], lines: Iterable[bytes], fps: float | None = None
) -> Iterator[Answer_co]:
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
            for _ in range(_dropped_frames(content, recent)):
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


def _stamp(content: Any, *roles: str) -> tuple[str, float] | None:
    """The key and the value of a line's number or time."""
    keys = [key for role in roles for key in with_role(role, content)] if isinstance(content, dict) else []
    times = parse_times([content[keys[0]]]) if keys else None
    return None if times is None else (keys[0], float(times[0]))


def _dropped_frames(content: Any, recent: deque[float]) -> int:
    """How many frames are missing before this line, whose number or time joins the `recent` ones."""
    stamp = _stamp(content, "frame", "time")
    recent.append(stamp[1] if stamp else np.nan)
    frames = index_times(np.array(recent))
    return int(frames[-1] - frames[-2]) - 1 if len(frames) > 1 else 0


class _Timer:
    """Each line's seconds since the first: from its number if `fps` is stated, else from its time."""

    def __init__(self, fps: float | None) -> None:
        self._role = "frame" if fps else "time"
        self._stated = 1 / fps if fps else None
        self._guessed: float | None = None
        self._first_stamps: list[float] = []

    def seconds(self, content: Any) -> float | None:
        if not (found := _stamp(content, self._role)):
            return None
        key, stamp = found
        self._stated = self._stated or stated_time_unit(key, content[key])
        if len(self._first_stamps) < _RECENT:
            self._first_stamps.append(stamp)
            if not self._stated:
                self._guess_unit(key)
        unit = self._stated or self._guessed
        return unit and (stamp - self._first_stamps[0]) * unit

    def _guess_unit(self, key: str) -> None:
        """As for a file, and anew with each line. The later half counts, as the first may come far apart."""
        stamps = np.array(self._first_stamps)
        if period := usual_period(stamps[len(stamps) // 2 :]) or usual_period(stamps):
            self._guessed = choose_time_unit(period)
            if not self._guessed and len(self._first_stamps) == _RECENT:
                raise ValueError(
                    f"`{key}` steps by {period:g}, which does not show its unit; "
                    "name it `seconds`, `time_ms` or `frame`"
                )


def _track_ids(frame: Frame | None, content: Any) -> list[Hashable] | None:
    """The people's ids, if the frame gives any. One that the line has as a number stays a number."""
    if frame is None or frame.ids is None:
        return None
    if not all(frame.ids):
        raise ValueError("each person needs an `id`, or none does")
    people = content.get("people", [content]) if isinstance(content, dict) else content
    given = [person.get(key) for person in people if isinstance(person, dict) for key in _ID_KEYS]
    numbers = {str(value): value for value in given if isinstance(value, int | float)}
    return [numbers.get(text, text) for text in frame.ids]
