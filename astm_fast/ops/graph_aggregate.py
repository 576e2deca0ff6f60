"""The graph convolution: for each subset, a graph mixes the joints and a weight mixes the channels."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from astm_fast.backends import cpu, plain
from astm_fast.backends.cpu_guard import guard
from astm_fast.backends.primitive import Backend, empty_floats, empty_like, primitive, run
from astm_fast.bindings import forward
from astm_fast.kernels.interface import Activation, Gradient, Norm, Weight, padded_joints
from astm_fast.ops.activate import Deferred, Pending, Value, materialize
from astm_fast.ops.batch_norm import (
    NormBackward,
    affine_after,
    call_norm,
    constant_affine,
    describe,
    fusable,
    is_constant,
    norm_reference,
)
from astm_fast.ops.context import Context, check_shapes, start_context
from astm_fast.ops.joint_sums import JointSums
from astm_fast.ops.weights import as_dense, by_subset

MAX_TRITON_JOINTS = 64  # a judgement; larger skeletons take the reference


def graph_aggregate(x: Tensor, graph: Tensor, weight: Tensor) -> Tensor:
    """`y[t, v] = sum over k, u of weight[k] x[t, u] * graph[k, segment(t), u, v]`.

    Args:
        x: `(B, T, V, C_in)`.
        graph: `(B, K, s, V, V)`, for K subsets and `s <= T` segments, indexed `[source, target]`. Segment i
            starts at frame `i * T // s`.
        weight: `(K, C_out, C_in)`.

    Returns:
        `(B, T, V, C_out)`.

    Example:
        >>> x, graph, weight = torch.randn(2, 30, 17, 8), torch.rand(2, 3, 1, 17, 17), torch.randn(3, 16, 8)
        >>> plain = torch.einsum("btuc,bkuv,koc->btvo", x, graph[:, :, 0], weight)
        >>> torch.allclose(graph_aggregate(x, graph, weight), plain, atol=1e-3)
        True
    """
    sizes = check_shapes(x=(x, "B T V C_in"), graph=(graph, "B K s V V"), weight=(weight, "K C_out C_in"))
    if sizes["s"] > sizes["T"]:
        raise ValueError(f"expected at most one segment a frame, not {sizes['s']} for {sizes['T']} frames")
    context = start_context(x, weight)
    out = aggregate_norm(context.take(x), pad_graph(graph, context), weight, None, None, context)
    return materialize(out, context)


def why_not(backend: str, joints: int) -> str | None:
    """Why the back end's kernels cannot take such an input, or `None` if they can."""
    if backend == "triton" and joints > MAX_TRITON_JOINTS:
        return f"the Triton kernels take up to {MAX_TRITON_JOINTS} joints, not {joints}"
    return None


