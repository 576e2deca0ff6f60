"""Convolution over frames, 1x1 products included, and its transpose."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from astm_fast.kernels.activate import materialize
from astm_fast.kernels.batch_norm import new_parts
from astm_fast.kernels.interface import Activation, Gradient, InputGradient, Norm, Weight
from astm_fast.kernels.launch import cdiv, count_rows, fit, launch, precision, scratch
from astm_fast.kernels.partial_sums import NormParts, add_parts
from astm_fast.kernels.rows import (
    Source,
    all_skipped,
    begin,
    finished,
    load_source,
    row_weights,
    store_empty_part,
    store_output,
    store_sums,
    through_activation,
)
from astm_fast.kernels.tiles import Tile, tile_for
from astm_fast.kernels.weight_gradient import Taps, weight_gradient

# In place of `None`, which Triton 3.6 cannot compare a tuple with.
_NOTHING = Source(None)  # type: ignore[arg-type]


@triton.jit
def source_rows(
    rows: tensor,
    shift: tensor,
    frames: tensor,
    source_frames: tensor,
    V: constexpr,
    STRIDE: constexpr,
    TRANSPOSED: constexpr,
) -> tuple[tensor, tensor]:
    """The rows that a tap `shift` frames away reads, and whether they exist."""
    body = rows // (frames * V)
    frame = rows // V - body * frames
    if TRANSPOSED:
        frame -= shift
        exists = (frame >= 0) & (frame % STRIDE == 0)
        frame //= STRIDE
    else:
        frame = frame * STRIDE + shift
        exists = frame >= 0
    return ((body * source_frames + frame) * V + rows % V).to(tl.int64), exists & (frame < source_frames)


@triton.jit
def convolve(
    source: tl.tuple,
    first_channel: tensor,
    width: tensor,
    weight: tensor,
    weight_ok: tensor,
    rows: tensor,
    weights: tensor,
    frames: tensor,
    source_frames: tensor,
    dilation: tensor,
    V: constexpr,
    C: constexpr,
    USED: constexpr,
    TAPS: constexpr,
    STRIDE: constexpr,
    TRANSPOSED: constexpr,
    TAP_STEP: constexpr,
    CHANNEL_STEP: constexpr,
    DEPTH: constexpr,
    PRECISION: constexpr,
    SM: constexpr,
) -> tensor:
    """One tile of a convolution of `width`, at most `USED`, of the source's C channels.

    `weight` points, for each column of the tile, at its first tap and channel. The source is plain, or has
    an activation.
    """
    steps: constexpr = (USED + DEPTH - 1) // DEPTH
    padded: constexpr = TAPS > 1 or (TRANSPOSED and STRIDE > 1)
    total = tl.zeros((rows.shape[0], weight.shape[0]), tl.float32)
    for step in range(TAPS * steps):
        tap = step // steps if TAPS > 1 else 0
        used = (step % steps * DEPTH if steps > 1 else 0) + tl.arange(0, DEPTH)
        read, ok = rows.to(tl.int64), weights > 0
        if TAPS > 1 or STRIDE > 1:
            shift = (tap - TAPS // 2) * dilation
            read, exists = source_rows(rows, shift, frames, source_frames, V, STRIDE, TRANSPOSED)
            ok &= exists
        channels = first_channel + used
        offsets, mask = read[:, None] * C + channels[None, :], ok[:, None] & (used < width)[None, :]
        x = load_source(source, offsets, mask, channels, weights, C)
        if (padded or USED % DEPTH != 0) and source.affine is not None:
            x = tl.where(mask, x, 0.0)
        place = weight[None, :] + (tap * TAP_STEP + used * CHANNEL_STEP)[:, None]
        w = tl.load(place, (used < width)[:, None] & weight_ok[None, :], 0.0)
        total = tl.dot(x, w, total, input_precision=PRECISION)
        if source.affine is not None:  # then `x` is in registers, which the next turn overwrites
            total = finished(total, SM)
    return total


@triton.jit
def _write_source(
    pending: tl.tuple,
    out: tensor,
    rows: tensor,
    weights: tensor,
    frames: tensor,
    source_frames: tensor,
    V: constexpr,
    C: constexpr,
    STRIDE: constexpr,
    DEPTH: constexpr,
) -> None:
    """Write the rows of a gradient that this program alone reads in a transposed convolution of one tap."""
    read, ok = rows.to(tl.int64), weights > 0
    if STRIDE > 1:
        read, exists = source_rows(rows, 0, frames, source_frames, V, STRIDE, True)
        ok &= exists
    for first in range(0, C, DEPTH):
        channels = first + tl.arange(0, DEPTH)
        offsets, mask = read[:, None] * C + channels[None, :], ok[:, None] & (channels < C)[None, :]
        tl.store(out + offsets, load_source(pending, offsets, mask, channels, weights, C), mask)
    tl.debug_barrier()


@triton.jit(do_not_specialize=["count", "frames", "source_frames"])
def _temporal_conv(
    source: tl.tuple,
    weight: tensor,
    out: tensor,
    parts: tensor,
    pending: tl.tuple,
    target: tl.tuple,
    target_copy: tensor,
    bodies: tensor,
    count: tensor,
    frames: tensor,
    source_frames: tensor,
    V: constexpr,
    C_SOURCE: constexpr,
    C: constexpr,
    C_SLICE: constexpr,
    TAPS: constexpr,
    STRIDE: constexpr,
    DILATION: constexpr,
    TRANSPOSED: constexpr,
    TURNS: constexpr,
    ROWS: constexpr,
    COLUMNS: constexpr,
    DEPTH: constexpr,
    PRECISION: constexpr,
    SM: constexpr,
) -> None:
    """Forward, `parts` gets the moments. Transposed, the result goes back through `target`'s activation.

    With `pending`, a program first writes its rows of the source from that, then takes all columns in turn.
    """
    program = begin(SM)
    across: constexpr = (C + COLUMNS - 1) // COLUMNS
    tile, first_column = program // (across // TURNS), program % (across // TURNS) * COLUMNS
    if bodies is not None and all_skipped(bodies, tile * ROWS, ROWS, count, frames * V):
        for turn in range(TURNS):
            skipped = first_column + turn * COLUMNS + tl.arange(0, COLUMNS)
            store_empty_part(parts, tile, skipped, skipped < C, C)
        return
    rows = tile * ROWS + tl.arange(0, ROWS)
    weights = row_weights(bodies, rows, count, frames * V)
    if pending.x is not None:
        _write_source(pending, source.x, rows, weights, frames, source_frames, V, C_SOURCE, STRIDE, DEPTH)
    for turn in range(TURNS):
        columns = first_column + turn * COLUMNS + tl.arange(0, COLUMNS)
        ok = columns < C
        if TRANSPOSED:
            firsts = weight + (columns // C_SLICE * (C_SOURCE * C_SLICE) + columns % C_SLICE)
        else:
            firsts = weight + columns * C_SOURCE
        total = convolve(
            source, 0, C_SOURCE, firsts, ok, rows, weights, frames, source_frames, DILATION,
            V, C_SOURCE, C_SOURCE, TAPS, STRIDE, TRANSPOSED, C_SOURCE * C, C_SLICE if TRANSPOSED else 1,
            DEPTH, PRECISION, SM,
        )  # fmt: skip
        if TRANSPOSED and target.affine is not None:
            offsets = rows.to(tl.int64)[:, None] * C + columns[None, :]
            mask = (weights > 0)[:, None] & ok[None, :]
            grad, with_x, with_residual, value = through_activation(
                total, target, offsets, mask, columns, True, C
            )
            tl.store(out + offsets, grad, mask)
            if target_copy is not None:
                tl.store(target_copy + offsets, value, mask)
            store_sums(parts, tile, target, grad, with_x, with_residual, columns, ok, C)
        else:
            store_output(total, out, target, parts, tile, rows, weights, columns, ok, C)


def _run(
    tile: Tile,
    source: Source,
    weight: Tensor,
    out: Tensor,
    measure: bool,
    bodies: Tensor | None,
    target: Source,
    pending: Source = _NOTHING,
    target_copy: Tensor | None = None,
    **geometry: Any,
) -> Tensor | None:
    count, channels, source_channels = count_rows(out), out.shape[3], source.x.shape[3]
    tiles, columns = cdiv(count, tile.rows), fit(channels, tile.columns)
    turns = 1 if pending.x is None else cdiv(channels, columns)
    parts = new_parts(out, tiles, channels, measure)
    launch(
        _temporal_conv,
        tiles * cdiv(channels, columns) // turns,
        tile,
        *(source, weight, out, parts, pending, target, target_copy),
        *(bodies, count, out.shape[1], source.x.shape[1]),
        V=out.shape[2],
        C_SOURCE=source_channels,
        C=channels,
        C_SLICE=weight.shape[2],
        TURNS=turns,
        ROWS=tile.rows,
        COLUMNS=columns,
        DEPTH=fit(source_channels, tile.depth),
        PRECISION=precision(out),
        **geometry,
    )
    return parts


def _role(weight: Tensor, activated: bool = False) -> str:
    """The kind of product, by which its tile is looked up."""
    taps, c_out, c_in = weight.shape
    if taps > 1:
        return "taps"
    role = "narrow" if c_out < c_in else "pointwise"
    return f"{role}_activated" if activated else role


def temporal_conv(
    x: Tensor,
    before: Activation,
    weight: Weight,
    stride: int,
    dilation: int,
    norm: Norm,
    bodies: Tensor | None,
    out: Tensor,
) -> Tensor | None:
    source, taps = Source(x, *before), len(weight.value)
    tile = tile_for(_role(weight.value, activated=not source.is_plain()), x, max(weight.value.shape[1:]))
    if taps > 1:
        source = materialize(source, bodies)
    geometry: dict[str, Any] = {"TAPS": taps, "STRIDE": stride, "DILATION": dilation, "TRANSPOSED": False}
    return _run(tile, source, weight.value, out, norm.training, bodies, Source(out), **geometry)


def transposed_conv(
    role: str,
    grad: Gradient,
    weight: Tensor,
    stride: int,
    target: Source,
    bodies: Tensor | None,
    dx: Tensor,
    target_copy: Tensor | None = None,
    dilation: int = 1,
) -> tuple[Tensor, Tensor | None]:
    """Fill `dx`, and `target_copy` with the target's value. Returns the gradient and the parts of the sums.

    If `dx` has the channels of all the weight's slices, they are laid side by side rather than used as taps.
    """
    source, pending = Source.of_gradient(grad), _NOTHING
    taps = len(weight) * weight.shape[2] // dx.shape[3]
    tile = tile_for(f"{role}_input", dx, max(weight.shape[1:]))
    # A program that works out its own rows has all their columns, and there may be too few such programs.
    too_few = dx.shape[3] > tile.columns and cdiv(count_rows(dx), tile.rows) < tile.programs
    if taps > 1 or too_few:
        source = materialize(source, bodies)
    elif not source.is_plain():
        source, pending = Source(scratch(source.x, *source.x.shape)), source
    geometry = {"TAPS": taps, "STRIDE": stride, "DILATION": dilation, "TRANSPOSED": True}
    measure = not target.is_plain()
    return source.x, _run(tile, source, weight, dx, measure, bodies, target, pending, target_copy, **geometry)


def temporal_conv_backward(
    grad: Gradient,
    x: Tensor,
    before: Activation,
    weight: Tensor,
    stride: int,
    dilation: int,
    bodies: Tensor | None,
    dx: InputGradient,
    dweight: Tensor | None,
) -> None:
    target = Source(x, *before)
    activated = None if dweight is None or target.is_plain() else scratch(x, *x.shape)
    norm_parts = weight_parts = None
    if dx.grad is not None:
        role = _role(weight, activated=not target.is_plain())
        dy, norm_parts = transposed_conv(
            role, grad, weight, stride, target, bodies, dx.grad, activated, dilation
        )
    elif dweight is not None:
        dy = materialize(Source.of_gradient(grad), bodies).x
    if dweight is not None:
        factor = x if activated is None else activated
        weight_parts = weight_gradient(_role(weight), dy, factor, Taps((dilation,), stride), bodies, dweight)
    add_parts(weight_parts, [dweight], NormParts.of(norm_parts, target, dx))
