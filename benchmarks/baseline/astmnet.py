"""ASTM-Net, its ablations and ST-GCN, in ordinary layers on `(bodies, C, T, V)` tensors."""

import itertools
import math
from collections import OrderedDict
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.baseline.common import (
    SUBSETS,
    Baseline,
    Skeleton,
    block_shapes,
    normalised_bodies,
    physical_graph,
    pooled_clips,
)


def temporal_conv(c_in: int, c_out: int, taps: int, stride: int, dilation: int = 1) -> nn.Conv2d:
    padding = dilation * (taps // 2)
    return nn.Conv2d(c_in, c_out, (taps, 1), (stride, 1), (padding, 0), (dilation, 1), bias=False)


def conv_norm(c_in: int, c_out: int, taps: int = 1, stride: int = 1) -> nn.Module:
    layers = OrderedDict(conv=temporal_conv(c_in, c_out, taps, stride), norm=nn.BatchNorm2d(c_out))
    return nn.Sequential(layers)


def split_segments(x: Tensor, count: int) -> list[Tensor]:
    """`(..., C, T, V)` as matrices `(..., segments, C * L, V)`: one tensor, unless the lengths L differ."""
    frames = x.shape[-2]
    if frames % count == 0:
        return [x.unflatten(-2, (count, frames // count)).transpose(-4, -3).flatten(-3, -2)]
    edges = [i * frames // count for i in range(count + 1)]
    return [x[..., start:stop, :].flatten(-3, -2).unsqueeze(-3) for start, stop in itertools.pairwise(edges)]


def join(parts: list[Tensor], dim: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


class GraphConvolution(nn.Module):
    """What ASGM and ST-GCN's layer do with their graphs."""

    A: Tensor

    def __init__(self, c_in: int, c_out: int, adjacency: Tensor) -> None:
        super().__init__()
        self.register_buffer("A", adjacency, persistent=False)
        self.conv = nn.Conv2d(SUBSETS * c_in, c_out, 1, bias=False)
        self.norm = nn.BatchNorm2d(c_out)

    def convolve(self, x: Tensor, graph: Tensor) -> Tensor:
        """`graph` is `(bodies, K, segments, V, V)`, or the same for all bodies without the first axis."""
        parts = split_segments(x[:, None], graph.shape[-3])
        products = [part @ graphs for part, graphs in zip(parts, graph.chunk(len(parts), -3), strict=True)]
        mixed = join([y.unflatten(3, (x.shape[1], -1)).transpose(2, 3).flatten(3, 4) for y in products], 3)
        return self.norm(self.conv(mixed.flatten(1, 2)))


class MaskedGraphConvolution(GraphConvolution):
    def __init__(self, c_in: int, c_out: int, adjacency: Tensor) -> None:
        super().__init__(c_in, c_out, adjacency)
        self.mask = nn.Parameter(torch.ones(adjacency.shape))

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.convolve(x, (self.A * self.mask)[:, None]))


class ASGM(GraphConvolution):
    def __init__(
        self, c_in: int, c_out: int, adjacency: Tensor, reduction: int, segments: int, parts: str, fusion: str
    ) -> None:
        super().__init__(c_in, c_out, adjacency * ("A" in parts))
        self.segments, self.parts, self.fusion = segments, parts, fusion
        self.shortcut = nn.Identity() if c_in == c_out else conv_norm(c_in, c_out)
        if "B" in parts:
            self.learned_graph = nn.Parameter(torch.zeros(adjacency.shape))
        if "C" in parts:
            narrow = SUBSETS * max(c_in // reduction, 4)
            self.reduce = nn.Conv2d(c_in, narrow, 1, bias=False)
            self.theta = nn.Conv2d(narrow, SUBSETS * c_out, 1, groups=SUBSETS, bias=False)
            self.phi = nn.Conv2d(narrow, SUBSETS * c_out, 1, groups=SUBSETS, bias=False)
            self.alpha = nn.Parameter(torch.zeros(SUBSETS))

    def attention(self, x: Tensor) -> Tensor:
        reduced = self.reduce(x)
        motion = F.pad(torch.tanh(reduced[:, :, 1:] - reduced[:, :, :-1]), (0, 0, 0, 1))
        count = min(self.segments, x.shape[2])
        sources = split_segments(self.theta(motion).unflatten(1, (SUBSETS, -1)), count)
        targets = split_segments(self.phi(motion).unflatten(1, (SUBSETS, -1)), count)
        scores = [
            theta.mT @ phi / math.sqrt(phi.shape[3]) for theta, phi in zip(sources, targets, strict=True)
        ]
        return join(scores, 2).softmax(-2)

    def forward(self, x: Tensor) -> Tensor:
        graph = (self.A + self.learned_graph if "B" in self.parts else self.A)[:, None]
        if "C" in self.parts:
            attention = self.attention(x)
            if self.fusion == "summed":
                attention = attention.sum(2, keepdim=True)
            graph = graph + self.alpha[:, None, None, None] * attention
        if self.fusion == "summed":
            graph = F.layer_norm(graph.mT, graph.shape[-1:]).mT
        return F.relu(self.convolve(x, graph) + self.shortcut(x))


class TMGM(nn.Module):
    def __init__(self, channels: int, stride: int) -> None:
        super().__init__()
        self.quarter, self.stride = channels // 4, stride
        self.reduce = nn.Conv2d(channels, channels, 1, bias=False)
        self.reduce_norm = nn.BatchNorm2d(3 * self.quarter)
        self.near = temporal_conv(self.quarter, self.quarter, 5, stride)
        self.far = temporal_conv(self.quarter, self.quarter, 5, stride, dilation=3)
        self.pool = nn.MaxPool2d((5, 1), (stride, 1), (2, 0))
        self.norm = nn.BatchNorm2d(channels)

    def forward(self, x: Tensor) -> Tensor:
        inner, direct = self.reduce(x).split([3 * self.quarter, self.quarter], 1)
        a, b, c = F.relu(self.reduce_norm(inner)).split(self.quarter, 1)
        return self.norm(
            torch.cat([self.near(a), self.far(b), self.pool(c), direct[:, :, :: self.stride]], 1)
        )


class Block(nn.Module):
    def __init__(self, spatial: nn.Module, temporal: nn.Module, shortcut: nn.Module | None) -> None:
        super().__init__()
        self.spatial, self.temporal, self.shortcut = spatial, temporal, shortcut

    def forward(self, x: Tensor) -> Tensor:
        y = self.temporal(self.spatial(x))
        return F.relu(y if self.shortcut is None else y + self.shortcut(x))


class ASTMNet(Baseline):
    """With `asgm_blocks=0, temporal="plain"` it is ST-GCN."""

    def __init__(
        self,
        skeleton: Skeleton,
        num_class: int,
        num_person: int,
        in_channels: int,
        widths: Sequence[int],
        reduction: int = 8,
        segments: int = 4,
        graph_parts: str = "ABC",
        graph_fusion: str = "segments",
        asgm_blocks: int | None = None,
        temporal: str = "tmgm",
    ) -> None:
        super().__init__()
        adjacency = physical_graph(skeleton.parents)
        self.input_norm = nn.BatchNorm1d(num_person * len(skeleton.parents) * in_channels)
        self.blocks = nn.Sequential()
        for i, (c_in, c_out, stride) in enumerate(block_shapes(in_channels, widths)):
            spatial = (
                ASGM(c_in, c_out, adjacency, reduction, segments, graph_parts, graph_fusion)
                if asgm_blocks is None or i < asgm_blocks
                else MaskedGraphConvolution(c_in, c_out, adjacency)
            )
            over_time = TMGM(c_out, stride) if temporal == "tmgm" else conv_norm(c_out, c_out, 9, stride)
            shortcut = nn.Identity() if stride == 1 else conv_norm(c_in, c_out, 1, stride)
            self.blocks.append(Block(spatial, over_time, shortcut if i > 0 else None))
        self.head = nn.Linear(widths[-1], num_class)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(pooled_clips(self.blocks(normalised_bodies(self.input_norm, x)), x.shape[4]))

    def convert(self, key: str, value: Tensor) -> dict[str, Tensor]:
        module, name = key.rsplit(".", 1)
        if name in ("reduce", "theta", "phi"):
            return {f"{key}.weight": value}
        if key.endswith("temporal.weight") and value.dim() == 4:
            return {f"{module}.near.weight": value[0], f"{module}.far.weight": value[1]}
        if key.endswith("spatial.weight"):
            return {f"{module}.conv.weight": value.transpose(0, 1)}
        if key.endswith(("temporal.weight", "shortcut.weight")):
            return {f"{module}.conv.weight": value}
        return {key: value}
