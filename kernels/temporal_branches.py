"""TMGM's branches. A program has one tile of rows of one branch."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from astm_fast.backends import interface
from astm_fast.backends.interface import Activation, Gradient, InputGradient, Weight
from astm_fast.kernels.activate import materialise
from astm_fast.kernels.batch_norm import new_parts, norm_sums
from astm_fast.kernels.launch import cdiv, count_rows, fit, launch, precision, scratch
from astm_fast.kernels.rows import (
    Source,
    all_skipped,
    begin,
    load_floats,
    normalised,
    only_if,
    row_weights,
    store_empty_part,
    store_output,
    store_sums,
    through_activation,
)
from astm_fast.kernels.temporal_conv import convolve, source_rows
from astm_fast.kernels.tiles import Tile, tile_for
from astm_fast.kernels.weight_gradient import Taps, weight_gradient

TAPS, REACH = constexpr(interface.BRANCH_TAPS), constexpr(interface.BRANCH_TAPS // 2)
NEAR, FAR = (constexpr(dilation) for dilation in interface.BRANCH_DILATIONS)
POOL = constexpr(2)  # the third branch; the convolutions come before it and the 1x1 branch after


@triton.jit
def _share(program: tensor, Q: constexpr, COLUMNS: constexpr) -> tuple[tensor, tensor, tensor]:
    """The program's tile of rows, its branch, and its channels within the branch."""
    across: constexpr = (Q + COLUMNS - 1) // COLUMNS
    return program // (4 * across), program // across % 4, program % across * COLUMNS + tl.arange(0, COLUMNS)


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
    TRANSPOSED: constexpr,
) -> tuple[tensor, tensor]:
    read, exists = source_rows(rows, shift, frames, x_frames, V, STRIDE, TRANSPOSED)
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
    OVERLAP: constexpr,
) -> None:
    C: constexpr = 4 * Q
    tile, branch, own = _share(begin(OVERLAP), Q, COLUMNS)
    columns, ok = branch * Q + own, own < Q
    if bodies is not None and all_skipped(bodies, tile * ROWS, ROWS, count, frames * V):
        store_empty_part(moments, tile, columns, ok, C)
        return
    rows = tile * ROWS + tl.arange(0, ROWS)
    weights = row_weights(bodies, rows, count, frames * V)
    if branch < POOL:
        total = convolve(
            source, branch * Q, weight + (branch * TAPS * Q + own) * Q, ok, None, False, rows, weights,
            frames, z_frames, tl.where(branch == 0, NEAR, FAR),
            V, C, Q, TAPS, STRIDE, False, Q * Q, 1, DEPTH, PRECISION,
        )  # fmt: skip
        store_output(total, out, after, moments, tile, rows, weights, columns, ok, C)
    else:
        mask = (weights > 0)[:, None] & ok[None, :]
        y, _ = _load_shifted(source.x, rows, 0, columns, mask, frames, z_frames, V, C, STRIDE, False)
        if branch == POOL:
            y = tl.zeros_like(y)  # the ReLU
            for shift in tl.static_range(-REACH, REACH + 1):
                z, exists = _load_shifted(
                    source.x, rows, shift, columns, mask, frames, z_frames, V, C, STRIDE, False
                )
                z = tl.where(exists, normalised(z, source.affine, columns, C), 0.0)
                y = tl.maximum(y, z, propagate_nan=tl.PropagateNan.ALL)
        store_output(y, out, after, moments, tile, rows, weights, columns, ok, C)


@triton.jit
def _pool_gradient(
    du: tensor,
    target: tl.tuple,
    rows: tensor,
    columns: tensor,
    mask: tensor,
    frames: tensor,
    u_frames: tensor,
    V: constexpr,
    C: constexpr,
    STRIDE: constexpr,
) -> tensor:
    """A frame gets a window's gradient if it beats the window's earlier frames and no later one beats it."""
    z, _ = _load_shifted(target.x, rows, 0, columns, mask, frames, frames, V, C, 1, False)
    own = normalised(z, target.affine, columns, C)
    # How many frames in a row, on each side, leave the maximum to this one.
    earlier, later = tl.full(z.shape, TAPS - 1, tl.int32), tl.full(z.shape, TAPS - 1, tl.int32)
    for gap in tl.static_range(TAPS - 1, 0, -1):
        z, exists = _load_shifted(target.x, rows, -gap, columns, mask, frames, frames, V, C, 1, False)
        earlier = tl.where(exists & (normalised(z, target.affine, columns, C) >= own), gap - 1, earlier)
        z, exists = _load_shifted(target.x, rows, gap, columns, mask, frames, frames, V, C, 1, False)
        later = tl.where(exists & (normalised(z, target.affine, columns, C) > own), gap - 1, later)
    total = tl.zeros_like(own)
    for shift in tl.static_range(-REACH, REACH + 1):
        grad, _ = _load_shifted(du, rows, shift, columns, mask, frames, u_frames, V, C, STRIDE, True)
        total += tl.where((earlier >= REACH + shift) & (later >= REACH - shift), grad, 0.0)
    return total


