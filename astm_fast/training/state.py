"""Where an unfinished run stands. With the weights, it is all that resuming needs."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from astm_fast.checkpoint import Progress


@dataclass
class TrainingState:
    """Nothing random has a state: order, augmentation and dropout follow from the seed and the step.

    Attributes:
        member: the index of the member that is training.
        step: the steps that it has taken.
        loss_sum, top1_sum, seconds: summed over those of its current epoch.
        optimizer: `TrainingStep.state()` as it was last saved; empty before the first step.
        history: the rows of metrics.csv so far, of all members.
    """

    member: int = 0
    step: int = 0
    loss_sum: float = 0.0
    top1_sum: float = 0.0
    seconds: float = 0.0
    optimizer: dict[str, Tensor] = field(default_factory=dict)
    history: list[dict[str, Any]] = field(default_factory=list)

    def to_progress(self) -> Progress:
        """As a checkpoint stores it."""
        position = {
            "history": self.history,
            "step": self.step,
            "loss": self.loss_sum,
            "top1": self.top1_sum,
            "seconds": self.seconds,
        }
        return Progress({"member": self.member, "position": position}, self.optimizer)

    @classmethod
    def from_progress(cls, progress: Progress) -> "TrainingState":
        position = progress.counters["position"]
        return cls(
            member=progress.counters["member"],
            step=position["step"],
            loss_sum=position["loss"],
            top1_sum=position["top1"],
            seconds=position["seconds"],
            optimizer=progress.tensors,
            history=position["history"],
        )
