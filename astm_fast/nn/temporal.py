"""The temporal half of a block."""

from collections.abc import Sequence
from typing import ClassVar

from astm_fast.nn.layer import Layer, batch_norm, constant, normal
from astm_fast.ops.activate import Value
from astm_fast.ops.context import Context, checked_step
from astm_fast.ops.temporal_branches import branches_norm, describe_branches
from astm_fast.ops.temporal_conv import conv_norm
from astm_fast.ops.weights import by_tap


class Temporal(Layer):
    """From `(B, T, V, channels)` to `(B, ceil(T / stride), V, channels)`."""

    def __init__(self, channels: int, stride: int) -> None:
        super().__init__(channels, channels)
        self.stride = checked_step("stride", stride)


class TMGM(Temporal):
    """ASTM-Net's temporal module: the branches of `ops.temporal_branches`, all of one width, then BatchNorm.

    Args:
        channels: a multiple of the number of branches, which is `len(dilations) + 2`.
        stride: the frames from one output to the next.
        taps: of each convolution, an odd number.
        dilations: one for each convolution.
        pool: the frames of the max-pool's window, an odd number.
    """

    _products: ClassVar = {"reduce": by_tap, "weight": by_tap}
    _parts = "reduce_norm", "norm"

    def __init__(
        self, channels: int, stride: int = 1, taps: int = 5, dilations: Sequence[int] = (1, 3), pool: int = 5
    ) -> None:
        super().__init__(channels, stride)
        count = len(dilations) + 2
        if channels % count:
            raise ValueError(f"TMGM needs a width that is a multiple of {count}, not {channels}")
        width = channels // count
        self.reduce = normal(channels, channels, variance=2 / channels)
        self.reduce_norm = batch_norm(channels - width)
        self.weight = normal(len(dilations), width, width, taps, variance=2 / (taps * width))
        self.norm = batch_norm(channels)
        self.branches = describe_branches(channels, self.weight, dilations, pool)

    def _compute(self, x: Value, context: Context) -> Value:
        return branches_norm(
            x, self.reduce, self.reduce_norm, self.weight, self.norm, self.stride, context, self.branches
        )


class TemporalConv(Temporal):
    """The temporal module of ST-GCN and AGCN: a convolution over frames, then BatchNorm.

    Args:
        channels: of the input and of the result.
        stride: the frames from one output to the next.
        taps: an odd number.
        bias: whether the convolution has one.
        dilation: the frames from one tap to the next.
    """

    _products: ClassVar = {"weight": by_tap}
    _parts = ("norm",)

    def __init__(
        self, channels: int, stride: int = 1, taps: int = 9, bias: bool = False, dilation: int = 1
    ) -> None:
        super().__init__(channels, stride)
        if taps < 1 or taps % 2 == 0:
            raise ValueError(f"a temporal kernel needs an odd number of taps, not {taps}")
        self.dilation = checked_step("dilation", dilation)
        self.weight = normal(channels, channels, taps, variance=2 / (taps * channels))
        self.bias = constant(channels) if bias else None
        self.norm = batch_norm(channels)

    def _compute(self, x: Value, context: Context) -> Value:
        return conv_norm(x, self.weight, self.bias, self.norm, self.stride, context, dilation=self.dilation)
