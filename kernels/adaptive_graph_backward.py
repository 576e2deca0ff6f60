"""Backward of `adaptive_graph.py`, on the same matrices of joints by columns."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from astm_fast.kernels.adaptive_graph import (
    load_biased,
    load_motion,
    metric_blocks,
    plan,
    score_factor,
    window,
)
from astm_fast.kernels.launch import cdiv, launch, scratch
from astm_fast.kernels.partial_sums import add_parts
from astm_fast.kernels.rows import begin, body_weight, load_floats, only_if, row_weights, segment_span
from astm_fast.kernels.tiles import Tile

_UNDO_TILE = Tile(rows=8, columns=256, stages=1)  # of `_undo_difference`; an untimed judgement


@triton.jit(do_not_specialize=["frames", "segments"])
def _adaptive_graph_backward(
    dgraph: tensor,
    e: tensor,
    parameter: tensor,
    scale: tensor,
    alpha: tensor,
    attention: tensor,
    out: tensor,
    parts: tensor,
    bodies: tensor,
    frames: tensor,
    segments: tensor,
    PART: constexpr,
    V: constexpr,
    SIDE: constexpr,
    K: constexpr,
    D: constexpr,
    MOTION: constexpr,
    JOINTS: constexpr,
    SLICE: constexpr,
    COLUMNS: constexpr,
    PRECISION: constexpr,
    SM: constexpr,
) -> None:
    """Each piece, or pair of pieces, of the channels has its own program.

    `out` is the gradient of `e`, or with MOTION of its differences, once for each piece that feeds them.
    A row of `parts` has one segment's gradients of the metric or bias, of `base` and of `alpha`.
    """
    program = begin(SM)
    WIDTH: constexpr = K * D if MOTION else 2 * K * D
    pieces: constexpr = (D + SLICE - 1) // SLICE
    pairs: constexpr = pieces * pieces if MOTION else pieces
    dtype: constexpr = e.dtype.element_ty
    pair, index = program % pairs, program // pairs
    down, across = pair % pieces, pair // pieces
    segment, k, body = index % segments, index // segments % K, index // (segments * K)
    source, target = tl.arange(0, JOINTS)[:, None], tl.arange(0, JOINTS)[None, :]
    present = body_weight(bodies, body) > 0
    offsets_in, stored = (
        (index.to(tl.int64) * SIDE + source) * SIDE + target,
        (source < SIDE) & (target < SIDE),
    )
    grad, weights = (
        load_floats(dgraph, offsets_in, only_if(present, stored)),
        load_floats(attention, offsets_in, only_if(present, stored)),
    )

    parts += (body.to(tl.int64) * segments + segment) * PART
    base_part = parts + (K * D * D if MOTION else 2 * K * D)
    expected = tl.sum(grad * weights, 0)
    tl.store(base_part + (k * V + source) * V + target, grad, only_if(pair == 0, (source < V) & (target < V)))
    tl.store(base_part + K * V * V + k, tl.sum(expected), pair == 0)

    first, length = segment_span(segment, segments, frames)
    # The factor is applied after the products, where it cannot push float16 values below their range.
    factor = tl.load(alpha + k) * score_factor(scale, length, MOTION)
    dscores = (weights * (grad - expected[None, :])).to(dtype)
    end = tl.where(present, tl.minimum(first + length, frames - 1) if MOTION else first + length, first)
    start_of_body = body.to(tl.int64) * frames * (V * WIDTH) + k * D
    e += start_of_body
    own = down * SLICE + tl.arange(0, SLICE)
    slots: constexpr = COLUMNS // SLICE
    if MOTION:
        out += (body.to(tl.int64) * pieces + across) * frames * (V * WIDTH) + k * D
        metric = parameter + k * (D * D)
        onwards = tl.trans(metric_blocks(metric, down, across, D, SLICE, COLUMNS).to(dtype))
        backwards = metric_blocks(metric, across, down, D, SLICE, COLUMNS).to(dtype)
        total = tl.zeros((COLUMNS, COLUMNS), tl.float32)
        for start in range(first, end, slots):
            offsets, mask = window(start, end, down, V, WIDTH, D, JOINTS, SLICE, COLUMNS)
            motion = load_motion(e, offsets, mask, V * WIDTH)
            other = motion.to(dtype)
            if pieces > 1:
                other_offsets, other_mask = window(start, end, across, V, WIDTH, D, JOINTS, SLICE, COLUMNS)
                other = load_motion(e, other_offsets, other_mask, V * WIDTH).to(dtype)
            as_source = tl.dot(dscores, other, input_precision=PRECISION).to(dtype)
            as_target = tl.dot(tl.trans(dscores), other, input_precision=PRECISION).to(dtype)
            # Each product is scaled on its own, or the compiler would chain them through one accumulator,
            # which it gets wrong on sm_100 (Triton's issue 10821).
            dmotion = tl.dot(as_source, onwards, input_precision=PRECISION) * factor
            dmotion += tl.dot(as_target, backwards, input_precision=PRECISION) * factor
            tl.store(out + offsets, dmotion * (1.0 - motion * motion), mask)
            total = tl.dot(tl.trans(motion.to(dtype)), as_source, total, input_precision=PRECISION)
        if slots > 1:
            slot = tl.arange(0, COLUMNS) // SLICE
            blocks = tl.reshape(
                tl.where(slot[:, None] == slot[None, :], total, 0.0), (slots, SLICE, slots, SLICE)
            )
            total = tl.sum(tl.sum(blocks, 2), 0)
        others = across * SLICE + tl.arange(0, SLICE)
        place = parts + (k * D + own)[:, None] * D + others[None, :]
        tl.store(place, total * factor, (own < D)[:, None] & (others < D)[None, :])
    else:
        out += start_of_body
        right_total = tl.zeros((JOINTS, COLUMNS), tl.float32)
        for start in range(first, end, slots):
            offsets, mask = window(start, end, down, V, WIDTH, D, JOINTS, SLICE, COLUMNS)
            left = load_biased(e, parameter + k * D, down, offsets, mask, D, SLICE)
            right = load_biased(e + K * D, parameter + (K + k) * D, down, offsets, mask, D, SLICE)
            dright = tl.dot(tl.trans(dscores), left, input_precision=PRECISION) * factor
            tl.store(out + offsets, tl.dot(dscores, right, input_precision=PRECISION) * factor, mask)
            tl.store(out + K * D + offsets, dright, mask)
            right_total += dright
        # The left bias moves all scores of a softmax alike, so its gradient is 0.
        tl.store(parts + k * D + own, tl.zeros((SLICE,), tl.float32), own < D)
        tl.store(
            parts + (K + k) * D + own, tl.sum(tl.reshape(tl.sum(right_total, 0), (slots, SLICE)), 0), own < D
        )


@triton.jit(do_not_specialize=["count", "frames"])
def _undo_difference(
    dchange: tensor,
    de: tensor,
    bodies: tensor,
    count: tensor,
    frames: tensor,
    FRAME: constexpr,
    PIECES: constexpr,
    ROWS: constexpr,
    COLUMNS: constexpr,
    SM: constexpr,
) -> None:
    """`de[t] = dchange[t - 1] - dchange[t]`, summed over the pieces. A row is a whole frame here."""
    program = begin(SM)
    across: constexpr = (FRAME + COLUMNS - 1) // COLUMNS
    rows, columns = (
        program // across * ROWS + tl.arange(0, ROWS),
        program % across * COLUMNS + tl.arange(0, COLUMNS),
    )
    mask = (row_weights(bodies, rows, count, frames) > 0)[:, None] & (columns < FRAME)[None, :]
    body, frame = (rows // frames).to(tl.int64)[:, None], (rows % frames)[:, None]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for piece in range(PIECES):
        offsets = ((body * PIECES + piece) * frames + frame) * FRAME + columns[None, :]
        total += load_floats(dchange - FRAME, offsets, mask & (frame > 0))
        total -= load_floats(dchange, offsets, mask & (frame < frames - 1))
    tl.store(de + rows.to(tl.int64)[:, None] * FRAME + columns[None, :], total, mask)


def adaptive_graph_backward(
    dgraph: Tensor,
    e: Tensor,
    scale: float,
    metric: Tensor | None,
    bias: Tensor | None,
    alpha: Tensor,
    attention: Tensor,
    bodies: Tensor | None,
    de: Tensor,
    dsimilarity: Tensor,
    dbase: Tensor,
    dalpha: Tensor,
) -> None:
    tile, parameter, constants = plan("_input", e, metric, bias, attention)
    (body_count, frames, joints, width), segments, motion = e.shape, attention.shape[2], constants["MOTION"]
    pieces = cdiv(constants["D"], constants["SLICE"])
    out = scratch(e, body_count, pieces, frames, joints * width) if motion else de
    part = cdiv(dsimilarity.numel() + dbase.numel() + dalpha.numel(), 16) * 16
    parts = scratch(e, body_count * segments, part, dtype=torch.float32)
    programs = attention.shape[:3].numel() * (pieces * pieces if motion else pieces)
    args = dgraph, e, parameter, float(scale), alpha, attention, out, parts, bodies, frames, segments
    launch(_adaptive_graph_backward, programs, tile, *args, PART=part, **constants)
    add_parts(parts, (dsimilarity, dbase, dalpha))
    if motion:
        tile, count = _UNDO_TILE, body_count * frames
        programs = cdiv(count, tile.rows) * cdiv(joints * width, tile.columns)
        sizes = {"FRAME": joints * width, "PIECES": pieces, "ROWS": tile.rows, "COLUMNS": tile.columns}
        launch(_undo_difference, programs, tile, out, de, bodies, count, frames, **sizes)
