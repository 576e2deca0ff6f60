"""Every setting of a run, and how they are read from YAML, flags and keyword arguments."""

import difflib
import math
import numbers
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

import yaml

from astm_fast.data.pipeline.augmentation import Augmentation
from astm_fast.data.pipeline.preprocessing import Preprocessing
from astm_fast.layouts import get_layout
from astm_fast.training.recipes import OPTIMIZERS, OWN_STREAMS, RECIPES


@dataclass(frozen=True, kw_only=True)
class ModelOptions:
    """Arguments of the model's constructor. None leaves one at the preset's value."""

    widths: tuple[int, ...] | None = None
    depth: int | None = None
    reduction: int | None = None
    segments: int | None = None
    graph_parts: str | None = None
    graph_fusion: str | None = None
    asgm_blocks: int | None = None
    temporal: str | None = None
    temporal_kernel: int | None = None
    fusion: str | None = None
    channel_attention: bool | None = None
    drop_out: float | None = None


@dataclass(frozen=True, kw_only=True)
class Settings(ModelOptions, Augmentation):
    """All that decides a run, as one flat list of keys. docs/training.md describes each.

    Where `preset`, `streams`, `frames`, `epochs`, `batch_size`, `validation` or `mirror` is None,
    `training.plan` chooses it from the data.
    """

    model: str = "astmnet"
    preset: str | None = None
    streams: str | None = None
    ensemble: int = 1
    fusion_weights: Literal["paper", "fitted"] | tuple[float, ...] = "paper"
    init: str | None = None

    layout: str | dict | None = None
    protocol: str | None = None
    group: str | None = None
    ignore: str | None = None
    scored: bool | None = None
    skip_bad: bool = False
    validation: float | None = None
    split_seed: int = 0

    frames: int | None = None
    num_person: int | None = None
    repair: str = Preprocessing.repair
    smoothing: bool = Preprocessing.smoothing
    crop: float = Preprocessing.crop
    multi_crop: float = Preprocessing.multi_crop
    mirror: float | None = None  # type: ignore[assignment]

    recipe: str = "default"
    epochs: int | None = None
    batch_size: int | None = None
    optimizer: Literal["sgd", "adamw"] = "adamw"
    learning_rate: float = OPTIMIZERS["adamw"]["learning_rate"]
    momentum: float = 0.9
    weight_decay: float = OPTIMIZERS["adamw"]["weight_decay"]
    schedule: Literal["cosine", "step"] = "cosine"
    warmup: float = 0.08
    drops: tuple[float, ...] = (0.5, 0.75)
    weight_decay_growth: float = 1.0
    label_smoothing: float = 0.1
    balanced: bool = False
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
        if self.weight_decay_growth != 1 and self.schedule != "step":
            raise ValueError(
                "weight_decay_growth acts at the drops of `schedule: step`; set it to 1 for cosine"
            )

    def part(self, kind: type) -> dict[str, Any]:
        """The settings that are fields of the dataclass `kind`, without those left at None."""
        return {f.name: value for f in fields(kind) if (value := getattr(self, f.name, None)) is not None}

    def to_yaml(self) -> str:
        values = asdict(self)
        ordered = {key: values[key] for key in Settings.__annotations__} | values
        return yaml.safe_dump(ordered, sort_keys=False, default_flow_style=None, allow_unicode=True)


_RULES = (
    ("ensemble epochs batch_size frames num_person", "above 0", lambda x: x > 0),
    ("learning_rate weight_decay_growth", "above 0", lambda x: x > 0),
    ("weight_decay checkpoint_minutes", "0 or more", lambda x: x >= 0),
    ("seed split_seed", "from 0 to 2**32 - 1", lambda x: 0 <= x < 2**32),
    ("validation momentum label_smoothing drop_out", "at least 0 and below 1", lambda x: 0 <= x < 1),
    ("warmup drops", "given as a share of the whole run, at least 0 and below 1", lambda x: 0 <= x < 1),
)
_TYPES = get_type_hints(Settings)
# These say where and how a run is computed, so they may change when it resumes.
MACHINE_KEYS = ("device", "cuda_graph", "checkpoint_minutes")


