"""The primitives as functions: each allocates its outputs and has the named back end fill them.

`interface.py` defines what they compute. Statistics are shared between processes here.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from astm_fast.backends import sync
from astm_fast.backends.interface import (
    NORM_ROWS,
    Activation,
    Backend,
    Gradient,
    InputGradient,
    Norm,
    Similarity,
    Weight,
    padded_joints,
)
from astm_fast.backends.registry import ShapesOnly, primitive


def _like(backend: Backend, x: Tensor, shape: Sequence[int] | None = None) -> Tensor:
    return backend.empty(x.shape if shape is None else shape, x.dtype, x.device)


def _floats(backend: Backend, x: Tensor, shape: Sequence[int] | None = None) -> Tensor:
    return backend.empty(x.shape if shape is None else shape, torch.float32, x.device)


def _output(backend: Backend, x: Tensor, channels: int, stride: int = 1) -> Tensor:
    return _like(backend, x, (x.shape[0], (x.shape[1] + stride - 1) // stride, x.shape[2], channels))


def _input_gradient(backend: Backend, x: Tensor, activation: Activation) -> InputGradient:
    affines = (activation.affine, activation.residual_affine)
    return InputGradient(_like(backend, x), *(None if a is None else _floats(backend, a) for a in affines))


def _affine(backend: Backend, out: Tensor, moments: Tensor | None, norm: Norm) -> Tensor | None:
    if norm.gain is None:
        return None
    if norm.training and not norm.group and out.numel() == out.shape[-1]:
        raise ValueError(f"a norm in training needs more than 1 value a channel, not {tuple(out.shape)}")
    if moments is not None and norm.group:
        moments = sync.gather_moments(backend, moments, norm.group)
    affine = _floats(backend, out, (NORM_ROWS, out.shape[-1]))
    backend.norm_affine(moments, norm, affine)
    return affine


@primitive
def running_affine(backend: Backend, norm: Norm, channels: int) -> Tensor:
    """The affine of a norm that uses its running statistics."""
    assert norm.gain is not None
    affine = _floats(backend, norm.gain, (NORM_ROWS, channels))
    backend.norm_affine(None, norm, affine)
    return affine


@primitive
def shared_sums(backend: Backend, sums: Tensor, group: str) -> Tensor:
    """A norm's sums with the terms that depend on the whole batch added up over the group."""
    out = _floats(backend, sums)
    if not isinstance(backend, ShapesOnly):
        sync.reduce_sums(out.copy_(sums), group)
    return out


@primitive
def activate(
    backend: Backend, x: Tensor, activation: Activation, relu: bool, bodies: Tensor | None
) -> Tensor:
    out = _like(backend, x)
    backend.activate(x, activation, relu, bodies, out)
    return out


@primitive
def activate_backward(
    backend: Backend,
    terms: list[Tensor],
    x: Tensor,
    activation: Activation,
    relu: bool,
    bodies: Tensor | None,
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """Returns the fields of an `InputGradient`."""
    dx = _input_gradient(backend, x, activation)
    backend.activate_backward(terms, x, activation, relu, bodies, dx)
    return dx


@primitive
def temporal_conv(
    backend: Backend,
    x: Tensor,
    before: Activation,
    weight: Weight,
    stride: int,
    norm: Norm,
    bodies: Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    """Returns the result and, if there is a norm, its affine."""
    out = _output(backend, x, weight.value.shape[1], stride)
    moments = backend.temporal_conv(x, before, weight, stride, norm.training, bodies, out)
    return out, _affine(backend, out, moments, norm)


@primitive
def temporal_conv_backward(
    backend: Backend,
    grad: Gradient,
    x: Tensor,
    before: Activation,
    weight: Tensor,
    stride: int,
    bodies: Tensor | None,
    needs_dx: bool,
    needs_dweight: bool,
) -> tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None]:
    """Returns the fields of an `InputGradient` and the weight's gradient."""
    dx = _input_gradient(backend, x, before) if needs_dx or before.affine is not None else InputGradient()
    dweight = _floats(backend, weight) if needs_dweight else None
    backend.temporal_conv_backward(grad, x, before, weight, stride, bodies, dx, dweight)
    return (*dx, dweight)


@primitive
def temporal_branches(
    backend: Backend,
    z: Tensor,
    affine: Tensor,
    weight: Weight,
    stride: int,
    after: Activation,
    norm: Norm,
    bodies: Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    """Returns the result and, if there is a norm, its affine."""
    out = _output(backend, z, z.shape[3], stride)
    moments = backend.temporal_branches(z, affine, weight, stride, after, norm.training, bodies, out)
    return out, _affine(backend, out, moments, norm)


@primitive
def temporal_branches_backward(
    backend: Backend,
    grad: Gradient,
    z: Tensor,
    affine: Tensor,
    weight: Tensor,
    stride: int,
    bodies: Tensor | None,
    needs_dweight: bool,
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """Returns the gradient of `affine(z)`, its sums and the weight's gradient."""
    dz = _input_gradient(backend, z, Activation(affine))
    dweight = _floats(backend, weight) if needs_dweight else None
    backend.temporal_branches_backward(grad, z, affine, weight, stride, bodies, dz, dweight)
    return dz.grad, dz.sums, dweight


@primitive
def graph_aggregate(
    backend: Backend,
    x: Tensor,
    graph: Tensor,
    weight: Weight,
    after: Activation,
    norm: Norm,
    bodies: Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    """Returns the result and, if there is a norm, its affine."""
    out = _output(backend, x, weight.value.shape[1])
    moments = backend.graph_aggregate(x, graph, weight, after, norm.training, bodies, out)
    return out, _affine(backend, out, moments, norm)


@primitive
def graph_aggregate_backward(
    backend: Backend,
    grad: Gradient,
    x: Tensor,
    graph: Tensor,
    weight: Tensor,
    bodies: Tensor | None,
    needs_dweight: bool,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Returns the gradients of `x`, `graph` and `weight`."""
    dx, dgraph = _like(backend, x), _like(backend, graph)
    dweight = _floats(backend, weight) if needs_dweight else None
    backend.graph_aggregate_backward(grad, x, graph, weight, bodies, dx, dgraph, dweight)
    return dx, dgraph, dweight


@primitive
def adaptive_graph(
    backend: Backend,
    e: Tensor,
    similarity: Similarity,
    base: Tensor,
    alpha: Tensor,
    segments: int,
    bodies: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Returns the graph and its softmax part, both padded."""
    side = padded_joints(e.shape[2])
    shape = (e.shape[0], base.shape[0], torch.sym_min(segments, e.shape[1]), side, side)
    graph, attention = _like(backend, e, shape), _like(backend, e, shape)
    backend.adaptive_graph(e, similarity, base, alpha, bodies, graph, attention)
    return graph, attention


@primitive
def adaptive_graph_backward(
    backend: Backend,
    dgraph: Tensor,
    e: Tensor,
    similarity: Similarity,
    alpha: Tensor,
    attention: Tensor,
    bodies: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns the gradients of `e`, of the metric or bias, of `base` and of `alpha`."""
    parameter = similarity.bias if similarity.metric is None else similarity.metric
    assert parameter is not None
    de, dsimilarity, dalpha = _like(backend, e), _floats(backend, parameter), _floats(backend, alpha)
    dbase = _floats(backend, e, (alpha.shape[0], e.shape[2], e.shape[2]))
    backend.adaptive_graph_backward(
        dgraph, e, similarity, alpha, attention, bodies, de, dsimilarity, dbase, dalpha
    )
    return de, dsimilarity, dbase, dalpha
