"""What a shortcut may pass through."""

from typing import ClassVar

from torch import Tensor, nn

from astm_fast.nn.layer import Layer, batch_norm, constant, normal
from astm_fast.ops.activate import Value, materialize
from astm_fast.ops.context import Context, checked_step
from astm_fast.ops.hooks import is_untouched
from astm_fast.ops.squeeze_excite import has_kernel, squeeze_excite
from astm_fast.ops.temporal_conv import conv_norm
from astm_fast.ops.weights import by_tap


class Projection(Layer):
    """A strided 1x1 convolution and BatchNorm.

    It takes `(B, T, V, in_channels)` to `(B, ceil(T / stride), V, out_channels)`.

    Example:
        >>> Projection(16, 32, stride=2)(torch.randn(4, 30, 17, 16)).shape
        torch.Size([4, 15, 17, 32])
    """

    _products: ClassVar = {"weight": by_tap}
    _parts = ("norm",)

    def __init__(self, in_channels: int, out_channels: int, stride: int = 1, bias: bool = False) -> None:
        super().__init__(in_channels, out_channels)
        self.stride = checked_step("stride", stride)
        self.weight = normal(out_channels, in_channels, variance=2 / in_channels)
        self.bias = constant(out_channels) if bias else None
        self.norm: nn.Module = batch_norm(out_channels)

    def _compute(self, x: Tensor, context: Context) -> Value:
        return conv_norm(x, self.weight, self.bias, self.norm, self.stride, context, shortcut=True)


def is_closed_projection(
    module: nn.Module, in_channels: int | None, out_channels: int | None, stride: int
) -> bool:
    if not (isinstance(module, Projection) and module._is_closed()):
        return False
    return (module.in_channels, module.out_channels, module.stride) == (in_channels, out_channels, stride)


class SqueezeExcite(Layer):
    """Scales each body's channels by a gate that is computed from their means. It keeps the shape.

    Args:
        channels: C, of the input `(B, T, V, C)`.
        reduction: how many times narrower the gate's hidden layer is.

    Example:
        >>> SqueezeExcite(32)(torch.randn(4, 30, 17, 32)).shape
        torch.Size([4, 30, 17, 32])
    """

    _parts = "squeeze", "excite"

    def __init__(self, channels: int, reduction: int = 16) -> None:
        super().__init__(channels, channels)
        hidden = max(channels // reduction, 1)
        self.squeeze, self.excite = nn.Linear(channels, hidden), nn.Linear(hidden, channels)

    def _is_closed(self) -> bool:
        linear = all(type(part) is nn.Linear and is_untouched(part) for part in (self.squeeze, self.excite))
        return linear and self._runs_our_code()

    def _compute(self, x: Value, context: Context) -> Tensor:
        if has_kernel(context) and self._is_closed():
            return squeeze_excite(x, self.squeeze, self.excite, context)
        x = materialize(x, context)
        gate = self.excite(self.squeeze(context.present_only(x.mean((1, 2)))).relu()).sigmoid()
        return x * context.present_only(gate).to(x.dtype)[:, None, None]
