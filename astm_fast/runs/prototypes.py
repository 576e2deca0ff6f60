"""The mean embedding of each class. It tells known clips from others, and lets a run learn one more class.

A checkpoint holds these means and the spread around them, and nothing of any one clip.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from astm_fast.data.array_ops import Array, cast, matmul, namespace

# So many directions in which clips vary within a class are damped. On validation tasks with classes left
# out, 32 and 160 told untaught actions about as well, and each costs a product with the embedding.
_AXES = 64
# The axes are searched among this many more, as is usual for a randomised decomposition.
_SPARE_AXES = 16
# Few clips leave the small variances too small, so each gets the mean one added, as if the embedding were at
# most this wide. On the same tasks, 400 and 1,500 did alike.
_FLOOR_WIDTH = 512
# A class that was not learnt has a cosine near 0, and would make every clip familiar. So its typical cosine
# counts as at least this share of the best class's. A judgement.
_LEAST_TYPICAL = 1 / 3
# The network has not drawn the clips of an added class together, so their cosines count this much more. On
# the validation tasks, more made few further clips of the class known, and more of other actions.
_UNFITTED = 1.15
# These only keep degenerate data from dividing by zero.
_LEAST_VARIANCE_SHARE, _EPSILON = 1e-4, 1e-12


@dataclass(frozen=True, eq=False)
class Prototypes:
    """The classes' means, in a whitened space: one where it counts little how clips vary within a class.

    Attributes:
        centre: (C,), the origin of that space. The inner product of x and y there is
            `x @ y - (damping @ x) @ (damping @ y)`.
        damping: (axes, C).
        directions: (classes, C). Their product with an embedding is its length along each mean there.
        scales: (classes,), one over the cosine that a class's typical training clip has with its mean.

    Example:
        >>> prototypes = Prototypes.fit(embeddings, labels)  # doctest: +SKIP
        >>> prototypes.likeness(prototypes.cosines(new_embeddings))  # doctest: +SKIP
    """

    centre: np.ndarray
    damping: np.ndarray
    directions: np.ndarray
    scales: np.ndarray

    @classmethod
    def fit(cls, embeddings: np.ndarray, labels: np.ndarray) -> "Prototypes":
        """Fit to the `embeddings` (N, C) and `labels` (N,) of training clips, with scales of 1."""
        classes, labels = np.unique(labels, return_inverse=True)
        means = np.stack([embeddings[labels == i].mean(0) for i in range(len(classes))])
        residuals, centre = embeddings - means[labels], means.mean(0)
        variances, axes = _principal_axes(residuals)
        total = max(np.vdot(residuals, residuals) / len(labels), _LEAST_VARIANCE_SHARE * means.var(0).sum())
        floor = max(total / min(len(centre), _FLOOR_WIDTH), _EPSILON)
        damping = np.ascontiguousarray((axes * np.sqrt(variances / (variances + floor))).T, np.float32)
        # From their midpoint two classes are opposite, and a clip between them is like neither. So the centre
        # moves towards zero by the classes' spread, and by less the more classes there are.
        spread = _lengths(means - centre, damping).mean() / max(len(classes) - 1, 1)
        centre = centre * max(1 - spread / _lengths(centre[None], damping).item(), 0)
        directions = _directions(means - centre, damping)
        return cls(centre.astype(np.float32), damping, directions, np.ones(len(classes), np.float32))

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> "Prototypes":
        """From a file's arrays. Formats 2 and 3 hold a square `whitening`, and scaled means in its space."""
        if "whitening" not in arrays:
            return cls(**arrays)
        whitening = arrays["whitening"].astype(np.float64)
        kept, axes = np.linalg.eigh(whitening)
        damping = (axes * np.sqrt((1 - kept**2).clip(min=0))).T
        scales = np.linalg.norm(arrays["directions"], axis=1)
        directions = arrays["directions"] @ whitening / scales.clip(min=_EPSILON)[:, None]
        parts = arrays["centre"], damping, directions, scales
        return cls(*(np.ascontiguousarray(part, np.float32) for part in parts))

    def scaled_by(self, embeddings: np.ndarray, labels: np.ndarray, counted: np.ndarray) -> "Prototypes":
        """With the scales of these training clips, since some classes are tighter than others.

        A class that is not among the `counted` ones makes no clip familiar.
        """
        classes, cosines = np.unique(labels), self.cosines(embeddings)
        typical = np.array([np.median(cosines[labels == label, i]) for i, label in enumerate(classes)])
        scales = np.isin(classes, counted) / typical.clip(min=max(_LEAST_TYPICAL * typical.max(), _EPSILON))
        return replace(self, scales=scales.astype(np.float32))

    def with_mean(self, embeddings: np.ndarray, counted: bool = True) -> "Prototypes":
        """With one more prototype, last: the mean of these `embeddings` (N, C).

        Its scale is the usual one, raised by what the noise in a mean of N clips takes from a cosine. Unless
        it is `counted`, it makes no clip familiar.
        """
        direction = _directions(embeddings.mean(0, keepdims=True) - self.centre, self.damping)
        usual, count = np.median(self.scales[self.scales > 0]), len(embeddings)
        scale = counted * _UNFITTED * usual * np.sqrt((usual**2 + count - 1) / count)
        scales = np.append(self.scales, np.float32(scale))
        return replace(self, directions=np.concatenate([self.directions, direction]), scales=scales)

    def cosines(self, embeddings: Array) -> Array:
        """Of each row of `embeddings` (N, C), an array or a tensor, with each class: (N, classes)."""
        centred = embeddings - cast(self.centre, embeddings)
        return matmul(centred, cast(self.directions, centred).T) / _lengths(centred, self.damping)

    def likeness(self, cosines: Array) -> Array:
        """To the nearest class (N,): 1 for a typical training clip, and 0 for none."""
        return namespace(cosines).amax(cosines * cast(self.scales, cosines), axis=1).clip(min=0)


def _lengths(vectors: Array, damping: np.ndarray) -> Array:
    """Of `vectors` (N, C) in the whitened space, as (N, 1)."""
    damped = matmul(vectors, cast(damping, vectors).T)
    squares = (vectors * vectors).sum(1) - (damped * damped).sum(1)
    return namespace(vectors).sqrt(squares.clip(min=_EPSILON))[:, None]


def _directions(means: np.ndarray, damping: np.ndarray) -> np.ndarray:
    return ((means - means @ damping.T @ damping) / _lengths(means, damping)).astype(np.float32)


def _principal_axes(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The largest variances of centred `rows` (N, C) and their axes (C, axes), with no matrix (C, C)."""
    mixtures = np.random.default_rng(0).standard_normal((_AXES + _SPARE_AXES, len(rows)), np.float32)
    basis = np.linalg.qr((mixtures @ rows @ rows.T @ rows).T)[0]
    within = (rows @ basis).astype(np.float64)
    variances, axes = np.linalg.eigh(within.T @ within / len(rows))
    return variances[-_AXES:].clip(min=0), basis @ axes[:, -_AXES:]
