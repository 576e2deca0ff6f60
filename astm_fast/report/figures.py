"""Figures of a run's training and scores. Each function returns a matplotlib `Figure`."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, PercentFormatter

from astm_fast.report.style import BLUE, GREY, RED, new_figure, plain_text, shorten, tidy

_MOST_NAMED_CLASSES = 150
MOST_COUNTED_CLASSES = 30


def learning_curves(history: Sequence[Mapping[str, Any]]) -> Figure:
    """Loss and top-1 accuracy by epoch, for each member. `history` is what `Run.history` gives.

    Example:
        >>> from astm_fast.training import Run
        >>> figure = learning_curves(Run("run").history())
        >>> figure.savefig("curves.svg")
    """
    figure = new_figure(11, 3.2)
    members = list(dict.fromkeys(row["member"] for row in history))
    colours = [BLUE, RED, "#1b9e77", "#7570b3", *colormaps["Dark2"](range(3, 8))]
    styles = {"train": ("training", ":"), "val": ("validation", "-")}
    splits = [split for split in styles if any(row[f"{split}_loss"] is not None for row in history)]
    if splits == ["train"]:
        styles["train"] = ("training", "-")
    legend = [Line2D([], [], color=GREY, ls=styles[split][1], label=styles[split][0]) for split in splits]
    loss, accuracy = figure.subplots(1, 2)
    for i, member in enumerate(members):
        rows, colour = [row for row in history if row["member"] == member], colours[i % len(colours)]
        for axes, metric in ((loss, "loss"), (accuracy, "top1")):
            for split in splits:
                values = np.array([row[f"{split}_{metric}"] for row in rows], dtype=float)
                marker = "." if len(rows) < 20 else ""
                axes.plot([row["epoch"] for row in rows], values, marker + styles[split][1], color=colour)
        legend.append(Line2D([], [], color=colour, label=shorten(member)))
    for axes, title in ((loss, "Loss"), (accuracy, "Top-1 accuracy")):
        tidy(axes, grid="y")
        axes.set_title(title, loc="left", fontsize=11)
        axes.set_xlabel("epoch", fontsize=9)
        axes.xaxis.set_major_locator(MaxNLocator(8, integer=True, min_n_ticks=1))
    loss.set_ylim(bottom=0)
    accuracy.set_ylim(0, 1.02)
    accuracy.yaxis.set_major_formatter(PercentFormatter(1))
    box = figure.legend(handles=legend, loc="outside right center", frameon=False, fontsize=9)
    for text in box.get_texts():
        text.update(plain_text(members))
    return figure


def class_accuracy(confusion: np.ndarray, classes: Sequence[str]) -> Figure:
    """A bar for each class that has clips, worst first. The arguments are those of `confusion_matrix`.

    Example:
        >>> figure = class_accuracy(np.array([[9, 1], [3, 7]]), ["kick", "wave"])
    """
    right, totals = confusion.diagonal(), confusion.sum(axis=1)
    order = sorted(np.flatnonzero(totals).tolist(), key=lambda i: right[i] / totals[i])
    bars = [(classes[i], right[i] / totals[i], f"{right[i]}/{totals[i]}") for i in order]
    return _bars(bars, columns=min(3, math.ceil(len(bars) / 20)))


def robustness(accuracies: Mapping[str, float]) -> Figure:
    """A bar for each condition. `accuracies` maps their names to fractions.

    Example:
        >>> from astm_fast.evaluation import evaluate
        >>> figure = robustness({name: evaluate("run", corrupt=name)["top1"] for name in ("rnd", "legs")})
    """
    return _bars([(name, value, f"{value:.1%}") for name, value in accuracies.items()], columns=1)


def _bars(bars: Sequence[tuple[str, float, str]], columns: int) -> Figure:
    """Horizontal bars of (name, fraction, note), in columns that share a scale."""
    rows = math.ceil(len(bars) / columns)
    figure = new_figure(5.5 if columns == 1 else 11, 0.45 + rows * (0.3 if rows <= 12 else 0.2))
    text = {"fontsize": 9 if columns < 3 else 8, "va": "center", **plain_text(name for name, _, _ in bars)}
    for column, axes in enumerate(figure.subplots(1, columns, squeeze=False)[0]):
        part = bars[column * rows : (column + 1) * rows]
        places = np.arange(len(part))
        axes.hlines(places, 0, 1, color="#e4e7ea", lw=10, capstyle="butt")
        axes.hlines(places, 0, [value for _, value, _ in part], color=BLUE, lw=10, capstyle="butt")
        for place, (name, _, note) in enumerate(part):
            axes.text(-0.02, place, shorten(name), ha="right", **text)
            axes.text(1.02, place, note, color="#4a5057", **text)
        tidy(axes)
        axes.spines["left"].set_visible(False)
        axes.set(xlim=(0, 1), ylim=(rows - 0.3, -0.6), yticks=[], xticks=[0, 0.5, 1])
        axes.xaxis.set_major_formatter(PercentFormatter(1))
    return figure


def confusion_matrix(
    confusion: np.ndarray, classes: Sequence[str], only: Sequence[int] | None = None
) -> Figure:
    """Where each class's clips went, as a share of the class: right answers in blue, mistakes in red.

    Args:
        confusion: counts (classes, classes), indexed [true, predicted].
        classes: their names.
        only: the indices of the classes whose rows and columns are kept.

    Example:
        >>> figure = confusion_matrix(np.array([[9, 1], [3, 7]]), ["kick", "wave"])
    """
    shares = confusion / np.maximum(confusion.sum(axis=1, keepdims=True), 1)
    if only is not None:
        kept = np.ix_(only, only)
        confusion, shares, classes = confusion[kept], shares[kept], [classes[i] for i in only]
    count = len(classes)
    # The square root keeps a few stray clips visible beside a full diagonal.
    strength = PowerNorm(0.5, 0, 1)(shares)
    diagonal = np.eye(count, dtype=bool)[..., None]
    colours = np.where(diagonal, colormaps["Blues"](0.85 * strength), colormaps["Reds"](0.9 * strength))
    colours[confusion == 0] = 1

    cells = float(np.clip(0.3 * count, 2.5, 9.5 if count <= 60 else 12))
    size = min(9.0, 0.9 * 72 * cells / count) if count <= _MOST_NAMED_CLASSES else 9.0
    names = [shorten(name) for name in classes] if count <= _MOST_NAMED_CLASSES else []
    margin = 0.4 + 0.6 * size / 72 * max(map(len, names), default=4)
    figure = new_figure(cells + margin, cells + margin)
    axes = figure.subplots()
    axes.imshow(colours, interpolation="none")
    axes.spines[:].set_color(GREY)
    axes.set_title("true class (rows), predicted class (columns)", fontsize=9, loc="right")
    if names:
        axes.set(xticks=[], yticks=[])
    text = {"fontsize": size, "ha": "right", "va": "center", "rotation_mode": "anchor", **plain_text(names)}
    gap = 0.05 * count / cells
    for i, name in enumerate(names):
        axes.text(-0.5 - gap, i, name, **text)
        axes.text(i, count - 0.5 + gap, name, rotation=45 if count <= 20 else 90, **text)
    if count <= MOST_COUNTED_CLASSES:
        for true, predicted in np.argwhere(confusion):
            colour = "white" if strength[true, predicted] > 0.7 else "black"
            number = str(confusion[true, predicted])
            axes.text(predicted, true, number, ha="center", va="center", size=8, c=colour, in_layout=False)
    else:
        guides = np.arange(10, count, 10) - 0.5
        axes.hlines(guides, -0.5, count - 0.5, color="#e4e7ea", lw=0.5)
        axes.vlines(guides, -0.5, count - 0.5, color="#e4e7ea", lw=0.5)
    return figure
