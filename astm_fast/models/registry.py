"""Models by name. Ours and a user's own are registered, built and stored in the same way."""

import functools
import inspect
import itertools
import json
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib import metadata
from typing import Any, ClassVar, TypeVar, overload

from torch import nn

from astm_fast.bindings.streams import stream_channels
from astm_fast.layouts import Layout

# An installed package lists the modules that register its models in this group of entry points.
ENTRY_POINTS = "astm_fast.models"
# A constructor gets those of these that it names. With `**kwargs` it gets the first four in any case.
DATA_ARGUMENTS = ("num_class", "num_person", "in_channels", "graph", "num_point", "frames")

Arguments = dict[str, Any]
Constructor = TypeVar("Constructor", bound=Callable[..., nn.Module])


@dataclass(frozen=True)
class DataShape:
    """What the data decides about a model. A raw point is `dims` coordinates, then a score if `scored`."""

    layout: Layout
    num_class: int
    num_person: int
    frames: int
    dims: int
    scored: bool


@dataclass(frozen=True)
class ModelSpec:
    """All that training and checkpoints know of a registered model. The fields are `register_model`'s."""

    name: str
    constructor: Callable[..., nn.Module]
    presets: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    streams: str | None = None

    # Only of our own models do we know that a step is the same every time, and how to count its operations.
    built_in: ClassVar[bool] = False

    @property
    def member_model(self) -> str:
        """The name of the model that a run trains on each of its streams."""
        return self.name

    def takes(self, argument: str) -> bool:
        """Whether the constructor accepts a keyword argument of this name."""
        return argument in self._parameters or any(
            parameter.kind is parameter.VAR_KEYWORD for parameter in self._parameters.values()
        )

    def preset_arguments(self, preset: str | None) -> Arguments:
        if preset is None:
            return {}
        if preset not in self.presets:
            known = f"expected one of {', '.join(self.presets)}" if self.presets else "it has none at all"
            raise ValueError(f"{self.name} has no preset {preset!r}: {known}")
        return dict(self.presets[preset])

    def data_arguments(self, data: DataShape, streams: str) -> Arguments:
        """The arguments that make the model fit `data`, when its input is the stacked `streams`."""
        usual = {
            "num_class": data.num_class,
            "num_person": data.num_person,
            "in_channels": stream_channels(streams, data.dims, data.scored),
            "graph": data.layout,
        }
        on_request = {"num_point": data.layout.num_joints, "frames": data.frames}
        arguments = {key: value for key, value in usual.items() if self.takes(key)}
        return arguments | {key: value for key, value in on_request.items() if key in self._parameters}

    def build(self, arguments: Mapping[str, Any]) -> nn.Module:
        """A list is passed as a tuple where the constructor's default is one, since JSON has no tuples."""
        defaults = {name: parameter.default for name, parameter in self._parameters.items()}
        model = self.constructor(**_with_tuples_of(defaults, dict(arguments)))
        if not isinstance(model, nn.Module):
            raise ValueError(f"{self.name} must return an nn.Module, not {type(model).__name__}")
        return model

    def rebuild(self, stored: Mapping[str, Any], graph: Any) -> nn.Module:
        """The model that `stored_arguments` describe, with new weights."""
        return self.build({**stored, "graph": graph} if self.takes("graph") else stored)

    def missing_arguments(self, arguments: Mapping[str, Any]) -> list[str]:
        """Those that the constructor requires, and that `arguments` lacks."""
        return [
            name
            for name, parameter in self._parameters.items()
            if parameter.default is parameter.empty
            and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            and name not in arguments
        ]

    def stored_arguments(self, model: nn.Module, arguments: Mapping[str, Any]) -> Arguments:
        """What a checkpoint keeps to build `model` again: all its `arguments` but the graph.

        The constructor's defaults are kept too, so that editing one cannot change a trained model.
        """
        defaults = {name: own.default for name, own in self._parameters.items() if is_plain_data(own.default)}
        return {key: value for key, value in (defaults | dict(arguments)).items() if key != "graph"}

    def fewest_weights(self, arguments: Mapping[str, Any], layout: Layout) -> float:
        """A lower bound on the model's size, by which a forged checkpoint is refused before it is built."""
        return 0

    @functools.cached_property
    def _parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.constructor).parameters


_registry: dict[str, ModelSpec] = {}


