"""Backward of TMGM's branches: one kernel for all that is element-wise, and one for the two convolutions."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from astm_fast.backends import interface
from astm_fast.backends.interface import Gradient, InputGradient
from astm_fast.kernels.batch_norm import new_parts
from astm_fast.kernels.launch import cdiv, count_rows, fit, launch, precision, scratch
from astm_fast.kernels.partial_sums import NormParts, add_parts
from astm_fast.kernels.rows import (
    Source,
    all_skipped,
    begin,
    load_floats,
    load_source,
    normalised,
    only_if,
    row_weights,
    store_empty_part,
    store_sums,
    through_activation,
)
from astm_fast.kernels.temporal_branches import FAR, NEAR, POOL, REACH, TAPS, branch_share
from astm_fast.kernels.temporal_conv import convolve
from astm_fast.kernels.tiles import Tile, tile_for
from astm_fast.kernels.weight_gradient import Taps, weight_gradient

# A program of the element-wise kernel slides over `depth` frames, with `rows * columns` values in each.
_SLIDE = Tile(rows=8, columns=64, depth=8, stages=1)


@triton.jit
def _pool_input(
    target: tl.tuple,
    offsets: tensor,
    mask: tensor,
    columns: tensor,
    frame: tensor,
    frames: tensor,
    FRAME: constexpr,
    C: constexpr,
) -> tensor:
    """A frame as the pool sees it, before the ReLU. `offsets` are those of frame 0."""
    exists = only_if((frame >= 0) & (frame < frames), mask)
    z = load_floats(target.x, offsets + frame.to(tl.int64) * FRAME, exists)
    return tl.where(exists, normalised(z, target.affine, columns, C), float("-inf"))


@triton.jit
def _credit_maximum(window: tl.tuple, credits: tl.tuple, grad: tensor) -> tl.tuple:
    """Add `grad` to the credit of the window's first maximum."""
    best = window[0]
    for tap in tl.static_range(1, TAPS):
        best = tl.maximum(best, window[tap])
    updated = ()
    for tap in tl.static_range(TAPS):
        updated = updated + (credits[tap] + tl.where(window[tap] == best, grad, 0.0),)  # type: ignore[assignment]
        grad = tl.where(window[tap] == best, 0.0, grad)
    return updated


@triton.jit
def _shifted(items: tl.tuple, last: tensor) -> tl.tuple:
    shifted = ()
    for tap in tl.static_range(1, TAPS):
        shifted = shifted + (items[tap],)  # type: ignore[assignment]
    return shifted + (last,)


