"""What all members of a run share: the clips and their splits, the preprocessing, and the machine."""

import textwrap
import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from astm_fast import distributed
from astm_fast.checkpoint import Checkpoint
from astm_fast.data.actions import BACKGROUND
from astm_fast.data.datasets import Data, open_data
from astm_fast.data.pipeline.augmentation import Augmentation
from astm_fast.data.pipeline.batches import Batcher
from astm_fast.data.pipeline.preprocessing import Preprocessing
from astm_fast.data.pipeline.windows import OVERLAP, WindowBatcher
from astm_fast.data.splits import hold_out, tests_on_val
from astm_fast.data.store import ClipStore
from astm_fast.evaluation.scores import Scores, score_clips
from astm_fast.layouts import draw_tree
from astm_fast.runs.folder import seen_by
from astm_fast.training.monitor import Monitor
from astm_fast.training.optimizers import OptimizerFactory
from astm_fast.training.plan import make_plan, validation_share
from astm_fast.training.recordings import FrameLoss, plan_recordings
from astm_fast.training.settings import Settings
from astm_fast.training.step import Loss
from astm_fast.video import keypoints_of

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Experiment:
    """All that decides a run, but for its weights.

    Attributes:
        splits: the indices in `store` of the "train", "val" and "test" clips.
        choices: a phrase for each of the `settings` that was chosen from the data.
        loss, optimizer: the user's own, where `settings` call them "custom".
    """

    settings: Settings
    store: ClipStore
    splits: dict[str, np.ndarray]
    preprocessing: Preprocessing
    device: torch.device
    choices: tuple[str, ...] = ()
    loss: Loss | None = None
    optimizer: OptimizerFactory | None = None

    @property
    def dtype(self) -> torch.dtype:
        if self.settings.precision != "auto":
            return _DTYPES[self.settings.precision]
        if self.device.type != "cuda":
            return torch.float32
        return torch.bfloat16 if torch.cuda.get_device_capability(self.device) >= (8, 0) else torch.float16

    @property
    def batch_size(self) -> int:
        assert self.settings.batch_size is not None, "`make_plan` chooses it"
        if self.store.annotations:
            return self.settings.batch_size
        return min(self.settings.batch_size, len(self.splits["train"]))

    @property
    def classes(self) -> list[str]:
        """Those of the model's logits."""
        return [*self.store.classes, BACKGROUND] if self.store.annotations else self.store.classes

    @property
    def frame_rate(self) -> float | None:
        return self.store.frame_rate(self.splits["train"])

    def batcher(self, streams: str, augmented: bool) -> Batcher:
        return Batcher(
            self.store, self.preprocessing, streams, self._augmentation(augmented), device=self.device
        )

    def items(self, split: str, streams: str, augmented: bool) -> tuple[Batcher, np.ndarray]:
        """A batcher, and the indices in it of a split's clips, or of the windows of its recordings."""
        if self.settings.window is None:
            return self.batcher(streams, augmented), self.splits[split]
        where = self.store, self.splits[split], self.settings.window, self.frame_rate
        batcher = WindowBatcher(
            *where, self.preprocessing, streams, self._augmentation(augmented), self.device
        )
        return batcher, np.arange(0, len(batcher.labels), 1 if augmented else OVERLAP)

    def frame_loss(self) -> Loss | None:
        """The cross-entropy of each frame, with the background's weight. Cut clips have none."""
        if not self.store.annotations:
            return None
        return FrameLoss(
            len(self.store.classes), self.settings.background_weight, self.settings.label_smoothing
        )

    def _augmentation(self, augmented: bool) -> Augmentation | None:
        return Augmentation(**self.settings.part(Augmentation)) if augmented else None

    def score(self, checkpoint: Checkpoint, split: str) -> Scores:
        return score_clips(checkpoint, self.store, self.splits[split], self._seen(split), self.device)

    def machine(self) -> dict[str, Any]:
        return {
            "device": torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else "cpu",
            "dtype": str(self.dtype).removeprefix("torch."),
            "threads": torch.get_num_threads(),
            "processes": distributed.world_size(),
        }

    def introduce(self, monitor: Monitor) -> None:
        store, test = self.store, self.splits["test"]
        sizes = ", ".join(f"{len(clips):,} {name}" for name, clips in self.splits.items())
        points = f"{store.dims}D with a confidence" if store.scored else f"{store.dims}D"
        kind = f"{len(store.classes)} classes; layout {store.layout.name}, {points}"
        noun = "recordings" if store.annotations else "clips"
        monitor.say(f"{noun.title()}: {sizes} (split: {store.split_by}); {kind}")
        if left_out := store.origin.get("reading", {}).get("left_out"):
            hint = "" if self.settings.joints else "; --joints all keeps it"
            monitor.say(f"Left out: {left_out}{hint}")
        if store.layout.name.startswith("derived"):
            monitor.say(f"Tree, derived from the data:\n{textwrap.indent(draw_tree(store.layout), '  ')}")
        if store.annotations and not len(test):
            monitor.say(
                "No recording can be spared for a test, and none is split, so the run gets no test score"
            )
        repeated = np.isin(store.digests[test], self._seen("test")).sum()
        if repeated and store.annotations:
            warnings.warn(f"{repeated} test recordings are identical to a training recording", stacklevel=2)
        elif repeated:
            monitor.say(f"{repeated} test clips are identical to a training clip, and are also scored apart")
        tested, taught = (_action_classes(store, clips) for clips in (test, self.splits["train"]))
        if unseen := np.setdiff1d(tested, taught).tolist():
            names = ", ".join(store.classes[label] for label in unseen)
            warnings.warn(f"these classes have test {noun} but no training {noun}: {names}", stacklevel=2)
        line = "Device: {device}, {dtype}"
        if self.device.type == "cpu":
            line += "; threads: {threads}"
        if distributed.world_size() > 1:
            line += "; processes: {processes}"
        monitor.say(line.format(**self.machine()))
        if self.choices:
            monitor.say(f"Chosen for these {noun}: {', '.join(self.choices)}")

    def _seen(self, split: str) -> np.ndarray:
        """The digests that a clip of `split` must not repeat. Validation clips steer a run, so they count."""
        names = ["train"] if split == "val" else ["train", "val"]
        own = [self.store.digests[self.splits[name]] for name in names]
        return np.concatenate([*own, seen_by(self.settings.init).before(split).digests])


