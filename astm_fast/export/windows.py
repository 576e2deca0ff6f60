"""What an export needs to know of a run that gives a class for each frame."""

from dataclasses import replace

import numpy as np

from astm_fast.checkpoint import Checkpoint
from astm_fast.inference.recognizer import Recognizer
from astm_fast.runs.windows import SlidingWindows, spreading


def window_plan(run: Checkpoint, frames: int) -> SlidingWindows:
    """For windows of so many frames, which last as long as the run's own."""
    assert run.framing is not None
    return replace(run, frame_rate=run.framing.window).task.sliding(frames)


def steps_to_frames(run: Checkpoint, frames: int) -> np.ndarray:
    return spreading(run.preprocessing.frames, frames, window_plan(run, frames).smoothing)


def fixed_frames(recognizer: Recognizer, frames: int | None) -> int | None:
    """A graph for windows takes no other length: it would squeeze a whole recording into one, unnoticed."""
    framing = recognizer.checkpoint.framing
    return framing.window if framing and frames is None else frames
