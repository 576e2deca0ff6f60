"""Backward of the temporal branches: one kernel for all that is element-wise, one for the convolutions."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from astm_fast.kernels.batch_norm import new_parts
from astm_fast.kernels.interface import Gradient, InputGradient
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
    pick,
    row_weights,
    store_empty_part,
    store_sums,
    through_activation,
)
from astm_fast.kernels.temporal_branches import branch_share, geometry
from astm_fast.kernels.temporal_conv import convolve
from astm_fast.kernels.tiles import Tile, tile_for
from astm_fast.kernels.weight_gradient import Taps, weight_gradient

# A program of the element-wise kernel slides over `depth` frames, with `rows * columns` values in each.
_SLIDE = Tile(rows=8, columns=64, depth=8, stages=1)  # an untimed judgement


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
def _credit_maximum(window: tl.tuple, credits: tl.tuple, grad: tensor, POOL: constexpr) -> tl.tuple:
    """Add `grad` to the credit of the window's first maximum."""
    best = window[0]
    for tap in tl.static_range(1, POOL):
        best = tl.maximum(best, window[tap])
    updated = ()
    for tap in tl.static_range(POOL):
        updated = updated + (credits[tap] + tl.where(window[tap] == best, grad, 0.0),)  # type: ignore[assignment]
        grad = tl.where(window[tap] == best, 0.0, grad)
    return updated


