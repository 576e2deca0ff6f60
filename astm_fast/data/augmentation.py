"""The random crop, rotation, scale and mirroring of a training clip, as inputs of the feature kernel."""

import math
from dataclasses import asdict, dataclass

import torch
from torch import Tensor

from astm_fast.data.corruptions import CORRUPTIONS
from astm_fast.data.draws import Draws
from astm_fast.data.preprocessing import FRAMES, LENGTH, MIRRORED, START
from astm_fast.layouts import Layout


@dataclass(frozen=True)
class Augmentation:
    """How training clips vary. The defaults suit any data: what cannot apply to it is left out.

    A clip keeps from `min_crop` to all of its frames, and is scaled by up to `scale` either way. It is
    rotated by up to `rotation` radians about each axis, or in its plane if it is 2D; but 3D points whose
    vertical is known turn by up to `yaw` about that. `mirror`, `rnd`, `cfo` and `ni` are the probabilities
    of swapping left and right, and of the three corruptions.
    """

    min_crop: float = 0.7
    rotation: float = 0.3
    yaw: float = 1.05
    scale: float = 0.1
    mirror: float = 0.0
    rnd: float = 0.0
    cfo: float = 0.0
    ni: float = 0.0

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            limit = {"rotation": 2 * math.pi, "yaw": 2 * math.pi}.get(name, 1)
            if not 0 <= value <= limit:
                unit = " radians" * (limit != 1)
                raise ValueError(f"{name} must be from 0 to {limit:.3g}{unit}, not {value!r}")

    @property
    def corruptions(self) -> dict[str, float]:
        return {name: getattr(self, name) for name in CORRUPTIONS}


class Augmenter:
    """Draws an `Augmentation` for each clip, in a few small operations that never wait for the device."""

    def __init__(self, settings: Augmentation, layout: Layout, dims: int, device: torch.device) -> None:
        if settings.mirror and not layout.pairs:
            raise ValueError(f"mirror needs left and right `pairs`, and layout {layout.name} has none")
        self.mirror = settings.mirror
        # The vertical comes last, so that a camera is tilted about its own axes and then walks around.
        axes = [2] if dims == 2 else sorted(range(3), key=lambda axis: axis == layout.up)
        angles = [settings.yaw if dims == 3 and axis == layout.up else settings.rotation for axis in axes]
        ranges = [(settings.min_crop, 1), (0, 1), (1 - settings.scale, 1 + settings.scale), (0, 1)]
        low, high = torch.tensor(ranges + [(-angle, angle) for angle in angles], dtype=torch.float32).T
        self.low, self.span = low.to(device), (high - low).to(device)

        # About axis a, a rotation is along[a] + cos * across[a] + sin * cross[a].
        eye = torch.eye(3, dtype=torch.float32)
        along = torch.diag_embed(eye[axes])
        cross = torch.linalg.cross(eye[None], eye[axes][:, None])
        self.along, self.across, self.cross = (
            part[:, :dims, :dims].to(device) for part in (along, eye - along, cross)
        )
        self.flip = (1 - 2 * eye[1 if layout.up == 0 else 0, :dims]).to(device)

    def __call__(self, windows: Tensor, draws: Draws) -> Tensor:
        """Set the crop and the mirroring in `windows`, and return the transforms (N, D, D)."""
        drawn = torch.addcmul(self.low, draws.uniform(0, len(self.low)), self.span)
        keep, position, scale, side = drawn[:, :4].unbind(1)
        frames = windows[:, FRAMES]
        windows[:, LENGTH] = (frames * keep).round().clamp(min=1).long().minimum(frames)
        spare = frames - windows[:, LENGTH]
        windows[:, START] = ((spare + 1) * position).long().minimum(spare)

        angles = drawn[:, 4:, None, None]
        turns = (self.along + angles.cos() * self.across + angles.sin() * self.cross).unbind(1)
        transforms = turns[0] * scale[:, None, None]
        for turn in turns[1:]:
            # Not a matrix product, which autocast and TF32 would round.
            transforms = (turn[..., None] * transforms[:, None]).sum(2)
        if self.mirror:
            windows[:, MIRRORED] = mirrored = side < self.mirror
            transforms = torch.where(mirrored[:, None, None], transforms * self.flip, transforms)
        return transforms.contiguous()
