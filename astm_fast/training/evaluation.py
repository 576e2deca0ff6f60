"""Scoring a run on labelled clips: each member, their fusion, and the clips that are not duplicates."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import nn

from astm_fast.checkpoint import Checkpoint, load_checkpoint
from astm_fast.data.classes import class_key
from astm_fast.data.loading.load import load_clips
from astm_fast.data.pipeline.batches import Batcher
from astm_fast.data.readers.errors import naming
from astm_fast.data.splits import tests_on_val
from astm_fast.data.store import ClipStore
from astm_fast.data.synthetic import synthetic_clips
from astm_fast.devices import choose_device
from astm_fast.layouts import LayoutLike
from astm_fast.models import freeze
from astm_fast.training.distributed import merge_over_processes, own_share
from astm_fast.training.metrics import (
    accuracy,
    calibration_error,
    class_scores,
    confusion_matrix,
    wilson_interval,
)
from astm_fast.training.runs import SYNTHETIC, Data, Run, open_data, seen_by
from astm_fast.training.selection import Selector

SPLITS = ("test", "val", "train", "all")
_BATCH_SIZE = {"cpu": 16, "cuda": 128}


def seen_before(split: str) -> tuple[str, ...]:
    """The splits that a clip of `split` must not repeat. Validation clips steer a run too, so they count."""
    return ("train",) if split == "val" else ("train", "val")


@dataclass(frozen=True)
class Scores:
    """A row for each clip in `ids`. `duplicate` marks the clips whose points the run has seen before."""

    ids: list[str]
    labels: np.ndarray
    logits: np.ndarray
    members: dict[str, np.ndarray]
    weights: list[float]
    classes: Sequence[str]
    duplicate: np.ndarray

    def summary(self) -> dict[str, Any]:
        """Scores as fractions: of the fusion, then under `members` of each member."""
        members = zip(self.members.items(), self.weights, strict=True)
        by_class = class_scores(confusion_matrix(self.logits, self.labels))
        f1 = [scores["f1"] for scores in by_class if scores["f1"] is not None]
        return self._accuracy(self.logits) | {
            "duplicates": int(self.duplicate.sum()),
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


def score_model(
    model: nn.Module, batcher: Batcher, indices: np.ndarray, seed: int = 0
) -> dict[str, np.ndarray]:
    """Each clip's logits by its id. Processes share the clips out, and each gets every clip's logits once."""
    own, size = own_share(indices), _BATCH_SIZE[batcher.device.type]
    key = torch.tensor([seed, 0])
    with torch.no_grad():
        batches = [model(batcher(torch.from_numpy(own[i : i + size]), key)) for i in range(0, len(own), size)]
    rows = torch.cat(batches).float().cpu().numpy() if batches else ()
    return merge_over_processes({batcher.store.ids[i]: row for i, row in zip(own, rows, strict=True)})


def in_order(logits: Mapping[str, np.ndarray], ids: Sequence[str]) -> np.ndarray:
    return np.stack([logits[clip] for clip in ids])


def score_clips(
    checkpoint: Checkpoint,
    store: ClipStore,
    indices: np.ndarray,
    seen: np.ndarray,
    device: torch.device,
    corruption: str | None = None,
    crops: int = 1,
    seed: int = 0,
) -> Scores:
    """Score the clips at `indices`, averaging logits over `crops`. `seen` holds digests of clips."""
    if crops < 1:
        raise ValueError(f"crops must be at least 1, not {crops}")
    ids = [store.ids[i] for i in indices]
    labels = _labels_in(checkpoint.classes, store, indices)
    members = {}
    for member in checkpoint.members:
        model, per_crop = freeze(member.model).to(device), []
        for crop in range(crops):
            batcher = Batcher(
                store, checkpoint.preprocessing, member.streams, None, corruption, device, (crop, crops)
            )
            per_crop.append(in_order(score_model(model, batcher, indices, seed), ids))
        members[member.name] = np.mean(per_crop, axis=0)
        if (bad := ~np.isfinite(members[member.name]).all(1)).any():
            raise FloatingPointError(f"member {member.name} gives clip {ids[bad.argmax()]} non-finite scores")
    weights = [member.weight for member in checkpoint.members]
    fused = checkpoint.fuse(list(members.values()))
    duplicate = np.isin(store.digests[indices], seen)
    return Scores(ids, labels, fused, members, weights, checkpoint.classes, duplicate)


def _labels_in(classes: Sequence[str], store: ClipStore, indices: np.ndarray) -> np.ndarray:
    """By name: other data may order or spell its classes differently, or lack some."""
    alike = {class_key(name): i for i, name in enumerate(classes)}
    number = {name: alike[class_key(name)] for name in store.classes if class_key(name) in alike}
    number |= {name: i for i, name in enumerate(classes)}
    names = [store.classes[label] for label in store.labels[indices]]
    if unknown := sorted(set(names) - number.keys()):
        raise ValueError(f"the data has classes that the run does not know, such as {unknown[0]!r}")
    return np.array([number[name] for name in names])


class Evaluator:
    """A run and the clips to score it on: by default the test clips that were set aside when it began.

    Other `data` is scored on its own test split or, if it has no splits, on all clips that the run has not
    seen. `members` keeps only the members of those names. The other options are those of `load_clips`.
    """

    def __init__(
        self,
        run: str | os.PathLike[str],
        data: Data | None = None,
        split: str = "test",
        device: str | torch.device | None = None,
        *,
        protocol: str | None = None,
        members: Sequence[str] | None = None,
        layout: LayoutLike | None = None,
        scored: bool | None = None,
        skip_bad: bool | None = None,
    ) -> None:
        if split not in SPLITS:
            raise ValueError(f"unknown split {split!r}; expected one of {', '.join(SPLITS)}")
        self.device = choose_device(device)
        self.checkpoint = _with_members(load_checkpoint(run), members)
        self.run = Run(run)
        if data is None and not self.run.exists():
            raise ValueError(f"{run} is a checkpoint without its run's folder; name the data too")
        if self.run.exists():
            self.run.require_own(self.checkpoint)
        listed = self.run.splits() if self.run.exists() else {}
        given = {"protocol": protocol, "layout": layout, "scored": scored, "skip_bad": skip_bad}
        store = self._open(data, {key: value for key, value in given.items() if value is not None})
        with naming(data or run):
            self.store = _in_form(store, self.checkpoint)
        name = str(run if data is None else data)
        if split == "val" and tests_on_val(self.store) and not (data is None and listed["val"]):
            split = "test"  # both name the data's own validation clips
        self._seen = seen_by(self.run).before(split)
        selector = Selector(self.run, listed, self._seen, self.store, name)
        self.indices = selector.select(split, its_own=data is None, by_protocol=protocol is not None)
        if not len(self.indices):
            raise ValueError(f"{name} has no {split} clips; --split all scores every clip")

    def scores(self, corruption: str | None = None, crops: int = 1, seed: int = 0) -> Scores:
        copies = self.indices[self._seen.copies(self.store, self.indices)]
        seen = self.store.digests[copies]
        return score_clips(
            self.checkpoint, self.store, self.indices, seen, self.device, corruption, crops, seed
        )

    def _open(self, data: Data | None, given: dict[str, Any]) -> ClipStore:
        """Where other data leaves its layout or its third channel open, they are the model's."""
        if isinstance(data, ClipStore):
            return data
        if str(data) == SYNTHETIC:
            return synthetic_clips()
        source = self.run.record()["data"] if self.run.exists() else None
        if data is None or os.path.abspath(data) == source:
            return self._open_as_trained(data or self.run.source(), given)
        checkpoint = self.checkpoint
        given |= {"default_layout": checkpoint.layout, "default_scored": checkpoint.preprocessing.dims == 2}
        with suppress(ValueError):  # the run's options need not suit other data
            return self._open_as_trained(data, given)
        return load_clips(data, **given)

    def _open_as_trained(self, data: Data, given: dict[str, Any]) -> ClipStore:
        """With the run's options, and the stored layout in place of a file that may be gone."""
        settings = self.run.settings()
        layout = self.checkpoint.layout.to_dict() if settings.layout else None
        return open_data(data, replace(settings, layout=layout), **given)


