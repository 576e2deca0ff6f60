"""What a run decides for itself, where neither the user nor the recipe has asked for a value.

Every choice follows from the training data and the kind of processor, never from a stopwatch, so the
same command trains the same model on a busy machine. A run stores its choices, and resumes with them.
`clips` and `recordings` make the choices that depend on the task.
"""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from astm_fast.data.pipeline.augmentation import Augmentation
from astm_fast.data.pipeline.preprocessing import Preprocessing
from astm_fast.data.pipeline.sides import why_not_mirror
from astm_fast.data.store import ClipStore
from astm_fast.layouts import named_parts
from astm_fast.models.registry import get_model_spec
from astm_fast.training.settings import Settings

# From this many training clips on, a data set can spare some for validation, and can feed a deep model.
# A judgement, like the shares held out: no data set between 1,500 and 40,000 clips was at hand.
LARGE = 5_000
_VALIDATION, _VALIDATION_FOR_FUSION = 0.05, 0.1
# Small data learns best in many small steps.
BATCH_SIZE = 16
# Beside a body, the joints of a finger or a face lie so close that the usual amounts would drown their shape.
# These were chosen on synthetic clips.
_FOR_FINE_JOINTS = {"noise": 0.1, "hide_joints": 0.0}


@dataclass
class Plan:
    """The settings that were `asked` for, and apart from them the values `decided` for those left open.

    `choices` has a phrase for each decision that is worth telling.
    """

    asked: Settings
    decided: dict[str, Any] = field(default_factory=dict)
    choices: list[str] = field(default_factory=list)

    @property
    def settings(self) -> Settings:
        """Both together."""
        return replace(self.asked, **self.decided)

    def is_open(self, key: str) -> bool:
        return key not in self.decided and getattr(self.asked, key) in (None, "auto")

    def decide(self, key: str, value: Any, phrase: str | None = "") -> None:
        """Set `key`, if it is open. The `phrase` is by default the key and the value; None is silent."""
        if self.is_open(key):
            self.decided[key] = value
            if phrase is not None:
                self.choices.append(phrase or f"{key} {value}")

    @property
    def size_is_open(self) -> bool:
        """Whether nobody has named the model's size. Whoever does means one model, not an ensemble."""
        return self.asked.preset is None and "widths" not in self.asked.model_arguments()

    def size_remark(self) -> str | None:
        """A sentence for whoever would compare a model of a size that we chose with its paper's figures."""
        model = get_model_spec(self.asked.model)
        if not (self.size_is_open and model.built_in and "paper" in model.presets):
            return None
        chosen = model.preset_arguments(self.settings.preset) | self.settings.model_arguments()
        ours, papers = chosen["widths"], model.presets["paper"]["widths"]
        if tuple(ours) == tuple(papers):
            return None
        return (
            f"This {model.name} is smaller than its paper's: it has {len(ours)} blocks up to {max(ours)} "
            f"wide, not {len(papers)} up to {max(papers)}. --preset paper trains the full size"
        )


def with_partner(streams: str, preprocessing: Preprocessing) -> str:
    """Each member's `streams`, and where clips have several people, what they do to each other."""
    return (
        streams if preprocessing.num_person == 1 else ",".join(f"{own}+partner" for own in streams.split(","))
    )


def decide_validation(plan: Plan, clips: int, only_if_asked: bool) -> None:
    """The share of that many training clips to hold out.

    It is `only_if_asked` where the data's own validation clips serve as its test split, or folds validate.
    """
    share = _VALIDATION if clips >= LARGE and not only_if_asked else 0.0
    plan.decide(
        "validation", _VALIDATION_FOR_FUSION if plan.asked.fusion_weights == "fitted" else share, None
    )


def decide_augmentation(
    plan: Plan, store: ClipStore, train: np.ndarray, preprocessing: Preprocessing
) -> None:
    """For the clips of `store` at the indices `train`."""
    parts = named_parts(store.layout)
    for key, amount in _FOR_FINE_JOINTS.items():
        if "body" in parts and ("hands" in parts or "face" in parts):
            plan.decide(key, amount, f"{key} {amount:g}")
        plan.decide(key, getattr(Augmentation, key), None)
    if plan.is_open("mirror"):
        reason = why_not_mirror(store, train, preprocessing)
        share = 0.0 if reason else 0.5
        plan.decide("mirror", share, f"mirror {share:g} ({reason or 'no two classes differ by side alone'})")
