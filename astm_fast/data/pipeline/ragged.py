"""Clips of any lengths as the feature kernel reads them: one array of rows, and a window for each clip."""

from collections.abc import Sequence

import numpy as np

from astm_fast.bindings.features import WINDOW_FIELDS
from astm_fast.data.clip import Clip
from astm_fast.data.pipeline.options import Crop
from astm_fast.data.pipeline.preprocessing import Preprocessing, RepairedClip, repair_clip
from astm_fast.layouts import Layout


def ragged_windows(
    clips: Sequence[Clip | RepairedClip], layout: Layout, preprocessing: Preprocessing, crop: Crop
) -> tuple[np.ndarray, np.ndarray]:
    """The repaired points, (rows, V, C), and each clip's `Window` of csrc/high_order_features.h, (N, 8)."""
    point = (layout.num_joints, preprocessing.channels)
    rows, windows, offset = [np.empty((0, *point), np.float32)], [], 0
    for clip in clips:
        points = (clip if isinstance(clip, RepairedClip) else repair_clip(clip, layout, preprocessing)).points
        if points.shape[2:] != point or not points.size:  # the kernel would read beyond the rows
            raise ValueError(f"expected repaired points (M, T, {point[0]}, {point[1]}), not {points.shape}")
        people, frames = points.shape[:2]
        rows.append(points.reshape(-1, *point))
        start, length = preprocessing.window(frames, crop)
        windows.append((offset, frames, people, frames, start, length, 0, preprocessing.rate(clip.fps)))
        offset += people * frames
    return np.concatenate(rows, dtype=np.float32), np.array(windows, np.int64).reshape(-1, WINDOW_FIELDS)
