"""The base of the fused modules."""

from typing import Any

import torch
from torch import nn

from astm_fast.ops.activate import Value, settle
from astm_fast.ops.run import Run, check_shapes, start_run

_LEAVES = (nn.BatchNorm1d, nn.Linear)


class Layer(nn.Module):
    """A module that works alone, `layer(x)`, and inside a model, `layer(x, run)`.

    Inside a model its result may still wait for its norm, which the next kernel then applies.
    """

    def __init__(self, in_channels: int, out_channels: int, joints: int | None = None) -> None:
        super().__init__()
        self.in_channels, self.out_channels, self.joints = in_channels, out_channels, joints

    def compute(self, x: Any, run: Run, *extra: Any) -> Value:
        raise NotImplementedError

    def forward(self, x: Value, run: Run | None = None, *extra: Any) -> Any:
        if run is None:
            assert not isinstance(x, tuple)
            check_shapes(x=(x, f"B T {self.joints or 'V'} {self.in_channels}"))
            run = start_run(x, next(self.parameters()), x.shape[2])
            if is_watched(self):
                run = Run(run.backend, run.dtype, watched=True)
        elif not run.watched:
            return self.compute(x, run, *extra)
        return settle(self.compute(run.take(settle(x, run)), run), run)

    def extra_repr(self) -> str:
        return f"{self.in_channels}, {self.out_channels}"


def is_watched(module: nn.Module) -> bool:
    """Whether a hook sees what passes between the layers of `module`."""
    hooks = (
        module._forward_hooks,
        module._forward_pre_hooks,
        module._backward_hooks,
        module._backward_pre_hooks,
    )
    if isinstance(module, Layer) and any(hooks):
        return True
    return any(
        is_watched(child)
        for child in module._modules.values()
        if child is not None and not isinstance(child, _LEAVES)
    )


def normal(*shape: int, variance: float) -> nn.Parameter:
    return nn.Parameter(torch.randn(shape) * variance**0.5)


def constant(*shape: int, value: float = 0.0) -> nn.Parameter:
    return nn.Parameter(torch.full(shape, value))


def batch_norm(channels: int, gain: float = 1.0) -> nn.BatchNorm1d:
    norm = nn.BatchNorm1d(channels)
    nn.init.constant_(norm.weight, gain)
    return norm
