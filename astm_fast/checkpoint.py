"""One safetensors file that describes itself: all that prediction needs and, until a run ends, all that
resuming needs. Being one file, it is replaced in one step and can never be half old and half new.
"""

import json
import math
import os
import warnings
import zlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from astm_fast import __version__
from astm_fast.data.pipeline.preprocessing import Preprocessing
from astm_fast.familiarity import Posture, Prototypes
from astm_fast.files import write_atomically
from astm_fast.layouts import Layout
from astm_fast.models import Model, create_model

FORMAT_VERSION = 2
CHECKPOINT_FILE = "model.safetensors"
_METADATA_KEY = "astm_fast"
_ADJACENCY = "adjacency"
_DAMAGED = "the file is damaged, so copy it again"


@dataclass
class Member:
    """One model of a run. `architecture` is its name in `create_model`; `streams` is its input."""

    name: str
    model: Model
    streams: str
    weight: float = 1.0
    architecture: str = "astmnet"
    prototypes: Prototypes | None = None


@dataclass
class Progress:
    """Where an unfinished run stands: JSON-able counters, and the optimiser's tensors."""

    counters: dict[str, Any]
    tensors: dict[str, Tensor] = field(default_factory=dict)


@dataclass
class Checkpoint:
    """A trained model or ensemble.

    `typical_frames` is the median length of its training clips, and 99% of them have at most `long_frames`.
    `run_id` ties it to the folder that lists those clips. `temperature`, `posture` and the members'
    `prototypes` come from calibration. Without them, every clip is known.
    """

    layout: Layout
    preprocessing: Preprocessing
    classes: Sequence[str]
    typical_frames: int
    members: list[Member]
    progress: Progress | None = None
    run_id: str | None = None
    long_frames: int = 0
    temperature: float = 1.0
    posture: Posture | None = None

    def fuse(self, logits: Sequence[Any]) -> Any:
        """The run's calibrated logits from its members' logits for the same clips, in the members' order."""
        return weighted_mean(logits, [member.weight for member in self.members]) / self.temperature


def weighted_mean(logits: Sequence[Any], weights: Sequence[float]) -> Any:
    """Fuse arrays or tensors. A mean ranks classes as a sum does, and keeps probabilities on one scale."""
    total = sum(weights)
    return sum(scores * (weight / total) for scores, weight in zip(logits, weights, strict=True))


def checkpoint_path(run_or_file: str | os.PathLike[str]) -> Path:
    path = Path(run_or_file)
    return path / CHECKPOINT_FILE if path.is_dir() else path


def save_checkpoint(checkpoint: Checkpoint, run_or_file: str | os.PathLike[str]) -> Path:
    """Write to a `.safetensors` file, or into a run's folder, which is created if need be."""
    path = Path(run_or_file)
    if path.suffix != ".safetensors" or path.is_dir():
        path /= CHECKPOINT_FILE
    path.parent.mkdir(parents=True, exist_ok=True)
    progress = checkpoint.progress
    description = {
        "format_version": FORMAT_VERSION,
        "written_by": __version__,
        "layout": checkpoint.layout.to_dict(),
        "preprocessing": checkpoint.preprocessing.to_dict(),
        "classes": list(checkpoint.classes),
        "typical_frames": int(checkpoint.typical_frames),
        "long_frames": int(checkpoint.long_frames),
        "temperature": float(checkpoint.temperature),
        "posture": asdict(checkpoint.posture) if checkpoint.posture else None,
        "members": [
            {
                "name": member.name,
                "architecture": member.architecture,
                "config": member.model.config,
                "streams": member.streams,
                "weight": float(member.weight),
            }
            for member in checkpoint.members
        ],
        "progress": progress.counters if progress else None,
        "run_id": checkpoint.run_id,
    }
    groups = {f"members.{i}": member.model.state_dict() for i, member in enumerate(checkpoint.members)}
    for i, member in enumerate(checkpoint.members):
        if member.model.layout != checkpoint.layout:  # its graph came from a class, or as an array
            groups[f"members.{i}"][_ADJACENCY] = torch.tensor(member.model.adjacency)
        if member.prototypes:
            groups[f"prototypes.{i}"] = {key: torch.tensor(it) for key, it in vars(member.prototypes).items()}
    groups["progress"] = progress.tensors if progress else {}
    tensors = {
        f"{group}.{key}": tensor.detach().cpu().contiguous()
        for group, state in groups.items()
        for key, tensor in state.items()
    }
    description["checksum"] = _checksum(tensors)
    write_atomically(path, safetensors.torch.save(tensors, {_METADATA_KEY: json.dumps(description)}))
    return path


