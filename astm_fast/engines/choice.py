"""Which engine runs what: the native one an export, and PyTorch a checkpoint."""

import importlib
import os
from pathlib import Path
from typing import Any

from astm_fast.engines.engine import Engine
from astm_fast.engines.exported import NativeEngine
from astm_fast.files import write_atomically
from astm_fast.runs import RunSpec
from astm_fast.runs.exported import ExportedRun, encode_export, is_export, load_export
from astm_fast.runs.storage import EXPORT_SUFFIXES, existing_file


def load_run(run: str | os.PathLike[str]) -> RunSpec:
    """An export, or the checkpoint in a file or a run's folder."""
    if is_export(run):
        return load_export(run)
    return with_pytorch("checkpoint", existing_file(run)).load_checkpoint(run)


def save_run(run: RunSpec, path: str | os.PathLike[str]) -> Path:
    """Undo `load_run`, and return the file."""
    if not isinstance(run, ExportedRun):
        if Path(path).suffix.lower() in EXPORT_SUFFIXES:
            raise ValueError(f"{path}: `astm_fast.export.export(recognizer, path)` writes such a file")
        return with_pytorch("checkpoint", path).save_checkpoint(run, path)
    if not is_export(path):
        raise ValueError(f"{path}: an export can be saved only as another .astm file")
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    write_atomically(Path(path), encode_export(run, run.recordings))
    return Path(path)


def engine_for(run: RunSpec, device: Any = "cpu", precision: str = "fp32") -> Engine:
    """The engine for what `load_run` gave."""
    if not isinstance(run, ExportedRun):
        return with_pytorch("engines.pytorch", "this run").TorchEngine(run, device, precision)
    if str(device) not in ("cpu", "auto") or precision not in ("fp32", "int8"):
        raise ValueError(
            f"an export runs on the CPU in fp32 or int8; for {device} and {precision}, load the run itself"
        )
    engine = NativeEngine(run)  # which checks the recordings
    return NativeEngine(run.in_int8()) if precision == "int8" else engine


def with_pytorch(module: str, run: object) -> Any:
    """The one place where inference reaches for PyTorch. The runtime has neither it nor these modules."""
    try:
        return importlib.import_module(f"astm_fast.{module}")
    except ModuleNotFoundError as error:
        if error.name not in ("torch", f"astm_fast.{module}"):
            raise
        raise ValueError(
            f"{run} is no .astm export, and a checkpoint needs the full package with PyTorch. Export it "
            "where it was trained: `astm-fast export RUN --out model.astm`"
        ) from None
