"""Weights in eight bits, and their layout for the product in `csrc/cpu/simd/int8.h`."""

from typing import NamedTuple

import numpy as np

from astm_fast.bindings.guard import FLOAT_BYTES, Shape, aligned_zeros

# As in csrc/cpu: a panel's columns, and the values in one element of it.
_PANEL, _PER_ELEMENT = 16, 4
# A panel starts with a row of scales and a row of sums.
_HEADER_ROWS = 2
# Rounding adds at most 2 to a sum of four, and 255 times 128 fits 16 bits.
_LARGEST = 126
# Fewer channels are raw coordinates, or too few for bytes to save any time. A judgement.
_FEWEST_CHANNELS = 8


class Quantised(NamedTuple):
    """A weight `(slices, C_out, C_in)` as int8 `values`, times float32 `scales` `(sums, C_out)`.

    The slices that a product adds up, such as a convolution's taps, follow each other and share their scales.
    """

    values: np.ndarray
    scales: np.ndarray

    def checked(self) -> "Quantised":
        """Itself, or a `ValueError` unless its two arrays go together."""
        values, scales = self
        fits = (values.dtype, values.ndim, scales.dtype, scales.ndim) == (np.int8, 3, np.float32, 2)
        if not (
            fits and len(scales) and len(values) % len(scales) == 0 and values.shape[1] == scales.shape[1]
        ):
            raise ValueError(
                f"int8 values of shape {values.shape} cannot have scales of shape {scales.shape}"
            )
        return self

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def slice_scales(self) -> np.ndarray:
        return self.scales.repeat(len(self.values) // len(self.scales), 0)

    def floats(self) -> np.ndarray:
        return self.values * self.slice_scales()[..., None]


def stays_float(shape: Shape) -> bool:
    """Whether a model in int8 keeps a weight of this shape in float32."""
    return shape[2] < _FEWEST_CHANNELS


def quantise(weight: np.ndarray, summed: int) -> Quantised:
    """The nearest weight in eight bits, with a scale for each output channel of each `summed` slices.

    Without a dot product, four weights' products with bytes up to 255 add up in 16 bits: of eight neighbours,
    the first pair with the third, and the second with the fourth. So the scale bounds those weights' sums.
    That costs about two thirds of a bit, and no product saturates, whatever the processor.
    """
    _, c_out, c_in = weight.shape
    eights = np.pad(weight, [(0, 0), (0, 0), (0, -c_in % 8)]).reshape(
        -1, summed, c_out, -(-c_in // 8), 2, 2, 2
    )
    sums = [np.maximum(sign * eights, 0).sum((4, 6)) for sign in (1, -1)]
    return _scaled(weight, np.maximum(*sums).max((1, 3, 4)))


def quantise_rows(matrices: np.ndarray) -> Quantised:
    """For matrices that are only stored in eight bits. Its `floats` give the same bytes again."""
    return _scaled(matrices, np.abs(matrices).max(2, initial=0))


def _scaled(weight: np.ndarray, largest: np.ndarray) -> Quantised:
    scales = (largest / _LARGEST).astype(np.float32)
    # A channel that is not finite keeps that in its scale, and passes it on to its results.
    usable = np.isfinite(scales) & (scales >= np.finfo(np.float32).tiny)
    steps = np.where(usable, scales, np.inf).repeat(len(weight) // len(scales), 0)[..., None]
    return Quantised(np.rint(np.nan_to_num(weight) / steps).astype(np.int8), scales)


def packed_bytes(shape: Shape) -> int:
    """The size of what `pack` makes of a weight of this shape."""
    slices, c_out, c_in = shape
    rows = _HEADER_ROWS + -(-c_in // _PER_ELEMENT)
    return (slices + 2 * _winograd_groups(slices)) * -(-c_out // _PANEL) * rows * _PANEL * FLOAT_BYTES


def pack(weight: Quantised) -> np.ndarray:
    """Its panels as bytes, the same for every instruction set."""
    values, scales = weight.values, weight.slice_scales()
    if groups := _winograd_groups(len(values)):
        first, middle, last = (weight.floats()[tap::3] for tap in range(3))
        sums = [quantise((first + last + sign * middle) / 2, groups) for sign in (1, -1)]
        values = np.concatenate([values, *np.stack([one.values for one in sums], 1)])
        scales = np.concatenate([scales, *np.stack([one.slice_scales() for one in sums], 1)])
    slices, c_out, c_in = values.shape
    values = np.pad(values, [(0, 0), (0, -c_out % _PANEL), (0, -c_in % _PER_ELEMENT)])
    scales = np.pad(scales, [(0, 0), (0, -c_out % _PANEL)])
    header = np.stack([scales, values.sum(2, dtype=np.int32).astype(np.float32)], 2)
    columns = np.concatenate([header.view(np.int32), np.ascontiguousarray(values).view(np.int32)], 2)
    panels = columns.reshape(slices, -1, _PANEL, columns.shape[2]).swapaxes(2, 3)
    packed = aligned_zeros(panels.size).view(np.int32)
    packed.reshape(panels.shape)[...] = panels
    return packed.view(np.int8)


def _winograd_groups(taps: int) -> int:
    """The groups of three taps whose sums follow the taps: `keeps_sums` in csrc/cpu/simd/product.h."""
    return taps // 3 if taps % 6 == 3 and taps > 3 else 0
