"""What the kernels of every back end take, and the rules that they all keep. This file needs no Triton.

Activations are contiguous `(B, T, V, C)`: bodies, frames, joints, channels. Activations, graphs and
weights of one call share a dtype; everything else is float32. A weight is `(taps, C_out, C_in)`.

`bodies` is `None` or a weight per body. A body of weight 0 is skipped: its activations are neither read
(they may hold NaN) nor written, its graphs and their gradients are written as 0, and it enters no sum. A
body of weight w counts w times in statistics; its gradient already holds the sum over its copies.

A kernel that is followed by a norm in training also returns the moments of its result, `(parts, 3, C)`: the
count, mean and sum of squared deviations of each part of the rows, cut up as the back end likes. A part may
be empty (all zeros). Such a kernel applies no activation as it stores.

No kernel changes an input, apart from a norm's running statistics. Sums are taken in a fixed order. ReLU and
max pass NaN on.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from astm_fast.bindings.guard import NORM_ROWS as NORM_ROWS
from astm_fast.bindings.guard import padded_joints as padded_joints

# An `affine` is a BatchNorm that waits to be applied, `(5, C)`. INV_COUNT is 0 when the statistics are the
# running ones. Channels that the norm does not cover hold the identity: 1, 0, 0, 1, 0.
SCALE, SHIFT, MEAN, RSTD, INV_COUNT = range(5)

# `sums` is that norm's backward, `(5, C)`, for the gradient g of `raw * SCALE + SHIFT`:
#   D_GAMMA = sum(g * (raw - MEAN)) * RSTD             D_BETA = sum(g)
#   GRAD_TERM = SCALE                                  RAW_TERM = -SCALE * RSTD * D_GAMMA * INV_COUNT
#   CONSTANT_TERM = -SCALE * D_BETA * INV_COUNT - RAW_TERM * MEAN
D_GAMMA, D_BETA, GRAD_TERM, RAW_TERM, CONSTANT_TERM = range(5)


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
    """A weight, with what its back end packed it into, if the caller has kept one."""

    value: Tensor
    packed: Tensor | None = None


class Norm(NamedTuple):
    """A BatchNorm over the first `len(gamma)` channels of `x + bias`, where `bias` is the previous layer's.

    Without `gamma` there is no norm. In training the running values, if there are any, are updated and
    `steps` (int64) goes up by one. `group` names the processes that share statistics; kernels ignore it.
    """

    gamma: Tensor | None = None
    beta: Tensor | None = None
    bias: Tensor | None = None
    running_mean: Tensor | None = None
    running_var: Tensor | None = None
    steps: Tensor | None = None
    momentum: float = 0.1
    eps: float = 1e-5
    training: bool = False
    group: str = ""

    def state(self) -> tuple[Any, ...]:
        """The fields after `gamma`, `beta` and `bias`, which have no gradient."""
        return tuple(self)[3:]
