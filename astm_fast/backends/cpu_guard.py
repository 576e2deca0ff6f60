"""The guard on the CPU kernels' raw pointers: turns checked tensors into the structs of `csrc/cpu/kernels.h`.

A struct travels as a tuple of integers, in which an absent tensor is 0.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from astm_fast.backends import extensions
from astm_fast.kernels.interface import (
    NORM_ROWS,
    Activation,
    Gradient,
    InputGradient,
)

Struct = tuple[int, ...]

CPU = torch.device("cpu")
_FLOAT = torch.float32


def given(name: str, tensor: Tensor | None, shape: Sequence[int]) -> int:
    if tensor is None:
        raise ValueError(f"{name} is required")
    # A forward pass comes here hundreds of times, so the guard itself is called only to explain a refusal.
    fits = tensor.dtype is _FLOAT and tensor.is_cpu and tensor.shape == shape and tensor.is_contiguous()
    return (fits and tensor.data_ptr()) or extensions.pointer(name, tensor, _FLOAT, shape, CPU)


def optional(name: str, tensor: Tensor | None, shape: Sequence[int]) -> int:
    return 0 if tensor is None else given(name, tensor, shape)


def padded(values: Sequence[int], size: int) -> Struct:
    """The values as a C array of this size."""
    return *values, *[0] * (size - len(values))


def batch_struct(shape: Sequence[int], bodies: Tensor | None) -> Struct:
    if len(shape) != 4:
        raise ValueError(
            f"expected activations of shape (bodies, frames, joints, channels), not {tuple(shape)}"
        )
    weights = 0 if bodies is None else given("bodies", bodies, (shape[0],))
    return weights, shape[0], shape[1], shape[2], torch.get_num_threads()


def activation_struct(activation: Activation, shape: Sequence[int], required: bool = False) -> Struct:
    affine, residual, residual_affine = activation
    if affine is None and residual is None and not required:
        return 0, 0, 0
    rows = NORM_ROWS, shape[3]
    return (
        given("affine", affine, rows),
        (optional if residual_affine is None else given)("residual", residual, shape),
        optional("residual_affine", residual_affine, rows),
    )


def gradient_struct(grad: Gradient, shape: Sequence[int]) -> Struct:
    raw = 0 if grad.sums is None else given("raw", grad.raw, shape)
    return given("grad", grad.grad, shape), raw, optional("sums", grad.sums, (NORM_ROWS, shape[3]))


def input_gradient_struct(dx: InputGradient, activation: Activation, shape: Sequence[int]) -> Struct:
    if activation.affine is None:
        return optional("dx", dx.grad, shape), 0, 0
    rows = NORM_ROWS, shape[3]
    return (
        given("dx", dx.grad, shape),
        given("sums", dx.sums, rows),
        0 if activation.residual_affine is None else given("residual_sums", dx.residual_sums, rows),
    )


@functools.cache
def packed_floats(shape: torch.Size, dtype: torch.dtype) -> int:
    """The room for a weight that is packed for products in `dtype`, on any instruction set."""
    native: Any = extensions.load("_cpu")
    kernels = native.baseline_bf16 if dtype is torch.bfloat16 else native.baseline
    return kernels.packed_size((0, 0, 0, *shape))


def weight_struct(value: Tensor, packed: Tensor | None, c_in: int) -> Struct:
    """Each precision has its own field for a packed weight, so no kernel can read another's."""
    shape = value.shape
    if len(shape) != 3 or shape[2] != c_in or shape[0] == 0:
        raise ValueError(f"weight must have shape (taps, C_out, {c_in}), not {tuple(shape)}")
    address = given("weight", value, shape)
    if packed is None:
        return address, 0, 0, *shape
    if packed.dtype is torch.bfloat16:
        size = 2 * packed_floats(shape, packed.dtype)
        return address, 0, extensions.pointer("packed weight", packed, packed.dtype, (size,), CPU), *shape
    return address, given("packed weight", packed, (packed_floats(shape, _FLOAT),)), 0, *shape


def checked_step(name: str, frames: int) -> int:
    """A stride or a dilation."""
    if not 1 <= frames < 2**31:
        raise ValueError(f"{name} must be at least 1 and below 2**31, not {frames}")
    return frames
