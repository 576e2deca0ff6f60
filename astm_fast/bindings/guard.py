"""The guard on the CPU kernels' raw pointers: turns checked tensors into the structs of `csrc/cpu/kernels.h`.

A struct travels as a tuple of integers, in which an absent tensor is 0. `kernels/interface.py` says what the
tensors hold.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from astm_fast.bindings import extensions

Struct = tuple[int, ...]
Shape = Sequence[int]

# The rows of a norm's affine, and of its sums.
NORM_ROWS = 5
FLOAT_BYTES, LINE_FLOATS = 4, 16  # of a float32, and in a cache line


class Guard:
    """A subclass knows one kind of tensor. This class asks only for a tensor's `shape`."""

    def given(self, name: str, tensor: Any, shape: Shape) -> int:
        """The address of a contiguous float32 tensor of this shape. Anything else raises."""
        raise NotImplementedError

    def threads(self) -> int:
        raise NotImplementedError

    def packed(self, packed: Any, shape: Shape) -> Struct:
        """The address of a packed weight of this shape: for float32 products, bfloat16 ones and int8 ones."""
        return self.given("packed weight", packed, (packed_floats(shape),)), 0, 0

    def optional(self, name: str, tensor: Any, shape: Shape) -> int:
        return 0 if tensor is None else self.given(name, tensor, shape)

    def batch_struct(self, shape: Shape, bodies: Any) -> Struct:
        if len(shape) != 4:
            raise ValueError(
                f"expected activations of shape (bodies, frames, joints, channels), not {tuple(shape)}"
            )
        return self.optional("bodies", bodies, (shape[0],)), shape[0], shape[1], shape[2], self.threads()

    def activation_struct(self, activation: Sequence[Any], shape: Shape, required: bool = False) -> Struct:
        affine, residual, residual_affine = activation
        if affine is None and residual is None and not required:
            return 0, 0, 0
        rows = NORM_ROWS, shape[3]
        return (
            self.given("affine", affine, rows),
            (self.optional if residual_affine is None else self.given)("residual", residual, shape),
            self.optional("residual_affine", residual_affine, rows),
        )

    def weight_struct(self, value: Any, packed: Any, c_in: int) -> Struct:
        """Each precision has its own field for a packed weight, so no kernel can read another's."""
        shape = value.shape
        if len(shape) != 3 or shape[2] != c_in or shape[0] == 0:
            raise ValueError(f"weight must have shape (taps, C_out, {c_in}), not {tuple(shape)}")
        address = self.given("weight", value, shape)
        return address, *((0, 0, 0) if packed is None else self.packed(packed, shape)), *shape


def array_address(name: str, array: np.ndarray | None, dtype: str, shape: Shape) -> int:
    """The address of `array` (0 for None), once it is known to be exactly what the native code assumes."""
    if array is None:
        return 0
    if array.dtype != dtype or array.shape != tuple(shape):
        raise ValueError(f"{name} must be {dtype} of shape {tuple(shape)}, not {array.dtype} {array.shape}")
    if not (array.flags.c_contiguous and array.flags.aligned):
        raise ValueError(f"{name} must be contiguous and aligned")
    return array.ctypes.data


def aligned_zeros(floats: int) -> np.ndarray:
    """A float32 array that starts a cache line, so that no vector in it straddles two."""
    room = np.zeros(floats + LINE_FLOATS, np.float32)
    start = -(room.ctypes.data // FLOAT_BYTES) % LINE_FLOATS
    return room[start : start + floats]


@functools.cache
def packed_floats(shape: Shape, bfloat16: bool = False) -> int:
    """The room for a packed weight of this shape, on any instruction set."""
    native: Any = extensions.load("_cpu")
    kernels = native.baseline_bf16 if bfloat16 else getattr(native, native.isas[0])
    return kernels.packed_size((0, 0, 0, 0, *shape))


def padded(values: Sequence[int], size: int) -> Struct:
    """The values as a C array of this size."""
    return *values, *[0] * (size - len(values))


def padded_joints(joints: int) -> int:
    """The side of a graph in memory. Rows are padded with zeros, so that they load as whole vectors."""
    return (joints + 7) // 8 * 8
