"""How training clips vary: the settings, and the random inputs that they give to the feature kernel."""

import math
from dataclasses import asdict, dataclass, fields

import torch
from torch import Tensor

from astm_fast.data.pipeline.draws import AUGMENTATION, Draws
from astm_fast.data.pipeline.resampling import BONES_PER_UNIT, FRAMES, LENGTH, MIRRORED, START
from astm_fast.layouts import Layout, parts
from astm_fast.ops.high_order_features import Variation


@dataclass(frozen=True)
class Augmentation:
    """How training clips vary. The defaults suit any data: what cannot apply to it is left out.

    Attributes:
        min_crop: a clip keeps from this share to all of its frames.
        warp: the speed varies smoothly within a clip, by up to this share either way.
        rotation: the largest turn about each axis, or in the plane of 2D points, in radians.
        yaw: replaces `rotation` about the vertical, for 3D points whose vertical is known.
        scale: the size changes by up to this share either way.
        shear: each coordinate gains up to this share of each other one.
        stretch: each bone's length changes by up to this share either way.
        mirror: the probability of swapping left and right. *Chosen* by `train`.
        noise: in half of the clips, a fifth of the points get noise of up to this many bone lengths.
            *Chosen* by `train`.
        hide_legs: the probability that a clip shows nothing from the knees down.
        hide_face: the probability that a clip shows no joint of the head.
        hide_joints: in half of the clips, the probability that each joint is hidden. *Chosen* by `train`.
        rnd: the probability that a clip lacks random joints in each frame.
        cfo: the probability that a clip lacks its hands in some frames.
        ni: the probability that random joints in each frame of a clip get Gaussian noise.
    """

    min_crop: float = 0.7
    rotation: float = 0.3
    yaw: float = 1.05
    scale: float = 0.3
    mirror: float = 0.0
    rnd: float = 0.0
    cfo: float = 0.0
    ni: float = 0.0
    shear: float = 0.3
    stretch: float = 0.2
    warp: float = 0.8
    noise: float = 0.5
    hide_legs: float = 0.2
    hide_face: float = 0.1
    hide_joints: float = 0.1

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            limit = {"rotation": 2 * math.pi, "yaw": 2 * math.pi}.get(name, 1)
            if not 0 <= value <= limit:
                unit = "" if limit == 1 else " radians"
                raise ValueError(f"{name} must be from 0 to {limit:.3g}{unit}, not {value!r}")

    @property
    def corruptions(self) -> dict[str, float]:
        return {"rnd": self.rnd, "cfo": self.cfo, "ni": self.ni}


NO_AUGMENTATION = Augmentation(**{field.name: 0 for field in fields(Augmentation)} | {"min_crop": 1})


