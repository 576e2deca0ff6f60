"""Graphs that depend on the input: ASTM-Net's 3A-Graph, and AGCN's."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from astm_fast.backends import primitives
from astm_fast.backends.interface import Activation, Gradient, Similarity, Weight
from astm_fast.ops.context import Context, autocasting, check_shapes, refuse_double_backward, start_context
from astm_fast.ops.graph_aggregate import join, pad_graph, split_segments, why_not
from astm_fast.ops.temporal_conv import project, worth_recomputing
from astm_fast.ops.weights import as_dense, one_matrix


def adaptive_graph(
    x: Tensor, reduce: Tensor, theta: Tensor, phi: Tensor, base: Tensor, alpha: Tensor, segments: int = 4
) -> Tensor:
    """The 3A-Graph `base + alpha * C` of each subset and segment: `(B, K, min(segments, T), V, V)`.

    `C` is the softmax, over the source joint, of the similarity of the joints' motion within the segment.
    `x` is `(B, T, V, C_in)`, `reduce` `(K, d, C_in)`, `theta` and `phi` `(K, C_out, d)`, `base` `(K, V, V)`
    and `alpha` `(K,)`.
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
    context = start_context(x, reduce, joints)
    graph = fuse_graph(context.take(x), reduce, motion_similarity(theta, phi), base, alpha, segments, context)
    return graph[..., :joints, :joints]


def motion_similarity(theta: Tensor, phi: Tensor) -> Similarity:
    """`(theta m[u]) . (phi m[v])` is `m[u]' (theta' phi) m[v]`, and `theta' phi` is only d x d."""
    if autocasting(theta.device):
        with torch.autocast(theta.device.type, enabled=False):
            return motion_similarity(theta, phi)
    return Similarity(theta.shape[1] ** -0.5, metric=torch.bmm(theta.mT, phi))


def attention_reference(x: Tensor, embedding: Tensor, similarity: Similarity, segments: int) -> Tensor:
    """The softmax part `C`. `Similarity` describes the two kinds of score."""
    e = F.linear(x, embedding.flatten(0, -2)).unflatten(3, embedding.shape[:-1]).movedim(2, -2)
    if similarity.metric is None:
        assert similarity.bias is not None
        left, right = (e + similarity.bias[..., None, :].to(e.dtype)).unbind(2)
    else:
        left = torch.tanh(torch.cat([e[:, 1:], e[:, -1:]], 1) - e)
        right = left @ similarity.metric.mT
    power = 1.0 if similarity.metric is None else 0.5
    # `left` and `right` are (B, T, K, V, d). Within a segment, a joint's frames and channels make one vector.
    scores = [
        u.permute(0, 3, 1, 4, 2, 5).flatten(4)
        @ v.permute(0, 3, 1, 4, 2, 5).flatten(4).mT
        * (similarity.scale / u.shape[2] ** power)
        for u, v in zip(split_segments(left, segments), split_segments(right, segments), strict=True)
    ]
    return join(scores, 2).softmax(3)


def _floats(tensor: Tensor | None) -> Any:
    return None if tensor is None else as_dense(tensor, torch.float32)


class AdaptiveGraph(torch.autograd.Function):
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
        graph, attention = primitives.adaptive_graph(
            context.backend, e, Similarity(scale, metric, bias), base, alpha, segments, context.bodies
        )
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
        de, dsimilarity, dbase, dalpha = primitives.adaptive_graph_backward(
            ctx.backend, dgraph.contiguous(), e, Similarity(ctx.scale, metric, bias), alpha, attention, bodies
        )
        dx, _, _, dweight = primitives.temporal_conv_backward(
            ctx.backend, Gradient(de), x, Activation(), weight, 1, bodies, *ctx.needs_input_grad[:2]
        )
        dmetric, dbias = (None, dsimilarity) if metric is None else (dsimilarity, None)
        dembedding = None if dweight is None else dweight.view(ctx.shape)
        return dx, dembedding, dmetric, dbias, dbase, dalpha, *(None,) * 4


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
    if not context.runs_kernels("adaptive_graph", why_not(context.backend, x.shape[2])):

        def reference(x: Tensor) -> Tensor:
            attention = attention_reference(x, embedding, similarity, segments)
            return base[:, None] + alpha[:, None, None, None] * attention

        return pad_graph(context.on_reference(reference, x), context)
    weight = context.weight(embedding, one_matrix)
    scale, metric, bias = similarity.scale, _floats(similarity.metric), _floats(similarity.bias)
    base, alpha = _floats(base), _floats(alpha)
    if torch.is_grad_enabled():
        return AdaptiveGraph.apply(x, embedding, metric, bias, base, alpha, weight, scale, segments, context)
    e = project(context.backend, x, weight, context.bodies)
    return primitives.adaptive_graph(
        context.backend, e, Similarity(scale, metric, bias), base, alpha, segments, context.bodies
    )[0]
