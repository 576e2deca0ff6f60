"""What the report says of how a run came about: its split and its settings."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from astm_fast.data.splits import TEST_SHARE
from astm_fast.training.runs import Run
from astm_fast.training.settings import Settings

# These are shown even at their defaults.
_ALWAYS = ("model", "recipe", "learning_rate", "seed")
# Of a model from another loop these are only assumed, for its calibration.
_ASSUMED = ("loss", "label_smoothing")
# Of these only the file's name is shown, since a report is passed around and a path tells of its machine.
_PATHS = ("init", "layout", "annotations", "pose_model")


def describe_setup(run: Run) -> dict[str, Any]:
    """The splits' sizes and origin, and the settings as (key, value, whether `train` chose it)."""
    record, settings, defaults = run.record(), run.settings(), asdict(Settings())
    main: list[tuple[str, str, bool]] = []
    rest: list[tuple[str, str, bool]] = []
    elsewhere = settings.epochs is None  # `train` leaves nothing open
    for key, value in sorted(asdict(settings).items()):
        if value is not None and not (elsewhere and (key in _ASSUMED or value == defaults[key])):
            row = key, _as_text(key, value), key in record.get("decided", ())
            (main if key in _ALWAYS or value != defaults[key] else rest).append(row)
    return {
        "sizes": {name: len(clips) for name, clips in run.splits().items()},
        "split_by": record.get("split_by"),
        "test_share": TEST_SHARE,
        "elsewhere": elsewhere,
        "main": main,
        "rest": rest,
    }


def _as_text(key: str, value: Any) -> str:
    if key in _PATHS:
        return str(value.get("name", "described in place")) if isinstance(value, dict) else Path(value).name
    return ", ".join(map(str, value)) if isinstance(value, tuple) else str(value)
