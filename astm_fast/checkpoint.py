"""A run with its PyTorch models, and its file: all that prediction needs and, until the run ends, all that
resuming needs. Being one file, it is replaced in one step and can never be half old and half new.
"""

import json
import os
import warnings
import zlib
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from astm_fast.files import write_atomically
from astm_fast.layouts import Layout
from astm_fast.models import DEFAULT_MODEL, Model
from astm_fast.models.frame_head import add_frame_head
from astm_fast.models.registry import get_model_spec
from astm_fast.runs.spec import PROTOTYPES, MemberSpec, RunSpec, decode_spec, encode_spec, under
from astm_fast.runs.storage import CHECKPOINT_FILE, DAMAGED, METADATA_KEY, opened, run_file

_ADJACENCY = "adjacency"


@dataclass
class Member(MemberSpec):
    """One `model` of a run, with its description."""

    weight: float = 1.0
    architecture: str = DEFAULT_MODEL
    model: nn.Module = field(kw_only=True)

    @property
    def config(self) -> dict[str, Any]:
        """One of our models knows its own arguments."""
        return get_model_spec(self.architecture).stored_arguments(self.model, self.arguments)


@dataclass
class Progress:
    """The training state of an unfinished run, as it is stored: counters for JSON, and named tensors."""

    counters: dict[str, Any]
    tensors: dict[str, Tensor] = field(default_factory=dict)


@dataclass
class Checkpoint(RunSpec):
    """A run's description with its members' models and, until it has finished, its `progress`."""

    members: list[Member]
    progress: Progress | None = None


def save_checkpoint(checkpoint: Checkpoint, run_or_file: str | os.PathLike[str]) -> Path:
    """Write a checkpoint in the current format, and return its file.

    Args:
        checkpoint: as `load_checkpoint` gave it, changed or not.
        run_or_file: a `.safetensors` file, or a run's folder, which is created if need be.

    Example:
        >>> from astm_fast.training import load_checkpoint
        >>> save_checkpoint(load_checkpoint("run"), "copy.safetensors").name
        'copy.safetensors'
    """
    path = Path(run_or_file)
    if path.suffix != ".safetensors" or path.is_dir():
        path /= CHECKPOINT_FILE
    path.parent.mkdir(parents=True, exist_ok=True)
    description, tensors = encode_checkpoint(checkpoint)
    write_atomically(path, safetensors.torch.save(tensors, {METADATA_KEY: json.dumps(description)}))
    return path


def load_checkpoint(run_or_file: str | os.PathLike[str], *, resuming: bool = False) -> Checkpoint:
    """Open a checkpoint of any format. The models come on the CPU, in eval mode.

    Each must be registered by now: nothing that the file names is imported.

    Args:
        run_or_file: a run's folder, or a checkpoint file.
        resuming: give no warning if the run is unfinished.

    Returns:
        A `Checkpoint`: what `load_spec` gives, in which each of the `members` also has its `model`.

    Raises:
        ValueError: there is no such run, it is damaged or an export, or its model is not registered.

    Example:
        >>> member = load_checkpoint("run").members[0]
        >>> type(member.model).__name__, member.config["widths"]
        ('ASTMNet', [16, 16])
    """
    with opened(run_or_file, "pt") as (file, description):
        if "programs" in description:
            raise ValueError("it can only predict; name the run that it was exported from")
        checkpoint = decode_checkpoint(description, {key: file.get_tensor(key) for key in list(file.keys())})
    if checkpoint.progress and not resuming:
        message = f"{run_file(run_or_file)} is from an unfinished run; `train --resume` continues it"
        warnings.warn(message, stacklevel=2)
    return checkpoint


def encode_checkpoint(checkpoint: Checkpoint) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """What the file holds: a description for JSON, and tensors by name."""
    description, arrays = encode_spec(checkpoint)
    progress = checkpoint.progress
    groups = {f"members.{i}": member.model.state_dict() for i, member in enumerate(checkpoint.members)}
    for i, member in enumerate(checkpoint.members):
        if _has_own_graph(member, checkpoint.layout):
            groups[f"members.{i}"][_ADJACENCY] = torch.tensor(member.model.adjacency)
    groups["progress"] = progress.tensors if progress else {}
    # Each is a copy, because safetensors refuses tied weights.
    tensors = {
        f"{group}.{key}": tensor.detach().to("cpu", copy=True).contiguous()
        for group, state in groups.items()
        for key, tensor in state.items()
    } | {key: torch.tensor(array).contiguous() for key, array in arrays.items()}
    return description | {"progress": progress and progress.counters, "checksum": _checksum(tensors)}, tensors


def decode_checkpoint(description: dict[str, Any], tensors: dict[str, Tensor]) -> Checkpoint:
    """Undo `encode_checkpoint`, of this or any earlier format."""
    arrays = {key: tensor.numpy() for key, tensor in tensors.items() if key.startswith(PROTOTYPES)}
    spec = decode_spec(description, arrays)
    _require_undamaged(description, tensors)
    members = [_build(member, spec, under(tensors, f"members.{i}.")) for i, member in enumerate(spec.members)]
    counters = description["progress"]
    progress = Progress(counters, under(tensors, "progress.")) if counters else None
    return Checkpoint(**vars(replace(spec, members=members)), progress=progress)


def _has_own_graph(member: Member, layout: Layout) -> bool:
    """Whether one of our models got its graph from a class, or as an array."""
    built_in = get_model_spec(member.architecture).built_in
    return built_in and isinstance(member.model, Model) and member.model.layout != layout


def _checksum(tensors: dict[str, Tensor]) -> int:
    checksum = 0
    for key in sorted(tensors):
        checksum = zlib.crc32(tensors[key].reshape(-1).view(torch.uint8).numpy().data, checksum)
    return checksum


def _require_undamaged(description: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    """Format 1 has no checksum, but an interrupted copy leaves zeros where training never does."""
    if description["format_version"] == 1:
        for key, tensor in tensors.items():
            if key.startswith("members.") and key.endswith("head.weight") and not tensor.any():
                raise ValueError(f"{key} holds only zeros; {DAMAGED}")
    elif description["checksum"] != _checksum(tensors):
        raise ValueError(f"its weights do not match their checksum; {DAMAGED}")


def _build(member: MemberSpec, run: RunSpec, state: dict[str, Tensor]) -> Member:
    kind = get_model_spec(member.architecture)
    graph = state.pop(_ADJACENCY).numpy() if kind.built_in and _ADJACENCY in state else run.layout
    if kind.fewest_weights(member.arguments, run.layout) > sum(tensor.numel() for tensor in state.values()):
        raise ValueError("it describes a larger model than it holds")
    with torch.random.fork_rng(devices=[]):
        model = kind.rebuild(member.arguments, graph)
        if run.framing:
            add_frame_head(model, run.preprocessing.frames, run.framing.phases)
    model.load_state_dict(state)
    return Member(**vars(replace(member, architecture=kind.name)), model=model.eval())