def load_checkpoint(run_or_file: str | os.PathLike[str], *, resuming: bool = False) -> Checkpoint:
    """Open a run's folder or a checkpoint file. The models come on the CPU, in eval mode."""
    path = checkpoint_path(run_or_file)
    if not path.is_file():
        raise ValueError(f"{run_or_file}: no checkpoint here; expected a run's folder or a .safetensors file")
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if _METADATA_KEY not in metadata:
                raise ValueError("it has no astm-fast description")
            tensors = {key: file.get_tensor(key) for key in list(file.keys())}
        checkpoint = _build(json.loads(metadata[_METADATA_KEY]), tensors)
    except KeyError as error:
        raise ValueError(f"{path}: cannot open this checkpoint: its description lacks {error}") from error
    except (SafetensorError, ValueError, TypeError, IndexError, RuntimeError) as error:
        raise ValueError(f"{path}: cannot open this checkpoint: {' '.join(str(error).split())}") from error
    if checkpoint.progress and not resuming:
        warnings.warn(f"{path} is from an unfinished run; `train --resume` continues it", stacklevel=2)
    return checkpoint


def _build(description: dict[str, Any], tensors: dict[str, Tensor]) -> Checkpoint:
    if description["format_version"] > FORMAT_VERSION:
        raise ValueError(f"its format version is {description['format_version']}; upgrade astm-fast")
    if description["format_version"] == 1:
        description = _from_format_1(description, tensors)
    elif description["checksum"] != _checksum(tensors):
        raise ValueError(f"its weights do not match their checksum; {_DAMAGED}")
    layout = Layout.from_dict(description["layout"])
    members = [
        _build_member(entry, layout, _group(tensors, f"members.{i}."), _group(tensors, f"prototypes.{i}."))
        for i, entry in enumerate(description["members"])
    ]
    if not sum(member.weight for member in members) > 0:
        raise ValueError("it has no member with a positive fusion weight")
    if any(member.model.config["num_class"] != len(description["classes"]) for member in members):
        raise ValueError(f"its {len(description['classes'])} class names do not fit its models")
    if not 0 < description["temperature"] < math.inf:
        raise ValueError(f"its temperature is {description['temperature']}")
    posture = Posture(**description["posture"]) if description["posture"] else None
    if posture and (len(posture.heights) != layout.num_joints or posture.up not in (None, 0, 1, 2)):
        raise ValueError("its posture does not fit its layout")
    counters = description["progress"]
    return Checkpoint(
        layout,
        Preprocessing.from_dict(description["preprocessing"]),
        description["classes"],
        description["typical_frames"],
        members,
        Progress(counters, _group(tensors, "progress.")) if counters else None,
        description["run_id"],
        description["long_frames"],
        description["temperature"],
        posture,
    )


def _checksum(tensors: dict[str, Tensor]) -> int:
    checksum = 0
    for key in sorted(tensors):
        checksum = zlib.crc32(tensors[key].reshape(-1).view(torch.uint8).numpy().data, checksum)
    return checksum


def _from_format_1(description: dict[str, Any], tensors: dict[str, Tensor]) -> dict[str, Any]:
    """Format 1 has no checksum, but an interrupted copy leaves zeros where training never does."""
    for key, tensor in tensors.items():
        if key.startswith("members.") and key.endswith("head.weight") and not tensor.any():
            raise ValueError(f"{key} holds only zeros; {_DAMAGED}")
    return description | {"run_id": None, "long_frames": 0, "temperature": 1.0, "posture": None}


def is_foreign(path: Path) -> bool:
    """Whether `path` is another program's safetensors file. A damaged file may well be ours."""
    try:
        with safe_open(path, "pt") as file:
            return _METADATA_KEY not in (file.metadata() or {})
    except (SafetensorError, OSError):
        return False


def _group(tensors: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {key.removeprefix(prefix): tensor for key, tensor in tensors.items() if key.startswith(prefix)}


def _build_member(
    entry: dict[str, Any], layout: Layout, state: dict[str, Tensor], calibration: dict[str, Tensor]
) -> Member:
    # The graph is never a string from the file, which a constructor might import.
    graph = state.pop(_ADJACENCY).numpy() if _ADJACENCY in state else layout
    _check_size(entry["config"], layout, sum(tensor.numel() for tensor in state.values()))
    with torch.random.fork_rng(devices=[]):
        model = create_model(entry["architecture"], **{**entry["config"], "graph": graph})
    model.load_state_dict(state)
    prototypes = Prototypes(**{key: it.numpy() for key, it in calibration.items()}) if calibration else None
    return Member(
        entry["name"],
        model.eval(),
        entry["streams"],
        float(entry["weight"]),
        entry["architecture"],
        prototypes,
    )


def _check_size(config: dict[str, Any], layout: Layout, stored: int) -> None:
    """Refuse, before anything is allocated, a description of a model much larger than the file."""
    widths, taps = config["widths"], config.get("temporal_kernel", 1)
    inputs = config["in_channels"] * max(config["num_person"] * layout.num_joints, widths[0])
    least = max(sum(width * width for width in widths) * taps, widths[-1] * config["num_class"], inputs)
    if config.get("depth") or least > stored:
        raise ValueError("it describes a larger model than it holds")
