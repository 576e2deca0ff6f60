"""The graph convolution."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from astm_fast.backends.interface import Activation, Gradient, InputGradient, Weight
from astm_fast.kernels.batch_norm import new_parts
from astm_fast.kernels.launch import cdiv, count_rows, fit, launch, precision, scratch
from astm_fast.kernels.rows import Source, begin, body_weight, segment_span, store_empty_part, store_output
from astm_fast.kernels.temporal_conv import transposed_conv
from astm_fast.kernels.tiles import tile_for
from astm_fast.kernels.weight_gradient import Taps, add_parts, weight_gradient

# The backward pass stacks the graphs of as many subsets as fit in this many rows.
_STACKED_ROWS = 128


@triton.jit(do_not_specialize=["frames", "segments"])
def _graph_aggregate(
    x: tensor,
    graph: tensor,
    weight: tensor,
    out: tensor,
    after: tl.tuple,
    moments: tensor,
    bodies: tensor,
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
    OVERLAP: constexpr,
) -> None:
    """A tile is a few frames of JOINTS rows each, whose graphs form one block-diagonal matrix.

    The mixed joints stay in registers, as the left operand of the product with the weight.
    """
    program = begin(OVERLAP)
    across: constexpr = (C + COLUMNS - 1) // COLUMNS
    tile, columns = program // across, program % across * COLUMNS + tl.arange(0, COLUMNS)
    body_tiles = tl.cdiv(frames, ROWS // JOINTS)
    body = tile // body_tiles
    copies = body_weight(bodies, body)
    if copies == 0:
        store_empty_part(moments, tile, columns, columns < C, C)
        return
    slot, joint = tl.arange(0, ROWS) // JOINTS, tl.arange(0, ROWS) % JOINTS
    frame = tile % body_tiles * (ROWS // JOINTS) + slot
    rows, ok = (body * frames + frame) * V + joint, (frame < frames) & (joint < V)
    segment = ((frame + 1).to(tl.int64) * segments - 1) // frames
    graph += ((body.to(tl.int64) * K * segments + segment) * SIDE + joint)[:, None] * SIDE + joint[None, :]
    diagonal = (slot[:, None] == slot[None, :]) & ok[:, None] & (joint < SIDE)[None, :]
    x += rows.to(tl.int64)[:, None] * C_IN

    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    steps: constexpr = (C_IN + DEPTH - 1) // DEPTH
    for step in range(K * steps):
        k, channels = step // steps, (step % steps * DEPTH if steps > 1 else 0) + tl.arange(0, DEPTH)
        links = tl.load(graph + k * segments * (SIDE * SIDE), diagonal, 0.0)
        values = tl.load(x + channels[None, :], ok[:, None] & (channels < C_IN)[None, :], 0.0)
        place = weight + (k * C + columns)[None, :] * C_IN + channels[:, None]
        w = tl.load(place, (channels < C_IN)[:, None] & (columns < C)[None, :], 0.0)
        mixed = tl.dot(tl.trans(links), values, input_precision=PRECISION)
        total = tl.dot(mixed.to(w.dtype), w, total, input_precision=PRECISION)
    store_output(total, out, after, moments, tile, rows, tl.where(ok, copies, 0.0), columns, columns < C, C)


def graph_aggregate(
    x: Tensor,
    graph: Tensor,
    weight: Weight,
    after: Activation,
    measure: bool,
    bodies: Tensor | None,
    out: Tensor,
) -> Tensor | None:
    count_rows(x)
    (body_count, frames, joints, c_in), channels = x.shape, out.shape[3]
    tile = tile_for("aggregate" if measure else "aggregate_closed", x, channels)
    rows, columns = max(tile.rows, fit(joints)), fit(channels, tile.columns)
    tiles = body_count * cdiv(frames, rows // fit(joints))
    moments = new_parts(out, tiles, channels, measure)
    launch(
        _graph_aggregate,
        tiles * cdiv(channels, columns),
        tile,
        x.device,
        *(x, graph, weight.value, out, after, moments, bodies, frames, graph.shape[2]),
        V=joints,
        SIDE=graph.shape[3],
        K=graph.shape[1],
        C_IN=c_in,
        C=channels,
        JOINTS=fit(joints),
        ROWS=rows,
        COLUMNS=columns,
        DEPTH=fit(c_in, tile.depth),
        PRECISION=precision(x),
    )
    return moments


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
    REMIX: constexpr,
    PRECISION: constexpr,
    OVERLAP: constexpr,
) -> None:
    """Back through the graphs of one segment, for the subsets from FIRST. A column is a frame and a channel.

    `wide`, `(B, T, V, K * C)`, comes with the gradient of each subset's mixed joints. With REMIX it leaves
    with the mixed joints themselves. Split i of a segment writes the i-th copy of `dgraph`.
    """
    program = begin(OVERLAP)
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
            total = tl.dot(grad, tl.trans(values), total, input_precision=PRECISION)
            back = tl.trans(tl.dot(tl.trans(grad), links, input_precision=PRECISION))
            if FIRST > 0:
                back += tl.load(dx + offsets, mask, 0.0).to(tl.float32)
            tl.store(dx + offsets, back, mask)
            if REMIX:
                tl.store(wide + wide_offsets, tl.dot(links, values, input_precision=PRECISION), wide_mask)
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
    dy, _ = transposed_conv(
        "aggregate", grad, weight, 1, Source(wide), bodies, InputGradient(wide), dweight is not None
    )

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
            x.device,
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
            REMIX=dweight is not None,
            PRECISION=precision(x),
        )
    if splits > 1:
        add_parts(parts.flatten(1), dgraph)
    if dweight is not None:
        weight_gradient("aggregate", dy, wide, Taps(dilations=(0,)), bodies, dweight)
