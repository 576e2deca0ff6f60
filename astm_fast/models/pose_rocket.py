"""A linear classifier on fixed, random filters, after MiniRocket (Dempster, Schmidt and Webb, 2021)."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from astm_fast.backends import recording
from astm_fast.models.chain import Chain, Output
from astm_fast.models.graph import GraphLike
from astm_fast.models.network import Network
from astm_fast.ops.batch_norm import batch_norm_reference
from astm_fast.ops.context import Context

# MiniRocket's filter has nine taps: three of 2, and six of -1.
_TAPS, _HIGH_TAPS = 9, 3
# Those sum to 0, and see only change. This share of ours has 1 added to each tap, and also sees the pose.
# On validation clips that gained 3 points alone, and cost nothing in the ensemble.
_LEVEL_SHARE = 0.25
# A filter reads the sum of up to so many channels, at a dilation of up to so many frames, and gives a feature
# for each of so many thresholds. More channels, or more filters with fewer thresholds, gained nothing.
_MOST_CHANNELS, _MOST_DILATION, _THRESHOLDS = 3, 2, 4
# In standard deviations of a filter's output: how the thresholds spread, and the distance from one at which
# an output counts in full. A hard threshold scored the same, but would let rounding change an answer.
_SPREAD, _SOFTNESS = 0.6, 0.1
# The logits' scale, at which the default rate of AdamW suits the classifier. 4 learnt too slowly.
_GAIN = 8.0
# Keeps a feature that hardly varies from being blown up. A judgement.
_FEATURE_EPS = 1e-3


class RandomFilters(nn.Module):
    """From bodies `(B, T, V, C)` to `(B, 1, 1, features)`. It learns nothing but its norm's statistics.

    A feature is the share of frames in which a filter's output is above a threshold, on a scale from -1 to 1.
    """

    sources: Tensor
    signs: Tensor
    taps: Tensor
    thresholds: Tensor

    def __init__(self, channels: int, features: int) -> None:
        super().__init__()
        count, reach = features // _THRESHOLDS, _TAPS // 2 * _MOST_DILATION
        used = torch.arange(_MOST_CHANNELS)[:, None] < _mostly_small(_MOST_CHANNELS, count)
        self.register_buffer("sources", torch.randint(channels, used.shape))
        self.register_buffer("signs", used * torch.randn(used.shape).sign())
        values = 3.0 * (torch.rand(_TAPS, count).argsort(0) < _HIGH_TAPS) - 1
        values += torch.rand(count) < _LEVEL_SHARE
        places = reach + (torch.arange(_TAPS)[:, None] - _TAPS // 2) * _mostly_small(_MOST_DILATION, count)
        self.register_buffer("taps", torch.zeros(2 * reach + 1, count).scatter(0, places, values))
        self.register_buffer("thresholds", _SPREAD * torch.randn(_THRESHOLDS, count))
        self.norm = nn.BatchNorm1d(count, affine=False)

    def forward(self, bodies: Tensor) -> Tensor:
        frames, (taps, count) = bodies.shape[1], self.taps.shape
        rows = bodies.flatten(2).flatten(0, 1)
        series = rows.new_zeros(rows.shape[0], count)
        for sources, signs in zip(self.sources, self.signs, strict=True):
            series.addcmul_(rows.index_select(1, sources), signs)
        repeating_the_ends = (torch.arange(frames + taps - 1, device=rows.device) - taps // 2).clamp(
            0, frames - 1
        )
        padded = series.view(-1, frames, count).index_select(1, repeating_the_ends)
        # As a picture with its channels last, for which the convolution is quickest.
        picture = padded[:, None].permute(0, 3, 1, 2)
        filtered = F.conv2d(picture, self.taps.T[:, None, None], groups=count)[:, :, 0].transpose(1, 2)
        outputs = batch_norm_reference(filtered, self.norm) / _SOFTNESS
        above = [(outputs - threshold).clamp_(-1, 1).mean(1) for threshold in self.thresholds / _SOFTNESS]
        return torch.cat(above, 1)[:, None, None]

    def folded(self) -> dict[str, Tensor]:
        """Its tensors for the step "random_filters", with the norm and the softness worked into them."""
        norm: Any = self.norm
        scale = (norm.running_var + norm.eps).rsqrt() / _SOFTNESS
        thresholds = self.thresholds / _SOFTNESS + norm.running_mean * scale
        fixed = {"sources": self.sources.float(), "signs": self.signs}
        return fixed | {"taps": self.taps * scale, "thresholds": thresholds}


def _mostly_small(most: int, count: int) -> Tensor:
    """So many whole numbers from 1 to `most`, evenly spread on a logarithmic scale."""
    return ((most + 1) ** torch.rand(count)).long().clamp(max=most)


class StandardisedLinear(nn.Module):
    """A linear map of standardised features, `(N, features)` to `(N, num_class)`. It starts at 0."""

    def __init__(self, features: int, num_class: int) -> None:
        super().__init__()
        self.norm = nn.BatchNorm1d(features, _FEATURE_EPS, affine=False)
        self.weight = nn.Parameter(torch.zeros(num_class, features))
        self.bias = nn.Parameter(torch.zeros(num_class))
        self.gain = _GAIN / features**0.5

    def forward(self, features: Tensor) -> Tensor:
        return self.gain * F.linear(batch_norm_reference(features, self.norm), self.weight, self.bias)

    def as_linear(self) -> tuple[Tensor, Tensor]:
        """The weight `(num_class, 1, features)` and the bias of the linear map that it is in eval mode."""
        norm: Any = self.norm
        weight = self.gain * self.weight * (norm.running_var + norm.eps).rsqrt()
        return weight[:, None], self.gain * self.bias - weight @ norm.running_mean


class PoseRocket(Network):
    """`RandomFilters` over all joints' channels, and a linear classifier. The arguments are `ASTMNet`'s.

    It has one layer, so only the last of the `widths` counts: that is the number of features. Of the graph,
    only the number of joints is used. A training batch needs two clips or more.

    Example:
        >>> PoseRocket(num_class=5)(torch.randn(4, 3, 16, 25, 2)).shape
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
        drop_out: float = 0.0,
        *,
        widths: Sequence[int] = (4096,),
    ) -> None:
        super().__init__(
            graph, graph_args, num_point, num_class, num_person, in_channels, drop_out, widths, {}
        )
        self.input_norm = self._new_input_norm(in_channels).requires_grad_(False)
        self.filters = RandomFilters(self.num_point * in_channels, widths[-1])
        self.blocks = nn.ModuleList()
        self.drop_out, self.head = nn.Dropout(drop_out), StandardisedLinear(widths[-1], num_class)

    def _start(self, x: Tensor) -> Context:
        """A filter takes small differences of large values, which bfloat16 would lose, in its input too."""
        return super()._start(x)._replace(dtype=self.filters.taps.dtype)

    def _through_blocks(self, inputs: Sequence[Tensor], context: Context, chain: Chain) -> Output:
        with torch.autocast("cuda" if inputs[0].is_cuda else "cpu", enabled=False):
            features = self.filters(inputs[0].to(self.filters.taps.dtype))
        if context.backend == recording.NAME:
            folded = context.remember(self.filters, self.filters.folded)
            recording.noted(context.backend, "random_filters", features, x=inputs[0], **folded)
        return features, context
