"""Compile the Triton kernels for real GPUs without having one, and check what the compiler made of them.

    python -m benchmarks.gpu_compile            # every target, dtype and preset
    python -m benchmarks.gpu_compile --quick    # every tile for sm_90, and every kernel for one other target

The binaries stay in Triton's cache, so this also spares a later run from compiling them one after the other.

Each kernel must fit the shared memory of a consumer card. In 16 bits, one with a product must use tensor
cores, and none may spill registers from Triton 3.6 on, for which the tiles are chosen. None may have a
pattern that Triton is known to compile wrongly.
"""

import argparse
import functools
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
from triton.backends.nvidia import driver as nvidia

from astm_fast.backends.triton import RELEASE
from astm_fast.ops.activate import materialize
from astm_fast.ops.context import Context
from astm_fast.ops.temporal_conv import conv_norm
from benchmarks.gpu_calls import WORKLOADS, Call, Workload, compile_calls, default_run, record, record_calls

CORES = len(os.sched_getaffinity(0))
SHARED_LIMIT = 99 * 1024  # what a program may have on sm_86, sm_89 and sm_120
TARGETS = (80, 89, 90, 100, 120)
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


def may_race(ptx: str, ttgir: str) -> bool:
    """Whether a loop runs ahead of an sm_90 product, and an operand may be overwritten meanwhile.

    That is an operand in registers (Triton's issue 9433), or in a single buffer of shared memory (8554).
    """
    runs_ahead = re.search(r"wgmma\.wait_group\S+\s+[1-9]", ptx)
    in_registers = re.search(r"wgmma\.mma_async\S+\s+\{[^}]*\},\s*\{", ptx)
    single_buffer = re.search(r"local_alloc +: \(\) -> !ttg\.memdesc<1x\d+x\d+x", ttgir)
    return bool(runs_ahead and (in_registers or single_buffer))


def chains_products(ttir: str) -> bool:
    """Whether a product accumulates onto another, which sm_100 gets wrong (Triton's issue 10821)."""
    products = re.findall(r"(%[\w#]+) = tt\.dot %[\w#]+, %[\w#]+, (%[\w#]+)", ttir)
    return any(earlier[0] == later[1] for earlier, later in itertools.combinations(products, 2))


def faults(kernel: Any, dtype: torch.dtype) -> list[str]:
    found = []
    if may_race(kernel.asm["ptx"], kernel.asm["ttgir"]):
        found.append("a product's operand may be overwritten")
    if chains_products(kernel.asm["ttir"]):
        found.append("two products in one accumulator")
    if kernel.metadata.shared > SHARED_LIMIT:
        found.append("too much shared memory")
    if dtype != torch.float32:
        if "tt.dot" in kernel.asm["ttir"] and not re.search(
            r"mma\.(sync|mma_async)|tcgen05\.mma", kernel.asm["ptx"]
        ):
            found.append("no tensor cores")
        if RELEASE >= (3, 6) and resources(kernel)[1]:
            found.append("spills")
    return found


def build_launcher(kernel: Any) -> None:
    """Triton 3.6 runs the C compiler once for each kernel signature, and only when it first loads the kernel.

    This puts the result in its cache. It links the GPU's driver, but does not start CUDA.
    """
    if hasattr(nvidia, "make_launcher"):  # later releases have one launcher for all kernels
        nvidia.CudaLauncher(kernel.src, kernel.metadata)


def _check(index: int, launchers: bool) -> dict[str, tuple[str, list[str]]]:
    call, target, dtype = _jobs[index]
    kernels = compile_calls([call], target)
    for kernel in kernels if launchers else ():
        build_launcher(kernel)
    return {
        kernel.hash: (
            f"sm_{target:<4}{str(dtype)[6:]:9}{kernel.name:28}{kernel.metadata.shared / 1024:5.0f} KB"
            f"{resources(kernel)[0]:5} registers  {', '.join(call.keys)}",
            faults(kernel, dtype),
        )
        for kernel in kernels
    }


