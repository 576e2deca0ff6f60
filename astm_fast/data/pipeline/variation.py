"""The plain PyTorch reference for what the feature kernel does to the joints of an augmented clip."""

import torch
from torch import Tensor

from astm_fast.data.pipeline.draws import KERNEL_NOISE, Draws
from astm_fast.layouts import Layout
from astm_fast.ops.high_order_features import PARENT, Variation, joint_table

_NOISY_SHARE = 0.2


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

    drawn = Draws(variation.keys).uniform(KERNEL_NOISE, *x.shape[2:], dims + 1).movedim(-1, 1)
    noise = variation.noise[:, None, None, None, None] * (2 * drawn[:, :dims] - 1)
    noisy = drawn[:, dims:] < _NOISY_SHARE
    return torch.cat([points + shifts + noisy * noise, score], 1)
