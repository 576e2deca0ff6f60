"""The CPU back end: checks each tensor, then hands its address to the kernels in `csrc/cpu`.

`interface.py` defines the primitives.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from astm_fast.backends import extensions, oracle
from astm_fast.backends.cpu_guard import (
    CPU,
    Words,
    activation_words,
    aggregate_words,
    batch_words,
    branches_words,
    conv_words,
    given,
    gradient_words,
    graph_shape,
    input_gradient_words,
    norm_words,
    optional,
    packed_shape,
    similarity_words,
    weight_words,
)
from astm_fast.backends.interface import (
    NORM_ROWS,
    Activation,
    Gradient,
    InputGradient,
    Norm,
    Similarity,
    Weight,
)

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
    if dtype is not torch.float32 or device != CPU or 0 in shape:
        return torch.empty(shape, dtype=dtype, device=device)
    return torch.from_dlpack(_native.allocate(shape))


def pool_usage() -> tuple[int, int]:
    """The bytes of the pool that tensors use, and the bytes that it holds in all."""
    return _native.pool_usage() if _native else (0, 0)


def release_memory() -> None:
    """Return the pool's idle memory to the system now, not in a few seconds."""
    if _native:
        _native.release_memory()


def same_items(tables: list[dict[Any, Any]], objects: list[Any]) -> bool:
    """Whether the tables' keys and values, in turn, are these very objects."""
    return _native.same_items(tables, objects)


def watch_memory(blocks: list[tuple[int, int]]) -> Callable[[], bool]:
    """A test of whether the blocks, each an address and a size, are unchanged. They must still exist."""
    copy = _native.MemoryCopy(blocks)
    return lambda: copy.is_current(torch.get_num_threads())


def _forward(kernel: Any, batch: Words, out: Tensor, shape: Words, measure: bool, *inputs: Any) -> Any:
    moments = empty((batch[-1], 3, shape[3]), torch.float32, CPU) if measure else None
    kernel(batch, *inputs, given("out", out, shape), 0 if moments is None else moments.data_ptr())
    return moments


def pack(weight: Tensor) -> Tensor:
    words = weight_words(weight, None, weight.shape[-1])
    packed = empty(packed_shape(weight.shape), torch.float32, CPU)
    _kernels.pack(words, torch.get_num_threads(), packed.data_ptr())
    return packed


def merge_moments(moments: Tensor, out: Tensor) -> None:
    out.copy_(oracle.merge_moments(moments))


def norm_affine(moments: Tensor | None, norm: Norm, affine: Tensor) -> None:
    parts, channels = 0 if moments is None else moments.shape[0], affine.shape[-1]
    if moments is not None and parts == 0:
        raise ValueError("moments must have at least one part")
    merged = optional("moments", moments, (parts, 3, channels))
    out = given("affine", affine, (NORM_ROWS, channels))
    words = norm_words(norm, channels, measured=moments is not None)
    _kernels.norm_affine(merged, parts, channels, words, norm.momentum, norm.eps, out)


def activate(x: Tensor, activation: Activation, relu: bool, bodies: Tensor | None, out: Tensor) -> None:
    shape = x.shape
    _kernels.activate(
        batch_words(shape, bodies),
        shape[3],
        given("x", x, shape),
        activation_words(activation, shape, required=True),
        relu,
        given("out", out, shape),
    )


def activate_backward(
    terms: Sequence[Tensor],
    x: Tensor,
    activation: Activation,
    relu: bool,
    bodies: Tensor | None,
    dx: InputGradient,
) -> None:
    if not 1 <= len(terms) <= 4:
        raise ValueError(f"expected 1 to 4 terms, not {len(terms)}")
    shape = x.shape
    _kernels.activate_backward(
        batch_words(shape, bodies),
        shape[3],
        [given("grad", term, shape) for term in terms] + [0] * (4 - len(terms)),
        given("x", x, shape),
        activation_words(activation, shape, required=True),
        relu,
        input_gradient_words(dx, activation, shape),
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
    batch, (taps, result) = batch_words(shape, bodies), conv_words(shape, *weight, stride)
    inputs = given("x", x, shape), activation_words(before, shape), taps, stride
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
    batch, (taps, result) = batch_words(shape, bodies), conv_words(shape, weight, None, stride)
    inputs = gradient_words(grad, result), given("x", x, shape), activation_words(before, shape), taps, stride
    _kernels.temporal_conv_backward(
        batch, *inputs, input_gradient_words(dx, before, shape), optional("dweight", dweight, weight.shape)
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
    batch, (taps, result) = batch_words(shape, bodies), branches_words(shape, *weight, stride)
    inputs = given("z", z, shape), given("affine", affine, (NORM_ROWS, shape[3])), taps, stride
    return _forward(
        _kernels.temporal_branches, batch, out, result, measure, *inputs, activation_words(after, result)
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
    batch, (taps, result) = batch_words(shape, bodies), branches_words(shape, weight, None, stride)
    inputs = given("z", z, shape), given("affine", affine, (NORM_ROWS, shape[3])), taps, stride
    outputs = input_gradient_words(dz, Activation(affine), shape), optional("dweight", dweight, weight.shape)
    _kernels.temporal_branches_backward(batch, gradient_words(grad, result), *inputs, *outputs)


def graph_aggregate(
    x: Tensor,
    graph: Tensor,
    weight: Weight,
    after: Activation,
    measure: bool,
    bodies: Tensor | None,
    out: Tensor,
) -> Tensor | None:
    batch, (inputs, result) = batch_words(x.shape, bodies), aggregate_words(x, graph, *weight)
    return _forward(
        _kernels.graph_aggregate, batch, out, result, measure, *inputs, activation_words(after, result)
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
    batch, (inputs, result) = batch_words(x.shape, bodies), aggregate_words(x, graph, weight, None)
    outputs = given("dx", dx, x.shape), given("dgraph", dgraph, graph.shape)
    _kernels.graph_aggregate_backward(
        batch, gradient_words(grad, result), *inputs, *outputs, optional("dweight", dweight, weight.shape)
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
    batch, graphs = batch_words(shape, bodies), graph_shape(shape, subsets, graph)
    _kernels.adaptive_graph(
        batch,
        given("e", e, shape),
        similarity_words(similarity, shape, graphs)[0],
        similarity.scale,
        given("base", base, (subsets, shape[2], shape[2])),
        given("alpha", alpha, (subsets,)),
        given("graph", graph, graphs),
        given("attention", attention, graphs),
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
    batch, graphs = batch_words(shape, bodies), graph_shape(shape, subsets, attention)
    words, parameter = similarity_words(similarity, shape, graphs)
    _kernels.adaptive_graph_backward(
        batch,
        given("dgraph", dgraph, graphs),
        given("e", e, shape),
        words,
        similarity.scale,
        given("alpha", alpha, (subsets,)),
        given("attention", attention, graphs),
        given("de", de, shape),
        given("dsimilarity", dsimilarity, parameter),
        given("dbase", dbase, (subsets, shape[2], shape[2])),
        given("dalpha", dalpha, (subsets,)),
    )
