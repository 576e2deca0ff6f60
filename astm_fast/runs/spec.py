"""All that describes a trained run, but for its models' weights."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, asdict, dataclass, field
from typing import Any

import numpy as np

from astm_fast import __version__
from astm_fast.data.classes import is_unknown
from astm_fast.data.pipeline.preprocessing import Preprocessing
from astm_fast.layouts import Layout
from astm_fast.runs.clip_task import ClipTask
from astm_fast.runs.familiarity import Likeness, Posture
from astm_fast.runs.frame_task import FrameTask, Framing
from astm_fast.runs.prototypes import Prototypes
from astm_fast.runs.tasks import Task

# Of the description, which checkpoints and exports share.
FORMAT_VERSION = 4
# What each format added to the description, with the value that it has for the earlier ones.
_ADDED: dict[int, dict[str, Any]] = {
    2: {"run_id": None, "long_frames": 0, "temperature": 1.0, "posture": None},
    3: {"frame_rate": None, "reading": {}, "framing": None},
}
# What a description need not state, with the value that it then has.
_OPTIONAL: dict[str, Any] = {"likeness": (), "added": (), "rejects": False}
PROTOTYPES = "prototypes."


@dataclass
class MemberSpec:
    """One model of a run.

    Attributes:
        streams: its input.
        weight: its weight in the mean of the members' logits.
        architecture: the name under which it is registered.
        prototypes: where its embeddings of the training clips lie, once the run is calibrated.
        arguments: what its constructor was given.
    """

    name: str
    streams: str
    weight: float
    architecture: str
    prototypes: Prototypes | None = None
    arguments: dict[str, Any] = field(default_factory=dict)

    @property
    def config(self) -> dict[str, Any]:
        """The arguments that build this model again, with the run's layout as its graph."""
        return self.arguments


@dataclass
class RunSpec:
    """The description of a trained model or ensemble.

    Attributes:
        classes: in the order of the models' logits. A run of recordings ends with the background.
        typical_frames, long_frames: the median and the 99th percentile of the lengths of its training clips,
            or of the actions in its recordings.
        run_id: ties it to the folder that lists those clips.
        temperature, posture, likeness: from calibration, as the members' `prototypes`. Without, every clip
            is known.
        frame_rate: that of the training data, if it states one.
        reading: the decisions with which the training files were read.
        framing: the rules of a run that learnt from recordings.
        added: the classes that came after training. They are the last of each member's prototypes.
        rejects: a class named "unknown" is what to reject, and no action. Up to format 3 it was one.
    """

    layout: Layout
    preprocessing: Preprocessing
    classes: Sequence[str]
    typical_frames: int
    members: Sequence[MemberSpec]
    _: KW_ONLY
    run_id: str | None = None
    long_frames: int = 0
    temperature: float = 1.0
    posture: Posture | None = None
    frame_rate: float | None = None
    reading: dict[str, Any] = field(default_factory=dict)
    framing: Framing | None = None
    likeness: Likeness = field(default_factory=Likeness)
    added: Sequence[str] = ()
    rejects: bool = True

    @property
    def rejected_columns(self) -> list[int]:
        """The places, among the `classes` and then the `added` ones, of those that stand for "unknown"."""
        names = (*self.classes, *self.added) if self.rejects and not self.framing else ()
        return [column for column, name in enumerate(names) if is_unknown(name)]

    @property
    def outputs(self) -> list[str]:
        """The classes of the run's own probabilities, in their order."""
        rejected = self.rejected_columns
        return [name for column, name in enumerate((*self.classes, *self.added)) if column not in rejected]

    @property
    def has_phases(self) -> bool:
        """Whether its models give several logits for each action in a frame; see `Framing`."""
        return bool(self.framing and self.framing.durations)

    @property
    def task(self) -> Task:
        """How its scores become answers: for whole clips, or for each frame."""
        shared = self.layout, self.preprocessing, self.typical_frames, self.frame_rate, self.posture
        if self.framing:
            return FrameTask(list(self.classes[:-1]), *shared, self.framing)
        return ClipTask(self.outputs, *shared)

    def mean(self, values: Sequence[Any]) -> Any:
        """The weighted mean of an array or a tensor from each member, in their order."""
        total = sum(member.weight for member in self.members)
        return sum(own * (member.weight / total) for own, member in zip(values, self.members, strict=True))

    def fuse(self, logits: Sequence[Any]) -> Any:
        """The run's calibrated logits (N, classes), from each member's logits (N, classes) in their order."""
        return self.mean(logits) / self.temperature


