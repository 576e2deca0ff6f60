"""CTR-GCN (Chen et al., 2021), and the checkpoints of its original implementation."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from astm_fast.models.agcn import AGCN_WIDTHS
from astm_fast.models.graph import GraphLike
from astm_fast.models.network import block_shapes
from astm_fast.models.original import (
    Entries,
    Loadable,
    Names,
    State,
    block_basics,
    branch_channels,
    convolution,
    renamed,
)
from astm_fast.nn import Block, ChannelGraphConv, FourBranches, Projection

# The tensors of a spatial module whose third axis is the embeddings' depth.
_WITH_DEPTH = "embedding", "embedding_bias", "expand"


class CTRGCN(Loadable):
    """One stream of CTR-GCN, which refines the graph for each body and channel.

    It takes the original's arguments. The shapes, and the arguments that it shares, are those of `ASTMNet`.

    Args:
        adaptive: whether the graph that all bodies share is learned.
        depths: that of each block's embeddings, in place of the default of `ChannelGraphConv`.
            `load_original` takes them from the checkpoint.

    Methods:
        load_original(state_dict, head=True): load a checkpoint of the authors' code, or its file, into a
            model of the same sizes. `STGCNpp` and `AGCN` have this too.

    Example:
        >>> CTRGCN(num_class=5, widths=(8, 16))(torch.randn(4, 3, 16, 25, 2)).shape
        torch.Size([4, 5])
    """

    _names = Names("CTR-GCN")

    def __init__(
        self,
        num_class: int = 60,
        num_point: int | None = None,
        num_person: int = 2,
        graph: GraphLike = "ntu25",
        graph_args: Mapping[str, Any] | None = None,
        in_channels: int = 3,
        drop_out: float = 0.0,
        adaptive: bool = True,
        *,
        widths: Sequence[int] = AGCN_WIDTHS,
        depths: Sequence[int] | None = None,
    ) -> None:
        if depths is not None and len(depths) != len(widths):
            raise ValueError(f"expected a depth for each of {len(widths)} blocks, not {list(depths)}")
        options = {"adaptive": adaptive, "depths": None if depths is None else list(depths)}
        super().__init__(
            graph, graph_args, num_point, num_class, num_person, in_channels, drop_out, widths, options
        )
        self.input_norm = self._new_input_norm(in_channels)
        self.blocks = nn.ModuleList()
        for index, (before, width, stride) in enumerate(block_shapes(in_channels, widths)):
            depth = None if depths is None else depths[index]
            spatial = ChannelGraphConv(before, width, self.adjacency, depth, adaptive)
            self.blocks.append(Block(spatial, FourBranches(width, stride), residual=index > 0))
        self._add_head()
        self._draw_as_the_original()

    def _draw_as_the_original(self) -> None:
        """Its weights have a variance of 2 over a layer's outputs, where our modules go by the inputs."""
        for part in self.modules():
            if isinstance(part, ChannelGraphConv | Projection | nn.Linear):
                nn.init.normal_(part.weight, std=(2 / part.weight.shape[-2]) ** 0.5)
            elif isinstance(part, FourBranches):  # each branch is a layer of its own there
                nn.init.normal_(part.reduce, std=(2 / (len(part.reduce) // 4)) ** 0.5)

    def _block_entries(self, block: State, index: int) -> Entries:
        if "spatial.learned_graph" in block:
            yield "gcn1.PA", block["spatial.learned_graph"].mT
        yield "gcn1.alpha", block["spatial.alpha"]
        for k in range(len(self.adjacency)):
            subset = f"gcn1.convs.{k}"
            for side, name in enumerate(("conv1", "conv2")):
                embedding = block["spatial.embedding"][side, k], block["spatial.embedding_bias"][side, k]
                yield from convolution(f"{subset}.{name}", *embedding)
            yield from convolution(f"{subset}.conv3", block["spatial.weight"][k], block["spatial.bias"][k])
            expand = block["spatial.expand"][k], block["spatial.expand_bias"][k]
            yield from convolution(f"{subset}.conv4", *expand)
        yield from block_basics(block, "gcn1")

        last_norms = "3.bn", "3.bn", "4", "1"
        for number, channels in enumerate(branch_channels([self.config["widths"][index] // 4] * 4)):
            branch = f"tcn1.branches.{number}"
            reduce = block["temporal.reduce"][channels], block["temporal.reduce_bias"][channels]
            yield from convolution(f"{branch}.0", *reduce)
            if number < 3:
                yield from renamed(block, "temporal.reduce_norm", f"{branch}.1", channels)
            if number < 2:
                taps = block["temporal.weight"][number], block["temporal.bias"][channels]
                yield from convolution(f"{branch}.3.conv", *taps)
            yield from renamed(block, "temporal.norm", f"{branch}.{last_norms[number]}", channels)

    def _state_to_fill(self, theirs: State) -> State:
        """The original has other depths than ours for some narrow inputs, and then the checkpoint decides."""
        state = super()._state_to_fill(theirs)
        for index in range(len(self.blocks)):
            bias = theirs.get(f"l{index + 1}.gcn1.convs.0.conv1.bias")
            if bias is None or bias.numel() == 0:
                continue
            for name in _WITH_DEPTH:
                key = f"blocks.{index}.spatial.{name}"
                shape = list(state[key].shape)
                shape[2] = bias.numel()
                state[key] = state[key].new_empty(shape)
        return state

    def _resize_for(self, state: State) -> None:
        for key, parameter in self.named_parameters():
            if parameter.shape != state[key].shape:
                parameter.data, parameter.grad = state[key], None
                expands = [state[f"blocks.{index}.spatial.expand"] for index in range(len(self.blocks))]
                self.config["depths"] = [expand.shape[2] for expand in expands]