def _shapes(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple(map(_shapes, value))
    return value.shape if isinstance(value, torch.Tensor) else value


def distinct(calls: list[Call]) -> list[Call]:
    return list({(call.name, _shapes(call.args)): call for call in calls}.values())


def _workloads(dtype: torch.dtype) -> list[Workload]:
    sizes = [("paper", 32, 64), ("small", 16, 32), ("paper", 1, 64)]
    return [
        Workload(model, preset, clips, frames, training, dtype)
        for model in ("astmnet", "agcn", "ctrgcn", "stgcnpp")
        for preset, clips, frames in sizes
        for training in (True, False)
    ]


def _dilated_convolution(dtype: torch.dtype) -> list[Call]:
    """The public op allows one, and no model has it."""

    def step() -> None:
        x = torch.empty(64, 64, 25, 64, device="meta", requires_grad=True)
        weight = torch.empty(64, 64, 5, device="meta", requires_grad=True)
        context = Context("triton", dtype)
        materialize(
            conv_norm(x.to(dtype), weight, None, None, 2, context, dilation=2), context
        ).sum().backward()

    return record_calls(step, "meta")


def _covering_jobs() -> list[tuple[Call, int, torch.dtype]]:
    """For sm_90, where a tile decides whether there is a race: the headline step, and each tile in use.

    Then one call for each primitive and role, with the other targets, dtypes and widths taking turns.
    """
    by_keys: dict[Any, Call] = {}
    by_role: dict[Any, dict[torch.dtype, list[Call]]] = {}
    for dtype in DTYPES:
        for workload in _workloads(dtype):
            for call in distinct(record(workload, "meta")):
                if dtype == torch.bfloat16:
                    by_keys.setdefault((call.name, *call.keys), call)
                role = call.name, *(key.split()[0] for key in call.keys)
                by_role.setdefault(role, {}).setdefault(dtype, []).append(call)
    others = itertools.cycle(target for target in TARGETS if target != 90)
    turns = zip(by_role.values(), others, itertools.cycle(DTYPES))
    headline = record(WORKLOADS["train"], "meta")
    jobs = [(call, 90, torch.bfloat16) for call in distinct([*headline, *by_keys.values()])]
    # Their tiles are among those above, but not their branches and their bias for each joint.
    for model in ("ctrgcn", "stgcnpp"):
        last_calls = {call.name: call for call in record(WORKLOADS[model], "meta")}
        jobs += [(call, 90, torch.bfloat16) for call in last_calls.values()]
    jobs += [(call, 90, torch.bfloat16) for call in _dilated_convolution(torch.bfloat16)]
    for turn, (calls, target, dtype) in enumerate(turns):
        dtype = dtype if dtype in calls else torch.bfloat16
        jobs.append((calls[dtype][turn % len(calls[dtype])], target, dtype))
    return jobs


def capability() -> int:
    major, minor = torch.cuda.get_device_capability()
    return 10 * major + minor


def _target(name: str) -> int:
    if name != "this":
        return int(name)
    with multiprocessing.get_context("fork").Pool(1) as pool:  # this process forks later, so it avoids CUDA
        return pool.apply(capability)


def parse_options(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--targets", type=_target, nargs="+", default=TARGETS, help="such as 90, or 'this'")
    parser.add_argument("--dtypes", nargs="+", type=lambda name: getattr(torch, name), default=DTYPES)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, help="in place of every preset")
    parser.add_argument("--default-run", action="store_true", help="and what `train` runs on NW-UCLA")
    parser.add_argument("--launchers", action="store_true", help="and their C launchers; needs the driver")
    parser.add_argument("--jobs", type=int, default=CORES, help="processes (default: one for each core)")
    return parser.parse_args(arguments)


def chosen_jobs(options: argparse.Namespace) -> list[tuple[Call, int, torch.dtype]]:
    """Each distinct call of the chosen workloads, for each target."""
    workloads, jobs = [], []
    for dtype in options.dtypes:
        named = [WORKLOADS[name]._replace(dtype=dtype) for name in options.workloads or ()]
        workloads += named or _workloads(dtype)
    if options.default_run:
        workloads += default_run()
    for dtype in DTYPES:
        calls = distinct([call for load in workloads if load.dtype == dtype for call in record(load, "meta")])
        jobs += [(call, target, dtype) for target in options.targets for call in calls]
    return jobs


def main() -> int:
    options = parse_options(None)
    _jobs.extend(_covering_jobs() if options.quick else chosen_jobs(options))
    check = functools.partial(_check, launchers=options.launchers)
    seen: dict[str, list[str]] = {}
    with multiprocessing.get_context("fork").Pool(options.jobs) as pool:
        for kernels in pool.imap(check, range(len(_jobs))):
            for name, (line, found) in kernels.items():
                if name not in seen:
                    seen[name] = found
                    print(line, *(f"FAULT: {fault}" for fault in found), sep="  ", flush=True)
    failed = sum(map(bool, seen.values()))
    print(f"Triton {triton.__version__}: {len(seen)} kernels compiled, {failed} with faults")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
