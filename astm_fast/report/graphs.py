"""Figures of the graphs that a model has learned. Each function returns a matplotlib `Figure`.

Graphs are indexed [source joint, target joint], as in the models.
"""

from collections.abc import Sequence

import numpy as np
from matplotlib.cm import ScalarMappable
from matplotlib.collections import LineCollection
from matplotlib.colors import SymLogNorm, TwoSlopeNorm
from matplotlib.figure import Figure
from numpy.typing import ArrayLike

from astm_fast.data import Clip
from astm_fast.layouts import Layout
from astm_fast.report.skeletons import flatten
from astm_fast.report.style import BLUE, GREY, RED, new_figure, plain_text, shorten

_SUBSETS = ("self", "parent to child", "child to parent")
_MOST_NAMED_JOINTS = 35


def static_graphs(graphs: ArrayLike, layout: Layout) -> Figure:
    """A heat map for each subset of a block's `static` graph (K, V, V), with the `layout`'s joint names.

    Example:
        >>> from astm_fast import Recognizer
        >>> recognizer = Recognizer.load("run")
        >>> figure = static_graphs(recognizer.graphs("wave.npy")[0].static, recognizer.layout)
    """
    graphs = np.asarray(graphs)
    # What training adds is often a hundredth of a bone's weight, so the scale is logarithmic.
    limit = float(np.abs(graphs).max()) or 1.0
    colours = ScalarMappable(SymLogNorm(limit / 50, 0.5, -limit, limit), "RdBu")
    return _heat_maps(graphs[None], colours, [""], _subset_names(len(graphs)), layout.joints, panel=3.0)


def adaptive_graphs(graphs: ArrayLike) -> Figure:
    """Heat maps of a block's `adaptive` graph (K, s, V, V): a row a subset, and a column a segment.

    Example:
        >>> from astm_fast import Recognizer
        >>> figure = adaptive_graphs(Recognizer.load("run").graphs("wave.npy")[0].adaptive)
    """
    graphs = np.asarray(graphs)
    # White is the mean, an even spread over the joints. Percentiles keep peaks from flattening the rest.
    mean, (low, high) = float(graphs.mean()), np.percentile(graphs, [0.5, 99.5])
    colours = ScalarMappable(TwoSlopeNorm(mean, min(low, mean - 1e-4), max(high, mean + 1e-4)), "RdBu")
    subsets, segments = _subset_names(len(graphs)), [f"segment {i + 1}" for i in range(graphs.shape[1])]
    if len(segments) == 1:
        return _heat_maps(graphs.swapaxes(0, 1), colours, [""], subsets, (), panel=3.0)
    return _heat_maps(graphs, colours, subsets, segments, (), panel=min(2.2, 10 / len(segments)))


def _subset_names(count: int) -> Sequence[str]:
    return _SUBSETS if count == len(_SUBSETS) else [f"subset {k}" for k in range(count)]


