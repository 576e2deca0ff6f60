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
from torch import Tensor, nn

from astm_fast import __version__
from astm_fast.data.limits import MAX_FRAMES
from astm_fast.data.pipeline.preprocessing import Preprocessing
from astm_fast.familiarity import Posture, Prototypes
from astm_fast.files import write_atomically
from astm_fast.layouts import Layout
from astm_fast.models import DEFAULT_MODEL, Model
from astm_fast.models.frame_head import add_frame_head
from astm_fast.models.registry import get_model_spec

FORMAT_VERSION = 3
CHECKPOINT_FILE = "model.safetensors"
_METADATA_KEY = "astm_fast"
_ADJACENCY = "adjacency"
_DAMAGED = "the file is damaged, so copy it again"


@dataclass
class Member:
    """One model of a run.

    Attributes:
        streams: its input.
        weight: its weight in the mean of the members' logits.
        architecture: the name under which it is registered.
        arguments: what its constructor was given. One of our models knows its own.
    """

    name: str
    model: nn.Module
    streams: str
    weight: float = 1.0
    architecture: str = DEFAULT_MODEL
    prototypes: Prototypes | None = None
    arguments: dict[str, Any] = field(default_factory=dict)

    @property
    def config(self) -> dict[str, Any]:
        """The arguments that build this model again, with the checkpoint's layout as its graph."""
        return get_model_spec(self.architecture).stored_arguments(self.model, self.arguments)


@dataclass
class Progress:
    """The training state of an unfinished run, as it is stored: counters for JSON, and named tensors."""

    counters: dict[str, Any]
    tensors: dict[str, Tensor] = field(default_factory=dict)


@dataclass(frozen=True)
class Framing:
    """How a run that gives a class for each frame finds actions. Lengths are frames at its frame rate.

    Attributes:
        window: what the model sees at once.
        shortest: a shorter action is dropped.
        bridge: two actions of one class are joined across a gap of up to this.
        smoothing: the probabilities are averaged over this many frames.
        confidence: an action starts only once the mean probability of its frames so far reaches this.
    """

    window: int
    shortest: int = 1
    bridge: int = 0
    smoothing: int = 1
    confidence: float = 0.0

    def __post_init__(self) -> None:
        if not 0 <= self.confidence < 1:
            raise ValueError(f"confidence must be at least 0 and below 1, not {self.confidence!r}")
        for name, least in {"window": 1, "shortest": 1, "bridge": 0, "smoothing": 1}.items():
            frames = getattr(self, name)
            if not isinstance(frames, int) or not least <= frames <= MAX_FRAMES:
                raise ValueError(f"{name} must be from {least} to {MAX_FRAMES:,} frames, not {frames!r}")


