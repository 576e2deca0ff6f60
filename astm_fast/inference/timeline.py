"""The actions of a whole recording, for each person or for the scene."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

import numpy as np

from astm_fast.data import Clip
from astm_fast.data.clip import TOO_DOUBTFUL, NobodyError
from astm_fast.inference.classifier import ClipClassifier
from astm_fast.inference.finder import ActionFinder, Window
from astm_fast.inference.prediction import Prediction
from astm_fast.inference.scoring import BATCH_SIZE
from astm_fast.inference.segments import Event, Segment
from astm_fast.inference.sliding import LEAST_SEEN, Sliding, plan_sliding
from astm_fast.inference.votes import action_prediction, vote


def find_actions(
    model: ClipClassifier, clip: Clip, together: bool, window: int | None = None, hop: int | None = None
) -> list[Segment]:
    """Those of a clip that came from `model.read`, by their start. Frames are indices into its points."""
    sliding = plan_sliding(model.checkpoint, clip.fps, window, hop)
    if sliding.hop > sliding.window:
        raise ValueError(f"a hop of {sliding.hop} frames would skip some between windows of {sliding.window}")
    believed = clip.believed()
    actions = []
    for person in [None] if together else range(len(clip.points)):
        people = slice(None) if person is None else slice(person, person + 1)
        seen = np.asarray(believed[people].any(axis=(0, 2)))
        ids = None if person is None or clip.person_ids is None else clip.person_ids[person]
        for first, last in _stays(seen, ids, sliding.absence):
            person_id = None if ids is None else ids[first] or None
            actions += [
                Segment(it.start, it.end, it.label, it.confidence, person, person_id=person_id)
                for it in _events(model, clip.points[people], seen, first, last, sliding)
                if it.end is not None
            ]
    return sorted(actions, key=lambda action: action.start)


def in_file_terms(action: Segment, clip: Clip, fps: float | None) -> Segment:
    """With the file's frame numbers, and with seconds. `fps` serves if the clip states no rate."""
    edges = (action.start, action.end)
    start, end = map(clip.frame_number, edges)
    start_seconds, end_seconds = [clip.seconds(t) if clip.fps else t / fps if fps else None for t in edges]
    return replace(action, start=start, end=end, start_seconds=start_seconds, end_seconds=end_seconds)


def main_action(model: ClipClassifier, clip: Clip) -> Prediction:
    """What a model with a class for each frame makes of a whole clip: the mean over its frames."""
    sliding = plan_sliding(model.checkpoint, clip.fps)
    seen = np.flatnonzero(clip.believed().any(axis=(0, 2)))
    if not len(seen):
        raise NobodyError(f"{clip.name or 'the clip'}: nobody is in it: {TOO_DOUBTFUL}")
    first, last = int(seen[0]), int(seen[-1]) + 1
    finder, total = ActionFinder(model.classes, sliding, first), np.zeros(len(model.classes) + 1)
    for end in _batch_ends(model, first, last, sliding):
        windows = [clip.points[:, it.start : it.end] for it in finder.due(end, final=end == last)]
        total += sum(it.scores.sum(axis=0) for it in vote(model, windows, sliding) if it)
        finder.settle()
    return action_prediction(model.classes, total, last - first)


def _stays(seen: np.ndarray, ids: np.ndarray | None, absence: int) -> list[tuple[int, int]]:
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
    model: ClipClassifier, points: np.ndarray, seen: np.ndarray, first: int, last: int, sliding: Sliding
) -> Iterator[Event]:
    def shows_enough(window: Window) -> bool:
        return bool(seen[window.start : window.end].mean() >= LEAST_SEEN)

    if last - first < sliding.rules.shortest:
        return
    finder = ActionFinder(model.classes, sliding, first)
    for end in _batch_ends(model, first, last, sliding):
        windows = list(filter(shows_enough, finder.due(end, final=end == last)))
        votes = vote(model, [points[:, it.start : it.end] for it in windows], sliding)
        for window, its_vote in zip(windows, votes, strict=True):
            finder.add(window, its_vote)
        yield from finder.settle(final=end == last)


def _batch_ends(model: ClipClassifier, first: int, last: int, sliding: Sliding) -> list[int]:
    """A stay goes through the model a few windows at a time, so that its length costs no memory."""
    step = BATCH_SIZE[model.device.type] * sliding.hop
    return [*range(first + sliding.window - sliding.hop + step, last, step), last]
