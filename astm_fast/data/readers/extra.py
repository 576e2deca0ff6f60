"""The packages of the extra `astm-fast[formats]`, which are imported on first use."""

import importlib
from typing import Any

INSTALL = 'in a clone, pip install ".[formats]", or for the runtime pip install "./runtime[formats]"'


def require(module: str, files: str) -> Any:
    """The module that reads such `files`, or an error that says how to get it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ValueError(f"{files} need a package that cannot be imported ({error}); {INSTALL}") from None
