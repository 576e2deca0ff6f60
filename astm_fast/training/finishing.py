"""How a run ends: fusion weights, calibration, the final checkpoint, and the scores."""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np

from astm_fast import distributed
from astm_fast.checkpoint import (
    Checkpoint,
    save_checkpoint,
)
from astm_fast.evaluation.selection import named_copies, without_sources
from astm_fast.evaluation.timelines import score_recordings
from astm_fast.runs.folder import seen_by
from astm_fast.training.calibration import calibrated
from astm_fast.training.ensembles import fit_weights
from astm_fast.training.experiment import Experiment
from astm_fast.training.runs import Run


def finish(run: Run, experiment: Experiment, checkpoint: Checkpoint) -> None:
    """Fit the fusion, calibrate, drop the optimiser's state, and only then look at the test clips."""
    if checkpoint.progress:
        if experiment.settings.fusion_weights == "fitted":
            val = experiment.score(checkpoint, "val")
            checkpoint.members = fit_weights(checkpoint.members, list(val.members.values()), val.labels)
        checkpoint = replace(checkpoint, progress=None)
        if not checkpoint.framing:
            checkpoint = calibrated(checkpoint, experiment)
        distributed.on_main(lambda: save_checkpoint(checkpoint, run.checkpoint))
    test = distributed.on_main(lambda: _test_clips(run, experiment))
    experiment = replace(experiment, splits=experiment.splits | {"test": test})
    scores = {
        split: _summary(run, experiment, checkpoint, split)
        for split in ("val", "test")
        if len(experiment.splits[split])
    }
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
    if checkpoint.framing:
        recordings = experiment.store, experiment.splits[split], experiment.device
        return distributed.on_main(
            lambda: score_recordings(checkpoint, *recordings, int(copies.sum())).summary()
        )
    return replace(experiment.score(checkpoint, split), duplicate=copies).summary()
