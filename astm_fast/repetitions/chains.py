"""Which of the overlapping cycles are repetitions: the sequence with the best score, by Viterbi's method.

A cycle scores, for each of its frames, its fit plus its likeness to those before it, less a cost. So a clean
cycle counts on its own, and a doubtful one only as part of a set. No tempo or direction is ever fixed.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from astm_fast.repetitions.cycles import Cycles

# The fit at which a person's first cycle counts. Generated noise reaches 0.55, and most single repetitions
# of Penn Action's training clips 0.65.
_FIRST_COST = 0.65
# The numbers below were chosen on half of the RepCount recordings: see benchmarks/repetitions.py.
# The fit at which a later cycle counts though it is like none before it, and the weight of likeness.
_COST, _LIKENESS_WEIGHT = 0.85, 1.7
# The share of the earlier cycles, beside the latest, in the direction that the next is compared with.
_MEMORY = 0.4
# Likeness is divided by 1 plus this for each cycle's length of a pause.
_PAUSE_COST = 0.3
# Neighbours may overlap by this share of the shorter, since their ends lie on a coarse grid.
_OVERLAP = 0.25
# Live, a cycle is final this many of its lengths after its end, which is as soon as it is known. A set has
# ended after so many lengths with no better sequence; that is a judgement.
_LIVE_PATIENCE, _SET_PATIENCE = 0.25, 1.5
# Every sequence begins with a link that ended so many frames ago, and lasted as long.
_LONG_AGO = 1e9
# Opposite movements are no worse than unrelated ones, or a change of exercise could lose a repetition.
_UNLIKE = np.zeros((), np.float32)


@dataclass(slots=True, eq=False)
class Link:
    """A cycle, as the last of the best sequence that ends with it. It was final after `decided` frames."""

    number: int
    start: int
    end: int
    direction: np.ndarray
    score: float
    previous: "Link | None"
    decided: int = 0


class Chains:
    """Takes cycles as they become known, and decides on those of the best sequence.

    If `live`, each is final soon after its end. Otherwise all wait for the end of their set, which shows
    which way is out and which is back. To wait longer would count the sets, since they repeat too.
    """

    def __init__(self, width: int, live: bool) -> None:
        self._live, self._count = live, 0
        self._best = self._counted = Link(0, 0, 0, np.zeros(width), 0.0, None)
        self._best_since, self._next_decision = 0, math.inf
        # The links that a later cycle may follow, with their scores, ends and lengths, and mean directions.
        self._links = [self._best]
        self._scores, self._spans = np.zeros(1), np.array([[-_LONG_AGO], [_LONG_AGO]])
        self._directions = np.zeros((1, width), np.float32)

    def add(self, cycles: Cycles) -> Iterator[Link]:
        """Yields those that became final before the last of `cycles` was known."""
        old, lengths = len(self._links), cycles.ends - cycles.starts
        self._spans = np.concatenate([self._spans, [cycles.ends, lengths]], axis=1)
        self._scores = scores = np.concatenate([self._scores, np.full(len(lengths), -np.inf)])
        self._directions = directions = np.concatenate([self._directions, (1 - _MEMORY) * cycles.directions])
        rows = zip(
            *(field.tolist() for field in cycles[:3]), cycles.directions, *self._gains(cycles), strict=True
        )
        for row, (start, end, known, direction, by_fit, by_likeness) in enumerate(rows, old):
            if self._next_decision < known:
                yield from self.decide(known - 1)
            totals = scores + (by_fit + by_likeness * np.maximum(directions.dot(direction), _UNLIKE))
            previous = totals.argmax()
            scores[row] = score = totals.item(previous)
            directions[row] += _MEMORY * directions[previous]
            self._count += 1
            self._links.append(Link(self._count, start, end, direction, score, self._links[previous]))
            if score > self._best.score:
                self._best, self._best_since = self._links[-1], known
                self._next_decision = self._due(self._undecided()[0] if self._live else self._best)

    def decide(self, now: float) -> Iterator[Link]:
        """Yields those that are final after `now` frames, and rules out every sequence without them."""
        if now < self._next_decision:
            return
        self._next_decision = math.inf
        for link in self._undecided():
            if now < self._due(link):
                self._next_decision = self._due(link)
                break
            link.decided, link.previous, self._counted = max(self._due(link), self._best_since), None, link
            yield link
        for row in np.flatnonzero(self._scores > -np.inf).tolist():
            ancestor: Link | None = self._links[row]
            while ancestor and ancestor.number > self._counted.number:
                ancestor = ancestor.previous
            if ancestor is not self._counted:
                self._scores[row] = -np.inf

    def forget(self, before: float) -> None:
        """Of the cycles that ended before this frame, only the best can still be followed."""
        recent = self._spans[0] >= before
        recent[np.where(recent, -np.inf, self._scores).argmax()] = True
        kept = np.flatnonzero(recent & (self._scores > -np.inf))
        self._links = [self._links[row] for row in kept.tolist()]
        self._scores, self._spans = self._scores[kept], self._spans[:, kept]
        self._directions = self._directions[kept]

    def _gains(self, cycles: Cycles) -> tuple[np.ndarray, np.ndarray]:
        """What each cycle (rows) adds after each link (columns) by its fit, and for each unit of likeness."""
        origin = cycles.starts[0]  # float32 is quicker, and exact near here
        ends, lengths = (self._spans - [[origin], [0]]).astype(np.float32)
        own = (cycles.ends - cycles.starts).astype(np.float32)[:, None]
        pause = (cycles.starts - origin).astype(np.float32)[:, None] - ends
        new_frames, shorter = own + np.minimum(pause, 0), np.minimum(own, lengths)
        pause /= shorter
        by_fit = new_frames * (
            cycles.fits[:, None] - np.where(lengths == _LONG_AGO, _FIRST_COST, _COST).astype(np.float32)
        )
        by_fit[pause < -_OVERLAP] = -np.inf
        same_tempo = shorter / own * np.exp(-np.square(np.log(own) - np.log(lengths)))
        return by_fit, _LIKENESS_WEIGHT * new_frames * same_tempo / (1 + _PAUSE_COST * np.abs(pause))

    def _undecided(self) -> list[Link]:
        links, link = [], self._best
        while link.previous:
            links.append(link)
            link = link.previous
        return links[::-1]

    def _due(self, link: Link) -> int:
        link, patience = (link, _LIVE_PATIENCE) if self._live else (self._best, _SET_PATIENCE)
        return math.ceil(link.end + patience * (link.end - link.start))
