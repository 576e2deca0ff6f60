"""Whether a clip is like anything that a model was taught: by its embedding, and by the body itself.

A checkpoint stores both tests. They hold means over classes, and nothing of any one clip.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from astm_fast.data.pipeline.repair import squared_ranges
from astm_fast.layouts import Layout, parts

# A clip is known from this familiarity up. The typical training clip has about 1.
KNOWN = 0.5
UPSIDE_DOWN, LYING, SCATTERED, STILL = "upside down", "lying", "not a body", "motionless"

# At most this share of the augmented training clips is unknown.
_MOST_UNKNOWN = 0.02
# A class that was not learnt has a cosine near 0, and would make every clip familiar.
_LOOSEST = 0.5
_SAMPLED_FRAMES = 8
# In a few neighbouring joints, such as a face, bones are as long as any other distance.
_LEAST_BONES = 8
# The joints that are seen tell which way is up if they hold this share of the usual spread in height.
_LEAST_HEIGHT = 0.55
# In degrees from upright: the room beyond the most tilted class, and the tilt that any data allows.
_TILT_ROOM, _ALLOWED_TILT = 20, 50
# Beyond this tilt a body is upside down. A head alone, which nods, tells nothing less.
_INVERTED = 110
# In radii of the body: a class that moves less may be a held pose, and a clip that moves more is never still.
_HELD_POSE, _MOVING = 0.5, 0.25


@dataclass(frozen=True, eq=False)
class Prototypes:
    """The mean embedding of each class, in a space where clips vary alike in all directions within a class.

    `(embedding - centre) @ whitening` leads there. `directions` (classes, C) are the means as unit vectors,
    each divided by the cosine that its typical training clip has with it.
    """

    centre: np.ndarray
    whitening: np.ndarray
    directions: np.ndarray

    @classmethod
    def fit(cls, embeddings: np.ndarray, labels: np.ndarray, slack: float = 1.0) -> "Prototypes":
        """From augmented training clips. Every familiarity is multiplied by `slack`."""
        embeddings = embeddings.astype(np.float64)
        classes, labels = np.unique(labels, return_inverse=True)
        means = np.stack([embeddings[labels == i].mean(0) for i in range(len(classes))])
        residuals = embeddings - means[labels]
        variances, axes = np.linalg.eigh(residuals.T @ residuals / len(residuals))
        # A few hundred clips leave the smallest variances too small, so all get the mean one added.
        variances += max(variances.mean(), 1e-4 * means.var(0).mean(), 1e-12)
        whitening = (axes * (variances / variances.min()) ** -0.5) @ axes.T
        centre = means.mean(0)
        directions = _unit((means - centre) @ whitening)
        # Some classes are tighter than others, so each is measured by its own clips.
        own = (_unit((embeddings - centre) @ whitening) * directions[labels]).sum(1)
        medians = np.array([np.median(own[labels == i]) for i in range(len(classes))])
        directions /= medians.clip(min=_LOOSEST)[:, None]
        cosines = cls(centre, whitening, directions).familiarity(embeddings)
        typical = max(min(np.median(cosines), np.quantile(cosines, _MOST_UNKNOWN) / KNOWN), 1e-3)
        return cls(*(it.astype(np.float32) for it in (centre, whitening, directions * slack / typical)))

    def familiarity(self, embeddings: np.ndarray) -> np.ndarray:
        """Of each row of `embeddings` (N, C): about 1 for a typical training clip, and 0 for no likeness."""
        # Not `@`: the threads of NumPy's BLAS would go on spinning, and slow the next model call severalfold.
        whitened = np.einsum("nc,cd->nd", embeddings - self.centre, self.whitening)
        return np.einsum("nd,kd->nk", _unit(whitened), self.directions).max(1).clip(min=0)


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-12)


@dataclass(frozen=True)
class Posture:
    """What all the taught bodies have in common. A network gives any input some class's embedding.

    `heights` is each joint's usual place along the vertical axis `up`. A body's *uprightness* is the cosine
    of its pose with those heights: near 1 standing, 0 lying and -1 on its head. Its *scatter* is the length
    of its bones against the distance between any two joints: about 0.4 for a person and 1 for random points.
    Its *tilt* is the angle of its trunk with the vertical, in degrees, and its *movement* the range of the
    joint that moves most, in radii of the body. By default those two pass every clip.
    """

    up: int | None
    heights: Sequence[float]
    least_uprightness: float
    most_scatter: float
    most_tilt: float = 180.0
    least_movement: float = 0.0

    @classmethod
    def fit(
        cls, bodies: Sequence[np.ndarray], labels: np.ndarray, layout: Layout, up: int | None
    ) -> "Posture":
        """From repaired coordinates (T, V, D). The limits leave room around the most extreme class."""
        poses = [_Poses(body) for body in bodies]
        heights = np.mean([pose.heights(up or 0) for pose in poses], axis=0)
        measures = np.array([(pose.uprightness(heights, up or 0), pose.scatter(layout)) for pose in poses])
        uprightness, scatter = np.array([np.median(measures[labels == i], 0) for i in np.unique(labels)]).T
        least_uprightness = min(uprightness.min() - 0.5, -0.1)
        most_scatter = max(scatter.max() + 0.2, 0.8)

        # A pose that clips begin or end in, as a fall does, may be held. One that they pass through is not.
        held = np.array([pose.tilts(layout, heights, up or 0)[[0, -1]].max() for pose in poses])
        movements = np.array([pose.movement() for pose in poses])
        classes = [labels == i for i in np.unique(labels)]
        tilt = max(np.quantile(held[own], 0.75) for own in classes)
        most_tilt = max(tilt + _TILT_ROOM, _ALLOWED_TILT)
        movement = min(np.median(movements[own]) for own in classes)
        least_movement = min(movement / 4, _MOVING) if movement >= _HELD_POSE else 0

        limits = (least_uprightness, most_scatter, most_tilt, least_movement)
        return cls(up, heights.round(3).tolist(), *(round(float(it), 3) for it in limits))

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any], layout: Layout) -> "Posture":
        """Undo `to_dict`, for a checkpoint of any format whose skeleton is `layout`."""
        posture = cls(**fields)
        if len(posture.heights) != layout.num_joints or posture.up not in (None, 0, 1, 2):
            raise ValueError("its posture does not fit its layout")
        return posture

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def reason(self, body: np.ndarray, layout: Layout) -> str | None:
        """What sets these repaired coordinates (T, V, D) apart from every taught body, if anything does."""
        poses = _Poses(body)
        if poses.scatter(layout) > self.most_scatter:
            return SCATTERED
        if self.up is not None:
            heights = np.array(self.heights)
            if poses.uprightness(heights, self.up) < self.least_uprightness:
                return UPSIDE_DOWN
            tilts = poses.tilts(layout, heights, self.up)
            if np.median(tilts) > max(self.most_tilt, _INVERTED):
                return UPSIDE_DOWN
            if tilts[[0, -1]].min() > self.most_tilt:
                return LYING
        if self.least_movement and poses.movement() < self.least_movement:
            return STILL
        return None

    oddity = reason


class _Poses:
    """A few frames of a body, each centred on the mean of its joints. Missing joints count for nothing."""

    def __init__(self, body: np.ndarray) -> None:
        self.body = body
        body = body[:: -(-len(body) // _SAMPLED_FRAMES)].astype(np.float64)
        self.seen = ~np.isnan(body[..., :1])
        self.counts = self.seen.sum(1, keepdims=True).clip(min=1)
        self.points = self._centred(body)
        self.size = max(float(np.linalg.norm(self.points)), 1e-30)

    def _centred(self, values: np.ndarray) -> np.ndarray:
        values = np.where(self.seen, values, 0)
        return (values - values.sum(1, keepdims=True) / self.counts) * self.seen

    @property
    def radius(self) -> float:
        return float(self.size / max(self.seen.sum(), 1) ** 0.5)

    def heights(self, up: int) -> np.ndarray:
        return self.points[..., up].mean(0) / self.radius

    def movement(self) -> float:
        coordinates = np.moveaxis(self.body, 2, 0)[:, None, None]
        return float(squared_ranges(coordinates).max()) ** 0.5 / self.radius

    def tilts(self, layout: Layout, heights: np.ndarray, up: int) -> np.ndarray:
        """In the frames that show the trunk. Without any, a head that hangs down tells; else it is 0."""
        hip, neck, face = list(layout.hip), list(layout.neck), parts.face(layout)
        tilts = self._tilts(hip, neck, heights, up)
        if face and not len(tilts):
            head = self._tilts(neck, face, heights, up)
            tilts = np.where(head > _INVERTED, head, 0)
        return tilts if len(tilts) else np.zeros(1)

    def _tilts(self, lower: list[int], upper: list[int], heights: np.ndarray, up: int) -> np.ndarray:
        """Of the line from the middle of the `lower` joints to that of the `upper` ones."""
        rise = np.sign(heights[upper].mean() - heights[lower].mean())  # a picture's y points down
        with np.errstate(invalid="ignore", divide="ignore"):
            start, end = (self.points[:, it].sum(1) / self.seen[:, it].sum(1) for it in (lower, upper))
            cosines = (end - start)[:, up] / rise / np.linalg.norm(end - start, axis=1)
        return np.degrees(np.arccos(cosines[np.isfinite(cosines)].clip(-1, 1)))

    def uprightness(self, heights: np.ndarray, up: int) -> float:
        """0 for a small part of a body: without legs, raised arms look like a headstand."""
        usual = self._centred(heights[:, None])[..., 0]
        spreads = np.linalg.norm(usual, axis=1)
        if spreads.max() <= _LEAST_HEIGHT * np.linalg.norm(heights - heights.mean()):
            return 0.0
        return float(np.vdot(usual, self.points[..., up]) / self.size / np.linalg.norm(spreads))

    def scatter(self, layout: Layout) -> float:
        """0 if too few bones are seen to tell."""
        parents = np.array(layout.parents)
        whole = self.seen & self.seen[:, parents] & (parents != np.arange(len(parents)))[:, None]
        if whole.sum(1).max() < _LEAST_BONES:
            return 0.0
        bones = (self.points - self.points[:, parents]) * whole
        bone_length = np.linalg.norm(bones) / whole.sum() ** 0.5
        any_distance = self.size * (2 / (self.counts - 1).sum()) ** 0.5
        return float(bone_length / any_distance)
