"""One person's repetitions, from their poses. Files and live streams differ only in how long they wait."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, replace

import numpy as np

from astm_fast.layouts import Layout
from astm_fast.repetitions.chains import Chains, Link
from astm_fast.repetitions.cycles import LONGEST_SECONDS, Cycles, find_cycles
from astm_fast.repetitions.postures import MEDIAN_DELAY, Postures

# The rate that is assumed where none is known. It only bounds how short and how long a repetition can be.
USUAL_FPS = 30.0
# A repetition is nearly back at this share of its way out. A cosine then needs a sixth as long again.
_NEARLY_BACK, _REST_OF_THE_WAY = 0.05, 1 / 6
# Missed repetitions are looked for so many of a cycle's lengths before it, must go out and back by this share
# of its way, and are smoothed over this share of its length. On half of the RepCount recordings, 2 to 8
# lengths and 0.4 to 0.6 of the way do about as well.
_LOOK_BACK, _LEAST_WAY, _SMOOTHING = 4, 0.5, 0.25
# So many poses, frames of stretches and cycles are worked on at a time, to stay in the processor's cache.
_POSES_AT_ONCE, _FRAMES_AT_ONCE, _CYCLES_AT_ONCE = 2048, 256, 64


@dataclass(frozen=True)
class Repetition:
    """One movement out and back, in the frames from `start` up to, but without, `end`.

    Attributes:
        count: its place among this person's repetitions, from 1.
        start_seconds, end_seconds: None if no frame rate is known.
        distance: how far the joint that moved most had gone at the turning point, in body sizes. A body's
            size is the diagonal of the box around its joints at the start, so about its height.
        person: an index in a recording, or a track id in a stream. `person_id` is what a file calls them.
        label, confidence: a run's answer for these frames, if one was given. The label may be "unknown".
        frame: in a stream, the frame that brought the news.

    Example:
        >>> from astm_fast import find_repetitions
        >>> last = find_repetitions("squats.npy", fps=30)[-1]
        >>> last.count, round(last.end_seconds), round(last.distance, 1)
        (5, 7, 0.2)
    """

    count: int
    start: int
    end: int
    start_seconds: float | None = None
    end_seconds: float | None = None
    distance: float = 0.0
    person: Hashable = 0
    person_id: str | None = None
    label: str | None = None
    confidence: float | None = None
    frame: int | None = None


class RepetitionFinder:
    """Takes one person's `main_joints` (T, V, dims), from frame `first` on, in pieces of any length.

    `add` returns the repetitions that have become final, which is sooner if `live`, and `close` the rest.
    `fps` may be changed at any time.
    """

    def __init__(self, layout: Layout | None, fps: float | None, live: bool, first: int = 0) -> None:
        self.fps, self.count = fps or USUAL_FPS, 0
        self._layout, self._live, self._first, self._last_end = layout, live, first, 0
        self._state: tuple[Postures, Chains] | None = None

    @property
    def history(self) -> int:
        """How many frames are kept live: two of the longest cycles, as the first may wait for the second."""
        return math.ceil(3 * LONGEST_SECONDS * self.fps)

    def add(self, poses: np.ndarray) -> list[Repetition]:
        if not self._state:
            unseen = int(np.append(np.isnan(poses[..., 0]).all(axis=1), False).argmin())
            self._first, poses = self._first + unseen, poses[unseen:]
            if not len(poses):
                return []
            postures = Postures(poses[0], self._layout)
            self._state = postures, Chains(2 * postures.width, self._live)
        postures, found = self._state[0], []
        for first in range(0, len(poses), _POSES_AT_ONCE):
            before = postures.end
            keep = self.history if self._live else before
            postures.add(poses[first : first + _POSES_AT_ONCE], self.fps, keep)
            for after in range(before, postures.end, _FRAMES_AT_ONCE):
                found += self._advance(*self._state, after, min(after + _FRAMES_AT_ONCE, postures.end))
        return found

    def close(self) -> list[Repetition]:
        if not self._state:
            return []
        postures, before = self._state[0], self._state[0].end
        postures.flush(self.fps)
        return self._advance(*self._state, before, postures.end, final=True)

    def _advance(
        self, postures: Postures, chains: Chains, after: int, until: int, final: bool = False
    ) -> list[Repetition]:
        cycles = find_cycles(postures, after, until, self.fps, final)
        links: list[Link] = []
        for row in range(0, len(cycles.starts), _CYCLES_AT_ONCE):
            chains.forget(after - self.history / 2)
            links += chains.add(Cycles(*(field[row : row + _CYCLES_AT_ONCE] for field in cycles)))
        links += chains.decide(math.inf if final else until)
        found = []
        for link in links:
            # A doubtful cycle can wait for a second one until its own frames are gone.
            if max(link.start, 0) >= postures.start:
                while missed := self._missed_before(postures, link):
                    found.append(self._measure(postures, missed))
                found.append(self._measure(postures, link))
        return found

    def _missed_before(self, postures: Postures, link: Link) -> Link | None:
        """The earliest uncounted movement like `link` in the pause before it.

        A cut, a slip of the estimator or a shift of the body spoils a cycle's fit. But once `link` has shown
        the exercise's direction, all other movement can be ignored.
        """
        length = link.end - link.start
        first = max(link.start - _LOOK_BACK * length, self._last_end, postures.start)
        if link.start - first < length / 2:
            return None
        frames, last = round(_SMOOTHING * length), min(link.end, postures.end)
        way_out = -postures.along(link.direction[: postures.width], first, last, frames)
        first += frames // 2
        own = link.start - first
        turn = _first_turn(way_out[: own + length // 4], _LEAST_WAY * np.ptp(way_out[own:]))
        if turn is None or turn >= own:
            return None
        turn += first
        return replace(link, start=turn - length // 2, end=min(turn + length // 2, link.start + length // 8))

    def _measure(self, postures: Postures, link: Link) -> Repetition:
        """A cycle's ends lie on a coarse grid, so they are found again, outwards from its turning point."""
        length, known = link.end - link.start, min(link.decided, postures.end)
        last = min(link.end + length // 8, known)
        first = min(max(link.start - length // 8, self._last_end, postures.start), last - 1)
        way_out = -postures.along(link.direction[: postures.width], first, last)
        middle = min(max(link.start + length // 4 - first, 0), len(way_out) - 1)
        top = way_out[middle : middle + length // 2]
        turn = middle + int(np.isclose(top, top.max()).argmax())  # lost frames tie, but for rounding
        before, after = _way_back(way_out[turn::-1], length), _way_back(way_out[turn:], length)
        turn += first
        start, end = max(turn - before, first), min(turn + after + 1, last)
        self.count, self._last_end = self.count + 1, end
        return Repetition(
            self.count,
            self._first + max(start - MEDIAN_DELAY, 0),
            self._first + max(end - MEDIAN_DELAY, 1),
            distance=postures.distance(start, turn),
            frame=self._first + known - 1 if self._live else None,
        )


def _first_turn(way_out: np.ndarray, height: float) -> int | None:
    """Where `way_out` first turns after a rise and before a fall, each of more than `height`."""
    has_risen = np.logical_or.accumulate(way_out - np.minimum.accumulate(way_out) > height)
    tops = np.maximum.accumulate(np.where(has_risen, way_out, -np.inf))
    has_fallen = tops - way_out > height
    return int(tops[: has_fallen.argmax()].argmax()) if has_fallen.any() else None


def _way_back(way_out: np.ndarray, length: int) -> int:
    """After how many frames `way_out`, which begins at the turning point of a cycle, is back at rest."""
    rest = way_out.min()
    frames = int((way_out <= rest + _NEARLY_BACK * (way_out[0] - rest)).argmax())
    return frames + round(min(frames, length / 2) * _REST_OF_THE_WAY)
