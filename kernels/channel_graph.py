"""The graph convolution with a graph for each output channel.

Channels share no graph, so tensor cores only build the graphs, one joint's links at a time. Those then meet
a tile of frames in plain multiply-adds. Only the `relations`, the tanh for each pair of joints, are stored.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from astm_fast.kernels.adaptive_graph import tanh
from astm_fast.kernels.batch_norm import new_parts
from astm_fast.kernels.interface import Activation, Norm
from astm_fast.kernels.joint_sums import sum_frames
from astm_fast.kernels.launch import cdiv, count_rows, fit, launch, precision, scratch
from astm_fast.kernels.rows import Source, begin, body_weight, load_floats, store_empty_part, store_output
from astm_fast.kernels.tiles import Tile, tile_for

# The most joints in a tile.
JOINTS = 32
_RELATION_ELEMENTS = 1024  # of a program of `_relations`; an untimed judgement


class Graphs(NamedTuple):
    """What the graphs are built from. `relations` is `(B, K, source, target, DEPTH)`, padded with 0."""

    relations: Tensor
    base: Tensor
    expand: Tensor
    bias: Tensor


@triton.jit
def _relations(
    e: tensor,
    bias: tensor,
    out: tensor,
    bodies: tensor,
    V: constexpr,
    K: constexpr,
    R: constexpr,
    ROWS: constexpr,
    DEPTH: constexpr,
    SM: constexpr,
) -> None:
    program = begin(SM)
    tiles: constexpr = (K * V * V + ROWS - 1) // ROWS
    body, pair = (program // tiles).to(tl.int64), program % tiles * ROWS + tl.arange(0, ROWS)
    if body_weight(bodies, body) > 0:
        depth, ok = tl.arange(0, DEPTH)[None, :], (pair < K * V * V)[:, None]
        source, target = (pair // V % V)[:, None], (pair % V)[:, None]
        channels, mask = (pair // (V * V))[:, None] * R + depth, ok & (depth < R)
        e += body * (V * 2 * K * R)
        p = load_floats(e, target * (2 * K * R) + channels, mask) + load_floats(bias, channels, mask)
        channels += K * R
        q = load_floats(e, source * (2 * K * R) + channels, mask) + load_floats(bias, channels, mask)
        related = tanh(p - q, out.dtype.element_ty == tl.float32)
        tl.store(out + (body * (K * V * V) + pair)[:, None] * DEPTH + depth, related, ok)


def frame_mean(x: Tensor, bodies: Tensor | None, out: Tensor) -> None:
    sum_frames(Source(x), bodies, out, mean=True)


def make_graphs(
    e: Tensor, base: Tensor, expand: Tensor, embedding_bias: Tensor, bias: Tensor, bodies: Tensor | None
) -> Graphs:
    (body_count, _, joints, _), (subsets, _, depth) = e.shape, expand.shape
    relations = scratch(e, body_count, subsets, joints, joints, fit(depth))
    rows = _RELATION_ELEMENTS // fit(depth)
    programs = body_count * cdiv(subsets * joints * joints, rows)
    sizes = {"V": joints, "K": subsets, "R": depth, "ROWS": rows, "DEPTH": fit(depth)}
    launch(_relations, programs, Tile(), e, embedding_bias, relations, bodies, **sizes)
    return Graphs(relations, base, expand, bias)


@triton.jit
def load_expand(
    graphs: tl.tuple, k: tensor, columns: tensor, C: constexpr, R: constexpr, DEPTH: constexpr
) -> tensor:
    """Subset k's `expand` for these channels, (channels, DEPTH), in the activations' dtype."""
    depth = tl.arange(0, DEPTH)[None, :]
    mask = (columns < C)[:, None] & (depth < R)
    expand = tl.load(graphs.expand + (k * C + columns)[:, None] * R + depth, mask, 0.0)
    return expand.to(graphs.relations.dtype.element_ty)


@triton.jit
def mix_subset(
    total: tensor,
    values: tensor,
    value_bias: tensor,
    graphs: tl.tuple,
    body: tensor,
    k: tensor,
    frame_ok: tensor,
    joint: tensor,
    columns: tensor,
    TO_SOURCES: constexpr,
    WIDTH: constexpr,
    V: constexpr,
    K: constexpr,
    C: constexpr,
    R: constexpr,
    DEPTH: constexpr,
    PRECISION: constexpr,
) -> tensor:
    """Add to `total` (frames, joints, channels) what subset k's graphs bring from every other joint.

    `values` (frames, channels) points to joint 0 of a tensor with WIDTH channels.
    """
    own_stride: constexpr = V if TO_SOURCES else 1
    other_stride: constexpr = 1 if TO_SOURCES else V
    expand = tl.trans(load_expand(graphs, k, columns, C, R, DEPTH))
    bias = tl.load(graphs.bias + k * C + columns, columns < C, 0.0)
    relations = graphs.relations + body * (K * V * V * DEPTH) + tl.arange(0, DEPTH)[None, :]
    mask = frame_ok[:, None] & (columns < C)[None, :]
    for other in range(V):
        pair = k * (V * V) + other * other_stride + joint * own_stride
        related = tl.load(relations + pair[:, None] * DEPTH, (joint < V)[:, None], 0.0)
        links = tl.dot(related, expand, input_precision=PRECISION)
        links += tl.load(graphs.base + pair, joint < V, 0.0)[:, None] + bias[None, :]
        value = tl.load(values + other * WIDTH, mask, 0.0).to(tl.float32) + value_bias[None, :]
        total += value[:, None, :] * links[None, :, :]
    return total


@triton.jit
def locate(
    tile: tensor, frames: tensor, V: constexpr, FRAMES: constexpr, JOINTS: constexpr
) -> tuple[tensor, tensor, tensor]:
    """The tile's body, first frame and first joint."""
    joint_tiles: constexpr = (V + JOINTS - 1) // JOINTS
    frame_tiles = tl.cdiv(frames, FRAMES)
    first_frame, first_joint = tile // joint_tiles % frame_tiles * FRAMES, tile % joint_tiles * JOINTS
    return (tile // (joint_tiles * frame_tiles)).to(tl.int64), first_frame, first_joint


@triton.jit(do_not_specialize=["frames"])
def _channel_graph(
    z: tensor,
    value_bias: tensor,
    graphs: tl.tuple,
    out: tensor,
    after: tl.tuple,
    moments: tensor,
    bodies: tensor,
    frames: tensor,
    V: constexpr,
    K: constexpr,
    C: constexpr,
    R: constexpr,
    FRAMES: constexpr,
    JOINTS: constexpr,
    COLUMNS: constexpr,
    DEPTH: constexpr,
    PRECISION: constexpr,
    SM: constexpr,
) -> None:
    program = begin(SM)
    across: constexpr = (C + COLUMNS - 1) // COLUMNS
    tile, columns = program // across, program % across * COLUMNS + tl.arange(0, COLUMNS)
    body, first_frame, first_joint = locate(tile, frames, V, FRAMES, JOINTS)
    frame, joint = first_frame + tl.arange(0, FRAMES), first_joint + tl.arange(0, JOINTS)
    copies = body_weight(bodies, body)
    if copies == 0:
        store_empty_part(moments, tile, columns, columns < C, C)
        return
    first_rows = (body * frames + frame) * V
    total = tl.zeros((FRAMES, JOINTS, COLUMNS), tl.float32)
    for k in range(K):
        values = z + first_rows[:, None] * (K * C) + (k * C + columns)[None, :]
        bias = tl.load(value_bias + k * C + columns, columns < C, 0.0)
        total = mix_subset(
            total,
            values,
            bias,
            graphs,
            body,
            k,
            frame < frames,
            joint,
            columns,
            False,
            K * C,
            V,
            K,
            C,
            R,
            DEPTH,
            PRECISION,
        )

    index = tl.arange(0, FRAMES * JOINTS)
    row_frame, row_joint = first_frame + index // JOINTS, first_joint + index % JOINTS
    rows = (body * frames + row_frame) * V + row_joint
    weights = tl.where((row_frame < frames) & (row_joint < V), copies, 0.0)
    y = tl.reshape(total, (FRAMES * JOINTS, COLUMNS))
    store_output(y, out, after, moments, tile, rows, weights, columns, columns < C, C)


def cut(z: Tensor, graphs: Graphs, role: str) -> tuple[Tile, int, dict[str, Any]]:
    """The role's tile, the number of tiles of frames and joints, and a mixing kernel's constants."""
    count_rows(z)
    (body_count, frames, joints, _), (subsets, channels, depth) = z.shape, graphs.expand.shape
    tile = tile_for(role, z, channels)
    joints_a_tile = fit(joints, JOINTS)
    frames_a_tile = tile.rows // joints_a_tile
    sizes = {"V": joints, "K": subsets, "C": channels, "R": depth, "DEPTH": fit(depth)}
    sizes |= {"FRAMES": frames_a_tile, "JOINTS": joints_a_tile, "COLUMNS": fit(channels, tile.columns)}
    tiles = body_count * cdiv(frames, frames_a_tile) * cdiv(joints, joints_a_tile)
    return tile, tiles, sizes | {"PRECISION": precision(z)}


def channel_graph(
    z: Tensor,
    e: Tensor,
    base: Tensor,
    expand: Tensor,
    embedding_bias: Tensor,
    graph_bias: Tensor,
    value_bias: Tensor,
    after: Activation,
    norm: Norm,
    bodies: Tensor | None,
    out: Tensor,
) -> Tensor | None:
    graphs = make_graphs(e, base, expand, embedding_bias, graph_bias, bodies)
    tile, tiles, sizes = cut(z, graphs, "channels")
    moments = new_parts(out, tiles, sizes["C"], norm.training)
    programs = tiles * cdiv(sizes["C"], sizes["COLUMNS"])
    launch(
        _channel_graph,
        programs,
        tile,
        z,
        value_bias,
        graphs,
        out,
        after,
        moments,
        bodies,
        z.shape[1],
        **sizes,
    )
    return moments
