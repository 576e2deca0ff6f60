"""Similarity, softmax and graph fusion. A program has one body, subset and segment.

Embeddings are loaded as a matrix of joints by columns, where a column is a frame and one of SLICE channels.
The metric then acts on each frame through one block-diagonal matrix.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from astm_fast.kernels.launch import count_rows, fit, launch, precision
from astm_fast.kernels.rows import begin, body_weight, load_floats, segment_span
from astm_fast.kernels.tiles import Tile, tile_for


@triton.jit
def tanh(x: tensor, EXACT: constexpr) -> tensor:
    y = 1.0 - 2.0 / (tl.exp(2.0 * x) + 1.0)
    if EXACT:  # near 0 that form keeps too few digits for float32
        s = x * x
        series = x + x * s * (-1 / 3 + s * (2 / 15 + s * (-17 / 315 + s * (62 / 2835))))
        y = tl.where(s < 1 / 16, series, y)
    return y


@triton.jit
def window(
    start: tensor,
    end: tensor,
    piece: tensor,
    V: constexpr,
    WIDTH: constexpr,
    D: constexpr,
    JOINTS: constexpr,
    SLICE: constexpr,
    COLUMNS: constexpr,
) -> tuple[tensor, tensor]:
    """The offsets and mask of the frames from `start`, up to `end`, for one piece of a subset's channels."""
    joints, frame = tl.arange(0, JOINTS), start + tl.arange(0, COLUMNS) // SLICE
    channel = piece * SLICE + tl.arange(0, COLUMNS) % SLICE
    offsets = joints[:, None] * WIDTH + (frame.to(tl.int64) * (V * WIDTH) + channel)[None, :]
    return offsets, (joints < V)[:, None] & ((frame < end) & (channel < D))[None, :]


@triton.jit
def load_motion(e: tensor, offsets: tensor, mask: tensor, FRAME: constexpr) -> tensor:
    change = load_floats(e + FRAME, offsets, mask) - load_floats(e, offsets, mask)
    return tanh(change, e.dtype.element_ty == tl.float32)


@triton.jit
def load_biased(
    e: tensor, bias: tensor, piece: tensor, offsets: tensor, mask: tensor, D: constexpr, SLICE: constexpr
) -> tensor:
    channel = piece * SLICE + tl.arange(0, offsets.shape[1]) % SLICE
    values = load_floats(e, offsets, mask) + tl.load(bias + channel, channel < D, 0.0)[None, :]
    return tl.where(mask, values, 0.0).to(e.dtype.element_ty)


@triton.jit
def metric_blocks(
    metric: tensor, down: tensor, across: tensor, D: constexpr, SLICE: constexpr, COLUMNS: constexpr
) -> tensor:
    """One piece of the metric, once for each frame along the diagonal."""
    frame, channel = tl.arange(0, COLUMNS) // SLICE, tl.arange(0, COLUMNS) % SLICE
    row, column = down * SLICE + channel, across * SLICE + channel
    mask = (frame[:, None] == frame[None, :]) & (row < D)[:, None] & (column < D)[None, :]
    return tl.load(metric + row[:, None] * D + column[None, :], mask, 0.0)


@triton.jit
def score_factor(scale: tensor, length: tensor, MOTION: constexpr) -> tensor:
    return scale / (tl.sqrt_rn(length.to(tl.float32)) if MOTION else length.to(tl.float32))