@dataclass
class Checkpoint:
    """A trained model or ensemble.

    `typical_frames` is the median length of its training clips, and 99% of them have at most `long_frames`.
    `run_id` ties it to the folder that lists those clips. `temperature`, `posture` and the members'
    `prototypes` come from calibration. Without them, every clip is known.

    `frame_rate` is that of the training data, if it states one, and `reading` holds the decisions with which
    its files were read. A run with `framing` learnt from uncut recordings: its models give a class for each
    frame, its last class is the background, and the two lengths are those of its actions.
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
    frame_rate: float | None = None
    reading: dict[str, Any] = field(default_factory=dict)
    framing: Framing | None = None

    @property
    def background(self) -> int | None:
        """The class of the frames that belong to no action. A run on cut clips has none."""
        return len(self.classes) - 1 if self.framing else None

    def fuse(self, logits: Sequence[Any]) -> Any:
        """The run's calibrated logits (N, classes), from each member's logits (N, classes) in their order."""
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
    description, tensors = encode_checkpoint(checkpoint)
    write_atomically(path, safetensors.torch.save(tensors, {_METADATA_KEY: json.dumps(description)}))
    return path


def encode_checkpoint(checkpoint: Checkpoint) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """What the file holds: a description for JSON, and tensors by name."""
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
        "frame_rate": float(checkpoint.frame_rate) if checkpoint.frame_rate else None,
        "reading": checkpoint.reading,
        "framing": asdict(checkpoint.framing) if checkpoint.framing else None,
        "members": [
            {
                "name": member.name,
                "architecture": member.architecture,
                "config": member.config,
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
        if _has_own_graph(member, checkpoint.layout):
            groups[f"members.{i}"][_ADJACENCY] = torch.tensor(member.model.adjacency)
        if member.prototypes:
            groups[f"prototypes.{i}"] = {key: torch.tensor(it) for key, it in vars(member.prototypes).items()}
    groups["progress"] = progress.tensors if progress else {}
    # Each is a copy, because safetensors refuses tied weights.
    tensors = {
        f"{group}.{key}": tensor.detach().to("cpu", copy=True).contiguous()
        for group, state in groups.items()
        for key, tensor in state.items()
    }
    description["checksum"] = _checksum(tensors)
    return description, tensors


def _has_own_graph(member: Member, layout: Layout) -> bool:
    """Whether one of our models got its graph from a class, or as an array."""
    built_in = get_model_spec(member.architecture).built_in
    return built_in and isinstance(member.model, Model) and member.model.layout != layout


def load_checkpoint(run_or_file: str | os.PathLike[str], *, resuming: bool = False) -> Checkpoint:
    """Open a run's folder or a checkpoint file. The models come on the CPU, in eval mode.

    Each must be registered by now: nothing that the file names is imported. An unfinished run gives a
    warning, unless it is opened for `resuming`.
    """
    path = checkpoint_path(run_or_file)
    if not path.is_file():
        raise ValueError(f"{run_or_file}: no checkpoint here; expected a run's folder or a .safetensors file")
    try:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            if _METADATA_KEY not in metadata:
                raise ValueError("it has no astm-fast description")
            tensors = {key: file.get_tensor(key) for key in list(file.keys())}
        checkpoint = decode_checkpoint(json.loads(metadata[_METADATA_KEY]), tensors)
    except KeyError as error:
        raise ValueError(f"{path}: cannot open this checkpoint: its description lacks {error}") from error
    except (SafetensorError, ValueError, TypeError, IndexError, RuntimeError) as error:
        raise ValueError(f"{path}: cannot open this checkpoint: {' '.join(str(error).split())}") from error
    if checkpoint.progress and not resuming:
        warnings.warn(f"{path} is from an unfinished run; `train --resume` continues it", stacklevel=2)
    return checkpoint


def decode_checkpoint(description: dict[str, Any], tensors: dict[str, Tensor]) -> Checkpoint:
    """Undo `encode_checkpoint`, of this or any earlier format."""
    if description["format_version"] > FORMAT_VERSION:
        raise ValueError(f"its format version is {description['format_version']}; upgrade astm-fast")
    if description["format_version"] == 1:
        description = _from_format_1(description, tensors)
    elif description["checksum"] != _checksum(tensors):
        raise ValueError(f"its weights do not match their checksum; {_DAMAGED}")
    if description["format_version"] < 3:
        description = description | {"frame_rate": None, "reading": {}, "framing": None}
    layout = Layout.from_dict(description["layout"])
    preprocessing = Preprocessing.from_dict(description["preprocessing"])
    framing = Framing(**description["framing"]) if description["framing"] else None
    frames = preprocessing.frames if framing else None
    members = [
        _build_member(
            entry, layout, frames, _group(tensors, f"members.{i}."), _group(tensors, f"prototypes.{i}.")
        )
        for i, entry in enumerate(description["members"])
    ]
    if not sum(member.weight for member in members) > 0:
        raise ValueError("it has no member with a positive fusion weight")
    classes = len(description["classes"])
    if any(member.config.get("num_class", classes) != classes for member in members):
        raise ValueError(f"its {classes} class names do not fit its models")
    if not 0 < description["temperature"] < math.inf:
        raise ValueError(f"its temperature is {description['temperature']}")
    if description["frame_rate"] is not None and not 0 < description["frame_rate"] < math.inf:
        raise ValueError(f"its frame rate is {description['frame_rate']}")
    posture = Posture(**description["posture"]) if description["posture"] else None
    if posture and (len(posture.heights) != layout.num_joints or posture.up not in (None, 0, 1, 2)):
        raise ValueError("its posture does not fit its layout")
    counters = description["progress"]
    return Checkpoint(
        layout,
        preprocessing,
        description["classes"],
        description["typical_frames"],
        members,
        Progress(counters, _group(tensors, "progress.")) if counters else None,
        description["run_id"],
        description["long_frames"],
        description["temperature"],
        posture,
        description["frame_rate"],
        dict(description["reading"]),
        framing,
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
    entry: dict[str, Any],
    layout: Layout,
    frames: int | None,
    state: dict[str, Tensor],
    calibration: dict[str, Tensor],
) -> Member:
    """With `frames`, its model gives a class for each of that many."""
    spec = get_model_spec(entry["architecture"])
    # The graph is never a string from the file, which a constructor might import.
    config = {key: value for key, value in dict(entry["config"]).items() if key != "graph"}
    graph = state.pop(_ADJACENCY).numpy() if spec.built_in and _ADJACENCY in state else layout
    if spec.fewest_weights(config, layout) > sum(tensor.numel() for tensor in state.values()):
        raise ValueError("it describes a larger model than it holds")
    with torch.random.fork_rng(devices=[]):
        model = spec.rebuild(config, graph)
        if frames:
            add_frame_head(model, frames)
    model.load_state_dict(state)
    prototypes = Prototypes(**{key: it.numpy() for key, it in calibration.items()}) if calibration else None
    weight = float(entry["weight"])
    return Member(entry["name"], model.eval(), entry["streams"], weight, spec.name, prototypes, config)
