"""The last step of training: the temperature of the probabilities, and what tells known clips from others."""

import math
from dataclasses import replace

import numpy as np
import torch

from astm_fast import distributed
from astm_fast.checkpoint import Checkpoint
from astm_fast.data.pipeline.repaired_store import repaired
from astm_fast.data.store import ClipStore
from astm_fast.engines.member_model import MemberModel
from astm_fast.evaluation.metrics import cross_entropy
from astm_fast.evaluation.scores import Scores
from astm_fast.runs.familiarity import Likeness, Posture
from astm_fast.runs.prototypes import Prototypes
from astm_fast.training.experiment import Experiment

# However large the data, about this many augmented clips are drawn, and enough of each class for its mean.
_DRAWS, _LEAST_A_CLASS, _MOST_A_CLIP = 1024, 16, 8
# The training clips are held out of the prototypes in so many parts. A judgement.
_FOLDS = 4
# Training clips of a lower likeness show what their class's mean misses, such as a rare view. On real data
# over 99% lie above it.
_LEAST_COVERED = 0.5
_BATCH_SIZE = 32
# How far the best temperature's logarithm usually is from `expected_temperature`'s.
_PRIOR_SPREAD = 0.15
# Unlike models disagree more, which flattens their mean. The median factor on six validation tasks.
_WITH_COMPANIONS = 0.9
# That rule holds for the cross-entropy. Another loss may leave the logits on quite another scale.
_UNKNOWN_LOSS_SPREAD = 1.0


def calibrated(checkpoint: Checkpoint, experiment: Experiment, val: Scores | None) -> Checkpoint:
    """`checkpoint`, calibrated on the training clips and the uncalibrated `val`. Every process calls it."""
    store, train = experiment.store, experiment.splits["train"]
    clips_a_class = len(train) / len(np.unique(store.labels[train]))
    rounds = _draws(train, store.labels[train])
    taught = rounds[0][~np.isin(store.labels[rounds[0]], checkpoint.rejected_columns)]
    if not len(taught):
        raise ValueError("all training clips are of the class unknown, which holds only what to reject")
    clips = repaired(store, experiment.preprocessing)
    posture = distributed.on_main(
        lambda: fit_posture(clips, taught, store.labels[taught], experiment.preprocessing.up)
    )
    prototypes, likeness = distributed.on_main(lambda: _fit_likeness(checkpoint, experiment, rounds, taught))
    members = [
        replace(member, prototypes=own) for member, own in zip(checkpoint.members, prototypes, strict=True)
    ]

    temperature, spread = (
        expected_temperature(experiment.settings.label_smoothing, clips_a_class),
        _PRIOR_SPREAD,
    )
    if experiment.settings.companion_models():
        temperature = round(temperature * _WITH_COMPANIONS, 3)
    if experiment.settings.loss == "custom":
        temperature, spread = 1.0, _UNKNOWN_LOSS_SPREAD
    if val:
        # A copy of a training clip is right with ease, and would make the model too sure.
        fresh = ~val.duplicate
        temperature = fit_temperature(val.logits[fresh], val.labels[fresh], temperature, spread)
    return replace(checkpoint, members=members, temperature=temperature, posture=posture, likeness=likeness)


def expected_temperature(label_smoothing: float, clips_a_class: float) -> float:
    """The temperature that suits clips of new people, as far as the recipe alone tells.

    Training clips cannot say: a model gets nearly all of them right, however they are augmented. Smoothed
    labels leave it too unsure, and few clips leave it too sure. See docs/inside/heuristics.md.
    """
    smoothing = 0.55 + 0.6 * math.exp(-label_smoothing / 0.07)
    return round(smoothing * (1 + 1.3 / max(clips_a_class, 2)), 3)


def fit_temperature(
    logits: np.ndarray, labels: np.ndarray, expected: float, spread: float = _PRIOR_SPREAD
) -> float:
    """The likeliest temperature for held-out `logits` (N, classes) and `labels` (N,).

    Its logarithm is taken to lie about `spread` from that of the `expected` one. That prior keeps a few
    dozen clips, which may all be right, from making every answer certain.
    """
    from scipy.optimize import minimize_scalar  # slow to import

    if not len(labels):
        return expected

    def loss(shift: float) -> float:
        misfit = len(labels) * cross_entropy(logits / (expected * math.exp(shift)), labels)
        return misfit + (shift / spread) ** 2 / 2

    return round(expected * math.exp(minimize_scalar(loss, bounds=(-3, 3), method="bounded").x), 3)


