"""From data and the settings that were asked for to an `Experiment`: reading, splitting and planning."""

from dataclasses import replace

import numpy as np
import torch

from astm_fast import distributed
from astm_fast.data.datasets import Data, open_data
from astm_fast.data.folds import draw_folds, pooled
from astm_fast.data.readers.errors import naming
from astm_fast.data.splits import grouped_by, hold_out, tests_on_val
from astm_fast.data.store import ClipStore
from astm_fast.runs.folder import seen_by
from astm_fast.training.clips import ClipExperiment
from astm_fast.training.experiment import Experiment, action_classes
from astm_fast.training.monitor import Monitor
from astm_fast.training.plan import Plan, decide_validation
from astm_fast.training.recordings import RecordingExperiment
from astm_fast.training.settings import Settings
from astm_fast.video import keypoints_of


def set_up_experiment(
    data: Data, asked: Settings, device: torch.device, monitor: Monitor, inherited_frames: bool = False
) -> Experiment:
    """Read the clips, split them, choose the open settings, and refuse what could not train.

    `inherited_frames` come from another run, and are chosen anew for recordings: a window outlasts a clip.
    """
    keypoints = keypoints_of(data, asked.pose_options(), quiet=monitor.quiet)
    with keypoints as clips, monitor.bar("reading clips") as progress:
        if distributed.world_size() > 1:  # the first process prepares them, and the others find them ready
            distributed.on_main(lambda: len(open_data(clips, asked.read_options(), progress)))
        store = open_data(clips, asked.read_options(), progress)
    if len(set(store.ids)) < len(store):
        raise ValueError(f"{data}: several clips have the same name, so their scores could not be told apart")
    if not asked.folds:
        return plan_experiment(data, store, asked, device, inherited_frames)
    store = pooled(store, asked.pool_splits)
    experiment = plan_experiment(data, store, asked, device, inherited_frames)
    pool, inherited = store.splits["train"], seen_by(asked.init)
    seen = pool[inherited.copies(store, pool) | inherited.cut_from(store, pool)] if asked.init else pool[:0]
    with naming(data):
        folds = draw_folds(store, pool, asked.folds, asked.split_seed, seen)
        _require_trainable(experiment, folds)
    return replace(experiment, folds=folds)


def plan_experiment(
    data: Data, store: ClipStore, asked: Settings, device: torch.device, inherited_frames: bool = False
) -> Experiment:
    """The part of `set_up_experiment` that follows the reading of `data` into `store`."""
    train, val, test = (store.splits.get(name, np.zeros(0, np.int64)) for name in ("train", "val", "test"))
    kind = RecordingExperiment if store.annotations else ClipExperiment
    if reason := kind.why_unsuitable(asked, len(action_classes(store, train))):
        raise ValueError(f"{data}: {reason}")
    if store.split_by == "group" and not (len(test) or asked.folds):
        raise ValueError(
            f"{data}: {grouped_by(store)} leaves no test clips, because each group holds all of some "
            f"class; it should match the person in a name such as {store.ids[0]!r}"
        )
    plan = Plan(replace(asked, frames=None) if inherited_frames and kind is RecordingExperiment else asked)
    if len(val):
        plan.decide("validation", 0.0, None)
    else:
        decide_validation(plan, len(train), tests_on_val(store) or bool(asked.folds))
        train, val = hold_out(store, train, plan.settings.validation or 0.0, seed=asked.split_seed)
    if asked.fusion_weights == "fitted" and not len(val):
        raise ValueError("fusion weights are fitted on validation clips, and there are none")
    plan, preprocessing = distributed.on_main(lambda: kind.make_plan(plan, store, train, device))
    experiment = kind(plan, store, {"train": train, "val": val, "test": test}, preprocessing, device)
    processes = distributed.world_size()
    if experiment.batch_size < processes:
        raise ValueError(
            f"a batch of {experiment.batch_size} clips cannot be shared by {processes} processes"
        )
    experiment.items("train", "joint", augmented=True)  # refuses an augmentation that does not suit the clips
    return experiment


def _require_trainable(experiment: Experiment, folds: dict[str, np.ndarray]) -> None:
    """Refuse, before any has trained, a fold that could not learn or that has nothing new to test."""
    store, settings = experiment.store, experiment.settings
    untaught = 0
    for name, test in folds.items():
        train = np.setdiff1d(store.splits["train"], test)
        taught = action_classes(store, train)
        if reason := experiment.why_unsuitable(settings, len(taught)):
            raise ValueError(f"without fold {name}, {reason}")
        untaught += not np.isin(action_classes(store, test), taught).any()
        if np.isin(store.digests[test], store.digests[train]).all():
            raise ValueError(f"all {experiment.noun} of fold {name} are copies of others; remove the copies")
    if untaught == len(folds):
        raise ValueError(
            f"each class lies in a single fold, so no fold could learn what it is tested on; --group should "
            f"match the person in a name such as {store.ids[0]!r}"
        )
