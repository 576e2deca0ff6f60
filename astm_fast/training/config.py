"""From YAML, flags and keyword arguments to `Settings`."""

import difflib
import math
import numbers
import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

import yaml

from astm_fast.layouts import get_layout
from astm_fast.models.registry import as_stored, get_model_spec
from astm_fast.training.recipes import OPTIMIZERS, RECIPES
from astm_fast.training.settings import ModelOptions, Settings

_TYPES = get_type_hints(Settings)
# YAML takes this for text unless it has both a point and a sign.
_EXPONENT_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+")


def resolve_settings(given: Mapping[str, Any], inherited: Mapping[str, Any] | None = None) -> Settings:
    """The defaults, then the recipe, then what is `inherited` from `init`, then what the user has `given`."""
    given = checked(given)
    recipe = given.get("recipe", "default")
    if recipe not in RECIPES:
        raise ValueError(f"unknown recipe {recipe!r}; expected one of {', '.join(RECIPES)}")
    chosen = merged(checked(inherited or {}), given)
    model = get_model_spec(chosen.get("model", Settings.model))
    defaults: dict[str, Any] = {"optimizer": Settings.optimizer} | RECIPES[recipe]
    if model.streams:
        defaults["streams"] = model.streams
    if "preset" in defaults and defaults["preset"] not in model.presets:
        del defaults["preset"]
    if chosen.get("optimizer", defaults["optimizer"]) != defaults["optimizer"]:
        defaults |= OPTIMIZERS[chosen["optimizer"]]
    if chosen.get("loss") == "custom":
        defaults["label_smoothing"] = 0.0
    companions = map(get_model_spec, Settings(companions=chosen.get("companions")).companion_models())
    if chosen.get("loss") == "custom" or not all(spec.built_in for spec in (model, *companions)):
        # A graph would repeat whatever the user's Python code happened to do in one step.
        defaults["cuda_graph"] = False
    return Settings(**defaults | chosen)


def merged(earlier: Mapping[str, Any], later: Mapping[str, Any]) -> dict[str, Any]:
    """`later` settings on top of `earlier` ones. Each of the model's arguments counts as a setting."""
    later_arguments = later.get("model_args", {})
    short_forms = ModelOptions.__annotations__.keys()
    values = {key: value for key, value in earlier.items() if key not in short_forms & later_arguments.keys()}
    values |= later
    if "model_args" in earlier:
        kept = {
            key: value
            for key, value in earlier["model_args"].items()
            if key not in short_forms & later.keys()
        }
        values["model_args"] = kept | later_arguments
    return values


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
    """Known keys with values of their types. A None counts as not given.

    The key `model_args.NAME` stands for one entry of `model_args`.
    """
    values: dict[str, Any] = {}
    for name, value in given.items():
        key, dot, argument = str(name).strip().partition(".")
        key = key.lower().replace("-", "_")
        if key == "model_args" and (dot or value is not None):
            arguments = {argument: _parsed(name, value)} if dot else _parsed(name, value)
            values[key] = values.get(key, {}) | as_stored(_with_numbers(_convert(key, arguments)))
            continue
        if dot or key not in _TYPES:
            raise ValueError(f"unknown setting {name!r}; did you mean {_nearest(key)!r}?")
        if value is not None:
            values[key] = _convert(key, _normalised(key, value))
    return values


def _parsed(name: str, value: Any) -> Any:
    """A flag's text as the YAML value that it spells."""
    try:
        return yaml.safe_load(value) if isinstance(value, str) else value
    except yaml.YAMLError:
        raise ValueError(
            f"{name} must be a YAML value, such as 4, [8, 16] or {{heads: 4}}: {value!r}"
        ) from None


def _with_numbers(value: Any) -> Any:
    """`value` with each text such as "1e-3" in it as a number."""
    if isinstance(value, dict):
        return {key: _with_numbers(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_with_numbers(item) for item in value]
    return float(value) if isinstance(value, str) and _EXPONENT_NUMBER.fullmatch(value) else value


def _nearest(key: str) -> str:
    known_as = {"lr": "learning_rate", "base_lr": "learning_rate", "wd": "weight_decay", "step": "drops"}
    return known_as.get(key) or difflib.get_close_matches(key, _TYPES, n=1, cutoff=0)[0]


def _normalised(key: str, value: Any) -> Any:
    """Paths become absolute, so that a run resumes from any folder."""
    if key in ("streams", "companions") and isinstance(value, list | tuple):
        return ",".join(map(str, value))
    if key == "layout" and not isinstance(value, str | os.PathLike):
        return yaml.safe_load(yaml.safe_dump(get_layout(value).to_dict()))
    path_keys = "init", "annotations", "ignore", "layout", "pose_model"
    is_path = key in path_keys and isinstance(value, str | os.PathLike)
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
        return "a list of whole numbers" if get_args(kind)[0] is int else "a list of numbers"
    names = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
    return names.get(kind, "a mapping")
