"""The end of a backward pass: what its tiles have left is added up, in a fixed order and in one launch."""

from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from astm_fast.kernels.batch_norm import MERGE, load_parts
from astm_fast.kernels.interface import InputGradient
from astm_fast.kernels.launch import cdiv, launch
from astm_fast.kernels.rows import (
    CONSTANT_TERM,
    D_BETA,
    D_GAMMA,
    GRAD_TERM,
    INV_COUNT,
    MEAN,
    RAW_TERM,
    RSTD,
    SCALE,
    Source,
    begin,
)

# Rows are parts, and columns are values. A few parts take the wide tile. All three are untimed judgements.
_FEW_PARTS, _WIDE_TILE, _TALL_TILE = 48, (16, 256), (128, 32)


class NormParts(NamedTuple):
    """The `parts` that `store_sums` wrote, and the norms whose sums they make."""

    parts: Tensor | None = None
    affine: Tensor | None = None
    sums: Tensor | None = None
    residual_affine: Tensor | None = None
    residual_sums: Tensor | None = None

    @classmethod
    def of(cls, parts: Tensor | None, source: Source, dx: InputGradient) -> "NormParts":
        return cls(parts, source.affine, dx.sums, source.residual_affine, dx.residual_sums)


_NO_NORM = NormParts()


@triton.jit
def _store_norm_sums(
    sums: tensor, affine: tensor, dbeta: tensor, centred: tensor, columns: tensor, C: constexpr
) -> None:
    ok = columns < C
    scale, rstd = tl.load(affine + SCALE * C + columns, ok), tl.load(affine + RSTD * C + columns, ok)
    mean, inv_count = tl.load(affine + MEAN * C + columns, ok), tl.load(affine + INV_COUNT * C + columns, ok)
    dgamma = centred * rstd
    raw_term = -scale * rstd * dgamma * inv_count
    tl.store(sums + D_GAMMA * C + columns, dgamma, ok)
    tl.store(sums + D_BETA * C + columns, dbeta, ok)
    tl.store(sums + GRAD_TERM * C + columns, scale, ok)
    tl.store(sums + RAW_TERM * C + columns, raw_term, ok)
    tl.store(sums + CONSTANT_TERM * C + columns, -scale * dbeta * inv_count - raw_term * mean, ok)


@triton.jit
def _norm_sums(
    program: tensor, norm: tl.tuple, count: tensor, C: constexpr, ROWS: constexpr, COLUMNS: constexpr
) -> None:
    columns = program * COLUMNS + tl.arange(0, COLUMNS)
    zeros = tl.zeros((ROWS, COLUMNS), tl.float32)
    grad, with_x, with_residual = zeros, zeros, zeros
    for first in range(0, count, ROWS):
        a, b, c = load_parts(norm.parts, first, count, columns, C, ROWS)
        grad, with_x, with_residual = grad + a, with_x + b, with_residual + c
    dbeta = tl.sum(grad, 0)
    _store_norm_sums(norm.sums, norm.affine, dbeta, tl.sum(with_x, 0), columns, C)
    if norm.residual_affine is not None:
        _store_norm_sums(
            norm.residual_sums, norm.residual_affine, dbeta, tl.sum(with_residual, 0), columns, C
        )


@triton.jit
def _add_rows(
    program: tensor,
    parts: tensor,
    count: tensor,
    width: tensor,
    totals: tl.tuple,
    sizes: tl.tuple,
    ROWS: constexpr,
    COLUMNS: constexpr,
) -> None:
    columns = program * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, count, ROWS):
        rows = start + tl.arange(0, ROWS)
        mask = (rows < count)[:, None] & (columns < width)[None, :]
        total += tl.load(parts + rows.to(tl.int64)[:, None] * width + columns[None, :], mask, 0.0)
    sums = tl.sum(total, 0)
    for index in tl.static_range(len(totals)):
        tl.store(totals[index] + columns, sums, (columns >= 0) & (columns < sizes[index]))
        columns -= sizes[index]


@triton.jit(do_not_specialize=["norm_count", "count"])
def _add_parts(
    norm: tl.tuple,
    norm_count: tensor,
    parts: tensor,
    count: tensor,
    width: tensor,
    totals: tl.tuple,
    sizes: tl.tuple,
    C: constexpr,
    NORM_ROWS: constexpr,
    NORM_COLUMNS: constexpr,
    ROWS: constexpr,
    COLUMNS: constexpr,
    SM: constexpr,
) -> None:
    """The first programs have the norm's C channels, and the others the columns of `parts`."""
    program = begin(SM)
    norm_programs: constexpr = (C + NORM_COLUMNS - 1) // NORM_COLUMNS
    if norm.parts is not None and program < norm_programs:
        _norm_sums(program, norm, norm_count, C, NORM_ROWS, NORM_COLUMNS)
    if parts is not None and program >= norm_programs:
        _add_rows(program - norm_programs, parts, count, width, totals, sizes, ROWS, COLUMNS)


def add_parts(
    parts: Tensor | None = None, totals: Sequence[Tensor | None] = (), norm: NormParts = _NO_NORM
) -> None:
    """Add up `parts` over its first axis into the `totals`, which follow each other in a part.

    The same launch fills the sums of `norm`. Either may have no parts, and is then left out.
    """
    count, width = (0, 0) if parts is None else (len(parts), parts.shape[1:].numel())
    norm_count, _, channels = (0, 0, 0) if norm.parts is None else norm.parts.shape
    rows, columns = _WIDE_TILE if count <= _FEW_PARTS else _TALL_TILE
    sizes = tuple(total.numel() for total in totals if total is not None)
    outputs = (None, None) if parts is None else (tuple(totals), sizes)
    launch(
        _add_parts,
        cdiv(channels, MERGE.columns) + cdiv(width, columns),
        MERGE,
        *(norm, norm_count, parts, count, width, *outputs),
        C=channels,
        NORM_ROWS=MERGE.rows,
        NORM_COLUMNS=MERGE.columns,
        ROWS=rows,
        COLUMNS=columns,
    )
