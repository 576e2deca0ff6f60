"""The windows that slide over a recording, and the rules that turn their votes into actions."""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from astm_fast.data.array_ops import Array, namespace
from astm_fast.runs.prediction import Prediction

# A window in which someone is seen in less than this share of the frames is not classified. A judgement.
LEAST_SEEN = 0.25


class Rules(NamedTuple):
    """When an action starts and ends; see `inference.segments.Segmenter`."""

    shortest: int = 1
    bridge: int = 0
    confidence: float = 0.0


class Durations(NamedTuple):
    """How long actions last; see `inference.durations`.

    Each class has its `typical` frames, and `spread` is the deviation of the logarithms of the lengths from
    those. `window` is the run's own, which bounds the `edge_frames`.
    """

    typical: tuple[float, ...]
    spread: float
    window: float


class Window(NamedTuple):
    """Frames from `start` up to `end`. The repair also reads the `before` and `after` frames around them.

    With its `weight`, every stride has the same say in a frame.
    """

    start: int
    end: int
    before: int = 0
    after: int = 0
    weight: float = 1.0

    @property
    def length(self) -> int:
        return self.end - self.start

    @property
    def context(self) -> slice:
        """All the frames that are read."""
        return slice(self.start - self.before, self.end + self.after)


class Vote(NamedTuple):
    """What a window says: `scores` (frames, actions * phases + 1), with the background last, and tapered.

    `prediction` is of the whole window or, with a class for each frame, of its newest frames.
    """

    scores: np.ndarray
    prediction: Prediction


class Stride(NamedTuple):
    """A window of `length` frames every `hop` frames. The first ends after `wait` frames."""

    length: int
    hop: int
    wait: int

    def ends(self, first: int, previous: int | None, until: int, final: bool) -> list[int]:
        """The ends after the `previous` one, for frames from `first` to `until`. A `final` one is that."""
        ends = list(
            range(first + self.wait if previous is None else previous + self.hop, until + 1, self.hop)
        )
        if final and until != (ends[-1] if ends else previous):
            ends.append(until)
        return ends


@dataclass(frozen=True)
class SlidingWindows:
    """Every number counts the frames of the recording at hand.

    Attributes:
        strides: the main one comes first.
        delay: how long a frame waits for later ones before it is decided.
        absence: a longer one ends a person's action.
        smoothing: each window's probabilities are averaged over so many.
        margin: the repair reads so many on either side of a window, as far as they have come.
        fps: the recording's rate, if it states one.
        durations: those of a run that knows its actions' phases.
        patience: with those, how much longer than the delay a doubtful start may wait.
        loops: a model of cut clips sees each window so many times in a row.
    """

    strides: tuple[Stride, ...]
    delay: int
    absence: int
    rules: Rules
    smoothing: int = 1
    margin: int = 0
    fps: float | None = None
    durations: Durations | None = None
    patience: int = 0
    loops: int = 1

    @property
    def window(self) -> int:
        return self.strides[0].length

    @property
    def hop(self) -> int:
        return self.strides[0].hop

    @property
    def longest(self) -> int:
        return max(stride.length for stride in self.strides)

    @property
    def lookahead(self) -> int:
        """A frame has all its votes one window later. Any more delay lets windows wait for their margin."""
        return min(self.margin, max(self.delay - self.longest, 0))

    def ending_at(self, end: int, first: int, last: int, stride: Stride | None = None) -> Window:
        """The window that ends at `end`, among the frames from `first` up to `last`."""
        length, hop, _ = stride or self.strides[0]
        start = max(end - length, first)
        return Window(start, end, min(self.margin, start - first), min(self.margin, last - end), hop / length)


def by_class(probabilities: Array, actions: int) -> Array:
    """From the probabilities of the phases (..., actions * phases + 1) to the classes' (..., actions + 1)."""
    phases = probabilities[..., :-1].reshape(*probabilities.shape[:-1], actions, -1)
    return namespace(probabilities).concatenate([phases.sum(-1), probabilities[..., -1:]], axis=-1)


@lru_cache(maxsize=16)
def spreading(steps: int, frames: int, smoothing: int) -> np.ndarray:
    """The matrix (frames, steps) from a model's steps to a window's frames: linear, then a running mean."""
    places = np.linspace(0, steps - 1, frames)
    linear = (1 - np.abs(places[:, None] - np.arange(steps))).clip(min=0)
    sums = np.concatenate([np.zeros((1, steps)), linear.cumsum(axis=0)])
    first = np.arange(frames) - smoothing // 2
    starts, ends = first.clip(min=0), (first + smoothing).clip(max=frames)
    return ((sums[ends] - sums[starts]) / (ends - starts)[:, None]).astype(np.float32)


@lru_cache(maxsize=16)
def taper(frames: int) -> np.ndarray:
    """The weight (frames, 1) of a window's vote on each frame: it has seen least around its ends."""
    return np.hanning(frames + 2)[1:-1, None]