def encode_spec(spec: RunSpec) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """What a file holds of it: a description for JSON, and arrays by name."""
    description = {
        "format_version": FORMAT_VERSION,
        "written_by": __version__,
        "layout": spec.layout.to_dict(),
        "preprocessing": spec.preprocessing.to_dict(),
        "classes": list(spec.classes),
        "typical_frames": int(spec.typical_frames),
        "long_frames": int(spec.long_frames),
        "temperature": float(spec.temperature),
        "posture": spec.posture.to_dict() if spec.posture else None,
        "frame_rate": float(spec.frame_rate) if spec.frame_rate else None,
        "reading": spec.reading,
        "framing": asdict(spec.framing) if spec.framing else None,
        "likeness": list(spec.likeness),
        "added": list(spec.added),
        "rejects": spec.rejects,
        "members": [
            {
                "name": member.name,
                "architecture": member.architecture,
                "config": member.config,
                "streams": member.streams,
                "weight": float(member.weight),
            }
            for member in spec.members
        ],
        "run_id": spec.run_id,
    }
    arrays = {
        f"{PROTOTYPES}{i}.{key}": array
        for i, member in enumerate(spec.members)
        if member.prototypes
        for key, array in vars(member.prototypes).items()
    }
    return description, arrays


def decode_spec(description: dict[str, Any], arrays: Mapping[str, np.ndarray]) -> RunSpec:
    """Undo `encode_spec`, of this or any earlier format."""
    if (version := description["format_version"]) > FORMAT_VERSION:
        raise ValueError(f"its format version is {version}; upgrade astm-fast")
    for later in range(version + 1, FORMAT_VERSION + 1):
        description = description | _ADDED.get(later, {})
    description = _OPTIONAL | description
    layout = Layout.from_dict(description["layout"])
    spec = RunSpec(
        layout,
        Preprocessing.from_dict(description["preprocessing"]),
        description["classes"],
        description["typical_frames"],
        [
            _member(entry, under(arrays, f"{PROTOTYPES}{i}."))
            for i, entry in enumerate(description["members"])
        ],
        posture=Posture.from_dict(description["posture"], layout) if description["posture"] else None,
        reading=dict(description["reading"]),
        framing=Framing(**description["framing"]) if description["framing"] else None,
        likeness=Likeness(*description["likeness"]),
        added=tuple(description["added"]),
        rejects=bool(description["rejects"]),
        **{key: description[key] for key in ("run_id", "long_frames", "temperature", "frame_rate")},
    )
    _check(spec)
    return spec


def under(named: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """The entries whose names begin with `prefix`, by the rest of their names."""
    return {key.removeprefix(prefix): value for key, value in named.items() if key.startswith(prefix)}


def _member(entry: dict[str, Any], prototypes: dict[str, np.ndarray]) -> MemberSpec:
    # The graph is never a string from the file, which a constructor might import.
    arguments = {key: value for key, value in dict(entry["config"]).items() if key != "graph"}
    fitted = Prototypes.from_arrays(prototypes) if prototypes else None
    weight = float(entry["weight"])
    return MemberSpec(entry["name"], entry["streams"], weight, entry["architecture"], fitted, arguments)


def _check(spec: RunSpec) -> None:
    classes = len(spec.classes)
    if not sum(member.weight for member in spec.members) > 0:
        raise ValueError("it has no member with a positive fusion weight")
    if any(member.arguments.get("num_class", classes) != classes for member in spec.members):
        raise ValueError(f"its {classes} class names do not fit its models")
    if spec.framing and len(spec.framing.durations) not in (0, classes - 1):
        raise ValueError("its actions' durations do not fit its classes")
    if not 0 < spec.likeness.limit < spec.likeness.typical:
        raise ValueError(f"its limit for known clips is {spec.likeness}")
    fitted = [len(member.prototypes.scales) if member.prototypes else 0 for member in spec.members]
    if spec.added and min(fitted) <= len(spec.added):
        raise ValueError("its added classes do not fit its prototypes")
    if not 0 < spec.temperature < math.inf:
        raise ValueError(f"its temperature is {spec.temperature}")
    if spec.frame_rate is not None and not 0 < spec.frame_rate < math.inf:
        raise ValueError(f"its frame rate is {spec.frame_rate}")
