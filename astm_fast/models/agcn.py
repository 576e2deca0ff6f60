"""AGCN (Shi et al., 2019), and the checkpoints of its original implementation."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from astm_fast.models.graph import GraphLike
from astm_fast.models.network import Network, block_shapes
from astm_fast.nn import AdaptiveGraphConv, Block, TemporalConv

AGCN_WIDTHS = (64,) * 4 + (128,) * 3 + (256,) * 3

# Our names within a block, and the original's. A name that ends in a dot is a prefix.
_ORIGINAL_NAMES = {
    "spatial.learned_graph": "gcn1.PA",
    "spatial.norm.": "gcn1.bn.",
    "spatial.shortcut.norm.": "gcn1.down.1.",
    "spatial.shortcut.": "gcn1.down.0.",
    "temporal.norm.": "tcn1.bn.",
    "temporal.": "tcn1.conv.",
    "shortcut.norm.": "residual.bn.",
    "shortcut.": "residual.conv.",
}
# Parameters that stack the original's convolutions, one for each subset.
_ORIGINAL_STACKS = {
    "spatial.embedding": ("ab", "weight"),
    "spatial.embedding_bias": ("ab", "bias"),
    "spatial.weight": ("d", "weight"),
    "spatial.bias": ("d", "bias"),
}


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


class AGCN(Network):
    """One stream of 2s-AGCN. The shapes and the arguments up to `widths` are those of `ASTMNet`.

    Args:
        temporal_kernel: the taps of each convolution over frames, an odd number.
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
    ) -> None:
        options = {"temporal_kernel": temporal_kernel}
        super().__init__(
            graph, graph_args, num_point, num_class, num_person, in_channels, drop_out, widths, options
        )
        self.input_norm = self._new_input_norm(in_channels)
        self.blocks = agcn_blocks(block_shapes(in_channels, widths), self.adjacency, temporal_kernel)
        self._add_head()

    def load_original(self, state_dict: Mapping[str, Tensor]) -> "AGCN":
        """Load a checkpoint of the original 2s-AGCN into this model, which must have the same sizes."""
        theirs = {key.removeprefix("module."): value for key, value in state_dict.items()}
        state = self.state_dict()
        for key, ours in state.items():
            names = list(self._original_names(key))
            if key.endswith("num_batches_tracked") and names[0] not in theirs:
                continue  # older versions of PyTorch did not count batches
            for name in names:
                if name not in theirs:
                    raise ValueError(
                        f"the checkpoint has no {name!r}: it is not of a 2s-AGCN like this model"
                    )
                if theirs[name].numel() * len(names) != ours.numel():
                    shapes = f"{tuple(theirs[name].shape)}, which does not fit {key!r}, {tuple(ours.shape)}"
                    raise ValueError(f"the checkpoint's {name!r} has shape {shapes}")
            state[key] = torch.stack([theirs.pop(name) for name in names]).reshape(ours.shape)
        if theirs:
            raise ValueError(
                f"the checkpoint has entries that this model lacks, such as {next(iter(theirs))!r}"
            )
        self.load_state_dict(state)
        return self

    def _original_names(self, key: str) -> Iterator[str]:
        if not key.startswith("blocks."):
            yield key.replace("input_norm.", "data_bn.").replace("head.", "fc.")
            return
        _, index, name = key.split(".", 2)
        block = f"l{int(index) + 1}"
        if name in _ORIGINAL_STACKS:
            letters, kind = _ORIGINAL_STACKS[name]
            yield from (
                f"{block}.gcn1.conv_{c}.{k}.{kind}" for c in letters for k in range(len(self.adjacency))
            )
        else:
            ours = next(prefix for prefix in _ORIGINAL_NAMES if name.startswith(prefix))
            yield f"{block}.{_ORIGINAL_NAMES[ours]}{name.removeprefix(ours)}"
