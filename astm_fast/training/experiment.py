"""What all members of a run share: the clips and their splits, the preprocessing, and the machine."""

import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from astm_fast.checkpoint import Checkpoint
from astm_fast.data.pipeline.augmentation import Augmentation
from astm_fast.data.pipeline.batches import Batcher
from astm_fast.data.pipeline.preprocessing import Preprocessing
from astm_fast.data.splits import hold_out, tests_on_val
from astm_fast.data.store import ClipStore
from astm_fast.training import distributed
from astm_fast.training.datasets import Data, open_data
from astm_fast.training.monitor import Monitor
from astm_fast.training.optimizers import OptimizerFactory
from astm_fast.training.plan import make_plan, validation_share
from astm_fast.training.runs import seen_by
from astm_fast.training.scores import Scores, score_clips
from astm_fast.training.settings import Settings
from astm_fast.training.step import Loss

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
        return min(self.settings.batch_size, len(self.splits["train"]))

    def batcher(self, streams: str, augmented: bool) -> Batcher:
        augmentation = Augmentation(**self.settings.part(Augmentation)) if augmented else None
        return Batcher(self.store, self.preprocessing, streams, augmentation, device=self.device)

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
        monitor.say(f"Clips: {sizes} (split: {store.split_by}); {kind}")
        if repeated := np.isin(store.digests[test], self._seen("test")).sum():
            monitor.say(f"{repeated} test clips are identical to a training clip, and are also scored apart")
        if unseen := np.setdiff1d(store.labels[test], store.labels[self.splits["train"]]).tolist():
            names = ", ".join(store.classes[label] for label in unseen)
            warnings.warn(f"these classes have test clips but no training clips: {names}", stacklevel=2)
        line = "Device: {device}, {dtype}"
        if self.device.type == "cpu":
            line += "; threads: {threads}"
        if distributed.world_size() > 1:
            line += "; processes: {processes}"
        monitor.say(line.format(**self.machine()))
        if self.choices:
            monitor.say(f"Chosen for these clips: {', '.join(self.choices)}")

    def _seen(self, split: str) -> np.ndarray:
        """The digests that a clip of `split` must not repeat. Validation clips steer a run, so they count."""
        names = ["train"] if split == "val" else ["train", "val"]
        own = [self.store.digests[self.splits[name]] for name in names]
        return np.concatenate([*own, seen_by(self.settings.init).before(split).digests])


def set_up_experiment(data: Data, settings: Settings, device: torch.device, monitor: Monitor) -> Experiment:
    """Read the clips, split them, choose the open settings, and refuse what could not train."""
    with monitor.bar("reading clips") as progress:
        if distributed.world_size() > 1:  # the first process prepares them, and the others find them ready
            distributed.on_main(lambda: len(open_data(data, settings.read_options(), progress)))
        store = open_data(data, settings.read_options(), progress)
    if len(set(store.ids)) < len(store):
        raise ValueError(f"{data}: several clips have the same name, so their scores could not be told apart")
    train, val, test = (store.splits.get(name, np.zeros(0, np.int64)) for name in ("train", "val", "test"))
    if len(np.unique(store.labels[train])) < 2:
        raise ValueError(f"{data}: training needs clips of two or more classes")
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
    preprocessing = Preprocessing.for_store(store, train, **settings.part(Preprocessing))
    settings, choices = distributed.on_main(lambda: make_plan(settings, store, train, preprocessing, device))
    preprocessing = replace(preprocessing, **settings.part(Preprocessing))
    splits = {"train": train, "val": val, "test": test}
    experiment = Experiment(settings, store, splits, preprocessing, device, choices)
    processes = distributed.world_size()
    if experiment.batch_size < processes:
        raise ValueError(
            f"a batch of {experiment.batch_size} clips cannot be shared by {processes} processes"
        )
    experiment.batcher("joint", augmented=True)  # refuses an augmentation that does not suit the clips
    return experiment
