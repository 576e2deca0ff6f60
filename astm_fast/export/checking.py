"""Generated clips, on which an exported file must give the Recognizer's answers."""

import numpy as np

from astm_fast.data import Clip
from astm_fast.data.pipeline.preprocessing import repair_clip
from astm_fast.export.formats import Runner
from astm_fast.export.windows import steps_to_frames
from astm_fast.inference.recognizer import Recognizer


def difference(recognizer: Recognizer, run: Runner, batch: np.ndarray) -> float:
    # A `Clip` states the order of its axes, which would be guessed for a bare array.
    clips = [recognizer.read(Clip(points, scored=recognizer.preprocessing.scored)) for points in batch]
    if recognizer.checkpoint.framing:
        windows = [repair_clip(clip, recognizer.layout, recognizer.preprocessing) for clip in clips]
        by_step = recognizer.engine.probabilities(windows).probabilities.swapaxes(1, 2)
        expected = steps_to_frames(recognizer.checkpoint, batch.shape[2]) @ by_step
    else:
        expected = np.array([prediction.probabilities for _, prediction in recognizer.classify(clips)])
    return float(np.abs(run(np.ascontiguousarray(batch)) - expected).max())


def probe_clips(shape: tuple[int, int, int, int], scored: bool) -> np.ndarray:
    """Random bodies that drift, some with missing joints, an empty frame, absent people or padding."""
    people, frames, joints, channels = shape
    rng = np.random.default_rng(0)
    drift = rng.normal(0, 0.01, (8, *shape)).cumsum(axis=2) * rng.uniform(0.5, 2, (8, people, 1, 1, 1))
    points = (3 + rng.normal(0, 0.3, (8, people, 1, joints, channels)) + drift).astype(np.float32)
    if scored:
        points[..., -1] = rng.uniform(0.5, 1, points.shape[:-1])
    points[1, :, ::3, 1::4] = 0
    points[2, :, frames // 2 :, 1::3] = np.nan
    points[3, :, 1:2] = 0
    points[4, 1:] = 0
    points[5, :-1] = np.nan
    points[6, :, frames // 2 + 1 :] = 0
    points[7, :, 1::4, 2::5] = -1
    return points
