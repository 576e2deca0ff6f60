"""Compile the Triton kernels for real GPUs without having one, and check what the compiler made of them.

    python -m benchmarks.gpu_compile            # every target, dtype and preset
    python -m benchmarks.gpu_compile --quick    # every kernel once, spread over the targets and dtypes

Each kernel must fit the shared memory of a consumer card. In 16 bits, one with a product must use tensor
cores, and none may spill registers.
"""

import argparse
import itertools
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
from typing import Any

import torch
import triton

from benchmarks.gpu_calls import Call, Workload, compile_calls, record

CORES = len(os.sched_getaffinity(0))
SHARED_LIMIT = 99 * 1024
TARGETS = (80, 89, 90)
DTYPES = (torch.bfloat16, torch.float16, torch.float32)

_jobs: list[tuple[Call, int, torch.dtype]] = []


def resources(kernel: Any) -> tuple[int, int]:
    """A thread's registers, and the bytes that it spills."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
        )
    registers, stack = re.findall(r"REG:(\d+) STACK:(\d+)", usage)[0]
    return int(registers), int(stack)


def faults(kernel: Any, dtype: torch.dtype) -> list[str]:
    found = []
    if kernel.metadata.shared > SHARED_LIMIT:
        found.append("too much shared memory")
    if dtype != torch.float32:
        if "tt.dot" in kernel.asm["ttir"] and not re.search(r"mma\.(sync|mma_async)", kernel.asm["ptx"]):
            found.append("no tensor cores")
        if resources(kernel)[1]:
            found.append("spills")
    return found


def _check(index: int) -> dict[str, tuple[str, list[str]]]:
    call, target, dtype = _jobs[index]
    return {
        kernel.hash: (
            f"sm_{target} {str(dtype)[6:]:9}{kernel.name:28}{kernel.metadata.shared / 1024:5.0f} KB"
            f"{resources(kernel)[0]:5} registers  {', '.join(call.keys)}",
            faults(kernel, dtype),
        )
        for kernel in compile_calls([call], target)
    }


def _shapes(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple(map(_shapes, value))
    return value.shape if isinstance(value, torch.Tensor) else value


def distinct(calls: list[Call]) -> list[Call]:
    return list({(call.function, _shapes(call.args)): call for call in calls}.values())


def _workloads(dtype: torch.dtype) -> list[Workload]:
    sizes = [("paper", 32, 64), ("small", 16, 32), ("paper", 1, 64)]
    return [
        Workload(model, preset, clips, frames, training, dtype)
        for model in ("astmnet", "agcn")
        for preset, clips, frames in sizes
        for training in (True, False)
    ]


def _covering_jobs() -> list[tuple[Call, int, torch.dtype]]:
    """One call for each primitive and role. Targets, dtypes and widths take turns."""
    by_role: dict[Any, dict[torch.dtype, list[Call]]] = {}
    for dtype in DTYPES:
        for workload in _workloads(dtype)[:2] + _workloads(dtype)[6:7]:
            for call in distinct(record(workload, "meta")):
                role = call.function, tuple(key.split()[0] for key in call.keys)
                by_role.setdefault(role, {}).setdefault(dtype, []).append(call)
    turns = zip(by_role.values(), itertools.cycle(TARGETS), itertools.cycle((torch.bfloat16, *DTYPES)))
    return [
        (calls[dtype][turn % len(calls[dtype])], target, dtype)
        for turn, (calls, target, dtype) in enumerate(turns)
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--targets", type=int, nargs="+", default=TARGETS)
    parser.add_argument("--dtypes", nargs="+", type=lambda name: getattr(torch, name), default=DTYPES)
    parser.add_argument("--jobs", type=int, default=CORES, help="processes (default: one for each core)")
    options = parser.parse_args()
    if options.quick:
        _jobs.extend(_covering_jobs())
    else:
        for dtype in options.dtypes:
            calls = distinct([call for workload in _workloads(dtype) for call in record(workload, "meta")])
            _jobs.extend((call, target, dtype) for target in options.targets for call in calls)
    seen: dict[str, list[str]] = {}
    with multiprocessing.get_context("fork").Pool(options.jobs) as pool:
        for kernels in pool.imap(_check, range(len(_jobs))):
            for name, (line, found) in kernels.items():
                if name not in seen:
                    seen[name] = found
                    print(line, *(f"FAULT: {fault}" for fault in found), sep="  ", flush=True)
    failed = sum(map(bool, seen.values()))
    print(f"Triton {triton.__version__}: {len(seen)} kernels compiled, {failed} with faults")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
