"""Random numbers as a hash of (seed, clip, purpose, counter).

With no generator state, a clip's numbers do not depend on its batch, its rank or its device, a resumed run
draws what an unbroken one would, and a CUDA graph draws afresh whenever its seed tensor changes.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

# The purposes of draws. csrc/high_order_features.h repeats the last one, and `uniform`.
AUGMENTATION, CORRUPTION, DROPPED, OCCLUDED, NOISY, NOISE, KERNEL_NOISE = range(7)

# SplitMix64's increment and multipliers, as the signed integers that torch takes. Products wrap around.
_STEP, _FIRST, _SECOND = (
    constant - 2**64 for constant in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
)


def _scramble(x: Tensor) -> Tensor:
    x = (x ^ (x >> 30)) * _FIRST
    return (x ^ (x >> 27)) * _SECOND


@dataclass(frozen=True)
class Draws:
    """The numbers of a batch of clips, from one int64 key a clip."""

    keys: Tensor

    @classmethod
    def of(cls, seed: Tensor, clips: Tensor) -> "Draws":
        """`seed` is two integers, such as a run's seed and its step."""
        return cls(_scramble((seed[0] * _FIRST + seed[1]) * _SECOND + clips * _STEP))

    def uniform(self, purpose: int, *shape: int) -> Tensor:
        """(N, *shape) in (0, 1). A longer first axis leaves the numbers before it as they were."""
        first = (purpose << 40) + 1
        counter = torch.arange(first, first + torch.Size(shape).numel(), device=self.keys.device)
        bits = _scramble(self.keys[:, None] + counter * _STEP) >> 41  # the top 23, with their sign
        return (bits.float() + (2**22 + 0.5)).div_(2**23).view(len(self.keys), *shape)
