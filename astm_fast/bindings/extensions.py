"""Loads the compiled modules `_cpu` and `_cuda`.

Whoever uses them with PyTorch imports that first, so that they share its OpenMP runtime.
"""

import functools
import importlib.machinery
import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType

_PACKAGE = Path(__file__).resolve().parents[1]


def load(name: str) -> ModuleType | None:
    """The compiled module "_cpu" or "_cuda", or None, in which case `why_not` has the reason."""
    found = _load(name)
    return None if isinstance(found, str) else found


def why_not(name: str) -> str | None:
    """Why `load(name)` gives None, or None if it gives the module."""
    found = _load(name)
    return found if isinstance(found, str) else None


@functools.cache
def _load(name: str) -> ModuleType | str:
    module_name = f"astm_fast.{name}"
    folder = Path(os.environ.get("ASTM_FAST_EXTENSIONS") or _PACKAGE)
    spec = importlib.machinery.PathFinder.find_spec(module_name, [str(folder)])
    if spec and spec.loader:
        try:
            module = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
        except ImportError as error:
            return f"{module_name} does not load: {error}"
        return module
    if (reason := folder / f"{name}.txt").exists():
        return f"{module_name} was not built: {reason.read_text(encoding='utf-8')}"
    if folder == _PACKAGE and (installed := _hidden_install()):
        return (
            f"Python imported astm_fast from the source folder {_PACKAGE}, where {module_name} is not built. "
            f"That hides the package installed in {installed}. "
            "Start Python in another folder, or build this one with `pip install -e .`"
        )
    return f"{module_name} is not built in {folder}; in a checkout, `pip install -e .` builds it"


def _hidden_install() -> Path | None:
    """Another copy of the package on Python's path."""
    copies = [Path(entry, "astm_fast").resolve() for entry in sys.path]
    return next((copy for copy in copies if copy != _PACKAGE and (copy / "__init__.py").is_file()), None)
