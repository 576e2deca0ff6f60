"""The small step after a forward kernel: its tiles' statistics are merged, in a fixed order."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from astm_fast.kernels.interface import Norm
from astm_fast.kernels.launch import cdiv, launch, scratch
from astm_fast.kernels.rows import INV_COUNT, MEAN, RSTD, SCALE, SHIFT, begin, load_floats, store_part
from astm_fast.kernels.tiles import Tile

# Untimed judgements: merging takes many parts of a few channels, and running statistics are a single row.
MERGE = Tile(rows=1024, columns=4, warps=8, stages=1)
_RUNNING = Tile(rows=1, columns=128, warps=4, stages=1)


def new_parts(like: Tensor, parts: int, channels: int, wanted: bool = True) -> Tensor | None:
    return scratch(like, parts, 3, channels, dtype=torch.float32) if wanted else None


@triton.jit
def load_parts(
    parts: tensor, first: tensor, count: tensor, columns: tensor, C: constexpr, ROWS: constexpr
) -> tuple[tensor, tensor, tensor]:
    index = first + tl.arange(0, ROWS)
    place = parts + index.to(tl.int64)[:, None] * (3 * C) + columns[None, :]
    mask = (index < count)[:, None] & (columns < C)[None, :]
    return tl.load(place, mask, 0.0), tl.load(place + C, mask, 0.0), tl.load(place + 2 * C, mask, 0.0)


@triton.jit
def _merged(
    moments: tensor, parts: tensor, columns: tensor, C: constexpr, ROWS: constexpr
) -> tuple[tensor, tensor, tensor]:
    """The count, mean and sum of squared deviations of all parts together."""
    zeros = tl.zeros(columns.shape, tl.float32)
    count, mean, squares = zeros, zeros, zeros
    for first in range(0, parts, ROWS):
        counts, means, deviations = load_parts(moments, first, parts, columns, C, ROWS)
        total = count + tl.sum(counts, 0)
        step = tl.sum(counts * (means - mean[None, :]), 0) / tl.maximum(total, 1.0)
        mean += step
        centred = means - mean[None, :]
        squares += count * step * step + tl.sum(deviations + counts * centred * centred, 0)
        count = total
    return count, mean, squares


@triton.jit(do_not_specialize=["parts"])
def _merge_moments(
    moments: tensor,
    parts: tensor,
    out: tensor,
    C: constexpr,
    ROWS: constexpr,
    COLUMNS: constexpr,
    SM: constexpr,
) -> None:
    columns = begin(SM) * COLUMNS + tl.arange(0, COLUMNS)
    count, mean, squares = _merged(moments, parts, columns, C, ROWS)
    store_part(out, tl.zeros((), tl.int32), count, mean, squares, columns, columns < C, C)


def merge_moments(moments: Tensor, out: Tensor) -> None:
    channels = moments.shape[2]
    sizes = {"C": channels, "ROWS": MERGE.rows, "COLUMNS": MERGE.columns}
    launch(_merge_moments, cdiv(channels, MERGE.columns), MERGE, moments, len(moments), out, **sizes)


@triton.jit
def _update(running: tensor, value: tensor, momentum: tensor, columns: tensor, mask: tensor) -> None:
    old = load_floats(running, columns, mask)
    tl.debug_barrier()  # several threads hold each value: all must have read it before one writes
    tl.store(running + columns, old + momentum * (value - old), mask)


@triton.jit(do_not_specialize=["parts"])
def _norm_affine(
    moments: tensor,
    parts: tensor,
    gamma: tensor,
    beta: tensor,
    bias: tensor,
    running_mean: tensor,
    running_var: tensor,
    steps: tensor,
    momentum: tensor,
    eps: tensor,
    affine: tensor,
    COVERED: constexpr,
    C: constexpr,
    ROWS: constexpr,
    COLUMNS: constexpr,
    SM: constexpr,
) -> None:
    program = begin(SM)
    columns = program * COLUMNS + tl.arange(0, COLUMNS)
    covered, zeros = columns < COVERED, tl.zeros((COLUMNS,), tl.float32)
    gammas, betas = load_floats(gamma, columns, covered), load_floats(beta, columns, covered)
    biases = zeros
    if bias is not None:
        biases = load_floats(bias, columns, covered)
    if moments is None:
        mean = load_floats(running_mean, columns, covered) - biases
        var, inv_count = load_floats(running_var, columns, covered), zeros
    else:
        count, mean, squares = _merged(moments, parts, columns, C, ROWS)
        inv_count = 1.0 / tl.maximum(count, 1.0)
        var = squares * inv_count
        if running_mean is not None:
            _update(running_mean, mean + biases, momentum, columns, covered & (count > 0))
            _update(
                running_var, squares / tl.maximum(count - 1.0, 1.0), momentum, columns, covered & (count > 0)
            )
            if program == 0:
                tl.atomic_add(steps, 1, sem="relaxed")
    rstd = tl.where(covered, 1.0 / tl.sqrt_rn(var + eps), 1.0)
    scale = tl.where(covered, gammas * rstd, 1.0)
    mean = tl.where(covered, mean, 0.0)
    tl.store(affine + SCALE * C + columns, scale, columns < C)
    tl.store(affine + SHIFT * C + columns, betas - mean * scale, columns < C)
    tl.store(affine + MEAN * C + columns, mean, columns < C)
    tl.store(affine + RSTD * C + columns, rstd, columns < C)
    tl.store(affine + INV_COUNT * C + columns, tl.where(covered, inv_count, 0.0), columns < C)


def norm_affine(moments: Tensor | None, norm: Norm, affine: Tensor) -> None:
    assert norm.gamma is not None
    tile, channels = _RUNNING if moments is None else MERGE, affine.shape[1]
    launch(
        _norm_affine,
        cdiv(channels, tile.columns),
        tile,
        moments,
        0 if moments is None else len(moments),
        *(norm.gamma, norm.beta, norm.bias, norm.running_mean, norm.running_var, norm.steps),
        float(norm.momentum),
        float(norm.eps),
        affine,
        COVERED=len(norm.gamma),
        C=channels,
        ROWS=tile.rows,
        COLUMNS=tile.columns,
    )
