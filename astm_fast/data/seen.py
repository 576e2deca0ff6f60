"""The clips that a run has seen, kept so that their copies are recognised in any other data."""

from dataclasses import dataclass
from itertools import product

import numpy as np

from astm_fast.data.store import ClipStore

_SAMPLED_POINTS = 64
_SIGNED_POINTS = 16
# An uncut recording is known by its beginning.
_SIGNED_FRAMES = 10_000
# In standard deviations of a clip's points: wider than rounding to millimetres or to whole pixels, and
# narrower than the difference between two takes of one action.
_TOLERANCE = 0.05
_GOLDEN_RATIO = (5**0.5 - 1) / 2
# Added to an action's start and end by those who cut it out: as annotated, with its end, or counting from 1.
_CUTS = ((0, 0), (0, 1), (-1, 0))


def signature(points: np.ndarray) -> np.ndarray:
    """A few numbers that one person's coordinates (T, V, D) keep through any export.

    They are the count of points that are not missing, and the Mahalanobis distances of some points from
    the mean, which no change of unit, origin, axes or aspect ratio affects.
    """
    present = points[~np.isnan(points[..., 0])]
    if not len(present):
        return np.full(1 + _SIGNED_POINTS, np.nan)
    # Steps of the golden ratio spread the sample over both frames and joints.
    places = np.arange(_SAMPLED_POINTS) * _GOLDEN_RATIO % 1
    sample = present[(places * len(present)).astype(int)].astype(np.float64)
    directions, spreads, _ = np.linalg.svd(sample - sample.mean(0), full_matrices=False)
    whitened = directions[:, spreads > 1e-4 * spreads[0]] * _SAMPLED_POINTS**0.5
    return np.append(len(present), np.linalg.norm(whitened[:_SIGNED_POINTS], axis=1))


def _signatures(store: ClipStore, indices: np.ndarray) -> np.ndarray:
    lengths = store.frames[indices].clip(max=_SIGNED_FRAMES) if store.annotations else store.frames[indices]
    spans = zip(store.offsets[indices], lengths, strict=True)
    points = np.asarray(store.points)[..., : store.dims]
    rows = [signature(points[start : start + frames]) for start, frames in spans]
    return np.array(rows, np.float32).reshape(-1, 1 + _SIGNED_POINTS)


@dataclass(frozen=True)
class SeenClips:
    """A row for each clip. `trained` is false for a validation clip. An unknown signature is NaN."""

    digests: np.ndarray
    signatures: np.ndarray
    trained: np.ndarray

    @classmethod
    def of(cls, store: ClipStore, train: np.ndarray, val: np.ndarray) -> "SeenClips":
        indices = np.concatenate([train, val])
        return cls(store.digests[indices], _signatures(store, indices), np.arange(len(indices)) < len(train))

    @classmethod
    def of_digests(cls, train: list[int], val: list[int]) -> "SeenClips":
        """Clips whose points are not at hand. Only their exact copies are recognised."""
        count = len(train) + len(val)
        unknown = np.full((count, 1 + _SIGNED_POINTS), np.nan, np.float32)
        return cls(np.array(train + val, np.uint64), unknown, np.arange(count) < len(train))

    def __add__(self, other: "SeenClips") -> "SeenClips":
        columns = zip(vars(self).values(), vars(other).values(), strict=True)
        return SeenClips(*(np.concatenate(pair) for pair in columns))

    def before(self, split: str) -> "SeenClips":
        """Those that a clip of `split` must not repeat. Validation clips steer a run too, so they count."""
        if split != "val":
            return self
        return SeenClips(*(column[self.trained] for column in vars(self).values()))

    def copies(self, store: ClipStore, indices: np.ndarray) -> np.ndarray:
        """For each clip at `indices`, whether it is the same recording as one of these."""
        found = np.isin(store.digests[indices], self.digests)
        return found | self._among(_signatures(store, indices))

    def cut_from(self, store: ClipStore, indices: np.ndarray) -> np.ndarray:
        """For each recording at `indices`, whether one of its annotated actions is one of these clips."""
        if not store.annotations:
            return np.zeros(len(indices), bool)
        recordings, signatures = [], []
        for i in indices:
            for (start, end, _), (before, after) in product(store.annotations[i].actions, _CUTS):
                for person in store.excerpt(i, start + before, end + after):
                    recordings.append(i)
                    signatures.append(signature(person[..., : store.dims]))
        found = self._among(np.reshape(signatures, (-1, 1 + _SIGNED_POINTS)))
        return np.isin(indices, np.array(recordings)[found])

    def _among(self, signatures: np.ndarray) -> np.ndarray:
        from scipy.spatial import KDTree  # slow to import

        found, signed = np.zeros(len(signatures), bool), np.isfinite(signatures).all(1)
        ours = self.signatures[np.isfinite(self.signatures).all(1)]
        if len(ours):
            distances, _ = KDTree(ours).query(signatures[signed], p=np.inf, distance_upper_bound=_TOLERANCE)
            found[signed] = np.isfinite(distances)
        return found
