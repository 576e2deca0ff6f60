"""The base of the fused modules."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from astm_fast.ops.activate import Value, materialize
from astm_fast.ops.context import Context, check_shapes, start_context
from astm_fast.ops.weights import Arrangement

_LEAVES = (nn.BatchNorm1d, nn.SyncBatchNorm, nn.Linear)


class Layer(nn.Module):
    """A module that works alone, `layer(x)`, and inside a model, `layer(x, run)`.

    Inside a model its result may still wait for its norm, which the next kernel then applies.
    """

    # The names of the parameters that enter a kernel's products, and how each is arranged for that.
    products: ClassVar[dict[str, Arrangement]] = {}

    def __init__(self, in_channels: int, out_channels: int, joints: int | None = None) -> None:
        super().__init__()
        self.in_channels, self.out_channels, self.joints = in_channels, out_channels, joints

    def compute(self, x: Any, context: Context, *extra: Any) -> Value:
        raise NotImplementedError

    def forward(self, x: Value, context: Context | None = None, *extra: Any) -> Any:
        if context is None:
            assert not isinstance(x, tuple)
            check_shapes(x=(x, f"B T {self.joints or 'V'} {self.in_channels}"))
            # The replicas of `nn.DataParallel` have weights, but no `parameters()`.
            weight: Any = next(module.weight for module in self.modules() if hasattr(module, "weight"))
            context = start_context(x, weight, x.shape[2])
            if is_watched(self):
                context = Context(context.backend, context.dtype, watched=True)
        elif not context.watched:
            return self.compute(x, context, *extra)
        return materialize(self.compute(context.take(materialize(x, context)), context), context)

    def extra_repr(self) -> str:
        return f"{self.in_channels}, {self.out_channels}"


def product_parameters(layer: Layer) -> list[tuple[Tensor, Arrangement]]:
    """The plain parameters of the products of this layer and of those within it."""
    own = layer._parameters
    found: list[Any] = [
        (own[name], arrange)
        for name, arrange in layer.products.items()
        if type(own.get(name)) is nn.Parameter
    ]
    for child in layer._modules.values():
        if isinstance(child, Layer):
            found += product_parameters(child)
    return found


def is_watched(module: nn.Module) -> bool:
    """Whether a hook, or a wrapper around part of a block, sees what passes between the layers."""
    everywhere = nn.modules.module
    return _is_hooked(module) or bool(
        everywhere._global_forward_hooks
        or everywhere._global_forward_pre_hooks
        or everywhere._global_backward_hooks
        or everywhere._global_backward_pre_hooks
    )


def _is_hooked(module: nn.Module) -> bool:
    hooks = (
        module._forward_hooks,
        module._forward_pre_hooks,
        module._backward_hooks,
        module._backward_pre_hooks,
    )
    fused = isinstance(module, Layer)
    if fused and any(hooks):
        return True
    return any(
        (fused and not isinstance(child, Layer)) or _is_hooked(child)
        for child in module._modules.values()
        if child is not None and not isinstance(child, _LEAVES)
    )


def checked_stride(stride: int) -> int:
    if stride < 1:
        raise ValueError(f"expected a stride of 1 or more, not {stride}")
    return stride


def normal(*shape: int, variance: float) -> nn.Parameter:
    return nn.Parameter(torch.randn(shape) * variance**0.5)


def constant(*shape: int, value: float = 0.0) -> nn.Parameter:
    return nn.Parameter(torch.full(shape, value))


def batch_norm(channels: int, gain: float = 1.0) -> nn.BatchNorm1d:
    norm = nn.BatchNorm1d(channels)
    nn.init.constant_(norm.weight, gain)
    return norm
