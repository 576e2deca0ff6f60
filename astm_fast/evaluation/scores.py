"""The scores of labelled clips: of each member, of their fusion, and without the duplicates."""

import functools
import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from astm_fast.checkpoint import Checkpoint
from astm_fast.data.classes import class_key, is_unknown
from astm_fast.data.pipeline.batches import Batcher
from astm_fast.data.pipeline.options import Crop
from astm_fast.data.pipeline.repaired_store import repaired
from astm_fast.data.store import ClipStore
from astm_fast.distributed import from_each_process, own_share
from astm_fast.engines.pytorch import TorchEngine
from astm_fast.evaluation.metrics import (
    accuracy,
    calibration_error,
    class_scores,
    confusion_matrix,
    wilson_interval,
)
from astm_fast.runs.answers import answer


@dataclass(frozen=True)
class Scores:
    """Of the N clips in `ids`, which are at `indices` in their store, and of the run's classes.

    Attributes:
        labels: (N,), indices into `classes`.
        logits: (N, classes), fused with `weights` and calibrated.
        members: each member's own logits (N, classes), by its name.
        duplicate: (N,), true for a clip whose points the run has seen before.
        known: (N,), as in a `Prediction`.
        rejected: for each further clip, of the class "unknown", whether it is rightly not known.
        to_reject: the indices of those in their store.
    """

    ids: list[str]
    labels: np.ndarray
    logits: np.ndarray
    members: dict[str, np.ndarray]
    weights: list[float]
    classes: Sequence[str]
    duplicate: np.ndarray
    indices: np.ndarray
    known: np.ndarray
    rejected: np.ndarray
    to_reject: np.ndarray

    @classmethod
    def joined(cls, parts: Sequence["Scores"]) -> "Scores":
        """Those of several runs with the same classes, as of one, with the members that all have."""
        first = parts[0]
        arrays: Any = {
            name: np.concatenate([getattr(part, name) for part in parts])
            for name, value in vars(first).items()
            if isinstance(value, np.ndarray)
        }
        names = [name for name in first.members if all(name in part.members for part in parts)]
        weights = [dict(zip(part.members, part.weights, strict=True)) for part in parts]
        return cls(
            ids=[clip for part in parts for clip in part.ids],
            members={name: np.concatenate([part.members[name] for part in parts]) for name in names},
            weights=[statistics.mean(own[name] for own in weights) for name in names],
            classes=first.classes,
            **arrays,
        )

    @property
    def probabilities(self) -> np.ndarray:
        """(N, classes)."""
        return torch.from_numpy(self.logits).softmax(1).numpy()

    def suspects(self) -> np.ndarray:
        """The rows of the clips that are taken for another class, from the least likely label upwards.

        Where no clip has trained the model that scored it, wrong labels gather at the top.
        """
        order = np.argsort(self.probabilities[np.arange(len(self.ids)), self.labels], kind="stable")
        return order[(self.logits.argmax(1) != self.labels)[order]]

    def summary(self) -> dict[str, Any]:
        """Scores as fractions: of the fusion, then under `members` of each member."""
        examples = (
            {"clips": len(self.rejected), "rejected": float(self.rejected.mean())}
            if len(self.rejected)
            else None
        )
        if not self.ids:
            return {"clips": 0, "duplicates": 0, "unknown_examples": examples}
        members = zip(self.members.items(), self.weights, strict=True)
        by_class = class_scores(confusion_matrix(self.logits, self.labels))
        f1 = [scores["f1"] for scores in by_class if scores["f1"] is not None]
        return self._accuracy(self.logits) | {
            "unknown": float((~self.known).mean()),
            "top1_known": float((self.known & (self.logits.argmax(1) == self.labels)).mean()),
            "unknown_examples": examples,
            "duplicates": int(self.duplicate.sum()),
            "untested": [name for label, name in enumerate(self.classes) if label not in self.labels],
            "macro_f1": sum(f1) / len(f1),
            "calibration_error": round(calibration_error(self.logits, self.labels), 3),
            "per_class": dict(zip(self.classes, by_class, strict=True)),
            "members": {
                name: {"weight": weight} | self._accuracy(logits) for (name, logits), weight in members
            },
        }

    def _accuracy(self, logits: np.ndarray) -> dict[str, Any]:
        fresh = ~self.duplicate
        duplicate_free = _accuracy(logits[fresh], self.labels[fresh]) if fresh.any() else None
        return _accuracy(logits, self.labels) | {"duplicate_free": duplicate_free}


