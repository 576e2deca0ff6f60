"""The windows that a run slides over a recording, and its rules for actions, in that recording's frames."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import NamedTuple

from astm_fast.checkpoint import Checkpoint
from astm_fast.data.limits import check_shape
from astm_fast.data.readers.errors import naming
from astm_fast.inference.prediction import at_least_one
from astm_fast.inference.segments import Rules

# A window in which someone is seen in less than this share of the frames is not classified.
LEAST_SEEN = 0.25


class Stride(NamedTuple):
    """A window of `length` frames every `hop` frames. The first ends after `wait` frames."""

    length: int
    hop: int
    wait: int


@dataclass(frozen=True)
class Sliding:
    """Every number counts frames.

    Attributes:
        strides: the main one comes first.
        delay: how long a frame collects votes from later windows.
        absence: a longer one ends a person's action.
        smoothing: each window's probabilities are averaged over so many.
    """

    strides: tuple[Stride, ...]
    delay: int
    absence: int
    rules: Rules
    smoothing: int = 1

    @property
    def window(self) -> int:
        return self.strides[0].length

    @property
    def hop(self) -> int:
        return self.strides[0].hop

    @property
    def longest(self) -> int:
        return max(stride.length for stride in self.strides)


def plan_sliding(
    checkpoint: Checkpoint,
    fps: float | None = None,
    window: int | None = None,
    hop: int | None = None,
    delay: int | None = None,
    *,
    live: bool = False,
) -> Sliding:
    """For a recording of `fps` frames a second. What is not given lasts as long as at the run's own rate.

    The feature kernel resizes every window to the model's frames, and that is all the resampling it takes.
    """
    check_fps(fps)
    pace = pace_of(checkpoint, fps)
    if window is not None:
        window = at_least_one("window", window)
    if hop is not None:
        hop = at_least_one("hop", hop)
    if delay is not None:
        delay = at_least_one("delay", delay)
    plan = _for_frames if checkpoint.framing else _for_clips
    sliding = plan(checkpoint, pace, window, hop, delay, live)
    with naming("window"):
        check_shape((1, sliding.longest, checkpoint.layout.num_joints, checkpoint.preprocessing.dims + 1))
    return sliding


def pace_of(checkpoint: Checkpoint, fps: float | None) -> float:
    """The frames at `fps` that one of the run's own lasts; 1 if either rate is unknown."""
    return fps / checkpoint.frame_rate if fps and checkpoint.frame_rate else 1.0


def check_fps(fps: object) -> None:
    if fps is not None and not (isinstance(fps, Real) and 0 < float(fps) < math.inf):
        raise ValueError(f"fps must be a number above 0, not {fps!r}")


def _for_frames(
    checkpoint: Checkpoint, pace: float, window: int | None, hop: int | None, delay: int | None, live: bool
) -> Sliding:
    """One window labels all of its frames, so two that overlap are enough, unless an answer is awaited."""
    framing = checkpoint.framing
    assert framing is not None
    window = window or _frames(framing.window * pace)
    action = min(checkpoint.typical_frames * pace, window)
    hop = hop or _frames(action / 8 if live else window / 2)
    delay, bridge = _waits(delay, round(framing.bridge * pace), _frames(action / 4) if live else None, window)
    # The model has learnt from windows that are partly empty, so a stream need not wait for a full one.
    wait = min(window, max(delay, _frames(window / 8)))
    return Sliding(
        (Stride(window, hop, wait),),
        delay,
        absence=int(action // 2),
        rules=Rules(_frames(framing.shortest * pace), bridge, framing.confidence),
        smoothing=_frames(framing.smoothing * pace),
    )


def _for_clips(
    checkpoint: Checkpoint, pace: float, window: int | None, hop: int | None, delay: int | None, live: bool
) -> Sliding:
    """A model of cut clips is sure only of a window that fits the action, so three lengths are tried."""
    window = window or _frames(checkpoint.typical_frames * pace)
    hop = hop or max(window // (8 if live else 4), 1)
    strides = [Stride(window, hop, window)]
    for length in (_frames(window / 2), 2 * window):
        strides.append(Stride(length, _frames(length * max(hop / window, 1 / 4)), length))
    shortest = _frames(window / 4)
    delay, bridge = _waits(delay, shortest - 1, _frames(window / 3) if live else None, 2 * window)
    return Sliding(tuple(strides), delay, absence=window // 2, rules=Rules(shortest, bridge))


def _waits(delay: int | None, bridge: int, prompt: int | None, longest: int) -> tuple[int, int]:
    """The delay and the bridge. `prompt` is a live stream's usual delay; a timeline waits for all windows.

    To wait whether an action resumes holds up every end, so a stream does so only if it is given longer.
    """
    if prompt is None:
        return longest, bridge
    delay = delay or prompt
    return delay, min(bridge, max(delay - prompt, 0))


def _frames(count: float) -> int:
    return max(round(count), 1)
