"""The clips that a run has seen, kept so that their copies are recognised in any other data."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import product

import numpy as np

from astm_fast.data.store import ClipStore

# Stored signatures fix these three, and the next.
_SAMPLED_POINTS, _SIGNED_POINTS, _JITTER_POINTS = 64, 16, 128
# An uncut recording is known by its beginning.
_SIGNED_FRAMES = 10_000
# In standard deviations of a clip's points: wider than rounding to millimetres or to whole pixels, and
# narrower than the difference between two takes of one action.
_TOLERANCE = 0.05
# A clip that never moves has no jitter to go by, so only float32's rounding may set it apart from its copy.
_STILL_TOLERANCE = 1e-4
# The cosine of two clips' jitter: halfway between a copy's 1 and the 0 ± 0.11 of independent noise.
_SAME_JITTER = 0.5
# Clips that are compared with all others at once. It only bounds the memory.
_BATCH = 256
_GOLDEN_RATIO = (5**0.5 - 1) / 2
# Added to an action's start and end by those who cut it out: as annotated, with its end, or counting from 1.
_CUTS = ((0, 0), (0, 1), (-1, 0))


def signature(points: np.ndarray) -> np.ndarray:
    """Numbers that one person's coordinates (T, V, D) keep through any export. They are NaN for nobody.

    First comes the count of points that are not missing. Then come the Mahalanobis distances of some points
    from the mean, which no change of unit, origin, axes or aspect ratio affects. Last comes the jitter: the
    signs of such distances' second differences in time. Two takes of a held pose differ in that alone.
    """
    frames, joints = np.nonzero(~np.isnan(points[..., 0]))
    if not len(frames):
        return np.full(1 + _SIGNED_POINTS + _JITTER_POINTS, np.nan, np.float32)
    # Steps of the golden ratio spread the sample over both frames and joints.
    places = (np.arange(_JITTER_POINTS) * _GOLDEN_RATIO % 1 * len(frames)).astype(int)
    around = frames[places] + np.array([[-1], [0], [1]])
    sample = points[around % len(points), joints[places]].astype(np.float64)
    sample[(around < 0) | (around >= len(points))] = np.nan
    sample -= sample[1, :_SAMPLED_POINTS].mean(0)
    _, spreads, axes = np.linalg.svd(sample[1, :_SAMPLED_POINTS], full_matrices=False)
    used = spreads > 1e-4 * spreads[0]  # a flat axis holds only rounding errors
    before, now, after = (
        np.linalg.norm(sample @ (axes[used].T / spreads[used]), axis=2) * _SAMPLED_POINTS**0.5
    )
    bends = np.nan_to_num(before + after - 2 * now)
    jitter = np.sign(bends) * np.sqrt(np.abs(bends))  # the root keeps a few jumps from deciding
    jitter /= np.linalg.norm(jitter) or 1
    return np.concatenate([[len(frames)], now[:_SIGNED_POINTS], jitter], dtype=np.float32)


def _signatures(people: Iterable[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """A row for each of `people`, in two parts: the count with the distances, and the jitter."""
    rows = np.reshape(list(map(signature, people)), (-1, 1 + _SIGNED_POINTS + _JITTER_POINTS))
    return rows[:, :-_JITTER_POINTS].astype(np.float32), rows[:, -_JITTER_POINTS:].astype(np.float16)


def _first_people(store: ClipStore, indices: np.ndarray) -> Iterator[np.ndarray]:
    lengths = store.frames[indices].clip(max=_SIGNED_FRAMES) if store.annotations else store.frames[indices]
    points = np.asarray(store.points)[..., : store.dims]
    return (
        points[start : start + frames] for start, frames in zip(store.offsets[indices], lengths, strict=True)
    )


@dataclass
class SeenClips:
    """A row for each clip. `trained` is false for a validation clip. What a run did not store is NaN."""

    digests: np.ndarray
    trained: np.ndarray
    signatures: np.ndarray
    jitter: np.ndarray = field(default_factory=lambda: np.zeros(0))

    def __post_init__(self) -> None:
        if not self.jitter.size:
            self.jitter = np.full((len(self.digests), _JITTER_POINTS), np.nan, np.float16)

    @classmethod
    def of(cls, store: ClipStore, train: np.ndarray, val: np.ndarray) -> "SeenClips":
        indices = np.concatenate([train, val])
        trained = np.arange(len(indices)) < len(train)
        return cls(store.digests[indices], trained, *_signatures(_first_people(store, indices)))

    @classmethod
    def of_digests(cls, train: list[int], val: list[int]) -> "SeenClips":
        """Clips whose points are not at hand. Only their exact copies are recognised."""
        count = len(train) + len(val)
        unknown = np.full((count, 1 + _SIGNED_POINTS), np.nan, np.float32)
        return cls(np.array(train + val, np.uint64), np.arange(count) < len(train), unknown)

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
        return found | self._among(_first_people(store, indices))

    def cut_from(self, store: ClipStore, indices: np.ndarray) -> np.ndarray:
        """For each recording at `indices`, whether one of its annotated actions is one of these clips."""
        found = np.zeros(len(indices), bool)
        for position, i in enumerate(indices):
            cuts = product(store.annotations[i].actions if store.annotations else (), _CUTS)
            clips = (
                store.excerpt(i, start + before, end + after) for (start, end, _), (before, after) in cuts
            )
            found[position] = self._among(
                person[..., : store.dims] for clip in clips for person in clip
            ).any()
        return found

    def _among(self, people: Iterable[np.ndarray]) -> np.ndarray:
        """Whether each agrees, in distances and jitter, with the nearest of these that has as many points."""
        signatures, jitter = _signatures(people)
        found = np.zeros(len(signatures), bool)
        for count in np.intersect1d(signatures[:, 0], self.signatures[:, 0]):
            asked, seen = (np.flatnonzero(rows[:, 0] == count) for rows in (signatures, self.signatures))
            known = self.signatures[seen, 1:].astype(np.float64)
            for batch in np.array_split(asked, len(asked) // _BATCH + 1):
                nearest = seen[(signatures[batch, 1:] @ known.T - np.square(known).sum(1) / 2).argmax(1)]
                gap = np.abs(signatures[batch] - self.signatures[nearest]).max(1)
                a, b = jitter[batch], self.jitter[nearest]
                cosine = (a * b).sum(1)  # NaN, which passes, where none is stored
                limit = np.where(a.any(1) & b.any(1), _TOLERANCE * ~(cosine < _SAME_JITTER), _STILL_TOLERANCE)
                found[batch] = gap < limit
        return found
