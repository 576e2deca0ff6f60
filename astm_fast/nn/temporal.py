"""The temporal half of a block."""

from typing import ClassVar

from astm_fast.nn.layer import Layer, batch_norm, checked_stride, constant, normal
from astm_fast.ops.activate import Value
from astm_fast.ops.context import Context
from astm_fast.ops.temporal_branches import branches_norm
from astm_fast.ops.temporal_conv import conv_norm
from astm_fast.ops.weights import by_tap

_TMGM_TAPS = 5


class Temporal(Layer):
    """From `(B, T, V, channels)` to `(B, ceil(T / stride), V, channels)`."""

    def __init__(self, channels: int, stride: int) -> None:
        super().__init__(channels, channels)
        self.stride = checked_stride(stride)


class TMGM(Temporal):
    """ASTM-Net's temporal module: the four branches of `ops.temporal_branches`, then BatchNorm."""

    _products: ClassVar = {"reduce": by_tap, "weight": by_tap}
    _parts = "reduce_norm", "norm"

    def __init__(self, channels: int, stride: int = 1) -> None:
        super().__init__(channels, stride)
        if channels % 4:
            raise ValueError(f"TMGM needs a width that is a multiple of 4, not {channels}")
        q = channels // 4
        self.reduce = normal(channels, channels, variance=2 / channels)
        self.reduce_norm = batch_norm(3 * q)
        self.weight = normal(2, q, q, _TMGM_TAPS, variance=2 / (_TMGM_TAPS * q))
        self.norm = batch_norm(channels)

    def _compute(self, x: Value, context: Context) -> Value:
        return branches_norm(x, self.reduce, self.reduce_norm, self.weight, self.norm, self.stride, context)


class TemporalConv(Temporal):
    """The temporal module of ST-GCN and AGCN: a convolution over frames, then BatchNorm."""

    _products: ClassVar = {"weight": by_tap}
    _parts = ("norm",)

    def __init__(self, channels: int, stride: int = 1, taps: int = 9, bias: bool = False) -> None:
        super().__init__(channels, stride)
        if taps < 1 or taps % 2 == 0:
            raise ValueError(f"a temporal kernel needs an odd number of taps, not {taps}")
        self.weight = normal(channels, channels, taps, variance=2 / (taps * channels))
        self.bias = constant(channels) if bias else None
        self.norm = batch_norm(channels)

    def _compute(self, x: Value, context: Context) -> Value:
        return conv_norm(x, self.weight, self.bias, self.norm, self.stride, context)
