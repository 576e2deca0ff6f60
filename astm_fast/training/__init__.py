"""Settings, the trainer, and what they write into a run's folder."""

from astm_fast.checkpoint import Checkpoint, Member, load_checkpoint, save_checkpoint
from astm_fast.evaluation import Evaluator, compare, evaluate
from astm_fast.training.clips import calibrate
from astm_fast.training.metrics import confusion_matrix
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
    "confusion_matrix",
    "evaluate",
    "load_checkpoint",
    "save_checkpoint",
    "train",
]
