"""The kernels' mathematics in float64, written apart from the ops' own references."""

import torch
import torch.nn.functional as F
from torch import Tensor

from astm_fast.kernels.interface import CONSTANT_TERM, GRAD_TERM, RAW_TERM, SCALE, SHIFT, Norm, padded_joints
from astm_fast.ops.adaptive_graph import Similarity


def before_relu(
    x: Tensor, affine: Tensor | None, residual: Tensor | None = None, residual_affine: Tensor | None = None
) -> Tensor:
    if affine is not None:
        x = x * affine[SCALE] + affine[SHIFT]
    return x if residual is None else x + before_relu(residual, residual_affine)


def merge_moments(parts: Tensor) -> Tensor:
    """All parts as one, in float64."""
    count, mean, squares = parts.double().unbind(1)
    total = count.sum(0)
    centre = (count * mean).sum(0) / total.clamp(min=1)
    return torch.stack([total, centre, (squares + count * (mean - centre) ** 2).sum(0)])[None]


def affine(mean: Tensor, var: Tensor, inv_count: Tensor, norm: Norm, channels: int) -> Tensor:
    assert norm.gamma is not None and norm.beta is not None
    rstd = (var + norm.eps).rsqrt()
    scale = rstd * norm.gamma
    rest = mean.new_zeros(channels - len(mean))
    identity = torch.stack([rest + 1, rest, rest, rest + 1, rest])
    return torch.cat([torch.stack([scale, -mean * scale + norm.beta, mean, rstd, inv_count]), identity], 1)


def norm_sums(grad: Tensor, raw: Tensor, affine: Tensor) -> Tensor:
    scale, _, mean, rstd, inv_count = affine
    dgamma, dbeta = (grad * (raw - mean)).sum((0, 1, 2)) * rstd, grad.sum((0, 1, 2))
    raw_term = -scale * rstd * dgamma * inv_count
    return torch.stack([dgamma, dbeta, scale, raw_term, -scale * dbeta * inv_count - raw_term * mean])


def gradient(grad: Tensor, raw: Tensor | None, sums: Tensor | None, weights: Tensor) -> Tensor:
    if sums is None or raw is None:
        return grad
    return sums[GRAD_TERM] * grad + weights[:, None, None, None] * (
        sums[RAW_TERM] * raw + sums[CONSTANT_TERM]
    )


def temporal_conv(x: Tensor, weight: Tensor, stride: int, dilation: int = 1) -> Tensor:
    kernel, reach = weight.permute(1, 2, 0)[..., None], len(weight) // 2 * dilation
    out = F.conv2d(x.permute(0, 3, 1, 2), kernel, None, (stride, 1), (reach, 0), (dilation, 1))
    return out.permute(0, 2, 3, 1)


def temporal_branches(
    normed: Tensor,
    weight: Tensor,
    dilations: tuple[int, ...],
    pool: int,
    widths: tuple[int, ...],
    stride: int,
) -> Tensor:
    *inputs, to_pool, last = normed.split(widths, -1)
    results = [
        temporal_conv(x.relu(), taps[:, : x.shape[3], : x.shape[3]], stride, dilation)
        for x, taps, dilation in zip(inputs, weight.chunk(len(dilations)), dilations, strict=True)
    ]
    padded = F.pad(to_pool.relu(), (0, 0, 0, 0, pool // 2, pool // 2), value=-torch.inf)
    return torch.cat([*results, padded.unfold(1, pool, stride).max(-1).values, last[:, ::stride]], -1)


def spans(frames: int, segments: int) -> list[slice]:
    return [slice(i * frames // segments, (i + 1) * frames // segments) for i in range(segments)]


def pad(graph: Tensor) -> Tensor:
    extra = padded_joints(graph.shape[-1]) - graph.shape[-1]
    return F.pad(graph, (0, extra, 0, extra))


def graph_aggregate(x: Tensor, graph: Tensor, weight: Tensor) -> Tensor:
    graph = graph[..., : x.shape[2], : x.shape[2]]
    parts = enumerate(spans(x.shape[1], graph.shape[2]))
    mixed = torch.cat([torch.einsum("btuc,bkuv->btvkc", x[:, t], graph[:, :, i]) for i, t in parts], 1)
    return torch.einsum("btvkc,koc->btvo", mixed, weight)


def scores(e: Tensor, similarity: Similarity, segments: int) -> Tensor:
    scale, metric, bias = similarity
    if metric is None:
        assert bias is not None
        left, right = (e.unflatten(-1, bias.shape) + bias).unbind(3)
    else:
        left = torch.diff(e, dim=1, append=e[:, -1:]).tanh().unflatten(-1, metric.shape[:2])
        right = torch.einsum("kde,btvke->btvkd", metric, left)
    by_segment = [
        torch.einsum("btukd,btvkd->bkuv", left[:, t], right[:, t])
        / (t.stop - t.start) ** (1 if metric is None else 0.5)
        for t in spans(e.shape[1], min(segments, e.shape[1]))
    ]
    return scale * torch.stack(by_segment, 2)


def adaptive_graph(
    e: Tensor, similarity: Similarity, base: Tensor, alpha: Tensor, segments: int
) -> tuple[Tensor, Tensor]:
    attention = scores(e, similarity, segments).softmax(3)
    return pad(base[:, None] + alpha[:, None, None, None] * attention), pad(attention)


def channel_graph(
    z: Tensor,
    e: Tensor,
    base: Tensor,
    expand: Tensor,
    embedding_bias: Tensor,
    graph_bias: Tensor,
    value_bias: Tensor,
) -> Tensor:
    subsets = len(base)
    p, q = (e[:, 0] + embedding_bias).unflatten(2, (2, subsets, -1)).unbind(2)
    refined = torch.einsum("buvkr,kcr->buvkc", (p[:, None] - q[:, :, None]).tanh(), expand)
    graphs = refined + graph_bias.view(subsets, -1) + base.permute(1, 2, 0)[..., None]
    return torch.einsum("buvkc,btukc->btvc", graphs, (z + value_bias).unflatten(3, (subsets, -1)))
