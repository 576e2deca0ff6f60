"""From each frame's class probabilities to actions with a start and an end."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

import numpy as np

from astm_fast.runs.windows import Rules, SlidingWindows


@dataclass(frozen=True)
class Segment:
    """An action in a recording, as `Recognizer.timeline` finds it.

    Attributes:
        start, end: its frames, from `start` up to, but without, `end`. A timeline has the file's own numbers.
        label, confidence: its class, and the mean probability of that class over these frames.
        person: an index in the recording, or None if people were labelled together.
        start_seconds, end_seconds: None if no frame rate is known.
        person_id: what the file calls the person, if anything.

    Example:
        >>> from astm_fast import Recognizer
        >>> wave, kick = Recognizer.load("run").timeline("session.npy", fps=30)
        >>> wave.label, wave.person, wave.end_seconds <= kick.start_seconds
        ('wave', 0, True)
    """

    start: int
    end: int
    label: str
    confidence: float = 1.0
    person: int | None = None
    start_seconds: float | None = None
    end_seconds: float | None = None
    person_id: str | None = None


@dataclass(frozen=True)
class Event:
    """News of an action in a `Stream`. Each action is reported once as started, and later once as ended.

    Attributes:
        kind: "started" or "ended".
        label, confidence: its class, and the mean probability of that class since `start`.
        start, end: its frames, counted from the stream's first. `end` is None until it has ended.
        person: a track id, or None if people are labelled together.
        frame: the frame that brought the news.
        start_seconds, end_seconds: None if no frame rate is known.

    Example:
        >>> from astm_fast import Recognizer
        >>> stream, events = Recognizer.load("run").stream(), []
        >>> for points in np.load("session.npy"):
        ...     answers = stream.push(points)
        ...     events += stream.events
        >>> [(event.label, event.kind) for event in events + stream.close()]
        [('wave', 'started'), ('wave', 'ended'), ('kick', 'started'), ('kick', 'ended')]
    """

    kind: Literal["started", "ended"]
    label: str
    confidence: float
    start: int
    end: int | None = None
    person: Hashable = None
    frame: int = 0
    start_seconds: float | None = None
    end_seconds: float | None = None


@dataclass
class _Run:
    """Frames in which one class is the likeliest. `total` sums each class's probability over them."""

    column: int
    start: int
    end: int
    total: np.ndarray

    def extend(self, later: "_Run") -> None:
        self.end = later.end
        self.total = self.total + later.total


class Segmenter:
    """Finds actions in frames that come in pieces of any size, and keeps none of them.

    An action starts once its class has been the likeliest for `shortest` frames in a row, or for as many more
    as its mean probability takes to reach `confidence`. It ends once another starts, or once it has not been
    the likeliest for more than `bridge` frames.
    """

    def __init__(self, classes: Sequence[str], rules: Rules, first_frame: int = 0) -> None:
        self.classes, self.rules, self.frames = classes, rules, first_frame
        self._action: _Run | None = None
        self._interruption: _Run | None = None
        self._candidate: _Run | None = None

    def read(self, probabilities: np.ndarray, ripe: int, sliding: SlidingWindows, final: bool) -> list[Event]:
        """Settle the first `ripe` of the frames that come next, and end the action if they are `final`."""
        self.rules = sliding.rules
        return self.push(probabilities[:ripe]) + (self.close() if final else [])

    def push(self, probabilities: np.ndarray) -> list[Event]:
        """Take the next frames (T, classes + 1), whose last column is the background."""
        if probabilities.ndim != 2 or probabilities.shape[1] != len(self.classes) + 1:
            raise ValueError(
                f"expected probabilities (frames, {len(self.classes) + 1}), with the background last, "
                f"not {probabilities.shape}"
            )
        events: list[Event] = []
        best = probabilities.argmax(axis=1)
        starts = np.flatnonzero(np.diff(best, prepend=-1)).tolist()
        for start, end in pairwise([*starts, len(best)]):
            events += self._take(int(best[start]), self.frames + start, probabilities[start:end])
        self.frames += len(probabilities)
        return events

    def close(self) -> list[Event]:
        """End the action that is going on, if there is one."""
        self._candidate = None
        return list(self._end())

    def _take(self, column: int, start: int, probabilities: np.ndarray) -> Iterator[Event]:
        """Frames in all of which the class at `column` is the likeliest."""
        run = _Run(column, start, start + len(probabilities), probabilities.sum(axis=0, dtype=np.float64))
        if self._action and run.column == self._action.column:
            self._action.extend(_joined(self._interruption, run))
            self._interruption = self._candidate = None
            return
        if self._action:
            self._interruption = _joined(self._interruption, run)
            if run.end - self._action.end > self.rules.bridge:
                yield from self._end()
        continues = self._candidate is not None and self._candidate.column == run.column
        self._candidate = _joined(self._candidate if continues else None, run)
        if column < len(self.classes) and self._convinces(self._candidate, probabilities[:, column]):
            yield from self._end()
            self._action, self._candidate = self._candidate, None
            yield Event("started", *self._verdict(self._action), self._action.start)

    def _convinces(self, candidate: _Run, newest: np.ndarray) -> bool:
        """Whether it does at any of its `newest` frames, so that the size of the pieces does not matter."""
        totals = (
            candidate.total[candidate.column] - newest.sum(dtype=np.float64) + newest.cumsum(dtype=np.float64)
        )
        lengths = candidate.end - candidate.start - np.arange(len(newest))[::-1]
        return bool(((lengths >= self.rules.shortest) & (totals >= self.rules.confidence * lengths)).any())

    def _end(self) -> Iterator[Event]:
        action, self._action, self._interruption = self._action, None, None
        if action:
            yield Event("ended", *self._verdict(action), action.start, action.end)

    def _verdict(self, run: _Run) -> tuple[str, float]:
        return self.classes[run.column], float(run.total[run.column] / (run.end - run.start))


def _joined(earlier: _Run | None, later: _Run) -> _Run:
    if earlier is None:
        return _Run(later.column, later.start, later.end, later.total)
    earlier.extend(later)
    return earlier
