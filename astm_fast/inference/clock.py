"""The time of a stream's frames, from their time stamps or else from a frame rate."""

import math
from collections import deque
from numbers import Real

import numpy as np

from astm_fast.data.readers.timing import frame_rate

# These numbers are judgements. The rate is that of the last stamps, some 8 s at 30 frames a second.
_KEPT_STAMPS = 256
# It is measured after every so many stamps, and replaces the last one if it differs by this share.
_MEASURED_EVERY, _TOLERANCE = 8, 0.1
# No camera gives fewer frames a second, or more.
_SLOWEST, _FASTEST = 0.5, 1000


class Clock:
    """`fps` is the stated rate, or None, until time stamps show another."""

    def __init__(self, fps: float | None) -> None:
        self.fps = fps
        self._stamps: deque[tuple[int, float]] = deque(maxlen=_KEPT_STAMPS)
        self._count = 0

    def note(self, frame: int, seconds: float) -> None:
        """Take a frame's time stamp. A repeated one, as a coarse clock gives, says nothing."""
        if self._stamps and seconds == self._stamps[-1][1]:
            return
        self._stamps.append((frame, float(seconds)))
        self._count += 1
        if self._count % _MEASURED_EVERY == 0:
            frames, times = np.array(self._stamps).T
            fps = frame_rate(times, frames) or 0
            if _SLOWEST <= fps <= _FASTEST and abs((self.fps or 0) / fps - 1) > _TOLERANCE:
                self.fps = fps

    def skipped(self, frame: int, seconds: float) -> float:
        """How many frames this stamp passes over, beyond those that have come since the last."""
        if not self._stamps or not self.fps:
            return 0
        last_frame, last_seconds = self._stamps[-1]
        return (seconds - last_seconds) * self.fps - (frame - last_frame)

    def seconds(self, frame: int) -> float | None:
        """When a frame starts, by the stamps around it or else by the rate."""
        if not self._stamps:
            return frame / self.fps if self.fps else None
        frames, times = np.array(self._stamps).T
        beyond = frame - np.clip(frame, frames[0], frames[-1])
        return float(np.interp(frame, frames, times) + (beyond / self.fps if self.fps else 0))


def check_seconds(seconds: object) -> None:
    if seconds is not None and not (isinstance(seconds, Real) and math.isfinite(seconds)):
        raise ValueError(f"seconds must be a finite number, not {seconds!r}")