def _accuracy(logits: np.ndarray, labels: np.ndarray) -> dict[str, Any]:
    interval = wilson_interval(int((logits.argmax(1) == labels).sum()), len(labels))
    return {"clips": len(labels)} | accuracy(logits, labels) | {"interval": interval}


def map_batches(function: Callable[[Tensor], np.ndarray], indices: np.ndarray, batch_size: int) -> np.ndarray:
    """The rows that `function` gives for batches of `indices` (N,), joined in their order.

    Processes share the clips out, and each of them gets all N rows.
    """
    own = torch.from_numpy(own_share(indices))
    batches = [function(own[start : start + batch_size]) for start in range(0, len(own), batch_size)]
    return np.concatenate([rows for share in from_each_process(batches) for rows in share])


def score_clips(
    checkpoint: Checkpoint,
    store: ClipStore,
    indices: np.ndarray,
    seen: np.ndarray,
    device: torch.device,
    corruption: str | None = None,
    crops: int = 1,
    seed: int = 0,
    precision: str = "fp32",
    min_familiarity: float | None = None,
) -> Scores:
    """Score the clips of `store` at `indices` (N,). Every process must call it.

    Args:
        seen: the digests of the clips that count as duplicates.
        corruption: a robustness test, drawn from `seed`.
        crops: the number of temporal crops whose logits are averaged.
    """
    if crops < 1:
        raise ValueError(f"crops must be at least 1, not {crops}")
    task = checkpoint.task.with_limit(min_familiarity)
    labels = _labels_in(checkpoint.outputs, store, indices)
    engine = TorchEngine(checkpoint, device, precision)
    key = torch.tensor([seed, 0])

    @functools.cache
    def batcher(streams: str, crop: Crop) -> Batcher:
        return Batcher(store, checkpoint.preprocessing, streams, None, corruption, device, crop)

    def score_batch(batch: Tensor) -> np.ndarray:
        scores = engine.score_inputs(lambda streams, crop: batcher(streams, crop)(batch, key), crops)
        own = scores.member_logits
        if checkpoint.outputs != list(checkpoint.classes):
            alone = [
                replace(checkpoint, members=[replace(member, weight=1.0)], temperature=1.0)
                for member in checkpoint.members
            ]
            own = [answer(run, [own[i]], [scores.embeddings[i]])[0] for i, run in enumerate(alone)]
        return np.concatenate([scores.familiarity[:, None], scores.logits, *own], axis=1)

    rows = map_batches(score_batch, indices, engine.batch_size)
    fused, *member_logits = np.split(rows[:, 1:], 1 + len(checkpoint.members), axis=1)
    members = {member.name: logits for member, logits in zip(checkpoint.members, member_logits, strict=True)}
    for name, logits in members.items():
        if (bad := ~np.isfinite(logits).all(1)).any():
            clip = store.ids[indices[bad.argmax()]]
            raise FloatingPointError(f"member {name} gives clip {clip} non-finite scores")
    clips = repaired(store, checkpoint.preprocessing)
    odd = [bool(task.oddity(clips[i].points)) for i in indices]
    known, taught = np.where(odd, 0, rows[:, 0]) >= task.min_familiarity, labels >= 0
    return Scores(
        [store.ids[i] for i in indices[taught]],
        labels[taught],
        fused[taught],
        {name: logits[taught] for name, logits in members.items()},
        [member.weight for member in checkpoint.members],
        checkpoint.outputs,
        np.isin(store.digests[indices[taught]], seen),
        indices[taught],
        known[taught],
        ~known[~taught],
        indices[~taught],
    )


def is_rejected(name: str, classes: Sequence[str]) -> bool:
    """Whether the data's class `name` holds what a run with these `classes` should reject."""
    return is_unknown(name) and not any(map(is_unknown, classes))


def class_numbers(classes: Sequence[str], names: Iterable[str]) -> dict[str, int]:
    """The index in `classes` of each name: other data may order or spell them differently, or lack some."""
    exact = {name: i for i, name in enumerate(classes)}
    alike = {class_key(name): i for i, name in enumerate(classes)}
    numbers = {}
    for name in sorted(set(names)):
        if (number := exact.get(name, alike.get(class_key(name)))) is None:
            raise ValueError(
                f"the data has classes that the run does not know, such as {name!r}; "
                "to score them as what it should reject, name their class unknown"
            )
        numbers[name] = number
    return numbers


def _labels_in(classes: Sequence[str], store: ClipStore, indices: np.ndarray) -> np.ndarray:
    """It is -1 for a clip to reject."""
    names = [store.classes[label] for label in store.labels[indices]]
    numbers = class_numbers(classes, (name for name in set(names) if not is_rejected(name, classes)))
    return np.array([numbers.get(name, -1) for name in names])
