"""What a back end supplies: a few primitives that fill tensors which the caller has allocated.

Activations are contiguous `(B, T, V, C)`: bodies, frames, joints, channels. Activations, graphs and
weights of one call share a dtype; everything else is float32. A weight is `(taps, C_out, C_in)`.

`bodies` is `None` or a weight per body. A body of weight 0 is skipped: its activations are neither read
(they may hold NaN) nor written, its graphs and their gradients are written as 0, and it enters no sum. A
body of weight w counts w times in statistics; its gradient already holds the sum over its copies.

No primitive changes an input, apart from a norm's running statistics. Sums are taken in a fixed order. ReLU
and max pass NaN on. `oracle.py` states each primitive in plain PyTorch.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

BRANCH_TAPS = 5
BRANCH_DILATIONS = (1, 3)

# An `affine` is a BatchNorm that waits to be applied, `(5, C)`. INV_COUNT is 0 when the statistics are the
# running ones. Channels that the norm does not cover hold the identity: 1, 0, 0, 1, 0.
SCALE, SHIFT, MEAN, RSTD, INV_COUNT = range(5)

# `sums` is that norm's backward, `(5, C)`, for the gradient g of `raw * SCALE + SHIFT`:
#   D_GAIN = sum(g * (raw - MEAN)) * RSTD              D_BIAS = sum(g)
#   GRAD_TERM = SCALE                                  RAW_TERM = -SCALE * RSTD * D_GAIN * INV_COUNT
#   CONSTANT_TERM = -SCALE * D_BIAS * INV_COUNT - RAW_TERM * MEAN
D_GAIN, D_BIAS, GRAD_TERM, RAW_TERM, CONSTANT_TERM = range(5)
NORM_ROWS = 5


def padded_joints(joints: int) -> int:
    """The side of a graph in memory. Rows are padded with zeros, so that they load as whole vectors."""
    return (joints + 7) // 8 * 8


def allows_tf32() -> bool:
    """Whether PyTorch's flags let a GPU take float32 products in TF32."""
    flags = torch.backends.cuda.matmul
    return flags.fp32_precision == "tf32" if hasattr(torch.backends, "fp32_precision") else flags.allow_tf32


