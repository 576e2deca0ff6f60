"""What an export needs to know of a run that gives a class for each frame."""

from dataclasses import replace

import numpy as np

from astm_fast.runs import RunSpec
from astm_fast.runs.windows import SlidingWindows, spreading


def window_plan(run: RunSpec, frames: int) -> SlidingWindows:
    """For windows of so many frames, which last as long as the run's own."""
    assert run.framing is not None
    return replace(run, frame_rate=run.framing.window).task.sliding(frames)


def steps_to_frames(run: RunSpec, frames: int) -> np.ndarray:
    """The matrix (frames, steps) that spreads the model's probabilities over a window's frames."""
    return spreading(run.preprocessing.frames, frames, window_plan(run, frames).smoothing)


def graph_fps(run: RunSpec, frames: int, stated: float | None) -> float | None:
    """The rate of a graph's points: for clips the `stated` one, and for windows that of so many frames."""
    return run.frame_rate * frames / run.framing.window if run.framing and run.frame_rate else stated


def fixed_frames(run: RunSpec, frames: int | None) -> int | None:
    """A graph for windows takes no other length: it would squeeze a whole recording into one, unnoticed."""
    return run.framing.window if run.framing and frames is None else frames
