"""Figures of a run, as plain functions, and the HTML report that gathers them."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from astm_fast.report.explanations import explanation_gif
    from astm_fast.report.figures import class_accuracy, confusion_matrix, learning_curves, robustness
    from astm_fast.report.graphs import adaptive_graphs, static_graphs, strongest_links
    from astm_fast.report.nearest import TrainingExamples
    from astm_fast.report.page import write_report
    from astm_fast.report.skeletons import clip_gif, clip_svg

__all__ = [
    "TrainingExamples",
    "adaptive_graphs",
    "class_accuracy",
    "clip_gif",
    "clip_svg",
    "confusion_matrix",
    "explanation_gif",
    "learning_curves",
    "robustness",
    "static_graphs",
    "strongest_links",
    "write_report",
]

# Names load on first use, so that drawing a clip does not wait for torch.
_HOMES = {
    "explanations": "explanation_gif",
    "figures": "class_accuracy confusion_matrix learning_curves robustness",
    "graphs": "adaptive_graphs static_graphs strongest_links",
    "nearest": "TrainingExamples",
    "page": "write_report",
    "skeletons": "clip_gif clip_svg",
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in (home, *names.split()):
            module = importlib.import_module(f"{__name__}.{home}")
            return module if name == home else getattr(module, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