def split_segments(x: Tensor, segments: int) -> list[Tensor]:
    """`(B, T, ...)` in parts `(B, s, L, ...)`: one for all segments if they are equal, else one for each."""
    frames = x.shape[1]
    count = min(segments, frames)
    if isinstance(frames, int) and frames % count == 0:  # a traced length may later be any other
        return [x.unflatten(1, (count, frames // count))]
    lengths = [(i + 1) * frames // count - i * frames // count for i in range(count)]
    return list(x[:, None].split(lengths, 2))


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
    return context.take(with_padding(graph)) if context.fused else graph


def with_padding(graph: Tensor) -> Tensor:
    extra = padded_joints(graph.shape[4]) - graph.shape[4]
    return F.pad(graph, (0, extra, 0, extra))


def unpad_graph(graph: Tensor, joints: int) -> Tensor:
    """The inverse of `pad_graph`."""
    return graph if graph.shape[4] == joints else graph[..., :joints, :joints]


def aggregate_norm(
    x: Tensor,
    graph: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    norm: nn.Module | None,
    context: Context,
    joint_bias: Tensor | None = None,
) -> Value:
    """`norm(aggregate(x) + joint_bias + bias)` on a graph from `pad_graph`. `joint_bias` is `(1, V, C)`."""
    joints, channels = x.shape[2], weight.shape[1]
    if not context.runs_kernels("graph_aggregate", why_not(context.backend, joints)):

        def reference(x: Tensor, graph: Tensor) -> Tensor:
            y = _with_joint_bias(graph_aggregate_reference(x, graph, weight), joint_bias)
            return norm_reference(y, bias, norm)

        return context.on_reference(reference, x, unpad_graph(graph, joints))

    if joint_bias is not None:
        joint_bias = as_dense(joint_bias, torch.float32)
    values, fused_norm = context.weight(weight, by_subset), fusable(norm, channels)
    if fused_norm is not None and is_constant(fused_norm):

        def launch(after: Activation) -> Tensor:
            call = GraphAggregate(x, graph, values, after, Norm(), context.bodies, joint_bias)
            return run(context.backend, call)[0]

        affine = constant_affine(fused_norm, bias, channels, context)
        return Deferred(launch, affine, (*x.shape[:3], channels))
    after = describe(fused_norm, bias)
    learned = weight, joint_bias, after.gamma, after.beta, after.bias
    out, affine = GraphAggregateFunction.apply(x, graph, *learned, after.state(), values, context)
    if fused_norm is None:
        return call_norm(out, bias, norm, context)
    return Pending(out, Activation(affine))


class GraphAggregateFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        graph: Tensor,
        parameter: Tensor,
        joint_bias: Tensor | None,
        gamma: Tensor | None,
        beta: Tensor | None,
        bias: Tensor | None,
        norm_state: tuple[Any, ...],
        weight: Weight,
        context: Context,
    ) -> tuple[Tensor, Tensor | None]:
        norm = Norm(gamma, beta, bias, *norm_state)
        call = GraphAggregate(x, graph, weight, Activation(), norm, context.bodies, joint_bias)
        out, affine = run(context.backend, call)
        ctx.backend, ctx.norm_backward = context.backend, NormBackward(norm, context.backend)
        ctx.save_for_backward(x, graph, weight.value, None if gamma is None else out, context.bodies)
        return out, affine

    @staticmethod
    def backward(ctx: Any, grad: Tensor, sums: Tensor | None) -> tuple[Tensor | None, ...]:
        x, graph, weight, out, bodies = ctx.saved_tensors
        gradient, dnorm = ctx.norm_backward(grad, out, sums)
        call = GraphAggregateBackward(gradient, x, graph, weight, bodies, ctx.needs_input_grad[2])
        djoint_bias = run(ctx.backend, JointSums(gradient, bodies)) if ctx.needs_input_grad[3] else None
        return *run(ctx.backend, call), djoint_bias, *dnorm, None, None, None


@primitive("graph_aggregate", triton="graph_aggregate")
class GraphAggregate(NamedTuple):
    """Gives the result and, if there is a norm, its affine. `graph` is `(B, K, s, P, P)`, padded.

    `joint_bias`, `(1, V, C_out)` in float32, is part of the result that `after` and the norm see.
    """

    x: Tensor
    graph: Tensor
    weight: Weight
    after: Activation
    norm: Norm
    bodies: Tensor | None
    joint_bias: Tensor | None = None

    def run(self, backend: Backend) -> tuple[Tensor, Tensor | None]:
        out = empty_like(backend, self.x, (*self.x.shape[:3], self.weight.value.shape[1]))
        moments = backend.fill(self, out)
        return out, affine_after(backend, out, moments, self.norm)

    def reference(self) -> plain.Results:
        y = _with_joint_bias(_on_padded(self.x, self.graph, self.weight.value), self.joint_bias)
        return [plain.activated(y, self.after)]

    def on_cpu(self, kernels: Any, out: Tensor) -> Tensor | None:
        return cpu.fill_result(
            kernels.graph_aggregate, forward.graph_aggregate(guard, self, out), out, self.norm
        )


@primitive("graph_aggregate_backward", triton="graph_aggregate_backward")
class GraphAggregateBackward(NamedTuple):
    """Gives the gradients of `x`, `graph` and `weight`. The padding of the graph's is 0."""

    grad: Gradient
    x: Tensor
    graph: Tensor
    weight: Tensor
    bodies: Tensor | None
    needs_dweight: bool

    def run(self, backend: Backend) -> tuple[Tensor, Tensor, Tensor | None]:
        dx, dgraph = empty_like(backend, self.x), empty_like(backend, self.graph)
        dweight = empty_floats(backend, self.weight) if self.needs_dweight else None
        backend.fill(self, dx, dgraph, dweight)
        return dx, dgraph, dweight

    def reference(self) -> plain.Results:
        dy = plain.gradient_value(self.grad, self.bodies)
        return plain.gradients(_on_padded, dy, self.x, self.graph, self.weight)

    def on_cpu(self, kernels: Any, dx: Tensor, dgraph: Tensor, dweight: Tensor | None) -> None:
        batch, inputs, result = forward.graph_aggregate_inputs(guard, self, self.weight, None)
        kernels.graph_aggregate_backward(
            batch,
            guard.gradient_struct(self.grad, result),
            *inputs,
            guard.given("dx", dx, self.x.shape),
            guard.given("dgraph", dgraph, self.graph.shape),
            guard.optional("dweight", dweight, self.weight.shape),
        )


def _with_joint_bias(y: Tensor, joint_bias: Tensor | None) -> Tensor:
    return y if joint_bias is None else y + joint_bias.to(y.dtype)


def _on_padded(x: Tensor, graph: Tensor, weight: Tensor) -> Tensor:
    return graph_aggregate_reference(x, unpad_graph(graph, x.shape[2]), weight)
