"""The learning rate of each step, and the weight decay of each epoch."""

import math
from dataclasses import dataclass

from astm_fast.training.settings import Settings


@dataclass(frozen=True)
class Schedule:
    """Warm-up and drops are shares of the whole run, so a recipe stretches to any number of epochs."""

    settings: Settings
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
