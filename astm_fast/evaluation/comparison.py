"""Comparing two groups of runs, seed by seed."""

import glob
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from astm_fast.data.datasets import Data
from astm_fast.evaluation.evaluator import Evaluator
from astm_fast.evaluation.metrics import paired_test
from astm_fast.runs.folder import RunFolder

CLIP_METRICS = ("top1", "top5", "mean_class")
# F1 and mean average precision are those at an IoU of 0.5.
RECORDING_METRICS = ("f1", "map", "frame_accuracy")
METRICS = CLIP_METRICS + RECORDING_METRICS
Runs = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


def find_runs(runs: Runs) -> dict[int, RunFolder]:
    """Runs by seed, from a folder of runs, a pattern such as `runs/full-*`, or a list of these."""
    if isinstance(runs, str | os.PathLike):
        runs = [runs] if os.path.exists(runs) else str(runs).split(",")
    by_seed: dict[int, RunFolder] = {}
    for entry in runs:
        paths = [Path(entry)] if os.path.exists(entry) else sorted(map(Path, glob.glob(os.fspath(entry))))
        folders = [
            folder
            for path in paths
            for folder in ([path] if RunFolder(path).exists() else sorted(path.glob("*")))
        ]
        found = [run for run in map(RunFolder, folders) if run.exists()]
        if not found:
            raise ValueError(f"{entry}: found no runs; expected a folder of runs, a pattern or a list")
        for run in found:
            seed = run.saved_settings()["seed"]
            if by_seed.setdefault(seed, run) is not run:
                raise ValueError(
                    f"{by_seed[seed]} and {run} have the same seed, {seed}; a side needs one of each"
                )
    return by_seed


def compare(
    runs_a: Runs,
    runs_b: Runs,
    data: Data | None = None,
    *,
    metric: str | None = None,
    corrupt: str | None = None,
    **options: Any,
) -> dict[str, Any]:
    """A's score minus B's, paired by seed, with the interval and the t-test of `paired_test`.

    Args:
        runs_a, runs_b: each a folder of runs, a pattern such as `runs/full-*`, or a list of these.
        data: labelled clips; by default each run's own.
        metric: one of `CLIP_METRICS` or of `RECORDING_METRICS`; by default the first that suits the data.
        corrupt: a robustness test, such as "rnd".
        **options: those of `Evaluator`.
    """
    if metric is not None and metric not in METRICS:
        raise ValueError(f"unknown metric {metric!r}; expected one of {', '.join(METRICS)}")
    a, b = find_runs(runs_a), find_runs(runs_b)
    seeds = sorted(a)
    if seeds != sorted(b) or len(seeds) < 2:
        raise ValueError(
            f"both sides need the same two or more seeds, but A has {seeds} and B has {sorted(b)}"
        )

    pairs = []
    for seed in seeds:
        first, second = (_finished(run, data, options) for run in (a[seed], b[seed]))
        if _scored_ids(first) != _scored_ids(second):
            raise ValueError(f"{a[seed]} and {b[seed]} are scored on different clips")
        suitable = RECORDING_METRICS if first.store.annotations else CLIP_METRICS
        metric = metric or suitable[0]
        if metric not in suitable:
            raise ValueError(f"{metric} does not suit this data; expected one of {', '.join(suitable)}")
        scores = (evaluator.summary(corrupt)[metric] for evaluator in (first, second))
        pairs.append([score["0.5"] if isinstance(score, dict) else score for score in scores])
    scores_a, scores_b = map(list, zip(*pairs, strict=True))
    return {"metric": metric, "seeds": seeds, "a": scores_a, "b": scores_b} | paired_test(scores_a, scores_b)


def _finished(run: RunFolder, data: Data | None, options: dict[str, Any]) -> Evaluator:
    evaluator = Evaluator(run, data, **options)
    if evaluator.checkpoint.progress:
        raise ValueError(f"{run} has not finished training")
    return evaluator


def _scored_ids(evaluator: Evaluator) -> set[str]:
    return {evaluator.store.ids[i] for i in evaluator.indices}
