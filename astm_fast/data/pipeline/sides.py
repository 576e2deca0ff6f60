"""Whether mirroring suits a data set.

Which way people face is chance, so a run should know both, whichever its clips show. Mirroring is wrong where
it would turn one class into another, as "raise the left arm" into "raise the right arm".
"""

from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from astm_fast.data.pipeline.augmentation import NO_AUGMENTATION
from astm_fast.data.pipeline.batches import Batcher
from astm_fast.data.pipeline.preprocessing import Preprocessing
from astm_fast.data.store import ClipStore
from astm_fast.layouts import Layout
from astm_fast.layouts.names import joint_key

_SIDE_WORDS = {"left", "right", "clockwise", "anticlockwise", "counterclockwise", "cw", "ccw"}
_CLIPS_PER_CLASS, _FRAMES = 40, 8
# Of `_agreement`. NW-UCLA and JHMDB, which face either way, have 0.1; the right-handed MSR Action3D has 0.5.
_MOST_AGREEMENT = 0.25
# Two classes are mirror images if mirroring one divides their `_separation` by this. Chance gives up to 2.8
# with five clips a class, and a limp on either side over 3.5 with six.
_MIRROR_IMAGE_RATIO = 3.0
_BEST_FEATURES = 0.02
# Seen from the front, MSR Action3D and UTKinect have 0.14 or less, and turned by 30 degrees 0.44 or more.
_MOST_OFF_CENTRE = 0.3


def why_not_mirror(store: ClipStore, train: np.ndarray, preprocessing: Preprocessing) -> str | None:
    """The reason to leave the clips at the indices `train` unmirrored, or None if there is none."""
    if not store.layout.pairs:
        return "the layout has no left and right"
    labels = np.unique(store.labels[train])
    names = [store.classes[label] for label in labels]
    for name in names:
        if _SIDE_WORDS & set(joint_key(name).split("_")):
            return f"the class {name!r} names a side"

    rng = np.random.default_rng(0)
    by_class = [rng.permutation(train[store.labels[train] == label])[:_CLIPS_PER_CLASS] for label in labels]
    short = replace(preprocessing, frames=_FRAMES)
    plain, mirrored = (_model_inputs(store, short, by_class, mirror) for mirror in (0, 1))

    lopsided = [
        (a - b)[:, : 2 * short.dims].flatten(1) for a, b in zip(plain, mirrored, strict=True) if len(a) > 1
    ]
    if not lopsided:
        return "one clip a class cannot show whether sides matter"
    for describe in (_moments, _ranges):
        ours, theirs = (list(map(describe, classes)) for classes in (plain, mirrored))
        ratios = _separation(ours, ours) / (1 + _separation(theirs, ours))
        if ratios.max() > _MIRROR_IMAGE_RATIO:
            first, second = sorted(divmod(int(ratios.argmax()), len(names)))
            return f"{names[first]!r} looks like {names[second]!r} in a mirror"
    # A mirror turns nobody around who faces the camera. It only adds the other hand, at a cost in accuracy.
    one_sided = np.mean([_agreement(clips) for clips in lopsided]) > _MOST_AGREEMENT
    if one_sided and _face_the_camera(plain, store.layout, short):
        return "the clips face the camera, and keep to one side"
    return None


def _model_inputs(
    store: ClipStore, preprocessing: Preprocessing, by_class: list[np.ndarray], mirror: float
) -> list[Tensor]:
    """For each class, (clips, C, T, V, M): the points, then their offsets from the neck, then distances."""
    augmentation = replace(NO_AUGMENTATION, mirror=mirror)
    batcher = Batcher(store, preprocessing, "joint+pose+reach", augmentation)
    return [batcher(torch.from_numpy(clips)) for clips in by_class]


def _moments(clips: Tensor) -> Tensor:
    """What a gesture does when."""
    return clips.flatten(1)


def _ranges(clips: Tensor) -> Tensor:
    """How much each joint moves, which also shows where each clip begins elsewhere in a cycle."""
    return clips.std(2).flatten(1)


def _face_the_camera(classes: list[Tensor], layout: Layout, preprocessing: Preprocessing) -> bool:
    """Whether, in each class's mean pose, left and right joints lie evenly to both sides of the neck."""
    flipped = preprocessing.dims + (1 if preprocessing.up == 0 else 0)
    across = torch.stack([clips[:, flipped, :, :, 0].mean((0, 1)) for clips in classes])
    left, right = (across[:, list(side)] for side in zip(*layout.pairs, strict=True))
    return bool((left + right).abs().mean() < _MOST_OFF_CENTRE * (left - right).abs().mean())


def _agreement(lopsided: Tensor) -> float:
    """The mean cosine between two rows: 1 if all clips differ from their mirror images in the same way."""
    directions, count = F.normalize(lopsided, dim=1), len(lopsided)
    cosines = directions @ directions.T
    return float(cosines.sum() - cosines.trace()) / (count * (count - 1))


def _separation(ours: list[Tensor], theirs: list[Tensor]) -> Tensor:
    """For each class of ours and each of theirs, Welch's squared t on the features that differ most."""
    their_means, their_errors = _means_and_errors(theirs)
    best = max(round(_BEST_FEATURES * their_means.shape[1]), 1)
    rows = []
    for mean, error in zip(*_means_and_errors(ours), strict=True):
        squared_t = (mean - their_means).square() / (error + their_errors)
        rows.append(squared_t.topk(best).values.mean(1))
    return torch.stack(rows)


def _means_and_errors(classes: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Each class's mean features, and the variance of those means."""
    means = torch.stack([clips.mean(0) for clips in classes])
    variances = torch.stack([clips.var(0, correction=int(len(clips) > 1)) for clips in classes])
    # A few clips can agree by chance, so each variance is drawn towards that of all classes, and above 0.
    variances = (variances + variances.mean(0)) / 2 + 1e-4
    return means, variances / torch.tensor([len(clips) for clips in classes])[:, None]