@overload
def register_model(constructor: Constructor, /) -> Constructor: ...
@overload
def register_model(
    constructor: None = None,
    /,
    *,
    name: str | None = None,
    presets: Mapping[str, Mapping[str, Any]] | None = None,
    streams: str | None = None,
) -> Callable[[Constructor], Constructor]: ...
def register_model(
    constructor: Callable[..., nn.Module] | None = None,
    /,
    *,
    name: str | None = None,
    presets: Mapping[str, Mapping[str, Any]] | None = None,
    streams: str | None = None,
) -> Any:
    """A decorator that makes a model known to `create_model`, to `train` and to checkpoints.

    Args:
        constructor: a class or function that gives an `nn.Module` from clips (N, C, T, V, M) to logits
            (N, num_class). Training passes it the setting `model_args`, and those of `num_class`,
            `num_person` (M), `in_channels` (C), `graph` (the `Layout`), `num_point` (V) and `frames` (T)
            that it names.
        name: by default the constructor's own.
        presets: sets of arguments by name, for the setting `preset`.
        streams: the model's input, where the setting `streams` is not given.

    Example:
        >>> from astm_fast import train
        >>> @register_model(streams="joint")
        ... def linear(num_class, in_channels, frames, num_point, num_person):
        ...     inputs = in_channels * frames * num_point * num_person
        ...     return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(inputs, num_class))
        >>> train("clips", "linear_run", model="linear", epochs=1, quiet=True).settings().model
        'linear'
    """
    if constructor is None:
        return functools.partial(register_model, name=name, presets=presets, streams=streams)
    if not callable(constructor) or isinstance(constructor, nn.Module):
        raise TypeError("register_model takes a class or a function; give another name as name=...")
    add_model(ModelSpec(name or constructor.__name__, constructor, presets or {}, streams))
    return constructor


def add_model(spec: ModelSpec) -> None:
    """A module may register a name again, as a notebook's cell does when it is rerun."""
    if earlier := _registry.get(spec.name):
        if earlier.built_in:
            raise ValueError(f"{spec.name} is the name of a built-in model; choose another")
        old, new = earlier.constructor.__module__, spec.constructor.__module__
        if old != new:
            warnings.warn(f"the model {spec.name} of {new} replaces that of {old}", stacklevel=3)
    _registry[spec.name] = spec


def get_model_spec(name: str) -> ModelSpec:
    """The model that is registered as `name`. The name never decides what is imported."""
    if name not in _registry and name not in list_models():
        raise ValueError(
            f"unknown model {name!r}: expected one of {', '.join(_registry)}. For a model of your own, "
            "name the module that registers it with --import MODULE or, in Python, import it first"
        )
    return _registry[name]


def list_models() -> list[str]:
    """The names of all registered models, ours first.

    Example:
        >>> list_models()
        ['astmnet', 'stgcn', 'agcn', ...]
    """
    _import_entry_points()
    return list(_registry)


def create_model(name: str, preset: str | None = None, **arguments: Any) -> Any:
    """A new model, from clips (N, C, T, V, M) to logits (N, num_class).

    Args:
        name: one of `list_models()`.
        preset: one of the model's sets of arguments. Without it, our models have their papers' sizes.
        **arguments: for the constructor; they go on top of the preset's.

    Raises:
        ValueError: there is no such model or preset, or an argument is out of range.

    Example:
        >>> model = create_model("astmnet", "small", num_class=10, graph="coco17", in_channels=2)
        >>> model(torch.randn(4, 2, 16, 17, 2)).shape
        torch.Size([4, 10])
    """
    spec = get_model_spec(name)
    return spec.build(spec.preset_arguments(preset) | arguments)


def is_plain_data(value: Any) -> bool:
    """Whether JSON keeps `value`, apart from turning tuples into lists."""
    if type(value) in (list, tuple):  # a named tuple would lose its names
        return all(map(is_plain_data, value))
    if isinstance(value, dict):
        return all(isinstance(key, str) and is_plain_data(item) for key, item in value.items())
    return value is None or type(value) in (bool, int, float, str)


def as_stored(arguments: Mapping[str, Any]) -> Arguments:
    """`arguments` as they come back from a checkpoint, so that a model is built alike both times."""
    for key, value in arguments.items():
        if not is_plain_data({key: value}):
            raise ValueError(
                f"the model's argument {key} is {value!r}, which a checkpoint cannot hold; "
                "use numbers, text, true, false, or lists and mappings of those"
            )
    return json.loads(json.dumps(dict(arguments)))


def _with_tuples_of(pattern: Any, value: Any) -> Any:
    """`value`, with each list as a tuple where `pattern` has one. Items beyond its end follow its last."""
    if isinstance(value, dict) and isinstance(pattern, dict):
        return {key: _with_tuples_of(pattern.get(key), item) for key, item in value.items()}
    if not (isinstance(value, list) and isinstance(pattern, list | tuple)):
        return value
    patterns = itertools.chain(pattern, itertools.repeat(pattern[-1] if pattern else None))
    items = list(map(_with_tuples_of, patterns, value))
    return tuple(items) if isinstance(pattern, tuple) else items


@functools.cache
def _import_entry_points() -> None:
    for entry_point in metadata.entry_points(group=ENTRY_POINTS):
        try:
            entry_point.load()
        except Exception as error:  # one broken package must not hide the models of the others
            warnings.warn(f"cannot import the models of {entry_point.value}: {error!r}", stacklevel=2)