@triton.jit
def _shifted(items: tl.tuple, last: tensor, POOL: constexpr) -> tl.tuple:
    shifted = ()
    for tap in tl.static_range(1, POOL):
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
    C: constexpr,
    Q: constexpr,
    FIRSTS: constexpr,
    WIDTHS: constexpr,
    CONVS: constexpr,
    POOL: constexpr,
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
    tile, _, own = branch_share(begin(SM), 1, Q, COLUMNS)
    spans = tl.cdiv(frames, SPAN)
    lane, first = tile // spans * LANES + tl.arange(0, LANES), tile % spans * SPAN
    weights = row_weights(bodies, lane, lanes, V)
    present = (weights > 0)[:, None]
    body, joint = (lane // V).to(tl.int64)[:, None], (lane % V)[:, None]
    z_rows, u_rows = body * frames * V + joint, body * u_frames * V + joint
    pool, pool_ok = own + FIRSTS[CONVS], own < WIDTHS[CONVS]
    plain, plain_ok = own + FIRSTS[CONVS + 1], own < WIDTHS[CONVS + 1]
    pool_mask, plain_mask = present & pool_ok[None, :], present & plain_ok[None, :]
    pool_offsets = z_rows * C + pool[None, :]

    zeros = tl.zeros((LANES, COLUMNS), tl.float32)
    window, credits = (zeros,), (zeros,)
    for gap in tl.static_range(POOL - 1, 0, -1):
        z = _pool_input(target, pool_offsets, pool_mask, pool, first - gap, frames, V * C, C)
        window, credits = window + (z,), credits + (zeros,)  # type: ignore[assignment]
    pool_sum, pool_with_z, plain_sum, plain_with_z = zeros, zeros, zeros, zeros
    for step in range(SPAN + POOL - 1):
        newest = first + step
        centre, done = newest - POOL // 2, newest - (POOL - 1)
        entering = _pool_input(target, pool_offsets, pool_mask, pool, newest, frames, V * C, C)
        window = _shifted(window, entering, POOL)
        pooled = only_if((centre >= 0) & (centre < frames) & (centre % STRIDE == 0), pool_mask)
        grad = load_source(du, (u_rows + centre // STRIDE * V) * C + pool[None, :], pooled, pool, weights, C)
        credits = _credit_maximum(window, _shifted(credits, zeros, POOL), tl.where(pooled, grad, 0.0), POOL)

        # All loads come before the first store, so that they are under way together.
        writing = (done >= first) & (done < frames)
        sampled = writing & (done % STRIDE == 0)
        z_offsets, sampled_rows = (z_rows + done * V) * C + own[None, :], u_rows + done // STRIDE * V
        u_offsets = sampled_rows * C + own[None, :]
        convs, conv_masks = (), ()
        for conv in tl.static_range(CONVS):
            mask = only_if(sampled, present & (own < WIDTHS[conv])[None, :])
            dconv = load_source(du, u_offsets + FIRSTS[conv], mask, FIRSTS[conv] + own, weights, C)
            convs, conv_masks = convs + (dconv,), conv_masks + (mask,)  # type: ignore[assignment]
        read = only_if(sampled, plain_mask)
        direct = load_source(du, u_offsets + FIRSTS[CONVS + 1], read, plain, weights, C)
        direct = tl.where(read, direct, 0.0).to(tl.float32)
        pool_place, pool_writing = z_offsets + FIRSTS[CONVS], only_if(writing, pool_mask)
        plain_place, plain_writing = z_offsets + FIRSTS[CONVS + 1], only_if(writing, plain_mask)
        dpool = through_activation(credits[0], target, pool_place, pool_writing, pool, True, C)
        dplain = through_activation(direct, target, plain_place, plain_writing, plain, False, C)
        conv_rows = conv_du + sampled_rows * FIRSTS[CONVS]
        for conv in tl.static_range(CONVS):
            tl.store(conv_rows + (FIRSTS[conv] + own)[None, :], convs[conv], conv_masks[conv])
        tl.store(dz + pool_place, dpool[0], pool_writing)
        tl.store(dz + plain_place, dplain[0], plain_writing)
        pool_sum, pool_with_z = pool_sum + dpool[0], pool_with_z + dpool[1]
        plain_sum, plain_with_z = plain_sum + dplain[0], plain_with_z + dplain[1]
    for conv in tl.static_range(CONVS):
        store_empty_part(parts, tile, own + FIRSTS[conv], own < WIDTHS[conv], C)
    store_sums(parts, tile, target, pool_sum, pool_with_z, zeros, pool, pool_ok, C)
    store_sums(parts, tile, target, plain_sum, plain_with_z, zeros, plain, plain_ok, C)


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
    C: constexpr,
    Q: constexpr,
    SIDE: constexpr,
    FIRSTS: constexpr,
    WIDTHS: constexpr,
    CONVS: constexpr,
    TAPS: constexpr,
    DILATIONS: constexpr,
    STRIDE: constexpr,
    ROWS: constexpr,
    COLUMNS: constexpr,
    DEPTH: constexpr,
    PRECISION: constexpr,
    SM: constexpr,
) -> None:
    """`du` has the convolutions' channels only. `activated` gets their input, for the weights' gradient."""
    tile, branch, own = branch_share(begin(SM), CONVS, Q, COLUMNS)
    first, width = pick(branch, FIRSTS, CONVS), pick(branch, WIDTHS, CONVS)
    columns, ok = first + own, own < width
    # The first convolution also leaves the pool's zeros, and the last one those of the 1x1 branch.
    pool_ok = only_if(branch == 0, own < WIDTHS[CONVS])
    plain_ok = only_if(branch == CONVS - 1, own < WIDTHS[CONVS + 1])
    store_empty_part(parts, first_part + tile, own + FIRSTS[CONVS], pool_ok, C)
    store_empty_part(parts, first_part + tile, own + FIRSTS[CONVS + 1], plain_ok, C)
    if bodies is not None and all_skipped(bodies, tile * ROWS, ROWS, count, frames * V):
        store_empty_part(parts, first_part + tile, columns, ok, C)
        return
    rows = tile * ROWS + tl.arange(0, ROWS)
    weights = row_weights(bodies, rows, count, frames * V)
    offsets, mask = rows.to(tl.int64)[:, None] * C + columns[None, :], (weights > 0)[:, None] & ok[None, :]
    total = convolve(
        du, first, width, weight + branch * (TAPS * SIDE * SIDE) + own, ok, rows, weights,
        frames, u_frames, pick(branch, DILATIONS, CONVS),
        V, FIRSTS[CONVS], SIDE, TAPS, STRIDE, True, SIDE * SIDE, SIDE, DEPTH, PRECISION, SM,
    )  # fmt: skip
    grad, with_x, unused, value = through_activation(total, target, offsets, mask, columns, True, C)
    tl.store(dz + offsets, grad, mask)
    if activated is not None:
        tl.store(activated + rows.to(tl.int64)[:, None] * FIRSTS[CONVS] + columns[None, :], value, mask)
    store_sums(parts, first_part + tile, target, grad, with_x, unused, columns, ok, C)


def temporal_branches_backward(
    grad: Gradient,
    z: Tensor,
    affine: Tensor,
    weight: Tensor,
    dilations: tuple[int, ...],
    pool: int,
    widths: tuple[int, ...],
    stride: int,
    bodies: Tensor | None,
    dz: InputGradient,
    dweight: Tensor | None,
) -> None:
    (body_count, frames, joints, channels), u_frames = z.shape, grad.grad.shape[1]
    target, tile = Source(z, affine), tile_for("branches_input", z, channels)
    q, conv_widths = max(widths), widths[: len(dilations)]
    slide_columns, columns = fit(q, _SLIDE.columns, least=4), fit(q, tile.columns)
    lanes = _SLIDE.rows * _SLIDE.columns // slide_columns
    # Each kernel has parts of its own, with zeros for the other one's channels.
    slides = cdiv(body_count * joints, lanes) * cdiv(frames, _SLIDE.depth)
    tiles = cdiv(count_rows(z), tile.rows)
    parts = new_parts(z, slides + tiles, channels)
    conv_du = scratch(z, body_count, u_frames, joints, sum(conv_widths))
    activated = None if dweight is None else scratch(z, body_count, frames, joints, sum(conv_widths))
    sizes = geometry(weight, dilations, pool, widths) | {"V": joints, "STRIDE": stride}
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
        tiles * len(dilations) * cdiv(q, columns),
        tile,
        *(Source(conv_du), weight, target, dz.grad, parts, slides, activated),
        *(bodies, count_rows(z), frames, u_frames),
        **sizes,
        ROWS=tile.rows,
        COLUMNS=columns,
        DEPTH=fit(weight.shape[1], tile.depth),
        PRECISION=precision(z),
    )
    weight_parts = None
    if dweight is not None and activated is not None:
        taps = Taps(dilations, stride, conv_widths)
        weight_parts = weight_gradient("branches", conv_du, activated, taps, bodies, dweight)
    add_parts(weight_parts, [dweight], NormParts.of(parts, target, dz))
