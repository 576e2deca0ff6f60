"""The graph convolution."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from astm_fast.kernels.batch_norm import new_parts
from astm_fast.kernels.interface import Activation, Norm, Weight
from astm_fast.kernels.launch import cdiv, count_rows, fit, launch, precision
from astm_fast.kernels.rows import begin, body_weight, store_empty_part, store_output
from astm_fast.kernels.tiles import tile_for


@triton.jit
def frames_tile(
    body: tensor,
    tile: tensor,
    frames: tensor,
    segments: tensor,
    V: constexpr,
    SIDE: constexpr,
    K: constexpr,
    JOINTS: constexpr,
    ROWS: constexpr,
) -> tuple[tensor, tensor, tensor, tensor]:
    """A body's tile of a few frames with JOINTS rows each, whose graphs form one block-diagonal matrix.

    Returns its rows and which of them exist, and that matrix's offsets and mask for subset 0.
    """
    slot, joint = tl.arange(0, ROWS) // JOINTS, tl.arange(0, ROWS) % JOINTS
    frame = tile * (ROWS // JOINTS) + slot
    rows, ok = (body * frames + frame) * V + joint, (frame < frames) & (joint < V)
    segment = ((frame + 1).to(tl.int64) * segments - 1) // frames
    offsets = ((body.to(tl.int64) * K * segments + segment) * SIDE + joint)[:, None] * SIDE + joint[None, :]
    diagonal = (slot[:, None] == slot[None, :]) & ok[:, None] & (joint < SIDE)[None, :]
    return rows, ok, offsets, diagonal


@triton.jit(do_not_specialize=["frames", "segments"])
def _graph_aggregate(
    x: tensor,
    graph: tensor,
    weight: tensor,
    joint_bias: tensor,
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
    SM: constexpr,
) -> None:
    """The mixed joints stay in registers, as the left operand of the product with the weight."""
    program = begin(SM)
    across: constexpr = (C + COLUMNS - 1) // COLUMNS
    tile, columns = program // across, program % across * COLUMNS + tl.arange(0, COLUMNS)
    body_tiles = tl.cdiv(frames, ROWS // JOINTS)
    body = tile // body_tiles
    copies = body_weight(bodies, body)
    if copies == 0:
        store_empty_part(moments, tile, columns, columns < C, C)
        return
    rows, ok, offsets, diagonal = frames_tile(
        body, tile % body_tiles, frames, segments, V, SIDE, K, JOINTS, ROWS
    )
    x += rows.to(tl.int64)[:, None] * C_IN

    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for k in range(K):
        links = tl.trans(tl.load(graph + k * segments * (SIDE * SIDE) + offsets, diagonal, 0.0))
        for first in range(0, C_IN, DEPTH):
            channels = first + tl.arange(0, DEPTH)
            values = tl.load(x + channels[None, :], ok[:, None] & (channels < C_IN)[None, :], 0.0)
            place = weight + (k * C + columns)[None, :] * C_IN + channels[:, None]
            w = tl.load(place, (channels < C_IN)[:, None] & (columns < C)[None, :], 0.0)
            mixed = tl.dot(links, values, input_precision=PRECISION)
            total = tl.dot(mixed.to(w.dtype), w, total, input_precision=PRECISION)
    if joint_bias is not None:
        places = (tl.arange(0, ROWS) % JOINTS)[:, None] * C + columns[None, :]
        total += tl.load(joint_bias + places, ok[:, None] & (columns < C)[None, :], 0.0)
    store_output(total, out, after, moments, tile, rows, tl.where(ok, copies, 0.0), columns, columns < C, C)


def graph_aggregate(
    x: Tensor,
    graph: Tensor,
    weight: Weight,
    after: Activation,
    norm: Norm,
    bodies: Tensor | None,
    joint_bias: Tensor | None,
    out: Tensor,
) -> Tensor | None:
    count_rows(x)
    (body_count, frames, joints, c_in), channels = x.shape, out.shape[3]
    tile = tile_for("aggregate" if norm.training else "aggregate_closed", x, channels)
    rows, columns = max(tile.rows, fit(joints)), fit(channels, tile.columns)
    tiles = body_count * cdiv(frames, rows // fit(joints))
    moments = new_parts(out, tiles, channels, norm.training)
    launch(
        _graph_aggregate,
        tiles * cdiv(channels, columns),
        tile,
        *(x, graph, weight.value, joint_bias, out, after, moments, bodies, frames, graph.shape[2]),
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
