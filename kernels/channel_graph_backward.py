"""Backward of the graph convolution with a graph for each output channel."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from astm_fast.kernels.activate import materialize
from astm_fast.kernels.channel_graph import JOINTS, cut, load_expand, locate, make_graphs, mix_subset
from astm_fast.kernels.interface import Gradient
from astm_fast.kernels.launch import cdiv, fit, launch, precision, scratch
from astm_fast.kernels.partial_sums import add_parts
from astm_fast.kernels.rows import Source, begin, body_weight, finished, load_floats, only_if
from astm_fast.kernels.tiles import Tile, tile_for


@triton.jit(do_not_specialize=["frames"])
def _value_gradient(
    dy: tensor,
    graphs: tl.tuple,
    dz: tensor,
    bias_parts: tensor,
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
    """The forward pass of one subset, from the targets to the sources."""
    program = begin(SM)
    across: constexpr = (C + COLUMNS - 1) // COLUMNS
    tile, k = program // (across * K), program // across % K
    columns = program % across * COLUMNS + tl.arange(0, COLUMNS)
    body, first_frame, first_joint = locate(tile, frames, V, FRAMES, JOINTS)
    frame, joint = first_frame + tl.arange(0, FRAMES), first_joint + tl.arange(0, JOINTS)
    sums = tl.zeros((COLUMNS,), tl.float32)
    if body_weight(bodies, body) > 0:
        first_rows = (body * frames + frame) * V
        values = dy + first_rows[:, None] * C + columns[None, :]
        total = tl.zeros((FRAMES, JOINTS, COLUMNS), tl.float32)
        total = mix_subset(
            total,
            values,
            sums,
            graphs,
            body,
            k,
            frame < frames,
            joint,
            columns,
            True,
            C,
            V,
            K,
            C,
            R,
            DEPTH,
            PRECISION,
        )
        rows = first_rows[:, None, None] + joint[None, :, None]
        mask = (frame < frames)[:, None, None] & (joint < V)[None, :, None] & (columns < C)[None, None, :]
        tl.store(dz + rows * (K * C) + (k * C + columns)[None, None, :], total, mask)
        sums = tl.sum(tl.sum(tl.where(mask, total, 0.0), 0), 0)
    tl.store(bias_parts + (tile.to(tl.int64) * K + k) * C + columns, sums, columns < C)


@triton.jit(do_not_specialize=["frames"])
def _graph_gradient(
    dy: tensor,
    z: tensor,
    value_bias: tensor,
    graphs: tl.tuple,
    ddifferences: tensor,
    base_parts: tensor,
    parts: tensor,
    bodies: tensor,
    frames: tensor,
    V: constexpr,
    K: constexpr,
    C: constexpr,
    R: constexpr,
    SOURCES: constexpr,
    JOINTS: constexpr,
    COLUMNS: constexpr,
    DEPTH: constexpr,
    PRECISION: constexpr,
    SM: constexpr,
) -> None:
    """The gradient of a tile of one subset's links, a few channels at a time, passed on to what built them.

    A row of `parts` holds a tile's share of the gradients of `expand`, and then of the graphs' bias.
    """
    program = begin(SM)
    source_tiles: constexpr = (V + SOURCES - 1) // SOURCES
    target_tiles: constexpr = (V + JOINTS - 1) // JOINTS
    tile, k = program // K, program % K
    body = (tile // (source_tiles * target_tiles)).to(tl.int64)
    first_source, first_target = tile // target_tiles % source_tiles * SOURCES, tile % target_tiles * JOINTS
    source, target = first_source + tl.arange(0, SOURCES), first_target + tl.arange(0, JOINTS)
    index, depth = tl.arange(0, SOURCES * JOINTS), tl.arange(0, DEPTH)
    pair_source, pair_target = first_source + index // JOINTS, first_target + index % JOINTS
    pair, paired = ((body * K + k) * V + pair_source) * V + pair_target, (pair_source < V) & (pair_target < V)

    present = body_weight(bodies, body) > 0
    places = pair[:, None] * DEPTH + depth[None, :]
    related = tl.load(graphs.relations + places, only_if(present, paired)[:, None], 0.0)
    z += body * frames * (V * K * C) + k * C
    dy += body * frames * (V * C)
    parts += tile.to(tl.int64) * (K * C * (R + 1))
    drelated = tl.zeros((SOURCES * JOINTS, DEPTH), tl.float32)
    dbase = tl.zeros((SOURCES * JOINTS,), tl.float32)
    for first in range(0, C, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)
        ok = columns < C
        values = z + source[:, None] * (K * C) + columns[None, :]
        grads = dy + target[:, None] * C + columns[None, :]
        value_mask, grad_mask = (source < V)[:, None] & ok[None, :], (target < V)[:, None] & ok[None, :]
        bias = tl.where(value_mask, tl.load(value_bias + k * C + columns, ok, 0.0)[None, :], 0.0)
        total = tl.zeros((SOURCES, JOINTS, COLUMNS), tl.float32)
        for frame in range(tl.where(present, frames, 0).to(tl.int64)):
            value = load_floats(values, frame * (V * K * C), value_mask) + bias
            total += value[:, None, :] * load_floats(grads, frame * (V * C), grad_mask)[None, :, :]
        dlinks = tl.reshape(total, (SOURCES * JOINTS, COLUMNS))
        dbase += tl.sum(dlinks, 1)
        tl.store(parts + K * C * R + k * C + columns, tl.sum(dlinks, 0), ok)
        rounded, expand = dlinks.to(related.dtype), load_expand(graphs, k, columns, C, R, DEPTH)
        drelated = finished(tl.dot(rounded, expand, drelated, input_precision=PRECISION), SM)
        dexpand = tl.dot(tl.trans(rounded), related, input_precision=PRECISION)
        tl.store(
            parts + (k * C + columns)[:, None] * R + depth[None, :],
            dexpand,
            ok[:, None] & (depth < R)[None, :],
        )
    tl.store(base_parts + pair, dbase, paired)
    slope = 1.0 - related.to(tl.float32) * related.to(tl.float32)
    tl.store(ddifferences + places, drelated * slope, paired[:, None])


@triton.jit
def _embedding_gradient(
    ddifferences: tensor,
    de: tensor,
    bias_parts: tensor,
    bodies: tensor,
    V: constexpr,
    K: constexpr,
    R: constexpr,
    JOINTS: constexpr,
    DEPTH: constexpr,
    SM: constexpr,
) -> None:
    """One joint's embeddings in one subset: the sums over its links as a target, and as a source."""
    program = begin(SM)
    k, joint, body = program % K, program // K % V, (program // (K * V)).to(tl.int64)
    depth = tl.arange(0, DEPTH)
    ddifferences += (body * K + k) * (V * V * DEPTH)
    dp, dq = tl.zeros((JOINTS, DEPTH), tl.float32), tl.zeros((JOINTS, DEPTH), tl.float32)
    for first in range(0, V, JOINTS):
        other = first + tl.arange(0, JOINTS)[:, None]
        dp += tl.load(ddifferences + (other * V + joint) * DEPTH + depth[None, :], other < V, 0.0)
        dq -= tl.load(ddifferences + (joint * V + other) * DEPTH + depth[None, :], other < V, 0.0)
    sums = tl.sum(dp, 0), tl.sum(dq, 0)
    written = only_if(body_weight(bodies, body) > 0, depth < R)
    for side in tl.static_range(2):
        places = (((body * V + joint) * 2 + side) * K + k) * R + depth
        tl.store(de + places, sums[side], written)
        tl.store(bias_parts + places, sums[side], depth < R)


