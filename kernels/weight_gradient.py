"""A convolution weight's gradient: a product summed over all rows, in spans that are added in order."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from astm_fast.kernels.launch import cdiv, count_rows, fit, launch, precision, scratch, starts
from astm_fast.kernels.rows import begin, pick
from astm_fast.kernels.tiles import tile_for

# A span's bodies are held as the bits of one integer, so that no load of its loop waits for another.
_SPAN_BODIES = 60


class Taps(NamedTuple):
    """Which channels and frames of `x` each slice of a weight `(groups * taps, C_out, C_in)` multiplies.

    Group g has `dilations[g]`, and the next `widths[g]` channels of both `x` and the gradient; the rest of
    its slices is padding. Without `widths`, one group has all channels.
    """

    dilations: tuple[int, ...] = (1,)
    stride: int = 1
    widths: tuple[int, ...] = ()


@triton.jit(do_not_specialize=["count", "span", "frames", "x_frames"])
def _weight_gradient(
    grad: tensor,
    x: tensor,
    parts: tensor,
    bodies: tensor,
    count: tensor,
    span: tensor,
    frames: tensor,
    x_frames: tensor,
    V: constexpr,
    GRAD_WIDTH: constexpr,
    X_WIDTH: constexpr,
    GROUPS: constexpr,
    TAPS: constexpr,
    C_OUT: constexpr,
    C_IN: constexpr,
    STRIDE: constexpr,
    DILATIONS: constexpr,
    FIRSTS: constexpr,
    WIDTHS: constexpr,
    PADDED: constexpr,
    ROWS: constexpr,
    COLUMNS: constexpr,
    DEPTH: constexpr,
    PRECISION: constexpr,
    SM: constexpr,
) -> None:
    program = begin(SM)
    across: constexpr = (C_OUT + COLUMNS - 1) // COLUMNS
    down: constexpr = (TAPS * C_IN + ROWS - 1) // ROWS
    outs = program % across * COLUMNS + tl.arange(0, COLUMNS)
    ins = program // across % down * ROWS + tl.arange(0, ROWS)  # tap and channel
    group, part = program // (across * down) % GROUPS, program // (across * down * GROUPS)
    tap, channel = ins // C_IN, ins % C_IN
    shifted: constexpr = TAPS > 1 or STRIDE > 1
    shift = (tap - TAPS // 2) * pick(group, DILATIONS, GROUPS)
    first_channel = pick(group, FIRSTS, GROUPS)
    x_columns = shift * (V * X_WIDTH) + first_channel + channel if shifted else first_channel + ins
    ins_ok, outs_ok = ins < TAPS * C_IN, outs < C_OUT
    if PADDED:
        ins_ok &= channel < pick(group, WIDTHS, GROUPS)
        outs_ok &= outs < pick(group, WIDTHS, GROUPS)

    first, body_rows = part * span, frames * V
    end, first_body = tl.minimum(first + span, count), first // body_rows
    if bodies is not None:
        slots = tl.arange(0, 64)
        present = tl.load(bodies + first_body + slots, first_body + slots <= (end - 1) // body_rows, 0.0) > 0
        bits = tl.sum(present.to(tl.int64) << slots.to(tl.int64))

    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(first, end, DEPTH):
        rows = start + tl.arange(0, DEPTH)
        body, ok = rows // body_rows, rows < end
        if bodies is not None:
            ok &= (bits >> ((body - first_body) & 63).to(tl.int64)) & 1 != 0
        x_rows, x_mask = rows, ok[:, None] & ins_ok[None, :]
        if shifted:
            frame = (rows - body * body_rows) // V * STRIDE
            x_rows = (body * x_frames + frame) * V + rows % V
            source_frame = frame[:, None] + shift[None, :]
            x_mask &= (source_frame >= 0) & (source_frame < x_frames)
        left = tl.load(x + x_rows.to(tl.int64)[:, None] * X_WIDTH + x_columns[None, :], x_mask, 0.0)
        place = grad + rows.to(tl.int64)[:, None] * GRAD_WIDTH + (first_channel + outs)[None, :]
        right = tl.load(place, ok[:, None] & outs_ok[None, :], 0.0)
        total = tl.dot(tl.trans(left), right, total, input_precision=PRECISION)

    result = parts + (part.to(tl.int64) * GROUPS + group) * (TAPS * C_OUT * C_IN)
    result += (tap * (C_OUT * C_IN) + channel)[:, None] + outs[None, :] * C_IN
    tl.store(result, total, (ins < TAPS * C_IN)[:, None] & (outs < C_OUT)[None, :])


def weight_gradient(
    role: str, grad: Tensor, x: Tensor, taps: Taps, bodies: Tensor | None, dweight: Tensor
) -> Tensor:
    """The parts whose sum is `dweight`."""
    groups, (slices, c_out, c_in) = len(taps.dilations), dweight.shape
    tile = tile_for(f"{role}_weight", x, max(groups * grad.shape[3], c_in))
    ins, count = slices // groups * c_in, count_rows(grad)
    rows, columns = fit(ins, tile.rows), fit(c_out, tile.columns)
    tiles = groups * cdiv(ins, rows) * cdiv(c_out, columns)
    span = max(cdiv(count, max(tile.programs // tiles, 1) * tile.depth), 2) * tile.depth
    if bodies is not None:
        span = min(span, _SPAN_BODIES * grad.shape[1] * grad.shape[2])
    parts = scratch(x, cdiv(count, span), dweight.numel(), dtype=torch.float32)
    launch(
        _weight_gradient,
        tiles * len(parts),
        tile,
        *(grad, x, parts, bodies, count, span, grad.shape[1], x.shape[1]),
        V=x.shape[2],
        GRAD_WIDTH=grad.shape[3],
        X_WIDTH=x.shape[3],
        GROUPS=groups,
        TAPS=slices // groups,
        C_OUT=c_out,
        C_IN=c_in,
        STRIDE=taps.stride,
        DILATIONS=taps.dilations,
        FIRSTS=starts(taps.widths),
        WIDTHS=taps.widths or (c_in,),
        PADDED=any(width < c_in for width in taps.widths),
        ROWS=rows,
        COLUMNS=columns,
        DEPTH=tile.depth,
        PRECISION=precision(x),
    )
    return parts
