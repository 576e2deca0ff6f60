"""Frame numbers and time stamps as evenly spaced frames, so that a dropped frame leaves a gap."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime

import numpy as np

from astm_fast.data.limits import MAX_FRAMES, check_count

# Numbers that step by 2 and 3 are frames, of which some were kept. Steps of 33 and 34 are milliseconds.
_MOST_SKIPPED = 3
# A shorter step than the usual one is a stray if no more than this share of the steps is that short.
_STRAY_STEPS = 0.05
# A longer pause, in frames, is taken for a clock that was set. At 30 frames a second, an hour is longer.
_LONGEST_PAUSE = 100_000
# A longer pause, in frames, is no part of the stamps' rhythm.
_LONGEST_BEAT = 300
# Frames that follow each other within this share of the mean gap were held up, and then stamped in a burst.
_BURST = 1 / 4
# Pause after pause, with this many frames for each that is there, is a stamp's rhythm and not a camera's.
_MANY_PAUSES, _MOST_FRAMES_A_ROW = 3, 5
# Seconds, milliseconds, microseconds, the ticks of Kinect and .NET, and nanoseconds.
_TIME_UNITS = (1.0, 1e-3, 1e-6, 1e-7, 1e-9)
_SLOWEST, _USUAL_RATE, _FASTEST = 2, 30, 250
# Hours, minutes, seconds and their fraction, within any form of date.
_TIME_OF_DAY = re.compile(r"(?<![\d.])(\d{1,2})([:.])(\d\d)\2(\d\d)(?:[.:](\d+))?(?!\d)")


def index_frames(numbers: np.ndarray) -> np.ndarray:
    """A file's frame numbers as indices from 0."""
    distinct, frames = np.unique(numbers, return_inverse=True)
    gaps = np.diff(distinct)
    # A file with every fifth frame has no gaps. With few frames, a missing one is the likelier reading.
    step = np.quantile(gaps, _STRAY_STEPS, method="lower") if len(gaps) > 2 or (gaps % 1).any() else 1
    if 1 < step <= _MOST_SKIPPED and not (gaps % 1).any() and (gaps % step).any():
        step = 1
    positions = np.append(0, np.round(gaps / step).clip(min=1).cumsum())
    check_count(positions[-1] + 1, MAX_FRAMES, "frames")
    return positions.astype(np.int64)[frames]


def index_times(times: np.ndarray) -> np.ndarray:
    """The frame index from 0 of each of a recording's times, which are in any unit.

    The times never reorder or merge frames. They count only if they mostly rise, and tell all frames apart.
    A frame whose time is NaN lies right between its neighbours.
    """
    gaps = np.diff(times)
    if len(gaps) < 3 or not gaps.all() or (gaps > 0).sum() <= 3 * (gaps < 0).sum():
        return np.arange(len(times))
    forward = np.sort(gaps[gaps > 0])
    mean = forward.clip(max=np.quantile(forward, 0.95, method="lower")).mean()
    forward = forward[forward >= _BURST * mean]
    # The usual gap where no frame was dropped. Jitter makes the smallest one too small.
    usual = forward[forward < 1.75 * forward[(len(forward) - 1) // 4]]
    period = usual[len(usual) // 2]
    # The frames of a burst are those that the wait before it seems to lack.
    waits = np.flatnonzero(~((gaps > 0) & (gaps < _BURST * mean)))
    held_up = np.diff(waits, append=len(gaps)) - 1
    steps = np.ones(len(gaps))
    steps[waits] = np.round(gaps[waits] / period) - held_up
    steps = np.where((steps >= 1) & (steps <= _LONGEST_PAUSE), steps, 1)
    beats = np.where(steps <= _LONGEST_BEAT, steps, 1)
    if (beats > 1).sum() >= _MANY_PAUSES and beats.mean() > _MOST_FRAMES_A_ROW:
        return np.arange(len(times))
    positions = np.append(0, steps.cumsum())
    check_count(positions[-1] + 1, MAX_FRAMES, "frames")
    return positions.astype(np.int64)


def choose_time_unit(period: float, usual: float | None = None) -> float | None:
    """The seconds in a unit of times that step by `period`: the unit that gives a camera's rate, if any."""
    fitting = [unit for unit in _TIME_UNITS if 1 / _FASTEST <= period * unit <= 1 / _SLOWEST]
    if usual in fitting:
        return usual
    return min(fitting, key=lambda unit: abs(math.log(period * unit * _USUAL_RATE)), default=None)


def even_times(times: np.ndarray) -> np.ndarray | None:
    """Each frame's time, rising, or None if these are no clock. A clock may have been set, or be coarse."""
    gaps = np.diff(times)
    if (gaps > 0).sum() <= 3 * (gaps < 0).sum():
        return None
    regular = (gaps >= 0) & (gaps <= _LONGEST_BEAT * np.quantile(gaps[gaps > 0], 0.75, method="lower"))
    period = gaps[regular].mean()
    steps = np.where(regular & gaps.all(), gaps, period)
    return times[0] + np.append(0, steps.cumsum())


def parse_times(stamps: Sequence[object]) -> np.ndarray | None:
    """Numbers, clock times or dates as numbers, and NaN for the rest; or None if half are NaN."""
    times = np.array([_parse_time(stamp) for stamp in stamps])
    return times if 2 * np.isfinite(times).sum() > len(times) else None


def _parse_time(stamp: object) -> float:
    if isinstance(stamp, float):
        return stamp if math.isfinite(stamp) else math.nan
    for parse in (float, _clock_seconds, _date_seconds, _time_of_day) if stamp is not None else ():
        with suppress(ValueError, OverflowError):
            time = parse(str(stamp).replace(",", "."))
            return time if math.isfinite(time) else math.nan
    return math.nan


def _clock_seconds(stamp: str) -> float:
    return sum(float(part) * 60**place for place, part in enumerate(reversed(stamp.split(":"))))


def _date_seconds(stamp: str) -> float:
    return datetime.fromisoformat(stamp.replace("Z", "+00:00")).timestamp()


def _time_of_day(stamp: str) -> float:
    """The clock time in a date of any form, whose day and month are left unread."""
    if not (found := _TIME_OF_DAY.findall(stamp)):
        raise ValueError(f"no time of day in {stamp!r}")
    hours, _, minutes, seconds, fraction = found[-1]
    return _clock_seconds(f"{hours}:{minutes}:{seconds}.{fraction}")
