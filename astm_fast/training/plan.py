"""The settings that a run chooses for itself, where neither the user nor the recipe gives them.

Every choice follows from the training clips and the kind of processor, never from a stopwatch, so the
same command trains the same model on a busy machine. A run stores its choices, and resumes with them.
"""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from astm_fast.backends.cpu import has_bfloat16
from astm_fast.data.pipeline.augmentation import Augmentation
from astm_fast.data.pipeline.preprocessing import Preprocessing
from astm_fast.data.pipeline.repaired_store import repaired
from astm_fast.data.pipeline.sides import why_not_mirror
from astm_fast.data.store import ClipStore
from astm_fast.layouts import named_parts
from astm_fast.models import DEFAULT_MODEL
from astm_fast.models.registry import get_model_spec
from astm_fast.training.recipes import ALL_ROUND, TRIO
from astm_fast.training.settings import Settings

# From this many training clips on, a data set can spare some for validation, and can feed a deep model.
LARGE = 5_000
_VALIDATION = 0.05
# On small data a model sees this many clips times the root of their number: more steps, but fewer epochs.
_SIGHTINGS, _BEST_SIGHTINGS = 1_100, 3_300
_LARGE_EPOCHS = {"cpu": 30, "cuda": 60}
# 16 frames serve clips of up to this many; longer ones would lose their quick movements.
_SHORT_CLIP = 64
# A model gets the first of these that it has. With none, it keeps its constructor's defaults.
_SHALLOW_PRESETS, _DEEP_PRESETS = ("shallow",), ("light", "paper")
_PRESET_FRAMES: dict[str | None, int] = {"small": 32, "light": 64, "paper": 64}
# Beside a body, the joints of a finger or a face lie so close that the usual amounts would drown their shape.
_FOR_FINE_JOINTS = {"noise": 0.1, "hide_joints": 0.0}


class Plan(NamedTuple):
    """`settings` with nothing left open, and a phrase for each choice that was made."""

    settings: Settings
    choices: tuple[str, ...]


def validation_share(settings: Settings, clips: int, tests_on_val: bool) -> float:
    """The share of that many training clips to hold out.

    Where the data's own validation clips serve as its test split, no others are called "val" unasked.
    """
    if settings.validation is not None:
        return settings.validation
    if settings.fusion_weights == "fitted":
        return 0.1
    return _VALIDATION if clips >= LARGE and not tests_on_val else 0.0


def make_plan(
    settings: Settings,
    store: ClipStore,
    train: np.ndarray,
    preprocessing: Preprocessing,
    device: torch.device,
) -> Plan:
    """Fill in what `settings` leave open, for the clips of `store` at the indices `train`."""
    deep = device.type == "cuda" and len(train) >= LARGE
    chosen: dict[str, Any] = {}
    if settings.preset is None and "widths" not in settings.model_arguments():
        presets = get_model_spec(settings.model).presets
        if suitable := [name for name in (_DEEP_PRESETS if deep else _SHALLOW_PRESETS) if name in presets]:
            chosen["preset"] = suitable[0]
    if settings.streams is None:
        # Small data is learnt before the time is up. Whoever names a model's size, though, means one model.
        several = "preset" in chosen and len(train) < LARGE and settings.ensemble == 1
        chosen["streams"] = TRIO if several else ALL_ROUND
    if settings.frames is None:
        short = len(train) < LARGE and np.median(repaired(store, preprocessing).frames[train]) <= _SHORT_CLIP
        preset = chosen.get("preset", settings.preset)
        chosen["frames"] = _PRESET_FRAMES.get(preset, 16 if short else 32)
    if settings.batch_size is None:
        chosen["batch_size"] = 64 if deep else 16
    if settings.epochs is None:
        sightings = _BEST_SIGHTINGS if settings.recipe == "best" else _SIGHTINGS
        by_the_root = round(sightings / math.sqrt(len(train)))
        chosen["epochs"] = by_the_root if len(train) < LARGE else _LARGE_EPOCHS[device.type]
    # Only for the default model is it measured that bfloat16 costs no accuracy.
    measured = "preset" in chosen and settings.model == DEFAULT_MODEL
    if settings.precision == "auto" and measured and device.type == "cpu" and has_bfloat16():
        chosen["precision"] = "bf16"
    choices = tuple(_describe(key, value) for key, value in chosen.items())
    return with_augmentation(Plan(replace(settings, **chosen), choices), store, train, preprocessing)


def with_augmentation(plan: Plan, store: ClipStore, train: np.ndarray, preprocessing: Preprocessing) -> Plan:
    """Fill in the augmentation that `plan` leaves open, for the clips of `store` at the indices `train`."""
    settings, choices = plan.settings, list(plan.choices)
    parts = named_parts(store.layout)
    fine = "body" in parts and ("hands" in parts or "face" in parts)
    usual = {key: getattr(Augmentation, key) for key in _FOR_FINE_JOINTS}
    suitable = _FOR_FINE_JOINTS if fine else usual
    chosen: dict[str, Any] = {key: value for key, value in suitable.items() if getattr(settings, key) is None}
    if fine:
        choices += [f"{key} {value:g}" for key, value in chosen.items()]
    if settings.mirror is None:
        reason = why_not_mirror(store, train, preprocessing)
        chosen["mirror"] = 0.0 if reason else 0.5
        choices.append(f"mirror {chosen['mirror']:g} ({reason or 'the clips face either way'})")
    return Plan(replace(settings, **chosen), tuple(choices))


def _describe(key: str, value: Any) -> str:
    if key == "streams":  # each member names its own as it starts
        return "three models" if value == TRIO else "one stack of streams"
    return f"{key} {value}"
