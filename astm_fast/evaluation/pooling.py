"""One score from several folds, and its uncertainty."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from astm_fast.evaluation.metrics import paired_test
from astm_fast.evaluation.scores import Scores
from astm_fast.evaluation.segment_metrics import Timelines, score_timelines
from astm_fast.evaluation.timelines import TimelineScores

CLIP_METRICS = ("top1", "top5", "mean_class")
# F1 and mean average precision are those at an IoU of 0.5.
RECORDING_METRICS = ("f1", "map", "frame_accuracy")
# The jackknife leaves out at most so many blocks of recordings in turn. It only bounds the time.
_BLOCKS = 20


def metric_of(summary: Mapping[str, Any], metric: str) -> float:
    return summary[metric]["0.5"] if isinstance(summary[metric], dict) else summary[metric]


def pooled_summary(by_fold: Mapping[str, Scores | TimelineScores]) -> dict[str, Any]:
    """The summary of all folds' answers together, with each one's scores and the `spread` of the first."""
    parts: list[Any] = list(by_fold.values())
    pooled = type(parts[0]).joined(parts)
    summary, of_clips = pooled.summary(), isinstance(pooled, Scores)
    count, metrics = ("clips", CLIP_METRICS) if of_clips else ("recordings", RECORDING_METRICS)
    folds = [
        {"name": name, count: own[count]} | {metric: metric_of(own, metric) for metric in metrics}
        for name, own in ((name, scores.summary()) for name, scores in by_fold.items())
        if own[count]
    ]
    values = [fold[metrics[0]] for fold in folds]
    spread = {
        "metric": metrics[0],
        "mean": statistics.mean(values),
        "sd": statistics.stdev(values) if len(values) > 1 else None,
        "lowest": min(values),
        "highest": max(values),
    }
    if not of_clips:
        summary["interval"] = interval_of(pseudo_values(pooled.timelines, metrics[0]))
    return summary | {"folds": folds, "spread": spread}


def pseudo_values(timelines: Sequence[Timelines], metric: str) -> np.ndarray:
    """The jackknife's: their mean is the score of all `timelines`, and they vary as independent ones would.

    Scores such as F1 are no mean over the recordings, so they have no such values of their own.
    """

    def score(recordings: Sequence[Timelines]) -> float:
        return metric_of(score_timelines(recordings), metric)

    ordered, blocks = sorted(timelines, key=lambda recording: recording.name), min(len(timelines), _BLOCKS)
    without = np.array(
        [score([own for i, own in enumerate(ordered) if i % blocks != block]) for block in range(blocks)]
    )
    return score(ordered) + (blocks - 1) * (without.mean() - without)


def interval_of(values: np.ndarray) -> list[float] | None:
    """The 95% interval of the mean of independent `values`, which is a share. One value gives none."""
    if len(values) < 2:
        return None
    test: Any = paired_test(values.tolist(), [0.0] * len(values))
    return [max(test["low"], 0.0), min(test["high"], 1.0)]
