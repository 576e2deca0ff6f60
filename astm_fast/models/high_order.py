"""EMS-AGCN and MB-AGCN (Al-Hakimi et al., 2025): AGCN on high-order features of raw coordinates."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from astm_fast.bindings.streams import stream_channels
from astm_fast.layouts import Layout
from astm_fast.models.agcn import AGCN, AGCN_WIDTHS, agcn_blocks
from astm_fast.models.bodies import to_bodies
from astm_fast.models.chain import Chain, Output, side_by_side, through
from astm_fast.models.graph import GraphLike
from astm_fast.models.network import Model, Network, block_shapes
from astm_fast.nn import Graphs, SqueezeExcite
from astm_fast.nn.layer import any_parameter
from astm_fast.ops.context import Context, start_context
from astm_fast.ops.high_order_features import high_order_features

FUSIONS = ("concat", "adaptive", "concat_se")


def _channels(model: Model, streams: Sequence[str], scored: bool) -> list[int]:
    dims = model.in_channels - scored
    if dims not in (2, 3):
        raise ValueError(
            f"expected 2 or 3 coordinates, but in_channels is {model.in_channels} and scored {scored}"
        )
    return [stream_channels(stream, dims, scored) for stream in streams]


def _layout(model: Model) -> Layout:
    if model.layout is None:
        raise ValueError(
            "high-order features need the joints' parents: pass a layout or a list of parents as graph"
        )
    return model.layout


class EMSAGCN(Model):
    """One AGCN for each stream, with their logits summed with `weights`.

    The shapes and the arguments up to `temporal_kernel` are those of `AGCN`. The input is raw coordinates,
    NaN where missing.

    Args:
        streams: each member's input, as `ops.high_order_features` names it.
        weights: one for each stream.
        scored: whether the input's last channel is a confidence.

    Example:
        >>> model = EMSAGCN(num_class=5, widths=(8, 16))
        >>> len(model.members), model(torch.randn(4, 3, 16, 25, 2)).shape
        (3, torch.Size([4, 5]))
    """

    def __init__(
        self,
        num_class: int = 60,
        num_point: int | None = None,
        num_person: int = 2,
        graph: GraphLike = "ntu25",
        graph_args: Mapping[str, Any] | None = None,
        in_channels: int = 3,
        drop_out: float = 0.0,
        *,
        widths: Sequence[int] = AGCN_WIDTHS,
        temporal_kernel: int = 9,
        streams: Sequence[str] = ("joint9", "bone9", "motion9"),
        weights: Sequence[float] = (1.0, 1.0, 0.5),
        scored: bool = False,
    ) -> None:
        if isinstance(streams, str) or not streams or len(streams) != len(weights):
            raise ValueError(
                f"expected a list of streams and a weight for each, not {streams!r} and {weights!r}"
            )
        options = {"temporal_kernel": temporal_kernel, "streams": list(streams), "weights": list(weights)}
        options["scored"] = scored
        super().__init__(
            graph, graph_args, num_point, num_class, num_person, in_channels, drop_out, widths, options
        )
        self.members = nn.ModuleList(
            AGCN(
                num_class,
                None,
                num_person,
                _layout(self),
                None,
                channels,
                drop_out,
                widths=widths,
                temporal_kernel=temporal_kernel,
            )
            for channels in _channels(self, streams, scored)
        )

    def _each(self, x: Tensor) -> list[tuple[Any, Tensor]]:
        self._check(x)
        start_context(x, any_parameter(self, x))
        return [
            (member, high_order_features(x, _layout(self), stream, scored=self.config["scored"]))
            for member, stream in zip(self.members, self.config["streams"], strict=True)
        ]

    def forward(self, x: Tensor) -> Tensor:
        pairs = zip(self._each(x), self.config["weights"], strict=True)
        return torch.stack([weight * member(features) for (member, features), weight in pairs]).sum(0)

    def forward_features(self, x: Tensor) -> Tensor:
        return torch.cat([member.forward_features(features) for member, features in self._each(x)], -1)

    def embed(self, x: Tensor) -> Tensor:
        return torch.cat([member.embed(features) for member, features in self._each(x)], 1)

    def graphs(self, x: Tensor) -> list[Graphs]:
        return [graphs for member, features in self._each(x) for graphs in member.graphs(features)]


class Branch(nn.Module):
    """One of MB-AGCN's two inputs, up to the fusion."""

    def __init__(self, input_norm: nn.BatchNorm1d, blocks: nn.ModuleList) -> None:
        super().__init__()
        self.input_norm, self.blocks = input_norm, blocks


