"""Robustness tests: the three of ASTM-Net's paper, and a camera that misses the legs."""

from collections.abc import Mapping

import torch
from torch import Tensor

from astm_fast.data.pipeline.draws import CORRUPTION, DROPPED, NOISE, NOISY, OCCLUDED, Draws
from astm_fast.data.pipeline.resampling import mean_bone_length
from astm_fast.layouts import Layout, parts

CORRUPTIONS = {
    "rnd": "30% of the joints are missing in each frame",
    "cfo": "the hands are missing in 10 frames",
    "ni": "20% of the joints in each frame get Gaussian noise of about 0.1 m",
}
_LEGS = {"legs": "nothing from the hips down is ever seen"}
DROPPED_SHARE, OCCLUDED_FRAMES, NOISY_SHARE = 0.3, 10, 0.2
# The paper's 0.1 m is about half a mean bone. In bones it holds in any unit, pixels too.
NOISE_IN_BONES = 0.5


def corruptions_for(layout: Layout) -> dict[str, str]:
    """The paper's `CORRUPTIONS`, and "legs" if the layout has any."""
    return CORRUPTIONS | (_LEGS if parts.legs(layout) else {})


class Corruptor:
    """Applies each corruption named in `chances` to a clip with that probability."""

    def __init__(self, chances: Mapping[str, float], layout: Layout, dims: int, device: torch.device) -> None:
        for name in chances:
            if name not in (known := CORRUPTIONS | _LEGS):
                raise ValueError(f"unknown corruption {name!r}; expected one of {', '.join(known)}")
        self.chances = {name: chance for name, chance in chances.items() if chance > 0}
        self.layout, self.dims = layout, dims
        joints = range(layout.num_joints)
        # A layout that names no hands loses the tips of all its limbs.
        hands = layout.hands or set(joints) - set(layout.parents)
        self.hands = torch.tensor([joint in hands for joint in joints], device=device)
        legs = parts.legs(layout)
        if "legs" in self.chances and not legs:
            raise ValueError(f"layout {layout.name} has no legs to hide: it needs a `hip` and a `neck`")
        self.legs = torch.tensor([joint in legs for joint in joints], device=device)

    def __call__(self, points: Tensor, frames: Tensor, draws: Draws) -> Tensor:
        """Corrupt (N, M, T, V, C), of which clip n has `frames[n]` frames; padding changes no draw."""
        steps = {"ni": self._shake, "rnd": self._drop, "cfo": self._occlude, "legs": self._hide_legs}
        for (name, corrupt), die in zip(steps.items(), draws.uniform(CORRUPTION, len(steps)).T, strict=True):
            if name not in self.chances:
                continue
            hit = die < self.chances[name]
            if points.is_cuda:  # where picking the clips out would wait for the device
                points = torch.where(hit.view(-1, 1, 1, 1, 1), corrupt(points, frames, draws), points)
            elif len(clips := hit.nonzero()[:, 0]):
                corrupted = corrupt(points[clips], frames[clips], Draws(draws.keys[clips]))
                points = points.index_copy(0, clips, corrupted)
        return points

    def _shake(self, points: Tensor, frames: Tensor, draws: Draws) -> Tensor:
        coordinates, score = points[..., : self.dims], points[..., self.dims :]
        sigma = NOISE_IN_BONES * mean_bone_length(coordinates[:, 0], self.layout).nan_to_num()
        normal = 2**0.5 * torch.erfinv(2 * _per_point(draws, NOISE, points, self.dims) - 1)
        noisy = _lowest(_per_point(draws, NOISY, points, 1), round(NOISY_SHARE * points.shape[3]), 3)
        return torch.cat([coordinates + noisy * sigma[:, None] * normal, score], -1)

    def _drop(self, points: Tensor, frames: Tensor, draws: Draws) -> Tensor:
        dropped = _lowest(_per_point(draws, DROPPED, points, 1), round(DROPPED_SHARE * points.shape[3]), 3)
        return points.masked_fill(dropped, torch.nan)

    def _occlude(self, points: Tensor, frames: Tensor, draws: Draws) -> Tensor:
        longest = points.shape[2]
        padding = torch.arange(longest, device=points.device) >= frames[:, None]
        occluded = _lowest(draws.uniform(OCCLUDED, longest) + padding, min(OCCLUDED_FRAMES, longest), 1)
        return points.masked_fill(occluded[:, None, :, None, None] & self.hands[:, None], torch.nan)

    def _hide_legs(self, points: Tensor, frames: Tensor, draws: Draws) -> Tensor:
        return points.masked_fill(self.legs[:, None], torch.nan)


def _per_point(draws: Draws, purpose: int, points: Tensor, channels: int) -> Tensor:
    _, people, frames, joints, _ = points.shape
    return draws.uniform(purpose, frames, people, joints, channels).transpose(1, 2)


def _lowest(values: Tensor, count: int, axis: int) -> Tensor:
    """A mask of the `count` lowest values along `axis`."""
    chosen = values.topk(count, axis, largest=False, sorted=False).indices
    return torch.zeros_like(values, dtype=torch.bool).scatter_(axis, chosen, True)
