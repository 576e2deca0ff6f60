"""How well found actions agree with true ones: frame accuracy, segmental F1, average precision, counts."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from astm_fast.data.actions import Action, frame_classes
from astm_fast.inference.segments import Segment

# The intersections over union from which a found action counts as right.
IOUS = (0.1, 0.25, 0.5)


class Timelines(NamedTuple):
    """The `true` and the `found` actions of one person or scene, in the frames from `start` up to `end`."""

    name: str
    true: Sequence[Segment]
    found: Sequence[Segment]
    start: int
    end: int


def score_timelines(recordings: Sequence[Timelines]) -> dict[str, Any]:
    """Scores as fractions, from the frames and actions of all recordings pooled.

    `f1`, `precision`, `recall` and `map` have a value for each of `IOUS`, under its text. `classes` gives
    each class's counts and scores at the last of them. The mean precision is over classes that truly occur.

    Counts are compared for each class in each recording. `count_error` is the sum of their differences, as a
    share of the true actions, and `counts_within_one` the share of recordings in which that sum is 0 or 1.
    """
    actions = Counter(action.label for recording in recordings for action in recording.true)
    found = Counter(action.label for recording in recordings for action in recording.found)
    frames = sum(recording.end - recording.start for recording in recordings)
    miscounts = [_miscounts(recording) for recording in recordings]
    scores: dict[str, Any] = {
        "recordings": len(recordings),
        "actions": actions.total(),
        "found": found.total(),
        "frame_accuracy": _share(sum(map(_right_frames, recordings)), frames),
        "count_error": sum(miscounts) / max(actions.total(), 1),
        "counts_within_one": _share(sum(own <= 1 for own in miscounts), len(recordings)),
        **{name: {} for name in ("f1", "precision", "recall", "map")},
    }
    for iou in IOUS:
        verdicts = _verdicts_by_class(recordings, iou)
        classes = {label: _class_scores(verdicts[label], actions[label]) for label in sorted(actions | found)}
        right = sum(own["right"] for own in classes.values())
        precisions = [classes[label]["average_precision"] for label in actions]
        scores["f1"][str(iou)] = _share(2 * right, actions.total() + found.total())
        scores["precision"][str(iou)] = _share(right, found.total())
        scores["recall"][str(iou)] = _share(right, actions.total())
        scores["map"][str(iou)] = _share(sum(precisions), len(precisions))
    return scores | {"classes": classes}


def match(true: Sequence[Segment], found: Sequence[Segment], iou: float) -> list[int | None]:
    """For each found action, the index of the true one that makes it right, or None.

    The surest goes first, and takes the action of its class that it overlaps best and that is not yet taken.
    """
    starts, ends = (
        np.array([getattr(action, edge) for action in true], np.int64) for edge in ("start", "end")
    )
    labels = np.array([action.label for action in true], object)
    free = np.ones(len(true), bool)
    matches: list[int | None] = [None] * len(found)
    for i in sorted(range(len(found)), key=lambda i: -found[i].confidence):
        shared = np.minimum(ends, found[i].end) - np.maximum(starts, found[i].start)
        spanned = np.maximum(ends, found[i].end) - np.minimum(starts, found[i].start)
        overlaps = np.where(free & (labels == found[i].label), shared / spanned.clip(min=1), 0)
        if overlaps.max(initial=0) >= iou:
            matches[i] = int(overlaps.argmax())
            free[matches[i]] = False
    return matches


def _verdicts_by_class(recordings: Sequence[Timelines], iou: float) -> dict[str, list[tuple[float, bool]]]:
    """The confidence of each found action, and whether it is right."""
    verdicts = defaultdict(list)
    for recording in recordings:
        for action, partner in zip(recording.found, match(recording.true, recording.found, iou), strict=True):
            verdicts[action.label].append((action.confidence, partner is not None))
    return verdicts


def _class_scores(verdicts: list[tuple[float, bool]], actions: int) -> dict[str, Any]:
    """The average precision is the area under the interpolated precision-recall curve, as in ActivityNet."""
    # Among equally sure answers the wrong ones come first, so that the order of the recordings cannot matter.
    right = np.array(
        [right for _, right in sorted(verdicts, key=lambda verdict: (-verdict[0], verdict[1]))], bool
    )
    precision = right.cumsum() / np.arange(1, len(right) + 1)
    interpolated = np.maximum.accumulate(precision[::-1])[::-1]
    return {
        "actions": actions,
        "found": len(right),
        "right": int(right.sum()),
        "f1": _share(2 * right.sum(), actions + len(right)),
        "average_precision": _share(interpolated[right].sum(), actions),
    }


def _miscounts(recording: Timelines) -> int:
    """How many actions are too few or too many, class by class."""
    surplus = Counter(action.label for action in recording.found)
    surplus.subtract(action.label for action in recording.true)
    return sum(map(abs, surplus.values()))


def _right_frames(recording: Timelines) -> int:
    """Those with the true class, or rightly with none. Where actions overlap, the shorter one counts."""
    _, true, found, start, end = recording
    classes = list({action.label for action in (*true, *found)})

    def by_frame(actions: Sequence[Segment]) -> np.ndarray:
        inside = [
            Action(max(action.start - start, 0), max(action.end - start, 0), action.label)
            for action in actions
        ]
        return frame_classes(inside, end - start, classes)

    return int((by_frame(true) == by_frame(found)).sum())


def _share(part: float, whole: float) -> float:
    return float(part / whole) if whole else 0.0
