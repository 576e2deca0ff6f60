"""What a window says about each of its frames, from a model of cut clips or of single frames."""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from astm_fast.data.pipeline.preprocessing import RepairedClip
from astm_fast.inference.classifier import ClipClassifier
from astm_fast.inference.prediction import Prediction
from astm_fast.inference.scoring import BATCH_SIZE
from astm_fast.inference.sliding import Sliding

# A model of cut clips has no background class. Its evidence for an action, the probability times the
# familiarity, must beat this. Raised to the power, a few sure windows outvote many that fit badly.
_LEAST_EVIDENCE, _POWER = 0.65, 4


class Vote(NamedTuple):
    """`scores` (frames, actions + 1) have the background last, and count less towards the window's ends.

    `prediction` is of the whole window or, with a class for each frame, of its newest frames.
    """

    scores: np.ndarray
    prediction: Prediction


def vote(model: ClipClassifier, windows: Sequence[np.ndarray], sliding: Sliding) -> list[Vote | None]:
    """For windows (M, T, V, C) in the model's form, of any lengths. One with nobody in it has no vote."""
    framed = model.checkpoint.framing is not None
    repaired = _repaired(model, [_padded(it, sliding.window) for it in windows] if framed else windows)
    shown = [(i, clip) for i, clip in enumerate(repaired) if clip is not None]
    votes: list[Vote | None] = [None] * len(windows)
    size = BATCH_SIZE[model.device.type]
    for start in range(0, len(shown), size):
        indices, clips = zip(*shown[start : start + size], strict=True)
        lengths = [windows[i].shape[1] for i in indices]
        found = _of_frames(model, clips, lengths, sliding) if framed else _of_clips(model, clips, lengths)
        for i, it in zip(indices, found, strict=True):
            votes[i] = it
    return votes


def action_prediction(classes: Sequence[str], scores: np.ndarray, frames: int) -> Prediction:
    """From scores (actions + 1,) with the background last. It is `known` if an action is the likelier."""
    actions = scores[:-1].astype(np.float64) + 1e-30
    familiarity = float(actions.sum() / scores.sum())
    probabilities = (actions / actions.sum()).astype(np.float32)
    return Prediction(classes, probabilities, (), familiarity=min(familiarity, 1.0), frames=frames)


@lru_cache(maxsize=16)
def spreading(steps: int, frames: int, smoothing: int) -> np.ndarray:
    """The matrix (frames, steps) from a model's steps to a window's frames: linear, then a running mean."""
    places = np.linspace(0, steps - 1, frames)
    linear = (1 - np.abs(places[:, None] - np.arange(steps))).clip(min=0)
    sums = np.concatenate([np.zeros((1, steps)), linear.cumsum(axis=0)])
    first = np.arange(frames) - smoothing // 2
    starts, ends = first.clip(min=0), (first + smoothing).clip(max=frames)
    return ((sums[ends] - sums[starts]) / (ends - starts)[:, None]).astype(np.float32)


def _of_clips(model: ClipClassifier, clips: Sequence[RepairedClip], lengths: Sequence[int]) -> list[Vote]:
    votes = []
    for prediction, length in zip(model.predict_repaired(clips), lengths, strict=True):
        evidence = prediction.probabilities * prediction.familiarity if prediction.known else 0
        scores = np.full(len(model.classes) + 1, _LEAST_EVIDENCE)
        scores[:-1] = evidence
        votes.append(Vote(_taper(length) * scores**_POWER, prediction))
    return votes


def _of_frames(
    model: ClipClassifier, clips: Sequence[RepairedClip], lengths: Sequence[int], sliding: Sliding
) -> list[Vote]:
    by_step = model.step_probabilities(clips)
    by_frame = spreading(by_step.shape[1], sliding.window, sliding.smoothing) @ by_step
    votes = []
    for probabilities, length in zip(by_frame, lengths, strict=True):
        own = _middle(length, sliding.window)
        newest = probabilities[own][-sliding.hop :].sum(axis=0)
        scores = probabilities[own] * _taper(sliding.window)[own]
        votes.append(Vote(scores, action_prediction(model.classes, newest, length)))
    return votes


def _repaired(model: ClipClassifier, windows: Sequence[np.ndarray]) -> list[RepairedClip | None]:
    """Windows of one shape are repaired together, which is several times quicker."""
    alike = defaultdict(list)
    for i, window in enumerate(windows):
        alike[window.shape].append(i)
    repaired: dict[int, RepairedClip | None] = {}
    for indices in alike.values():
        repaired |= zip(indices, model.repair_all(np.stack([windows[i] for i in indices])), strict=True)
    return [repaired[i] for i in range(len(windows))]


def _padded(points: np.ndarray, frames: int) -> np.ndarray:
    """Stretching too few frames would slow them down, so they stand in the middle of empty ones."""
    if points.shape[1] == frames:
        return points
    padded = np.full((len(points), frames, *points.shape[2:]), np.nan, np.float32)
    padded[:, _middle(points.shape[1], frames)] = points
    return padded


def _middle(length: int, frames: int) -> slice:
    start = (frames - length) // 2
    return slice(start, start + length)


@lru_cache(maxsize=16)
def _taper(frames: int) -> np.ndarray:
    return np.hanning(frames + 2)[1:-1, None]
