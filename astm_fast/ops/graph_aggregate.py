"""The graph convolution: for each subset, a graph mixes the joints and a weight mixes the channels."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from astm_fast.backends import primitives
from astm_fast.backends.interface import Activation, Norm, Weight, padded_joints
from astm_fast.ops.activate import Deferred, Pending, Value, materialize
from astm_fast.ops.batch_norm import (
    NormBackward,
    call_norm,
    constant_affine,
    describe,
    fusable,
    is_constant,
    norm_reference,
)
from astm_fast.ops.context import Context, check_shapes, start_context
from astm_fast.ops.weights import by_subset

MAX_TRITON_JOINTS = 64


def graph_aggregate(x: Tensor, graph: Tensor, weight: Tensor) -> Tensor:
    """`y[t, v] = sum over k, u of weight[k] x[t, u] * graph[k, segment(t), u, v]`: `(B, T, V, C_out)`.

    `x` is `(B, T, V, C_in)`, `graph` `(B, K, s, V, V)` with `s <= T`, and `weight` `(K, C_out, C_in)`.
    Segment i starts at frame `i * T // s`.
    """
    sizes = check_shapes(x=(x, "B T V C_in"), graph=(graph, "B K s V V"), weight=(weight, "K C_out C_in"))
    if sizes["s"] > sizes["T"]:
        raise ValueError(f"expected at most one segment a frame, not {sizes['s']} for {sizes['T']} frames")
    context = start_context(x, weight, x.shape[2])
    return materialize(
        aggregate_norm(context.take(x), pad_graph(graph, context), weight, None, None, context), context
    )


def split_segments(x: Tensor, segments: int) -> list[Tensor]:
    """`(B, T, ...)` in parts `(B, s, L, ...)`: one for all segments if they are equal, else one for each."""
    frames = x.shape[1]
    count = min(segments, frames)
    if isinstance(frames, int) and frames % count == 0:  # a traced length may later be any other
        return [x.unflatten(1, (count, frames // count))]
    return list(x[:, None].split([(i + 1) * frames // count - i * frames // count for i in range(count)], 2))


def join(parts: list[Tensor], axis: int) -> Tensor:
    """`torch.cat`, without its copy of a single part."""
    return parts[0] if len(parts) == 1 else torch.cat(parts, axis)


def graph_aggregate_reference(x: Tensor, graph: Tensor, weight: Tensor) -> Tensor:
    # Plain products, because ONNX runtimes are slow at `einsum`. Row (v, k) holds `graph[k, :, v]`.
    parts = split_segments(x, graph.shape[2])
    rows = graph.permute(0, 2, 4, 1, 3).flatten(2, 3)[:, :, None].chunk(len(parts), 1)
    mixed = join([(segment @ frames).flatten(1, 2) for segment, frames in zip(rows, parts, strict=True)], 1)
    by_joint = mixed.reshape(*x.shape[:3], graph.shape[1] * x.shape[3])
    return F.linear(by_joint, weight.transpose(0, 1).flatten(1))


def pad_graph(graph: Tensor, context: Context) -> Tensor:
    """A `(B, K, s, V, V)` graph in the form that layers pass on: padded, if kernels will read it."""
    if not context.fused:
        return graph
    extra = padded_joints(graph.shape[4]) - graph.shape[4]
    return context.take(F.pad(graph, (0, extra, 0, extra)))


def unpad_graph(graph: Tensor, joints: int) -> Tensor:
    """The inverse of `pad_graph`."""
    return graph if graph.shape[4] == joints else graph[..., :joints, :joints]


class GraphAggregate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        graph: Tensor,
        _weight: Tensor,
        gain: Tensor | None,
        bias: Tensor | None,
        offset: Tensor | None,
        norm_state: tuple[Any, ...],
        weight: Weight,
        context: Context,
    ) -> tuple[Tensor, Tensor | None]:
        norm = Norm(gain, bias, offset, *norm_state)
        out, affine = primitives.graph_aggregate(
            context.backend, x, graph, weight, Activation(), norm, context.bodies
        )
        ctx.backend, ctx.norm_backward = context.backend, NormBackward(norm, context.backend)
        ctx.save_for_backward(x, graph, weight.value, None if gain is None else out, context.bodies)
        return out, affine

    @staticmethod
    def backward(ctx: Any, grad: Tensor, sums: Tensor | None) -> tuple[Tensor | None, ...]:
        x, graph, weight, out, bodies = ctx.saved_tensors
        gradient, dnorm = ctx.norm_backward(grad, out, sums)
        grads = primitives.graph_aggregate_backward(
            ctx.backend, gradient, x, graph, weight, bodies, ctx.needs_input_grad[2]
        )
        return *grads, *dnorm, *(None,) * 3


def why_not(backend: str, joints: int) -> str | None:
    """Why the back end's kernels cannot take such an input, or `None` if they can."""
    if backend == "triton" and joints > MAX_TRITON_JOINTS:
        return f"the Triton kernels take up to {MAX_TRITON_JOINTS} joints, not {joints}"
    return None


def aggregate_norm(
    x: Tensor, graph: Tensor, weight: Tensor, bias: Tensor | None, norm: nn.Module | None, context: Context
) -> Value:
    """`norm(aggregate(x) + bias)` on a graph from `pad_graph`."""
    joints, channels = x.shape[2], weight.shape[1]
    if not context.runs_kernels("graph_aggregate", why_not(context.backend, joints)):

        def reference(x: Tensor, graph: Tensor) -> Tensor:
            return norm_reference(graph_aggregate_reference(x, graph, weight), bias, norm)

        return context.on_reference(reference, x, unpad_graph(graph, joints))
    values, plain = context.weight(weight, by_subset), fusable(norm, channels)
    if plain is not None and is_constant(plain):

        def launch(after: Activation) -> Tensor:
            return primitives.graph_aggregate(
                context.backend, x, graph, values, after, Norm(), context.bodies
            )[0]

        return Deferred(launch, constant_affine(plain, bias, channels, context), (*x.shape[:3], channels))
    spec = describe(plain, bias)
    out, affine = GraphAggregate.apply(x, graph, weight, *spec[:3], spec[3:], values, context)
    return call_norm(out, bias, norm, context) if plain is None else Pending(out, Activation(affine))
