"""The GPU back end: the launchers of `astm_fast.kernels`, each run as a plan that is checked at first use."""

import functools
import sys
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
import torch.distributed as dist
import triton
from torch import Tensor

from astm_fast.backends import first_use
from astm_fast.backends.interface import Norm
from astm_fast.kernels import launch
from astm_fast.kernels.launchers import LAUNCHERS
from astm_fast.kernels.plans import Plan, describe

RELEASE = tuple(int(part) for part in triton.__version__.split(".")[:2])
MAX_JOINTS = 64
# The compute capabilities and Triton releases with which every GPU test has passed on real hardware, the
# hundred identical steps at full size included. The first-use check is skipped there.
_PROVEN: set[tuple[int, tuple[int, ...]]] = set()
_KEPT_PLANS = 4096

plans: dict[Hashable, first_use.Runner] = {}


def why_not(device: torch.device, dtype: torch.dtype, joints: int) -> str | None:
    if dtype not in (torch.float32, torch.float16, torch.bfloat16):
        return f"the Triton kernels take float32, float16 and bfloat16, not {dtype}"
    if joints > MAX_JOINTS:
        return f"the Triton kernels take up to {MAX_JOINTS} joints, not {joints}"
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


def pack(weight: Tensor) -> None:
    """The kernels read weights as they are."""


def _keep(key: Hashable, runner: first_use.Runner) -> None:
    if len(plans) >= _KEPT_PLANS:
        plans.clear()
    plans[key] = runner


def _checked(name: str) -> Callable[..., Tensor | None]:
    def fill(*args: Any) -> Tensor | None:
        key, tensors = describe(args)
        runner = plans.get((name, key))
        if runner is None:
            plan = Plan(LAUNCHERS[name], args)
            runner, settled = first_use.admit(name, plan, tensors, needs_check(plan.device))
            if settled:
                _keep((name, key), runner)
        return runner(tensors)

    return fill


globals().update({name: _checked(name) for name in LAUNCHERS})

# The back end as a plan sees it: nothing is allocated or launched, only described.
_DESCRIBED = types.SimpleNamespace(
    empty=lambda shape, dtype, _: torch.empty(shape, dtype=dtype, device="meta"), **LAUNCHERS
)


def run_primitive(function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    """`function(backend, *args)`. Once its kernels are trusted, one plan also allocates its outputs."""
    key, tensors = describe(args)
    runner = plans.get((function, key))
    if runner is not None:
        return runner(tensors)
    result = function(sys.modules[__name__], *args)
    # A plan cannot hold an exchange between processes, which a primitive has if it is given a group's name.
    exchanges = any(isinstance(arg, str) or (isinstance(arg, Norm) and arg.group) for arg in args)
    if not exchanges and tensors[0].device not in first_use.failures:
        plan = Plan(functools.partial(function, _DESCRIBED), args)
        binaries = plan.load(tensors)
        if not needs_check(plan.device) or first_use.trusts(binaries):
            _keep((function, key), plan)
    return result
