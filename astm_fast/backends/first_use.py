"""No GPU binary is trusted before it has repeated its bits, and agreed with PyTorch, on real inputs.

The check runs on the very call that needs the binary, into outputs of its own, so it covers each tile, shape
and precision that a program uses, whichever way the call came.
"""

import collections
import functools
import logging
from collections.abc import Callable, Hashable, Iterator, Sequence, Set
from typing import Any, NamedTuple

import torch
from torch import Tensor

from astm_fast.backends import plain
from astm_fast.backends.primitive import PRIMITIVES
from astm_fast.backends.selection import requested_backend, warn_once
from astm_fast.kernels.interface import GRAD_TERM, INV_COUNT, MEAN, RAW_TERM, Norm, map_tensors, tensors_of
from astm_fast.kernels.plans import Plan

Runner = Callable[[list[Tensor]], Any]

# The numbers below are judgements, tried in Triton's interpreter and in a simulator, but not on a GPU.
# A result that is all zeros or not finite proves little: some are zero until the first update, and float16
# overflows until its loss scale has settled. Such binaries are checked again, up to this many times.
# This number and the two allowances below are judgements.
_ATTEMPTS = 32
# Rounding that flips one ReLU can move a float32 result by much more than it moves any value.
_LEAST_ALLOWANCE = 1e-2
# A norm's terms scale sums that are checked closely, and one nearly constant channel can outweigh all others.
_PER_COUNT_ALLOWANCE = 0.25
# A kernel may err by this many times PyTorch's own error, plus this many steps of its dtype's precision.
_TIMES_PYTORCH, _ROUNDING_STEPS = 3, 4

_trusted: set[Hashable] = set()
_attempts: collections.Counter[frozenset[Hashable]] = collections.Counter()
# For each device, why its first kernel failed.
failures: dict[torch.device, str] = {}


class CheckError(RuntimeError):
    """A kernel's results are wrong."""


class _Piece(NamedTuple):
    """Outputs of one scale. Those `per_count` have the factor INV_COUNT, so they may rightly be 0."""

    values: Tensor
    per_count: bool = False


def trusts(binaries: Set[Hashable]) -> bool:
    return binaries <= _trusted


def admit(plan: Plan, tensors: list[Tensor], checking: bool) -> tuple[Runner, bool]:
    """What runs this call of a primitive, and whether that is settled for all calls like it.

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
        if _check(plan, _with(plan.args, tensors)) or _attempts[binaries] >= _ATTEMPTS:
            _trusted.update(binaries)
        return plan, trusts(binaries)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # whatever keeps a kernel from compiling or launching, too
        name = PRIMITIVES[type(plan.args[0]).__name__].name
        reason = f"the kernels of {name} failed on {plan.device}: {type(error).__name__}: {error}"
        if requested_backend() == "triton":
            raise RuntimeError(reason) from error
        warn_once(f"astm_fast runs on slower PyTorch code: {failures.setdefault(plan.device, reason)}")
        return lambda tensors: plain.fill(*_with(plan.args, tensors)), True


@functools.cache
def _announce() -> None:
    logging.getLogger("astm_fast").warning(
        "astm_fast is compiling and checking its GPU kernels. That can take a minute or two for a new model, "
        "and seconds once Triton has them on disk."
    )


def _with(args: Sequence[Any], tensors: list[Tensor]) -> Sequence[Any]:
    remaining = iter(tensors)
    return map_tensors(args, lambda _: next(remaining))


def _check(plan: Plan, args: Sequence[Any]) -> bool:
    """Raises `CheckError`, or returns whether the results were fit to show a fault."""

    def kernels(*args: Any) -> Tensor | None:
        return plan(tensors_of(args))

    got = _outcome(args, kernels)
    if not all(map(_same_bits, got, _outcome(args, kernels))):
        raise CheckError("two runs on the same input differ")
    exact = _outcome(args, functools.partial(plain.fill, exact=True))
    if not all(piece.values.isfinite().all() for piece in exact):
        return False
    errors = _errors(got, exact)
    del got
    pytorch_errors = _errors(_outcome(args, plain.fill), exact)
    eps = max(torch.finfo(tensor.dtype).eps for tensor in tensors_of(args) if tensor.is_floating_point())
    conclusive = True
    for piece, error, pytorch_error in zip(exact, errors, pytorch_errors, strict=True):
        size = _norm(piece.values)
        # Where PyTorch overflows in float16, the kernels may too.
        if not (pytorch_error < torch.inf and (size > 0 or piece.per_count)):
            conclusive = False
            continue
        allowance = _PER_COUNT_ALLOWANCE if piece.per_count else max(_ROUNDING_STEPS * eps, _LEAST_ALLOWANCE)
        if not error <= _TIMES_PYTORCH * pytorch_error + allowance * size:
            scale = size or 1.0
            raise CheckError(
                f"off by {error / scale:.1e}, where PyTorch is off by {pytorch_error / scale:.1e}"
            )
    return conclusive


def _outcome(args: Sequence[Any], fill: Callable[..., Tensor | None]) -> list[_Piece]:
    """All that `fill` writes, in pieces of one scale each. The caller's tensors stay as they are."""
    call, *outputs = args
    norm: Norm = map_tensors(getattr(call, "norm", Norm()), torch.clone)
    if "norm" in call._fields:
        call = call._replace(norm=norm)
    outputs = map_tensors(outputs, lambda tensor: torch.full_like(tensor, torch.nan))
    moments = fill(call, *outputs)
    pieces = [] if moments is None else list(_summary(moments))
    if norm.running_mean is not None and norm.running_var is not None:
        pieces.append(_Piece(torch.cat([norm.running_mean, norm.running_var])))
    bodies = getattr(call, "bodies", None)
    for out in tensors_of(outputs):
        if out.dim() == 3 and "moments" in call._fields:
            pieces += _summary(out)
        elif out.dim() == 2 and "moments" in call._fields:  # a norm's affine
            pieces += _Piece(out[:MEAN]), _Piece(out[MEAN:INV_COUNT]), _Piece(out[INV_COUNT], per_count=True)
        elif out.dim() == 2:  # a norm's sums
            pieces += _Piece(out[:GRAD_TERM]), _Piece(out[GRAD_TERM]), _Piece(out[RAW_TERM:], per_count=True)
        elif out.dim() == 4 and bodies is not None:  # skipped bodies stay unwritten
            pieces.append(_Piece(out.masked_fill_(bodies.view(-1, 1, 1, 1) == 0, 0)))
        else:
            pieces.append(_Piece(out))
    return pieces


def _summary(moments: Tensor) -> Iterator[_Piece]:
    count, mean, squares = plain.merged_moments(moments)[0]
    yield _Piece(count)
    yield _Piece(torch.cat([mean, (squares / count.clamp(min=1)).sqrt()]))


def _same_bits(a: _Piece, b: _Piece) -> bool:
    return torch.equal(a.values.view(torch.uint8), b.values.view(torch.uint8))


def _norm(tensor: Tensor) -> float:
    """In float64, because gradients can be so small that their squares underflow in float32."""
    parts = tensor.flatten().split(2**22)
    return float(torch.stack([part.double().norm() for part in parts]).norm())


def _errors(got: list[_Piece], exact: list[_Piece]) -> list[float]:
    return [_norm(a.values - b.values) for a, b in zip(got, exact, strict=True)]
