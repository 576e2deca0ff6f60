"""The CPU back end: checks each tensor, then hands its address to the kernels in `csrc/cpu`.

`interface.py` defines the primitives. The tuples built here mirror the structs of `csrc/cpu/kernels.h`.
"""

import contextlib
from collections.abc import Iterator, Sequence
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
    Weight,
    padded_joints,
)

Words = tuple[int, ...]

_CPU = torch.device("cpu")
_FLOAT = torch.float32

_native: Any = extensions.load("_cpu")
_isa: str = _native.isas[-1] if _native else ""
_kernels: Any = getattr(_native, _isa, None)


def supported_isas() -> tuple[str, ...]:
    """The instruction sets that are built and that this processor runs, slowest first."""
    return tuple(_native.isas) if _native else ()


def active_isa() -> str | None:
    """The instruction set in use, or `None` if the kernels are not built."""
    return _isa or None


@contextlib.contextmanager
def use_isa(name: str) -> Iterator[None]:
    """Run the kernels of this instruction set, in all threads."""
    global _isa, _kernels
    if name not in supported_isas():
        raise ValueError(f"cannot run {name!r} kernels here: expected one of {', '.join(supported_isas())}")
    previous = _isa, _kernels
    _isa, _kernels = name, getattr(_native, name)
    try:
        yield
    finally:
        _isa, _kernels = previous


def why_not(device: torch.device, dtype: torch.dtype, joints: int) -> str | None:
    if device.type != "cpu":
        return f"the CPU kernels cannot take tensors on {device.type}"
    if dtype != torch.float32:
        return f"the CPU kernels take float32, not {dtype}"
    return extensions.why_not("_cpu")


def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    if dtype is not _FLOAT or device != _CPU or 0 in shape:
        return torch.empty(shape, dtype=dtype, device=device)
    return torch.from_dlpack(_native.allocate(shape))


def pool_usage() -> tuple[int, int]:
    """The bytes of the pool that tensors use, and the bytes that it holds in all."""
    return _native.pool_usage() if _native else (0, 0)


def release_memory() -> None:
    """Return the pool's idle memory to the system now, not in a few seconds."""
    if _native:
        _native.release_memory()


def _given(name: str, tensor: Tensor | None, shape: Sequence[int]) -> int:
    if tensor is None:
        raise ValueError(f"{name} is required")
    # A forward pass comes here hundreds of times, so the guard itself is called only to explain a refusal.
    if tensor.dtype is _FLOAT and tensor.is_cpu and tensor.shape == shape and tensor.is_contiguous():
        return tensor.data_ptr()
    return extensions.pointer(name, tensor, _FLOAT, shape, _CPU)


def _at(name: str, tensor: Tensor | None, shape: Sequence[int]) -> int:
    return 0 if tensor is None else _given(name, tensor, shape)


def _batch(shape: Sequence[int], bodies: Tensor | None) -> Words:
    if len(shape) != 4:
        raise ValueError(
            f"expected activations of shape (bodies, frames, joints, channels), not {tuple(shape)}"
        )
    weights = 0 if bodies is None else _given("bodies", bodies, (shape[0],))
    return weights, shape[0], shape[1], shape[2], torch.get_num_threads()


def _activation(activation: Activation, shape: Sequence[int], required: bool = False) -> Words:
    affine, residual, residual_affine = activation
    if affine is None and residual is None and not required:
        return 0, 0, 0
    rows = NORM_ROWS, shape[3]
    return (
        _given("affine", affine, rows),
        (_at if residual_affine is None else _given)("residual", residual, shape),
        _at("residual_affine", residual_affine, rows),
    )


def _gradient(grad: Gradient, shape: Sequence[int]) -> Words:
    raw = 0 if grad.sums is None else _given("raw", grad.raw, shape)
    return _given("grad", grad.grad, shape), raw, _at("sums", grad.sums, (NORM_ROWS, shape[3]))


