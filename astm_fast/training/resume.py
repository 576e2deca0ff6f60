"""What a run must find unchanged to go on from its last checkpoint."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from astm_fast import distributed
from astm_fast.checkpoint import Checkpoint, load_checkpoint
from astm_fast.data.datasets import Data
from astm_fast.training.experiment import Experiment
from astm_fast.training.runs import Run, list_splits
from astm_fast.training.settings import MACHINE_KEYS, Settings


def resumed_settings(run: Run, given: dict[str, Any]) -> Settings:
    """The run's own settings. Those that are `given` again must agree, unless they concern the machine."""
    run.require_unedited()
    saved = run.settings()
    for key, value in given.items():
        earlier = getattr(saved, key)
        if key == "model_args":  # it may have inherited more of them
            earlier = earlier or {}
            value = earlier | value
        if key not in MACHINE_KEYS and value != earlier:
            raise ValueError(
                f"{run} was started with {key} {earlier!r} and cannot resume with {value!r}; "
                "--init starts a new run from its weights"
            )
    return replace(saved, **{key: given[key] for key in MACHINE_KEYS if key in given})


def saved_checkpoint(run: Run, file: Path | None = None) -> Checkpoint | None:
    """The run's own, or that in another `file` of it. None if it was stopped before it first saved."""
    if not (file := file or run.checkpoint).exists():
        return None
    saved = load_checkpoint(file, resuming=True)
    run.require_own(saved)
    return saved


def resumed_experiment(run: Run, data: Data, experiment: Experiment, saved: Checkpoint | None) -> Experiment:
    """`experiment` with the splits and the preprocessing that the run began with."""
    splits = distributed.on_main(lambda: _listed_splits(run, data, experiment, saved))
    preprocessing = (saved or experiment).preprocessing
    if distributed.on_main(run.is_format_1):  # which knew no vertical
        preprocessing = replace(preprocessing, up=None, repair_version=1)
    experiment = replace(experiment, splits=splits, preprocessing=preprocessing)
    return experiment.continuing(saved) if saved else experiment


def _listed_splits(
    run: Run, data: Data, experiment: Experiment, saved: Checkpoint | None
) -> dict[str, np.ndarray]:
    """The clips that the run began with, in their order, which decides the batches too."""
    store, listed = experiment.store, run.splits()
    position = {store.ids[i]: i for clips in experiment.splits.values() for i in clips}
    changed = ValueError(f"{data} has changed since {run} began; --init starts a new run from its weights")
    if position.keys() != {clip for clips in listed.values() for clip in clips}:
        raise changed
    splits = {name: np.array([position[clip] for clip in clips], np.int64) for name, clips in listed.items()}
    format_1 = run.is_format_1()
    for name, clips in list_splits(store, splits).items():
        for clip, (label, digest) in clips.items():
            listed_label, listed_digest = listed[name][clip]
            # At the time of format 1, readers kept as points some of what they now mark as missing.
            same = digest == listed_digest or (format_1 and np.isnan(store[position[clip]].points).any())
            if label != listed_label or not same:
                raise changed
    if saved and saved.layout != store.layout:
        raise changed
    return splits
