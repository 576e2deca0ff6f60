"""Finding one person's actions as frames come in. A timeline and a live stream both do it this way."""

from collections.abc import Sequence

import numpy as np

from astm_fast.data.actions import PHASES
from astm_fast.inference.durations import DurationDecoder
from astm_fast.inference.segments import Event, Segmenter
from astm_fast.runs.windows import SlidingWindows, Vote, Window


class ActionFinder:
    """For one track, from frame `first` on. It keeps only the votes of frames that are not settled.

    The caller asks which windows are `due`, has them voted on, `add`s the votes, and then calls `settle`.
    """

    def __init__(self, classes: Sequence[str], sliding: SlidingWindows, first: int) -> None:
        self.first = first
        self._decoder = (
            DurationDecoder(classes, first) if sliding.durations else Segmenter(classes, sliding.rules, first)
        )
        self._sliding = sliding
        self._last_ends: list[int | None] = [None] * len(sliding.strides)
        self._votes = np.zeros((0, len(classes) * (PHASES if sliding.durations else 1) + 1))

    def follow(self, sliding: SlidingWindows) -> None:
        """Go on at another frame rate."""
        self._sliding = sliding

    def due(self, end: int, final: bool = False) -> list[Window]:
        """The new windows among the frames before `end`. If it is `final`, they reach up to it."""
        sliding, windows = self._sliding, []
        until = end if final else end - sliding.lookahead
        for i, stride in enumerate(sliding.strides):
            if ends := stride.ends(self.first, self._last_ends[i], until, final):
                self._last_ends[i] = ends[-1]
                windows += [sliding.ending_at(its_end, self.first, end, stride) for its_end in ends]
        if windows:
            self._make_room(end)
        return windows

    def add(self, window: Window, vote: Vote | None) -> None:
        start, end = (edge - self._decoder.frames for edge in (window.start, window.end))
        if vote is not None and end > 0:
            self._votes[max(start, 0) : end] += window.weight * vote.scores[max(-start, 0) :]

    def settle(self, final: bool = False, until: int | None = None) -> list[Event]:
        """Decide the frames whose delay is over or, if it is `final`, all.

        If only some of the due windows have been added, `until` is the end of the last main one.
        """
        if (voted := until or self._last_ends[0]) is None:
            return []
        waiting = 0 if final else self._sliding.delay - self._sliding.lookahead
        count = voted - waiting - self._decoder.frames
        if count <= 0 and not final:
            return []
        first = self._decoder.frames
        votes = self._votes[: voted - first]
        events = self._decoder.read(votes / votes.sum(axis=1, keepdims=True), count, self._sliding, final)
        self._votes = self._votes[self._decoder.frames - first :]
        return events

    def _make_room(self, end: int) -> None:
        """A frame that gets no vote is background."""
        new = np.zeros((end - self._decoder.frames - len(self._votes), self._votes.shape[1]))
        new[:, -1] = np.finfo(float).tiny
        self._votes = np.concatenate([self._votes, new])
