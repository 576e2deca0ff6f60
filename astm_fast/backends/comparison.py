"""When an op's kernels count as right: their error against float64, beside PyTorch's own."""

import concurrent.futures
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

# In float32, the order of a sum and a GPU's approximate `exp` alone can cost several times PyTorch's error.
# The allowance for that is a judgement.
_LEAST_ALLOWANCE = 2e-5


class Result(NamedTuple):
    """Relative errors against float64: the kernels', and PyTorch's at the same precision."""

    op: str
    part: str
    error: float
    pytorch_error: float
    passed: bool


def compare(
    op: str, part: str, got: list[Tensor], pytorch: list[Tensor], exact: list[Tensor], eps: float
) -> Result:
    """A kernel passes with at most three times PyTorch's error, plus rounding, on its worst tensor."""

    def worst(tensors: list[Tensor]) -> float:
        pairs = zip(tensors, exact, strict=True)
        return torch.stack([(a.detach().cpu() - b).norm() / b.norm() for a, b in pairs]).max().item()

    error, pytorch_error = worst(got), worst(pytorch)
    return Result(op, part, error, pytorch_error, error <= 3 * pytorch_error + max(4 * eps, _LEAST_ALLOWANCE))


def failure_of(check: Iterator[Result]) -> str | None:
    """Run a check up to its first failure, and describe that.

    The check has a thread of its own, free of the caller's grad mode, autocast, hooks and tracing.
    """

    def attempt() -> str | None:
        # The caller may be autograd's one thread for the device, which is then not free for our backward.
        with torch.autograd.set_multithreading_enabled(False):
            return next((f"{r.op} ({r.part}) is off by {r.error:.1e}" for r in check if not r.passed), None)

    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        try:
            return thread.submit(attempt).result()
        except Exception as error:  # whatever keeps a kernel from compiling or launching
            return f"{type(error).__name__}: {error}"
