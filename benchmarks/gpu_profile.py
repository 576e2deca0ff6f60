"""Where a step's time goes: each Triton kernel's time, and its share of the GPU's measured bandwidth.

    python -m benchmarks.gpu_profile [--workloads train infer ...]

A kernel is timed on all its launches of a real step, in a CUDA graph. Its bytes are those of the tensors that
it takes, each counted once. Operands that stay in the L2 cache can lift a share above 100%.
"""

import argparse
import collections
import functools
from collections.abc import Callable
from typing import Any

import torch

from astm_fast.kernels.interface import tensors_of
from astm_fast.kernels.plans import current_stream
from benchmarks.gpu_calls import WORKLOADS, Call, Timer, record
from benchmarks.gpu_costs import bytes_moved


def launches(calls: list[Call]) -> dict[tuple[str, str, str], list[tuple[Callable[[], Any], int]]]:
    """The calls' launches with their bytes, by primitive, role and kernel."""
    found = collections.defaultdict(list)
    for call in calls:
        plan, tensors = call.plan(), tensors_of(call.args)
        plan.load(tensors)
        role = " ".join(call.keys[0].split()[:2]) if call.keys else ""
        for launch, bound in zip(plan.launches, plan.bound_launches(tensors), strict=True):
            run = functools.partial(_on_current_stream, bound, plan.device)
            run()  # fills the scratch memory that later launches read
            found[call.name, role, launch.kernel.__name__].append((run, bytes_moved(launch)))
    return found


def _on_current_stream(bound: Callable[..., Any], device: torch.device) -> None:
    bound(stream=current_stream(device))


def print_profile(calls: list[Call], timer: Timer, bandwidth: float) -> None:
    """`bandwidth` is in bytes a microsecond."""
    print(f"all kernels in order take {timer.microseconds([call.runner() for call in calls]):.0f} us")
    print("primitive,role,kernel,launches,microseconds,share of bandwidth")
    for label, group in sorted(launches(calls).items()):
        runs, sizes = zip(*group, strict=True)
        time = timer.microseconds(runs)
        print(*label, len(group), f"{time:.0f}", f"{sum(sizes) / time / bandwidth:.0%}", sep=",")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["train"])
    names, timer = parser.parse_args().workloads, Timer()
    source, target = torch.randn(2, 2**28, device="cuda")
    bandwidth = 2 * source.nbytes / timer.microseconds([lambda: target.copy_(source)])
    print(
        f"{torch.cuda.get_device_name()}, torch {torch.__version__}: a copy moves {bandwidth / 1e6:.2f} TB/s"
    )
    for name in names:
        print(f"\n{name}")
        print_profile(record(WORKLOADS[name], "cuda"), timer, bandwidth)


if __name__ == "__main__":
    main()
