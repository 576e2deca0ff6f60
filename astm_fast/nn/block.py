"""One block of any of the models."""

from astm_fast.nn.layer import Layer
from astm_fast.nn.shortcuts import Projection, SqueezeExcite
from astm_fast.nn.spatial import Spatial
from astm_fast.nn.temporal import TMGM, TemporalConv
from astm_fast.ops.activate import Value, add_relu, fork, materialize
from astm_fast.ops.context import Context


class Block(Layer):
    """`relu(temporal(spatial(x)) + shortcut(x))`.

    The shortcut projects where the width or the stride asks for it, with a bias if `spatial` has biases.
    `channel_attention` puts it through squeeze-and-excitation: the Channel Attention Residual.
    """

    def __init__(
        self,
        spatial: Spatial,
        temporal: TMGM | TemporalConv,
        residual: bool = True,
        channel_attention: bool = False,
    ) -> None:
        in_channels, out_channels = spatial.in_channels, spatial.out_channels
        if temporal.in_channels != out_channels:
            raise ValueError(
                f"expected a temporal module of width {out_channels}, not {temporal.in_channels}"
            )
        super().__init__(in_channels, out_channels, spatial.joints)
        self.spatial, self.temporal, self.residual = spatial, temporal, residual
        self.shortcut: Projection | None = None
        if residual and (in_channels != out_channels or temporal.stride != 1):
            self.shortcut = Projection(
                in_channels, out_channels, temporal.stride, bias=spatial.bias is not None
            )
        self.attention = SqueezeExcite(out_channels) if residual and channel_attention else None

    def compute(self, x: Value, context: Context, chained: bool = False) -> Value:
        """A `chained` block may leave its last activation to the next block."""
        x, shortcut, *aliases = fork(x, 4, context)
        y = self.temporal(self.spatial(x, context, *aliases), context)
        if self.shortcut is not None:
            shortcut = self.shortcut(shortcut, context)
        if self.attention is not None:
            shortcut = self.attention(shortcut, context)
        out = add_relu(y, shortcut if self.residual else None, context)
        return out if chained else materialize(out, context)
