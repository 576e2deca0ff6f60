"""Evaluating a saved run: opening it and its data, and choosing the clips to score."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from astm_fast.checkpoint import Checkpoint, load_checkpoint
from astm_fast.data.datasets import SYNTHETIC, Data, open_data
from astm_fast.data.loading.load import load_clips
from astm_fast.data.pipeline.repaired_store import in_form
from astm_fast.data.readers.errors import naming
from astm_fast.data.seen import SeenClips
from astm_fast.data.splits import tests_on_val
from astm_fast.data.store import ClipStore
from astm_fast.data.synthetic import synthetic_clips
from astm_fast.devices import choose_device
from astm_fast.evaluation.pooling import pooled_summary
from astm_fast.evaluation.scores import Scores, score_clips
from astm_fast.evaluation.selection import has_listed_names, is_own_data, select
from astm_fast.evaluation.timelines import TimelineScores, score_recordings
from astm_fast.layouts import LayoutLike
from astm_fast.runs.folder import RunFolder, seen_by
from astm_fast.video import PoseOptions, keypoints_of

FOLDS = "folds"
SPLITS = ("test", "val", "train", "all", FOLDS)


class Part(NamedTuple):
    """A model, the `indices` of the clips that it scores, and what it has `seen`. A fold's has its name."""

    fold: str | None
    checkpoint: Checkpoint
    indices: np.ndarray
    seen: SeenClips


class Evaluator:
    """A run and the clips to score it on: by default the test clips that were set aside when it began.

    Other `data` is scored on its own test split or, if it has no splits, on all clips that the run has not
    seen. The split "folds" of a cross-validated run scores each clip by the fold that did not train on it,
    and stands for "test" if the run's own model has trained on all of its data.

    `members` keeps only the members of those names. `precision` and `min_familiarity` are the `Recognizer`'s,
    and the other options are those of `ReadOptions`.

    Attributes:
        checkpoint: the run's own model, which is not the one that scores the split "folds".
        parts: the models that score, each with its clips: one, or one for each fold.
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
        fps: float | None = None,
        format: str | None = None,
        annotations: str | os.PathLike[str] | None = None,
        tier: str | None = None,
        precision: str = "fp32",
        min_familiarity: float | None = None,
    ) -> None:
        if split not in SPLITS:
            raise ValueError(f"unknown split {split!r}; expected one of {', '.join(SPLITS)}")
        self.device = choose_device(device, precision)
        self.precision, self.min_familiarity = precision, min_familiarity
        self.run = RunFolder(run)
        folds = self.run.folds()
        if folds and not self.run.checkpoint.exists():
            raise ValueError(f"{run} is still training its folds; `train --resume` continues it")
        self.checkpoint = _with_members(load_checkpoint(run), members)
        if split == FOLDS and not folds:
            raise ValueError(f"{run} has no folds; `train --folds 5` makes a run that has")
        if data is None and not self.run.exists():
            raise ValueError(f"{run} is a checkpoint without its run's folder; name the data too")
        if self.run.exists():
            self.run.require_own(self.checkpoint)
        listed = self.run.splits() if self.run.exists() else {}
        given = {"protocol": protocol, "layout": layout, "scored": scored, "skip_bad": skip_bad, "fps": fps}
        given |= {"format": format, "annotations": annotations, "tier": tier}
        store = self._open(data, {key: value for key, value in given.items() if value is not None})
        with naming(data or run):
            self.store = in_form(store, self.checkpoint.layout, self.checkpoint.preprocessing)
        name = str(run if data is None else data)
        if self.checkpoint.task.per_frame and not self.store.annotations:
            raise ValueError(f"{run} finds actions in recordings, but {name} has no annotations")
        if split == "val" and tests_on_val(self.store) and not (data is None and listed["val"]):
            split = "test"  # both name the data's own validation clips
        seen, of_cut_clips = seen_by(self.run).before(split), not self.checkpoint.task.per_frame
        untested = split == "test" and bool(listed) and not listed["test"]
        if folds and untested and protocol is None and (data is None or is_own_data(self.store, listed)):
            split = FOLDS
        self.split, self._as_read, self.parts = split, store, []
        if split == FOLDS:
            for fold in folds:
                checkpoint, seen = _with_members(load_checkpoint(fold.run), members), seen_by(fold.run)
                fold.run.require_own(checkpoint)
                where = self.store, name, "test", fold.run.splits(), seen
                indices = np.sort(select(*where, own=True, of_cut_clips=of_cut_clips))
                self.parts.append(Part(fold.name, checkpoint, indices, seen))
        else:
            indices = np.arange(len(self.store))
            if split != "all":
                # A run without test clips is tested on whatever its data has gained.
                own = data is None or (not untested and has_listed_names(self.store, listed, seen))
                own &= protocol is None
                indices = select(self.store, name, split, listed, seen, own=own, of_cut_clips=of_cut_clips)
            self.parts.append(Part(None, self.checkpoint, indices, seen))
        self.indices = np.concatenate([part.indices for part in self.parts])
        if not len(self.indices):
            raise ValueError(f"{name} has no {split} clips; --split all scores every clip")

    def part_of(self, index: int) -> Part:
        """The one that scores the clip at `index` in the store."""
        return next(part for part in self.parts if index in part.indices)

    def summary(self, corruption: str | None = None, crops: int = 1, seed: int = 0) -> dict[str, Any]:
        """Of `scores` for cut clips, or of `timelines` for recordings. That of folds has each one's too."""
        return self.summary_of(self.by_part(corruption, crops, seed))

    def summary_of(self, results: Sequence[Any]) -> dict[str, Any]:
        """`summary`, of what `by_part` gave."""
        if self.split != FOLDS:
            return results[0].summary()
        return pooled_summary({str(part.fold): own for part, own in zip(self.parts, results, strict=True)})

    def by_part(self, corruption: str | None = None, crops: int = 1, seed: int = 0) -> list[Any]:
        """Each part's `Scores` for cut clips, or its `TimelineScores` for recordings."""
        if not self.store.annotations:
            return [self._scores(part, corruption, crops, seed) for part in self.parts]
        if corruption or crops != 1:
            raise ValueError("--corrupt and --crops are for cut clips, and these are recordings")
        return list(map(self._timelines, self.parts))

    def timelines(self) -> TimelineScores:
        return TimelineScores.joined(list(map(self._timelines, self.parts)))

    def scores(
        self, corruption: str | None = None, crops: int = 1, seed: int = 0, only: np.ndarray | None = None
    ) -> Scores:
        """Of all the clips, or `only` of those at these indices in the store."""
        parts = self.parts
        if only is not None:
            parts = [part._replace(indices=part.indices[np.isin(part.indices, only)]) for part in parts]
        return Scores.joined(
            [self._scores(part, corruption, crops, seed) for part in parts if len(part.indices)]
        )

    def _timelines(self, part: Part) -> TimelineScores:
        copies = int(part.seen.copies(self.store, part.indices).sum())
        how = self.device, copies, self.precision, self.min_familiarity
        store, indices = self._clips_of(part)
        return score_recordings(part.checkpoint, store, indices, *how)

    def _scores(self, part: Part, corruption: str | None, crops: int, seed: int) -> Scores:
        seen = self.store.digests[part.indices[part.seen.copies(self.store, part.indices)]]
        how = self.device, corruption, crops, seed, self.precision, self.min_familiarity
        store, indices = self._clips_of(part)
        scores = score_clips(part.checkpoint, store, indices, seen, *how)
        if part.fold is None:
            return scores
        return replace(scores, indices=part.indices[scores.indices], to_reject=part.indices[scores.to_reject])

    def _clips_of(self, part: Part) -> tuple[ClipStore, np.ndarray]:
        """Each fold repairs clips in its own way, so it gets a store of only those that it scores."""
        if part.fold is None:
            return self.store, part.indices
        own = self._as_read.subset(np.isin(np.arange(len(self.store)), part.indices))
        return in_form(own, part.checkpoint.layout, part.checkpoint.preprocessing), np.arange(len(own))

    def _open(self, data: Data | None, given: dict[str, Any]) -> ClipStore:
        """Where other data leaves its layout or its third channel open, they are the model's."""
        if isinstance(data, ClipStore):
            return data
        if str(data) == SYNTHETIC:
            return synthetic_clips()
        checkpoint = self.checkpoint
        source = self.run.record()["data"] if self.run.exists() else None
        poses = PoseOptions(trained_with=checkpoint.reading.get("estimator"))
        with keypoints_of(data or self.run.source(), poses) as clips:
            if data is None or os.path.abspath(data) == source:
                return self._open_as_trained(clips, given)
            given |= {
                "default_layout": checkpoint.layout,
                "default_scored": checkpoint.preprocessing.dims == 2,
            }
            given["reading"] = checkpoint.reading
            given.setdefault("annotations", None)  # the run's own speak of its own recordings
            with suppress(ValueError):  # the run's options need not suit other data
                return self._open_as_trained(clips, given)
            return load_clips(clips, **given)

    def _open_as_trained(self, data: Data, given: dict[str, Any]) -> ClipStore:
        """With the run's options, and the stored layout in place of a file that may be gone."""
        options = self.run.read_options()
        layout = self.checkpoint.layout.to_dict() if options.layout else None
        return open_data(data, replace(replace(options, layout=layout), **given))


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