@triton.jit(do_not_specialize=["count", "frames", "u_frames"])
def _temporal_branches_backward(
    du: tl.tuple,
    weight: tensor,
    target: tl.tuple,
    dz: tensor,
    parts: tensor,
    activated: tensor,
    bodies: tensor,
    count: tensor,
    frames: tensor,
    u_frames: tensor,
    V: constexpr,
    Q: constexpr,
    STRIDE: constexpr,
    ROWS: constexpr,
    COLUMNS: constexpr,
    DEPTH: constexpr,
    PRECISION: constexpr,
    OVERLAP: constexpr,
) -> None:
    """`activated` gets the input of the two convolutions, for their weights' gradient."""
    C: constexpr = 4 * Q
    tile, branch, own = _share(begin(OVERLAP), Q, COLUMNS)
    columns, ok = branch * Q + own, own < Q
    if bodies is not None and all_skipped(bodies, tile * ROWS, ROWS, count, frames * V):
        store_empty_part(parts, tile, columns, ok, C)
        return
    rows = tile * ROWS + tl.arange(0, ROWS)
    weights = row_weights(bodies, rows, count, frames * V)
    offsets, mask = rows.to(tl.int64)[:, None] * C + columns[None, :], (weights > 0)[:, None] & ok[None, :]
    if branch < POOL:
        total = convolve(
            du, branch * Q, weight + branch * (TAPS * Q * Q) + own, ok, None, False, rows, weights,
            frames, u_frames, tl.where(branch == 0, NEAR, FAR),
            V, C, Q, TAPS, STRIDE, True, Q * Q, Q, DEPTH, PRECISION,
        )  # fmt: skip
    elif branch == POOL:
        total = _pool_gradient(du.x, target, rows, columns, mask, frames, u_frames, V, C, STRIDE)
    else:
        total, _ = _load_shifted(du.x, rows, 0, columns, mask, frames, u_frames, V, C, STRIDE, True)
    grad, with_x, unused, value = through_activation(total, target, offsets, mask, columns, branch <= POOL, C)
    tl.store(dz + offsets, grad, mask)
    if activated is not None:
        tl.store(
            activated + rows.to(tl.int64)[:, None] * (2 * Q) + columns[None, :],
            value,
            only_if(branch < POOL, mask),
        )
    store_sums(parts, tile, target, grad, with_x, unused, columns, ok, C)


def _cut(tile: Tile, out: Tensor, stride: int) -> tuple[int, int, dict[str, Any]]:
    """The row tiles and programs for `out`, and the kernel's constants."""
    q = out.shape[3] // 4
    tiles, columns = cdiv(count_rows(out), tile.rows), fit(q, tile.columns)
    sizes = {"V": out.shape[2], "Q": q, "STRIDE": stride, "ROWS": tile.rows, "COLUMNS": columns}
    return (
        tiles,
        tiles * 4 * cdiv(q, columns),
        sizes | {"DEPTH": fit(q, tile.depth), "PRECISION": precision(out)},
    )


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
    tile = tile_for("branches" if measure else "branches_closed", out, out.shape[3])
    tiles, programs, constants = _cut(tile, out, stride)
    moments = new_parts(out, tiles, out.shape[3], measure)
    args = (
        Source(z, affine),
        weight.value,
        out,
        after,
        moments,
        bodies,
        count_rows(out),
        out.shape[1],
        z.shape[1],
    )
    launch(_temporal_branches, programs, tile, z.device, *args, **constants)
    return moments


def temporal_branches_backward(
    grad: Gradient,
    z: Tensor,
    affine: Tensor,
    weight: Tensor,
    stride: int,
    bodies: Tensor | None,
    dz: InputGradient,
    dweight: Tensor | None,
) -> None:
    du, target = materialise(Source.of_gradient(grad), bodies), Source(z, affine)
    tile = tile_for("branches_input", z, z.shape[3])
    tiles, programs, constants = _cut(tile, z, stride)
    parts = new_parts(z, tiles, z.shape[3])
    activated = None if dweight is None else scratch(z, *z.shape[:3], z.shape[3] // 2)
    args = du, weight, target, dz.grad, parts, activated, bodies, count_rows(z), z.shape[1], du.x.shape[1]
    launch(_temporal_branches_backward, programs, tile, z.device, *args, **constants)
    norm_sums(parts, target, dz)
    if dweight is not None and activated is not None:
        weight_gradient(
            "branches", du.x, activated, Taps(interface.BRANCH_DILATIONS, stride), bodies, dweight
        )
