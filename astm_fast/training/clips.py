"""Training on cut clips: what a run decides for them, and its batches, calibration and scores."""

import math
import os
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from astm_fast.backends import cpu_bf16
from astm_fast.checkpoint import Checkpoint, load_checkpoint, save_checkpoint
from astm_fast.data.datasets import Data
from astm_fast.data.pipeline.batches import Batcher
from astm_fast.data.pipeline.preprocessing import Preprocessing
from astm_fast.data.pipeline.repaired_store import repaired
from astm_fast.data.store import ClipStore
from astm_fast.evaluation.evaluator import Evaluator
from astm_fast.evaluation.scores import Scores, score_clips
from astm_fast.models import DEFAULT_MODEL
from astm_fast.models.catalogue import QUICK_PRESET
from astm_fast.models.registry import get_model_spec
from astm_fast.training.calibration import calibrated
from astm_fast.training.ensembles import fit_weights
from astm_fast.training.experiment import Experiment
from astm_fast.training.monitor import Monitor
from astm_fast.training.plan import BATCH_SIZE, LARGE, Plan, decide_augmentation, with_partner
from astm_fast.training.recipes import ALL_ROUND, COMPANIONS, RECIPES, TRIO
from astm_fast.training.runs import Run
from astm_fast.training.settings import Settings

# On small data a model sees this many clips times the root of their number: more steps, but fewer epochs.
# It was chosen on validation clips, on which half as many lose a point.
_CLIPS_SEEN = 1_100
# `best` has so many times the epochs.
_BEST_FACTOR = 3
# The field's usual for large data, and unmeasured.
_LARGE_EPOCHS, _DEEP_BATCH_SIZE = {"cpu": 30, "cuda": 60}, 64
# Few frames serve clips of up to this many; longer ones would lose their quick movements.
_SHORT_CLIP, _FEW_FRAMES, _MORE_FRAMES = 64, 16, 32
# A model gets the first of these that it has. With none, it keeps its constructor's defaults.
_SHALLOW_PRESETS, _DEEP_PRESETS = ("shallow",), ("light", "paper")
# PoseRocket standardises its features over a batch's clips, so it needs about so many. A judgement.
_LEAST_BATCH_FOR_COMPANIONS = 4
_PRESET_FRAMES = {"small": _MORE_FRAMES, "light": Preprocessing.frames, "paper": Preprocessing.frames}


class ClipExperiment(Experiment):
    noun, unit = "clips", "clip"

    @staticmethod
    def why_unsuitable(asked: Settings, classes: int) -> str | None:
        if classes < 2:
            return "training needs clips of two or more classes"
        return "these are cut clips, and the setting window is for uncut recordings" if asked.window else None

    @staticmethod
    def make_plan(
        plan: Plan, store: ClipStore, train: np.ndarray, device: torch.device
    ) -> tuple[Plan, Preprocessing]:
        asked, small = plan.asked, len(train) < LARGE
        preprocessing = Preprocessing.for_store(store, train, **asked.part(Preprocessing))
        deep = device.type == "cuda" and not small
        _decide_members(plan, preprocessing, small, deep)
        if plan.is_open("frames"):
            # A recipe's preset gives the frames even to a model that lacks it.
            size = asked.preset or RECIPES[asked.recipe].get("preset") or plan.decided.get("preset", "")
            short = small and np.median(repaired(store, preprocessing).frames[train]) <= _SHORT_CLIP
            plan.decide("frames", _PRESET_FRAMES.get(size, _FEW_FRAMES if short else _MORE_FRAMES))
        plan.decide("batch_size", _DEEP_BATCH_SIZE if deep else BATCH_SIZE)
        seen = _CLIPS_SEEN * (_BEST_FACTOR if asked.recipe == "best" else 1)
        by_the_root = seen / math.sqrt(len(train))
        plan.decide("epochs", round(by_the_root) if small else _LARGE_EPOCHS[device.type])
        # Only for the default model is it measured that bfloat16 costs no accuracy.
        measured = "preset" in plan.decided and asked.model == DEFAULT_MODEL
        if measured and device.type == "cpu" and cpu_bf16.is_faster_than_float32():
            plan.decide("precision", "bf16")
        decide_augmentation(plan, store, train, preprocessing)
        return plan, replace(preprocessing, **plan.settings.part(Preprocessing))

    @property
    def batch_size(self) -> int:
        return min(super().batch_size, len(self.splits["train"]))

    def items(self, split: str, streams: str, augmented: bool) -> tuple[Batcher, np.ndarray]:
        batcher = Batcher(
            self.store, self.preprocessing, streams, self.augmentation(augmented), device=self.device
        )
        return batcher, self.splits[split]

    def action_lengths(self) -> np.ndarray:
        return repaired(self.store, self.preprocessing).frames[self.splits["train"]]

    def set_head(self, model: nn.Module) -> None:
        """A model comes with a head for clips."""

    def calibrated(self, checkpoint: Checkpoint) -> Checkpoint:
        val = self._score(replace(checkpoint, temperature=1.0), "val") if len(self.splits["val"]) else None
        val = val if val and val.ids else None
        if val and checkpoint.progress and self.settings.fusion_weights == "fitted":
            logits = list(val.members.values())
            checkpoint = replace(checkpoint, members=fit_weights(checkpoint.members, logits, val.labels))
            val = replace(val, logits=checkpoint.mean(logits))
        return calibrated(checkpoint, self, val)

    def summary(self, checkpoint: Checkpoint, split: str, copies: np.ndarray) -> dict[str, Any]:
        scores = self._score(checkpoint, split)
        return replace(scores, duplicate=copies[np.isin(self.splits[split], scores.indices)]).summary()

    def _score(self, checkpoint: Checkpoint, split: str) -> Scores:
        return score_clips(checkpoint, self.store, self.splits[split], self._seen(split), self.device)

    def _remark_on_test(self, monitor: Monitor, repeated: int) -> None:
        if repeated:
            monitor.say(f"{repeated} test clips are identical to a training clip, and are also scored apart")


