"""Skeleton-based action recognition on fused CPU and GPU kernels."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.3.0.dev0"
NEEDS_FULL_PACKAGE = "needs the full package, astm-fast; this is astm-fast-runtime, which only runs exports"

if TYPE_CHECKING:
    from astm_fast.backends import use_backend
    from astm_fast.inference import Recognizer
    from astm_fast.layouts import Layout
    from astm_fast.models import create_model, list_models, register_model
    from astm_fast.repetitions import RepetitionCounter, find_repetitions
    from astm_fast.training import train

__all__ = [
    "Layout",
    "Recognizer",
    "RepetitionCounter",
    "create_model",
    "find_repetitions",
    "list_models",
    "register_model",
    "train",
    "use_backend",
]

# Names load on first use, so that `astm-fast --help` does not wait for torch.
_HOMES = {
    "Layout": "layouts",
    "Recognizer": "inference",
    "RepetitionCounter": "repetitions",
    "create_model": "models",
    "find_repetitions": "repetitions",
    "list_models": "models",
    "register_model": "models",
    "train": "training",
    "use_backend": "backends",
}
_PACKAGES = (
    "backends",
    "data",
    "evaluation",
    "export",
    "inference",
    "layouts",
    "models",
    "nn",
    "ops",
    "repetitions",
    "report",
    "runs",
    "sklearn",
    "testing",
    "training",
)


def __getattr__(name: str) -> Any:
    if name not in _PACKAGES and name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home = f"{__name__}.{_HOMES.get(name, name)}"
    try:
        module = importlib.import_module(home)
    except ModuleNotFoundError as error:
        if error.name != home:
            raise
        raise ModuleNotFoundError(f"{__name__}.{name} {NEEDS_FULL_PACKAGE}", name=home) from None
    return getattr(module, name) if name in _HOMES else module
