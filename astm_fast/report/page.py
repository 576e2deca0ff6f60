"""`report.html`: one file that needs no network and runs no script."""

import io
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
import numpy as np
import torch
from markupsafe import Markup
from matplotlib.figure import Figure

from astm_fast import __version__
from astm_fast.data.datasets import Data, data_path
from astm_fast.data.pipeline.corruptions import corruptions_for
from astm_fast.evaluation import metrics
from astm_fast.evaluation.evaluator import Evaluator
from astm_fast.evaluation.scores import Scores
from astm_fast.evaluation.selection import NothingUnseenError
from astm_fast.files import write_atomically
from astm_fast.inference import Recognizer
from astm_fast.nn import Graphs
from astm_fast.report import figures, graphs
from astm_fast.report.folds import describe_folds
from astm_fast.report.mistakes import VideoLinks, confused_clips
from astm_fast.report.setup import describe_setup
from astm_fast.report.skeletons import with_vertical
from astm_fast.report.timelines import class_colours, lay_out_timelines
from astm_fast.training.runs import Run

REPORT_FILE = "report.html"
_SPLIT_NAMES = {"test": "test", "val": "validation", "train": "training"}
_SHOWN_PAIRS = 8
# Each corruption is another pass over the clips, so a large split is sampled.
_CORRUPTED_CLIPS = 250


def write_report(
    run: str | os.PathLike[str], data: Data | None = None, *, device: str | torch.device | None = None
) -> Path:
    """Score a run, and write `report.html` into its folder: one page with curves, mistakes and graphs.

    A run without test clips is scored by its folds; failing those, on its validation or its training clips.

    Args:
        run: the folder.
        data: labelled clips or recordings; by default the run's own.
        device: by default the GPU, if there is one.

    Returns:
        The page's path.

    Example:
        >>> write_report("run").as_posix()
        'run/report.html'
    """
    run = Run(run)
    split, evaluator = _best_split(run, data, device)
    checkpoint, history = evaluator.checkpoint, run.history()
    videos = VideoLinks(run.record()["data"] if data is None else data_path(data), run.path)
    with warnings.catch_warnings(), matplotlib.rc_context(_svg_settings()):
        # The browser draws the text, so it does not matter which fonts are installed here.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        if evaluator.store.annotations:
            template, content = "recordings.html", _of_recordings(evaluator)
        else:
            template, content = "clips.html", _of_clips(evaluator, videos)
        page = _template(template).render(
            content,
            title=run.path.resolve().name,
            version=__version__,
            record=run.record(),
            settings=run.settings(),
            setup=describe_setup(run),
            folds=describe_folds(evaluator, videos),
            noun="recordings" if checkpoint.task.per_frame else "clips",
            other_data=data is not None,
            checkpoint=checkpoint,
            parameters=sum(p.numel() for member in checkpoint.members for p in member.model.parameters()),
            split=_SPLIT_NAMES[split],
            curves=_inline(figures.learning_curves(history)) if history else None,
        )
    write_atomically(run.path / REPORT_FILE, page.encode(errors="replace"))
    return run.path / REPORT_FILE


def _best_split(run: Run, data: Data | None, device: str | torch.device | None) -> tuple[str, Evaluator]:
    listed = run.splits() | ({"test": True} if run.folds() else {})  # which the folds may stand for
    splits = [name for name in _SPLIT_NAMES if data is not None or listed.get(name)]
    try:
        return splits[0], Evaluator(run, data, splits[0], device)
    except NothingUnseenError:
        if data is not None:
            raise
        return splits[1], Evaluator(run, data, splits[1], device)


def _of_recordings(evaluator: Evaluator) -> dict[str, Any]:
    checkpoint, scores = evaluator.checkpoint, evaluator.timelines()
    recordings = evaluator.store, evaluator.indices
    return {
        "summary": scores.summary(),
        "colours": class_colours(checkpoint.task.actions),
        "timelines": lay_out_timelines(scores.timelines, *recordings, checkpoint.typical_frames),
    }


def _of_clips(evaluator: Evaluator, videos: VideoLinks) -> dict[str, Any]:
    scores = evaluator.scores()
    summary, confusion = scores.summary(), metrics.confusion_matrix(scores.logits, scores.labels)
    return {
        "summary": summary,
        "by_class": _worst_first(summary["per_class"]),
        "without_clips": [scores.classes[i] for i in np.flatnonzero(confusion.sum(axis=1) == 0).tolist()],
        "confusion": _confusion(confusion, scores.classes),
        "clips": confused_clips(evaluator, scores, videos),
        "robustness": _robustness(evaluator, scores),
        "graphs": _graphs(evaluator, scores),
    }


