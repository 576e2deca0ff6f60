"""CTR-GCN and ST-GCN++, step by step as their papers give them, and with the names of their checkpoints."""

import re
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
    conv_bn,
    normalised_bodies,
    physical_graph,
    pooled_clips,
)

# From the library's names within a block to those here, where a tensor stays whole. The first match counts.
CTRGCN_NAMES = {
    "spatial.alpha": "gcn1.alpha",
    "spatial.shortcut.norm": "gcn1.down.1",
    "spatial.shortcut": "gcn1.down.0",
    "spatial.norm": "gcn1.bn",
    "shortcut.norm": "residual.bn",
    "shortcut": "residual.conv",
}
STGCNPP_NAMES = {ours: theirs.replace("gcn1", "gcn") for ours, theirs in CTRGCN_NAMES.items()} | {
    "spatial.learned_graph": "gcn.A",
    "spatial.": "gcn.conv.",
    "temporal.branch_norm": "tcn.transform.0",
    "temporal.merge_bias": "tcn.transform.2.bias",
    "temporal.merge": "tcn.transform.2.weight",
    "temporal.norm": "tcn.bn",
}


def narrowing(c_in: int, width: int) -> list[nn.Module]:
    return [nn.Conv2d(c_in, width, 1), nn.BatchNorm2d(width), nn.ReLU()]


