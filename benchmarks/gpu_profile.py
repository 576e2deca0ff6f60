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
from torch.utils._pytree import tree_leaves

from benchmarks.gpu_calls import WORKLOADS, Call, Timer, on_launch, record


def launches(calls: list[Call]) -> dict[tuple[str, str, str], list[Call]]:
    """The calls' launches by primitive, role and kernel."""
    found = collections.defaultdict(list)

    def keep(call: Call, run: Callable[..., Any], kernel: Any, *args: Any, **options: Any) -> None:
        run(kernel, *args, **options)
        name = (
            call.function.__name__,
            " ".join(call.keys[0].split()[:2]) if call.keys else "",
            kernel.__name__,
        )
        found[name].append(Call(functools.partial(run, kernel, **options), args, []))

    for call in calls:
        with on_launch(functools.partial(keep, call)):
            call.function(*call.args)
    return found


def size(call: Call) -> int:
    return sum(
        {t.data_ptr(): t.nbytes for t in tree_leaves(call.args) if isinstance(t, torch.Tensor)}.values()
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["train"])
    names, timer = parser.parse_args().workloads, Timer()
    copy = Call(torch.Tensor.copy_, tuple(torch.randn(2, 2**28, device="cuda")), [])
    bandwidth = size(copy) / timer.microseconds([copy])
    print(
        f"{torch.cuda.get_device_name()}, torch {torch.__version__}: a copy moves {bandwidth / 1e6:.2f} TB/s"
    )
    for name in names:
        calls = record(WORKLOADS[name], "cuda")
        print(f"\n{name}: all kernels in order take {timer.microseconds(calls):.0f} us")
        print("primitive,role,kernel,launches,microseconds,share of bandwidth")
        for label, group in sorted(launches(calls).items()):
            time = timer.microseconds(group)
            print(
                *label, len(group), f"{time:.0f}", f"{sum(map(size, group)) / time / bandwidth:.0%}", sep=","
            )


if __name__ == "__main__":
    main()
