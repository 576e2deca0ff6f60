"""The one clock of files, videos and streams: frame numbers and time stamps as frames, seconds and a rate.

A stamp is believed if it rises. One that is blank, repeated or out of line says nothing, and moves no other.
"""

import math
import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime

import numpy as np

from astm_fast.data.limits import MAX_FRAMES, check_count

# The numbers below are judgements, checked on the cases in the tests.
# Numbers that step by 2 and 3 are frames, of which some were kept. Steps of 33 and 34 are milliseconds.
_MOST_SKIPPED = 3
# Up to this share of the steps may be unusually short, or unusually long, without changing the usual one.
_STRAY_STEPS = 0.05
# A clock rises more than this many times as often as it is set back.
_RISES_A_FALL = 3
# Fewer steps than this do not show which is the usual one.
_FEWEST_STEPS = 3
# A step that is longer than the usual one by so many seconds is a pause, and no part of the frame rate.
_PAUSE_SECONDS = 2
# A longer pause, in frames, is taken for a clock that was set. At 30 frames a second, an hour is longer.
_LONGEST_PAUSE = 100_000
# Frames that follow each other within this share of the mean step were held up, and then stamped in a burst.
_BURST = 1 / 4
# Up to this many times a short step is jitter. Twice is a dropped frame.
_JITTER = 1.75
# At least 3 waits, each under 300 frames, that would make 5 frames of each row, are an estimator's batches.
_FEWEST_BATCHES, _LONGEST_BATCH, _MOST_FRAMES_A_ROW = 3, 300, 5
# Seconds, milliseconds, microseconds, the ticks of Kinect and .NET, and nanoseconds.
_TIME_UNITS = (1.0, 1e-3, 1e-6, 1e-7, 1e-9)
# The frames a second of cameras, by which an unstated unit is known.
_SLOWEST, _USUAL_RATE, _FASTEST = 2, 30, 250
# A number whose marks could divide thousands, and any number with a mark.
GROUPED, _MARKED = re.compile(r"[1-9]\d{0,2}([.,]\d{3})+"), re.compile(r"\d*([.,]\d+)+")
# Spaces and apostrophes only ever group digits, stand before a unit, or keep a spreadsheet's cell as text.
_SPACERS = re.compile(r"^'|(?<=\d)[ '\u2019](?=\d{3}(?!\d)|s$)")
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

    A dropped frame leaves a gap, and times never reorder or merge frames: [0, 1, 1, 3, 6] gives
    [0, 1, 2, 3, 6].
    """
    steady = _steady_periods(times)
    if not len(steady):
        return np.arange(len(times))
    # Rounded stamps step by two lengths, such as 31 and 47 ms on Windows, and only their mean is right.
    rows, period = _believed(times), steady.mean()
    counts, gaps = np.diff(rows), np.diff(times[rows])
    periods = gaps / counts
    # The frames of a burst are those that the wait before it seems to lack.
    waits = np.flatnonzero(~_are_bursts(periods))
    held_up = np.diff(waits, append=len(gaps)) - 1
    dropped = np.round(gaps[waits] / period) - counts[waits] - held_up
    # Jitter lengthens steps as much as it shortens others, so only a step beyond its reach lacks a frame.
    jitter = period - np.quantile(steady, _STRAY_STEPS)
    is_long = periods[waits] - period > max(period / 2, 2 * jitter)
    is_gap = is_long & (dropped > 0) & (dropped < _LONGEST_PAUSE)
    steps = np.ones(len(times))
    steps[rows[waits[is_gap] + 1]] += dropped[is_gap]
    short = np.where(steps <= _LONGEST_BATCH, steps, 1)
    if (short > 1).sum() >= _FEWEST_BATCHES and short.mean() > _MOST_FRAMES_A_ROW:
        return np.arange(len(times))
    return steps.cumsum().astype(np.int64) - 1


def usual_period(times: np.ndarray) -> float | None:
    """The step between `times` where no frame was dropped, in their unit, or None if they do not show it."""
    periods = _steady_periods(times)
    return float(periods.mean()) if len(periods) else None


def _steady_periods(times: np.ndarray) -> np.ndarray:
    """The steps of a frame that are neither in a burst nor over a dropped frame."""
    rows = _believed(times)
    if len(rows) <= _FEWEST_STEPS:
        return times[:0]
    periods = np.diff(times[rows]) / np.diff(rows)
    periods = np.sort(periods[(periods > 0) & ~_are_bursts(periods)])
    # Jitter makes the smallest step too small, so the lower quartile stands for the short ones.
    return np.asarray(periods[periods < _JITTER * periods[(len(periods) - 1) // 4]])


def frame_rate(seconds: np.ndarray, frames: np.ndarray | None = None) -> float | None:
    """Frames a second, pauses aside, or None if the stamps do not rise.

    Args:
        seconds: time stamps, with NaN for a blank one.
        frames: the rising index of each stamp's frame. By default `index_times` finds them.

    Example:
        >>> frame_rate(np.array([0, 0.5, 1, 2, 60, 60.5]))
        2.0
    """
    rows = _believed(seconds)
    if len(rows) < 2:
        return None
    counts = np.diff((index_times(seconds) if frames is None else frames)[rows])
    periods = np.diff(seconds[rows]) / counts
    running = _are_running(periods, counts)
    # A camera that stalls once has not slowed down, so the longest step counts as the second longest.
    periods = periods[running].clip(max=np.sort(periods[running])[-2:][0])
    return float(1 / np.average(periods, weights=counts[running]))


def frame_times(seconds: np.ndarray, fps: float) -> np.ndarray:
    """Each frame's time, rising, from a stamp or NaN for each frame and their `frame_rate`.

    A frame without a believed stamp follows the one before it. Where the clock was set, time goes on.
    """
    known = _believed(seconds)
    counts, gaps = np.diff(known), np.diff(seconds[known])
    periods = np.append(np.where(_are_running(gaps / counts, counts), gaps / counts, 1 / fps), 1 / fps)
    was_set = (gaps <= 0) | (gaps * fps - counts > _LONGEST_PAUSE)
    starts = seconds[known] + np.append(0, np.where(was_set, counts / fps - gaps, 0).cumsum())
    frames = np.arange(len(seconds))
    last = (np.searchsorted(known, frames, side="right") - 1).clip(min=0)
    return starts[last] + (frames - known[last]) * np.where(frames < known[0], 1 / fps, periods[last])


def _believed(times: np.ndarray) -> np.ndarray:
    """The indices of the stamps that tell the time. There are none if the stamps do not mostly rise."""
    rows = np.flatnonzero(np.isfinite(times))
    # A coarse clock is right when it ticks, which it need not have done for the first frame.
    ticks = np.diff(times[rows], prepend=np.nan) != 0
    if ticks.sum() > 2 and not ticks[1]:
        ticks[0] = False
    rows = rows[ticks]
    gaps = np.diff(times[rows])
    if (gaps > 0).sum() <= _RISES_A_FALL * (gaps < 0).sum():
        return rows[:0]
    padded = np.concatenate([[-np.inf], times[rows], [np.inf]])
    before, own, after = padded[:-2], padded[1:-1], padded[2:]
    return rows[(before >= after) | ((before < own) & (own < after))]


def _are_bursts(periods: np.ndarray) -> np.ndarray:
    forward = np.sort(periods[periods > 0])
    mean = forward.clip(max=forward[int((1 - _STRAY_STEPS) * (len(forward) - 1))]).mean()
    return np.asarray((periods > 0) & (periods < _BURST * mean))


def _are_running(periods: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Which steps, of `counts` frames that last `periods` seconds each, are neither a pause nor backwards."""
    usual = np.quantile(periods[periods > 0], 0.5, method="lower")
    return np.asarray((periods > 0) & ((periods - usual) * counts < _PAUSE_SECONDS))


