"""The actions of a whole recording, for each person or for the scene."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, pairwise

import numpy as np

from astm_fast.data.clip import Clip
from astm_fast.engines.engine import Engine
from astm_fast.inference.finder import ActionFinder
from astm_fast.inference.segments import Event, Segment
from astm_fast.runs.tasks import Task
from astm_fast.runs.windows import LEAST_SEEN, SlidingWindows

# Frames are settled after every so many hops, on any device: where that happens can move an action's edges.
_HOPS_AT_ONCE = 16


def find_actions(
    engine: Engine,
    clip: Clip,
    together: bool | None = None,
    window: int | None = None,
    hop: int | None = None,
    min_familiarity: float | None = None,
) -> list[Segment]:
    """Those of a clip in the model's form, by their start. Frames are indices into its points."""
    task = engine.spec.task.with_limit(min_familiarity)
    sliding = task.sliding(clip.fps, window, hop)
    if sliding.hop > sliding.window:
        raise ValueError(f"a hop of {sliding.hop} frames would skip some between windows of {sliding.window}")
    believed = clip.believed()
    actions = []
    for person in [None] if task.together(together) else range(len(clip.points)):
        people = slice(None) if person is None else slice(person, person + 1)
        seen = np.asarray(believed[people].any(axis=(0, 2)))
        ids = None if person is None or clip.person_ids is None else clip.person_ids[person]
        for first, last in _tracks(seen, ids, sliding.absence):
            person_id = None if ids is None else ids[first] or None
            actions += [
                Segment(event.start, event.end, event.label, event.confidence, person, person_id=person_id)
                for event in _events(engine, task, clip.points[people], seen, first, last, sliding)
                if event.end is not None
            ]
    return sorted(actions, key=lambda action: action.start)


def in_file_terms(action: Segment, clip: Clip, fps: float | None) -> Segment:
    """With the file's frame numbers, and with seconds. `fps` serves if the clip states no rate."""
    edges = (action.start, action.end)
    start, end = map(clip.frame_number, edges)
    start_seconds, end_seconds = [clip.seconds(t) if clip.fps else t / fps if fps else None for t in edges]
    return replace(action, start=start, end=end, start_seconds=start_seconds, end_seconds=end_seconds)


def _tracks(seen: np.ndarray, ids: np.ndarray | None, absence: int) -> list[tuple[int, int]]:
    """The stretches in which one person is in view. A slot may go to another id without a pause."""
    frames = np.flatnonzero(seen)
    if not len(frames):
        return []
    breaks = np.diff(frames) > absence + 1
    if ids is not None:
        breaks |= ids[frames[1:]] != ids[frames[:-1]]
    edges = [0, *(np.flatnonzero(breaks) + 1), len(frames)]
    return [(int(frames[i]), int(frames[j - 1]) + 1) for i, j in pairwise(edges)]


def _events(
    engine: Engine,
    task: Task,
    points: np.ndarray,
    seen: np.ndarray,
    first: int,
    last: int,
    sliding: SlidingWindows,
) -> Iterator[Event]:
    """A track goes through the model a batch of windows at a time, so that its length costs no memory."""
    if last - first < sliding.rules.shortest:
        return
    step, finder = _HOPS_AT_ONCE * sliding.hop, ActionFinder(task.actions, sliding, first)
    ends = [*range(first + sliding.window + sliding.lookahead - sliding.hop + step, last, step), last]
    steps_a_batch = max(engine.batch_size // _HOPS_AT_ONCE, 1)
    for i in range(0, len(ends), steps_a_batch):
        due = {
            end: [w for w in finder.due(end, end == last) if seen[w.start : w.end].mean() >= LEAST_SEEN]
            for end in ends[i : i + steps_a_batch]
        }
        excerpts = [(window, points[:, window.context]) for window in chain(*due.values())]
        votes = iter(task.vote(engine.probabilities, excerpts, sliding))
        for end, windows in due.items():
            for window in windows:
                finder.add(window, next(votes))
            yield from (
                finder.settle(final=True) if end == last else finder.settle(until=end - sliding.lookahead)
            )
