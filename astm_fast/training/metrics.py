"""Accuracy from logits `(clips, classes)` and labels `(clips,)`, and the paired test that compares runs."""

import math
from collections.abc import Sequence

import numpy as np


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


def accuracy(logits: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    """`top1`, `top5` and `mean_class` as fractions. A tie goes to the earlier class."""
    hits = np.argsort(-logits, axis=1, kind="stable")[:, :5] == labels[:, None]
    return {
        "top1": float(hits[:, 0].mean()),
        "top5": float(hits.any(1).mean()),
        "mean_class": float(np.nanmean(per_class_accuracy(logits, labels))),
    }


def cross_entropy(logits: np.ndarray, labels: np.ndarray) -> float:
    logits = logits.astype(np.float64)
    return float(np.mean(np.logaddexp.reduce(logits, axis=1) - logits[np.arange(len(labels)), labels]))


def paired_test(a: Sequence[float], b: Sequence[float]) -> dict[str, float | None]:
    """The mean of `a - b`, its 95% interval, and a two-sided paired t-test.

    When every pair differs by the same amount there is no spread to test against, and `t` and `p` are None.
    """
    from scipy import stats  # slow to import, and needed only here

    if len(a) != len(b) or len(a) < 2:
        raise ValueError(f"a paired test needs two or more scores on each side; got {len(a)} and {len(b)}")
    differences = np.subtract(a, b)
    mean, freedom = float(differences.mean()), len(a) - 1
    error = float(differences.std(ddof=1)) / math.sqrt(len(a))
    margin = float(stats.t.ppf(0.975, freedom)) * error
    t = mean / error if error > 1e-12 else None
    p = None if t is None else float(2 * stats.t.sf(abs(t), freedom))
    return {"difference": mean, "low": mean - margin, "high": mean + margin, "t": t, "p": p}
