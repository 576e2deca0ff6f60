"""Each primitive in plain, differentiable PyTorch. Nothing here knows about skipped bodies."""

import torch
import torch.nn.functional as F

from astm_fast.backends.interface import padded_joints


def before_relu(x, affine, residual=None, residual_affine=None):
    x = x * affine[0] + affine[1]
    if residual is not None:
        x = x + (residual if residual_affine is None else residual * residual_affine[0] + residual_affine[1])
    return x


def norm_affine(out, weights, norm):
    """The affine and the new running statistics."""
    n, width = len(norm.gain), out.shape[-1]
    offset = 0 if norm.offset is None else norm.offset
    rows = out.repeat_interleave(weights.long(), 0).reshape(-1, width)[:, :n]
    running = norm.running_mean, norm.running_var
    mean, var = norm.running_mean - offset, norm.running_var
    if norm.training:
        mean, var = rows.mean(0), rows.var(0, correction=0)
        running = running[0].lerp(mean + offset, norm.momentum), running[1].lerp(rows.var(0), norm.momentum)
    rstd = (var + norm.eps).rsqrt()
    scale = norm.gain * rstd
    inv_count = torch.full_like(mean, 1 / len(rows) if norm.training else 0)
    identity = out.new_tensor([1, 0, 0, 1, 0])[:, None].expand(5, width - n)
    return torch.cat(
        [torch.stack([scale, norm.bias - mean * scale, mean, rstd, inv_count]), identity], 1
    ), *running


def norm_sums(grad, raw, affine):
    scale, _, mean, rstd, inv_count = affine
    dgain, dbias = (grad * (raw - mean)).sum((0, 1, 2)) * rstd, grad.sum((0, 1, 2))
    raw_term = -scale * rstd * dgain * inv_count
    return torch.stack([dgain, dbias, scale, raw_term, -scale * dbias * inv_count - raw_term * mean])


def gradient(grad, raw, sums, weights):
    return grad if sums is None else sums[2] * grad + weights[:, None, None, None] * (sums[3] * raw + sums[4])


def temporal_conv(x, weight, stride, dilation=1):
    kernel, reach = weight.permute(1, 2, 0)[..., None], len(weight) // 2 * dilation
    return F.conv2d(x.permute(0, 3, 1, 2), kernel, None, (stride, 1), (reach, 0), (dilation, 1)).permute(
        0, 2, 3, 1
    )


def temporal_branches(normed, weight, stride):
    a, b, c, d = normed.chunk(4, -1)
    pooled = F.max_pool2d(c.relu().permute(0, 3, 1, 2), (5, 1), (stride, 1), (2, 0)).permute(0, 2, 3, 1)
    near, far = temporal_conv(a.relu(), weight[:5], stride), temporal_conv(b.relu(), weight[5:], stride, 3)
    return torch.cat([near, far, pooled, d[:, ::stride]], -1)


def spans(frames, segments):
    return [slice(i * frames // segments, (i + 1) * frames // segments) for i in range(segments)]


def pad(graph):
    extra = padded_joints(graph.shape[-1]) - graph.shape[-1]
    return F.pad(graph, (0, extra, 0, extra))


def graph_aggregate(x, graph, weight):
    graph = graph[..., : x.shape[2], : x.shape[2]]
    parts = enumerate(spans(x.shape[1], graph.shape[2]))
    mixed = torch.cat([torch.einsum("btuc,bkuv->btvkc", x[:, t], graph[:, :, i]) for i, t in parts], 1)
    return torch.einsum("btvkc,koc->btvo", mixed, weight)


def adaptive_graph(e, similarity, base, alpha, segments):
    scale, metric, bias = similarity
    if metric is None:
        left, right = (e.unflatten(-1, bias.shape) + bias).unbind(3)
    else:
        left = torch.diff(e, dim=1, append=e[:, -1:]).tanh().unflatten(-1, metric.shape[:2])
        right = torch.einsum("kde,btvke->btvkd", metric, left)
    scores = [
        torch.einsum("btukd,btvkd->bkuv", left[:, t], right[:, t])
        / (t.stop - t.start) ** (1 if metric is None else 0.5)
        for t in spans(e.shape[1], min(segments, e.shape[1]))
    ]
    attention = (scale * torch.stack(scores, 2)).softmax(3)
    return pad(base[:, None] + alpha[:, None, None, None] * attention), pad(attention)
