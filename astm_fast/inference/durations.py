"""From each frame's probabilities of the actions' phases to the likeliest sequence of whole actions.

A stretch of frames scores as an action by how much likelier its phases are than the background, in their
order, less a cost that grows as its length departs from the class's usual one. Dynamic programming finds the
stretches with the best sum, as for a semi-Markov model. So a repetition is one pass through the phases.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from astm_fast.data.actions import PHASES, edge_frames
from astm_fast.inference.segments import Event
from astm_fast.runs.windows import SlidingWindows

# The numbers below were chosen on held-out training recordings of UTKinect and RepCount.
# The cost of any action, and the weight of an unusual length, in log odds over a whole window's frames.
_ACTION_COST, _LENGTH_COST = 0.05, 0.1
# Added to each probability, so that a few frames cannot veto an action.
_FLOOR = 1e-3
# An action whose mean probability has reached this starts without waiting for more frames.
_SURE = 0.7
# Each length that is tried for an action is so many times the last. Its end is then found to the frame.
_LENGTH_STEP = 1.06
# So many windows' frames are decided at once, which bounds the memory and the error of those lengths.
_WINDOWS_AT_ONCE = 3


@dataclass
class _Action:
    """One that has started. `total` sums its probability over those of its frames that are settled."""

    column: int
    start: int
    total: float = 0.0


class DurationDecoder:
    """Finds actions in the frames from `frames` on, which it is shown anew until it has settled them.

    An action's class and start are final once it has been reported as started. That waits until it is sure,
    or over, or as old as the `patience` of the `sliding` windows, so later windows can still correct both.
    """

    def __init__(self, classes: Sequence[str], first_frame: int = 0) -> None:
        self.classes, self.frames = classes, first_frame
        self._action: _Action | None = None

    def read(self, probabilities: np.ndarray, ripe: int, sliding: SlidingWindows, final: bool) -> list[Event]:
        """News of the first `ripe` unsettled frames (T, classes * phases + 1). The rest are context."""
        first, step = self.frames, _WINDOWS_AT_ONCE * sliding.window
        events: list[Event] = []
        context = max(len(probabilities) - ripe, sliding.window)
        for until in [*range(step, ripe - sliding.window, step), ripe]:
            shown = probabilities[self.frames - first : until + context]
            events += self._decide(shown, first + until - self.frames, sliding, final and until == ripe)
        return events

    def _decide(self, shown: np.ndarray, ripe: int, sliding: SlidingWindows, final: bool) -> Iterator[Event]:
        """Frames count from the first one `shown`. Those before `settled` are not looked at again."""
        first, rules = self.frames, sliding.rules
        phases = shown[:, :-1].reshape(len(shown), len(self.classes), PHASES)
        search = _Search(phases, shown[:, -1], sliding, final, self._action)
        overdue, settled = ripe - max(sliding.patience, rules.shortest), 0
        while True:
            if not (action := self._action):
                if not (found := search.next_action(settled, ripe)):
                    settled = max(settled, overdue)
                    break
                action = _Action(found[1], first + found[0])
            start, label = action.start - first, self.classes[action.column]
            end = search.best_end(start, action.column)
            own = phases[max(start, 0) : end, action.column].sum(axis=1)
            confidence = float((action.total + own.sum()) / (min(end, len(shown)) - start))
            is_due = start + rules.shortest <= ripe and (confidence >= _SURE or start < overdue)
            if not self._action and confidence >= rules.confidence and (is_due or end <= ripe):
                self._action = action
                yield Event("started", label, confidence, action.start)
            if end > ripe:
                # One that has started keeps a window's frames, in which its end may yet be found.
                settled = max(start, 0, ripe - sliding.window) if self._action else max(settled, overdue)
                action.total += float(own[: max(settled - max(start, 0), 0)].sum())
                break
            if self._action:
                yield Event("ended", label, confidence, action.start, first + end)
            self._action, settled = None, end
        self.frames += settled


class _Search:
    """The best scores in some frames. Unless they are `final`, an action may last beyond them.

    Args:
        phases, background: the probabilities, (T, classes, phases) and (T,).
        going_on: the action that has started already, if one has.
    """

    def __init__(
        self,
        phases: np.ndarray,
        background: np.ndarray,
        sliding: SlidingWindows,
        final: bool,
        going_on: _Action | None,
    ) -> None:
        assert sliding.durations
        self._frames, self._durations, self._final = len(phases), sliding.durations, final
        self._shortest = max(sliding.rules.shortest, PHASES)
        # A phase has only its share of its class's frames, and so of the probability.
        odds = PHASES * (phases + _FLOOR) / (background[:, None, None] + _FLOOR)
        possible = (odds > 1).any(axis=(0, 2))
        if going_on:
            possible[going_on.column] = True
        self._columns = np.flatnonzero(possible)
        self._sums = np.zeros((PHASES, len(self._columns), self._frames + 1))
        self._sums[..., 1:] = np.log(odds[:, self._columns]).cumsum(axis=0).T / self._durations.window
        longest = max(self._frames + self._durations.window, *self._durations.typical)
        self._lengths = _lengths(self._shortest, 2 ** math.ceil(math.log2(longest)))
        # From each frame on: the best sum of scores, and the class of an action that begins there, or -1.
        self._best, self._begins = np.zeros(self._frames + 1), np.full(self._frames, -1)
        if len(self._columns):
            self._solve()

    def next_action(self, first: int, last: int) -> tuple[int, int] | None:
        """The start and the class of the first action that begins in these frames."""
        starts = first + np.flatnonzero(self._begins[first:last] >= 0)
        return (int(starts[0]), int(self._begins[starts[0]])) if len(starts) else None

    def best_end(self, start: int, column: int) -> int:
        """Of an action that begins at `start`, which may lie before the frames."""
        ends = np.arange(min(max(start + self._shortest, 0), self._frames), self._frames + 1)
        ends = np.concatenate([ends, self._frames + self._lengths])
        scores = self._scores(np.array([[start]]), ends - start, self._columns == column)[0, 0]
        return int(ends[np.argmax(scores + self._best.take(ends, mode="clip"))])

    def _solve(self) -> None:
        starts, best = np.arange(self._frames)[:, None], self._best
        by_class = self._scores(starts, self._lengths, slice(None))
        scores, ends = by_class.max(axis=0), np.minimum(starts + self._lengths, self._frames)
        totals = np.empty_like(scores)
        # No action both begins and ends within `shortest` frames, so they can be solved together.
        for stop in range(self._frames, 0, -self._shortest):
            block = slice(max(stop - self._shortest, 0), stop)
            totals[block] = scores[block] + best[ends[block]]
            best[block] = np.maximum.accumulate(totals[block].max(axis=1, initial=best[stop])[::-1])[::-1]
        begins = np.flatnonzero(best[:-1] > best[1:])
        self._begins[begins] = self._columns[
            by_class[:, begins, totals[begins].argmax(axis=1)].argmax(axis=0)
        ]

    def _scores(self, starts: np.ndarray, lengths: np.ndarray, rows: np.ndarray | slice) -> np.ndarray:
        """(classes, S, L) for `starts` (S, 1) and `lengths` (L,). Frames that are not shown add nothing."""
        typical, spread, window = self._durations
        (beginning, middle, ending), ends = self._sums[:, rows], starts + lengths
        edges = edge_frames(lengths, window)
        scores = (beginning - middle).take(starts + edges, axis=1, mode="clip")
        scores += (middle - ending).take(ends - edges, axis=1, mode="clip")
        scores += ending.take(ends, axis=1, mode="clip")
        scores -= beginning.take(starts, axis=1, mode="clip")
        # Student's distribution, since an action may well last many times longer than any that was taught.
        deviations = np.log(lengths / np.array(typical)[self._columns[rows], None]) / spread
        scores -= _ACTION_COST + _LENGTH_COST * np.log1p(deviations**2 / 4)[:, None]
        if self._final:
            scores[:, ends > self._frames] = -np.inf
        return scores


@lru_cache(maxsize=64)
def _lengths(shortest: int, longest: int) -> np.ndarray:
    count = math.ceil(math.log(max(longest / shortest, 1), _LENGTH_STEP)) + 1
    return np.unique((shortest * _LENGTH_STEP ** np.arange(count)).round().astype(np.int64))
