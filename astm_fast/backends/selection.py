"""The choice of back end: the user's if there is one, else the kernels of the input's device."""

import contextlib
import functools
import importlib
import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

F = TypeVar("F", bound=Callable[..., Any])

BACKENDS = ("reference", "cpu", "triton", "cpu_bf16")

# One value for the process, like the flags of `torch.backends`: the threads of `nn.DataParallel` see it,
# and compiled code is guarded on it.
_requested = os.environ.get("ASTM_FAST_BACKEND", "").strip().lower()
_warned: set[str] = set()


@functools.cache
def load_backend(name: str) -> Any:
    """The module `astm_fast.backends.<name>`. It loads on demand, because Triton is optional and slow.

    It has `why_not(device, dtype)`, `pack(weight, summed)`, `run(call)`, and all of `primitive.Backend`.
    """
    return importlib.import_module(f"astm_fast.backends.{name}")


def _checked(name: str) -> str:
    if name not in BACKENDS:
        raise ValueError(f"unknown back end {name!r}: expected one of {', '.join(BACKENDS)}")
    return name


def requested_backend() -> str | None:
    """The back end that `use_backend` or `ASTM_FAST_BACKEND` names, or `None` for the automatic choice."""
    return _checked(_requested) if _requested else None


@contextlib.contextmanager
def use_backend(name: str | None) -> Iterator[None]:
    """A context in which all ops run on the named back end, in all threads.

    Args:
        name: "cpu" for the C++ kernels, "triton" for the GPU's, or "reference" for plain PyTorch. None is the
            automatic choice, which falls back to the reference with a warning.

    Raises:
        ValueError: the name is unknown, or an op within the context gets an input that it cannot take.

    Example:
        >>> from astm_fast import create_model
        >>> model, x = create_model("astmnet", widths=(8, 16)).eval(), torch.randn(2, 3, 16, 25, 2)
        >>> with use_backend("reference"):
        ...     plain = model(x)
        >>> torch.allclose(model(x), plain, atol=1e-3)
        True
    """
    global _requested
    previous, _requested = _requested, "" if name is None else _checked(name)
    try:
        yield
    finally:
        _requested = previous


def kernels_of(device: torch.device) -> str:
    """The back end that the automatic choice tries first."""
    return "triton" if device.type == "cuda" else "cpu"


def warn_once(message: str) -> None:
    if message not in _warned:
        _warned.add(message)
        warnings.warn(message, RuntimeWarning, stacklevel=2)


def why_not(name: str, device: torch.device, dtype: torch.dtype) -> str | None:
    """Why the named back end cannot take such an input, or `None` if it can."""
    if _checked(name) == "reference":
        return None
    try:
        backend = load_backend(name)
    except ModuleNotFoundError as error:
        return f"{error.name} is not installed"
    except ImportError as error:
        return f"the {name} back end does not load: {error}"
    return backend.why_not(device, dtype)


def needs_pytorch_ops() -> bool:
    """Whether a trace, a `torch.func` transform or forward-mode AD must see each step."""
    return (
        torch.compiler.is_exporting()
        or torch.jit.is_tracing()
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
    )


def constant_when_compiled(function: F) -> F:
    """`torch.compiler.assume_constant_result`, without the seconds that importing the compiler takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@constant_when_compiled
def _choose(requested: str | None, device: torch.device, dtype: torch.dtype) -> str:
    if device.type == "meta" or needs_pytorch_ops():
        return "reference"
    name = requested or kernels_of(device)
    reason = why_not(name, device, dtype)
    if reason is None:
        return name
    if requested:
        raise ValueError(f"the {name} back end cannot run this input: {reason}")
    warn_once(f"astm_fast runs on the slower reference path: {reason}")
    return "reference"


@constant_when_compiled
def with_products_in(name: str, dtype: torch.dtype) -> str:
    """The back end that takes over from this one for products in `dtype`, if the processor has them."""
    if dtype == torch.int8 and name in ("cpu", "cpu_bf16"):
        return "cpu_int8"
    faster = name == "cpu" and dtype == torch.bfloat16 and load_backend("cpu").has_bfloat16()
    return "cpu_bf16" if faster else name


@constant_when_compiled
def _fall_back(requested: str | None, op: str, reason: str) -> bool:
    if requested:
        raise ValueError(f"the {requested} back end cannot run {op} on this input: {reason}")
    warn_once(f"astm_fast runs {op} on the slower reference path: {reason}")
    return False


def choose_backend(device: torch.device, dtype: torch.dtype) -> str:
    """The back end for such an input. Whatever must see each step always gets the reference."""
    return _choose(requested_backend(), device, dtype)


def fall_back(op: str, reason: str) -> bool:
    """Report that an op's kernels cannot take an input: an error on a named back end. Gives False."""
    return _fall_back(requested_backend(), op, reason)
