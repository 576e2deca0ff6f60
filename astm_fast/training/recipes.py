"""Named recipes, and the schedule of the rate and the weight decay."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from astm_fast.training.settings import Settings

# Each optimiser's own rate and decay, which would wreck the other one.
OPTIMIZERS = {
    "adamw": {"learning_rate": 5e-3, "weight_decay": 0.1},
    "sgd": {"learning_rate": 0.05, "weight_decay": 5e-4},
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

# One model's input: where the joints are, how they move, and the body's shape.
ALL_ROUND = "joint+motion9+pose+bone9+reach"
# Members that see different streams make different mistakes, so these gain more than three seeds would.
TRIO = f"{ALL_ROUND},bone9+bone_motion,joint+motion9+pose"
# EMS-AGCN and MB-AGCN are defined by their streams, whatever the recipe.
OWN_STREAMS = {"ems-agcn": "joint9,bone9,motion9", "mb-agcn": "joint9+bone6"}

# Each lists what it changes in the defaults of `Settings`.
RECIPES: dict[str, dict[str, Any]] = {
    "default": {},
    "best": {"streams": f"{TRIO},motion9+bone_motion,joint9+bone6,joint+joint_motion+reach"},
    # ASTM-Net's paper.
    "paper1": _PAPERS | {"epochs": 80, "warmup": 10 / 80, "drops": (40 / 80, 60 / 80), "weight_decay": 4e-4},
    # EMS-AGCN's and MB-AGCN's paper.
    "paper2": _PAPERS
    | {"epochs": 40, "warmup": 0.0, "drops": (25 / 40, 35 / 40), "weight_decay": 1e-4}
    | {"weight_decay_growth": 2.0, "smoothing": True},
}


def from_format_1(saved: dict[str, Any]) -> dict[str, Any]:
    """The settings of a run of format 1, with the keys that it lacks or left open as they were meant then."""
    streams = OWN_STREAMS.get(saved.get("model", ""), _PLAIN_STREAMS)
    return _PLAIN_AUGMENTATION | {"preset": "paper", "repair": "gaps", "streams": streams} | saved


@dataclass(frozen=True)
class Schedule:
    """Warm-up and drops are shares of the whole run, so a recipe stretches to any number of epochs."""

    settings: "Settings"
    steps_per_epoch: int

    @property
    def epochs(self) -> int:
        assert self.settings.epochs is not None, "`make_plan` chooses them"
        return self.settings.epochs

    @property
    def steps(self) -> int:
        return self.epochs * self.steps_per_epoch

    def rate(self, step: int) -> float:
        peak, warmup = self.settings.learning_rate, round(self.settings.warmup * self.steps)
        if step < warmup:
            return peak * (step + 1) / warmup
        if self.settings.schedule == "step":
            return peak / 10 ** self._drops_before(step // self.steps_per_epoch)
        return peak * (1 + math.cos(math.pi * (step - warmup) / (self.steps - warmup))) / 2

    def weight_decay(self, epoch: int) -> float:
        return self.settings.weight_decay * self.settings.weight_decay_growth ** self._drops_before(epoch)

    def _drops_before(self, epoch: int) -> int:
        if self.settings.schedule != "step":
            return 0
        return sum(epoch >= max(round(share * self.epochs), 1) for share in self.settings.drops)
