"""The element-wise passes."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from astm_fast.kernels.batch_norm import new_parts
from astm_fast.kernels.interface import Activation, InputGradient
from astm_fast.kernels.launch import cdiv, count_rows, fit, launch, scratch
from astm_fast.kernels.partial_sums import NormParts, add_parts
from astm_fast.kernels.rows import (
    Source,
    before_relu,
    begin,
    load_floats,
    load_source,
    row_weights,
    store_sums,
    through_activation,
)
from astm_fast.kernels.tiles import Tile

# Untimed judgements: the elements of one step of a program, the most channels among them, and the steps over
# which a backward program adds up its part of the norm's sums.
_ELEMENTS, _MOST_COLUMNS, _BACKWARD_STEPS = 2048, 128, 4


def _cut(x: Tensor, steps: int = 1) -> tuple[int, int, tuple[int, int], dict[str, int]]:
    """The row tiles and programs for `x`, its run-time sizes, and its constant ones."""
    rows, channels = count_rows(x), x.shape[3]
    columns = fit(channels, _MOST_COLUMNS, least=4)
    tiles = cdiv(rows, _ELEMENTS // columns * steps)
    sizes = {"C": channels, "ROWS": _ELEMENTS // columns, "COLUMNS": columns}
    return tiles, tiles * cdiv(channels, columns), (rows, x.shape[1] * x.shape[2]), sizes


@triton.jit
def _locate(
    tile: tensor,
    columns: tensor,
    bodies: tensor,
    count: tensor,
    body_rows: tensor,
    C: constexpr,
    ROWS: constexpr,
) -> tuple[tensor, tensor, tensor]:
    rows = tile * ROWS + tl.arange(0, ROWS)
    weights = row_weights(bodies, rows, count, body_rows)
    offsets = rows.to(tl.int64)[:, None] * C + columns[None, :]
    return offsets, (weights > 0)[:, None] & (columns < C)[None, :], weights


@triton.jit
def _share(program: tensor, C: constexpr, COLUMNS: constexpr) -> tuple[tensor, tensor]:
    """The program's tile of rows, and its channels."""
    across: constexpr = (C + COLUMNS - 1) // COLUMNS
    return program // across, program % across * COLUMNS + tl.arange(0, COLUMNS)


@triton.jit(do_not_specialize=["count", "body_rows"])
def _activate(
    source: tl.tuple,
    out: tensor,
    bodies: tensor,
    count: tensor,
    body_rows: tensor,
    RELU: constexpr,
    C: constexpr,
    ROWS: constexpr,
    COLUMNS: constexpr,
    SM: constexpr,
) -> None:
    tile, columns = _share(begin(SM), C, COLUMNS)
    offsets, mask, weights = _locate(tile, columns, bodies, count, body_rows, C, ROWS)
    if RELU:
        value = load_source(source, offsets, mask, columns, weights, C)
    else:
        value = before_relu(load_floats(source.x, offsets, mask), source, offsets, mask, columns, C)
    tl.store(out + offsets, value, mask)


def _write(source: Source, relu: bool, bodies: Tensor | None, out: Tensor) -> Tensor:
    _, programs, counts, sizes = _cut(out)
    launch(_activate, programs, Tile(), source, out, bodies, *counts, RELU=relu, **sizes)
    return out


def activate(x: Tensor, activation: Activation, relu: bool, bodies: Tensor | None, out: Tensor) -> None:
    _write(Source(x, *activation), relu, bodies, out)


def materialize(source: Source, bodies: Tensor | None) -> Source:
    """The source as a plain tensor, for kernels that would otherwise work it out several times."""
    return (
        source
        if source.is_plain()
        else Source(_write(source, True, bodies, scratch(source.x, *source.x.shape)))
    )


@triton.jit(do_not_specialize=["count", "body_rows"])
def _activate_backward(
    terms: tl.tuple,
    source: tl.tuple,
    dx: tensor,
    parts: tensor,
    bodies: tensor,
    count: tensor,
    body_rows: tensor,
    RELU: constexpr,
    TERMS: constexpr,
    STEPS: constexpr,
    C: constexpr,
    ROWS: constexpr,
    COLUMNS: constexpr,
    SM: constexpr,
) -> None:
    tile, columns = _share(begin(SM), C, COLUMNS)
    zeros = tl.zeros((ROWS, COLUMNS), tl.float32)
    total, with_x, with_residual = zeros, zeros, zeros
    for step in range(STEPS):
        offsets, mask, _ = _locate(tile * STEPS + step, columns, bodies, count, body_rows, C, ROWS)
        grad = load_floats(terms[0], offsets, mask)
        for index in tl.static_range(1, TERMS):
            grad += load_floats(terms[index], offsets, mask)
        back = through_activation(grad, source, offsets, mask, columns, RELU, C)
        tl.store(dx + offsets, back[0], mask)
        total, with_x, with_residual = total + back[0], with_x + back[1], with_residual + back[2]
    store_sums(parts, tile, source, total, with_x, with_residual, columns, columns < C, C)


def activate_backward(
    terms: Sequence[Tensor],
    x: Tensor,
    activation: Activation,
    relu: bool,
    bodies: Tensor | None,
    dx: InputGradient,
) -> None:
    tiles, programs, counts, sizes = _cut(x, _BACKWARD_STEPS)
    source, parts = Source(x, *activation), new_parts(x, tiles, x.shape[3])
    args = tuple(terms), source, dx.grad, parts, bodies, *counts
    launch(
        _activate_backward,
        programs,
        Tile(),
        *args,
        RELU=relu,
        TERMS=len(terms),
        STEPS=_BACKWARD_STEPS,
        **sizes,
    )
    add_parts(norm=NormParts.of(parts, source, dx))
