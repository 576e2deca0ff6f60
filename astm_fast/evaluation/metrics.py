"""Accuracy from logits `(clips, classes)` and labels `(clips,)`, and the paired tests that compare runs."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

_Z_95 = 1.959964
_CALIBRATION_BINS = 10


def confusion_matrix(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Counts of clips, indexed `[true class, predicted class]`."""
    classes = logits.shape[1]
    pairs = labels.astype(np.int64) * classes + logits.argmax(1)
    return np.bincount(pairs, minlength=classes * classes).reshape(classes, classes)


def per_class_accuracy(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The share of each class's clips that is right; NaN for a class without clips."""
    counts = confusion_matrix(logits, labels)
    with np.errstate(invalid="ignore"):
        return counts.diagonal() / counts.sum(1)


def hits(logits: np.ndarray, labels: np.ndarray, guesses: int = 1) -> np.ndarray:
    """For each clip, whether its class is among the likeliest `guesses`. A tie goes to the earlier class."""
    return (np.argsort(-logits, axis=1, kind="stable")[:, :guesses] == labels[:, None]).any(1)


def accuracy(logits: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    """`top1`, `top5` and `mean_class` as fractions."""
    return {
        "top1": float(hits(logits, labels).mean()),
        "top5": float(hits(logits, labels, 5).mean()),
        "mean_class": float(np.nanmean(per_class_accuracy(logits, labels))),
    }


def wilson_interval(right: float, clips: float) -> list[float]:
    """The 95% interval of an accuracy. Wilson's stays honest with few clips, and when all are right."""
    middle = right + _Z_95**2 / 2
    margin = _Z_95 * math.sqrt(right * (clips - right) / clips + _Z_95**2 / 4)
    low, high = ((middle + side * margin) / (clips + _Z_95**2) for side in (-1, 1))
    return [low if right else 0.0, high if right < clips else 1.0]


def class_scores(confusion: np.ndarray) -> list[dict[str, Any]]:
    """For each class its `clips`, `precision`, `recall`, `f1` and the recall's `interval`.

    What has no value is None: the precision of a class that is never predicted, the recall of one that
    has no clips, and the F1 of one that is both.
    """
    counts = zip(
        confusion.diagonal().tolist(), confusion.sum(1).tolist(), confusion.sum(0).tolist(), strict=True
    )
    return [
        {
            "clips": clips,
            "precision": right / predicted if predicted else None,
            "recall": right / clips if clips else None,
            "f1": 2 * right / (clips + predicted) if clips + predicted else None,
            "interval": wilson_interval(right, clips) if clips else None,
        }
        for right, clips, predicted in counts
    ]


def calibration_error(logits: np.ndarray, labels: np.ndarray) -> float:
    """The expected calibration error: how far confidence is from accuracy, over ten bins of equal width."""
    logits = logits.astype(np.float64)
    confidence = np.exp(logits.max(1) - np.logaddexp.reduce(logits, axis=1))
    bins = np.minimum(confidence * _CALIBRATION_BINS, _CALIBRATION_BINS - 1).astype(int)
    gaps = np.bincount(bins, weights=confidence - (logits.argmax(1) == labels))
    return float(np.abs(gaps).sum() / len(labels))


def cross_entropy(logits: np.ndarray, labels: np.ndarray) -> float:
    logits = logits.astype(np.float64)
    return float(np.mean(np.logaddexp.reduce(logits, axis=1) - logits[np.arange(len(labels)), labels]))


def mcnemar_test(a: np.ndarray, b: np.ndarray) -> dict[str, float]:
    """McNemar's exact test of whether each clip is right, (N,), for two models, and the gap in accuracy.

    Its 95% interval is Agresti and Min's, which adds half a clip to each of the four outcomes.
    """
    from scipy import stats  # slow to import

    only_a, only_b, total = int((a & ~b).sum()), int((b & ~a).sum()), len(a) + 2
    middle = (only_a - only_b) / total
    margin = _Z_95 * math.sqrt(((only_a + only_b + 1) / total - middle**2) / total)
    return {
        "difference": (only_a - only_b) / len(a),
        "low": max(middle - margin, -1.0),
        "high": min(middle + margin, 1.0),
        "only_a": only_a,
        "only_b": only_b,
        "p": float(stats.binomtest(only_a, only_a + only_b).pvalue) if only_a + only_b else 1.0,
    }


def paired_test(a: Sequence[float], b: Sequence[float]) -> dict[str, float | None]:
    """The mean of `a - b`, its 95% interval, and a two-sided paired t-test.

    When every pair differs by the same amount there is no spread to test against, and `t` and `p` are None.
    """
    from scipy import stats  # slow to import, and needed only here

    if len(a) != len(b) or len(a) < 2:
        raise ValueError(f"a paired test needs two or more scores on each side; got {len(a)} and {len(b)}")
    differences = np.subtract(a, b)
    mean = float(differences.mean())
    if stats.sem(differences) <= 1e-12:
        return {"difference": mean, "low": mean, "high": mean, "t": None, "p": None}
    test = stats.ttest_rel(a, b)
    low, high = map(float, test.confidence_interval(0.95))
    return {"difference": mean, "low": low, "high": high, "t": float(test.statistic), "p": float(test.pvalue)}
