"""The models as their authors would write them, in plain PyTorch. Nothing here imports the library.

They are the yardstick for speed and, being written apart from the library, the check on its results.
"""

from collections.abc import Mapping
from typing import Any

from benchmarks.baseline.agcn import AGCN, EMSAGCN, MBAGCN
from benchmarks.baseline.astmnet import ASTMNet
from benchmarks.baseline.common import Baseline, Skeleton
from benchmarks.baseline.features import high_order_features
from benchmarks.baseline.multi_scale import CTRGCN, STGCNpp

__all__ = [
    "AGCN",
    "CTRGCN",
    "EMSAGCN",
    "MBAGCN",
    "ASTMNet",
    "Baseline",
    "STGCNpp",
    "baseline_of",
    "high_order_features",
]

_MODELS = {
    "astmnet": ASTMNet,
    "stgcn": ASTMNet,
    "agcn": AGCN,
    "ems-agcn": EMSAGCN,
    "mb-agcn": MBAGCN,
    "ctrgcn": CTRGCN,
    "stgcnpp": STGCNpp,
}


def baseline_of(name: str, skeleton: Skeleton, config: Mapping[str, Any]) -> Baseline:
    """The counterpart of the library's model `name` with this `config`. It has no dropout."""
    options = {key: value for key, value in config.items() if key not in ("drop_out", "precomputed")}
    if options.pop("pooling", "mean") != "mean":
        raise ValueError("the baseline has only the papers' head")
    return _MODELS[name](skeleton, **options)
