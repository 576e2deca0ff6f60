"""Sums over the frames: each body's mean, and the gradient of a bias for each joint."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from astm_fast.kernels.interface import Gradient
from astm_fast.kernels.launch import cdiv, count_rows, launch, scratch
from astm_fast.kernels.partial_sums import add_parts
from astm_fast.kernels.rows import Source, begin, body_weight, load_source, only_if
from astm_fast.kernels.tiles import Tile

_TILE = Tile(rows=16, columns=128)  # an untimed judgement


@triton.jit(do_not_specialize=["frames"])
def _sum_frames(
    source: tl.tuple,
    out: tensor,
    bodies: tensor,
    frames: tensor,
    MEAN: constexpr,
    V: constexpr,
    C: constexpr,
    ROWS: constexpr,
    COLUMNS: constexpr,
    SM: constexpr,
) -> None:
    """A column is a joint and a channel. A skipped body's sum is 0, and its mean is not written."""
    program = begin(SM)
    across: constexpr = (V * C + COLUMNS - 1) // COLUMNS
    body, columns = (program // across).to(tl.int64), program % across * COLUMNS + tl.arange(0, COLUMNS)
    copies = body_weight(bodies, body)
    weights = tl.zeros((ROWS,), tl.float32) + copies
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, tl.where(copies > 0, frames, 0), ROWS):
        frame = first + tl.arange(0, ROWS)
        offsets = (body * frames + frame)[:, None] * (V * C) + columns[None, :]
        mask = (frame < frames)[:, None] & (columns < V * C)[None, :]
        total += tl.where(
            mask, load_source(source, offsets, mask, columns % C, weights, C).to(tl.float32), 0.0
        )
    sums, wanted = tl.sum(total, 0), columns < V * C
    if MEAN:
        sums, wanted = sums / frames, only_if(copies > 0, wanted)
    tl.store(out + body * (V * C) + columns, sums, wanted)


def sum_frames(source: Source, bodies: Tensor | None, out: Tensor, mean: bool) -> None:
    count_rows(source.x)
    body_count, frames, joints, channels = source.x.shape
    programs = body_count * cdiv(joints * channels, _TILE.columns)
    sizes = {"V": joints, "C": channels, "ROWS": _TILE.rows, "COLUMNS": _TILE.columns}
    launch(_sum_frames, programs, _TILE, source, out, bodies, frames, MEAN=mean, **sizes)


def joint_sums(grad: Gradient, bodies: Tensor | None, out: Tensor) -> None:
    parts = scratch(out, len(grad.grad), out.numel(), dtype=torch.float32)
    sum_frames(Source.of_gradient(grad), bodies, parts, mean=False)
    add_parts(parts, [out])
