"""Parameters as the kernels read them, `(slices, C_out, C_in)`, and their gradients in their own shape."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from astm_fast.backends import load_backend, plain
from astm_fast.backends.primitive import primitive
from astm_fast.kernels.interface import Weight

# From a parameter's shape to the weight's, and to the size of the parameter's last axis if that holds taps.
Arrangement = Callable[[Sequence[int]], tuple[tuple[int, ...], int]]


def one_matrix(shape: Sequence[int]) -> tuple[tuple[int, ...], int]:
    """`(..., C_in)`, where all other axes are output channels."""
    return (1, math.prod(shape[:-1]), shape[-1]), 1


def by_subset(shape: Sequence[int]) -> tuple[tuple[int, ...], int]:
    """`(K, C_out, C_in)`."""
    return tuple(shape), 1


def by_tap(shape: Sequence[int]) -> tuple[tuple[int, ...], int]:
    """`(..., C_out, C_in, taps)`, or `(C_out, C_in)` for one tap."""
    if len(shape) == 2:
        return one_matrix(shape)
    return (math.prod(shape[:-3]) * shape[-1], shape[-3], shape[-2]), shape[-1]


def as_dense(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if tensor.dtype == dtype:
        return tensor.contiguous()
    return tensor.to(dtype, memory_format=torch.contiguous_format)


def arranged(parameter: Tensor, arrange: Arrangement, dtype: torch.dtype) -> Tensor:
    shape, taps = arrange(parameter.shape)
    values = parameter.detach() if taps == 1 else parameter.detach().movedim(-1, -3)
    return as_dense(values, dtype).view(shape)


def taps_last(dweight: Tensor | None, shape: Sequence[int]) -> Tensor | None:
    """The gradient of a parameter of this shape that was arranged `by_tap`."""
    if dweight is None:
        return None
    if len(shape) == 2:
        return dweight.view(shape)
    return dweight.view(*shape[:-3], shape[-1], shape[-3], shape[-2]).movedim(-3, -1)


def cast_together(
    backend: str, parameters: Sequence[tuple[Tensor, Arrangement]], dtype: torch.dtype
) -> dict[int, Weight]:
    """The weights of those parameters that need a copy, by their `id`, made in one launch."""
    kernels = load_backend(backend)
    sources, all_taps, outs = [], [], []
    for parameter, arrange in parameters:
        shape, taps = arrange(parameter.shape)
        if (taps > 1 or parameter.dtype != dtype) and parameter.is_contiguous():
            sources.append(parameter)
            all_taps.append(taps)
            outs.append(kernels.empty(shape, dtype, parameter.device))
    if sources:
        kernels.fill(CastWeights(sources, all_taps), outs)
    return {id(source): Weight(out) for source, out in zip(sources, outs, strict=True)}


@primitive("cast_weights", triton="weights")
class CastWeights(NamedTuple):
    """Copies each contiguous parameter, with so many `taps` as its last axis, into a weight of any dtype.

    The caller allocates the weights. Only a back end whose launches are costly has this kernel.
    """

    parameters: list[Tensor]
    taps: list[int]

    def reference(self) -> plain.Results:
        pairs = zip(self.parameters, self.taps, strict=True)
        return [parameter if taps == 1 else parameter.movedim(-1, -3) for parameter, taps in pairs]
