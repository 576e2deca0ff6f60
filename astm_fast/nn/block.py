"""One block of any of the models."""

from typing import Any

import torch
from torch import Tensor, nn

from astm_fast.nn.layer import Layer
from astm_fast.nn.shortcuts import Projection, SqueezeExcite, is_closed_projection
from astm_fast.nn.spatial import Spatial
from astm_fast.nn.temporal import Temporal
from astm_fast.ops.activate import Value, add_relu, fork
from astm_fast.ops.context import Context
from astm_fast.ops.hooks import is_untouched


class Block(Layer):
    """`relu(temporal(spatial(x)) + shortcut(x))`, for `x` of `(B, T, V, C_in)`.

    Args:
        spatial: any module from `(B, T, V, C_in)` to `(B, T, V, C_out)`.
        temporal: any module from there to `(B, ceil(T / stride), V, C_out)`.
        residual: whether the shortcut is added.
        channel_attention: whether the shortcut goes through squeeze-and-excitation, as in MB-AGCN.
        shortcut: any module in place of the default. That is the identity, or a `Projection` where the
            halves' `in_channels`, `out_channels` or `stride` ask for one, with a bias if `spatial` has one.

    Example:
        >>> from astm_fast.layouts import get_layout
        >>> from astm_fast.nn import ASGM, TMGM
        >>> block = Block(ASGM(16, 32, get_layout("coco17").adjacency()), TMGM(32, stride=2))
        >>> block(torch.randn(4, 30, 17, 16)).shape
        torch.Size([4, 15, 17, 32])
    """

    _parts = "spatial", "temporal", "shortcut", "attention"

    def __init__(
        self,
        spatial: nn.Module,
        temporal: nn.Module,
        residual: bool = True,
        channel_attention: bool = False,
        shortcut: nn.Module | None = None,
    ) -> None:
        widths = [_size(spatial, "out_channels"), _size(temporal, "in_channels")]
        if None not in widths and widths[0] != widths[1]:
            raise ValueError(f"expected a temporal module of width {widths[0]}, not {widths[1]}")
        out_channels = _size(temporal, "out_channels") or widths[0]
        super().__init__(_size(spatial, "in_channels"), out_channels, _size(spatial, "joints"))
        self.spatial, self.temporal, self.residual = spatial, temporal, residual
        # A module that does not state its sizes is taken to keep them.
        in_channels, stride = self.in_channels or out_channels, _size(temporal, "stride") or 1
        projected = residual and shortcut is None and (in_channels != out_channels or stride != 1)
        if in_channels and out_channels and projected:
            biased = isinstance(spatial, Spatial) and spatial.bias is not None
            shortcut = Projection(in_channels, out_channels, stride, bias=biased)
        self.shortcut = shortcut
        self.attention: nn.Module | None = None
        if residual and channel_attention:
            if out_channels is None:
                raise ValueError("channel_attention needs a half that has an `out_channels` attribute")
            self.attention = SqueezeExcite(out_channels)

    def forward(self, x: Tensor) -> Tensor:
        if self._has_closed_parts():
            return super().forward(x)
        y = self.temporal(self.spatial(x.contiguous()))
        if not self.residual:
            return torch.relu(y)
        for module in (self.shortcut, self.attention):
            x = x if module is None else module(x.contiguous())
        if x.shape != y.shape:
            raise ValueError(
                f"the block's halves give shape {tuple(y.shape)} and its shortcut {tuple(x.shape)}; "
                "set its `shortcut` to a module that fits, such as a Projection"
            )
        return torch.relu(y + x)

    def _check(self, x: Tensor) -> None:
        spatial: Any = self.spatial
        spatial._check(x)

    def _runs_our_code(self) -> bool:
        compiled = self._compiled_call_impl is not None and not torch.compiler.is_compiling()
        return type(self).forward is Block.forward and is_untouched(self) and not compiled

    def _is_closed(self) -> bool:
        return self._runs_our_code() and self._has_closed_parts()

    def _has_closed_parts(self) -> bool:
        """Whether the parts are ours, each of its usual kind, and fit each other."""
        parts = self._modules
        spatial, temporal = parts.get("spatial"), parts.get("temporal")
        shortcut, attention = parts.get("shortcut"), parts.get("attention")
        if not (isinstance(spatial, Spatial) and spatial._is_closed()):
            return False
        if not (isinstance(temporal, Temporal) and temporal._is_closed()):
            return False
        width = spatial.out_channels
        if attention is not None:
            if not (isinstance(attention, SqueezeExcite) and attention._is_closed()):
                return False
            if attention.in_channels != width:
                return False
        if shortcut is None:
            fits = not self.residual or (spatial.in_channels == width and temporal.stride == 1)
        else:
            fits = is_closed_projection(shortcut, spatial.in_channels, width, temporal.stride)
        return fits and temporal.in_channels == width

    def _compute(self, x: Value, context: Context) -> Value:
        """Its last norm, shortcut and ReLU are left to whoever uses the result."""
        parts: Any = self._modules
        x, shortcut, *aliases = fork(x, 4, context)
        y = parts["temporal"]._compute(parts["spatial"]._compute(x, context, aliases), context)
        if not self.residual:
            return add_relu(y, None, context)
        for part in (parts.get("shortcut"), parts.get("attention")):
            shortcut = shortcut if part is None else part._compute(shortcut, context)
        return add_relu(y, shortcut, context)


def _size(module: nn.Module, name: str) -> int | None:
    size = getattr(module, name, None)
    return size if isinstance(size, int) else None