def _draws(train: np.ndarray, labels: np.ndarray) -> list[np.ndarray]:
    """Rounds of clips to augment, with none twice in a round. A small class comes back in later rounds."""
    classes, rng = np.unique(labels), np.random.default_rng(0)
    quota = max(_DRAWS // len(classes), _LEAST_A_CLASS)
    chosen = [rng.permutation(train[labels == label])[:quota] for label in classes]
    rounds = [[clips for clips in chosen if (i + 1) * len(clips) <= quota] for i in range(_MOST_A_CLIP)]
    return [np.sort(np.concatenate(clips)) for clips in rounds if clips]


def fit_posture(clips: ClipStore, indices: np.ndarray, labels: np.ndarray, up: int | None) -> Posture:
    """Of the repaired `clips` at `indices` (N,), whose classes are `labels` (N,)."""
    starts, ends = clips.offsets[indices], clips.offsets[indices] + clips.frames[indices]
    bodies = [clips.points[start:end, :, : clips.dims] for start, end in zip(starts, ends, strict=True)]
    return Posture.fit(bodies, labels, clips.layout, up)


def _fit_likeness(
    checkpoint: Checkpoint, experiment: Experiment, rounds: list[np.ndarray], taught: np.ndarray
) -> tuple[list[Prototypes], Likeness]:
    """Each member's prototypes, and the limit that follows from holding the `taught` clips out of them."""
    clips, draws = rounds[0], np.concatenate([rounds[0], *rounds])
    labels, clip_of = experiment.store.labels[draws], np.searchsorted(clips, draws)
    plain, is_taught = slice(len(clips)), np.isin(clips, taught)
    embeddings, folds = _embed(checkpoint, experiment, rounds), _folds(labels[plain])
    members = [
        Prototypes.fit(own, labels).scaled_by(own[plain], labels[plain], labels[plain][is_taught])
        for own in embeddings
    ]

    def likeness(members: list[Prototypes]) -> np.ndarray:
        pairs = zip(members, embeddings, strict=True)
        return checkpoint.mean([member.likeness(member.cosines(own[plain])) for member, own in pairs])

    held_out = np.zeros((len(members), len(clips)))
    for fold in np.unique(folds[folds >= 0]):
        rest = folds[clip_of] != fold
        for row, member, own in zip(held_out, members, embeddings, strict=True):
            cosines = Prototypes.fit(own[rest], labels[rest]).cosines(own[plain][folds == fold])
            row[folds == fold] = member.likeness(cosines)

    missed = is_taught & (likeness(members) < _LEAST_COVERED)
    for label in np.flatnonzero(np.bincount(labels[plain][missed]) > 1):  # never a single clip's embedding
        rows = missed[clip_of] & (labels == label)
        members = [member.with_mean(own[rows]) for member, own in zip(members, embeddings, strict=True)]
    counted = is_taught & ~missed & (folds >= 0)
    return members, Likeness.fit(checkpoint.mean(list(held_out[:, counted])), likeness(members)[is_taught])


def _folds(labels: np.ndarray) -> np.ndarray:
    """Each clip's fold, or -1 for the only clip of a class. Neighbours, often of one person, go together."""
    folds = np.full(len(labels), -1)
    for label in np.unique(labels):
        if (count := (labels == label).sum()) > 1:
            folds[labels == label] = np.arange(count) * _FOLDS // count
    return folds


def _embed(checkpoint: Checkpoint, experiment: Experiment, rounds: list[np.ndarray]) -> list[np.ndarray]:
    """Each member's embeddings of the first round's clips as they are, and then of all rounds augmented."""
    members, form = checkpoint.members, (len(checkpoint.classes), experiment.device)
    models = [MemberModel(member.model, *form) for member in members]
    embeddings: list[list[np.ndarray]] = [[] for _ in members]
    for number, clips in enumerate([rounds[0], *rounds]):
        streams = {member.streams for member in members}
        batchers = {name: experiment.items("train", name, augmented=number > 0)[0] for name in streams}
        for batch in torch.from_numpy(clips).split(_BATCH_SIZE):
            inputs = {name: batcher(batch, torch.tensor([0, number])) for name, batcher in batchers.items()}
            for member, model, own in zip(members, models, embeddings, strict=True):
                own.append(model(inputs[member.streams])[1].float().cpu().numpy())
    return [np.concatenate(own) for own in embeddings]
