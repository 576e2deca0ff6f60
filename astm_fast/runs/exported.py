"""The `.astm` file: a run's description, each member's recorded kernel calls and weights; no code."""

import json
import os
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy

from astm_fast.data.detect import Reading
from astm_fast.data.limits import check_count
from astm_fast.runs.spec import RunSpec, decode_spec, encode_spec, under
from astm_fast.runs.storage import DAMAGED, EXPORT_SUFFIX, METADATA_KEY, opened

EXPORT_VERSION = 1
# A window's points, and the matrix from the model's steps to its frames. A judgement: for 25 joints, it
# allows a window of hours.
_MOST_WINDOW_VALUES = 2**26


class Recording(NamedTuple):
    """One member's `program` of kernel calls, as JSON holds it, and the `weights` that it names."""

    program: dict[str, Any]
    weights: dict[str, np.ndarray]


@dataclass(kw_only=True)
class ExportedRun(RunSpec):
    """A run's description with a recording for each member. `name` is what errors call it."""

    recordings: list[Recording]
    name: str = "the export"


def is_export(path: str | os.PathLike[str]) -> bool:
    return Path(path).suffix.lower() == EXPORT_SUFFIX and not os.path.isdir(path)


def encode_export(spec: RunSpec, recordings: list[Recording]) -> bytes:
    """The file's content."""
    description, arrays = encode_spec(spec)
    for i, recording in enumerate(recordings):
        arrays |= {f"members.{i}.{key}": weight for key, weight in recording.weights.items()}
    arrays = {key: np.ascontiguousarray(array, np.float32) for key, array in arrays.items()}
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
