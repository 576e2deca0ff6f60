"""The guard on the CPU kernels' raw pointers: turns checked tensors into the structs of `csrc/cpu/kernels.h`.

A struct travels as a tuple of machine words, in which an absent tensor is 0.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from astm_fast.backends import extensions
from astm_fast.backends.interface import (
    BRANCH_TAPS,
    NORM_ROWS,
    Activation,
    Gradient,
    InputGradient,
    Norm,
    Similarity,
    padded_joints,
)

Words = tuple[int, ...]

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


def batch_words(shape: Sequence[int], bodies: Tensor | None) -> Words:
    if len(shape) != 4:
        raise ValueError(
            f"expected activations of shape (bodies, frames, joints, channels), not {tuple(shape)}"
        )
    weights = 0 if bodies is None else given("bodies", bodies, (shape[0],))
    return weights, shape[0], shape[1], shape[2], torch.get_num_threads()


def activation_words(activation: Activation, shape: Sequence[int], required: bool = False) -> Words:
    affine, residual, residual_affine = activation
    if affine is None and residual is None and not required:
        return 0, 0, 0
    rows = NORM_ROWS, shape[3]
    return (
        given("affine", affine, rows),
        (optional if residual_affine is None else given)("residual", residual, shape),
        optional("residual_affine", residual_affine, rows),
    )


def gradient_words(grad: Gradient, shape: Sequence[int]) -> Words:
    raw = 0 if grad.sums is None else given("raw", grad.raw, shape)
    return given("grad", grad.grad, shape), raw, optional("sums", grad.sums, (NORM_ROWS, shape[3]))


def input_gradient_words(dx: InputGradient, activation: Activation, shape: Sequence[int]) -> Words:
    if activation.affine is None:
        return optional("dx", dx.grad, shape), 0, 0
    rows = NORM_ROWS, shape[3]
    return (
        given("dx", dx.grad, shape),
        given("sums", dx.sums, rows),
        0 if activation.residual_affine is None else given("residual_sums", dx.residual_sums, rows),
    )


@functools.cache
def packed_shape(shape: torch.Size) -> Words:
    native: Any = extensions.load("_cpu")
    return (native.baseline.packed_size((0, 0, *shape)),)  # the same on every instruction set


def weight_words(value: Tensor, packed: Tensor | None, c_in: int) -> Words:
    shape = value.shape
    if len(shape) != 3 or shape[2] != c_in or shape[0] == 0:
        raise ValueError(f"weight must have shape (taps, C_out, {c_in}), not {tuple(shape)}")
    panels = 0 if packed is None else optional("packed weight", packed, packed_shape(shape))
    return given("weight", value, shape), panels, *shape


def _strided(shape: Sequence[int], stride: int, channels: int) -> Words:
    if not 1 <= stride < 2**31:
        raise ValueError(f"stride must be at least 1 and below 2**31, not {stride}")
    return shape[0], -(-shape[1] // stride), shape[2], channels


def conv_words(
    shape: Sequence[int], value: Tensor, packed: Tensor | None, stride: int
) -> tuple[Words, Words]:
    """The weight and the output's shape."""
    weight = weight_words(value, packed, shape[3])
    if weight[2] % 2 == 0:
        raise ValueError(f"a convolution needs an odd number of taps, not {weight[2]}")
    return weight, _strided(shape, stride, weight[3])


def branches_words(
    shape: Sequence[int], value: Tensor, packed: Tensor | None, stride: int
) -> tuple[Words, Words]:
    """The weight and the output's shape."""
    quarter, rest = divmod(shape[3], 4)
    if rest:
        raise ValueError(f"the branches need a multiple of 4 channels, not {shape[3]}")
    given("weight", value, (2 * BRANCH_TAPS, quarter, quarter))
    return weight_words(value, packed, quarter), _strided(shape, stride, shape[3])


def graph_shape(shape: Sequence[int], subsets: int, graph: Tensor) -> Words:
    if graph.dim() != 5 or not 1 <= graph.shape[2] <= shape[1]:
        raise ValueError(f"expected graphs for 1 to {shape[1]} segments, not of shape {tuple(graph.shape)}")
    side = padded_joints(shape[2])
    return shape[0], subsets, graph.shape[2], side, side


def similarity_words(similarity: Similarity, shape: Sequence[int], graphs: Words) -> tuple[Words, Words]:
    """The similarity and the shape of its metric or bias."""
    _, subsets, segments, *_ = graphs
    groups = subsets * (2 if similarity.metric is None else 1)
    if not 0 < groups <= shape[3] or shape[3] % groups:
        raise ValueError(f"embeddings need a multiple of {groups} channels, not {shape[3]}")
    depth = shape[3] // groups
    if similarity.metric is None:
        size = 2, subsets, depth
        return (0, given("bias", similarity.bias, size), subsets, depth, segments), size
    size = subsets, depth, depth
    return (given("metric", similarity.metric, size), 0, subsets, depth, segments), size


def aggregate_words(
    x: Tensor, graph: Tensor, value: Tensor, packed: Tensor | None
) -> tuple[tuple[Any, ...], Words]:
    """The inputs that both directions take, and the output's shape."""
    shape = x.shape
    weight = weight_words(value, packed, shape[3])
    graphs = graph_shape(shape, weight[2], graph)
    inputs = given("x", x, shape), given("graph", graph, graphs), graphs[2], weight
    return inputs, (shape[0], shape[1], shape[2], weight[3])


def norm_words(norm: Norm, channels: int, measured: bool) -> Words:
    covered = (channels if norm.gain is None else min(norm.gain.numel(), channels),)
    running = optional if measured and norm.running_mean is None else given
    return (
        given("gain", norm.gain, covered),
        optional("bias", norm.bias, covered),
        optional("offset", norm.offset, covered),
        running("running_mean", norm.running_mean, covered),
        running("running_var", norm.running_var, covered),
        extensions.pointer("steps", norm.steps, torch.int64, (), CPU) if measured else 0,
        *covered,
    )
