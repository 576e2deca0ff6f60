"""The `.astm` file: a run's description, each member's recorded kernel calls and weights; no code."""

import json
import os
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy

from astm_fast.bindings.int8 import Quantised, quantise, quantise_rows, stays_float
from astm_fast.data.detect import Reading
from astm_fast.data.limits import check_count
from astm_fast.runs.spec import PROTOTYPES, RunSpec, decode_spec, encode_spec, under
from astm_fast.runs.storage import DAMAGED, EXPORT_SUFFIX, METADATA_KEY, opened

EXPORT_VERSION = 1
# A window's points, and the matrix from the model's steps to its frames. A judgement: for 25 joints, it
# allows a window of hours.
_MOST_WINDOW_VALUES = 2**26
# An int8 array's scales have its name with this ending.
_SCALES = ".scales8"


class Recording(NamedTuple):
    """One member's `program` of kernel calls, as JSON holds it, and the `weights` that it names."""

    program: dict[str, Any]
    weights: Mapping[str, np.ndarray | Quantised]

    def in_int8(self) -> "Recording":
        """With each product's weight, and each classifier's matrix, in eight bits. It must be a sound one."""
        weights = dict(self.weights)
        programs = (network[part] for network in self.program["networks"] for part in ("blocks", "head"))
        for inputs in (step["inputs"] for program in programs for step in program["steps"]):
            name = inputs.get("weight") or inputs.get("matrix")
            if isinstance(weight := weights.get(name), np.ndarray) and not stays_float(weight.shape):
                summed = len(weight) // len(inputs.get("dilations", [1]))
                weights[name] = quantise(weight, summed) if "weight" in inputs else quantise_rows(weight)
        return Recording(self.program, weights)


@dataclass(kw_only=True)
class ExportedRun(RunSpec):
    """A run's description with a recording for each member. `name` is what errors call it."""

    recordings: list[Recording]
    name: str = "the export"

    def in_int8(self) -> "ExportedRun":
        return replace(self, recordings=[recording.in_int8() for recording in self.recordings])


def is_export(path: str | os.PathLike[str]) -> bool:
    return Path(path).suffix.lower() == EXPORT_SUFFIX and not os.path.isdir(path)


def encode_export(spec: RunSpec, recordings: list[Recording]) -> bytes:
    """The file's content. With weights in eight bits, the prototypes' matrices are stored so too."""
    description, prototypes = encode_spec(spec)
    stored = {
        f"members.{i}.{key}": one for i, own in enumerate(recordings) for key, one in own.weights.items()
    }
    int8 = any(isinstance(weight, Quantised) for weight in stored.values())
    stored |= {
        key: quantise_rows(one[None]) if int8 and one.ndim == 2 else one for key, one in prototypes.items()
    }
    arrays = {}
    for key, weight in stored.items():
        if isinstance(weight, Quantised):
            arrays[key], arrays[key + _SCALES] = map(np.ascontiguousarray, weight)
        else:
            arrays[key] = np.ascontiguousarray(weight, np.float32)
    description |= {"export_version": EXPORT_VERSION, "programs": [program for program, _ in recordings]}
    text = json.dumps(description, separators=(",", ":"))
    return safetensors.numpy.save(arrays, {METADATA_KEY: text, "checksum": _checksum(text, arrays)})


def load_export(path: str | os.PathLike[str]) -> ExportedRun:
    """Open an `.astm` file. The engine that takes its recordings checks them."""
    with opened(path) as (file, description):
        if "export_version" not in description:
            raise ValueError("it is a checkpoint under another name; `astm-fast export` writes an export")
        metadata, arrays = file.metadata(), {key: file.get_tensor(key) for key in list(file.keys())}
        if metadata.get("checksum") != _checksum(metadata[METADATA_KEY], arrays):
            raise ValueError(f"it does not match its checksum; {DAMAGED}")
        if description["export_version"] != EXPORT_VERSION:
            raise ValueError(f"this release cannot run one of {description['written_by']}; export it again")
        for key in [key for key, array in arrays.items() if array.dtype == np.int8]:
            weight = Quantised(arrays[key], arrays.pop(key + _SCALES)).checked()
            arrays[key] = weight.floats()[0] if key.startswith(PROTOTYPES) else weight
        spec = decode_spec(description, arrays)
        _check_use(spec)
        programs = description["programs"]
        recordings = [
            Recording(program, under(arrays, f"members.{i}.")) for i, program in enumerate(programs)
        ]
        return ExportedRun(**vars(spec), recordings=recordings, name=os.fspath(path))


def _check_use(spec: RunSpec) -> None:
    """Refuse now what would fail, or exhaust the memory, only at the first answer."""
    Reading.from_dict(spec.reading)
    a_frame = spec.layout.num_joints * spec.preprocessing.channels + spec.preprocessing.frames
    check_count(spec.task.sliding().longest * a_frame, _MOST_WINDOW_VALUES, "values for one window")


def _checksum(text: str, arrays: dict[str, np.ndarray]) -> str:
    """The CRC-32 of all the file says: its description, and each array's name, type, shape and values."""
    checksum = zlib.crc32(text.encode())
    for key, array in sorted(arrays.items()):
        checksum = zlib.crc32(f"{key} {array.dtype.str} {array.shape}".encode(), checksum)
        checksum = zlib.crc32(array.reshape(-1).data, checksum)
    return f"{checksum:08x}"
