"""The documented path of `confusion_matrix`. All metrics are in `astm_fast.evaluation.metrics`."""

from astm_fast.evaluation.metrics import confusion_matrix

__all__ = ["confusion_matrix"]