def dilated(width: int, taps: int, stride: int, dilation: int, norm: bool) -> nn.Module:
    conv = nn.Conv2d(width, width, (taps, 1), (stride, 1), (taps // 2 * dilation, 0), (dilation, 1))
    return nn.Sequential(OrderedDict(conv=conv, bn=nn.BatchNorm2d(width) if norm else nn.Identity()))


def max_pool(stride: int) -> nn.Module:
    return nn.MaxPool2d((3, 1), (stride, 1), (1, 0))


def down(c_in: int, c_out: int) -> nn.Module:
    return nn.Identity() if c_in == c_out else nn.Sequential(*conv_bn(c_in, c_out, 1, 1).children())


def by_branch(value: Tensor, widths: Sequence[int], names: Sequence[str], kind: str) -> dict[str, Tensor]:
    """The first branches' channels, as far as `value` reaches. Each gets the whole of a count."""
    parts = value.split(list(widths[: len(names)])) if value.dim() else [value] * len(names)
    return {f"{name}.{kind}": part for name, part in zip(names, parts, strict=True)}


def renamed(name: str, table: dict[str, str]) -> str:
    ours = next(prefix for prefix in table if name.startswith(prefix))
    return table[ours] + name.removeprefix(ours)


class Unit(nn.Module):
    """Its first two children are its halves."""

    def __init__(self, shape: tuple[int, int, int], residual: bool, **halves: nn.Module) -> None:
        super().__init__()
        c_in, c_out, stride = shape
        for name, half in halves.items():
            self.add_module(name, half)
        self.residual: nn.Module | None = None
        if residual:
            self.residual = nn.Identity() if (c_in, stride) == (c_out, 1) else conv_bn(c_in, c_out, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        spatial, temporal, *_ = self.children()
        y = temporal(spatial(x))
        return F.relu(y if self.residual is None else y + self.residual(x))


class RefinedSubset(nn.Module):
    def __init__(self, c_in: int, c_out: int, depth: int) -> None:
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(c_in, depth, 1), nn.Conv2d(c_in, depth, 1)
        self.conv3, self.conv4 = nn.Conv2d(c_in, c_out, 1), nn.Conv2d(depth, c_out, 1)

    def forward(self, x: Tensor, shared: Tensor, alpha: Tensor) -> Tensor:
        """`shared` is `[target, source]`."""
        targets, sources = self.conv1(x).mean(2), self.conv2(x).mean(2)
        graph = shared + alpha * self.conv4(torch.tanh(targets[..., None] - sources[:, :, None]))
        return self.conv3(x) @ graph.mT


class RefinedConvolution(nn.Module):
    def __init__(self, c_in: int, c_out: int, depth: int, adjacency: Tensor, adaptive: bool) -> None:
        super().__init__()
        if adaptive:
            self.PA = nn.Parameter(adjacency.float())
        else:
            self.register_buffer("PA", adjacency, persistent=False)
        self.alpha = nn.Parameter(torch.zeros(1))
        self.convs = nn.ModuleList(RefinedSubset(c_in, c_out, depth) for _ in range(SUBSETS))
        self.down, self.bn = down(c_in, c_out), nn.BatchNorm2d(c_out)

    def forward(self, x: Tensor) -> Tensor:
        terms = [subset(x, self.PA[k], self.alpha) for k, subset in enumerate(self.convs)]
        return F.relu(self.bn(sum(terms[1:], terms[0])) + self.down(x))


class FourBranches(nn.Module):
    def __init__(self, channels: int, stride: int) -> None:
        super().__init__()
        width = channels // 4
        ends = [[dilated(width, 5, stride, dilation, norm=True)] for dilation in (1, 2)]
        ends.append([max_pool(stride), nn.BatchNorm2d(width)])
        self.branches = nn.ModuleList(nn.Sequential(*narrowing(channels, width), *end) for end in ends)
        self.branches.append(nn.Sequential(*conv_bn(channels, width, 1, stride).children()))

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([branch(x) for branch in self.branches], 1)


class CTRGCN(Baseline):
    def __init__(
        self,
        skeleton: Skeleton,
        num_class: int,
        num_person: int,
        in_channels: int,
        widths: Sequence[int],
        adaptive: bool = True,
        depths: Sequence[int] | None = None,
    ) -> None:
        super().__init__()
        self.widths, adjacency = widths, physical_graph(skeleton.parents)
        self.data_bn = nn.BatchNorm1d(num_person * len(skeleton.parents) * in_channels)
        for i, (c_in, c_out, stride) in enumerate(block_shapes(in_channels, widths)):
            depth = depths[i] if depths else c_in // 8 if c_in // 8 >= 4 else 8
            spatial = RefinedConvolution(c_in, c_out, depth, adjacency, adaptive)
            unit = Unit((c_in, c_out, stride), i > 0, gcn1=spatial, tcn1=FourBranches(c_out, stride))
            self.add_module(f"l{i + 1}", unit)
        self.fc = nn.Linear(widths[-1], num_class)

    def forward(self, x: Tensor) -> Tensor:
        bodies = normalised_bodies(self.data_bn, x)
        for child in self.children():
            if isinstance(child, Unit):
                bodies = child(bodies)
        return self.fc(pooled_clips(bodies, x.shape[4]))

    def convert(self, key: str, value: Tensor) -> dict[str, Tensor]:
        block = re.fullmatch(r"blocks\.(\d+)\.(.*)", key)
        if block is None:
            return {key.replace("input_norm", "data_bn").replace("head", "fc"): value}
        index = int(block[1])
        parts = self.convert_in_block(block[2], value, [self.widths[index] // 4] * 4)
        return {f"l{index + 1}.{name}": part for name, part in parts.items()}

    def convert_in_block(self, name: str, value: Tensor, widths: Sequence[int]) -> dict[str, Tensor]:
        kind = "bias" if name.endswith("bias") else "weight"
        branches = [f"tcn1.branches.{number}" for number in range(4)]
        if name == "spatial.learned_graph":
            return {"gcn1.PA": value.mT}
        if stacked := re.fullmatch(r"spatial\.(embedding|weight|bias|expand)(_bias)?", name):
            numbers = {"embedding": (1, 2), "expand": (4,)}.get(stacked[1], (3,))
            layers = zip(numbers, value if len(numbers) == 2 else [value], strict=True)
            return {f"gcn1.convs.{k}.conv{n}.{kind}": parts[k] for n, parts in layers for k in range(SUBSETS)}
        if name in ("temporal.reduce", "temporal.reduce_bias"):
            return by_branch(value, widths, [f"{branch}.0" for branch in branches], kind)
        if name in ("temporal.weight", "temporal.bias"):
            rows = value.flatten(0, 1) if kind == "weight" else value
            return by_branch(rows, widths, [f"{branch}.3.conv" for branch in branches[:2]], kind)
        if norm := re.fullmatch(r"temporal\.(reduce_)?norm\.(.*)", name):
            places = ("1", "1", "1") if norm[1] else ("3.bn", "3.bn", "4", "1")
            return by_branch(value, widths, [f"{branches[i]}.{at}" for i, at in enumerate(places)], norm[2])
        return {renamed(name, CTRGCN_NAMES): value}


class LearnedConvolution(nn.Module):
    def __init__(self, c_in: int, c_out: int, adjacency: Tensor) -> None:
        super().__init__()
        self.A = nn.Parameter(adjacency.float())
        self.conv = nn.Conv2d(c_in, SUBSETS * c_out, 1)
        self.down, self.bn = down(c_in, c_out), nn.BatchNorm2d(c_out)

    def forward(self, x: Tensor) -> Tensor:
        y = torch.einsum("bkctu,kuv->bctv", self.conv(x).unflatten(1, (SUBSETS, -1)), self.A)
        return F.relu(self.bn(y.contiguous()) + self.down(x))


def six_widths(channels: int) -> list[int]:
    return [channels - 5 * (channels // 6)] + [channels // 6] * 5


class SixBranches(nn.Module):
    def __init__(self, channels: int, stride: int) -> None:
        super().__init__()
        *widths, last = six_widths(channels)
        ends = [dilated(widths[i], 3, stride, i + 1, norm=False) for i in range(4)] + [max_pool(stride)]
        self.branches = nn.ModuleList(
            nn.Sequential(*narrowing(channels, width), end) for width, end in zip(widths, ends, strict=True)
        )
        self.branches.append(nn.Conv2d(channels, last, 1, (stride, 1)))
        self.transform = nn.Sequential(nn.BatchNorm2d(channels), nn.ReLU(), nn.Conv2d(channels, channels, 1))
        self.bn = nn.BatchNorm2d(channels)

    def forward(self, x: Tensor) -> Tensor:
        return self.bn(self.transform(torch.cat([branch(x) for branch in self.branches], 1)))


class STGCNpp(Baseline):
    def __init__(
        self, skeleton: Skeleton, num_class: int, num_person: int, in_channels: int, widths: Sequence[int]
    ) -> None:
        super().__init__()
        self.widths, adjacency = widths, physical_graph(skeleton.parents)
        self.data_bn = nn.BatchNorm1d(len(skeleton.parents) * in_channels)
        self.gcn = nn.Sequential()
        for i, (c_in, c_out, stride) in enumerate(block_shapes(in_channels, widths)):
            halves = {"gcn": LearnedConvolution(c_in, c_out, adjacency), "tcn": SixBranches(c_out, stride)}
            self.gcn.append(Unit((c_in, c_out, stride), i > 0, **halves))
        self.fc_cls = nn.Linear(widths[-1], num_class)

    def forward(self, x: Tensor) -> Tensor:
        people = x.permute(0, 4, 1, 2, 3).flatten(0, 1)[..., None]
        return self.fc_cls(pooled_clips(self.gcn(normalised_bodies(self.data_bn, people)), x.shape[4]))

    def convert(self, key: str, value: Tensor) -> dict[str, Tensor]:
        block = re.fullmatch(r"blocks\.(\d+)\.(.*)", key)
        if block is None:
            return {key.replace("input_norm", "data_bn").replace("head", "fc_cls"): value}
        parts = self.convert_in_block(block[2], value, six_widths(self.widths[int(block[1])]))
        return {f"gcn.{block[1]}.{name}": part for name, part in parts.items()}

    def convert_in_block(self, name: str, value: Tensor, widths: Sequence[int]) -> dict[str, Tensor]:
        branches = [f"tcn.branches.{number}" for number in range(6)]
        if name in ("temporal.reduce", "temporal.reduce_bias"):
            names = [*(f"{branch}.0" for branch in branches[:5]), branches[5]]
            return by_branch(value, widths, names, "bias" if name.endswith("bias") else "weight")
        if name == "temporal.bias":
            return by_branch(value, widths, [f"{branch}.3.conv" for branch in branches[:4]], "bias")
        if taps := re.fullmatch(r"temporal\.weight\.(\d)", name):
            return {f"{branches[int(taps[1])]}.3.conv.weight": value}
        if norm := re.fullmatch(r"temporal\.reduce_norm\.(.*)", name):
            return by_branch(value, widths, [f"{branch}.1" for branch in branches[:5]], norm[1])
        return {renamed(name, STGCNPP_NAMES): value}
