"""The guard on the kernels' raw pointers, for PyTorch's tensors."""

from collections.abc import Sequence

import torch
from torch import Tensor

from astm_fast.bindings.guard import Guard, Shape, Struct, packed_floats
from astm_fast.bindings.int8 import packed_bytes
from astm_fast.kernels.interface import NORM_ROWS, Activation, Gradient, InputGradient

CPU = torch.device("cpu")
_FLOAT = torch.float32


def pointer(
    name: str, tensor: Tensor | None, dtype: torch.dtype, shape: Sequence[int], device: torch.device
) -> int:
    """The address of `tensor` (0 for None), once it is known to be exactly what the native code assumes."""
    if tensor is None:
        return 0
    if tensor.dtype != dtype:
        raise TypeError(f"{name} must be {dtype}, not {tensor.dtype}")
    if tensor.device != device:
        raise ValueError(f"{name} must be on {device}, not on {tensor.device}")
    if tensor.shape != tuple(shape):
        raise ValueError(f"{name} must have shape {tuple(shape)}, not {tuple(tensor.shape)}")
    if not tensor.is_contiguous():
        raise ValueError(f"{name} must be contiguous, but has strides {tensor.stride()}")
    if tensor.numel() and not tensor.data_ptr():
        raise ValueError(
            f"{name} is a {type(tensor).__name__} without memory of its own, which the kernels cannot read; "
            'use a plain tensor, or astm_fast.use_backend("reference")'
        )
    return tensor.data_ptr()


class TensorGuard(Guard):
    """It also has the structs of the backward kernels."""

    def given(self, name: str, tensor: Tensor | None, shape: Shape) -> int:
        if tensor is None:
            raise ValueError(f"{name} is required")
        # A forward pass comes here hundreds of times, so `pointer` is called only to explain a refusal.
        fits = tensor.dtype is _FLOAT and tensor.is_cpu and tensor.shape == shape and tensor.is_contiguous()
        return (fits and tensor.data_ptr()) or pointer(name, tensor, _FLOAT, shape, CPU)

    def threads(self) -> int:
        return torch.get_num_threads()

    def packed(self, packed: Tensor, shape: Shape) -> Struct:
        if packed.dtype is torch.bfloat16:
            return (
                0,
                pointer("packed weight", packed, packed.dtype, (2 * packed_floats(shape, True),), CPU),
                0,
            )
        if packed.dtype is torch.int8:
            return 0, 0, pointer("packed weight", packed, packed.dtype, (packed_bytes(shape),), CPU)
        return super().packed(packed, shape)

    def gradient_struct(self, grad: Gradient, shape: Shape) -> Struct:
        raw = 0 if grad.sums is None else self.given("raw", grad.raw, shape)
        sums = self.optional("sums", grad.sums, (NORM_ROWS, shape[3]))
        return self.given("grad", grad.grad, shape), raw, sums

    def input_gradient_struct(self, dx: InputGradient, activation: Activation, shape: Shape) -> Struct:
        if activation.affine is None:
            return self.optional("dx", dx.grad, shape), 0, 0
        rows = NORM_ROWS, shape[3]
        return (
            self.given("dx", dx.grad, shape),
            self.given("sums", dx.sums, rows),
            0 if activation.residual_affine is None else self.given("residual_sums", dx.residual_sums, rows),
        )


guard = TensorGuard()