def set_up_experiment(
    data: Data, settings: Settings, device: torch.device, monitor: Monitor, inherited_frames: bool = False
) -> Experiment:
    """Read the clips, split them, choose the open settings, and refuse what could not train.

    `inherited_frames` come from another run, and are chosen anew for recordings: a window outlasts a clip.
    """
    keypoints = keypoints_of(data, settings.pose_options(), quiet=monitor.console.quiet)
    with keypoints as clips, monitor.bar("reading clips") as progress:
        if distributed.world_size() > 1:  # the first process prepares them, and the others find them ready
            distributed.on_main(lambda: len(open_data(clips, settings.read_options(), progress)))
        store = open_data(clips, settings.read_options(), progress)
    if len(set(store.ids)) < len(store):
        raise ValueError(f"{data}: several clips have the same name, so their scores could not be told apart")
    train, val, test = (store.splits.get(name, np.zeros(0, np.int64)) for name in ("train", "val", "test"))
    _require_suitable(data, store, train, settings)
    if store.split_by == "group" and not len(test):
        raise ValueError(
            f"{data}: --group {store.group!r} leaves no test clips, because each group holds all of some "
            f"class; it should match the person in a name such as {store.ids[0]!r}"
        )
    share = 0.0 if len(val) else validation_share(settings, len(train), tests_on_val(store))
    if not len(val):
        train, val = hold_out(store, train, share, seed=settings.split_seed)
    if settings.fusion_weights == "fitted" and not len(val):
        raise ValueError("fusion weights are fitted on validation clips, and there are none")
    if settings.validation is None:
        settings = replace(settings, validation=share)
    if store.annotations:
        settings = replace(settings, frames=None) if inherited_frames else settings
        (settings, choices), preprocessing = distributed.on_main(
            lambda: plan_recordings(settings, store, train)
        )
    else:
        preprocessing = Preprocessing.for_store(store, train, **settings.part(Preprocessing))
        settings, choices = distributed.on_main(
            lambda: make_plan(settings, store, train, preprocessing, device)
        )
        preprocessing = replace(preprocessing, **settings.part(Preprocessing))
    splits = {"train": train, "val": val, "test": test}
    experiment = Experiment(settings, store, splits, preprocessing, device, choices)
    processes = distributed.world_size()
    if experiment.batch_size < processes:
        raise ValueError(
            f"a batch of {experiment.batch_size} clips cannot be shared by {processes} processes"
        )
    experiment.items("train", "joint", augmented=True)  # refuses an augmentation that does not suit the clips
    return experiment


def _action_classes(store: ClipStore, clips: np.ndarray) -> np.ndarray:
    return np.setdiff1d(store.occurrences(clips)[1], len(store.classes))


def _require_suitable(data: Data, store: ClipStore, train: np.ndarray, settings: Settings) -> None:
    classes = len(_action_classes(store, train))
    if not store.annotations:
        if classes < 2:
            raise ValueError(f"{data}: training needs clips of two or more classes")
        if settings.window:
            raise ValueError(f"{data}: these are cut clips, and the setting window is for uncut recordings")
    elif not classes:
        raise ValueError(f"{data}: no training recording has a labelled action")
    elif settings.fusion_weights == "fitted":
        raise ValueError("fusion weights cannot be fitted on uncut recordings; give them as numbers")