def _heat_maps(
    maps: np.ndarray,
    colours: ScalarMappable,
    rows: Sequence[str],
    columns: Sequence[str],
    joints: Sequence[str],
    panel: float,
) -> Figure:
    """A grid of (rows, columns, V, V) maps. They share one `Axes`, since those are slow to make."""
    size = maps.shape[-1]
    step = 1.07 * size
    names = [f"{shorten(name)} {i}" for i, name in enumerate(joints)] if size <= _MOST_NAMED_JOINTS else []
    figure = new_figure(len(columns) * panel + (2.0 if names else 1.2), len(rows) * panel + 0.8)
    axes = figure.subplots()
    frames = []
    for row, column in np.ndindex(maps.shape[:2]):
        x, y = column * step, row * step
        extent = (x, x + size, y + size, y)
        axes.imshow(colours.to_rgba(maps[row, column]), extent=extent, interpolation="none")
        frames.append([(x, y), (x + size, y), (x + size, y + size), (x, y + size), (x, y)])
    axes.add_collection(LineCollection(frames, colors=GREY, linewidths=0.6, clip_on=False))
    right, bottom = frames[-1][2]

    numbers = range(0, size, 5 * (1 + size // 40))
    small = {"fontsize": min(8.0, 0.85 * 72 * panel / size) if names else 8, **plain_text(names)}
    for column, title in enumerate(columns):
        axes.text(column * step + size / 2, -0.03 * size, title, ha="center", fontsize=10)
        for i in numbers:
            axes.text(column * step + i + 0.5, bottom + 0.02 * size, str(i), ha="center", va="top", **small)
    for row, title in enumerate(rows):
        axes.text(-0.2 * size, row * step + size / 2, title, rotation=90, va="center", fontsize=10)
        for i, name in enumerate(names) if names else zip(numbers, map(str, numbers), strict=True):
            axes.text(-0.02 * size, row * step + i + 0.5, name, ha="right", va="center", **small)
    caption = "source joint (rows), target joint (columns)"
    axes.text(right / 2, bottom + 0.25 * size / panel, caption, ha="center", va="top", fontsize=9)
    axes.set(xlim=(0, right), ylim=(bottom, 0))
    axes.set_axis_off()
    bar = figure.colorbar(colours, cax=axes.inset_axes((1.015, 0, 0.04 / len(columns), 1 / len(rows))))
    bar.ax.yaxis.set_major_formatter("{x:g}")
    bar.ax.tick_params(labelsize=8)
    return figure


def strongest_links(clip: Clip, graphs: ArrayLike, joint: int | None = None, links: int = 5) -> Figure:
    """The joints that feed one joint most, drawn on a clip's first person in each segment.

    Args:
        clip: on the model's joints, as `Recognizer.read` gives it.
        graphs: a block's for that clip, (K, s, V, V). The subsets are summed.
        joint: its index; by default the one that moves most.
        links: how many are drawn.

    Example:
        >>> from astm_fast import Recognizer
        >>> recognizer = Recognizer.load("run")
        >>> clip = recognizer.read("wave.npy")
        >>> figure = strongest_links(clip, recognizer.graphs(clip)[-1].fused, links=3)
    """
    layout = clip.require_layout()
    poses = flatten(clip)[0]
    poses = poses[~np.isnan(poses).all(axis=(1, 2))]
    if joint is None:
        joint = int(np.nansum(np.abs(np.diff(poses, axis=0)), axis=(0, 2)).argmax())
    if not 0 <= joint < layout.num_joints:
        raise ValueError(f"layout {layout.name} has joints 0 to {layout.num_joints - 1}, not {joint}")
    weights = np.asarray(graphs).sum(axis=0)[:, :, joint]
    segments = len(weights)
    name, text = shorten(layout.joints[joint]), plain_text(layout.joints)
    figure = new_figure(max(4.0, min(11.0, 2.4 * segments)), 3.6 + 0.15 * links)
    figure.suptitle(f"Strongest links into {name}", fontsize=11, **text)

    # Each segment shows its most complete pose, the one nearest its middle.
    shown = []
    for segment in range(segments):
        start = segment * len(poses) // segments
        part = poses[start : max((segment + 1) * len(poses) // segments, start + 1)]
        off_middle = np.abs(np.arange(len(part)) - len(part) // 2)
        pose = part[np.lexsort((off_middle, np.isnan(part).sum(axis=(1, 2))))[0]]
        shown.append(pose - np.nanmean(pose, axis=0))
    low, high = np.nanmin(shown, axis=(0, 1)), np.nanmax(shown, axis=(0, 1))
    pad = 0.06 * (high - low).max() or 0.1
    step = max(high[0] - low[0] + 2 * pad, 0.7 * (high[1] - low[1]))

    axes = figure.subplots()
    for segment, (pose, weight) in enumerate(zip(shown, weights, strict=True)):
        pose = pose + np.array([segment * step, 0])
        sources = [i for i in np.argsort(-np.abs(weight)) if i != joint][:links]
        widths = 0.6 + 2 * np.abs(weight[sources]) / (np.abs(weight[sources]).max(initial=0) or 1)
        bones = np.stack([pose, pose[list(layout.parents)]], axis=1)
        arcs = [pose[[source, joint]] for source in sources]
        axes.add_collection(LineCollection(list(bones), colors="#c3c8ce", linewidths=2.5, capstyle="round"))
        axes.add_collection(LineCollection(arcs, colors=RED, linewidths=widths, alpha=0.8, capstyle="round"))
        axes.plot(*pose[sources].T, "o", color=RED, markersize=5)
        axes.plot(*pose[joint], "o", color=BLUE, markersize=9)
        listed = "\n".join(f"{shorten(layout.joints[i])}  {weight[i]:.3f}" for i in sources)
        title = f"segment {segment + 1}" if segments > 1 else "whole clip"
        axes.text(segment * step, low[1] - pad, title, ha="center", fontsize=10)
        axes.text(segment * step, high[1] + pad, listed, ha="center", va="top", fontsize=8, **text)
    axes.set(xlim=(-step / 2, (segments - 0.5) * step), ylim=(high[1] + pad, low[1] - pad), aspect="equal")
    axes.set_axis_off()
    return figure
