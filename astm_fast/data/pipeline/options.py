"""The options that every step from raw points to model input reads."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from astm_fast.bindings.streams import USUAL_FPS
from astm_fast.data.array_ops import Array, namespace
from astm_fast.layouts import Layout, is_mediapipe

REPAIRS = ("full", "gaps", "off")
# A model answers rightly only on points that are repaired as its training clips were, so a run stores the
# version of the repair. A change of any step or constant takes a new version, and leaves the others as they
# are. docs/reference/preprocessing.md says how they differ.
REPAIR_VERSION = 2

# A graph has no float64, and rounds some ties otherwise, so it looks up the crops of clips this short.
_LISTED_LENGTHS = 2048

# Crop number k of n.
Crop = tuple[int, int]

# A width and a height.
Picture = tuple[float, float]


@dataclass(frozen=True)
class PreprocessingOptions:
    """What a model's input is made of.

    At test time the middle `crop` of a clip is resized to `frames`. When several crops are averaged, each
    covers `multi_crop` of it. `smoothing` is a mean over three frames.

    `repair` is "full"; or "gaps", which leaves a clean clip exactly as it is; or "off", which only drops the
    empty frames at either end. `up` is the vertical axis of the training clips, if they show one.
    Without `trim` every frame keeps its place, be it empty or a repeat, as a class for each frame requires.

    If the training clips are points in a picture, `in_fractions` says that their coordinates run from 0 to 1,
    not over pixels. Their y is to be multiplied by `aspect` for bones to have their usual `bone_lengths`.
    That is a guess, unless their `picture`, as width and height, was stated. `frame_rate` is their usual one.
    """

    frames: int = 64
    num_person: int = 1
    dims: int = 3
    scored: bool = False
    smoothing: bool = False
    crop: float = 0.95
    multi_crop: float = 0.85
    repair: str = "full"
    up: int | None = None
    bone_lengths: tuple[float, ...] | None = None
    aspect: float = 1.0
    in_fractions: bool = False
    trim: bool = True
    repair_version: int = REPAIR_VERSION
    picture: Picture | None = None
    frame_rate: float | None = None

    def __post_init__(self) -> None:
        for name in ("frames", "num_person"):
            if not isinstance(getattr(self, name), int) or getattr(self, name) < 1:
                raise ValueError(f"{name} must be a whole number, at least 1, not {getattr(self, name)!r}")
        for name in ("crop", "multi_crop"):
            if not 0 < getattr(self, name) <= 1:
                raise ValueError(f"{name} must be above 0 and at most 1, not {getattr(self, name)!r}")
        if self.dims not in (2, 3):
            raise ValueError(f"dims must be 2 or 3, not {self.dims!r}")
        if self.repair not in REPAIRS:
            raise ValueError(f"repair must be one of {', '.join(REPAIRS)}, not {self.repair!r}")
        if self.repair_version not in range(1, REPAIR_VERSION + 1):
            raise ValueError(f"its repair has version {self.repair_version!r}; upgrade astm-fast")
        if self.up not in (None, 0, 1, 2):
            raise ValueError(f"up must be an axis from 0 to 2, not {self.up!r}")
        if not self.aspect > 0:
            raise ValueError(f"aspect must be above 0, not {self.aspect!r}")
        if self.frame_rate is not None and not 0 < self.frame_rate < math.inf:
            raise ValueError(f"frame_rate must be above 0, not {self.frame_rate!r}")
        object.__setattr__(self, "picture", check_picture(self.picture))
        if self.bone_lengths is not None:  # JSON has lists
            object.__setattr__(self, "bone_lengths", tuple(map(float, self.bone_lengths)))

    @property
    def channels(self) -> int:
        """Of a raw point."""
        return self.dims + self.scored

    def rate(self, fps: float | None) -> int:
        """The frames in 1,000 seconds of a clip that states `fps`, or None, as the feature kernel takes them.

        Unless both the clip and the training clips state a rate, they are taken to have the same.
        """
        return max(round(1000 * ((fps or self.frame_rate) if self.frame_rate else USUAL_FPS)), 1)

    def window(self, frames: int | Array, crop: Crop = (0, 1)) -> tuple[Array, Array]:
        """The start and length of a test crop. Several are spread evenly from end to end.

        `frames` is a clip's length, or a tensor (N,) of lengths; the results are of the same kind.
        """
        number, count = crop
        if not 0 <= number < count:
            raise ValueError(f"crop must be (k, n) with 0 <= k < n, not {crop}")
        share = self.crop if count == 1 else self.multi_crop
        if isinstance(frames, int | Integral):
            length = max(round(int(frames) * share), 1)
        else:
            torch = namespace(frames)
            listed = torch.tensor([round(n * share) for n in range(_LISTED_LENGTHS)], device=frames.device)
            looked_up = listed.gather(0, frames.clamp(max=_LISTED_LENGTHS - 1))
            length = looked_up.where(frames < _LISTED_LENGTHS, (frames * share).round().long()).clamp(min=1)
        spare = frames - length
        start = spare // 2 if count == 1 else spare * number // (count - 1)
        return start, length

    def check(self, what: str, dims: int, scored: bool, layout: Layout) -> None:
        """Refuse points of another kind than the model's. A confidence can be spared, and MediaPipe's z."""
        if scored < self.scored or dims < self.dims or (dims > self.dims and not is_mediapipe(layout)):
            given, needed = _describe(dims, scored), _describe(self.dims, self.scored)
            raise ValueError(f"{what} has {given}, but the model takes {needed}")


def check_picture(picture: Any) -> Picture | None:
    """A width and a height above 0, or None, as a tuple."""
    if picture is None:
        return None
    sides = tuple(picture) if isinstance(picture, Iterable) else ()
    if len(sides) != 2 or not all(isinstance(side, Real) and 0 < float(side) < math.inf for side in sides):
        raise ValueError(
            f"picture must be a width and a height above 0, such as (1920, 1080), not {picture!r}"
        )
    return float(sides[0]), float(sides[1])


def _describe(dims: int, scored: bool) -> str:
    return f"{dims}D points {'with' if scored else 'without'} a confidence"
