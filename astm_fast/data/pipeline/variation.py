"""The plain PyTorch reference for what the feature kernel does to the joints of an augmented clip."""

import torch
from torch import Tensor

from astm_fast.data.pipeline.draws import KERNEL_NOISE, Draws
from astm_fast.layouts import Layout
from astm_fast.ops.high_order_features import PARENT, Variation, joint_table

_NOISY_SHARE = 0.2
# The speeds are measured before the noise is added, so they get their share of it apart: the reach of the
# noise, so many times a second, at every joint and at a noisy one. Both are judgements.
_SPEED_OF_JITTER, _SPEED_OF_JUMPS = 2, 10


def hide(points: Tensor, variation: Variation) -> Tensor:
    """(N, M, T, V, C) without the hidden joints."""
    return points.masked_fill(variation.hidden[:, None, None, :, None], torch.nan)


def stretch_and_shake(x: Tensor, variation: Variation, layout: Layout, dims: int) -> Tensor:
    """Change the bones' lengths in (N, C, T, V, M), and add noise. A bone that lacks an end adds nothing."""
    points, score = x[:, :dims], x[:, dims:]
    ancestors = joint_table(layout, 1, x.device)[PARENT]
    bones = (points - points.index_select(3, ancestors)).nan_to_num()
    shifts = bones * variation.stretches[:, None, None, :, None]
    # Each round doubles the number of ancestors whose growth a joint has summed. A root has none.
    for _ in range(layout.num_joints.bit_length()):
        shifts = shifts + shifts.index_select(3, ancestors)
        ancestors = ancestors.index_select(0, ancestors)

    reach, directions, noisy = _noise(x, variation, dims)
    return torch.cat([points + shifts + noisy * (reach * directions), score], 1)


def shake_speeds(speeds: Tensor, variation: Variation, dims: int) -> Tensor:
    """(N, 1, T, V, M) with the speed that the clip's noise adds."""
    reach, _, noisy = _noise(speeds, variation, dims)
    return speeds.hypot(reach * torch.where(noisy, _SPEED_OF_JUMPS, _SPEED_OF_JITTER))


def _noise(x: Tensor, variation: Variation, dims: int) -> tuple[Tensor, Tensor, Tensor]:
    """For the cells of (N, C, T, V, M): the noise's reach, its shares along the axes, and which it hits."""
    drawn = Draws(variation.keys).uniform(KERNEL_NOISE, *x.shape[2:], dims + 1).movedim(-1, 1)
    return variation.noise[:, None, None, None, None], 2 * drawn[:, :dims] - 1, drawn[:, dims:] < _NOISY_SHARE