@triton.jit(do_not_specialize=["lanes", "frames", "u_frames"])
def _pool_backward(
    du: tl.tuple,
    conv_du: tensor,
    target: tl.tuple,
    dz: tensor,
    parts: tensor,
    bodies: tensor,
    lanes: tensor,
    frames: tensor,
    u_frames: tensor,
    V: constexpr,
    Q: constexpr,
    STRIDE: constexpr,
    LANES: constexpr,
    COLUMNS: constexpr,
    SPAN: constexpr,
    SM: constexpr,
) -> None:
    """Back through the pool and the 1x1 branch. `conv_du` gets the gradient of the convolutions' results.

    A lane is one joint of one body. A program slides the pool's window along its lanes, so that it loads a
    frame once and not once for each window. A frame is done when it leaves the window.
    """
    C: constexpr = 4 * Q
    tile, _, own = branch_share(begin(SM), 1, Q, COLUMNS)
    spans = tl.cdiv(frames, SPAN)
    lane, first = tile // spans * LANES + tl.arange(0, LANES), tile % spans * SPAN
    weights = row_weights(bodies, lane, lanes, V)
    mask = (weights > 0)[:, None] & (own < Q)[None, :]
    body, joint = (lane // V).to(tl.int64)[:, None], (lane % V)[:, None]
    z_rows, u_rows = body * frames * V + joint, body * u_frames * V + joint
    pool, plain = own + POOL * Q, own + 3 * Q
    pool_offsets = z_rows * C + pool[None, :]

    zeros = tl.zeros((LANES, COLUMNS), tl.float32)
    window, credits = (zeros,), (zeros,)
    for gap in tl.static_range(TAPS - 1, 0, -1):
        z = _pool_input(target, pool_offsets, mask, pool, first - gap, frames, V * C, C)
        window, credits = window + (z,), credits + (zeros,)  # type: ignore[assignment]
    pool_sum, pool_with_z, plain_sum, plain_with_z = zeros, zeros, zeros, zeros
    for step in range(SPAN + TAPS - 1):
        newest = first + step
        centre, done = newest - REACH, newest - (TAPS - 1)
        window = _shifted(window, _pool_input(target, pool_offsets, mask, pool, newest, frames, V * C, C))
        pooled = only_if((centre >= 0) & (centre < frames) & (centre % STRIDE == 0), mask)
        grad = load_source(du, (u_rows + centre // STRIDE * V) * C + pool[None, :], pooled, pool, weights, C)
        credits = _credit_maximum(window, _shifted(credits, zeros), tl.where(pooled, grad, 0.0))

        # All loads come before the first store, so that they are under way together.
        writing = only_if((done >= first) & (done < frames), mask)
        sampled = only_if(done % STRIDE == 0, writing)
        z_offsets, sampled_rows = (z_rows + done * V) * C + own[None, :], u_rows + done // STRIDE * V
        u_offsets = sampled_rows * C + own[None, :]
        near = load_source(du, u_offsets, sampled, own, weights, C)
        far = load_source(du, u_offsets + Q, sampled, Q + own, weights, C)
        direct = tl.where(sampled, load_source(du, u_offsets + 3 * Q, sampled, plain, weights, C), 0.0)
        dpool = through_activation(credits[0], target, z_offsets + POOL * Q, writing, pool, True, C)
        dplain = through_activation(
            direct.to(tl.float32), target, z_offsets + 3 * Q, writing, plain, False, C
        )
        tl.store(conv_du + sampled_rows * (2 * Q) + own[None, :], near, sampled)
        tl.store(conv_du + sampled_rows * (2 * Q) + (Q + own)[None, :], far, sampled)
        tl.store(dz + z_offsets + POOL * Q, dpool[0], writing)
        tl.store(dz + z_offsets + 3 * Q, dplain[0], writing)
        pool_sum, pool_with_z = pool_sum + dpool[0], pool_with_z + dpool[1]
        plain_sum, plain_with_z = plain_sum + dplain[0], plain_with_z + dplain[1]
    store_empty_part(parts, tile, own, own < Q, C)
    store_empty_part(parts, tile, Q + own, own < Q, C)
    store_sums(parts, tile, target, pool_sum, pool_with_z, zeros, pool, own < Q, C)
    store_sums(parts, tile, target, plain_sum, plain_with_z, zeros, plain, own < Q, C)


@triton.jit(do_not_specialize=["first_part", "count", "frames", "u_frames"])
def _branch_convs_backward(
    du: tl.tuple,
    weight: tensor,
    target: tl.tuple,
    dz: tensor,
    parts: tensor,
    first_part: tensor,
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
    SM: constexpr,
) -> None:
    """`du` has the convolutions' channels only. `activated` gets their input, for the weights' gradient."""
    C: constexpr = 4 * Q
    tile, branch, own = branch_share(begin(SM), 2, Q, COLUMNS)
    columns, ok = branch * Q + own, own < Q
    store_empty_part(parts, first_part + tile, 2 * Q + columns, ok, C)
    if bodies is not None and all_skipped(bodies, tile * ROWS, ROWS, count, frames * V):
        store_empty_part(parts, first_part + tile, columns, ok, C)
        return
    rows = tile * ROWS + tl.arange(0, ROWS)
    weights = row_weights(bodies, rows, count, frames * V)
    offsets, mask = rows.to(tl.int64)[:, None] * C + columns[None, :], (weights > 0)[:, None] & ok[None, :]
    total = convolve(
        du, branch * Q, weight + branch * (TAPS * Q * Q) + own, ok, rows, weights,
        frames, u_frames, tl.where(branch == 0, NEAR, FAR),
        V, 2 * Q, Q, TAPS, STRIDE, True, Q * Q, Q, DEPTH, PRECISION, SM,
    )  # fmt: skip
    grad, with_x, unused, value = through_activation(total, target, offsets, mask, columns, True, C)
    tl.store(dz + offsets, grad, mask)
    if activated is not None:
        tl.store(activated + rows.to(tl.int64)[:, None] * (2 * Q) + columns[None, :], value, mask)
    store_sums(parts, first_part + tile, target, grad, with_x, unused, columns, ok, C)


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
    (body_count, frames, joints, channels), u_frames = z.shape, grad.grad.shape[1]
    q, target, tile = channels // 4, Source(z, affine), tile_for("branches_input", z, channels)
    slide_columns, columns = fit(q, _SLIDE.columns, least=4), fit(q, tile.columns)
    lanes = _SLIDE.rows * _SLIDE.columns // slide_columns
    # Each kernel has parts of its own, with zeros for the other one's channels.
    slides = cdiv(body_count * joints, lanes) * cdiv(frames, _SLIDE.depth)
    tiles = cdiv(count_rows(z), tile.rows)
    parts = new_parts(z, slides + tiles, channels)
    conv_du = scratch(z, body_count, u_frames, joints, 2 * q)
    activated = None if dweight is None else scratch(z, body_count, frames, joints, 2 * q)
    sizes = {"V": joints, "Q": q, "STRIDE": stride}
    launch(
        _pool_backward,
        slides * cdiv(q, slide_columns),
        _SLIDE,
        *(Source.of_gradient(grad), conv_du, target, dz.grad, parts),
        *(bodies, body_count * joints, frames, u_frames),
        **sizes,
        LANES=lanes,
        COLUMNS=slide_columns,
        SPAN=_SLIDE.depth,
    )
    launch(
        _branch_convs_backward,
        tiles * 2 * cdiv(q, columns),
        tile,
        *(Source(conv_du), weight, target, dz.grad, parts, slides, activated),
        *(bodies, count_rows(z), frames, u_frames),
        **sizes,
        ROWS=tile.rows,
        COLUMNS=columns,
        DEPTH=fit(q, tile.depth),
        PRECISION=precision(z),
    )
    weight_parts = None
    if dweight is not None and activated is not None:
        taps = Taps(interface.BRANCH_DILATIONS, stride)
        weight_parts = weight_gradient("branches", conv_du, activated, taps, bodies, dweight)
    add_parts(weight_parts, [dweight], NormParts.of(parts, target, dz))
