"""The last step of training: the temperature of the probabilities, and what tells known clips from others."""

import math
from dataclasses import replace

import numpy as np
import torch

from astm_fast import distributed
from astm_fast.checkpoint import Checkpoint, Member
from astm_fast.data.pipeline.repaired_store import repaired
from astm_fast.engines.member_model import MemberModel
from astm_fast.evaluation.metrics import cross_entropy
from astm_fast.evaluation.scores import Scores
from astm_fast.runs.familiarity import Posture, Prototypes
from astm_fast.training.experiment import Experiment

# However large the data, about this many augmented clips are drawn, and enough of each class for its mean.
_DRAWS, _LEAST_A_CLASS, _MOST_A_CLIP = 2048, 16, 8
_BATCH_SIZE = 32
# How far the best temperature's logarithm usually is from `expected_temperature`'s.
_PRIOR_SPREAD = 0.15
# That rule holds for the cross-entropy. Another loss may leave the logits on quite another scale.
_UNKNOWN_LOSS_SPREAD = 1.0


def calibrated(checkpoint: Checkpoint, experiment: Experiment, val: Scores | None) -> Checkpoint:
    """`checkpoint`, calibrated on the training clips and the uncalibrated `val`. Every process calls it."""
    store, train = experiment.store, experiment.splits["train"]
    clips_a_class = len(train) / len(np.unique(store.labels[train]))
    rounds, slack = _draws(train, store.labels[train]), _scarcity(clips_a_class)
    posture = distributed.on_main(lambda: _fit_posture(experiment, rounds[0]))
    prototypes = distributed.on_main(
        lambda: [_fit_prototypes(member, experiment, rounds, slack) for member in checkpoint.members]
    )
    members = [
        replace(member, prototypes=own) for member, own in zip(checkpoint.members, prototypes, strict=True)
    ]

    temperature, spread = (
        expected_temperature(experiment.settings.label_smoothing, clips_a_class),
        _PRIOR_SPREAD,
    )
    if experiment.settings.loss == "custom":
        temperature, spread = 1.0, _UNKNOWN_LOSS_SPREAD
    if val:
        # A copy of a training clip is right with ease, and would make the model too sure.
        fresh = ~val.duplicate
        temperature = fit_temperature(val.logits[fresh], val.labels[fresh], temperature, spread)
    return replace(checkpoint, members=members, temperature=temperature, posture=posture)


def expected_temperature(label_smoothing: float, clips_a_class: float) -> float:
    """The temperature that suits clips of new people, as far as the recipe alone tells.

    Training clips cannot say: a model gets nearly all of them right, however they are augmented. Smoothed
    labels leave it too unsure, and few clips leave it too sure. docs/evaluation.md has its origin.
    """
    smoothing = 0.55 + 0.6 * math.exp(-label_smoothing / 0.07)
    return round(smoothing * _scarcity(clips_a_class), 3)


def _scarcity(clips_a_class: float) -> float:
    """1 with plenty of clips. With few, a new clip is further from them, and more often wrong."""
    return 1 + 1.3 / max(clips_a_class, 2)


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


def _fit_posture(experiment: Experiment, indices: np.ndarray) -> Posture:
    store = repaired(experiment.store, experiment.preprocessing)
    starts, ends = store.offsets[indices], store.offsets[indices] + store.frames[indices]
    bodies = [store.points[start:end, :, : store.dims] for start, end in zip(starts, ends, strict=True)]
    return Posture.fit(bodies, store.labels[indices], store.layout, experiment.preprocessing.up)


def _fit_prototypes(
    member: Member, experiment: Experiment, rounds: list[np.ndarray], slack: float
) -> Prototypes:
    model = MemberModel(member.model, len(experiment.store.classes), experiment.device)
    batcher, _ = experiment.items("train", member.streams, augmented=True)
    embeddings = []
    for number, clips in enumerate(rounds):
        for batch in torch.from_numpy(clips).split(_BATCH_SIZE):
            _, own = model(batcher(batch, torch.tensor([0, number])))
            embeddings.append(own.float().cpu().numpy())
    labels = experiment.store.labels[np.concatenate(rounds)]
    return Prototypes.fit(np.concatenate(embeddings), labels, slack)
