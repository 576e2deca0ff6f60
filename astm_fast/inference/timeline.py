"""Labelling a long recording: overlapping windows vote on each frame, and equal neighbours join.

Frames whose windows are unknown on average get no label.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

import numpy as np

from astm_fast.data import Clip
from astm_fast.familiarity import KNOWN
from astm_fast.inference.classifier import ClipClassifier
from astm_fast.inference.segments import Segment
from astm_fast.inference.stream import LEAST_SEEN

_NO_LABEL = -1


def label_recording(
    recognizer: ClipClassifier, clip: Clip, window: int, hop: int, together: bool
) -> list[Segment]:
    """The segments of a clip that came from `recognizer.read`, by their start."""
    if hop > window:
        raise ValueError(f"a hop of {hop} frames would skip some between windows of {window}")
    window = min(window, clip.points.shape[1])
    subjects = {None: slice(None)} if together else {i: slice(i, i + 1) for i in range(len(clip.points))}
    believed = clip.believed()
    segments = []
    for person, people in subjects.items():
        for first, last in _visits(believed[people], window):
            visit = replace(clip, points=clip.points[people, first:last])
            for *span, label, confidence in _runs(recognizer, visit, min(window, last - first), hop):
                start, end = (clip.frame_number(int(first + t)) for t in span)
                segments.append(Segment(start, end, label, confidence, person))
    return sorted(segments, key=lambda segment: segment.start)


def _visits(believed: np.ndarray, window: int) -> list[tuple[int, int]]:
    """The stretches in which someone is in view, bridging gaps of up to half a window."""
    seen = np.flatnonzero(believed.any(axis=(0, 2)))
    stretches = np.split(seen, np.flatnonzero(np.diff(seen) > window // 2 + 1) + 1)
    return [
        (int(frames[0]), int(frames[-1]) + 1) for frames in stretches if len(frames) >= LEAST_SEEN * window
    ]


def _runs(
    recognizer: ClipClassifier, visit: Clip, window: int, hop: int
) -> Iterator[tuple[int, int, str, float]]:
    frames = visit.points.shape[1]
    starts = np.append(np.arange(0, frames - window, hop), frames - window)
    windows = (replace(visit, points=visit.points[:, start : start + window]) for start in starts)
    scores = np.array([np.append(it.probabilities, it.familiarity) for _, it in recognizer.classify(windows)])
    sums = np.vstack([np.zeros(scores.shape[1]), scores.cumsum(axis=0, dtype=np.float64)])

    # Between two edges, the same windows cover every frame.
    edges = np.union1d(starts, starts + window)
    ended, begun = (np.searchsorted(times, edges[:-1], "right") for times in (starts + window, starts))
    votes = (sums[begun] - sums[ended]) / (begun - ended)[:, None]
    best = np.where(votes[:, -1] >= KNOWN, votes[:, :-1].argmax(axis=1), _NO_LABEL)
    for i, j in pairwise([0, *(np.flatnonzero(np.diff(best)) + 1), len(best)]):
        if best[i] == _NO_LABEL:
            continue
        confidence = np.average(votes[i:j, best[i]], weights=np.diff(edges[i : j + 1]))
        yield edges[i], edges[j], recognizer.classes[best[i]], float(confidence)
