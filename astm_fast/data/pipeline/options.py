"""The options that every step from raw points to model input reads."""

from dataclasses import dataclass
from numbers import Integral

from astm_fast.data.array_ops import Array, namespace

REPAIRS = ("full", "gaps", "off")
# A model answers rightly only on points that are repaired as its training clips were, so a run stores the
# version of the repair. A change of any step or constant takes a new version, and leaves the others as they
# are. Version 1 repairs each window of a recording alone; version 2 reads the frames around it too.
REPAIR_VERSION = 2

# A graph has no float64, and rounds some ties otherwise, so it looks up the crops of clips this short.
_LISTED_LENGTHS = 2048

# Crop number k of n.
Crop = tuple[int, int]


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
        if self.bone_lengths is not None:  # JSON has lists
            object.__setattr__(self, "bone_lengths", tuple(map(float, self.bone_lengths)))

    @property
    def channels(self) -> int:
        """Of a raw point."""
        return self.dims + self.scored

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

    def check(self, what: str, dims: int, scored: bool) -> None:
        """Refuse points of another kind than the model's."""
        if (dims, scored) != (self.dims, self.scored):
            given, needed = _describe(dims, scored), _describe(self.dims, self.scored)
            raise ValueError(f"{what} has {given}, but the model takes {needed}")


def _describe(dims: int, scored: bool) -> str:
    return f"{dims}D points {'with' if scored else 'without'} a confidence"
