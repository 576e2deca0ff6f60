"""The plain PyTorch reference for the feature kernel's `speed` stream.

Resizing gives every clip the same number of frames, which loses its duration, and the rhythm of a long one.
So each joint's speed is measured before that, on the clip's own frames and in units a second.
"""

import torch
from torch import Tensor

from astm_fast.data.array_ops import take_frames

# A speed is measured across a fifteenth of a second, or one frame if that is longer: at this `Window.rate`.
# From frame to frame, an estimator's jitter would count for more at a higher rate. A judgement: it is the
# longest time that is a whole number of frames at 15, 30 and 60 a second.
_RATE_OF_ONE_FRAME_LAG = 15_000


def speeds_by_frame(points: Tensor, frames: Tensor, rate: Tensor) -> Tensor:
    """Each joint's speed (N, M, T, V) during the step from a frame to the next, or NaN.

    Args:
        points: (D, N, M, T, V).
        frames, rate: (N, 1), as in each clip's window.
    """
    lag = ((rate + _RATE_OF_ONE_FRAME_LAG // 2) // _RATE_OF_ONE_FRAME_LAG).clamp(min=1)
    before = torch.arange(points.shape[3], device=points.device) - (lag - 1) // 2
    lag = lag.minimum(frames - 1)
    first = before.clamp(min=0).minimum(frames - 1 - lag)
    moved = _at(points, first + lag) - _at(points, first)
    per_second = rate.to(points.dtype) / (1000 * lag).to(points.dtype)
    return (moved * moved).sum(0).sqrt() * per_second[:, :, None, None]


def means_around(values: Tensor, positions: Tensor, steps: int) -> Tensor:
    """The mean of the `values` (N, M, T, V) that are not NaN, from halfway to each position's neighbours.

    `positions` (N, count) are in 1 / `steps` of a frame, and value t holds from frame t until the next.
    """
    ticks = 2 * steps
    begin = positions + torch.cat([positions[:, :1], positions[:, :-1]], 1)
    end = torch.maximum(positions + torch.cat([positions[:, 1:], positions[:, -1:]], 1), begin + 1)
    seen = ~values.isnan()
    both = torch.stack([torch.where(seen, values, 0), seen.to(values.dtype)])
    sums = both.cumsum(3)

    def rest_of_step(edge: Tensor) -> Tensor:
        return _at(both, edge // ticks) * (1 - (edge % ticks).to(values.dtype) / ticks)[:, None, :, None]

    whole_steps = _at(sums, end // ticks) - _at(sums, begin // ticks)
    total, time = (whole_steps - rest_of_step(end) + rest_of_step(begin)).unbind(0)
    return torch.where(time > 0, total / time, torch.nan)


def _at(values: Tensor, frames: Tensor) -> Tensor:
    return take_frames(values, frames[:, None, :, None])
