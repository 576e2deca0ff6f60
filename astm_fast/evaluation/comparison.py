"""Comparing runs: each side's score and size, and a paired test of each against the first."""

import glob
import os
import statistics
import warnings
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from astm_fast.bindings.streams import stream_channels
from astm_fast.checkpoint import Checkpoint
from astm_fast.data.datasets import Data
from astm_fast.evaluation.evaluator import FOLDS, Evaluator
from astm_fast.evaluation.metrics import hits, mcnemar_test, paired_test, wilson_interval
from astm_fast.evaluation.pooling import (
    CLIP_METRICS,
    RECORDING_METRICS,
    interval_of,
    metric_of,
    pseudo_values,
)
from astm_fast.evaluation.scores import Scores
from astm_fast.models import count_flops
from astm_fast.runs.folder import RunFolder

METRICS = CLIP_METRICS + RECORDING_METRICS
# These are the share of clips that are right, within so many guesses.
_GUESSES = {"top1": 1, "top5": 5}
Runs = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


def find_runs(runs: Runs) -> dict[int, list[RunFolder]]:
    """Runs by seed, from a folder of runs, a pattern such as `runs/full-*`, or a list of these."""
    if isinstance(runs, str | os.PathLike):
        runs = [runs] if os.path.exists(runs) else str(runs).split(",")
    by_seed = defaultdict(list)
    for entry in runs:
        paths = [Path(entry)] if os.path.exists(entry) else sorted(map(Path, glob.glob(os.fspath(entry))))
        folders = [
            folder
            for path in paths
            for folder in ([path] if RunFolder(path).exists() else sorted(path.glob("*")))
        ]
        found = [run for run in map(RunFolder, folders) if run.exists()]
        if not found:
            raise ValueError(f"{entry}: found no runs; expected a run, a folder of runs, a pattern or a list")
        for run in found:
            by_seed[run.saved_settings()["seed"]].append(run)
    return dict(sorted(by_seed.items()))


