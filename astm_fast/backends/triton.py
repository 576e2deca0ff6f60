"""The GPU back end: the launchers of `astm_fast.kernels`, each run as a plan that is checked at first use."""

import importlib
import inspect
import sys
from collections.abc import Hashable, Sequence
from typing import Any

import torch
import torch.distributed as dist
import triton
from torch import Tensor

from astm_fast.backends import first_use
from astm_fast.backends.primitive import PRIMITIVES
from astm_fast.kernels import launch
from astm_fast.kernels.interface import Norm
from astm_fast.kernels.plans import Plan, describe

RELEASE = tuple(int(part) for part in triton.__version__.split(".")[:2])
# The compute capabilities and Triton releases with which every GPU test has passed on real hardware, the
# hundred identical steps at full size included. The first-use check is skipped there.
_PROVEN: set[tuple[int, tuple[int, ...]]] = set()
_KEPT_PLANS = 4096  # a judgement: room for many shapes of batch, and a bound where every batch has a new one

plans: dict[Hashable, first_use.Runner] = {}


def why_not(device: torch.device, dtype: torch.dtype) -> str | None:
    if dtype not in (torch.float32, torch.float16, torch.bfloat16):
        return f"the Triton kernels take float32, float16 and bfloat16, not {dtype}"
    # Processes that share their norms must stay on one path, so there only the failed kernels are replaced.
    if device in first_use.failures and not (dist.is_available() and dist.is_initialized()):
        return first_use.failures[device]
    if launch.INTERPRETED:
        return "Triton's interpreter computes bfloat16 wrongly" if dtype == torch.bfloat16 else None
    if device.type != "cuda" or torch.version.hip:
        return f"the Triton kernels need an NVIDIA GPU, and the input is on {device}"
    if (capability := torch.cuda.get_device_capability(device)) < (8, 0):
        return "the Triton kernels need sm_80 or later, not sm_{}{}".format(*capability)
    return None


def needs_check(device: torch.device) -> bool:
    return not launch.INTERPRETED and (launch.capability(device), RELEASE) not in _PROVEN


def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    return launch.empty(shape, dtype, device)


def pack(weight: Tensor, summed: int | None = None) -> None:
    """The kernels read weights as they are."""


def _keep(key: Hashable, runner: first_use.Runner) -> None:
    if len(plans) >= _KEPT_PLANS:
        plans.clear()
    plans[key] = runner


def launch_call(call: Any, *outputs: Any) -> Tensor | None:
    """Have the primitive's launcher describe its launches."""
    name, module, _ = PRIMITIVES[type(call).__name__]
    launcher = getattr(importlib.import_module(f"astm_fast.kernels.{module}"), name)
    fields = list(inspect.signature(launcher).parameters)[: -len(outputs)]
    return launcher(*[getattr(call, field) for field in fields], *outputs)


def fill(call: Any, *outputs: Any) -> Tensor | None:
    args = call, *outputs
    key, tensors = describe(args)
    runner = plans.get((type(call).__name__, "fill", key))
    if runner is None:
        plan = Plan(launch_call, args)
        runner, settled = first_use.admit(plan, tensors, needs_check(plan.device))
        if settled:
            _keep((type(call).__name__, "fill", key), runner)
    return runner(tensors)


class _Described:
    """The back end as a plan sees it: nothing is allocated or launched, only described."""

    def empty(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(shape, dtype=dtype, device="meta")

    def fill(self, call: Any, *outputs: Any) -> Tensor | None:
        return launch_call(call, *outputs)


def _exchanges(call: Any) -> bool:
    """Whether the primitive talks to other processes, as it does if it is given a group's name."""
    return any(isinstance(arg, str) or (isinstance(arg, Norm) and arg.group) for arg in call)


def run(call: Any) -> Any:
    """Once a primitive's kernels are trusted, one plan launches them all and also allocates its outputs."""
    key, tensors = describe(call)
    runner = plans.get((type(call).__name__, key))
    if runner is not None:
        return runner(tensors)
    result = call.run(sys.modules[__name__])
    if not _exchanges(call) and tensors[0].device not in first_use.failures:
        plan = Plan(lambda call: call.run(_Described()), (call,))
        binaries = plan.load(tensors)
        if not needs_check(plan.device) or first_use.trusts(binaries):
            _keep((type(call).__name__, key), plan)
    return result
