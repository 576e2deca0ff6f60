"""Settings, the trainer, and what they write into a run's folder."""

from astm_fast.checkpoint import Checkpoint, Member, load_checkpoint, save_checkpoint
from astm_fast.evaluation import Evaluator, compare, evaluate
from astm_fast.training.callbacks import Epoch
from astm_fast.training.clips import calibrate
from astm_fast.training.metrics import confusion_matrix
from astm_fast.training.own_loop import make_run
from astm_fast.training.runs import Run
from astm_fast.training.session import train
from astm_fast.training.settings import Settings
from astm_fast.training.step import TrainingStep

__all__ = [
    "Checkpoint",
    "Epoch",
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
    "make_run",
    "save_checkpoint",
    "train",
]