@triton.jit(do_not_specialize=["frames", "segments"])
def _adaptive_graph(
    e: tensor,
    parameter: tensor,
    scale: tensor,
    base: tensor,
    alpha: tensor,
    graph: tensor,
    attention: tensor,
    bodies: tensor,
    frames: tensor,
    segments: tensor,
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
    program = begin(SM)
    WIDTH: constexpr = K * D if MOTION else 2 * K * D
    pieces: constexpr = (D + SLICE - 1) // SLICE
    dtype: constexpr = e.dtype.element_ty
    segment, k, body = program % segments, program // segments % K, program // (segments * K)
    source, target = tl.arange(0, JOINTS)[:, None], tl.arange(0, JOINTS)[None, :]
    weights, fused = tl.zeros((JOINTS, JOINTS), tl.float32), tl.zeros((JOINTS, JOINTS), tl.float32)
    if body_weight(bodies, body) > 0:
        real = (source < V) & (target < V)
        fixed, gain = tl.load(base + (k * V + source) * V + target, real, 0.0), tl.load(alpha + k)
        first, length = segment_span(segment, segments, frames)
        end = tl.minimum(first + length, frames - 1) if MOTION else first + length
        e += body.to(tl.int64) * frames * (V * WIDTH) + k * D
        scores = tl.zeros((JOINTS, JOINTS), tl.float32)
        for pair in range(pieces * pieces if MOTION else pieces):
            down, across = pair % pieces, pair // pieces
            if MOTION:
                blocks = metric_blocks(parameter + k * (D * D), down, across, D, SLICE, COLUMNS).to(dtype)
            for start in range(first, end, COLUMNS // SLICE):
                offsets, mask = window(start, end, down, V, WIDTH, D, JOINTS, SLICE, COLUMNS)
                if MOTION:
                    right = load_motion(e, offsets, mask, V * WIDTH).to(dtype)
                    left = tl.dot(right, blocks, input_precision=PRECISION).to(dtype)
                    if pieces > 1:
                        offsets, mask = window(start, end, across, V, WIDTH, D, JOINTS, SLICE, COLUMNS)
                        right = load_motion(e, offsets, mask, V * WIDTH).to(dtype)
                else:
                    left = load_biased(e, parameter + k * D, down, offsets, mask, D, SLICE)
                    right = load_biased(e + K * D, parameter + (K + k) * D, down, offsets, mask, D, SLICE)
                scores = tl.dot(left, tl.trans(right), scores, input_precision=PRECISION)
        scores = tl.where(source < V, scores * score_factor(scale, length, MOTION), float("-inf"))
        weights = tl.exp(scores - tl.max(scores, 0)[None, :])
        weights = tl.where(real, weights / tl.sum(weights, 0)[None, :], 0.0)
        fused = fixed + gain * weights
    offsets_out, stored = (
        (program.to(tl.int64) * SIDE + source) * SIDE + target,
        (source < SIDE) & (target < SIDE),
    )
    tl.store(attention + offsets_out, weights, stored)
    tl.store(graph + offsets_out, fused, stored)


def plan(
    role: str, e: Tensor, metric: Tensor | None, bias: Tensor | None, graph: Tensor
) -> tuple[Tile, Tensor, dict[str, Any]]:
    """The tile, the metric or bias, and the kernel's constants."""
    count_rows(e)
    motion = metric is not None
    parameter = metric if motion else bias
    assert parameter is not None
    depth = parameter.shape[2]
    tile = tile_for(f"motion{role}" if motion else f"pairs{role}", e, depth * (8 if motion else 4))
    sizes = {"V": e.shape[2], "SIDE": graph.shape[3], "K": graph.shape[1], "D": depth, "MOTION": motion}
    sizes |= {"JOINTS": fit(e.shape[2]), "SLICE": fit(depth, tile.columns, least=1), "COLUMNS": tile.columns}
    return tile, parameter, sizes | {"PRECISION": precision(e)}


def adaptive_graph(
    e: Tensor,
    scale: float,
    metric: Tensor | None,
    bias: Tensor | None,
    base: Tensor,
    alpha: Tensor,
    bodies: Tensor | None,
    graph: Tensor,
    attention: Tensor,
) -> None:
    tile, parameter, constants = plan("", e, metric, bias, graph)
    frames, segments = e.shape[1], graph.shape[2]
    args = e, parameter, float(scale), base, alpha, graph, attention, bodies, frames, segments
    launch(_adaptive_graph, graph.shape[:3].numel(), tile, *args, **constants)