def _input_gradient(dx: InputGradient, activation: Activation, shape: Sequence[int]) -> Words:
    if activation.affine is None:
        return _at("dx", dx.grad, shape), 0, 0
    rows = NORM_ROWS, shape[3]
    return (
        _given("dx", dx.grad, shape),
        _given("sums", dx.sums, rows),
        0 if activation.residual_affine is None else _given("residual_sums", dx.residual_sums, rows),
    )


def _packed_shape(shape: Sequence[int]) -> Words:
    return shape[0], -(-shape[1] // _native.PANEL), shape[2] * _native.PANEL


def _weight(value: Tensor, packed: Tensor | None, c_in: int) -> Words:
    shape = value.shape
    if len(shape) != 3 or shape[2] != c_in or shape[0] == 0:
        raise ValueError(f"weight must have shape (taps, C_out, {c_in}), not {tuple(shape)}")
    panels = 0 if packed is None else _at("packed weight", packed, _packed_shape(shape))
    return _given("weight", value, shape), panels, *shape


def _strided(shape: Sequence[int], stride: int, channels: int) -> Words:
    if stride < 1:
        raise ValueError(f"stride must be at least 1, not {stride}")
    return shape[0], -(-shape[1] // stride), shape[2], channels


def _conv(shape: Sequence[int], value: Tensor, packed: Tensor | None, stride: int) -> tuple[Words, Words]:
    """The weight and the output's shape."""
    weight = _weight(value, packed, shape[3])
    if weight[2] % 2 == 0:
        raise ValueError(f"a convolution needs an odd number of taps, not {weight[2]}")
    return weight, _strided(shape, stride, weight[3])


def _branches(shape: Sequence[int], value: Tensor, packed: Tensor | None, stride: int) -> tuple[Words, Words]:
    """The weight and the output's shape."""
    quarter, rest = divmod(shape[3], 4)
    if rest:
        raise ValueError(f"the branches need a multiple of 4 channels, not {shape[3]}")
    _given("weight", value, (2 * BRANCH_TAPS, quarter, quarter))
    return _weight(value, packed, quarter), _strided(shape, stride, shape[3])


def _graph_shape(shape: Sequence[int], subsets: int, graph: Tensor) -> Words:
    if graph.dim() != 5 or not 1 <= graph.shape[2] <= shape[1]:
        raise ValueError(f"expected graphs for 1 to {shape[1]} segments, not of shape {tuple(graph.shape)}")
    side = padded_joints(shape[2])
    return shape[0], subsets, graph.shape[2], side, side


def _similarity(similarity: Similarity, shape: Sequence[int], graphs: Words) -> tuple[Words, Words]:
    """The similarity and the shape of its metric or bias."""
    _, subsets, segments, *_ = graphs
    groups = subsets * (2 if similarity.metric is None else 1)
    if not 0 < groups <= shape[3] or shape[3] % groups:
        raise ValueError(f"embeddings need a multiple of {groups} channels, not {shape[3]}")
    depth = shape[3] // groups
    if similarity.metric is None:
        size = 2, subsets, depth
        return (0, _given("bias", similarity.bias, size), subsets, depth, segments), size
    size = subsets, depth, depth
    return (_given("metric", similarity.metric, size), 0, subsets, depth, segments), size


def _forward(kernel: Any, batch: Words, out: Tensor, shape: Words, measure: bool, *inputs: Any) -> Any:
    moments = empty((batch[-1], 3, shape[3]), torch.float32, _CPU) if measure else None
    kernel(batch, *inputs, _given("out", out, shape), 0 if moments is None else moments.data_ptr())
    return moments


def pack(weight: Tensor) -> Tensor:
    words = _weight(weight, None, weight.shape[-1])
    packed = torch.empty(_packed_shape(weight.shape), dtype=torch.float32, device=_CPU)
    _kernels.pack(words, torch.get_num_threads(), packed.data_ptr())
    return packed


def norm_affine(moments: Tensor | None, norm: Norm, affine: Tensor) -> None:
    parts, channels = 0 if moments is None else moments.shape[0], affine.shape[-1]
    covered = (channels if norm.gain is None else min(norm.gain.numel(), channels),)
    tracked = _at if moments is not None and norm.running_mean is None else _given
    words = (
        _given("gain", norm.gain, covered),
        _at("bias", norm.bias, covered),
        _at("offset", norm.offset, covered),
        tracked("running_mean", norm.running_mean, covered),
        tracked("running_var", norm.running_var, covered),
        0 if moments is None else extensions.pointer("steps", norm.steps, torch.int64, (), _CPU),
        *covered,
    )
    if moments is not None and parts == 0:
        raise ValueError("moments must have at least one part")
    merged, out = (
        _at("moments", moments, (parts, 3, channels)),
        _given("affine", affine, (NORM_ROWS, channels)),
    )
    _kernels.norm_affine(merged, parts, channels, words, norm.momentum, norm.eps, out)


def add(terms: Sequence[Tensor], bodies: Tensor | None, out: Tensor) -> None:
    if not 2 <= len(terms) <= 4:
        raise ValueError(f"expected 2 to 4 terms, not {len(terms)}")
    shape = out.shape
    words = [_given("term", term, shape) for term in terms] + [0] * (4 - len(terms))
    _kernels.add(_batch(shape, bodies), shape[3], words, _given("out", out, shape))


def activate(x: Tensor, activation: Activation, relu: bool, bodies: Tensor | None, out: Tensor) -> None:
    shape = x.shape
    _kernels.activate(
        _batch(shape, bodies),
        shape[3],
        _given("x", x, shape),
        _activation(activation, shape, required=True),
        relu,
        _given("out", out, shape),
    )


def activate_backward(
    grad: Tensor, x: Tensor, activation: Activation, relu: bool, bodies: Tensor | None, dx: InputGradient
) -> None:
    shape = x.shape
    _kernels.activate_backward(
        _batch(shape, bodies),
        shape[3],
        _given("grad", grad, shape),
        _given("x", x, shape),
        _activation(activation, shape, required=True),
        relu,
        _input_gradient(dx, activation, shape),
    )


def temporal_conv(
    x: Tensor,
    before: Activation,
    weight: Weight,
    stride: int,
    measure: bool,
    bodies: Tensor | None,
    out: Tensor,
) -> Tensor | None:
    shape = x.shape
    batch, (taps, result) = _batch(shape, bodies), _conv(shape, *weight, stride)
    inputs = _given("x", x, shape), _activation(before, shape), taps, stride
    return _forward(_kernels.temporal_conv, batch, out, result, measure, *inputs)


def temporal_conv_backward(
    grad: Gradient,
    x: Tensor,
    before: Activation,
    weight: Tensor,
    stride: int,
    bodies: Tensor | None,
    dx: InputGradient,
    dweight: Tensor | None,
) -> None:
    shape = x.shape
    batch, (taps, result) = _batch(shape, bodies), _conv(shape, weight, None, stride)
    inputs = _gradient(grad, result), _given("x", x, shape), _activation(before, shape), taps, stride
    _kernels.temporal_conv_backward(
        batch, *inputs, _input_gradient(dx, before, shape), _at("dweight", dweight, weight.shape)
    )


def temporal_branches(
    z: Tensor,
    affine: Tensor,
    weight: Weight,
    stride: int,
    after: Activation,
    measure: bool,
    bodies: Tensor | None,
    out: Tensor,
) -> Tensor | None:
    shape = z.shape
    batch, (taps, result) = _batch(shape, bodies), _branches(shape, *weight, stride)
    inputs = _given("z", z, shape), _given("affine", affine, (NORM_ROWS, shape[3])), taps, stride
    return _forward(
        _kernels.temporal_branches, batch, out, result, measure, *inputs, _activation(after, result)
    )


def temporal_branches_backward(
    grad: Gradient,
    z: Tensor,
    affine: Tensor,
    weight: Tensor,
    stride: int,
    bodies: Tensor | None,
    dz: InputGradient,
    dweight: Tensor | None,
) -> None:
    shape = z.shape
    batch, (taps, result) = _batch(shape, bodies), _branches(shape, weight, None, stride)
    inputs = _given("z", z, shape), _given("affine", affine, (NORM_ROWS, shape[3])), taps, stride
    outputs = _input_gradient(dz, Activation(affine), shape), _at("dweight", dweight, weight.shape)
    _kernels.temporal_branches_backward(batch, _gradient(grad, result), *inputs, *outputs)


def _aggregate(
    x: Tensor, graph: Tensor, value: Tensor, packed: Tensor | None
) -> tuple[tuple[Any, ...], Words]:
    """The inputs that both directions take, and the output's shape."""
    shape = x.shape
    weight = _weight(value, packed, shape[3])
    graphs = _graph_shape(shape, weight[2], graph)
    inputs = _given("x", x, shape), _given("graph", graph, graphs), graphs[2], weight
    return inputs, (shape[0], shape[1], shape[2], weight[3])


def graph_aggregate(
    x: Tensor,
    graph: Tensor,
    weight: Weight,
    after: Activation,
    measure: bool,
    bodies: Tensor | None,
    out: Tensor,
) -> Tensor | None:
    batch, (inputs, result) = _batch(x.shape, bodies), _aggregate(x, graph, *weight)
    return _forward(
        _kernels.graph_aggregate, batch, out, result, measure, *inputs, _activation(after, result)
    )


def graph_aggregate_backward(
    grad: Gradient,
    x: Tensor,
    graph: Tensor,
    weight: Tensor,
    bodies: Tensor | None,
    dx: Tensor,
    dgraph: Tensor,
    dweight: Tensor | None,
) -> None:
    batch, (inputs, result) = _batch(x.shape, bodies), _aggregate(x, graph, weight, None)
    outputs = _given("dx", dx, x.shape), _given("dgraph", dgraph, graph.shape)
    _kernels.graph_aggregate_backward(
        batch, _gradient(grad, result), *inputs, *outputs, _at("dweight", dweight, weight.shape)
    )


def adaptive_graph(
    e: Tensor,
    similarity: Similarity,
    base: Tensor,
    alpha: Tensor,
    bodies: Tensor | None,
    graph: Tensor,
    attention: Tensor,
) -> None:
    shape, subsets = e.shape, alpha.numel()
    batch, graphs = _batch(shape, bodies), _graph_shape(shape, subsets, graph)
    _kernels.adaptive_graph(
        batch,
        _given("e", e, shape),
        _similarity(similarity, shape, graphs)[0],
        similarity.scale,
        _given("base", base, (subsets, shape[2], shape[2])),
        _given("alpha", alpha, (subsets,)),
        _given("graph", graph, graphs),
        _given("attention", attention, graphs),
    )


def adaptive_graph_backward(
    dgraph: Tensor,
    e: Tensor,
    similarity: Similarity,
    alpha: Tensor,
    attention: Tensor,
    bodies: Tensor | None,
    de: Tensor,
    dsimilarity: Tensor,
    dbase: Tensor,
    dalpha: Tensor,
) -> None:
    shape, subsets = e.shape, alpha.numel()
    batch, graphs = _batch(shape, bodies), _graph_shape(shape, subsets, attention)
    words, parameter = _similarity(similarity, shape, graphs)
    _kernels.adaptive_graph_backward(
        batch,
        _given("dgraph", dgraph, graphs),
        _given("e", e, shape),
        words,
        similarity.scale,
        _given("alpha", alpha, (subsets,)),
        _given("attention", attention, graphs),
        _given("de", de, shape),
        _given("dsimilarity", dsimilarity, parameter),
        _given("dbase", dbase, (subsets, shape[2], shape[2])),
        _given("dalpha", dalpha, (subsets,)),
    )
