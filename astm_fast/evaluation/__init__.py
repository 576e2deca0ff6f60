"""Scoring a saved run: the choice of test clips, the metrics, and comparisons between runs."""

from astm_fast.evaluation.comparison import compare
from astm_fast.evaluation.evaluator import Evaluator, evaluate

__all__ = ["Evaluator", "compare", "evaluate"]
