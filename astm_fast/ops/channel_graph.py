"""CTR-GCN's graph convolution, with a graph for each body, subset and output channel.

The kernels build those graphs a few channels at a time and use them at once, so they are never stored whole.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from astm_fast.backends import cpu, plain
from astm_fast.backends.cpu_guard import guard
from astm_fast.backends.primitive import Backend, empty_floats, empty_like, primitive, run
from astm_fast.bindings import forward
from astm_fast.kernels.interface import Activation, Gradient, Norm, Weight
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
from astm_fast.ops.temporal_conv import TemporalConvBackward, project, worth_recomputing
from astm_fast.ops.weights import as_dense, one_matrix

# A judgement: twice the depth of CTR-GCN's widest block.
MAX_TRITON_DEPTH = 64


class Topology(NamedTuple):
    """What turns a body's embeddings `e` and values `z` into its result.

    `e` is `(B, 1, V, 2 * K * r)`, with channels `(2, K, r)`, and `z` is `(B, T, V, K * C)`, with channels
    `(K, C)`. With `p, q = e + embedding_bias`:

        G[k, u, v, c] = base[k, u, v] + graph_bias[k, c] + expand[k, c] . tanh(p[v, k] - q[u, k])
        y[t, v, c] = sum over k, u of G[k, u, v, c] * (z[t, u, k, c] + value_bias[k, c])

    `base` is `(K, V, V)` and `expand` is `(K, C, r)`. The biases are flat, like the channels that they meet.
    The kernels take all five in float32.
    """

    base: Tensor
    expand: Tensor
    embedding_bias: Tensor
    graph_bias: Tensor
    value_bias: Tensor


def channel_graph(
    x: Tensor,
    embedding: Tensor,
    expand: Tensor,
    base: Tensor,
    weight: Tensor,
    *,
    embedding_bias: Tensor | None = None,
    graph_bias: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """`y[t, v, c] = sum over k, u of G[k, u, v, c] * (weight[k] x[t, u] + bias[k])[c]`.

    With `p, q = embedding (mean over t of x) + embedding_bias`, the graph of subset k is
    `G[k, u, v] = base[k, u, v] + expand[k] tanh(p[k, v] - q[k, u]) + graph_bias[k]`, from source joint u to
    target joint v. CTR-GCN's alpha is a factor on `expand` and `graph_bias`.

    Args:
        x: `(B, T, V, C_in)`.
        embedding: `(2, K, r, C_in)`, for the target joint and then for the source.
        expand: `(K, C_out, r)`.
        base: `(K, V, V)`, indexed `[source, target]`.
        weight: `(K, C_out, C_in)`.
        embedding_bias: `(2, K, r)`.
        graph_bias: `(K, C_out)`.
        bias: `(K, C_out)`.

    Returns:
        `(B, T, V, C_out)`.

    Example:
        >>> x, embedding, expand = torch.randn(2, 30, 17, 8), torch.randn(2, 3, 4, 8), torch.randn(3, 16, 4)
        >>> channel_graph(x, embedding, expand, torch.rand(3, 17, 17), torch.randn(3, 16, 8)).shape
        torch.Size([2, 30, 17, 16])
    """
    shapes = {
        "x": (x, "B T V C_in"),
        "embedding": (embedding, "2 K r C_in"),
        "expand": (expand, "K C_out r"),
        "base": (base, "K V V"),
        "weight": (weight, "K C_out C_in"),
    }
    check_shapes(**shapes)
    if embedding_bias is None:
        embedding_bias = embedding.new_zeros(embedding.shape[:3])
    if graph_bias is None:
        graph_bias = weight.new_zeros(weight.shape[:2])
    if bias is None:
        bias = weight.new_zeros(weight.shape[:2])
    check_shapes(
        **shapes,
        embedding_bias=(embedding_bias, "2 K r"),
        graph_bias=(graph_bias, "K C_out"),
        bias=(bias, "K C_out"),
    )
    context = start_context(x, weight)
    topology = make_topology(base, expand, embedding_bias, graph_bias, bias, context)
    out = channel_graph_norm(context.take(x), embedding, weight, topology, None, context)
    return materialize(out, context)


def why_not(backend: str, depth: int) -> str | None:
    """Why the back end's kernels cannot take such an input, or `None` if they can."""
    if backend == "triton" and depth > MAX_TRITON_DEPTH:
        return f"the Triton kernels take embeddings of up to {MAX_TRITON_DEPTH} channels, not {depth}"
    return None


def make_topology(
    base: Tensor, expand: Tensor, embedding_bias: Tensor, graph_bias: Tensor, bias: Tensor, context: Context
) -> Topology:
    """These arguments of `channel_graph` as the back end takes them."""
    topology = Topology(base, expand, embedding_bias.flatten(), graph_bias.flatten(), bias.flatten())
    return Topology(*[as_dense(tensor, torch.float32) for tensor in topology]) if context.fused else topology


