"""Settings, the training loop, checkpoints and evaluation."""

import importlib
from typing import Any

__all__ = ["Checkpoint", "Member", "load_checkpoint", "save_checkpoint"]

# Names load on first use, so that prediction does not import the training loop.
_HOMES = {
    "Checkpoint": "checkpoint",
    "Member": "checkpoint",
    "load_checkpoint": "checkpoint",
    "save_checkpoint": "checkpoint",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
