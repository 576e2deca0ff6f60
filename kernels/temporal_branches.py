"""TMGM's branches. A program has one tile of rows of one branch."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from astm_fast.backends import interface
from astm_fast.backends.interface import Activation, Weight
from astm_fast.kernels.batch_norm import new_parts
from astm_fast.kernels.launch import cdiv, count_rows, fit, launch, precision
from astm_fast.kernels.rows import (
    Source,
    all_skipped,
    begin,
    load_floats,
    normalised,
    row_weights,
    store_empty_part,
    store_output,
)
from astm_fast.kernels.temporal_conv import convolve, source_rows
from astm_fast.kernels.tiles import tile_for

TAPS, REACH = constexpr(interface.BRANCH_TAPS), constexpr(interface.BRANCH_TAPS // 2)
NEAR, FAR = (constexpr(dilation) for dilation in interface.BRANCH_DILATIONS)
POOL = constexpr(2)  # the third branch; the convolutions come before it and the 1x1 branch after


@triton.jit
def branch_share(
    program: tensor, BRANCHES: constexpr, Q: constexpr, COLUMNS: constexpr
) -> tuple[tensor, tensor, tensor]:
    """The program's tile of rows, its branch, and its channels within the branch."""
    across: constexpr = (Q + COLUMNS - 1) // COLUMNS
    own = program % across * COLUMNS + tl.arange(0, COLUMNS)
    return program // (BRANCHES * across), program // across % BRANCHES, own


@triton.jit
def _load_shifted(
    x: tensor,
    rows: tensor,
    shift: constexpr,
    columns: tensor,
    mask: tensor,
    frames: tensor,
    x_frames: tensor,
    V: constexpr,
    C: constexpr,
    STRIDE: constexpr,
) -> tuple[tensor, tensor]:
    read, exists = source_rows(rows, shift, frames, x_frames, V, STRIDE, False)
    mask &= exists[:, None]
    return load_floats(x, read[:, None] * C + columns[None, :], mask), mask


@triton.jit(do_not_specialize=["count", "frames", "z_frames"])
def _temporal_branches(
    source: tl.tuple,
    weight: tensor,
    out: tensor,
    after: tl.tuple,
    moments: tensor,
    bodies: tensor,
    count: tensor,
    frames: tensor,
    z_frames: tensor,
    V: constexpr,
    Q: constexpr,
    STRIDE: constexpr,
    ROWS: constexpr,
    COLUMNS: constexpr,
    DEPTH: constexpr,
    PRECISION: constexpr,
    SM: constexpr,
) -> None:
    C: constexpr = 4 * Q
    tile, branch, own = branch_share(begin(SM), 4, Q, COLUMNS)
    columns, ok = branch * Q + own, own < Q
    if bodies is not None and all_skipped(bodies, tile * ROWS, ROWS, count, frames * V):
        store_empty_part(moments, tile, columns, ok, C)
        return
    rows = tile * ROWS + tl.arange(0, ROWS)
    weights = row_weights(bodies, rows, count, frames * V)
    if branch < POOL:
        total = convolve(
            source, branch * Q, weight + (branch * TAPS * Q + own) * Q, ok, rows, weights,
            frames, z_frames, tl.where(branch == 0, NEAR, FAR),
            V, C, Q, TAPS, STRIDE, False, Q * Q, 1, DEPTH, PRECISION, SM,
        )  # fmt: skip
        store_output(total, out, after, moments, tile, rows, weights, columns, ok, C)
    else:
        mask = (weights > 0)[:, None] & ok[None, :]
        y, _ = _load_shifted(source.x, rows, 0, columns, mask, frames, z_frames, V, C, STRIDE)
        if branch == POOL:
            y = tl.zeros_like(y)  # the ReLU
            for shift in tl.static_range(-REACH, REACH + 1):
                z, exists = _load_shifted(
                    source.x, rows, shift, columns, mask, frames, z_frames, V, C, STRIDE
                )
                z = tl.where(exists, normalised(z, source.affine, columns, C), 0.0)
                y = tl.maximum(y, z, propagate_nan=tl.PropagateNan.ALL)
        store_output(y, out, after, moments, tile, rows, weights, columns, ok, C)


def temporal_branches(
    z: Tensor,
    affine: Tensor,
    weight: Weight,
    stride: int,
    after: Activation,
    measure: bool,
    bodies: Tensor | None,
    out: Tensor,
) -> Tensor | None:
    count, channels = count_rows(out), out.shape[3]
    tile = tile_for("branches" if measure else "branches_closed", out, channels)
    q, tiles = channels // 4, cdiv(count, tile.rows)
    columns, moments = fit(q, tile.columns), new_parts(out, tiles, channels, measure)
    launch(
        _temporal_branches,
        tiles * 4 * cdiv(q, columns),
        tile,
        *(Source(z, affine), weight.value, out, after, moments, bodies, count, out.shape[1], z.shape[1]),
        V=out.shape[2],
        Q=q,
        STRIDE=stride,
        ROWS=tile.rows,
        COLUMNS=columns,
        DEPTH=fit(q, tile.depth),
        PRECISION=precision(out),
    )
    return moments