def compare(
    *sides: Runs,
    data: Data | None = None,
    metric: str | None = None,
    corrupt: str | None = None,
    split: str | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Score several runs and test whether they differ, as `astm-fast compare --json` does.

    Args:
        *sides: each a run; or several, as a folder of runs, a pattern such as `runs/full-*`, or a list.
            Those of one side differ in their seeds or, as folds do, in their test clips.
        data: labelled clips; by default each run's own.
        metric: "top1", "top5" or "mean_class" for clips; "f1", "map" or "frame_accuracy" for recordings. By
            default the first that suits the data.
        corrupt: a robustness test, such as "rnd".
        split: by default "test", or "folds" if all the runs are cross-validated and no `data` is named.
        **options: as for `evaluate`.

    Returns:
        The `metric`, and under `rows` a row for each side. A row after the first has `against_first`, the
        paired test of its score minus the first's. With two sides, the test of the first minus the second
        also stands at the top level, with their `seeds` and their scores `a` and `b`.

    Example:
        >>> from astm_fast import train
        >>> brief = train("clips", "brief", widths=(8,), epochs=1, quiet=True)
        >>> result = compare("run", brief)
        >>> result["metric"], result["a"], 0 <= result["p"] <= 1
        ('top1', [1.0], True)
    """
    if not sides:
        raise ValueError("name the runs to compare")
    if metric is not None and metric not in METRICS:
        raise ValueError(f"unknown metric {metric!r}; expected one of {', '.join(METRICS)}")
    found = list(map(find_runs, sides))
    all_folded = all(run.folds() for side in found for runs in side.values() for run in runs)
    options["split"] = split or (FOLDS if all_folded and data is None else "test")
    results: list[dict[int, _Result]] = []
    for by_seed in found:
        results.append({})
        for seed, runs in by_seed.items():
            results[-1][seed] = _score(runs, data, metric, corrupt, options)
            metric = results[-1][seed].metric

    rows = [_row(name, side) for name, side in zip(map(_name, sides), results, strict=True)]
    for row, side in zip(rows[1:], results[1:], strict=True):
        if reason := _why_unpaired(side, results[0]):
            warnings.warn(f"{rows[0]['name']} and {row['name']} get no paired test: {reason}", stacklevel=2)
        else:
            row["against_first"] = _test(side, results[0])
    comparison = {"metric": metric, "rows": rows}
    if len(rows) == 2 and rows[1]["against_first"]:
        scores = {"seeds": rows[0]["seeds"], "a": rows[0]["scores"], "b": rows[1]["scores"]}
        comparison |= scores | _test(*results)
    return comparison


@dataclass(frozen=True)
class _Result:
    """Of one seed of one side. The mean of `values`, which are independent and follow `ids`, is its score.

    `duplicate_free` is the score of the clips that the run has not seen, if it has seen some but not all.
    """

    metric: str
    ids: list[str]
    values: np.ndarray
    interval: list[float] | None
    duplicates: int
    duplicate_free: float | None
    by_fold: list[float]
    parameters: int
    flops: int | None

    @property
    def score(self) -> float:
        return float(self.values.mean())


def _score(
    runs: list[RunFolder], data: Data | None, metric: str | None, corrupt: str | None, options: dict[str, Any]
) -> _Result:
    parts, ids = [], set[str]()
    for run in runs:
        evaluator = Evaluator(run, data, **options)
        if evaluator.checkpoint.progress:
            raise ValueError(f"{run} has not finished training")
        suitable = RECORDING_METRICS if evaluator.store.annotations else CLIP_METRICS
        if (metric := metric or suitable[0]) not in suitable:
            raise ValueError(f"{metric} does not suit the data of {run}; expected {', '.join(suitable)}")
        own = {evaluator.store.ids[i] for i in evaluator.indices}
        if ids & own:
            raise ValueError(
                f"{runs[0]} and {run} are on one side, and have the same seed and some of the same test "
                "clips; to give each a row, name them one by one"
            )
        ids |= own
        parts += evaluator.by_part(corrupt)
    assert metric
    summaries = [part.summary() for part in parts]
    by_fold = [metric_of(summary, metric) for summary in summaries if metric in summary]
    if not by_fold:
        raise ValueError(f"{runs[0]} has only clips of the class unknown to be scored on")
    duplicates, duplicate_free = sum(summary["duplicates"] for summary in summaries), None
    interval: list[float] | None
    if metric in CLIP_METRICS:
        right, classes, new = _by_clip(parts, metric)
        weights = _weights(classes)
        values = right * weights
        # Kish's count: so many clips of equal weight would give a score that is as uncertain.
        count = float(weights.sum() ** 2 / np.square(weights).sum())
        interval = wilson_interval(count * float(np.average(right, weights=weights)), count)
        if duplicates and new.any():
            duplicate_free = float(np.average(right[new], weights=_weights(classes[new])))
    else:
        values = pseudo_values([recording for part in parts for recording in part.timelines], metric)
        interval = interval_of(values)
    rest = duplicates, duplicate_free, by_fold, *_size(evaluator.checkpoint)
    return _Result(metric, sorted(ids), values, interval, *rest)


def _by_clip(parts: list[Scores], metric: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """In the order of their ids: whether each clip is right, its class, and whether it is new to the run.

    Only `mean_class` tells the classes apart.
    """
    right = np.concatenate([hits(part.logits, part.labels, _GUESSES.get(metric, 1)) for part in parts])
    classes = ["" if metric in _GUESSES else part.classes[label] for part in parts for label in part.labels]
    new = ~np.concatenate([part.duplicate for part in parts])
    order = np.argsort([clip for part in parts for clip in part.ids])
    return right[order], np.array(classes)[order], new[order]


def _weights(classes: np.ndarray) -> np.ndarray:
    """For each clip, so that every class weighs the same. Their mean is 1."""
    _, own, sizes = np.unique(classes, return_inverse=True, return_counts=True)
    return len(classes) / len(sizes) / sizes[own]


def _size(checkpoint: Checkpoint) -> tuple[int, int | None]:
    """The parameters of all members, and their operations for one clip or window, if those can be counted."""
    members, form = checkpoint.members, checkpoint.preprocessing
    parameters = sum(parameter.numel() for member in members for parameter in member.model.parameters())
    with suppress(RuntimeError, TypeError):  # a model of the user's may need real values to run
        rest = checkpoint.layout.num_joints, form.num_person
        shapes = ((stream_channels(member.streams, form.dims, form.scored), *rest) for member in members)
        pairs = zip(members, shapes, strict=True)
        return parameters, sum(count_flops(member.model, form.frames, shape) for member, shape in pairs)
    return parameters, None


def _name(side: Runs) -> str:
    return ",".join(os.fspath(entry) for entry in ([side] if isinstance(side, str | os.PathLike) else side))


def _row(name: str, side: dict[int, _Result]) -> dict[str, Any]:
    """With several seeds, the interval and the spread are over those. With one, over its clips and folds."""
    first, scores = next(iter(side.values())), [result.score for result in side.values()]
    free = [result.duplicate_free for result in side.values() if result.duplicate_free is not None]
    spread = scores if len(side) > 1 else first.by_fold
    return {
        "name": name,
        "seeds": list(side),
        "folds": len(first.by_fold),
        "scored": len(first.values if first.metric in CLIP_METRICS else first.ids),
        "score": statistics.mean(scores),
        "scores": scores,
        "interval": interval_of(np.array(scores)) if len(side) > 1 else first.interval,
        "duplicates": max(result.duplicates for result in side.values()),
        "duplicate_free": statistics.mean(free) if len(free) == len(side) else None,
        "sd": statistics.stdev(spread) if len(spread) > 1 else None,
        "parameters": first.parameters,
        "flops": first.flops,
        "against_first": None,
    }


def _why_unpaired(side: dict[int, _Result], first: dict[int, _Result]) -> str | None:
    if list(side) != list(first) and max(len(side), len(first)) > 1:
        return f"they need the same seeds, and have {list(first)} and {list(side)}"
    for a, b in zip(side.values(), first.values(), strict=True):
        if a.ids != b.ids or len(a.values) != len(b.values):
            return "they are scored on different clips"
    return "a single one is scored" if len(side) == len(a.values) == 1 else None


def _test(side: dict[int, _Result], other: dict[int, _Result]) -> dict[str, Any]:
    """Of `side` minus `other`."""
    if len(side) > 1:
        scores = ([result.score for result in own.values()] for own in (side, other))
        return {"test": "seeds"} | paired_test(*scores)
    (a,), (b,) = side.values(), other.values()
    if a.metric in _GUESSES:
        return {"test": "mcnemar"} | mcnemar_test(a.values > 0, b.values > 0)
    test = "clips" if a.metric in CLIP_METRICS else "recordings"
    return {"test": test} | paired_test(a.values.tolist(), b.values.tolist())
