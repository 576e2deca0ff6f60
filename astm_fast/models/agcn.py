"""AGCN (Shi et al., 2019), and the checkpoints of its original implementation."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import nn

from astm_fast.models.graph import GraphLike
from astm_fast.models.network import block_shapes
from astm_fast.models.original import Entries, Loadable, Names, State, block_basics, convolution, renamed
from astm_fast.nn import AdaptiveGraphConv, Block, TemporalConv

AGCN_WIDTHS = (64,) * 4 + (128,) * 3 + (256,) * 3


def agcn_blocks(
    shapes: Sequence[tuple[int, int, int]],
    adjacency: np.ndarray,
    taps: int = 9,
    first_residual: bool = False,
    channel_attention: bool = False,
) -> nn.ModuleList:
    return nn.ModuleList(
        Block(
            AdaptiveGraphConv(before, width, adjacency),
            TemporalConv(width, stride, taps, bias=True),
            residual=first_residual or index > 0,
            channel_attention=channel_attention,
        )
        for index, (before, width, stride) in enumerate(shapes)
    )


class AGCN(Loadable):
    """One stream of 2s-AGCN. The shapes and the arguments up to `widths` are those of `ASTMNet`.

    Args:
        temporal_kernel: the taps of each convolution over frames, an odd number.

    Example:
        >>> AGCN(num_class=5, widths=(8, 16), temporal_kernel=5)(torch.randn(4, 3, 16, 25, 2)).shape
        torch.Size([4, 5])
    """

    _names = Names("2s-AGCN")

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
    ) -> None:
        options = {"temporal_kernel": temporal_kernel}
        super().__init__(
            graph, graph_args, num_point, num_class, num_person, in_channels, drop_out, widths, options
        )
        self.input_norm = self._new_input_norm(in_channels)
        self.blocks = agcn_blocks(block_shapes(in_channels, widths), self.adjacency, temporal_kernel)
        self._add_head()

    def _block_entries(self, block: State, index: int) -> Entries:
        yield "gcn1.PA", block["spatial.learned_graph"]
        for k in range(len(self.adjacency)):
            for side, letter in enumerate("ab"):
                embedding = block["spatial.embedding"][side, k], block["spatial.embedding_bias"][side, k]
                yield from convolution(f"gcn1.conv_{letter}.{k}", *embedding)
            yield from convolution(f"gcn1.conv_d.{k}", block["spatial.weight"][k], block["spatial.bias"][k])
        yield from block_basics(block, "gcn1")
        yield from renamed(block, "temporal", "tcn1.conv")
        yield from renamed(block, "temporal.norm", "tcn1.bn")
