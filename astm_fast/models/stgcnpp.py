"""ST-GCN++ (Duan et al., 2022), and the checkpoints of PYSKL and MMAction2."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from astm_fast.models.agcn import AGCN_WIDTHS
from astm_fast.models.bodies import to_bodies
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
from astm_fast.nn import Block, LearnedGraphConv, SixBranches


class STGCNpp(Loadable):
    """One stream of ST-GCN++. The shapes and arguments are those of `ASTMNet`; widths are at least 8.

    All people share one input norm. PYSKL's input `(N, M, T, V, C)` is ours after `permute(0, 4, 2, 3, 1)`.

    Example:
        >>> pyskl_input = torch.randn(4, 2, 16, 25, 3)
        >>> STGCNpp(num_class=5, widths=(8, 16))(pyskl_input.permute(0, 4, 2, 3, 1)).shape
        torch.Size([4, 5])
    """

    _names = Names(
        "ST-GCN++", "backbone.data_bn", ("cls_head.fc_cls", "cls_head.fc"), "backbone.gcn.{}", first_block=0
    )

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
    ) -> None:
        super().__init__(
            graph, graph_args, num_point, num_class, num_person, in_channels, drop_out, widths, {}
        )
        self.input_norm = nn.BatchNorm1d(self.num_point * in_channels)
        self.blocks = nn.ModuleList(
            Block(LearnedGraphConv(before, width, self.adjacency), SixBranches(width, stride), index > 0)
            for index, (before, width, stride) in enumerate(block_shapes(in_channels, widths))
        )
        self._add_head()

    def _to_bodies(self, x: Tensor) -> list[Tensor]:
        each_alone = x.movedim(4, 1).flatten(0, 1)[..., None]
        return [to_bodies(each_alone, self.input_norm)]

    def _block_entries(self, block: State, index: int) -> Entries:
        yield "gcn.A", block["spatial.learned_graph"]
        yield from convolution(
            "gcn.conv", block["spatial.weight"].flatten(0, 1), block["spatial.bias"].flatten()
        )
        yield from block_basics(block, "gcn")

        temporal: Any = self.blocks[index].temporal
        for number, channels in enumerate(branch_channels(temporal.branches.widths)):
            branch = f"tcn.branches.{number}"
            reduce = block["temporal.reduce"][channels], block["temporal.reduce_bias"][channels]
            yield from convolution(branch if number == 5 else f"{branch}.0", *reduce)
            if number < 5:
                yield from renamed(block, "temporal.reduce_norm", f"{branch}.1", channels)
            if number < 4:
                taps = block[f"temporal.weight.{number}"], block["temporal.bias"][channels]
                yield from convolution(f"{branch}.3.conv", *taps)
        yield from renamed(block, "temporal.branch_norm", "tcn.transform.0")
        yield from convolution("tcn.transform.2", block["temporal.merge"], block["temporal.merge_bias"])
        yield from renamed(block, "temporal.norm", "tcn.bn")
