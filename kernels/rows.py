"""Device functions for a tile of rows: where the rows are, and what happens to them on load and on store.

A row is one joint of one frame of one body. `offsets` and `mask` are (rows, columns), `columns` holds the
channel numbers, `weights` the rows' body weights (0 outside the tensor), and C is the number of channels.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from astm_fast.kernels import interface

SCALE, SHIFT, MEAN, RSTD, INV_COUNT = (constexpr(row) for row in range(interface.NORM_ROWS))
D_GAMMA, D_BETA, GRAD_TERM, RAW_TERM, CONSTANT_TERM = (constexpr(row) for row in range(interface.NORM_ROWS))


class Source(NamedTuple):
    """A tensor with what is applied as it is loaded: the fields of an `Activation`, or of a `Gradient`."""

    x: Tensor
    affine: Tensor | None = None
    residual: Tensor | None = None
    residual_affine: Tensor | None = None
    raw: Tensor | None = None
    sums: Tensor | None = None

    @classmethod
    def of_gradient(cls, grad: interface.Gradient) -> "Source":
        return cls(grad.grad, raw=grad.raw, sums=grad.sums)

    def is_plain(self) -> bool:
        return self.affine is None and self.sums is None


@triton.jit
def _instruction(PTX: constexpr) -> None:
    tl.inline_asm_elementwise(PTX, "=r", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def begin(SM: constexpr) -> tensor:
    """The program's number. Every kernel calls this before it touches memory.

    From sm_90 on, a kernel is set up while the one before it still runs, and waits for it here.
    """
    if SM >= 90:
        # Triton 3.4 cannot compile its own `gdc_wait`.
        _instruction("griddepcontrol.wait; // $0")
        _instruction("griddepcontrol.launch_dependents; // $0")
    return tl.program_id(0)


@triton.jit
def finished(product: tensor, SM: constexpr) -> tensor:
    """Wait for a product within its loop. On sm_90, it otherwise runs on into the loop's next turn.

    Triton does not always keep its operands intact for that long (its issues 9433 and 8554). Any use of the
    result makes the compiler wait, and this use costs no instruction.
    """
    if SM == 90:
        product = tl.inline_asm_elementwise("", "=r,0", [product], tl.float32, is_pure=True, pack=1)
    return product


@triton.jit
def only_if(condition: tensor, mask: tensor) -> tensor:
    """`mask & condition` for a scalar condition, which the interpreter would turn into integers."""
    return tl.where(condition, mask, False)


@triton.jit
def pick(index: tensor, VALUES: constexpr, COUNT: constexpr) -> tensor:
    """`VALUES[index]`, for an index below COUNT. The compiler sees through it where the values are equal."""
    value = tl.full((), VALUES[0], tl.int32)
    for i in tl.static_range(1, COUNT):
        value = tl.where(index == i, VALUES[i], value)
    return value


@triton.jit
def body_weight(bodies: tensor, body: tensor) -> tensor:
    weight = tl.full((), 1.0, tl.float32)
    if bodies is not None:
        weight = tl.load(bodies + body)
    return weight


@triton.jit
def row_weights(bodies: tensor, rows: tensor, count: tensor, body_rows: tensor) -> tensor:
    weights = (rows < count).to(tl.float32)
    if bodies is not None:
        weights = tl.load(bodies + rows // body_rows, rows < count, 0.0)
    return weights


@triton.jit
def all_skipped(bodies: tensor, first: tensor, ROWS: constexpr, count: tensor, body_rows: tensor) -> tensor:
    """Whether the rows from `first` are sure to be of skipped bodies only."""
    low, high = first // body_rows, (tl.minimum(first + ROWS, count) - 1) // body_rows
    return (high - low < 2) & (tl.load(bodies + low) + tl.load(bodies + high) == 0)


@triton.jit
def segment_span(segment: tensor, segments: tensor, frames: tensor) -> tuple[tensor, tensor]:
    """The segment's first frame and its length."""
    first = (segment.to(tl.int64) * frames // segments).to(tl.int32)
    return first, ((segment + 1).to(tl.int64) * frames // segments).to(tl.int32) - first


@triton.jit
def per_channel(table: tensor, ROW: constexpr, columns: tensor, C: constexpr) -> tensor:
    return tl.load(table + ROW * C + columns, columns < C, 0.0)[None, :]


@triton.jit
def load_floats(x: tensor, offsets: tensor, mask: tensor) -> tensor:
    return tl.load(x + offsets, mask, 0.0).to(tl.float32)


@triton.jit
def normalised(x: tensor, affine: tensor, columns: tensor, C: constexpr) -> tensor:
    if affine is not None:
        x = x * per_channel(affine, SCALE, columns, C) + per_channel(affine, SHIFT, columns, C)
    return x


@triton.jit
def relu(x: tensor) -> tensor:
    return tl.maximum(x, 0.0, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def before_relu(
    x: tensor, activation: tl.tuple, offsets: tensor, mask: tensor, columns: tensor, C: constexpr
) -> tensor:
    x = normalised(x, activation.affine, columns, C)
    if activation.residual is not None:
        x += normalised(
            load_floats(activation.residual, offsets, mask), activation.residual_affine, columns, C
        )
    return x


@triton.jit
def load_source(
    source: tl.tuple, offsets: tensor, mask: tensor, columns: tensor, weights: tensor, C: constexpr
) -> tensor:
    """The source's values in its own dtype. Only a plain source is 0 outside `mask`."""
    x = tl.load(source.x + offsets, mask, 0.0)
    if source.affine is not None:
        x = relu(before_relu(x.to(tl.float32), source, offsets, mask, columns, C)).to(x.dtype)
    if source.sums is not None:
        shared = per_channel(source.sums, RAW_TERM, columns, C) * load_floats(source.raw, offsets, mask)
        shared += per_channel(source.sums, CONSTANT_TERM, columns, C)
        own = per_channel(source.sums, GRAD_TERM, columns, C) * x.to(tl.float32)
        x = (own + weights[:, None] * shared).to(x.dtype)
    return x


@triton.jit
def store_part(
    parts: tensor, part: tensor, a: tensor, b: tensor, c: tensor, columns: tensor, ok: tensor, C: constexpr
) -> None:
    """One tile's three values for each channel, for `batch_norm.py` to merge."""
    place = parts + part.to(tl.int64) * (3 * C) + columns
    tl.store(place, a, ok)
    tl.store(place + C, b, ok)
    tl.store(place + 2 * C, c, ok)


@triton.jit
def store_empty_part(parts: tensor, part: tensor, columns: tensor, ok: tensor, C: constexpr) -> None:
    if parts is not None:
        zeros = tl.zeros(columns.shape, tl.float32)
        store_part(parts, part, zeros, zeros, zeros, columns, ok, C)


@triton.jit
def store_output(
    y: tensor,
    out: tensor,
    after: tl.tuple,
    moments: tensor,
    part: tensor,
    rows: tensor,
    weights: tensor,
    columns: tensor,
    ok: tensor,
    C: constexpr,
) -> None:
    """Store a result, which is finite where `weights` is 0, with its activation or with its moments."""
    offsets = rows.to(tl.int64)[:, None] * C + columns[None, :]
    mask = (weights > 0)[:, None] & ok[None, :]
    if after.affine is not None:
        y = relu(before_relu(y, after, offsets, mask, columns, C))
    tl.store(out + offsets, y, mask)
    if moments is not None:
        count = tl.sum(weights)
        mean = tl.sum(y * weights[:, None], 0) / tl.maximum(count, 1.0)
        centred = y - mean[None, :]
        squares = tl.sum(centred * centred * weights[:, None], 0)
        store_part(moments, part, tl.zeros_like(mean) + count, mean, squares, columns, ok, C)


@triton.jit
def through_activation(
    grad: tensor,
    source: tl.tuple,
    offsets: tensor,
    mask: tensor,
    columns: tensor,
    rectified: tensor,
    C: constexpr,
) -> tuple[tensor, tensor, tensor, tensor]:
    """Take a gradient back through the source's activation, whose ReLU is there only if `rectified`.

    Returns that gradient, its products with the centred `x` and residual, and the activation's value.
    """
    x = load_floats(source.x, offsets, mask)
    summed = normalised(x, source.affine, columns, C)
    if source.residual is not None:
        residual = load_floats(source.residual, offsets, mask)
        summed += normalised(residual, source.residual_affine, columns, C)
    grad = tl.where(mask & ~only_if(rectified, summed <= 0), grad, 0.0)
    with_residual = tl.zeros_like(grad)
    if source.residual_affine is not None:
        with_residual = grad * (residual - per_channel(source.residual_affine, MEAN, columns, C))
    return grad, grad * (x - per_channel(source.affine, MEAN, columns, C)), with_residual, relu(summed)


@triton.jit
def store_sums(
    parts: tensor,
    part: tensor,
    source: tl.tuple,
    grad: tensor,
    with_x: tensor,
    with_residual: tensor,
    columns: tensor,
    ok: tensor,
    C: constexpr,
) -> None:
    """Store the column sums of what `through_activation` returned."""
    third = tl.zeros(columns.shape, tl.float32)
    if source.residual_affine is not None:
        third = tl.sum(with_residual, 0)
    store_part(parts, part, tl.sum(grad, 0), tl.sum(with_x, 0), third, columns, ok, C)
