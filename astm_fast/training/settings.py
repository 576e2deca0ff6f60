"""Every setting of a run, with its default and its range."""

from dataclasses import asdict, dataclass, fields, replace
from typing import Any, Literal

import yaml

from astm_fast.data import ReadOptions
from astm_fast.data.pipeline.augmentation import Augmentation
from astm_fast.data.pipeline.preprocessing import Preprocessing
from astm_fast.models import DEFAULT_MODEL
from astm_fast.training.recipes import OPTIMIZERS
from astm_fast.video import PoseOptions

NO_COMPANIONS = "none"


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """Short forms of common `model_args`. None leaves one at the preset's value."""

    widths: tuple[int, ...] | None = None
    depth: int | None = None
    reduction: int | None = None
    segments: int | None = None
    graph_parts: str | None = None
    graph_fusion: str | None = None
    asgm_blocks: int | None = None
    temporal: str | None = None
    pooling: str | None = None
    temporal_kernel: int | None = None
    fusion: str | None = None
    channel_attention: bool | None = None
    drop_out: float | None = None


@dataclass(frozen=True, kw_only=True)
class Settings(ModelOptions, Augmentation):
    """What is asked of a run, as one flat list of keys. docs/training.md describes each.

    Where `preset`, `streams`, `companions`, `frames`, `epochs`, `batch_size`, `validation`, `mirror`,
    `noise` or `hide_joints` is None, a `Plan` decides it from the data. `window` and `background_weight`
    concern uncut recordings.
    """

    model: str = DEFAULT_MODEL
    model_args: dict | None = None
    preset: str | None = None
    streams: str | None = None
    ensemble: int = 1
    companions: str | None = None
    fusion_weights: Literal["paper", "fitted"] | tuple[float, ...] = "paper"
    init: str | None = None

    layout: str | dict | None = None
    joints: str | None = None
    protocol: str | None = None
    group: str | None = None
    annotations: str | None = None
    tier: str | None = None
    ignore: str | None = None
    scored: bool | None = None
    fps: float | None = None
    format: str | None = None
    skip_bad: bool = False
    validation: float | None = None
    folds: int | Literal["group"] | None = None
    pool_splits: bool = False
    split_seed: int = 0

    estimator: str | None = None
    pose_model: str | None = None
    max_people: int | None = None

    frames: int | None = None
    window: int | None = None
    num_person: int | None = None
    repair: str = Preprocessing.repair
    dims: int | None = None
    picture: tuple[int, ...] | None = None
    smoothing: bool = Preprocessing.smoothing
    crop: float = Preprocessing.crop
    multi_crop: float = Preprocessing.multi_crop
    mirror: float | None = None  # type: ignore[assignment]
    noise: float | None = None  # type: ignore[assignment]
    hide_joints: float | None = None  # type: ignore[assignment]

    recipe: str = "default"
    epochs: int | None = None
    batch_size: int | None = None
    optimizer: Literal["sgd", "adamw", "custom"] = "adamw"
    learning_rate: float = OPTIMIZERS["adamw"]["learning_rate"]
    momentum: float = 0.9
    weight_decay: float = OPTIMIZERS["adamw"]["weight_decay"]
    schedule: Literal["cosine", "step"] = "cosine"
    warmup: float = 0.08
    drops: tuple[float, ...] = (0.5, 0.75)
    weight_decay_growth: float = 1.0
    loss: Literal["cross_entropy", "custom"] = "cross_entropy"
    label_smoothing: float = 0.1
    balanced: bool = False
    background_weight: float = 1.0
    seed: int = 0

    device: str = "auto"
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    cuda_graph: bool = True
    sync_norms: bool = True
    checkpoint_minutes: float = 10.0

    def __post_init__(self) -> None:
        Augmentation(**self.part(Augmentation))  # checks its own fields
        for keys, rule, holds in _RULES:
            for key in keys.split():
                value = getattr(self, key)
                if value is not None and not all(map(holds, value if isinstance(value, tuple) else [value])):
                    raise ValueError(f"{key} must be {rule}, not {value!r}")
        if self.optimizer == "custom":
            for key, neutral in OPTIMIZERS["custom"].items():
                if getattr(self, key) != neutral:
                    raise ValueError(f"{key} does not apply to an optimizer of your own; set it in there")
        if self.pool_splits and not self.folds:
            raise ValueError("pool_splits says which clips the folds divide, so it needs --folds")
        if self.loss == "custom" and self.label_smoothing:
            raise ValueError("label_smoothing does not apply to a loss of your own; set it in there")
        if twice := sorted(self.part(ModelOptions).keys() & (self.model_args or {}).keys()):
            raise ValueError(f"{twice[0]} is given both as a setting and in model_args")
        if self.weight_decay_growth != 1 and self.schedule != "step":
            raise ValueError(
                "weight_decay_growth acts at the drops of `schedule: step`; set it to 1 for cosine"
            )

    def part(self, kind: type) -> dict[str, Any]:
        """The settings that are fields of the dataclass `kind`, without those left at None."""
        # As a setting, `scored` tells how to read the files, and not what the model takes.
        names = [f.name for f in fields(kind) if (kind, f.name) != (Preprocessing, "scored")]
        return {name: value for name in names if (value := getattr(self, name, None)) is not None}

    def model_arguments(self) -> dict[str, Any]:
        """`model_args` with its short forms."""
        return self.part(ModelOptions) | (self.model_args or {})

    def companion_models(self) -> list[str]:
        """The names in `companions`."""
        names = [name.strip() for name in (self.companions or "").split(",")]
        return [name for name in dict.fromkeys(names) if name not in ("", NO_COMPANIONS)]

    def read_options(self) -> ReadOptions:
        return replace(ReadOptions(**self.part(ReadOptions)), seed=self.split_seed)

    def pose_options(self) -> PoseOptions:
        return PoseOptions(**self.part(PoseOptions))

    def to_yaml(self) -> str:
        values = asdict(self)
        ordered = {key: values[key] for key in Settings.__annotations__} | values
        return yaml.safe_dump(ordered, sort_keys=False, default_flow_style=None, allow_unicode=True)


_RULES = (
    ("max_people ensemble epochs batch_size frames window num_person", "above 0", lambda x: x > 0),
    ("learning_rate weight_decay_growth background_weight fps", "above 0", lambda x: x > 0),
    ("weight_decay checkpoint_minutes", "0 or more", lambda x: x >= 0),
    ("folds", "2 or more, or group", lambda x: x == "group" or x >= 2),
    ("seed split_seed", "from 0 to 2**32 - 1", lambda x: 0 <= x < 2**32),
    ("validation momentum label_smoothing drop_out", "at least 0 and below 1", lambda x: 0 <= x < 1),
    ("warmup drops", "given as a share of the whole run, at least 0 and below 1", lambda x: 0 <= x < 1),
)
# These say where and how a run is computed, so they may change when it resumes.
MACHINE_KEYS = ("device", "cuda_graph", "checkpoint_minutes")
