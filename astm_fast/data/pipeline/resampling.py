"""The feature kernel on windows of ragged clips, and its steps before the streams in plain PyTorch."""

import torch
from torch import Tensor

from astm_fast.bindings.streams import HIP, MIRROR, PARENT, Streams, parse_streams
from astm_fast.data.pipeline.options import PreprocessingOptions
from astm_fast.data.pipeline.speed import means_around, speeds_by_frame
from astm_fast.data.pipeline.variation import hide, shake_speeds, stretch_and_shake
from astm_fast.layouts import Layout
from astm_fast.ops.high_order_features import (
    Variation,
    high_order_features_reference,
    joint_table,
    launch,
    native_module,
)

# The columns of a table of windows, one row a clip, as in `Window` in csrc/high_order_features.h.
OFFSET, STRIDE, PEOPLE, FRAMES, START, LENGTH, MIRRORED, RATE = range(8)
# Model input is measured in so many mean bones, about half a body's height. A convention, as in the kernel.
BONES_PER_UNIT = 4


def model_input(
    points: Tensor,
    windows: Tensor,
    variation: Variation | None,
    longest: int,
    layout: Layout,
    preprocessing: PreprocessingOptions,
    streams: Streams,
) -> Tensor:
    """Model input (N, C, T, V, M) from ragged `points` (rows, V, C), through the kernel where it is built.

    `windows` (N, 8) must lie within `points` and have at most `longest` frames.
    """
    p = preprocessing
    module = native_module(points)
    if module is None:
        clips = padded(points, windows, p.num_person, longest)
        return model_input_reference(clips, windows, variation, layout, p, streams)
    shape = (windows.shape[0], p.channels, p.frames, layout.num_joints, p.num_person)
    return launch(module, points, shape, layout, streams, p.scored, windows, variation, p.smoothing)


def padded(points: Tensor, windows: Tensor, people: int, frames: int) -> Tensor:
    """The whole clips that `windows` name, as (N, people, frames, V, C) filled up with NaN."""
    column = windows[:, :, None, None].unbind(1)
    person = torch.arange(people, device=points.device)[:, None]
    frame = torch.arange(frames, device=points.device)
    inside = (person < column[PEOPLE]) & (frame < column[FRAMES])
    rows = (column[OFFSET] + person * column[STRIDE] + frame) * inside
    return torch.where(inside[..., None, None], points[rows], torch.nan)


def mean_bone_length(points: Tensor, layout: Layout) -> Tensor:
    """Of one person's coordinates (N, T, V, D), over the bones that are seen: (N, 1, 1, 1), or NaN."""
    parents = joint_table(layout, 1, points.device)[PARENT]
    roots = parents == torch.arange(layout.num_joints, device=points.device)
    bones = torch.where(roots[:, None], torch.nan, points - points.index_select(2, parents))
    return _mean(_norm(bones), (1, 2))


def model_input_reference(
    points: Tensor,
    windows: Tensor,
    variation: Variation | None,
    layout: Layout,
    preprocessing: PreprocessingOptions,
    streams: Streams,
) -> Tensor:
    """`model_input` of padded clips (N, M, T, V, C), in operators that ONNX has."""
    dims, device = preprocessing.dims, points.device
    column = windows[:, :, None].unbind(1)
    points = _normalised(points, column[FRAMES], variation, layout, preprocessing)
    if variation is not None:
        mirrored = points.index_select(3, joint_table(layout, 1, device)[MIRROR])
        points = torch.where(column[MIRRORED][..., None, None, None] > 0, mirrored, points)
        # Not a matrix product, which autocast and TF32 would round.
        turned = (variation.transforms[:, None, None, None] * points[..., None, :dims]).sum(-1)
        points = torch.cat([turned, points[..., dims:]], -1)

    # In integers, so that a frame that is hit exactly never needs its neighbour, which may be missing.
    steps = max(preprocessing.frames - 1, 1)
    position = torch.arange(preprocessing.frames, device=device) * (column[LENGTH] - 1)
    position = column[START] * steps + (position if variation is None else variation.positions)
    t, rest = position // steps, position % steps
    a, b = _frames(points, t), _frames(points, t + rest.clamp(max=1))
    x = (a + (rest.to(a.dtype) / steps)[:, None, :, None, None] * (b - a)).permute(0, 4, 2, 3, 1)
    if variation is not None:
        x = stretch_and_shake(x, variation, layout, dims)

    speeds = None
    if "speed" in parse_streams(streams):
        speeds = speeds_by_frame(points[..., :dims].permute(4, 0, 1, 2, 3), column[FRAMES], column[RATE])
        speeds = means_around(speeds, position, steps).permute(0, 2, 3, 1)[:, None]
        speeds = speeds if variation is None else shake_speeds(speeds, variation, dims)
    return high_order_features_reference(x, layout, streams, scored=preprocessing.scored, speeds=speeds)


def _normalised(
    points: Tensor,
    frames: Tensor,
    variation: Variation | None,
    layout: Layout,
    preprocessing: PreprocessingOptions,
) -> Tensor:
    """Clips (N, M, T, V, C) of so many `frames` (N, 1), smoothed, centred and scaled, keeping NaN."""
    dims = preprocessing.dims
    points = torch.where(points.isfinite().all(-1, keepdim=True), points, torch.nan)
    if variation is not None:
        points = hide(points, variation)
    if preprocessing.smoothing:
        t = torch.arange(points.shape[2], device=points.device)[None]
        before, after = (t - 1).clamp(min=0), torch.minimum(t + 1, frames - 1)
        points = (_frames(points, before) + points + _frames(points, after)) / 3

    main = points[:, 0, :, :, :dims]
    origin = _origin(main, layout)
    size = mean_bone_length(main, layout)
    size = torch.where(size > 0, size, _mean(_norm(main - origin), (1, 2)))
    size = torch.where(size > 0, size, 1)
    centred = (points[..., :dims] - origin[:, None]) / (BONES_PER_UNIT * size[:, None])
    return torch.cat([centred, points[..., dims:]], -1) if preprocessing.scored else centred


def _origin(main: Tensor, layout: Layout) -> Tensor:
    """The hip in the first of the most complete frames of (N, T, V, D); without a hip, that frame's mean."""
    frames, joints = main.shape[1:3]
    ends = joint_table(layout, 1, main.device)[HIP : HIP + 2, 0]
    hip = main.index_select(2, ends).mean(2, keepdim=True)
    seen = (~main[..., 0].isnan()).long().sum(2) + joints * (~hip[:, :, 0, 0].isnan()).long()
    best = (seen * frames - torch.arange(frames, device=main.device)).argmax(1, keepdim=True)
    return _frames(torch.where(hip.isnan(), _mean(main, (2,)), hip)[:, None], best)[:, 0]


def _frames(points: Tensor, t: Tensor) -> Tensor:
    """Frames `t`, (N or 1, count), of (N, M, T, V, C)."""
    clips, people, _, joints, channels = points.shape
    return points.gather(2, t[:, None, :, None, None].expand(clips, people, -1, joints, channels))


def _norm(vectors: Tensor) -> Tensor:
    return (vectors * vectors).sum(-1, keepdim=True).sqrt()


def _mean(values: Tensor, axes: tuple[int, ...]) -> Tensor:
    """`nanmean`, which ONNX lacks."""
    seen = ~values.isnan()
    total = torch.where(seen, values, 0).sum(axes, keepdim=True)
    return total / seen.to(values.dtype).sum(axes, keepdim=True)
