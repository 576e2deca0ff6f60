"""Named recipes: the settings that each changes."""

from typing import Any

from astm_fast.models import DEFAULT_MODEL
from astm_fast.models.registry import get_model_spec

# Each optimiser's own rate and decay, which would wreck the other one.
OPTIMIZERS = {
    "adamw": {"learning_rate": 5e-3, "weight_decay": 0.1},
    "sgd": {"learning_rate": 0.05, "weight_decay": 5e-4},
    # The user's own has all of these itself. The schedule gives the share of its rate.
    "custom": {"learning_rate": 1.0, "momentum": 0.0, "weight_decay": 0.0, "weight_decay_growth": 1.0},
}

_PLAIN_STREAMS = "joint+joint_motion"
# Cropping, turning and scaling alone.
_PLAIN_AUGMENTATION = {
    "scale": 0.1,
    "mirror": 0.0,
    **dict.fromkeys(["shear", "stretch", "warp", "noise", "hide_legs", "hide_face", "hide_joints"], 0.0),
}
_PAPERS = _PLAIN_AUGMENTATION | {
    "preset": "paper",
    "streams": _PLAIN_STREAMS,
    "validation": 0.1,
    "repair": "off",
    "optimizer": "sgd",
    "batch_size": 32,
    "learning_rate": 0.1,
    "schedule": "step",
    "label_smoothing": 0.0,
}

# One model's input: where the joints are, how and how fast they move, and the body's shape.
ALL_ROUND = "joint+motion9+pose+bone9+reach+speed"
# Members that see different streams make different mistakes, so these gain more than three seeds would.
TRIO = f"{ALL_ROUND},bone9+bone_motion+speed,joint+motion9+pose+speed"
# Models without a graph, which cost little and make other mistakes than a graph network.
COMPANIONS = "pose-tcn,pose-rocket"

# Each lists what it changes in the defaults of `Settings`.
RECIPES: dict[str, dict[str, Any]] = {
    "default": {},
    # Its plan gives it more epochs, and a larger model or more members.
    "best": {},
    # ASTM-Net's paper.
    "paper1": _PAPERS | {"epochs": 80, "warmup": 10 / 80, "drops": (40 / 80, 60 / 80), "weight_decay": 4e-4},
    # EMS-AGCN's and MB-AGCN's paper.
    "paper2": _PAPERS
    | {"epochs": 40, "warmup": 0.0, "drops": (25 / 40, 35 / 40), "weight_decay": 1e-4}
    | {"weight_decay_growth": 2.0, "smoothing": True},
}


def from_format_1(saved: dict[str, Any]) -> dict[str, Any]:
    """The settings of a run of format 1, with the keys that it lacks or left open as they were meant then."""
    streams = get_model_spec(saved.get("model", DEFAULT_MODEL)).streams or _PLAIN_STREAMS
    return _PLAIN_AUGMENTATION | {"preset": "paper", "repair": "gaps", "streams": streams} | saved
