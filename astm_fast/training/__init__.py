"""Settings, the trainer, a run's folder, and evaluation."""

from astm_fast.checkpoint import Checkpoint, Member, load_checkpoint, save_checkpoint
from astm_fast.training.calibration import calibrate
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
