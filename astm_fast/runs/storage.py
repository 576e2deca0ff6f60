"""Opening checkpoints and exports. Both are safetensors files with a description in JSON."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

CHECKPOINT_FILE = "model.safetensors"
EXPORT_SUFFIX = ".astm"
EXPORT_SUFFIXES = (EXPORT_SUFFIX, ".onnx", ".pt2")
METADATA_KEY = "astm_fast"
DAMAGED = "the file is damaged, so copy it again"


def run_file(run: str | os.PathLike[str]) -> Path:
    """The checkpoint in a run's folder, or the file that `run` itself names."""
    path = Path(run)
    return path / CHECKPOINT_FILE if path.is_dir() else path


def existing_file(run: str | os.PathLike[str]) -> Path:
    """`run_file`, which must be there."""
    if not (path := run_file(run)).is_file():
        raise ValueError(
            f"{run}: no checkpoint here; expected a run's folder, a .safetensors file or an .astm file"
        )
    return path


@contextmanager
def opened(run: str | os.PathLike[str], framework: str = "np") -> Iterator[tuple[Any, dict[str, Any]]]:
    """The open file and its description. Whatever is found wrong within becomes an error that names it."""
    path = existing_file(run)
    problem = f"{path}: cannot open this {'export' if path.suffix.lower() == EXPORT_SUFFIX else 'checkpoint'}"
    try:
        with safe_open(path, framework) as file:
            metadata = file.metadata() or {}
            if METADATA_KEY not in metadata:
                raise ValueError("it has no astm-fast description")
            yield file, json.loads(metadata[METADATA_KEY])
    except KeyError as error:
        raise ValueError(f"{problem}: its description lacks {error}") from error
    except SafetensorError as error:
        raise ValueError(f"{problem}: it is damaged, or another kind of file ({error})") from error
    except (ValueError, TypeError, IndexError, AttributeError, ArithmeticError, RuntimeError) as error:
        raise ValueError(f"{problem}: {' '.join(str(error).split())}") from error


def is_foreign(path: Path) -> bool:
    """Whether `path` is another program's safetensors file. A damaged file may well be ours."""
    try:
        with safe_open(path, "np") as file:
            return METADATA_KEY not in (file.metadata() or {})
    except (SafetensorError, OSError):
        return False
