"""ASTM-Net (Wu et al., 2025), its ablations, and the ST-GCN baseline at the end of them."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from astm_fast.models.graph import GraphLike
from astm_fast.models.joint_head import JointHead
from astm_fast.models.network import Network, block_shapes
from astm_fast.nn import ASGM, TMGM, Block, MaskedGraphConv, TemporalConv

PAPER_WIDTHS = (64,) * 4 + (128,) * 3 + (256,) * 5


class ASTMNet(Network):
    """ASTM-Net, from clips `(N, C, T, V, M)` to logits `(N, num_class)`, with CTR-GCN's argument names.

    Each block mixes the joints along a graph that adapts to the clip's movement (`ASGM`), and then the frames
    at several ranges (`TMGM`). The classifier reads the mean over frames, joints and people.

    Args:
        num_class: the number of logits.
        num_point: V, which is only checked against the graph.
        num_person: M. An absent person is all zeros.
        graph: a layout or its name, a list of parents, an array `(K, V, V)`, or the dotted path of a class
            whose instance has such an array as `.A`.
        graph_args: the arguments of that class.
        in_channels: C.
        drop_out: the probability of dropout, on the pooled clip.
        widths: each block's channels, a multiple of 4. A block halves the frames where the width changes.
            By default the paper's twelve, from 64 to 256.
        reduction, segments, graph_parts, graph_fusion: as in `ASGM`.
        depth: in place of `widths`, this many blocks, which double the first width after each third.
        asgm_blocks: how many of the first blocks have ASGM. The rest have ST-GCN's graph convolution.
        temporal: "tmgm", or "plain" for a 9-tap convolution.
        pooling: "mean", the paper's; or "joints", a head that also reads each joint in each half of the clip,
            and learns in fewer steps.

    Example:
        >>> model = ASTMNet(num_class=10, graph="coco17", num_person=1, in_channels=2, widths=(16, 32))
        >>> model(torch.randn(4, 2, 16, 17, 1)).shape
        torch.Size([4, 10])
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
        widths: Sequence[int] = PAPER_WIDTHS,
        reduction: int = 8,
        segments: int = 4,
        depth: int | None = None,
        graph_parts: str = "ABC",
        graph_fusion: str = "segments",
        asgm_blocks: int | None = None,
        temporal: str = "tmgm",
        pooling: str = "mean",
    ) -> None:
        if depth is not None:
            if depth < 1:
                raise ValueError(f"depth must be 1 or more, not {depth}")
            widths = [widths[0] * 2 ** (3 * index // max(depth, 3)) for index in range(depth)]
        if temporal not in ("tmgm", "plain"):
            raise ValueError(f"temporal must be 'tmgm' or 'plain', not {temporal!r}")
        if pooling not in ("mean", "joints"):
            raise ValueError(f"pooling must be 'mean' or 'joints', not {pooling!r}")
        if asgm_blocks is not None and not 0 <= asgm_blocks <= len(widths):
            raise ValueError(f"asgm_blocks must be from 0 to {len(widths)}, not {asgm_blocks}")
        options: dict[str, Any] = {
            "reduction": reduction,
            "segments": segments,
            "graph_parts": graph_parts,
            "graph_fusion": graph_fusion,
        }
        config = options | {"asgm_blocks": asgm_blocks, "temporal": temporal, "pooling": pooling}
        super().__init__(
            graph, graph_args, num_point, num_class, num_person, in_channels, drop_out, widths, config
        )

        self.input_norm = self._new_input_norm(in_channels)
        self.blocks = nn.ModuleList()
        for index, (before, width, stride) in enumerate(block_shapes(in_channels, widths)):
            adaptive = asgm_blocks is None or index < asgm_blocks
            ends = before, width, self.adjacency
            spatial = ASGM(*ends, **options) if adaptive else MaskedGraphConv(*ends)
            frames = TMGM(width, stride) if temporal == "tmgm" else TemporalConv(width, stride)
            self.blocks.append(Block(spatial, frames, residual=index > 0))
        self._add_head()
        if pooling == "joints":
            self.head = JointHead(widths[-1], self.num_point, num_class)


class STGCN(ASTMNet):
    """ST-GCN as the baseline of ASTM-Net's ablations: a masked physical graph and a 9-tap convolution.

    The shapes and arguments are those of `ASTMNet`.

    Example:
        >>> STGCN(num_class=5, widths=(8, 16))(torch.randn(4, 3, 16, 25, 2)).shape
        torch.Size([4, 5])
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs = {"asgm_blocks": 0, "temporal": "plain", **kwargs}
        super().__init__(*args, **kwargs)