def resolve_settings(given: Mapping[str, Any], inherited: Mapping[str, Any] | None = None) -> Settings:
    """The defaults, then the recipe, then what is `inherited` from `init`, then what the user has `given`."""
    given = checked(given)
    recipe = given.get("recipe", "default")
    if recipe not in RECIPES:
        raise ValueError(f"unknown recipe {recipe!r}; expected one of {', '.join(RECIPES)}")
    values: dict[str, Any] = {"optimizer": Settings.optimizer} | RECIPES[recipe]
    if given.get("model") in OWN_STREAMS:
        values["streams"] = OWN_STREAMS[given["model"]]
    if given.get("optimizer", values["optimizer"]) != values["optimizer"]:
        values |= OPTIMIZERS[given["optimizer"]]
    values |= checked(inherited or {}) | given
    return Settings(**values)


def read_config(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The settings in a YAML file. A path in it is relative to the working folder, as a flag's is."""
    try:
        content = yaml.safe_load(Path(path).read_bytes())
        if not isinstance(content, dict | None):
            raise ValueError("expected lines of `key: value`")
        return checked(content or {})
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        raise ValueError(f"{path}: {' '.join(str(error).split())}") from None


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """The settings in `key=value` strings."""
    pairs = [assignment.partition("=") for assignment in assignments]
    for key, equals, _ in pairs:
        if not equals:
            raise ValueError(f"expected KEY=VALUE, not {key!r}")
    return checked({key: value for key, _, value in pairs})


def checked(given: Mapping[str, Any]) -> dict[str, Any]:
    """Known keys with values of their types. A None counts as not given."""
    values = {}
    for name, value in given.items():
        key = str(name).strip().lower().replace("-", "_")
        if key not in _TYPES:
            raise ValueError(f"unknown setting {name!r}; did you mean {_nearest(key)!r}?")
        if value is not None:
            values[key] = _convert(key, _normalised(key, value))
    return values


def _nearest(key: str) -> str:
    known_as = {"lr": "learning_rate", "base_lr": "learning_rate", "wd": "weight_decay", "step": "drops"}
    return known_as.get(key) or difflib.get_close_matches(key, _TYPES, n=1, cutoff=0)[0]


def _normalised(key: str, value: Any) -> Any:
    """Paths become absolute, so that a run resumes from any folder."""
    if key == "streams" and isinstance(value, list | tuple):
        return ",".join(map(str, value))
    if key == "layout" and not isinstance(value, str | os.PathLike):
        return yaml.safe_load(yaml.safe_dump(get_layout(value).to_dict()))
    is_path = key in ("init", "ignore", "layout") and isinstance(value, str | os.PathLike)
    if is_path and (key != "layout" or os.path.isfile(value)):
        return os.path.abspath(os.path.expanduser(value))
    return os.fspath(value) if is_path else value


def _convert(key: str, value: Any) -> Any:
    hint = _TYPES[key]
    union = get_origin(hint) in (Union, type(int | None))
    kinds = [kind for kind in (get_args(hint) if union else [hint]) if kind is not type(None)]
    for kind in kinds:
        with suppress(ValueError, TypeError, KeyError, OverflowError):
            return _as(kind, value)
    raise ValueError(f"{key} must be {' or '.join(map(_describe, kinds))}, not {value!r}")


def _as(kind: Any, value: Any) -> Any:
    """Text is accepted for every type: flags are text, and so is `1e-3` in YAML."""
    if get_origin(kind) is Literal:
        return {choice: choice for choice in get_args(kind)}[str(value).lower()]
    if get_origin(kind) is tuple:
        items = re.findall(r"[^\s,\[\]]+", str(value)) if isinstance(value, str | numbers.Real) else value
        return tuple(_as(get_args(kind)[0], item) for item in items)
    if kind is bool:
        return yaml.SafeLoader.bool_values[str(value).lower()]
    if kind is int:
        return int(str(value))
    if kind is float and math.isfinite(float(str(value))):
        return float(value)
    if kind is str and type(value) in (str, int):
        return str(value)
    if kind is dict and isinstance(value, dict):
        return value
    raise TypeError


def _describe(kind: Any) -> str:
    if get_origin(kind) is Literal:
        return " or ".join(get_args(kind))
    if get_origin(kind) is tuple:
        return f"a list of {'whole ' * (get_args(kind)[0] is int)}numbers"
    return {bool: "true or false", int: "a whole number", float: "a number", str: "text"}.get(
        kind, "a mapping"
    )