def _template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("astm_fast.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    formats = {"percent": "{:.1%}", "place": "{:.3%}", "score": "{:.2f}", "number": "{:,}"}
    environment.filters |= {name: text.format for name, text in formats.items()}
    return environment.get_template(name)


def _svg_settings() -> Any:
    """Whatever the user's matplotlibrc says, the page looks the same, and its labels are text."""
    defaults = {key: value for key, value in matplotlib.rcParamsDefault.items() if key != "backend"}
    return defaults | {"svg.fonttype": "none", "svg.hashsalt": "astm-fast"}


def _inline(figure: Figure) -> Markup:
    text = io.StringIO()
    figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return Markup(text.getvalue()[text.getvalue().index("<svg") :])


def _worst_first(per_class: dict[str, dict[str, Any]]) -> list[tuple[str, dict[str, Any]]]:
    return sorted(
        ((name, scores) for name, scores in per_class.items() if scores["clips"]),
        key=lambda row: row[1]["f1"],
    )


def _confusion(confusion: np.ndarray, classes: Sequence[str]) -> dict[str, Any]:
    """The matrix, the commonest mistakes and, if the matrix is too fine for numbers, a close-up of those."""
    pairs = [(true, said) for true, said in np.argwhere(confusion) if true != said]
    pairs.sort(key=lambda pair: -confusion[pair])
    del pairs[_SHOWN_PAIRS:]
    involved = np.unique(pairs).tolist() if len(classes) > figures.MOST_COUNTED_CLASSES else []
    return {
        "matrix": _inline(figures.confusion_matrix(confusion, classes)),
        "close_up": _inline(figures.confusion_matrix(confusion, classes, involved)) if involved else None,
        "pairs": [
            (
                classes[true],
                classes[said],
                confusion[true, said],
                confusion[true, said] / confusion[true].sum(),
            )
            for true, said in pairs
        ],
    }


def _robustness(evaluator: Evaluator, scores: Scores) -> dict[str, Any]:
    rows = np.sort(np.random.default_rng(0).permutation(len(scores.ids))[:_CORRUPTED_CLIPS])
    corruptions = corruptions_for(evaluator.store.layout)
    logits = {"clean": scores.logits[rows]}
    logits |= {name.upper(): evaluator.scores(name, only=scores.indices[rows]).logits for name in corruptions}
    top1 = {name: metrics.accuracy(values, scores.labels[rows])["top1"] for name, values in logits.items()}
    return {"svg": _inline(figures.robustness(top1)), "clips": len(rows), "corruptions": corruptions}


def _graphs(evaluator: Evaluator, scores: Scores) -> dict[str, Any] | None:
    """The first member's graphs for the clip of which the run is surest, in the block that uses `C` most."""
    row = int(scores.probabilities[np.arange(len(scores.ids)), scores.labels].argmax())
    clip = evaluator.store[scores.indices[row]]
    blocks = Recognizer(evaluator.checkpoint).graphs(clip)
    # A model of the user's may pool the joints, and a graph over those pools cannot be drawn on the skeleton.
    drawable = [
        i for i, block in enumerate(blocks) if block.static.shape[-1] == evaluator.store.layout.num_joints
    ]
    if not drawable:
        return None
    block = max(drawable, key=lambda i: _adaptive_spread(blocks[i]))
    static, adaptive, fused = blocks[block]
    return {
        "clip": clip,
        "block": block + 1,
        "blocks": len(blocks),
        "static": _inline(graphs.static_graphs(static.numpy(), clip.require_layout())),
        "adaptive": None if adaptive is None else _inline(graphs.adaptive_graphs(adaptive.numpy())),
        "links": _inline(
            graphs.strongest_links(
                with_vertical(clip, evaluator.checkpoint.preprocessing.up),
                (fused if adaptive is None else adaptive).numpy(),
            )
        ),
    }


def _adaptive_spread(block: Graphs) -> float:
    from_the_clip = block.fused - block.static[:, None]
    return float(from_the_clip.flatten(1).std(1).sum())