def _with_members(checkpoint: Checkpoint, names: Sequence[str] | None) -> Checkpoint:
    known = {member.name: member for member in checkpoint.members}
    for name in names or ():
        if name not in known:
            raise ValueError(f"the run has no member {name!r}, only {', '.join(known)}")
    members = [member for member in checkpoint.members if not names or member.name in names]
    if not any(member.weight for member in members):
        members = [replace(member, weight=1.0) for member in members]
    # The temperature is that of the whole ensemble.
    whole = len(members) == len(checkpoint.members)
    return replace(checkpoint, members=members, temperature=checkpoint.temperature if whole else 1.0)


def _in_form(store: ClipStore, checkpoint: Checkpoint) -> ClipStore:
    """The clips with the model's joints and channels, as `predict` would take them."""
    form = checkpoint.layout, checkpoint.preprocessing.dims, checkpoint.preprocessing.scored
    if (store.layout, store.dims, store.scored) == form:
        return store
    # Clip by clip, since a confidence is low or not against the others of its clip.
    points = np.empty(
        (len(store.points), checkpoint.layout.num_joints, checkpoint.preprocessing.channels), np.float32
    )
    for i, start in enumerate(store.offsets):
        rows = store[i].to_form(*form).points.reshape(-1, *points.shape[1:])
        points[start : start + len(rows)] = rows
    return replace(store, points=points, layout=checkpoint.layout, scored=form[2], path=None)


def evaluate(
    run: str | os.PathLike[str],
    data: Data | None = None,
    *,
    corrupt: str | None = None,
    crops: int = 1,
    seed: int = 0,
    **options: Any,
) -> dict[str, Any]:
    """What `astm-fast evaluate --json` prints. `options` are those of `Evaluator`."""
    return Evaluator(run, data, **options).scores(corrupt, crops, seed).summary()