def evaluate(
    run: str | os.PathLike[str],
    data: Data | None = None,
    *,
    corrupt: str | None = None,
    crops: int = 1,
    seed: int = 0,
    **options: Any,
) -> dict[str, Any]:
    """Score a run on labelled data, as `astm-fast evaluate --json` does.

    Args:
        run: a run's folder, or a checkpoint file.
        data: labelled clips or recordings; by default the test split that the run set aside. Other data is
            scored on its own test split or, if it has no splits, on all clips that the run has not seen.
        corrupt: a robustness test, drawn from `seed`: "rnd" hides random joints, "cfo" the hands and "legs"
            the legs, and "ni" adds noise.
        crops: the number of temporal crops whose logits are averaged.
        **options: `split`; `members`, the names of those to keep; `device`, `precision` and
            `min_familiarity`, as for a `Recognizer`; and how to read the data, such as `layout` or `fps`.

    Returns:
        The scores by name, as fractions. For clips, these include `top1`, `top5`, `mean_class`, `macro_f1`,
        `per_class`, and the 95% `interval` of `top1`. Recordings have `frame_accuracy`, `f1` and `map`.

    Raises:
        ValueError: the data does not fit the run, or it has no clips to score.

    Example:
        >>> scores = evaluate("run")
        >>> scores["clips"], scores["top1"], scores["per_class"]["wave"]["recall"]
        (6, 1.0, 1.0)
    """
    return Evaluator(run, data, **options).summary(corrupt, crops, seed)
