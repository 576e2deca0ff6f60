"""The preprocessing that a run stores, and the repair of single clips by it. NumPy only."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from astm_fast.data.clip import TOO_DOUBTFUL, Clip, NobodyError
from astm_fast.data.pipeline.measures import find_picture, find_units, find_up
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
        """Suit the clips of `store` whose indices are `train`. `settings` override any field.

        A confidence, and a depth that was guessed from a picture, mean something else for each estimator. So
        a model takes neither, unless `repair` is "off".
        """
        layout, sampled = store.layout, train[:: len(train) // _SAMPLE + 1]
        form: dict[str, Any] = {"dims": int(store.dims), "scored": bool(store.scored)}
        if settings.get("repair") != "off":
            flat = store.dims == 2 or find_units((store[i].points[0, ..., :3] for i in sampled), layout)
            form = {"dims": 2 if flat else 3, "scored": False}
        form["frame_rate"] = store.frame_rate(train)
        kind = cls(**form | settings)
        kind.check("the data", store.dims, store.scored, layout)
        people = store.people[train].copy()
        for i in np.flatnonzero(people > 1):  # fragments earn no slot
            people[i] = count_people(kind.take(store[train[i]], layout)[None], kind)[0]
        sample = (kind.take(store[i], layout)[None] for i in sampled)
        bodies = [repair(points, layout, kind).points[0, 0, :, :, : kind.dims] for points in sample]
        if store.scored and bodies and all(np.isnan(body).all() for body in bodies):
            raise NobodyError(f"nobody is in the training clips: {TOO_DOUBTFUL}")
        slots = _filled_slots(people, store.labels[train])
        found: dict[str, Any] = {"num_person": slots, "up": find_up(bodies, layout)}
        if kind.repair == "full":
            found |= find_picture(bodies, layout, kind.picture)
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

    def take(self, clip: Clip, layout: Layout) -> np.ndarray:
        """The points of a clip on `layout`, without the channels that the model does not take."""
        if (clip.dims, clip.scored) == (self.dims, self.scored):
            return clip.points
        self.check(clip.name or "the clip", clip.dims, clip.scored, layout)
        return replace(clip, layout=layout).to_form(layout, self.dims, self.scored).points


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
    """`points` (M, T, V, C) in the order of the slots, the raw clip's people who found none, and its rate."""

    points: np.ndarray
    left_out: tuple[int, ...]
    fps: float | None = None


def repair_clip(clip: Clip, layout: Layout, preprocessing: Preprocessing) -> RepairedClip:
    """Check and repair a clip whose joints are in `layout`'s order."""
    name, point = clip.name or "the clip", (layout.num_joints, clip.points.shape[-1])
    if clip.points.shape[2:] != point:
        raise ValueError(f"{name}: expected points (M, T, {point[0]}, {point[1]}), not {clip.points.shape}")
    if clip.points.size:
        repaired = repair(
            preprocessing.take(clip, layout).astype(np.float32, copy=False)[None], layout, preprocessing
        )
        if people := int(repaired.people[0]):
            left_out = repaired.order[0, preprocessing.num_person : people]
            return RepairedClip(repaired.points[0, :people], tuple(sorted(left_out.tolist())), clip.fps)
    cause = f": {TOO_DOUBTFUL}" if clip.scored and np.isfinite(clip.points).any() else ""
    raise NobodyError(f"{name}: nobody is in it{cause}")