def _decide_members(plan: Plan, preprocessing: Preprocessing, small: bool, deep: bool) -> None:
    """Their size and streams, and the companions. Each member names its streams as it starts."""
    asked, presets = plan.asked, get_model_spec(plan.asked.model).presets
    # Small data is learnt soon, and gains more from other members than from a larger one.
    several = small and plan.size_is_open and plan.is_open("streams") and asked.ensemble == 1
    batch_size = asked.batch_size or BATCH_SIZE
    accompanied = several and asked.model == DEFAULT_MODEL and batch_size >= _LEAST_BATCH_FOR_COMPANIONS
    # Given the steps of `best`, the paper's head does better than the quick one.
    quick = accompanied and asked.recipe != "best"
    for preset in (QUICK_PRESET,) if quick else _DEEP_PRESETS if deep else _SHALLOW_PRESETS:
        if plan.size_is_open and preset in presets:
            plan.decide("preset", preset)
    if accompanied:
        plan.decide("companions", COMPANIONS)
    elif asked.recipe == "best" or (several and "preset" in plan.decided):
        plan.decide("streams", with_partner(TRIO, preprocessing), "three stacks of streams")
    plan.decide("streams", with_partner(ALL_ROUND, preprocessing), "one stack of streams")


def calibrate(
    run: str | os.PathLike[str], data: Data | None = None, *, device: str | torch.device | None = None
) -> Checkpoint:
    """Calibrate a finished run on cut clips anew, and rewrite its checkpoint.

    That sets the temperature of its probabilities, and what it takes for a known clip. `train` ends with it.

    Args:
        run: its folder.
        data: where its clips have moved to, if they have.
        device: by default the GPU, if there is one.

    Returns:
        The new `Checkpoint`.

    Raises:
        ValueError: the run is unfinished, has added classes or learnt from recordings, or its clips are gone.

    Example:
        >>> calibrate("run").temperature > 0
        True
    """
    run = Run(run)
    listed = run.splits()
    with run.locked():
        saved = load_checkpoint(run, resuming=True)
        if saved.task.per_frame:
            raise ValueError(f"{run} gives a class for each frame, and has nothing to calibrate")
        if saved.added:
            raise ValueError(f"{run} has added classes, which calibration would lose; calibrate its source")
        if saved.progress:
            raise ValueError(f"{run} has not finished training; `train --resume` calibrates it at its end")
        evaluator = Evaluator(run, data, "all", device)
        store = evaluator.store
        position = {clip: i for i, clip in enumerate(store.ids)}
        if gone := [clip for split in ("train", "val") for clip in listed[split] if clip not in position]:
            raise ValueError(f"{data or run}: it lacks clips that the run learnt from, such as {gone[0]!r}")
        splits = {
            name: np.array([position[clip] for clip in listed[name]], np.int64) for name in ("train", "val")
        }
        shared = store, splits, evaluator.checkpoint.preprocessing, evaluator.device
        checkpoint = ClipExperiment(Plan(run.settings()), *shared).calibrated(evaluator.checkpoint)
        save_checkpoint(checkpoint, run.checkpoint)
    return checkpoint
