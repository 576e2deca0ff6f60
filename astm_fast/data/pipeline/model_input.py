"""From clips to the tensor that a model takes. Training, prediction and export all come through here."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from astm_fast.data.clip import Clip
from astm_fast.data.pipeline.options import Crop
from astm_fast.data.pipeline.preprocessing import Preprocessing, RepairedClip, repair_clip
from astm_fast.data.pipeline.repair import repair
from astm_fast.data.pipeline.resampling import FRAMES, model_input, resample
from astm_fast.layouts import Layout
from astm_fast.ops.high_order_features import Streams, high_order_features_reference


def preprocess(
    clips: Sequence[Clip | RepairedClip],
    layout: Layout,
    preprocessing: Preprocessing,
    streams: Streams,
    crop: Crop = (0, 1),
    device: torch.device | str = "cpu",
) -> Tensor:
    """Model input (N, C, T, V, M), with `preprocessing`'s frames and slots.

    Args:
        clips: N clips of any lengths, with their joints in `layout`'s order. One that is needed several
            times, for other streams or crops, can be given as `repair_clip` left it.
        streams: what the C channels hold, such as "joint+bone".
        crop: (k, n) for test crop number k of n.
    """
    point = (layout.num_joints, preprocessing.channels)
    rows, windows, offset = [np.empty((0, *point), np.float32)], [], 0
    for clip in clips:
        points = (clip if isinstance(clip, RepairedClip) else repair_clip(clip, layout, preprocessing)).points
        people, frames = points.shape[:2]
        rows.append(points.reshape(-1, *point))
        windows.append((offset, frames, people, frames, *preprocessing.window(frames, crop), 0))
        offset += people * frames
    ragged = torch.from_numpy(np.concatenate(rows, dtype=np.float32))
    table = torch.from_numpy(np.array(windows, np.int64).reshape(-1, 7))
    longest = max((window[FRAMES] for window in windows), default=1)
    return model_input(ragged, table, None, longest, layout, preprocessing, streams).to(device)


def preprocess_reference(
    points: Tensor, layout: Layout, preprocessing: Preprocessing, streams: Streams, crop: Crop = (0, 1)
) -> Tensor:
    """`preprocess` for clips padded to one length, (N, M, T, V, C), in operators that ONNX has."""
    points, windows = repair_batch(points, layout, preprocessing, crop)
    x = resample(points, windows, None, layout, preprocessing)
    return high_order_features_reference(x, layout, streams, scored=preprocessing.scored)


def repair_batch(
    points: Tensor, layout: Layout, preprocessing: Preprocessing, crop: Crop = (0, 1)
) -> tuple[Tensor, Tensor]:
    """Raw clips padded with NaN, (N, M, T, V, C), as repaired ones (N, num_person, T, V, C) and windows."""
    points, frames, _, _ = repair(points, layout, preprocessing)
    slots, longest = preprocessing.num_person, points.shape[2]
    empty = [torch.full_like(points[:, :1], torch.nan) for _ in range(points.shape[1], slots)]
    zero = torch.zeros_like(frames)
    offsets = torch.arange(points.shape[0], device=points.device) * (slots * longest)
    columns = [offsets, zero + longest, zero + slots, frames, *preprocessing.window(frames, crop), zero]
    return torch.cat([points, *empty], 1), torch.stack(columns, 1)
