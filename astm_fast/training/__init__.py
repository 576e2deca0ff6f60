"""Settings, the training loop, checkpoints and evaluation."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from astm_fast.training.calibration import calibrate
    from astm_fast.training.checkpoint import Checkpoint, Member, load_checkpoint, save_checkpoint
    from astm_fast.training.comparison import compare
    from astm_fast.training.evaluation import Evaluator, evaluate
    from astm_fast.training.runs import Run
    from astm_fast.training.session import train
    from astm_fast.training.settings import Settings
    from astm_fast.training.step import TrainingStep

__all__ = [
    "Checkpoint",
    "Evaluator",
    "Member",
    "Run",
    "Settings",
    "TrainingStep",
    "calibrate",
    "compare",
    "evaluate",
    "load_checkpoint",
    "save_checkpoint",
    "train",
]

# Names load on first use from the first of these that has them, so that prediction imports no training loop.
_MODULES = ("checkpoint", "step", "settings", "runs", "evaluation", "comparison", "calibration", "session")


def __getattr__(name: str) -> Any:
    for module in _MODULES if name in __all__ else ():
        if found := getattr(importlib.import_module(f"{__name__}.{module}"), name, None):
            return found
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
