"""The preprocessing that a run stores, and the repair of single clips by it. NumPy only."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from astm_fast.data.clip import TOO_DOUBTFUL, Clip, NobodyError
from astm_fast.data.pipeline.measures import find_picture, find_up
from astm_fast.data.pipeline.options import PreprocessingOptions
from astm_fast.data.pipeline.repair import count_people, repair
from astm_fast.layouts import Layout

if TYPE_CHECKING:
    from astm_fast.data.store import ClipStore

# So many training clips are enough to measure the camera by.
_SAMPLE = 300


@dataclass(frozen=True)
class Preprocessing(PreprocessingOptions):
    """The options of a model's input, as they are fitted to its training clips and stored with it."""

    @classmethod
    def for_store(cls, store: "ClipStore", train: np.ndarray, **settings: Any) -> "Preprocessing":
        """Suit the clips of `store` whose indices are `train`. `settings` override any field."""
        kind = cls(**{"dims": int(store.dims), "scored": bool(store.scored), **settings})
        people = store.people[train].copy()
        for i in np.flatnonzero(people > 1):  # fragments earn no slot
            people[i] = count_people(store[train[i]].points[None], kind)[0]
        sample = (store[i].points[None] for i in train[:: len(train) // _SAMPLE + 1])
        bodies = [repair(points, store.layout, kind).points[0, 0, :, :, : kind.dims] for points in sample]
        if kind.scored and bodies and all(np.isnan(body).all() for body in bodies):
            raise NobodyError(f"nobody is in the training clips: {TOO_DOUBTFUL}")
        slots = _filled_slots(people, store.labels[train])
        found: dict[str, Any] = {"num_person": slots, "up": find_up(bodies, store.layout)}
        if kind.repair == "full":
            found |= find_picture(bodies, store.layout)
        return replace(kind, **found | settings)

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> "Preprocessing":
        """Undo `to_dict`. A checkpoint of format 1 has no `repair`, and learnt on clips as they were."""
        fields = {"repair": "gaps", "repair_version": 1, **fields}
        if proportions := fields.pop("proportions", None):  # each bone's width and height, in format 2
            fields["bone_lengths"] = (*np.hypot(*proportions), 0)
        return cls(**fields)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def _filled_slots(people: np.ndarray, labels: np.ndarray) -> int:
    """A slot counts if one clip in twenty fills it, or most clips of some class do.

    The input norm of a slot that is almost always empty would blow up the one stray body that lands there.
    """
    classes = np.unique(labels, return_inverse=True)[1]
    slots = 1
    while (filled := people > slots).any():
        by_class = np.bincount(classes, filled)
        if filled.mean() < 0.05 and not ((by_class >= 3) & (by_class > np.bincount(classes) / 2)).any():
            break
        slots += 1
    return slots


class RepairedClip(NamedTuple):
    """`points` (M, T, V, C) in the order of the slots, and the people of the raw clip who found no slot."""

    points: np.ndarray
    left_out: tuple[int, ...]


def repair_clip(clip: Clip, layout: Layout, preprocessing: Preprocessing) -> RepairedClip:
    """Check and repair a clip whose joints are in `layout`'s order."""
    name, point = clip.name or "the clip", (layout.num_joints, preprocessing.channels)
    preprocessing.check(name, clip.dims, clip.scored)
    if clip.points.shape[2:] != point:
        raise ValueError(f"{name}: expected points (M, T, {point[0]}, {point[1]}), not {clip.points.shape}")
    if clip.points.size:
        repaired = repair(clip.points.astype(np.float32, copy=False)[None], layout, preprocessing)
        if people := int(repaired.people[0]):
            left_out = repaired.order[0, preprocessing.num_person : people]
            return RepairedClip(repaired.points[0, :people], tuple(sorted(left_out.tolist())))
    cause = f": {TOO_DOUBTFUL}" if clip.scored and np.isfinite(clip.points).any() else ""
    raise NobodyError(f"{name}: nobody is in it{cause}")
