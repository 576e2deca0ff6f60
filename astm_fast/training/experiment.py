"""What all members of a run share: the clips and their splits, the preprocessing, and the machine."""

import textwrap
import warnings
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from torch import nn

from astm_fast import distributed
from astm_fast.checkpoint import Checkpoint
from astm_fast.data.pipeline.augmentation import Augmentation
from astm_fast.data.pipeline.batches import Batcher
from astm_fast.data.pipeline.preprocessing import Preprocessing
from astm_fast.data.splits import split_caveat
from astm_fast.data.store import ClipStore
from astm_fast.layouts import draw_tree
from astm_fast.runs.folder import seen_by
from astm_fast.training.monitor import Monitor
from astm_fast.training.optimizers import OptimizerFactory
from astm_fast.training.plan import Plan
from astm_fast.training.settings import Settings
from astm_fast.training.step import Loss

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Experiment(ABC):
    """All that decides a run, but for its weights. A subclass holds what training for its task takes.

    Attributes:
        plan: with nothing left open.
        splits: the indices in `store` of the "train", "val" and "test" clips.
        loss, optimizer: the user's own, where the settings call them "custom".
        folds: the indices that each fold tests, by its name, if the run is cross-validated.
        noun, unit: what the store holds, and what the model sees at once.
    """

    noun: ClassVar[str]
    unit: ClassVar[str]

    plan: Plan
    store: ClipStore
    splits: dict[str, np.ndarray]
    preprocessing: Preprocessing
    device: torch.device
    loss: Loss | None = None
    optimizer: OptimizerFactory | None = None
    folds: dict[str, np.ndarray] = field(default_factory=dict)

    @staticmethod
    @abstractmethod
    def why_unsuitable(asked: Settings, classes: int) -> str | None:
        """What keeps these settings from training on data with so many classes, if anything does."""

    @staticmethod
    @abstractmethod
    def make_plan(
        plan: Plan, store: ClipStore, train: np.ndarray, device: torch.device
    ) -> tuple[Plan, Preprocessing]:
        """Decide all that `plan` leaves open, for the contents of `store` at the indices `train`."""

    @abstractmethod
    def items(self, split: str, streams: str, augmented: bool) -> tuple[Batcher, np.ndarray]:
        """A batcher, and the indices in it of a split's clips, or of the windows of its recordings."""

    @abstractmethod
    def action_lengths(self) -> np.ndarray:
        """The frames of each training action."""

    @abstractmethod
    def summary(self, checkpoint: Checkpoint, split: str, copies: np.ndarray) -> dict[str, Any]:
        """The scores on a split, whose `copies` (N,) repeat what the run has seen. Every process calls it."""

    @abstractmethod
    def _remark_on_test(self, monitor: Monitor, repeated: int) -> None: ...

    @abstractmethod
    def set_head(self, model: nn.Module) -> None:
        """Give a new model the head that the task needs."""

    def continuing(self, saved: Checkpoint) -> "Experiment":
        """With what the task must keep of the `saved` run that it resumes."""
        return self

    def described(self, checkpoint: Checkpoint) -> Checkpoint:
        """The untrained `checkpoint`, with what else the task stores in it."""
        return checkpoint

    def calibrated(self, checkpoint: Checkpoint) -> Checkpoint:
        """The trained `checkpoint`, with all that is fitted after the weights. Every process calls it."""
        return checkpoint

    def training_loss(self) -> Loss | None:
        """None stands for the training step's own cross-entropy."""
        return self.loss

    @cached_property
    def settings(self) -> Settings:
        return self.plan.settings

    @property
    def classes(self) -> list[str]:
        """Those of the model's logits."""
        return self.store.classes

    @property
    def batch_size(self) -> int:
        assert self.settings.batch_size is not None, "`make_plan` decides it"
        return self.settings.batch_size

    @property
    def dtype(self) -> torch.dtype:
        if self.settings.precision != "auto":
            return _DTYPES[self.settings.precision]
        if self.device.type != "cuda":
            return torch.float32
        return torch.bfloat16 if torch.cuda.get_device_capability(self.device) >= (8, 0) else torch.float16

    @property
    def frame_rate(self) -> float | None:
        return self.store.frame_rate(self.splits["train"])

    def augmentation(self, augmented: bool) -> Augmentation | None:
        return Augmentation(**self.settings.part(Augmentation)) if augmented else None

    def machine(self) -> dict[str, Any]:
        return {
            "device": torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else "cpu",
            "dtype": str(self.dtype).removeprefix("torch."),
            "threads": torch.get_num_threads(),
            "processes": distributed.world_size(),
        }

    def introduce(self, monitor: Monitor) -> None:
        store, test, noun = self.store, self.splits["test"], self.noun
        sizes = ", ".join(f"{len(clips):,} {name}" for name, clips in self.splits.items())
        points = f"{store.dims}D with a confidence" if store.scored else f"{store.dims}D"
        if self.preprocessing.dims < store.dims:
            points += ", of which the model takes x and y (--set dims=3 keeps z)"
        kind = f"{len(store.classes)} classes; layout {store.layout.name}, {points}"
        monitor.say(f"{noun.title()}: {sizes} (split: {store.split_by}); {kind}")
        if caveat := split_caveat(store):
            monitor.say(caveat)
        if left_out := store.origin.get("reading", {}).get("left_out"):
            hint = "" if self.settings.joints else "; --joints all keeps it"
            monitor.say(f"Left out: {left_out}{hint}")
        if store.layout.name.startswith("derived"):
            monitor.say(f"Tree, derived from the data:\n{textwrap.indent(draw_tree(store.layout), '  ')}")
        if len(test) or not self.folds:
            self._remark_on_test(monitor, int(np.isin(store.digests[test], self._seen("test")).sum()))
        tested, taught = (action_classes(store, clips) for clips in (test, self.splits["train"]))
        if unseen := np.setdiff1d(tested, taught).tolist():
            names = ", ".join(store.classes[label] for label in unseen)
            warnings.warn(f"these classes have test {noun} but no training {noun}: {names}", stacklevel=2)
        line = "Device: {device}, {dtype}"
        if self.device.type == "cpu":
            line += "; threads: {threads}"
        if distributed.world_size() > 1:
            line += "; processes: {processes}"
        monitor.say(line.format(**self.machine()))
        if self.plan.choices:
            monitor.say(f"Chosen for these {noun}: {', '.join(self.plan.choices)}")
        if remark := self.plan.size_remark():
            monitor.say(remark)

    def _seen(self, split: str) -> np.ndarray:
        """The digests that a clip of `split` must not repeat. Validation clips steer a run, so they count."""
        names = ["train"] if split == "val" else ["train", "val"]
        own = [self.store.digests[self.splits[name]] for name in names]
        return np.concatenate([*own, seen_by(self.settings.init).before(split).digests])


def action_classes(store: ClipStore, clips: np.ndarray) -> np.ndarray:
    """The classes that occur in these clips or recordings."""
    return np.setdiff1d(store.occurrences(clips)[1], len(store.classes))
