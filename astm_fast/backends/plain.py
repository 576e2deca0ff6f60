"""The primitives in plain PyTorch. GPU kernels are compared with them, and replaced by them if they fail.

Each function here takes a primitive's inputs for a few bodies, and returns its outputs for them, in order.
"""

import concurrent.futures
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from astm_fast.backends import oracle
from astm_fast.backends.interface import (
    GRAD_TERM,
    Activation,
    Backend,
    Gradient,
    Norm,
    Similarity,
    Weight,
    map_tensors,
)

Results = Sequence[Tensor | None]

# Bodies are taken a few at a time, so that a batch that fills the GPU can still be checked.
_ELEMENTS_AT_ONCE = 2**20


def _activated(x: Tensor, activation: Activation) -> Tensor:
    return x if activation.affine is None else oracle.before_relu(x, *activation).relu()


def _input_gradient(grad: Tensor, x: Tensor, activation: Activation) -> Results:
    norms = (x, activation.affine), (activation.residual, activation.residual_affine)
    sums = [
        None if raw is None or affine is None else oracle.norm_sums(grad, raw, affine)
        for raw, affine in norms
    ]
    return grad, *sums


def _gradients(function: Callable[..., Tensor], grad: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    with torch.enable_grad():
        out = function(*leaves)
        return torch.autograd.grad(out, leaves, grad.to(out.dtype))


def _activate(x: Tensor, activation: Activation, relu: bool, _: Tensor) -> Results:
    return [_activated(x, activation) if relu else oracle.before_relu(x, *activation)]


def _activate_backward(
    terms: list[Tensor], x: Tensor, activation: Activation, relu: bool, _: Tensor
) -> Results:
    grad = torch.stack(terms).sum(0)
    return _input_gradient(grad * (_activated(x, activation) > 0) if relu else grad, x, activation)


def _temporal_conv(x: Tensor, before: Activation, weight: Weight, stride: int, *_: Any) -> Results:
    return [oracle.temporal_conv(_activated(x, before), weight.value, stride)]


def _temporal_conv_backward(
    grad: Gradient, x: Tensor, before: Activation, weight: Tensor, stride: int, bodies: Tensor
) -> Results:
    value, dy = _activated(x, before), oracle.gradient(*grad, bodies)
    dvalue, dweight = _gradients(lambda x, w: oracle.temporal_conv(x, w, stride), dy, value, weight)
    return *_input_gradient(dvalue if before.affine is None else dvalue * (value > 0), x, before), dweight


def _temporal_branches(
    z: Tensor, affine: Tensor, weight: Weight, stride: int, after: Activation, *_: Any
) -> Results:
    return [_activated(oracle.temporal_branches(oracle.before_relu(z, affine), weight.value, stride), after)]


def _temporal_branches_backward(
    grad: Gradient, z: Tensor, affine: Tensor, weight: Tensor, stride: int, bodies: Tensor
) -> Results:
    normed, du = oracle.before_relu(z, affine), oracle.gradient(*grad, bodies)
    dnormed, dweight = _gradients(lambda z, w: oracle.temporal_branches(z, w, stride), du, normed, weight)
    return *_input_gradient(dnormed, z, Activation(affine)), dweight


def _graph_aggregate(x: Tensor, graph: Tensor, weight: Weight, after: Activation, *_: Any) -> Results:
    return [_activated(oracle.graph_aggregate(x, graph, weight.value), after)]


def _graph_aggregate_backward(
    grad: Gradient, x: Tensor, graph: Tensor, weight: Tensor, bodies: Tensor
) -> Results:
    return _gradients(oracle.graph_aggregate, oracle.gradient(*grad, bodies), x, graph, weight)


def _adaptive_graph(
    e: Tensor, similarity: Similarity, base: Tensor, alpha: Tensor, _: Tensor, *, segments: int
) -> Results:
    return oracle.adaptive_graph(e, similarity, base, alpha, segments)


def _adaptive_graph_backward(
    dgraph: Tensor, e: Tensor, similarity: Similarity, alpha: Tensor, attention: Tensor, _: Tensor
) -> Results:
    joints, segments = e.shape[2], attention.shape[2]
    dgraph, attention = dgraph[..., :joints, :joints], attention[..., :joints, :joints]
    expected = (dgraph * attention).sum(3, keepdim=True)
    dscores = alpha[:, None, None, None] * attention * (dgraph - expected)
    field = "bias" if similarity.metric is None else "metric"

    def scores(e: Tensor, parameter: Tensor) -> Tensor:
        return oracle.scores(e, Similarity(similarity.scale, **{field: parameter}), segments)

    de, dsimilarity = _gradients(scores, dscores, e, getattr(similarity, field))
    return de, dsimilarity, dgraph.sum((0, 2)), expected.sum((0, 2, 3, 4))


def _by_bodies(name: str, args: Sequence[Any], exact: bool) -> Tensor | None:
    """Tensors of four or more axes have one entry a body. The other outputs are sums over the bodies."""
    named = dict(zip(_parameters(name), args, strict=True))
    *inputs, bodies = args[: count_inputs(name)]
    outputs = [
        leaf for arg in args[count_inputs(name) :] for leaf in (arg if isinstance(arg, tuple) else [arg])
    ]
    like = next(named[key] for key in ("x", "z", "e") if key in named)
    dtype = torch.float64 if exact else torch.float32
    weights = like.new_ones(len(like), dtype=dtype) if bodies is None else bodies.to(dtype)
    options = {"segments": named["graph"].shape[2]} if name == "adaptive_graph" else {}
    moments = (
        like.new_empty(len(like), 3, outputs[0].shape[3], dtype=torch.float32)
        if named.get("measure")
        else None
    )
    size = max(_ELEMENTS_AT_ONCE // like.shape[1:].numel(), 1)

    for first in range(0, max(len(like), 1), size):
        some = slice(first, first + size)

        def present(per_body: Tensor, weights: Tensor = weights[some]) -> Tensor:
            return torch.where(weights.view(-1, *[1] * (per_body.dim() - 1)) > 0, per_body, 0)

        def take(tensor: Tensor, some: slice = some) -> Tensor:
            return (present(tensor[some]) if tensor.dim() >= 4 else tensor).to(dtype)

        with torch.autocast(like.device.type, like.dtype, enabled=like.dtype.itemsize == 2 and not exact):
            results = globals()[f"_{name}"](*map_tensors(inputs, take), weights[some], **options)
        for out, result in zip(outputs, results, strict=True):
            if out is None:
                continue
            if out.dim() >= 4:
                out[some] = present(result)
            elif first == 0:
                out.copy_(result)
            else:
                out += result
                if out.dim() == 2:  # of a norm's sums, this row is no sum
                    out[GRAD_TERM] = result[GRAD_TERM]
        if moments is not None:
            moments[some] = oracle.moments(present(results[0]).to(dtype), weights[some])
    return moments


def _norm_affine(moments: Tensor | None, norm: Norm, affine: Tensor) -> None:
    assert norm.gain is not None and norm.bias is not None
    channels, offset = len(norm.gain), 0 if norm.offset is None else norm.offset
    if moments is None:
        assert norm.running_mean is not None and norm.running_var is not None
        mean, var = norm.running_mean.double() - offset, norm.running_var.double()
        inv_count = torch.zeros_like(mean)
    else:
        count, mean, squares = oracle.merge_moments(moments)[0, :, :channels]
        inv_count = 1 / count.clamp(min=1)
        var = squares * inv_count
        if norm.running_mean is not None and norm.running_var is not None and norm.steps is not None:
            momentum = norm.momentum * (count > 0).double()
            norm.running_mean.add_(momentum * (mean + offset - norm.running_mean))
            norm.running_var.add_(momentum * (squares / (count - 1).clamp(min=1) - norm.running_var))
            norm.steps.add_(1)
    affine.copy_(oracle.affine(mean, var, inv_count, norm, affine.shape[1]))


def _merge_moments(moments: Tensor, out: Tensor) -> None:
    out.copy_(oracle.merge_moments(moments))


def _cast_weights(parameters: list[Tensor], taps: list[int], outs: list[Tensor]) -> None:
    for parameter, count, out in zip(parameters, taps, outs, strict=True):
        out.copy_(parameter.view(-1, *out.shape[1:], count).movedim(3, 1).flatten(0, 1))


def _parameters(name: str) -> list[str]:
    return list(inspect.signature(getattr(Backend, name)).parameters)[1:]


def count_inputs(name: str) -> int:
    """How many of the primitive's arguments come before its outputs."""
    parameters = _parameters(name)
    return parameters.index("bodies") + 1 if "bodies" in parameters else len(parameters) - 1


def run(name: str, args: Sequence[Any], device: torch.device, exact: bool = False) -> Tensor | None:
    """The named primitive, in float64 if `exact`, and otherwise at the precision of its activations.

    It has a thread of its own, because the caller may be inside an operator or a backward pass, where
    autograd is switched off or busy.
    """
    stream = torch.cuda.current_stream(device) if device.type == "cuda" else None

    def work() -> Tensor | None:
        with torch.cuda.stream(stream), torch.no_grad(), torch.autograd.set_multithreading_enabled(False):
            tensors = map_tensors(args, _writable)
            if "bodies" in _parameters(name):
                return _by_bodies(name, tensors, exact)
            return globals()[f"_{name}"](*tensors)

    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        return thread.submit(work).result()


def _writable(tensor: Tensor) -> Tensor:
    """The same memory as a plain tensor. One from inference mode cannot be written outside it."""
    storage, offset = tensor.untyped_storage(), tensor.storage_offset()
    return tensor.new_empty(0).set_(storage, offset, tensor.shape, tensor.stride())
