"""Loads back ends, and registers primitives with PyTorch so that `torch.compile` keeps each as one call."""

import functools
import importlib
import inspect
import typing
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

import torch
from torch import Tensor

from astm_fast.backends.interface import Backend

P = ParamSpec("P")
R = TypeVar("R")

_LIBRARY = torch.library.Library("astm_fast", "FRAGMENT")
_SCHEMA_TYPES: dict[Any, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    list[Tensor]: "Tensor[]",
    int: "int",
    float: "float",
    bool: "bool",
    str: "str",
}
_UPDATED = {
    "norm_running_mean": "Tensor(a!)?",
    "norm_running_var": "Tensor(b!)?",
    "norm_steps": "Tensor(c!)?",
}


@functools.cache
def load_backend(name: str) -> Backend:
    """The module `astm_fast.backends.<name>`, whose functions are the primitives."""
    return cast(Backend, importlib.import_module(f"astm_fast.backends.{name}"))


@functools.cache
def _caller(name: str) -> Callable[[Callable[..., Any], tuple[Any, ...]], Any]:
    """How the back end runs a primitive's function: its own `run_primitive`, or a plain call."""
    backend = load_backend(name)
    return vars(backend).get("run_primitive", lambda function, args: function(backend, *args))


class ShapesOnly:
    """The back end that the compiler traces: it allocates and computes nothing."""

    def empty(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=device)

    def __getattr__(self, name: str) -> Callable[..., None]:
        return lambda *args: None


def _schema(function: Callable[..., Any], kinds: dict[str, Any], results: int) -> str:
    fields: dict[str, Any] = {}
    for name, kind in kinds.items():
        if hasattr(kind, "_fields"):
            fields |= {f"{name}_{field}": hint for field, hint in typing.get_type_hints(kind).items()}
        else:
            fields[name] = kind
    arguments = ", ".join(
        f"{_UPDATED.get(name, _SCHEMA_TYPES[kind])} {name}" for name, kind in fields.items()
    )
    return f"{function.__name__}(str backend, {arguments}) -> ({', '.join(['Tensor'] * results)})"


def primitive(function: Callable[Concatenate[Backend, P], R]) -> Callable[Concatenate[str, P], R]:
    """Make `function` take its back end by name, and an operator of it for compiled code.

    An operator knows neither named tuples nor absent results. It takes the tuples field by field, and
    returns a 0-dimensional tensor for `None`. Eager calls bypass it.
    """
    hints = typing.get_type_hints(function)
    kinds = {name: hints[name] for name in list(inspect.signature(function).parameters)[1:]}
    results = len(typing.get_args(hints["return"])) or 1

    def run(backend: Any, flat: Sequence[Any]) -> Any:
        values = iter(flat)
        args = [
            kind(*(next(values) for _ in kind._fields)) if hasattr(kind, "_fields") else next(values)
            for kind in kinds.values()
        ]
        out: Any = cast(Any, function)(backend, *args)
        like = next(value for value in flat if isinstance(value, Tensor))
        return out if results == 1 else tuple(like.new_empty(()) if t is None else t for t in out)

    name = _LIBRARY.define(_schema(function, kinds, results))
    _LIBRARY.impl(name, lambda backend, *flat: run(load_backend(backend), flat), "CompositeExplicitAutograd")
    torch.library.register_fake(f"astm_fast::{name}", lambda _, *flat: run(ShapesOnly(), flat), lib=_LIBRARY)
    operator = getattr(torch.ops.astm_fast, name).default

    def call(backend: str, *args: Any) -> Any:
        if not torch.compiler.is_compiling():
            return _caller(backend)(function, args)
        out = operator(
            backend, *[leaf for arg in args for leaf in (arg if isinstance(arg, tuple) else (arg,))]
        )
        return out if results == 1 else tuple(t if t.dim() else None for t in out)

    call.__doc__ = function.__doc__
    return cast(Any, call)
