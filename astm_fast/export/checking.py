"""Generated clips, on which an exported file must give the run's own answers."""

from collections.abc import Callable, Iterable

import numpy as np

from astm_fast.data import Clip
from astm_fast.data.pipeline.options import Picture
from astm_fast.data.pipeline.preprocessing import repair_clip
from astm_fast.export.windows import graph_fps, steps_to_frames
from astm_fast.inference.recognizer import Recognizer
from astm_fast.runs import RunSpec
from astm_fast.runs.frame_task import FrameTask
from astm_fast.runs.windows import by_class

# Each output by its name.
Answers = dict[str, np.ndarray]
Runner = Callable[[np.ndarray], Answers]


def answers(
    recognizer: Recognizer, batch: np.ndarray, fps: float | None = None, picture: Picture | None = None
) -> Answers:
    """What a graph must give for the raw points `batch` (N, M, T, V, C)."""
    run, scored = recognizer.checkpoint, batch.shape[4] > recognizer.preprocessing.dims
    # A `Clip` states the order of its axes, which would be guessed for a bare array.
    fps = graph_fps(run, batch.shape[2], fps)
    clips = [recognizer.read(Clip(points, scored=scored, fps=fps), picture=picture) for points in batch]
    repaired = [repair_clip(clip, run.layout, run.preprocessing) for clip in clips]
    task, more = run.task, {}
    if isinstance(task, FrameTask):
        by_step = recognizer.engine.probabilities(repaired).probabilities.swapaxes(1, 2)
        probabilities = steps_to_frames(run, batch.shape[2]) @ by_step
        probabilities[[bool(task.oddity(clip.points)) for clip in repaired]] = task.background
        more["phases"] = probabilities[..., :-1].reshape(*probabilities.shape[:2], len(task.actions), -1)
        probabilities = by_class(probabilities, len(task.actions))
        familiarity = 1 - probabilities[..., -1]
    else:
        predictions = [prediction for _, prediction in recognizer.classify(clips)]
        probabilities = np.array([prediction.probabilities for prediction in predictions])
        familiarity = np.array([prediction.familiarity for prediction in predictions])
    embedding = np.concatenate(recognizer.engine.score(repaired).embeddings, 1)
    return {"probabilities": probabilities, "familiarity": familiarity, "embedding": embedding} | more


def largest_difference(found: Runner, expected: Runner, batches: Iterable[np.ndarray]) -> float:
    """Over all of `found`'s outputs, as a share of the output's largest value where that is above 1."""
    differences = []
    for batch in map(np.ascontiguousarray, batches):
        right = expected(batch)
        for name, values in found(batch).items():
            differences.append(np.abs(values - right[name]).max() / max(np.abs(right[name]).max(), 1))
    return float(np.max(differences))  # unlike `max`, it passes on a NaN


def probe_clips(run: RunSpec, people: int, frames: int) -> np.ndarray:
    """Points (N, M, T, V, C) of bodies that drift, with a confidence, and each with other damage."""
    rng, dims, count = np.random.default_rng(0), run.preprocessing.dims, 9
    points = rng.normal(3, 0.3, (count, people, 1, run.layout.num_joints, dims + 1))
    points[..., 0] += 3 * np.arange(people)[:, None, None]
    if run.posture and run.posture.up is not None:  # or none would pass for a body
        points[..., run.posture.up] += run.posture.heights
    steps = rng.normal(0, 0.03, (count, people, frames, *points.shape[3:]))
    points = points + steps.cumsum(axis=2) * rng.uniform(0.5, 2, (count, people, 1, 1, 1))
    points[..., -1] = rng.uniform(0.5, 1, points.shape[:-1])
    points[1, :, ::3, 1::4] = 0
    points[2, :, frames // 2 :, 1::3] = np.nan
    points[3, :, 1:2] = 0
    points[4, 1:] = 0
    points[5, :-1] = np.nan
    points[6, :, frames // 2 + 1 :] = 0
    points[7, :, 1::4, 2::5] = -1
    points[8, :, ::2, 2::3, -1] = 0.05
    return points.astype(np.float32)
