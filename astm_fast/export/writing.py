"""Tracing, checking and writing one file."""

import importlib.util
import json
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from astm_fast import __version__
from astm_fast.export.checking import difference, probe_clips
from astm_fast.export.formats import Runner, as_onnx, as_pt2, quiet
from astm_fast.export.tracing import example_shape, export_program, free_axes
from astm_fast.export.windows import fixed_frames, window_plan
from astm_fast.files import write_atomically
from astm_fast.inference.recognizer import Recognizer

# The most by which an exported probability may differ from the Recognizer's.
TOLERANCE = 1e-3
_ONNX_PACKAGES = ("onnx", "onnxscript", "onnxruntime")


def export(
    recognizer: Recognizer, path: str | os.PathLike[str], frames: int | None = None, people: int | None = None
) -> float:
    """Write a `.onnx` or `.pt2` file, once it has given the Recognizer's answers on generated clips.

    Args:
        frames: fixes T in the graph's points (N, M, T, V, C). By default it takes clips of any length, or
            the windows of a run that gives a class for each frame.
        people: M, by default the model's slots.

    Returns:
        The largest difference between their probabilities.
    """
    recognizer = Recognizer(recognizer.checkpoint, "cpu")  # in float32, as the graph is
    frames = fixed_frames(recognizer, frames)
    path, shape = Path(path), example_shape(recognizer, frames, people)
    writers: dict[str, Callable[..., tuple[bytes, Runner]]] = {
        ".onnx": partial(as_onnx, free_axes=free_axes(frames)),
        ".pt2": as_pt2,
    }
    if path.suffix.lower() not in writers:
        raise ValueError(f"{path}: the name must end in .onnx, or in .pt2 for torch.export")
    if path.suffix.lower() == ".pt2" and torch.__version__ < "2.9":
        raise ValueError(
            f"{path}: PyTorch 2.8 cannot save a graph with NaN in it; upgrade it, or write .onnx"
        )
    absent = [name for name in _ONNX_PACKAGES if importlib.util.find_spec(name) is None]
    if absent and path.suffix.lower() == ".onnx":
        raise ValueError(f"ONNX export needs {', '.join(absent)}: pip install {' '.join(absent)}")
    path.parent.mkdir(parents=True, exist_ok=True)
    description: dict[str, Any] = {
        "classes": list(recognizer.checkpoint.classes),
        "layout": recognizer.layout.to_dict(),
        "channels": [*"xyz"[: recognizer.preprocessing.dims], "confidence"][: shape[3]],
        "frame_rate": recognizer.checkpoint.frame_rate,
        "astm_fast": __version__,
    }
    if recognizer.checkpoint.framing and frames:
        description["rules"] = window_plan(recognizer.checkpoint, frames).rules._asdict()
    metadata = {key: json.dumps(value, ensure_ascii=False) for key, value in description.items()}
    with quiet():
        program = export_program(recognizer, frames, people)
        content, run = writers[path.suffix.lower()](program, metadata)

    probes = probe_clips(shape, recognizer.preprocessing.scored)
    batches = [probes[:1], probes[1:]]
    if frames is None:
        batches += [probes[:2, :, :1], np.concatenate([probes, probes[:, :, ::-1], 0 * probes], axis=2)]
    error = float(np.max([difference(recognizer, run, batch) for batch in batches]))
    if not error <= TOLERANCE:
        raise ValueError(f"{path} was not written: its probabilities are up to {error:.2g} from the run's")
    write_atomically(path, content)
    return error
