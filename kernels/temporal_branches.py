"""The temporal branches. A program has one tile of rows of one branch."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from astm_fast.kernels.batch_norm import new_parts
from astm_fast.kernels.interface import Activation, Norm, Weight
from astm_fast.kernels.launch import cdiv, count_rows, fit, launch, precision, starts
from astm_fast.kernels.rows import (
    Source,
    all_skipped,
    begin,
    load_floats,
    normalised,
    pick,
    row_weights,
    store_empty_part,
    store_output,
)
from astm_fast.kernels.temporal_conv import convolve, source_rows
from astm_fast.kernels.tiles import tile_for


def geometry(
    weight: Tensor, dilations: tuple[int, ...], pool: int, widths: tuple[int, ...]
) -> dict[str, Any]:
    """The constants that describe the branches. The convolutions come first, then the pool and the copy.

    Q is the width of the widest branch, and SIDE that of the weight.
    """
    firsts = starts(widths)
    sizes = {"C": firsts[-1], "Q": max(widths), "SIDE": weight.shape[1], "FIRSTS": firsts, "WIDTHS": widths}
    taps = len(weight) // len(dilations)
    return sizes | {"CONVS": len(dilations), "TAPS": taps, "DILATIONS": dilations, "POOL": pool}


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
    C: constexpr,
    Q: constexpr,
    SIDE: constexpr,
    FIRSTS: constexpr,
    WIDTHS: constexpr,
    CONVS: constexpr,
    TAPS: constexpr,
    DILATIONS: constexpr,
    POOL: constexpr,
    STRIDE: constexpr,
    ROWS: constexpr,
    COLUMNS: constexpr,
    DEPTH: constexpr,
    PRECISION: constexpr,
    SM: constexpr,
) -> None:
    tile, branch, own = branch_share(begin(SM), CONVS + 2, Q, COLUMNS)
    first, width = pick(branch, FIRSTS, CONVS + 2), pick(branch, WIDTHS, CONVS + 2)
    columns, ok = first + own, own < width
    if bodies is not None and all_skipped(bodies, tile * ROWS, ROWS, count, frames * V):
        store_empty_part(moments, tile, columns, ok, C)
        return
    rows = tile * ROWS + tl.arange(0, ROWS)
    weights = row_weights(bodies, rows, count, frames * V)
    if branch < CONVS:
        total = convolve(
            source, first, width, weight + (branch * TAPS * SIDE + own) * SIDE, ok, rows, weights,
            frames, z_frames, pick(branch, DILATIONS, CONVS),
            V, C, SIDE, TAPS, STRIDE, False, SIDE * SIDE, 1, DEPTH, PRECISION, SM,
        )  # fmt: skip
        store_output(total, out, after, moments, tile, rows, weights, columns, ok, C)
    else:
        mask = (weights > 0)[:, None] & ok[None, :]
        y, _ = _load_shifted(source.x, rows, 0, columns, mask, frames, z_frames, V, C, STRIDE)
        if branch == CONVS:
            y = tl.zeros_like(y)  # the ReLU
            for shift in tl.static_range(-(POOL // 2), POOL // 2 + 1):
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
    dilations: tuple[int, ...],
    pool: int,
    widths: tuple[int, ...],
    stride: int,
    after: Activation,
    norm: Norm,
    bodies: Tensor | None,
    out: Tensor,
) -> Tensor | None:
    count, channels = count_rows(out), out.shape[3]
    tile = tile_for("branches" if norm.training else "branches_closed", out, channels)
    tiles, columns = cdiv(count, tile.rows), fit(max(widths), tile.columns)
    moments = new_parts(out, tiles, channels, norm.training)
    launch(
        _temporal_branches,
        tiles * len(widths) * cdiv(max(widths), columns),
        tile,
        *(Source(z, affine), weight.value, out, after, moments, bodies, count, out.shape[1], z.shape[1]),
        V=out.shape[2],
        **geometry(weight.value, dilations, pool, widths),
        STRIDE=stride,
        ROWS=tile.rows,
        COLUMNS=columns,
        DEPTH=fit(weight.value.shape[2], tile.depth),
        PRECISION=precision(out),
    )
    return moments