class MBAGCN(Network):
    """A branch for each of two streams, a fusion, and shared blocks with a Channel Attention Residual.

    The shapes and the arguments up to `temporal_kernel` are those of `AGCN`. The leading blocks of equal
    width are the branches. The input is raw coordinates, NaN where missing.

    Args:
        streams: the two branches' inputs, as `ops.high_order_features` names them.
        fusion: "concat"; or with squeeze-and-excitation, "adaptive" before it and "concat_se" after it.
        channel_attention: whether the shared blocks' shortcuts go through squeeze-and-excitation.
        scored: whether the input's last channel is a confidence.
        precomputed: whether the input is the two streams, stacked. `in_channels` still counts the raw ones.

    Example:
        >>> MBAGCN(num_class=5, widths=(8, 16), fusion="adaptive")(torch.randn(4, 3, 16, 25, 2)).shape
        torch.Size([4, 5])
    """

    def __init__(
        self,
        num_class: int = 60,
        num_point: int | None = None,
        num_person: int = 2,
        graph: GraphLike = "ntu25",
        graph_args: Mapping[str, Any] | None = None,
        in_channels: int = 3,
        drop_out: float = 0.0,
        *,
        widths: Sequence[int] = AGCN_WIDTHS,
        temporal_kernel: int = 9,
        streams: Sequence[str] = ("joint9", "bone6"),
        fusion: str = "concat",
        channel_attention: bool = True,
        scored: bool = False,
        precomputed: bool = False,
    ) -> None:
        if isinstance(streams, str) or len(streams) != 2:
            raise ValueError(f"MB-AGCN takes a list of two streams, not {streams!r}")
        if fusion not in FUSIONS:
            raise ValueError(f"fusion must be one of {', '.join(FUSIONS)}, not {fusion!r}")
        options = {"temporal_kernel": temporal_kernel, "streams": list(streams), "fusion": fusion}
        options |= {"channel_attention": channel_attention, "scored": scored, "precomputed": precomputed}
        super().__init__(
            graph, graph_args, num_point, num_class, num_person, in_channels, drop_out, widths, options
        )
        if len(set(widths)) == 1:
            raise ValueError(
                f"MB-AGCN fuses its branches where the width first changes, but widths is {widths}"
            )
        self.channels = _channels(self, streams, scored)
        if precomputed:
            self.in_channels = sum(self.channels)
        else:
            _layout(self)

        width = widths[0]
        depth = next(index for index, other in enumerate(widths) if other != width)
        self.branches = nn.ModuleList(
            Branch(
                self._new_input_norm(n),
                agcn_blocks(block_shapes(n, widths[:depth]), self.adjacency, temporal_kernel),
            )
            for n in self.channels
        )
        gated = {"concat": [], "adaptive": [width, width], "concat_se": [2 * width]}[fusion]
        self.fusion = nn.ModuleList(SqueezeExcite(channels) for channels in gated)
        shapes = [(2 * width, widths[depth], 2), *block_shapes(width, widths[depth:])[1:]]
        self.blocks = agcn_blocks(shapes, self.adjacency, temporal_kernel, True, channel_attention)
        self._add_head()

    def _features(self, x: Tensor) -> Tensor:
        if self.config["precomputed"]:
            return x
        return high_order_features(x, _layout(self), self.config["streams"], scored=self.config["scored"])

    def _input_norms(self) -> list[nn.Module]:
        branches: Any = self.branches
        return [branch.input_norm for branch in branches]

    def _chains(self) -> list[nn.ModuleList]:
        branches: Any = self.branches
        return [*(branch.blocks for branch in branches), self.fusion, self.blocks]

    def _to_bodies(self, x: Tensor) -> list[Tensor]:
        parts: Any = zip(x.split(self.channels, 1), self.branches, strict=True)
        return [to_bodies(part, branch.input_norm) for part, branch in parts]

    def _through_blocks(self, inputs: Sequence[Tensor], context: Context, chain: Chain) -> Output:
        branches: Any = self.branches
        outputs = [chain(branch.blocks, x, context) for x, branch in zip(inputs, branches, strict=True)]
        if self.config["fusion"] == "adaptive":
            outputs = [through([gate], *output) for output, gate in zip(outputs, self.fusion, strict=True)]
        output = side_by_side(outputs)
        if self.config["fusion"] == "concat_se":
            output = through(self.fusion, *output)
        return chain(self.blocks, *output)
