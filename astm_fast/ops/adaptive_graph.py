"""Graphs that depend on the input: ASTM-Net's 3A-Graph, and AGCN's."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from astm_fast.backends import plain
from astm_fast.backends.cpu_guard import guard
from astm_fast.backends.primitive import Backend, empty_floats, empty_like, primitive, run
from astm_fast.bindings import forward
from astm_fast.kernels.interface import Activation, Gradient, Weight, padded_joints
from astm_fast.ops.context import Context, autocasting, check_shapes, refuse_double_backward, start_context
from astm_fast.ops.graph_aggregate import (
    join,
    pad_graph,
    split_segments,
    unpad_graph,
    why_not,
    with_padding,
)
from astm_fast.ops.temporal_conv import TemporalConvBackward, project, worth_recomputing
from astm_fast.ops.weights import as_dense, one_matrix


class Similarity(NamedTuple):
    """How embeddings `e` become the scores of a segment of L frames. One of `metric` and `bias` is given.

    `metric` is `(K, d, d)` and `e` has channels `(K, d)`: with `m[t] = tanh(e[t + 1] - e[t])`, 0 in the last
    frame, `S[u, v] = scale / sqrt(L) * sum_t m[t, u]' metric m[t, v]`.

    `bias` is `(2, K, d)`, as are the channels of `e`: with `left, right = e + bias`,
    `S[u, v] = scale / L * sum_t left[t, u] . right[t, v]`.
    """

    scale: float
    metric: Tensor | None = None
    bias: Tensor | None = None


def adaptive_graph(
    x: Tensor, reduce: Tensor, theta: Tensor, phi: Tensor, base: Tensor, alpha: Tensor, segments: int = 4
) -> Tensor:
    """The 3A-Graph `base + alpha * C` of each subset and segment.

    `C` is the softmax, over the source joint, of the similarity of the joints' motion within the segment.

    Args:
        x: `(B, T, V, C_in)`.
        reduce: `(K, d, C_in)`, which embeds the joints for each of K subsets.
        theta: `(K, C_out, d)`, for the source joint's motion.
        phi: `(K, C_out, d)`, for the target joint's.
        base: `(K, V, V)`, indexed `[source, target]`.
        alpha: `(K,)`.
        segments: how many runs of frames get a graph of their own.

    Returns:
        `(B, K, min(segments, T), V, V)`.

    Example:
        >>> x, reduce = torch.randn(2, 30, 17, 8), torch.randn(3, 4, 8)
        >>> theta, phi = torch.randn(2, 3, 16, 4)
        >>> graph = adaptive_graph(x, reduce, theta, phi, torch.zeros(3, 17, 17), torch.ones(3))
        >>> graph.shape, torch.allclose(graph.sum(-2), torch.tensor(1.0), atol=1e-4)
        (torch.Size([2, 3, 4, 17, 17]), True)
    """
    joints = check_shapes(
        x=(x, "B T V C_in"),
        reduce=(reduce, "K d C_in"),
        theta=(theta, "K C_out d"),
        phi=(phi, "K C_out d"),
        base=(base, "K V V"),
        alpha=(alpha, "K"),
    )["V"]
    if segments < 1:
        raise ValueError(f"expected at least one segment, not {segments}")
    context = start_context(x, reduce)
    graph = fuse_graph(context.take(x), reduce, motion_similarity(theta, phi), base, alpha, segments, context)
    return unpad_graph(graph, joints)


def motion_similarity(theta: Tensor, phi: Tensor) -> Similarity:
    """`(theta m[u]) . (phi m[v])` is `m[u]' (theta' phi) m[v]`, and `theta' phi` is only d x d."""
    if autocasting(theta.device):
        with torch.autocast(theta.device.type, enabled=False):
            return motion_similarity(theta, phi)
    return Similarity(theta.shape[1] ** -0.5, metric=torch.bmm(theta.mT, phi))


def scores_reference(e: Tensor, similarity: Similarity, segments: int) -> Tensor:
    """The scores `S`, `(B, K, s, V, V)`, of the embeddings `e`, `(B, T, V, channels)`."""
    scale, metric, bias = similarity
    if metric is None:
        assert bias is not None
        e = e.unflatten(3, bias.shape).movedim(2, -2)
        left, right = (e + bias[..., None, :].to(e.dtype)).unbind(2)
    else:
        e = e.unflatten(3, metric.shape[:2]).movedim(2, -2)
        left = torch.tanh(torch.cat([e[:, 1:], e[:, -1:]], 1) - e)
        right = left @ metric.mT
    power = 1.0 if metric is None else 0.5
    scores = []
    # `left` and `right` are (B, T, K, V, d). Within a segment, a joint's frames and channels make one vector.
    for u, v in zip(split_segments(left, segments), split_segments(right, segments), strict=True):
        sources = u.permute(0, 3, 1, 4, 2, 5).flatten(4)
        targets = v.permute(0, 3, 1, 4, 2, 5).flatten(4)
        scores.append(sources @ targets.mT * (scale / u.shape[2] ** power))
    return join(scores, 2)


def graph_reference(
    e: Tensor, similarity: Similarity, base: Tensor, alpha: Tensor, segments: int
) -> tuple[Tensor, Tensor]:
    """The graph, and its softmax part `C`."""
    attention = scores_reference(e, similarity, segments).softmax(3)
    return base[:, None] + alpha[:, None, None, None] * attention, attention


def _floats(tensor: Tensor | None) -> Any:
    return None if tensor is None else as_dense(tensor, torch.float32)


def fuse_graph(
    x: Tensor,
    embedding: Tensor,
    similarity: Similarity,
    base: Tensor,
    alpha: Tensor,
    segments: int,
    context: Context,
) -> Tensor:
    """`base + alpha * C`, in the form of `pad_graph`. `embedding` is `(K, d, C_in)` or `(2, K, d, C_in)`."""
    # The kernels have the limits of those that apply the graph.
    if not context.runs_kernels("adaptive_graph", why_not(context.backend, x.shape[2])):

        def reference(x: Tensor) -> Tensor:
            e = F.linear(x, embedding.flatten(0, -2))
            return graph_reference(e, similarity, base, alpha, segments)[0]

        return pad_graph(context.on_reference(reference, x), context)

    weight = context.weight(embedding, one_matrix)
    scale, metric, bias = similarity.scale, _floats(similarity.metric), _floats(similarity.bias)
    base, alpha = _floats(base), _floats(alpha)
    if torch.is_grad_enabled():
        learned = embedding, metric, bias, base, alpha
        return AdaptiveGraphFunction.apply(x, *learned, weight, scale, segments, context)
    e = project(context.backend, x, weight, context.bodies)
    return run(context.backend, AdaptiveGraph(e, scale, metric, bias, base, alpha, segments, context.bodies))[
        0
    ]


class AdaptiveGraphFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        embedding: Tensor,
        metric: Tensor | None,
        bias: Tensor | None,
        base: Tensor,
        alpha: Tensor,
        weight: Weight,
        scale: float,
        segments: int,
        context: Context,
    ) -> Tensor:
        e = project(context.backend, x, weight, context.bodies)
        call = AdaptiveGraph(e, scale, metric, bias, base, alpha, segments, context.bodies)
        graph, attention = run(context.backend, call)
        ctx.backend, ctx.scale, ctx.shape = context.backend, scale, embedding.shape
        kept = None if worth_recomputing(x) else e
        ctx.save_for_backward(x, weight.value, kept, metric, bias, alpha, attention, context.bodies)
        return graph

    @staticmethod
    def backward(ctx: Any, dgraph: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        x, weight, e, metric, bias, alpha, attention, bodies = ctx.saved_tensors
        if e is None:
            e = project(ctx.backend, x, Weight(weight), bodies)
        call = AdaptiveGraphBackward(
            dgraph.contiguous(), e, ctx.scale, metric, bias, alpha, attention, bodies
        )
        de, dsimilarity, dbase, dalpha = run(ctx.backend, call)
        needs = ctx.needs_input_grad[:2]
        embed = TemporalConvBackward(Gradient(de), x, Activation(), weight, 1, 1, bodies, *needs)
        dx, _, _, dweight = run(ctx.backend, embed)
        dmetric, dbias = (None, dsimilarity) if metric is None else (dsimilarity, None)
        dembedding = None if dweight is None else dweight.view(ctx.shape)
        return dx, dembedding, dmetric, dbias, dbase, dalpha, *(None,) * 4


@primitive("adaptive_graph", triton="adaptive_graph")
class AdaptiveGraph(NamedTuple):
    """Gives the graph and its softmax part, both padded. `scale`, `metric` and `bias` are a `Similarity`."""

    e: Tensor
    scale: float
    metric: Tensor | None
    bias: Tensor | None
    base: Tensor
    alpha: Tensor
    segments: int
    bodies: Tensor | None

    def run(self, backend: Backend) -> tuple[Tensor, Tensor]:
        bodies, frames, joints, _ = self.e.shape
        side = padded_joints(joints)
        shape = bodies, self.base.shape[0], torch.sym_min(self.segments, frames), side, side
        graph, attention = empty_like(backend, self.e, shape), empty_like(backend, self.e, shape)
        backend.fill(self, graph, attention)
        return graph, attention

    def reference(self) -> plain.Results:
        similarity = Similarity(self.scale, self.metric, self.bias)
        graphs = graph_reference(self.e, similarity, self.base, self.alpha, self.segments)
        return [with_padding(graph) for graph in graphs]

    def on_cpu(self, kernels: Any, graph: Tensor, attention: Tensor) -> None:
        kernels.adaptive_graph(*forward.adaptive_graph(guard, self, graph, attention))


@primitive("adaptive_graph_backward", triton="adaptive_graph_backward")
class AdaptiveGraphBackward(NamedTuple):
    """Gives the gradients of `e`, of the metric or the bias, of `base` and of `alpha`."""

    dgraph: Tensor
    e: Tensor
    scale: float
    metric: Tensor | None
    bias: Tensor | None
    alpha: Tensor
    attention: Tensor
    bodies: Tensor | None

    def parameter(self) -> Tensor:
        parameter = self.bias if self.metric is None else self.metric
        assert parameter is not None
        return parameter

    def run(self, backend: Backend) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        subsets, joints = self.alpha.shape[0], self.e.shape[2]
        gradients = (
            empty_like(backend, self.e),
            empty_floats(backend, self.parameter()),
            empty_floats(backend, self.e, (subsets, joints, joints)),
            empty_floats(backend, self.alpha),
        )
        backend.fill(self, *gradients)
        return gradients

    def reference(self) -> plain.Results:
        def scores(e: Tensor, parameter: Tensor) -> Tensor:
            metric, bias = (None, parameter) if self.metric is None else (parameter, None)
            return scores_reference(e, Similarity(self.scale, metric, bias), self.attention.shape[2])

        joints = self.e.shape[2]
        dgraph, attention = unpad_graph(self.dgraph, joints), unpad_graph(self.attention, joints)
        expected = (dgraph * attention).sum(3, keepdim=True)
        dscores = self.alpha[:, None, None, None] * attention * (dgraph - expected)
        de, dsimilarity = plain.gradients(scores, dscores, self.e, self.parameter())
        return de, dsimilarity, dgraph.sum((0, 2)), expected.sum((0, 2, 3, 4))

    def on_cpu(self, kernels: Any, de: Tensor, dsimilarity: Tensor, dbase: Tensor, dalpha: Tensor) -> None:
        shape, subsets = self.e.shape, self.alpha.numel()
        batch, inputs, graphs = forward.adaptive_graph_inputs(guard, self, self.attention)
        kernels.adaptive_graph_backward(
            batch,
            guard.given("dgraph", self.dgraph, graphs),
            *inputs,
            guard.given("alpha", self.alpha, (subsets,)),
            guard.given("attention", self.attention, graphs),
            guard.given("de", de, shape),
            guard.given("dsimilarity", dsimilarity, self.parameter().shape),
            guard.given("dbase", dbase, (subsets, shape[2], shape[2])),
            guard.given("dalpha", dalpha, (subsets,)),
        )
