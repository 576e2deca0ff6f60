"""A temporal convolutional network (TCN) on the whole pose. It has no graph, so a step costs little."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from astm_fast.backends.recording import noted
from astm_fast.models.chain import Chain, Output
from astm_fast.models.graph import GraphLike
from astm_fast.models.network import Network, block_shapes
from astm_fast.nn.layer import Layer, batch_norm, normal
from astm_fast.ops.activate import Value, add_relu
from astm_fast.ops.context import Context
from astm_fast.ops.temporal_conv import conv_norm
from astm_fast.ops.weights import by_tap

# A channel's change counts in full from about a quarter of its standard deviation on. The only value tried.
_CHANGE_GAIN = 4.0
# The share of input channels that a training clip loses. On validation clips, 0.1 scored the same.
_INPUT_DROP_OUT = 0.25


class ConvBlock(Layer):
    """`relu(norm(convolution over frames) + x)`, without the shortcut `x` where the width changes."""

    _products: ClassVar = {"weight": by_tap}
    _parts = ("norm",)

    def __init__(self, in_channels: int, out_channels: int, stride: int, taps: int) -> None:
        super().__init__(in_channels, out_channels)
        self.stride = stride
        # The norm undoes the scale, and small weights learn sooner. This is `nn.Conv1d`'s variance.
        self.weight = normal(out_channels, in_channels, taps, variance=1 / (3 * taps * in_channels))
        self.norm = batch_norm(out_channels)

    def _compute(self, x: Tensor, context: Context) -> Value:
        y = conv_norm(x, self.weight, None, self.norm, self.stride, context)
        return add_relu(y, x if self.in_channels == self.out_channels else None, context)


class PoseTCN(Network):
    """Convolutions over frames, whose channels are all joints' at once. The arguments are `ASTMNet`'s.

    Each normalised channel comes twice: as it is, and as its change from its mean over the clip, through a
    tanh, which lets a small movement count like a large one. The first block mixes these within a frame,
    and the others have 3 taps. Of the graph, only the number of joints is used.

    Example:
        >>> PoseTCN(num_class=5)(torch.randn(4, 3, 16, 25, 2)).shape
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
        drop_out: float = 0.2,
        *,
        widths: Sequence[int] = (128, 128, 192, 192),
    ) -> None:
        super().__init__(
            graph, graph_args, num_point, num_class, num_person, in_channels, drop_out, widths, {}
        )
        # With nothing to learn before it, the first block needs no gradient for its wide input.
        self.input_norm = self._new_input_norm(in_channels).requires_grad_(False)
        shapes = block_shapes(2 * self.num_point * in_channels, widths)
        self.blocks = nn.ModuleList(
            ConvBlock(*shape, taps=3 if index else 1) for index, shape in enumerate(shapes)
        )
        self._add_head()

    def _through_blocks(self, inputs: Sequence[Tensor], context: Context, chain: Chain) -> Output:
        poses = inputs[0].flatten(2)[:, :, None]
        x = torch.cat([poses, torch.tanh(_CHANGE_GAIN * (poses - poses.mean(1, keepdim=True)))], 3)
        if self.training:
            x = x * F.dropout(torch.ones_like(x[:, :1]), _INPUT_DROP_OUT)
        x = noted(context.backend, "poses_and_changes", context.take(x), x=inputs[0], scale=_CHANGE_GAIN)
        return chain(self.blocks, x, context)
