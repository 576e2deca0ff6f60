"""The packages of the extra `astm-fast[video]`, which are imported on first use."""

import importlib
from typing import Any

INSTALL = 'in a clone, pip install ".[video]", or for the runtime pip install "./runtime[video]"'


def require(module: str) -> Any:
    """The module, or an error that says how to get it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ValueError(f"videos need {error.name}, which is not installed: {INSTALL}") from None
    except ImportError as error:
        raise ValueError(why_not_loaded(module, error)) from None


def why_not_loaded(module: str, error: Exception) -> str:
    """The wheels link to graphics libraries, which a server often lacks."""
    libraries = "libgl1 libgles2 libegl1 libglib2.0-0"
    return f"cannot load {module}: {error}; on Debian or Ubuntu, apt install {libraries}"
