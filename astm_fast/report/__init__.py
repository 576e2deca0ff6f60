"""Figures of a run, as plain functions, and the HTML report that gathers them."""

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