def map_tensors(value: Any, change: Callable[[Tensor], Any]) -> Any:
    """A primitive's arguments, or one of them, with each tensor changed."""
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, tuple | list):
        items = [map_tensors(item, change) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value


def tensors_of(value: Any) -> list[Tensor]:
    tensors: list[Tensor] = []
    map_tensors(value, tensors.append)
    return tensors


class Activation(NamedTuple):
    """`relu(affine(x) + residual_affine(residual))`, applied as a kernel loads or stores `x`.

    Without `affine`, `x` passes as it is. Without `residual_affine`, the residual is added as it is.
    """

    affine: Tensor | None = None
    residual: Tensor | None = None
    residual_affine: Tensor | None = None


class Gradient(NamedTuple):
    """The gradient of `raw`: `GRAD_TERM * grad + w * (RAW_TERM * raw + CONSTANT_TERM)`, w the body's weight.

    Without `sums` it is `grad` itself.
    """

    grad: Tensor
    raw: Tensor | None = None
    sums: Tensor | None = None


class InputGradient(NamedTuple):
    """Outputs for an input that went through an `Activation`.

    `grad` is the gradient of the sum under the ReLU, so it serves `x` and the residual alike. Each of the
    sums is there when its affine is. `grad` is `None` when nobody needs it (never with an affine).
    """

    grad: Tensor | None = None
    sums: Tensor | None = None
    residual_sums: Tensor | None = None


class Weight(NamedTuple):
    """A weight, with the result of `Backend.pack` if the caller has kept one."""

    value: Tensor
    packed: Tensor | None = None


class Norm(NamedTuple):
    """A BatchNorm over the first `len(gain)` channels of `x + offset`, where `offset` is a layer's bias.

    In training the running values, if there are any, are updated and `steps` (int64) goes up by one.
    `group` names the processes that share statistics; back ends ignore it.
    """

    gain: Tensor | None = None
    bias: Tensor | None = None
    offset: Tensor | None = None
    running_mean: Tensor | None = None
    running_var: Tensor | None = None
    steps: Tensor | None = None
    momentum: float = 0.1
    eps: float = 1e-5
    training: bool = False
    group: str = ""


class Similarity(NamedTuple):
    """How embeddings `e` become the scores of a segment of L frames. One of `metric` and `bias` is given.

    `metric` is `(K, d, d)` and `e` has channels `(K, d)`: with `m[t] = tanh(e[t + 1] - e[t])`, 0 in the last
    frame, `S[u, v] = scale / sqrt(L) * sum_t m[t, u]' metric m[t, v]`.

    `bias` is `(2, K, d)`, as are the channels of `e`: with `left, right = e + bias`,
    `S[u, v] = scale / L * sum_t left[t, u] . right[t, v]`.
    """

    scale: float
    metric: Tensor | None = None
    bias: Tensor | None = None


class Backend(Protocol):
    """The primitives. Those that take `measure` then return the moments of `out`, else `None`.

    Moments are `(parts, 3, C)`: the count, mean and sum of squared deviations of each part of the rows,
    cut up as the back end likes. A part may be empty (all zeros). `measure` never comes with `after`.
    """

    def why_not(self, device: torch.device, dtype: torch.dtype, joints: int) -> str | None:
        """Why this back end cannot take such an input, or `None` if it can."""

    def empty(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        """An uninitialised tensor."""

    def pack(self, weight: Tensor) -> Tensor | None:
        """The weight as the forward primitives like it best, or `None` if that is the weight itself."""

    def cast_weights(self, parameters: Sequence[Tensor], taps: Sequence[int], outs: Sequence[Tensor]) -> None:
        """Copy each contiguous parameter, `(..., C_out, C_in, taps)`, into a weight of any dtype.

        Only a back end whose launches are costly has this.
        """

    def merge_moments(self, moments: Tensor, out: Tensor) -> None:
        """All parts as one, `(1, 3, C)`."""

    def norm_affine(self, moments: Tensor | None, norm: Norm, affine: Tensor) -> None:
        """Merge the moments, or take the running statistics if there are none."""

    def activate(
        self, x: Tensor, activation: Activation, relu: bool, bodies: Tensor | None, out: Tensor
    ) -> None:
        """The activation on its own, with or without its ReLU. It always has an affine."""

    def activate_backward(
        self,
        terms: Sequence[Tensor],
        x: Tensor,
        activation: Activation,
        relu: bool,
        bodies: Tensor | None,
        dx: InputGradient,
    ) -> None:
        """Backward of `activate`. The gradient is the sum of one to four `terms`, one for each use."""

    def temporal_conv(
        self,
        x: Tensor,
        before: Activation,
        weight: Weight,
        stride: int,
        measure: bool,
        bodies: Tensor | None,
        out: Tensor,
    ) -> Tensor | None:
        """A convolution over frames 0, stride, ... with an odd number of taps, zero-padded after `before`."""

    def temporal_conv_backward(
        self,
        grad: Gradient,
        x: Tensor,
        before: Activation,
        weight: Tensor,
        stride: int,
        bodies: Tensor | None,
        dx: InputGradient,
        dweight: Tensor | None,
    ) -> None:
        """Backward of `temporal_conv`."""

    def temporal_branches(
        self,
        z: Tensor,
        affine: Tensor,
        weight: Weight,
        stride: int,
        after: Activation,
        measure: bool,
        bodies: Tensor | None,
        out: Tensor,
    ) -> Tensor | None:
        """Two dilated convolutions and a max-pool of `relu(affine(z))`, and the last quarter of `z` as it is.

        `weight` is `(2 * BRANCH_TAPS, C / 4, C / 4)`, branch by branch.
        """

    def temporal_branches_backward(
        self,
        grad: Gradient,
        z: Tensor,
        affine: Tensor,
        weight: Tensor,
        stride: int,
        bodies: Tensor | None,
        dz: InputGradient,
        dweight: Tensor | None,
    ) -> None:
        """Backward of `temporal_branches`."""

    def graph_aggregate(
        self,
        x: Tensor,
        graph: Tensor,
        weight: Weight,
        after: Activation,
        measure: bool,
        bodies: Tensor | None,
        out: Tensor,
    ) -> Tensor | None:
        """`out[t, v] = sum over k, u of weight[k] x[t, u] * graph[k, segment(t), u, v]`.

        `graph` is `(B, K, s, P, P)` with `P = padded_joints(V)` and `s <= T`. Segment i starts at frame
        `i * T // s`.
        """

    def graph_aggregate_backward(
        self,
        grad: Gradient,
        x: Tensor,
        graph: Tensor,
        weight: Tensor,
        bodies: Tensor | None,
        dx: Tensor,
        dgraph: Tensor,
        dweight: Tensor | None,
    ) -> None:
        """Backward of `graph_aggregate`. The padding of `dgraph` is 0."""

    def adaptive_graph(
        self,
        e: Tensor,
        similarity: Similarity,
        base: Tensor,
        alpha: Tensor,
        bodies: Tensor | None,
        graph: Tensor,
        attention: Tensor,
    ) -> None:
        """`attention = softmax of S over u` and `graph = base + alpha * attention`, both `(B, K, s, P, P)`.

        `base` is `(K, V, V)` and `alpha` is `(K,)`.
        """

    def adaptive_graph_backward(
        self,
        dgraph: Tensor,
        e: Tensor,
        similarity: Similarity,
        alpha: Tensor,
        attention: Tensor,
        bodies: Tensor | None,
        de: Tensor,
        dsimilarity: Tensor,
        dbase: Tensor,
        dalpha: Tensor,
    ) -> None:
        """Backward of `adaptive_graph`. `dsimilarity` is the gradient of the metric or of the bias."""
