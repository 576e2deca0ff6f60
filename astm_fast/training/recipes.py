"""Named recipes, and the schedule of the rate and the weight decay."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from astm_fast.training.settings import Settings

_PAPERS = {
    "batch_size": 32,
    "learning_rate": 0.1,
    "schedule": "step",
    "label_smoothing": 0.0,
    "repair": "off",
}

# Each lists what it changes in the defaults of `Settings`.
RECIPES: dict[str, dict[str, Any]] = {
    "default": {},
    # ASTM-Net's paper.
    "paper1": _PAPERS | {"epochs": 80, "warmup": 10 / 80, "drops": (40 / 80, 60 / 80), "weight_decay": 4e-4},
    # EMS-AGCN's and MB-AGCN's paper.
    "paper2": _PAPERS
    | {"epochs": 40, "warmup": 0.0, "drops": (25 / 40, 35 / 40), "weight_decay": 1e-4}
    | {"weight_decay_growth": 2.0, "smoothing": True},
}

# What a run of checkpoint format 1 did, for the settings that its settings.yaml does not have.
FORMAT_1_SETTINGS: dict[str, Any] = {"repair": "gaps"}


@dataclass(frozen=True)
class Schedule:
    """Warm-up and drops are shares of the whole run, so a recipe stretches to any number of epochs."""

    settings: "Settings"
    steps_per_epoch: int

    @property
    def steps(self) -> int:
        return self.settings.epochs * self.steps_per_epoch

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
        return sum(epoch >= max(round(share * self.settings.epochs), 1) for share in self.settings.drops)
