"""Backward of the graph convolution."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from astm_fast.kernels.graph_aggregate import frames_tile
from astm_fast.kernels.interface import Gradient
from astm_fast.kernels.launch import cdiv, fit, launch, precision, scratch
from astm_fast.kernels.partial_sums import add_parts
from astm_fast.kernels.rows import Source, begin, body_weight, finished, segment_span
from astm_fast.kernels.temporal_conv import transposed_conv
from astm_fast.kernels.tiles import tile_for

# The graphs of as many subsets are stacked as fit in this many rows; an untimed judgement.
_STACKED_ROWS = 128


@triton.jit(do_not_specialize=["body_count", "span", "frames", "segments"])
def _aggregate_weight_gradient(
    grad: tensor,
    x: tensor,
    graph: tensor,
    parts: tensor,
    bodies: tensor,
    body_count: tensor,
    span: tensor,
    frames: tensor,
    segments: tensor,
    V: constexpr,
    SIDE: constexpr,
    K: constexpr,
    C_IN: constexpr,
    C: constexpr,
    JOINTS: constexpr,
    ROWS: constexpr,
    COLUMNS: constexpr,
    DEPTH: constexpr,
    PRECISION: constexpr,
    SM: constexpr,
) -> None:
    """A tile of one subset's weight, summed over `span` bodies. The joints are mixed again, in registers."""
    program = begin(SM)
    across: constexpr = (C + COLUMNS - 1) // COLUMNS
    down: constexpr = (C_IN + ROWS - 1) // ROWS
    outs = program % across * COLUMNS + tl.arange(0, COLUMNS)
    ins = program // across % down * ROWS + tl.arange(0, ROWS)
    k, part = program // (across * down) % K, program // (across * down * K)
    graph += k * segments * (SIDE * SIDE)

    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for index in range(tl.minimum(span, body_count - part * span)):
        body = part * span + index
        for tile in range(tl.where(body_weight(bodies, body) > 0, tl.cdiv(frames, DEPTH // JOINTS), 0)):
            rows, ok, offsets, diagonal = frames_tile(body, tile, frames, segments, V, SIDE, K, JOINTS, DEPTH)
            starts = rows.to(tl.int64)[:, None]
            links = tl.load(graph + offsets, diagonal, 0.0)
            values = tl.load(x + starts * C_IN + ins[None, :], ok[:, None] & (ins < C_IN)[None, :], 0.0)
            dy = tl.load(grad + starts * C + outs[None, :], ok[:, None] & (outs < C)[None, :], 0.0)
            mixed = tl.dot(tl.trans(values), links, input_precision=PRECISION)
            total = tl.dot(mixed.to(dy.dtype), dy, total, input_precision=PRECISION)
    result = parts + (part.to(tl.int64) * K + k) * (C * C_IN) + (ins[:, None] + outs[None, :] * C_IN)
    tl.store(result, total, (ins < C_IN)[:, None] & (outs < C)[None, :])


def _weight_gradient(dy: Tensor, x: Tensor, graph: Tensor, bodies: Tensor | None, dweight: Tensor) -> None:
    (body_count, frames, joints, _), (subsets, c_out, c_in) = x.shape, dweight.shape
    tile = tile_for("aggregate_weight", x, max(c_out, c_in))
    rows, columns = fit(c_in, tile.rows), fit(c_out, tile.columns)
    tiles = subsets * cdiv(c_in, rows) * cdiv(c_out, columns)
    span = max(cdiv(body_count, max(tile.programs // tiles, 1)), 1)
    parts = scratch(x, cdiv(body_count, span), dweight.numel(), dtype=torch.float32)
    launch(
        _aggregate_weight_gradient,
        tiles * len(parts),
        tile,
        *(dy, x, graph, parts, bodies, body_count, span, frames, graph.shape[2]),
        V=joints,
        SIDE=graph.shape[3],
        K=subsets,
        C_IN=c_in,
        C=c_out,
        JOINTS=fit(joints),
        ROWS=rows,
        COLUMNS=columns,
        DEPTH=max(tile.depth, fit(joints)),
        PRECISION=precision(x),
    )
    add_parts(parts, [dweight])


@triton.jit(do_not_specialize=["frames", "segments", "splits", "graph_count"])
def _mix_backward(
    x: tensor,
    graph: tensor,
    wide: tensor,
    dx: tensor,
    dgraph: tensor,
    bodies: tensor,
    frames: tensor,
    segments: tensor,
    splits: tensor,
    graph_count: tensor,
    V: constexpr,
    SIDE: constexpr,
    K: constexpr,
    C: constexpr,
    FIRST: constexpr,
    SUBSETS: constexpr,
    JOINTS: constexpr,
    STACKED: constexpr,
    COLUMNS: constexpr,
    PRECISION: constexpr,
    SM: constexpr,
) -> None:
    """Back through the graphs of one segment, for the subsets from FIRST. A column is a frame and a channel.

    `wide`, `(B, T, V, K * C)`, is the gradient of each subset's mixed joints. Split i of a segment writes
    the i-th copy of `dgraph`.
    """
    program = begin(SM)
    split, segment, body = program % splits, program // splits % segments, program // (splits * segments)
    source, stacked = tl.arange(0, JOINTS), tl.arange(0, STACKED)
    subset, target = FIRST + stacked // SIDE, stacked % SIDE
    places = ((body.to(tl.int64) * K + subset) * segments + segment)[:, None] * (SIDE * SIDE)
    places += target[:, None] + source[None, :] * SIDE
    stored = (stacked < SUBSETS * SIDE)[:, None] & (source < SIDE)[None, :]
    total = tl.zeros((STACKED, JOINTS), tl.float32)
    if body_weight(bodies, body) > 0:
        links = tl.load(graph + places, stored, 0.0)
        first_frame, length = segment_span(segment, segments, frames)
        first_row = (body.to(tl.int64) * frames + first_frame) * V
        x, dx, wide = x + first_row * C, dx + first_row * C, wide + first_row * (K * C)
        for step in range(split, tl.cdiv(length * C, COLUMNS), splits):
            index = step * COLUMNS + tl.arange(0, COLUMNS)
            frame, channel = index // C, index % C
            offsets = source[:, None] * C + (frame.to(tl.int64) * (V * C) + channel)[None, :]
            mask = (source < V)[:, None] & (frame < length)[None, :]
            wide_offsets = ((target * K + subset) * C)[:, None] + (
                frame.to(tl.int64) * (V * K * C) + channel
            )[None, :]
            wide_mask = ((stacked < SUBSETS * SIDE) & (target < V))[:, None] & (frame < length)[None, :]
            values, grad = tl.load(x + offsets, mask, 0.0), tl.load(wide + wide_offsets, wide_mask, 0.0)
            # `grad` serves two products, and Triton then gives it a single buffer.
            total = finished(tl.dot(grad, tl.trans(values), total, input_precision=PRECISION), SM)
            back = tl.trans(tl.dot(tl.trans(grad), links, input_precision=PRECISION))
            if FIRST > 0:
                back += tl.load(dx + offsets, mask, 0.0).to(tl.float32)
            tl.store(dx + offsets, back, mask)
    tl.store(dgraph + split.to(tl.int64) * graph_count * (SIDE * SIDE) + places, total, stored)


def graph_aggregate_backward(
    grad: Gradient,
    x: Tensor,
    graph: Tensor,
    weight: Tensor,
    bodies: Tensor | None,
    dx: Tensor,
    dgraph: Tensor,
    dweight: Tensor | None,
) -> None:
    (body_count, frames, joints, channels), (_, subsets, segments, side, _) = x.shape, graph.shape
    wide = scratch(x, body_count, frames, joints, subsets * channels)
    dy, _ = transposed_conv("aggregate", grad, weight, 1, Source(wide), bodies, wide)

    tile = tile_for("mix", x, channels)
    steps = cdiv(frames // segments * channels, tile.columns)
    splits = max(min(tile.programs // max(body_count * segments, 1), steps // 4), 1)
    parts = dgraph if splits == 1 else scratch(x, splits, *graph.shape, dtype=torch.float32)
    at_once = max(_STACKED_ROWS // side, 1)
    for first in range(0, subsets, at_once):
        count = min(at_once, subsets - first)
        launch(
            _mix_backward,
            body_count * segments * splits,
            tile,
            *(x, graph, wide, dx, parts, bodies, frames, segments, splits, body_count * subsets * segments),
            V=joints,
            SIDE=side,
            K=subsets,
            C=channels,
            FIRST=first,
            SUBSETS=count,
            JOINTS=fit(joints),
            STACKED=fit(count * side),
            COLUMNS=tile.columns,
            PRECISION=precision(x),
        )
    if splits > 1:
        add_parts(parts, [dgraph])
    if dweight is not None:
        _weight_gradient(dy, x, graph, bodies, dweight)
