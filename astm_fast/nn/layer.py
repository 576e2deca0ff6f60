"""The base of the fused modules, and which modules may be fused with their neighbours.

Every module takes and returns tensors. Only where all parts of a block are ours, unchanged and unhooked, do
they call each other's private `_compute`, whose values may still wait for their norm and may skip bodies.
Such a module is called closed.
"""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from astm_fast.ops.activate import Value, materialize
from astm_fast.ops.batch_norm import is_plain_norm
from astm_fast.ops.context import Context, check_shapes, start_context
from astm_fast.ops.hooks import is_untouched
from astm_fast.ops.weights import Arrangement

# PyTorch's modules that compute each value from that value alone, and those that mix only the last axis.
_ELEMENTWISE = frozenset((nn.Identity, nn.ReLU, nn.LeakyReLU, nn.GELU, nn.SiLU, nn.Tanh, nn.Sigmoid))
_CHANNEL_MIXING = frozenset((nn.Linear, nn.LayerNorm))
_DROPOUTS = frozenset((nn.Dropout, nn.Dropout2d))


class Layer(nn.Module):
    """A module from `(bodies, frames, joints, in_channels)` to `(bodies, frames', joints, out_channels)`."""

    # The names of the parameters that enter a kernel's products, and how each is arranged for that.
    _products: ClassVar[dict[str, Arrangement]] = {}
    # The names of the submodules that `_compute` uses. Any other submodule makes no difference.
    _parts: ClassVar[tuple[str, ...]] = ()
    # Set by `freeze` for int8: gives a call of this layer on a CPU its model's back end and constants.
    _join_model: Callable[[Context, Tensor], Context] | None = None

    def __init__(self, in_channels: int | None, out_channels: int | None, joints: int | None = None) -> None:
        super().__init__()
        self.in_channels, self.out_channels, self.joints = in_channels, out_channels, joints

    def forward(self, x: Tensor) -> Tensor:
        context = self._start(x)
        return materialize(self._compute(context.take(x), context), context).contiguous()

    def _start(self, x: Tensor) -> Context:
        self._check(x)
        context = start_context(x, any_parameter(self, x))
        return self._join_model(context, x) if self._join_model is not None and x.is_cpu else context

    def _check(self, x: Tensor) -> None:
        check_shapes(x=(x, f"B T {self.joints or 'V'} {self.in_channels or 'C'}"))

    def _compute(self, x: Any, context: Context) -> Value:
        raise NotImplementedError

    def _runs_our_code(self) -> bool:
        """Whether calling it does just what `_compute` does. A subclass may override `forward`, say."""
        return type(self).forward is Layer.forward and is_untouched(self)

    def _is_closed(self) -> bool:
        if not self._runs_our_code():
            return False
        for name in self._parts:
            part = self._modules.get(name)
            if not (part is None or is_plain_norm(part) or is_closed(part)):
                return False
        return True

    def extra_repr(self) -> str:
        return f"{self.in_channels}, {self.out_channels}"


def is_closed(module: nn.Module) -> bool:
    return isinstance(module, Layer) and module._is_closed()


def treats_bodies_alike(module: nn.Module, apart: bool = False, people_in_channels: bool = False) -> bool:
    """Whether the module is known to give equal bodies equal results, with equal derivatives.

    With `apart`, a body's result must also not depend on the others, as it does through a batch's statistics.
    With `people_in_channels`, as for the input norm, a module that mixes channels mixes bodies.
    """
    if is_plain_norm(module):
        return not (apart and (module.training or module.running_mean is None))
    parts: Any
    if isinstance(module, Layer):
        known, parts = module._runs_our_code(), [module._modules.get(name) for name in module._parts]
    else:
        kind, parts = type(module), module._modules.values()
        idle_dropout = kind in _DROPOUTS and not (module.training and module.p)
        per_body = kind in _ELEMENTWISE or (kind in _CHANNEL_MIXING and not people_in_channels)
        known = (per_body or idle_dropout or kind is nn.Sequential) and is_untouched(module)
    return known and all(
        part is None or treats_bodies_alike(part, apart, people_in_channels) for part in parts
    )


def any_parameter(module: nn.Module, default: Tensor) -> Tensor:
    """A parameter that shows the module's device and dtype."""
    for part in module.modules():
        # The replicas of `nn.DataParallel` have their weights as plain attributes.
        for tensor in (*part._parameters.values(), part.__dict__.get("weight")):
            if isinstance(tensor, Tensor) and tensor.is_floating_point():
                return tensor
    return default


def product_parameters(layer: Layer) -> list[tuple[Tensor, Arrangement]]:
    """The plain parameters of the products of this layer and of its parts."""
    own = layer._parameters
    found: list[Any] = [
        (own[name], arrange)
        for name, arrange in layer._products.items()
        if type(own.get(name)) is nn.Parameter
    ]
    for name in layer._parts:
        if isinstance(part := layer._modules.get(name), Layer):
            found += product_parameters(part)
    return found


def normal(*shape: int, variance: float) -> nn.Parameter:
    return nn.Parameter(torch.randn(shape) * variance**0.5)


def constant(*shape: int, value: float = 0.0) -> nn.Parameter:
    return nn.Parameter(torch.full(shape, value))


def batch_norm(channels: int, gamma: float = 1.0) -> nn.BatchNorm1d:
    norm = nn.BatchNorm1d(channels)
    nn.init.constant_(norm.weight, gamma)
    return norm