def _floats(like: Tensor, *shape: int) -> Tensor:
    return scratch(like, *shape, dtype=torch.float32)


def channel_graph_backward(
    grad: Gradient,
    z: Tensor,
    e: Tensor,
    base: Tensor,
    expand: Tensor,
    embedding_bias: Tensor,
    graph_bias: Tensor,
    value_bias: Tensor,
    bodies: Tensor | None,
    dz: Tensor,
    de: Tensor,
    dbase: Tensor,
    dexpand: Tensor,
    dembedding_bias: Tensor,
    dgraph_bias: Tensor,
    dvalue_bias: Tensor,
) -> None:
    (body_count, frames, joints, _), (subsets, channels, depth) = z.shape, expand.shape
    dy = materialize(Source.of_gradient(grad), bodies).x
    graphs = make_graphs(e, base, expand, embedding_bias, graph_bias, bodies)

    tile, tiles, sizes = cut(z, graphs, "channels_input")
    parts = _floats(z, tiles, subsets * channels)
    programs = tiles * subsets * cdiv(channels, sizes["COLUMNS"])
    launch(_value_gradient, programs, tile, dy, graphs, dz, parts, bodies, frames, **sizes)
    add_parts(parts, [dvalue_bias])

    tile, targets = tile_for("channels_graph", z, channels), fit(joints, JOINTS)
    sizes = {"V": joints, "K": subsets, "R": depth, "JOINTS": targets, "DEPTH": fit(depth)}
    sources = tile.rows // targets
    tiles = body_count * cdiv(joints, sources) * cdiv(joints, targets)
    ddifferences = _floats(z, *graphs.relations.shape)
    base_parts, parts = (
        _floats(z, body_count, base.numel()),
        _floats(z, tiles, subsets * channels * (depth + 1)),
    )
    launch(
        _graph_gradient,
        tiles * subsets,
        tile,
        *(dy, z, value_bias, graphs, ddifferences, base_parts, parts, bodies, frames),
        C=channels,
        SOURCES=sources,
        COLUMNS=fit(channels, tile.columns),
        PRECISION=precision(z),
        **sizes,
    )
    add_parts(base_parts, [dbase])
    add_parts(parts, [dexpand, dgraph_bias])

    parts = _floats(z, body_count * joints, e.shape[3])
    launch(
        _embedding_gradient, body_count * joints * subsets, Tile(), ddifferences, de, parts, bodies, **sizes
    )
    add_parts(parts, [dembedding_bias])
