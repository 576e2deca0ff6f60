"""Primitives: the calls that ops make to a back end. Each op's file defines its own.

A primitive is a `NamedTuple` of its inputs, in the types of `kernels/interface.py`, with three methods:

- `run(backend)` allocates the outputs, has `backend.fill(self, *outputs)` write them, and returns them.
- `reference()` returns those outputs in plain PyTorch. It may be given a few of the bodies, and `bodies` is
  then a tensor. GPU kernels are compared with it at their first use, and replaced by it if they fail.
- `on_cpu(kernels, *outputs)` checks each tensor, and hands its address to the C++ kernel. A forward
  primitive leaves the checks to `bindings/forward.py`, whose `KERNELS` can be replayed and exported.

Its Triton launcher takes those fields that it names, and then the outputs.
"""

import typing
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from astm_fast.backends.selection import load_backend
from astm_fast.kernels.interface import Activation, InputGradient

R = TypeVar("R", covariant=True)
T = TypeVar("T")


class Backend(Protocol):
    """What a primitive needs of a back end."""

    def empty(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        """An uninitialised tensor."""

    def fill(self, call: Any, *outputs: Any) -> Tensor | None:
        """Run the primitive's kernels. Returns the result's moments, if a norm in training follows it."""


class Primitive(Protocol[R]):
    def run(self, backend: Backend) -> R: ...


class Registration(NamedTuple):
    """A primitive's name, its module in `astm_fast.kernels`, and how compiled code calls it."""

    name: str
    triton: str | None
    compiled: Callable[[str, Any], Any] | None


# By the name of the primitive's class.
PRIMITIVES: dict[str, Registration] = {}


def primitive(name: str, triton: str | None = None) -> Callable[[type[T]], type[T]]:
    """Register a primitive. `triton` names the module in `astm_fast.kernels` that has the launcher `name`.

    If it has a `run`, it also becomes the operator `astm_fast::name`, which `torch.compile` keeps whole.
    """

    def register(kind: type[T]) -> type[T]:
        compiled = _define_operator(name, kind) if hasattr(kind, "run") else None
        PRIMITIVES[kind.__name__] = Registration(name, triton, compiled)
        return kind

    return register


def run(backend: str, call: Primitive[R]) -> R:
    """The primitive's results, from the named back end. Eager calls bypass the operator."""
    if torch.compiler.is_compiling():
        compiled: Any = PRIMITIVES[type(call).__name__].compiled
        return compiled(backend, call)
    return load_backend(backend).run(call)


def empty_like(backend: Backend, x: Tensor, shape: Sequence[int] | None = None) -> Tensor:
    return backend.empty(x.shape if shape is None else shape, x.dtype, x.device)


def empty_floats(backend: Backend, x: Tensor, shape: Sequence[int] | None = None) -> Tensor:
    """As `empty_like`, in float32."""
    return backend.empty(x.shape if shape is None else shape, torch.float32, x.device)


def empty_input_gradient(backend: Backend, x: Tensor, activation: Activation) -> InputGradient:
    affine, _, residual_affine = activation
    return InputGradient(
        empty_like(backend, x),
        None if affine is None else empty_floats(backend, affine),
        None if residual_affine is None else empty_floats(backend, residual_affine),
    )


class ShapesOnly:
    """The back end that the compiler traces: it allocates and computes nothing."""

    def empty(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=device)

    def fill(self, call: Any, *outputs: Any) -> None:
        return None


_LIBRARY = torch.library.Library("astm_fast", "FRAGMENT")
_SCHEMA_TYPES: dict[Any, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    list[Tensor]: "Tensor[]",
    tuple[int, ...]: "int[]",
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


def _schema(name: str, types: dict[str, Any], results: int) -> str:
    flat: dict[str, Any] = {}
    for field, kind in types.items():
        if hasattr(kind, "_fields"):
            flat |= {f"{field}_{inner}": hint for inner, hint in typing.get_type_hints(kind).items()}
        else:
            flat[field] = kind
    arguments = [f"{_UPDATED.get(field, _SCHEMA_TYPES[kind])} {field}" for field, kind in flat.items()]
    return f"{name}(str backend, {', '.join(arguments)}) -> ({', '.join(['Tensor'] * results)})"


def _define_operator(name: str, kind: Any) -> Callable[[str, Any], Any]:
    """An operator knows neither named tuples nor absent results.

    It takes the tuples field by field, and returns a tensor of shape (0,) for `None`.
    """
    types = typing.get_type_hints(kind)
    nested = [hasattr(hint, "_fields") for hint in types.values()]
    results = len(typing.get_args(typing.get_type_hints(kind.run)["return"])) or 1

    def unflattened(flat: Sequence[Any]) -> Any:
        values, fields = iter(flat), []
        for hint in types.values():
            if hasattr(hint, "_fields"):
                fields.append(hint(*[next(values) for _ in hint._fields]))
            elif hint == tuple[int, ...]:
                fields.append(tuple(next(values)))
            else:
                fields.append(next(values))
        return kind(*fields)

    def without_none(out: Any, flat: Sequence[Any]) -> Any:
        like = next(value for value in flat if isinstance(value, Tensor))
        return out if results == 1 else tuple(like.new_empty(0) if t is None else t for t in out)

    def compute(backend: str, *flat: Any) -> Any:
        return without_none(load_backend(backend).run(unflattened(flat)), flat)

    def shapes(backend: str, *flat: Any) -> Any:
        return without_none(unflattened(flat).run(ShapesOnly()), flat)

    _LIBRARY.define(_schema(name, types, results))
    _LIBRARY.impl(name, compute, "CompositeExplicitAutograd")
    torch.library.register_fake(f"astm_fast::{name}", shapes, lib=_LIBRARY)
    operator = getattr(torch.ops.astm_fast, name).default

    def compiled(backend: str, call: Any) -> Any:
        flat: list[Any] = []
        for value, is_nested in zip(call, nested, strict=True):
            flat += list(value) if is_nested else [value]
        out = operator(backend, *flat)
        return out if results == 1 else tuple(None if t.shape == (0,) else t for t in out)

    return compiled
