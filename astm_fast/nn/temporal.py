"""The temporal half of a block."""

from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor, nn

from astm_fast.nn.layer import Layer, batch_norm, constant, normal
from astm_fast.ops.activate import Value, add_relu
from astm_fast.ops.context import Context, checked_step
from astm_fast.ops.temporal_branches import Weights, branches_norm, describe_branches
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

    Example:
        >>> TMGM(16, stride=2)(torch.randn(4, 30, 17, 16)).shape
        torch.Size([4, 15, 17, 16])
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

    Example:
        >>> TemporalConv(16, stride=2, taps=5)(torch.randn(4, 31, 17, 16)).shape
        torch.Size([4, 16, 17, 16])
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


class _BiasedBranches(Temporal):
    """The branches of `ops.temporal_branches` with a pool of 3 frames, where every convolution has a bias."""

    def __init__(
        self, channels: int, stride: int, weight: nn.Parameter | nn.ParameterList, dilations: Sequence[int]
    ) -> None:
        super().__init__(channels, stride)
        self.weight = weight
        self.branches = describe_branches(channels, self._taps(), dilations, pool=3)
        *convolutions, _, last = self.branches.widths
        self.reduce = normal(channels, channels, variance=2 / channels)
        self.reduce_bias = constant(channels)
        self.reduce_norm = batch_norm(channels - last)
        self.bias = constant(sum(convolutions))
        self.norm = batch_norm(channels)

    def _taps(self) -> Weights:
        return list(self.weight) if isinstance(self.weight, nn.ParameterList) else self.weight

    def _through_branches(self, x: Value, norm: nn.Module, context: Context) -> Value:
        *_, pooled, last = self.branches.widths

        def after_branches() -> Tensor:
            return torch.cat([self.bias, self.bias.new_zeros(pooled), self.reduce_bias[-last:]])

        reduce_bias = context.remember((self, "reduce bias"), lambda: self.reduce_bias[:-last])
        bias = context.remember((self, "bias"), after_branches)
        weights = self.reduce, self.reduce_norm, self._taps()
        return branches_norm(x, *weights, norm, self.stride, context, self.branches, reduce_bias, bias)


class FourBranches(_BiasedBranches):
    """CTR-GCN's temporal module: 5 taps at dilations 1 and 2, a max-pool and a 1x1 branch, then BatchNorm.

    Args:
        channels: a multiple of 4.
        stride: the frames from one output to the next.

    Example:
        >>> FourBranches(16)(torch.randn(4, 30, 17, 16)).shape
        torch.Size([4, 30, 17, 16])
    """

    _products: ClassVar = {"reduce": by_tap, "weight": by_tap}
    _parts = "reduce_norm", "norm"

    def __init__(self, channels: int, stride: int = 1) -> None:
        if channels < 4 or channels % 4:
            raise ValueError(f"four branches need a width that is a multiple of 4, not {channels}")
        width = channels // 4
        super().__init__(channels, stride, normal(2, width, width, 5, variance=2 / (5 * width)), (1, 2))

    def _compute(self, x: Value, context: Context) -> Value:
        return self._through_branches(x, self.norm, context)


class SixBranches(_BiasedBranches):
    """ST-GCN++'s temporal module: 3 taps at dilations 1 to 4, a max-pool and a 1x1 branch.

    A norm and a ReLU follow, then a 1x1 convolution that merges the branches, and BatchNorm.

    Args:
        channels: 6 or more. Each branch has a sixth, and the first also takes the remainder.
        stride: the frames from one output to the next.

    Example:
        >>> SixBranches(16, stride=2)(torch.randn(4, 30, 17, 16)).shape
        torch.Size([4, 15, 17, 16])
    """

    _products: ClassVar = {"reduce": by_tap, "merge": by_tap}
    _parts = "reduce_norm", "branch_norm", "norm"

    def __init__(self, channels: int, stride: int = 1) -> None:
        if channels < 6:
            raise ValueError(f"six branches need a width of 6 or more, not {channels}")
        sixth = channels // 6
        widths = channels - 5 * sixth, sixth, sixth, sixth
        weight = nn.ParameterList(normal(width, width, 3, variance=2 / (3 * width)) for width in widths)
        super().__init__(channels, stride, weight, (1, 2, 3, 4))
        self.branch_norm = batch_norm(channels)
        self.merge = normal(channels, channels, variance=2 / channels)
        self.merge_bias = constant(channels)

    def _compute(self, x: Value, context: Context) -> Value:
        y = add_relu(self._through_branches(x, self.branch_norm, context), None, context)
        return conv_norm(y, self.merge, self.merge_bias, self.norm, 1, context)
