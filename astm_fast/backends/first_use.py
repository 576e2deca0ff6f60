"""No GPU binary is trusted before it has repeated its bits, and agreed with PyTorch, on real inputs.

The check runs on the very call that needs the binary, into outputs of its own, so it covers each tile, shape
and precision that a program uses, whichever way the call came.
"""

import collections
import functools
import logging
from collections.abc import Callable, Hashable, Iterator, Sequence, Set
from typing import Any

import torch
from torch import Tensor

from astm_fast.backends import oracle, plain
from astm_fast.backends.interface import GRAD_TERM, Norm, map_tensors, tensors_of
from astm_fast.backends.selection import requested_backend, warn_once
from astm_fast.kernels.plans import Plan

Runner = Callable[[list[Tensor]], Any]

# A result that is all zeros or not finite proves little: some are zero until the first update, and float16
# overflows until its loss scale has settled. Such binaries are checked again, up to this many times.
_ATTEMPTS = 32
# Rounding that flips one ReLU can move a float32 result by much more than it moves any value.
_LEAST_ALLOWANCE = 1e-2

_trusted: set[Hashable] = set()
_attempts: collections.Counter[frozenset[Hashable]] = collections.Counter()
# For each device, why its first kernel failed.
failures: dict[torch.device, str] = {}


class CheckError(RuntimeError):
    """A kernel's results are wrong."""


def trusts(binaries: Set[Hashable]) -> bool:
    return binaries <= _trusted


def admit(name: str, plan: Plan, tensors: list[Tensor], checking: bool) -> tuple[Runner, bool]:
    """What runs this call of the named primitive, and whether that is settled for all calls like it.

    It is the plan, or PyTorch if the plan fails to compile or fails its check.
    """
    try:
        if plan.device.type == "cuda":
            _announce()
        binaries = frozenset(plan.load(tensors))
        if not checking or trusts(binaries):
            return plan, True
        if plan.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return plan, False
        _attempts[binaries] += 1
        if _check(name, plan, _with(plan.args, tensors)) or _attempts[binaries] >= _ATTEMPTS:
            _trusted.update(binaries)
        return plan, trusts(binaries)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # whatever keeps a kernel from compiling or launching, too
        reason = f"the kernels of {name} failed on {plan.device}: {type(error).__name__}: {error}"
        if requested_backend() == "triton":
            raise RuntimeError(reason) from error
        warn_once(f"astm_fast runs on slower PyTorch code: {failures.setdefault(plan.device, reason)}")
        return lambda tensors: plain.run(name, _with(plan.args, tensors), plan.device), True


@functools.cache
def _announce() -> None:
    logging.getLogger("astm_fast").warning(
        "astm_fast is compiling and checking its GPU kernels. That can take a minute or two for a new model, "
        "and seconds once Triton has them on disk."
    )


def _with(args: Sequence[Any], tensors: list[Tensor]) -> Sequence[Any]:
    remaining = iter(tensors)
    return map_tensors(args, lambda _: next(remaining))


def _check(name: str, plan: Plan, args: Sequence[Any]) -> bool:
    """Raises `CheckError`, or returns whether the results were fit to show a fault."""

    def kernels(args: Sequence[Any]) -> Tensor | None:
        return plan(tensors_of(args))

    got = _outcome(name, args, kernels)
    if not all(map(_same_bits, got, _outcome(name, args, kernels))):
        raise CheckError("two runs on the same input differ")
    exact = _outcome(name, args, lambda args: plain.run(name, args, plan.device, exact=True))
    if not all(tensor.isfinite().all() for tensor in exact):
        return False
    errors = _errors(got, exact)
    del got
    pytorch_errors = _errors(_outcome(name, args, lambda args: plain.run(name, args, plan.device)), exact)
    eps = max(torch.finfo(tensor.dtype).eps for tensor in tensors_of(args) if tensor.is_floating_point())
    sizes = [_norm(tensor) for tensor in exact]
    for error, pytorch_error, size in zip(errors, pytorch_errors, sizes, strict=True):
        # Where PyTorch overflows in float16, the kernels may too.
        telling = size > 0 and pytorch_error < torch.inf
        if telling and not error <= 3 * pytorch_error + max(4 * eps, _LEAST_ALLOWANCE) * size:
            raise CheckError(f"off by {error / size:.1e}, where PyTorch is off by {pytorch_error / size:.1e}")
    return all(size > 0 and error < torch.inf for size, error in zip(sizes, pytorch_errors, strict=True))


def _outcome(name: str, args: Sequence[Any], run: Callable[[Sequence[Any]], Tensor | None]) -> list[Tensor]:
    """All that `run` writes, in pieces of one scale each. The caller's tensors stay as they are."""
    split = plain.count_inputs(name)
    inputs = [map_tensors(arg, torch.clone) if isinstance(arg, Norm) else arg for arg in args[:split]]
    outputs = map_tensors(args[split:], lambda tensor: torch.full_like(tensor, torch.nan))
    moments = run([*inputs, *outputs])
    pieces = [] if moments is None else list(_summary(moments))
    for norm in (arg for arg in inputs if isinstance(arg, Norm)):
        if norm.running_mean is not None and norm.running_var is not None:
            pieces.append(torch.cat([norm.running_mean, norm.running_var]))
    for out in tensors_of(outputs):
        if name == "merge_moments":
            pieces += _summary(out)
        elif out.dim() == 2 and name != "norm_affine":  # a norm's sums
            pieces += out[:GRAD_TERM], out[GRAD_TERM:]
        elif out.dim() == 4 and (bodies := inputs[-1]) is not None:  # skipped bodies stay unwritten
            pieces.append(out.masked_fill_(bodies.view(-1, 1, 1, 1) == 0, 0))
        else:
            pieces.append(out)
    return pieces


def _summary(moments: Tensor) -> Iterator[Tensor]:
    count, mean, squares = oracle.merge_moments(moments)[0]
    yield count
    yield torch.cat([mean, (squares / count.clamp(min=1)).sqrt()])


def _same_bits(a: Tensor, b: Tensor) -> bool:
    return torch.equal(a.view(torch.uint8), b.view(torch.uint8))


def _norm(tensor: Tensor) -> float:
    """In float64, because gradients can be so small that their squares underflow in float32."""
    parts = tensor.flatten().split(2**22)
    return float(torch.stack([part.double().norm() for part in parts]).norm())


def _errors(got: list[Tensor], exact: list[Tensor]) -> list[float]:
    return [_norm(a - b) for a, b in zip(got, exact, strict=True)]