def embed_reference(x: Tensor, embedding: Tensor) -> Tensor:
    """The embeddings `e` of `Topology`."""
    return F.linear(x.mean(1, keepdim=True), embedding.flatten(0, 2))


def refinement_reference(e: Tensor, topology: Topology) -> Tensor:
    """The part of the graphs that is not `base`, `(B, K, V, V, C)`: subset, source, target, channel."""
    subsets, channels, depth = topology.expand.shape
    biased = e[:, 0] + topology.embedding_bias.to(e.dtype)
    targets, sources = biased.unflatten(2, (2, subsets, depth)).permute(2, 0, 3, 1, 4).unbind(0)
    relations = torch.tanh(targets[:, :, None] - sources[:, :, :, None])
    expanded = relations.flatten(2, 3) @ topology.expand.mT.to(e.dtype)
    expanded = expanded + topology.graph_bias.view(subsets, 1, channels).to(e.dtype)
    return expanded.unflatten(2, relations.shape[2:4])


def mix_reference(z: Tensor, e: Tensor, topology: Topology) -> Tensor:
    """The result `y` of `Topology`, as one product for each body and channel."""
    graphs = refinement_reference(e, topology) + topology.base[..., None].to(e.dtype)
    values = (z + topology.value_bias.to(z.dtype)).unflatten(3, topology.expand.shape[:2])
    by_frame = values.permute(0, 4, 1, 3, 2).flatten(3)  # (B, C, T, K * V)
    by_target = graphs.permute(0, 4, 1, 2, 3).flatten(2, 3)  # (B, C, K * V, V)
    return (by_frame @ by_target).permute(0, 2, 3, 1)


def channel_graph_norm(
    x: Tensor, embedding: Tensor, weight: Tensor, topology: Topology, norm: nn.Module | None, context: Context
) -> Value:
    """`norm(channel_graph(x))` within a model. `topology` comes from `make_topology`."""
    depth, channels = embedding.shape[2], weight.shape[1]
    if not context.runs_kernels("channel_graph", why_not(context.backend, depth)):

        def reference(x: Tensor) -> Tensor:
            z = F.linear(x, weight.flatten(0, 1))
            return norm_reference(mix_reference(z, embed_reference(x, embedding), topology), None, norm)

        return context.on_reference(reference, x)

    weights = context.weight(embedding, one_matrix), context.weight(weight, one_matrix)
    fused_norm = fusable(norm, channels)
    if fused_norm is not None and is_constant(fused_norm):

        def launch(after: Activation) -> Tensor:
            _, e, z = _products(x, *weights, context)
            return run(context.backend, ChannelGraph(z, e, *topology, after, Norm(), context.bodies))[0]

        affine = constant_affine(fused_norm, None, channels, context)
        return Deferred(launch, affine, (*x.shape[:3], channels))
    after = describe(fused_norm)
    learned = embedding, weight, *topology, after.gamma, after.beta
    out, affine = ChannelGraphFunction.apply(x, *learned, after.state(), *weights, context)
    if fused_norm is None:
        return call_norm(out, None, norm, context)
    return Pending(out, Activation(affine))


def _products(
    x: Tensor, embedding: Weight, weight: Weight, context: Context
) -> tuple[Tensor, Tensor, Tensor]:
    """The mean over the frames, and the `e` and `z` of `Topology`."""
    mean = run(context.backend, FrameMean(x, context.bodies))
    e = project(context.backend, mean, embedding, context.bodies)
    return mean, e, project(context.backend, x, weight, context.bodies)


class ChannelGraphFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        embedding_parameter: Tensor,
        weight_parameter: Tensor,
        base: Tensor,
        expand: Tensor,
        embedding_bias: Tensor,
        graph_bias: Tensor,
        value_bias: Tensor,
        gamma: Tensor | None,
        beta: Tensor | None,
        norm_state: tuple[Any, ...],
        embedding: Weight,
        weight: Weight,
        context: Context,
    ) -> tuple[Tensor, Tensor | None]:
        norm = Norm(gamma, beta, None, *norm_state)
        topology = base, expand, embedding_bias, graph_bias, value_bias
        mean, e, z = _products(x, embedding, weight, context)
        out, affine = run(context.backend, ChannelGraph(z, e, *topology, Activation(), norm, context.bodies))
        ctx.backend, ctx.norm_backward = context.backend, NormBackward(norm, context.backend)
        ctx.shapes = embedding_parameter.shape, weight_parameter.shape
        kept = None if worth_recomputing(x) else z, None if gamma is None else out
        ctx.save_for_backward(x, mean, e, *kept, embedding.value, weight.value, context.bodies, *topology)
        return out, affine

    @staticmethod
    def backward(ctx: Any, grad: Tensor, sums: Tensor | None) -> tuple[Tensor | None, ...]:
        x, mean, e, z, out, embedding, weight, bodies, *saved = ctx.saved_tensors
        gradient, (dgamma, dbeta, _) = ctx.norm_backward(grad, out, sums)
        if z is None:
            z = project(ctx.backend, x, Weight(weight), bodies)
        call = ChannelGraphBackward(gradient, z, e, *Topology(*saved), bodies)
        dz, de, *dtopology = run(ctx.backend, call)

        def through_product(grad: Tensor, x: Tensor, weight: Tensor, index: int) -> tuple[Any, Any]:
            needs = ctx.needs_input_grad[0], ctx.needs_input_grad[1 + index]
            call = TemporalConvBackward(Gradient(grad), x, Activation(), weight, 1, 1, bodies, *needs)
            dx, _, _, dweight = run(ctx.backend, call)
            return dx, None if dweight is None else dweight.view(ctx.shapes[index])

        dmean, dembedding = through_product(de, mean, embedding, 0)
        dx, dweight = through_product(dz, x, weight, 1)
        if dx is not None:
            dx.add_(dmean, alpha=1 / x.shape[1])
        return dx, dembedding, dweight, *dtopology, dgamma, dbeta, *(None,) * 4


@primitive("frame_mean", triton="channel_graph")
class FrameMean(NamedTuple):
    """The mean over the frames, `(B, 1, V, C)`."""

    x: Tensor
    bodies: Tensor | None

    def run(self, backend: Backend) -> Tensor:
        out = empty_like(backend, self.x, (self.x.shape[0], 1, *self.x.shape[2:]))
        backend.fill(self, out)
        return out

    def reference(self) -> plain.Results:
        return [self.x.mean(1, keepdim=True)]

    def on_cpu(self, kernels: Any, out: Tensor) -> None:
        kernels.frame_mean(*forward.frame_mean(guard, self, out))


@primitive("channel_graph", triton="channel_graph")
class ChannelGraph(NamedTuple):
    """Gives the result and, if there is a norm, its affine. `base` to `value_bias` are a `Topology`."""

    z: Tensor
    e: Tensor
    base: Tensor
    expand: Tensor
    embedding_bias: Tensor
    graph_bias: Tensor
    value_bias: Tensor
    after: Activation
    norm: Norm
    bodies: Tensor | None

    def run(self, backend: Backend) -> tuple[Tensor, Tensor | None]:
        out = empty_like(backend, self.z, (*self.z.shape[:3], self.expand.shape[1]))
        moments = backend.fill(self, out)
        return out, affine_after(backend, out, moments, self.norm)

    def reference(self) -> plain.Results:
        return [plain.activated(mix_reference(self.z, self.e, _topology(self)), self.after)]

    def on_cpu(self, kernels: Any, out: Tensor) -> Tensor | None:
        return cpu.fill_result(kernels.channel_graph, forward.channel_graph(guard, self, out), out, self.norm)


@primitive("channel_graph_backward", triton="channel_graph_backward")
class ChannelGraphBackward(NamedTuple):
    """Gives the gradients of `z` and `e`, and then in float32 those of the five tensors of the `Topology`."""

    grad: Gradient
    z: Tensor
    e: Tensor
    base: Tensor
    expand: Tensor
    embedding_bias: Tensor
    graph_bias: Tensor
    value_bias: Tensor
    bodies: Tensor | None

    def run(self, backend: Backend) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
        dz, de = empty_like(backend, self.z), empty_like(backend, self.e)
        dtopology = Topology(*[empty_floats(backend, tensor) for tensor in _topology(self)])
        backend.fill(self, dz, de, *dtopology)
        return dz, de, *dtopology

    def reference(self) -> plain.Results:
        def mix(z: Tensor, e: Tensor, *topology: Tensor) -> Tensor:
            return mix_reference(z, e, Topology(*topology))

        dy = plain.gradient_value(self.grad, self.bodies)
        return plain.gradients(mix, dy, self.z, self.e, *_topology(self))

    def on_cpu(self, kernels: Any, dz: Tensor, de: Tensor, *dtopology: Tensor) -> None:
        batch, inputs, result = forward.channel_graph_inputs(guard, self)
        pairs = zip(Topology._fields, dtopology, _topology(self), strict=True)
        kernels.channel_graph_backward(
            batch,
            guard.gradient_struct(self.grad, result),
            *inputs,
            guard.given("dz", dz, self.z.shape),
            guard.given("de", de, self.e.shape),
            [guard.given(f"d{name}", gradient, tensor.shape) for name, gradient, tensor in pairs],
        )


def _topology(call: ChannelGraph | ChannelGraphBackward) -> Topology:
    return Topology(call.base, call.expand, call.embedding_bias, call.graph_bias, call.value_bias)
