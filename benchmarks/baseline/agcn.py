"""AGCN and the two models built on it. AGCN's parameters have the names that 2s-AGCN's checkpoints use."""

import itertools
import re
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.baseline.common import (
    SUBSETS,
    Baseline,
    Skeleton,
    block_shapes,
    conv_bn,
    normalised_bodies,
    physical_graph,
    pooled_clips,
)
from benchmarks.baseline.features import high_order_features, stream_channels

# From the library's names to those here, in this order.
RENAMED = {
    "input_norm": "data_bn",
    "head": "fc",
    "spatial.learned_graph": "gcn1.PA",
    "spatial.shortcut.norm": "gcn1.down.1",
    "spatial.shortcut": "gcn1.down.0",
    "spatial.norm": "gcn1.bn",
    "temporal.norm": "tcn1.bn",
    "temporal": "tcn1.conv",
    "shortcut.norm": "residual.bn",
    "shortcut": "residual.conv",
}


class SqueezeExcite(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.squeeze = nn.Linear(channels, max(channels // 16, 1))
        self.excite = nn.Linear(self.squeeze.out_features, channels)

    def forward(self, x: Tensor) -> Tensor:
        return x * torch.sigmoid(self.excite(F.relu(self.squeeze(x.mean((2, 3))))))[:, :, None, None]


class AdaptiveConvolution(nn.Module):
    A: Tensor

    def __init__(self, c_in: int, c_out: int, adjacency: Tensor) -> None:
        super().__init__()
        self.register_buffer("A", adjacency, persistent=False)
        self.PA = nn.Parameter(torch.full(adjacency.shape, 1e-6))
        self.conv_a, self.conv_b, self.conv_d = (
            nn.ModuleList(nn.Conv2d(c_in, width, 1) for _ in range(SUBSETS))
            for width in (c_out // 4, c_out // 4, c_out)
        )
        self.bn = nn.BatchNorm2d(c_out)
        self.down = nn.Identity() if c_in == c_out else nn.Sequential(*conv_bn(c_in, c_out, 1, 1).children())

    def forward(self, x: Tensor) -> Tensor:
        rows, terms = x.flatten(1, 2), []
        for static, theta, phi, weight in zip(
            self.A + self.PA, self.conv_a, self.conv_b, self.conv_d, strict=True
        ):
            source, target = theta(x).flatten(1, 2), phi(x).flatten(1, 2)
            graph = static + torch.softmax(source.mT @ target / source.shape[1], 1)
            terms.append(weight((rows @ graph).view(x.shape)))
        return F.relu(self.bn(sum(terms[1:], terms[0])) + self.down(x))


class Unit(nn.Module):
    def __init__(
        self,
        shape: tuple[int, int, int],
        adjacency: Tensor,
        taps: int,
        residual: bool,
        attention: bool = False,
    ) -> None:
        super().__init__()
        c_in, c_out, stride = shape
        self.gcn1 = AdaptiveConvolution(c_in, c_out, adjacency)
        self.tcn1 = conv_bn(c_out, c_out, taps, stride)
        self.residual: nn.Module | None = None
        if residual:
            self.residual = nn.Identity() if (c_in, stride) == (c_out, 1) else conv_bn(c_in, c_out, 1, stride)
        self.attention = SqueezeExcite(c_out) if attention else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        y = self.tcn1(self.gcn1(x))
        return F.relu(y if self.residual is None else y + self.attention(self.residual(x)))


class Stack(Baseline):
    """Units named `l1`, `l2` and so on."""

    def add_units(self, units: Sequence[Unit]) -> None:
        for number, unit in enumerate(units, 1):
            self.add_module(f"l{number}", unit)

    def through_units(self, x: Tensor) -> Tensor:
        for child in self.children():
            if isinstance(child, Unit):
                x = child(x)
        return x

    def convert(self, key: str, value: Tensor) -> dict[str, Tensor]:
        key = re.sub(r"blocks\.(\d+)", lambda match: f"l{int(match[1]) + 1}", key)
        if stacked := re.fullmatch(r"(.*)spatial\.(embedding|embedding_bias|weight|bias)", key):
            kind = "bias" if key.endswith("bias") else "weight"
            layers = zip("ab", value, strict=True) if "embedding" in key else [("d", value)]
            return {
                f"{stacked[1]}gcn1.conv_{letter}.{k}.{kind}": part
                for letter, parts in layers
                for k, part in enumerate(parts)
            }
        for theirs, ours in RENAMED.items():
            key = key.replace(theirs, ours)
        return {key: value}


class Branch(Stack):
    """An input norm and units: from clips to bodies."""

    def __init__(
        self, skeleton: Skeleton, people: int, channels: int, widths: Sequence[int], taps: int
    ) -> None:
        super().__init__()
        adjacency, shapes = physical_graph(skeleton.parents), block_shapes(channels, widths)
        self.data_bn = nn.BatchNorm1d(people * len(skeleton.parents) * channels)
        self.add_units([Unit(shape, adjacency, taps, residual=i > 0) for i, shape in enumerate(shapes)])

    def forward(self, x: Tensor) -> Tensor:
        return self.through_units(normalised_bodies(self.data_bn, x))


class AGCN(Branch):
    def __init__(
        self,
        skeleton: Skeleton,
        num_class: int,
        num_person: int,
        in_channels: int,
        widths: Sequence[int],
        temporal_kernel: int = 9,
    ) -> None:
        super().__init__(skeleton, num_person, in_channels, widths, temporal_kernel)
        self.fc = nn.Linear(widths[-1], num_class)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc(pooled_clips(super().forward(x), x.shape[4]))


class EMSAGCN(Stack):
    def __init__(
        self,
        skeleton: Skeleton,
        num_class: int,
        num_person: int,
        in_channels: int,
        widths: Sequence[int],
        temporal_kernel: int = 9,
        streams: Sequence[str] = ("joint9", "bone9", "motion9"),
        weights: Sequence[float] = (1.0, 1.0, 0.5),
        scored: bool = False,
    ) -> None:
        super().__init__()
        self.skeleton, self.streams, self.weights, self.scored = skeleton, streams, weights, scored
        channels = [stream_channels(stream, in_channels - scored, scored) for stream in streams]
        self.members = nn.ModuleList(
            AGCN(skeleton, num_class, num_person, count, widths, temporal_kernel) for count in channels
        )

    def forward(self, x: Tensor) -> Tensor:
        scores = [
            weight * member(high_order_features(x, self.skeleton, [stream], self.scored))
            for member, stream, weight in zip(self.members, self.streams, self.weights, strict=True)
        ]
        return torch.stack(scores).sum(0)


class MBAGCN(Stack):
    def __init__(
        self,
        skeleton: Skeleton,
        num_class: int,
        num_person: int,
        in_channels: int,
        widths: Sequence[int],
        temporal_kernel: int = 9,
        streams: Sequence[str] = ("joint9", "bone6"),
        fusion: str = "concat",
        channel_attention: bool = True,
        scored: bool = False,
    ) -> None:
        super().__init__()
        self.skeleton, self.streams, self.kind, self.scored = skeleton, streams, fusion, scored
        narrow = list(itertools.takewhile(lambda width: width == widths[0], widths))
        channels = [stream_channels(stream, in_channels - scored, scored) for stream in streams]
        self.branches = nn.ModuleList(
            Branch(skeleton, num_person, count, narrow, temporal_kernel) for count in channels
        )
        self.fusion = nn.ModuleList()
        if fusion == "adaptive":
            self.fusion.extend([SqueezeExcite(widths[0]), SqueezeExcite(widths[0])])
        elif fusion == "concat_se":
            self.fusion.append(SqueezeExcite(2 * widths[0]))
        first, *rest = block_shapes(2 * widths[0], widths[len(narrow) :])
        adjacency, shapes = physical_graph(skeleton.parents), [(*first[:2], 2), *rest]
        self.add_units([Unit(shape, adjacency, temporal_kernel, True, channel_attention) for shape in shapes])
        self.fc = nn.Linear(widths[-1], num_class)

    def forward(self, x: Tensor) -> Tensor:
        halves = [
            branch(high_order_features(x, self.skeleton, [stream], self.scored))
            for branch, stream in zip(self.branches, self.streams, strict=True)
        ]
        if self.kind == "adaptive":
            halves = [gate(half) for gate, half in zip(self.fusion, halves, strict=True)]
        fused = torch.cat(halves, 1)
        if self.kind == "concat_se":
            fused = self.fusion[0](fused)
        return self.fc(pooled_clips(self.through_units(fused), x.shape[4]))
