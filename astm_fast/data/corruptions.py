"""The three robustness tests of ASTM-Net's paper. They act on raw points, so a dropped joint is missing."""

from collections.abc import Mapping

import torch
from torch import Tensor

from astm_fast.data.draws import Draws
from astm_fast.data.preprocessing import mean_bone_length
from astm_fast.layouts import Layout

CORRUPTIONS = {
    "rnd": "30% of the joints are missing in each frame",
    "cfo": "the hands are missing in 10 frames",
    "ni": "20% of the joints in each frame get Gaussian noise of about 0.1 m",
}
DROPPED_SHARE, OCCLUDED_FRAMES, NOISY_SHARE = 0.3, 10, 0.2
# The paper's 0.1 m is about half a mean bone. In bones it holds in any unit, pixels too.
NOISE_IN_BONES = 0.5

_CHANCE, _DROPPED, _OCCLUDED, _NOISY, _NOISE = range(1, 6)  # purposes of draws; augmentation has 0


class Corruptor:
    """Applies each corruption named in `chances` to a clip with that probability."""

    def __init__(self, chances: Mapping[str, float], layout: Layout, dims: int, device: torch.device) -> None:
        for name in chances:
            if name not in CORRUPTIONS:
                raise ValueError(f"unknown corruption {name!r}; expected one of {', '.join(CORRUPTIONS)}")
        self.chances = {name: chance for name, chance in chances.items() if chance > 0}
        self.layout, self.dims = layout, dims
        joints = range(layout.num_joints)
        # A layout that names no hands loses the tips of all its limbs.
        hands = layout.hands or set(joints) - set(layout.parents)
        self.hands = torch.tensor([joint in hands for joint in joints], device=device)

    def __call__(self, points: Tensor, frames: Tensor, draws: Draws) -> Tensor:
        """Corrupt (N, M, T, V, C), of which clip n has `frames[n]` frames; padding changes no draw."""
        _, people, longest, joints, _ = points.shape
        dice = draws.uniform(_CHANCE, len(CORRUPTIONS), 1, 1, 1, 1).unbind(1)
        hit = {name: die < self.chances.get(name, 0) for name, die in zip(CORRUPTIONS, dice, strict=True)}

        def per_point(purpose: int, channels: int) -> Tensor:
            return draws.uniform(purpose, longest, people, joints, channels).transpose(1, 2)

        if "ni" in self.chances:
            noisy = hit["ni"] & _lowest(per_point(_NOISY, 1), round(NOISY_SHARE * joints), 3)
            sigma = (
                NOISE_IN_BONES * mean_bone_length(points[:, 0, ..., : self.dims], self.layout).nan_to_num()
            )
            noise = torch.erfinv(2 * per_point(_NOISE, self.dims) - 1) * (2**0.5 * sigma[:, None])
            points = torch.cat([points[..., : self.dims] + noisy * noise, points[..., self.dims :]], -1)
        if "rnd" in self.chances:
            dropped = _lowest(per_point(_DROPPED, 1), round(DROPPED_SHARE * joints), 3)
            points = points.masked_fill(hit["rnd"] & dropped, torch.nan)
        if "cfo" in self.chances:
            padding = torch.arange(longest, device=points.device) >= frames[:, None]
            occluded = _lowest(draws.uniform(_OCCLUDED, longest) + padding, min(OCCLUDED_FRAMES, longest), 1)
            hidden = occluded[:, None, :, None, None] & self.hands[:, None]
            points = points.masked_fill(hit["cfo"] & hidden, torch.nan)
        return points


def _lowest(values: Tensor, count: int, axis: int) -> Tensor:
    """A mask of the `count` lowest values along `axis`."""
    chosen = values.topk(count, axis, largest=False, sorted=False).indices
    return torch.zeros_like(values, dtype=torch.bool).scatter_(axis, chosen, True)