def choose_time_unit(period: float, usual: float | None = None) -> float | None:
    """The seconds in a unit of times that step by `period`: the unit that gives a camera's rate, if any."""
    fitting = [unit for unit in _TIME_UNITS if 1 / _FASTEST <= period * unit <= 1 / _SLOWEST]
    if usual in fitting:
        return usual
    return min(fitting, key=lambda unit: abs(math.log(period * unit * _USUAL_RATE)), default=None)


def parse_times(stamps: Sequence[object]) -> np.ndarray | None:
    """Numbers, clock times or dates as numbers, and NaN for the rest; or None if half are NaN."""
    if all(isinstance(stamp, str) for stamp in stamps):
        stamps = cells = without_thousands(list(map(str, stamps)))
        marked = [cell for cell in cells if not cell.isdecimal()]
        if all(map(GROUPED.fullmatch, filter(None, marked))) and any(len(cell) == 3 for cell in cells):
            stamps = [re.sub("[.,]", "", cell) for cell in cells]  # after 960 comes 1,000
    times = np.array([_parse_time(stamp) for stamp in stamps])
    return times if 2 * np.isfinite(times).sum() > len(times) else None


def without_thousands(cells: Sequence[str]) -> list[str]:
    """A column's times without marks between thousands, as far as the column shows which those are.

    Example:
        >>> without_thousands(["2.5", "1,300", "1 400"])
        ['2.5', '1300', '1400']
    """
    cells = [_SPACERS.sub("", unicodedata.normalize("NFKC", cell)) for cell in cells]
    for cell in filter(_MARKED.fullmatch, cells):
        first, *later = re.findall("[.,]", cell)
        if later or not GROUPED.fullmatch(cell):
            mark = first if later else ".,".replace(first, "")
            grouped = re.compile(rf"[1-9]\d{{0,2}}([{mark}]\d{{3}})+([^{mark}\d]\d+)?s?")
            return [cell.replace(mark, "") if grouped.fullmatch(cell) else cell for cell in cells]
    return cells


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
