"""What trained members result in: the calibrated checkpoint, and its scores."""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np

from astm_fast import distributed
from astm_fast.checkpoint import (
    Checkpoint,
    save_checkpoint,
)
from astm_fast.evaluation.evaluator import FOLDS, Evaluator
from astm_fast.evaluation.selection import named_copies, without_sources
from astm_fast.runs.folder import seen_by
from astm_fast.training.experiment import Experiment
from astm_fast.training.runs import Run


def finish(run: Run, experiment: Experiment, checkpoint: Checkpoint) -> None:
    """Fit the fusion, calibrate, drop the optimiser's state, and only then look at the test clips."""
    if checkpoint.progress:
        checkpoint = replace(experiment.calibrated(checkpoint), progress=None)
        distributed.on_main(lambda: save_checkpoint(checkpoint, run.checkpoint))
    test = distributed.on_main(lambda: _test_clips(run, experiment))
    experiment = replace(experiment, splits=experiment.splits | {"test": test})
    scores = {
        split: _summary(run, experiment, checkpoint, split)
        for split in ("val", "test")
        if len(experiment.splits[split])
    }
    if experiment.folds and run.folds():
        scores[FOLDS] = Evaluator(run, experiment.store, FOLDS, experiment.device).summary()
    distributed.on_main(lambda: run.write_scores(scores))


def _test_clips(run: Run, experiment: Experiment) -> np.ndarray:
    """Those that `evaluate` scores: all but copies of training files, and the sources of training clips."""
    store, test, seen = experiment.store, experiment.splits["test"], seen_by(run)
    copied = named_copies(store, test, run.splits(), seen)
    if copied.any():
        warnings.warn(f"{copied.sum()} of the test clips trained the run, and are left out", stacklevel=2)
    test = test[~copied]
    return without_sources(store, test, seen.cut_from(store, test))


def _summary(run: Run, experiment: Experiment, checkpoint: Checkpoint, split: str) -> dict[str, Any]:
    copies = distributed.on_main(
        lambda: seen_by(run).before(split).copies(experiment.store, experiment.splits[split])
    )
    return experiment.summary(checkpoint, split, copies)