class Augmenter:
    """Draws an `Augmentation` for each clip, in a few small operations that never wait for the device."""

    def __init__(
        self, settings: Augmentation, layout: Layout, dims: int, device: torch.device, frames: int
    ) -> None:
        if settings.mirror and not layout.pairs:
            raise ValueError(f"mirror needs left and right `pairs`, and layout {layout.name} has none")
        self.settings, self.dims = settings, dims
        # The vertical comes last, so that a camera is tilted about its own axes and then walks around.
        axes = [2] if dims == 2 else sorted(range(3), key=lambda axis: axis == layout.up)
        angles = [settings.yaw if dims == 3 and axis == layout.up else settings.rotation for axis in axes]
        eye = torch.eye(3, dtype=torch.float32)
        shears = (settings.shear * (1 - eye[:dims, :dims])).flatten().tolist()
        # Uniform noise of this reach has a standard deviation of `noise` bones.
        loudest = math.sqrt(3) * settings.noise / BONES_PER_UNIT

        # The range of every number that a clip draws. A draw below 0 stands for "not in this clip".
        ranges: dict[str, list[tuple[float, float]]] = {
            "keep": [(settings.min_crop, 1)],
            "start": [(0, 1)],
            "scale": [(1 - settings.scale, 1 + settings.scale)],
            "side": [(0, 1)],
            "angles": [(-angle, angle) for angle in angles],
            "shears": [(-shear, shear) for shear in shears],
            "warps": [(-settings.warp / 2, settings.warp / 2)] * 2,
            "noise": [(-loudest, loudest)],
            "stretches": [(-settings.stretch, settings.stretch)] * layout.num_joints,
            "parts": [(0, 1)] * 3,
            "joints": [(0, 1)] * layout.num_joints,
        }
        self.counts = {name: len(spans) for name, spans in ranges.items()}
        low, high = torch.tensor([span for spans in ranges.values() for span in spans], dtype=torch.float32).T
        self.low, self.span = low.to(device), (high - low).to(device)

        # About axis a, a rotation is along[a] + cos * across[a] + sin * cross[a].
        along = torch.diag_embed(eye[axes])
        cross = torch.linalg.cross(eye[None], eye[axes][:, None])
        self.along, self.across, self.cross = (
            part[:, :dims, :dims].to(device) for part in (along, eye - along, cross)
        )
        self.eye = eye[:dims, :dims].to(device)
        self.flip = (1 - 2 * eye[1 if layout.up == 0 else 0, :dims]).to(device)

        # Two waves in time, which leave both ends where they are. Each one's slope is at most 1.
        phase = torch.linspace(0, math.pi, frames, dtype=torch.float32)
        waves = torch.stack([phase.sin(), (2 * phase).sin() / 2]) * (frames - 1) / math.pi
        self.ticks, self.waves = torch.arange(frames, device=device), waves.to(device)

        # A joint is hidden if its part's draw is below its entry. The hips go less often than the knees.
        chances = torch.zeros(2, layout.num_joints, dtype=torch.float32)
        chances[0, parts.legs(layout)] = settings.hide_legs * 3 / 4
        chances[0, parts.lower_legs(layout)] = settings.hide_legs
        chances[1, parts.face(layout)] = settings.hide_face
        self.chances = chances.to(device)

    def __call__(self, windows: Tensor, draws: Draws) -> Variation:
        """Set the crop and the mirroring in `windows` (N, 8), and return the rest of what was drawn."""
        numbers = torch.addcmul(self.low, draws.uniform(AUGMENTATION, len(self.low)), self.span)
        drawn = dict(zip(self.counts, numbers.split(list(self.counts.values()), 1), strict=True))

        frames = windows[:, FRAMES]
        windows[:, LENGTH] = (frames * drawn["keep"][:, 0]).round().clamp(min=1).long().minimum(frames)
        spare = frames - windows[:, LENGTH]
        windows[:, START] = ((spare + 1) * drawn["start"][:, 0]).long().minimum(spare)

        transforms = self._transforms(drawn["scale"], drawn["shears"], drawn["angles"])
        if self.settings.mirror:
            windows[:, MIRRORED] = mirrored = drawn["side"][:, 0] < self.settings.mirror
            transforms = torch.where(mirrored[:, None, None], transforms * self.flip, transforms)
        return Variation(
            transforms=transforms.contiguous(),
            positions=self._positions(drawn["warps"], windows[:, LENGTH]),
            hidden=self._hidden(drawn["parts"], drawn["joints"]),
            stretches=drawn["stretches"].contiguous(),
            noise=drawn["noise"][:, 0].clamp(min=0),
            keys=draws.keys,
        )

    def _transforms(self, scale: Tensor, shears: Tensor, angles: Tensor) -> Tensor:
        transforms = (self.eye + shears.unflatten(1, self.eye.shape)) * scale[:, None]
        angles = angles[:, :, None, None]
        for turn in (self.along + angles.cos() * self.across + angles.sin() * self.cross).unbind(1):
            # Not a matrix product, which autocast and TF32 would round.
            transforms = (turn[..., None] * transforms[:, None]).sum(2)
        return transforms

    def _positions(self, warps: Tensor, lengths: Tensor) -> Tensor:
        last = lengths[:, None] - 1
        shifts = (warps[:, :, None] * self.waves).sum(1)
        return self.ticks * last + (shifts * last).round().long()

    def _hidden(self, for_parts: Tensor, for_joints: Tensor) -> Tensor:
        in_a_part = (for_parts[:, :2, None] < self.chances).any(1)
        singly = (for_parts[:, 2:] < 0.5) & (for_joints < self.settings.hide_joints)
        return in_a_part | singly
