"""Compares two builds of the CPU kernels, such as GCC's and Clang's, or those before and after a change.

    CXX=g++ python setup.py build_ext --build-lib build/gcc
    CXX=clang++ python setup.py build_ext --build-lib build/clang
    python -m benchmarks.two_builds build/gcc/astm_fast build/clang/astm_fast

Each build runs in a process of its own, and the two take turns. A figure is a step's least CPU time on one
thread, which other work on the machine disturbs little. With `--threads`, it is the least wall-clock time.
"""

import argparse
import contextlib
import functools
import multiprocessing
import os
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch

from astm_fast.backends import cpu
from benchmarks.contenders import Outputs, Step
from benchmarks.workloads import Case

MODELS = ("astmnet", "stgcn", "agcn", "ctrgcn", "stgcnpp")
CASES = ("infer-1", "train-2")
TURN = 0.15  # seconds at least; a judgement, which gives inference a few steps on warm caches
SPINNING = 0.25  # seconds: the last build's idle threads spin for 0.2 by libomp's default


class Job(NamedTuple):
    case: Case
    isa: str
    dtype: torch.dtype


_models = functools.lru_cache(maxsize=1)(Case.models)


@functools.lru_cache(maxsize=1)
def _step(job: Job) -> Step:
    return Step("ours" if job.case.training else "ours-frozen", job.case, _models(job.case), dtype=job.dtype)


def _outputs(job: Job) -> Outputs:
    with cpu.use_isa(job.isa):
        return _step(job).first_outputs()


def _seconds(job: Job) -> float:
    """The quickest step of one turn."""
    alone = torch.get_num_threads() == 1
    clock = time.process_time if alone else time.perf_counter
    time.sleep(0 if alone else SPINNING)
    times: list[float] = []
    with cpu.use_isa(job.isa):
        while sum(times) < TURN:
            start = clock()
            _step(job)()
            times.append(clock() - start)
    return min(times)


def start_worker(folder: Path, threads: int) -> ProcessPoolExecutor:
    """A process that has loaded the compiled modules in `folder`."""
    os.environ["ASTM_FAST_EXTENSIONS"] = str(folder.resolve())
    worker = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), torch.set_num_threads, (threads,))
    worker.submit(int)  # starts the process, while the variable names this folder
    return worker


def compare(workers: Sequence[ProcessPoolExecutor], job: Job, rounds: int) -> list[float]:
    """Each worker's seconds for a step, once its outputs are known to match the first worker's."""
    expected, *others = [future.result() for future in [worker.submit(_outputs, job) for worker in workers]]
    for outputs in others:
        # One flipped rounding to bfloat16 spreads through a deep model, so only its logits are compared.
        rounded = job.dtype == torch.bfloat16
        if not (outputs.errors(expected)[0] < 5e-2 if rounded else outputs.match_in_float32(expected)):
            raise SystemExit(f"the builds disagree on {job}: relative errors {outputs.errors(expected)}")
    times = [[worker.submit(_seconds, job).result() for worker in workers] for _ in range(rounds)]
    return [min(column) for column in zip(*times, strict=True)]


def jobs(options: argparse.Namespace) -> Iterator[Job]:
    for model in options.models:
        for name in options.cases:
            case = Case.parse(name, model=model, preset=options.preset)
            for variant in options.isas:
                isa, bfloat16, _ = variant.partition("_bf16")
                yield Job(case, isa, torch.bfloat16 if bfloat16 else torch.float32)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("builds", nargs="+", type=Path, help="folders with a _cpu module")
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--preset", default="paper")
    parser.add_argument("--cases", nargs="+", default=CASES)
    parser.add_argument("--isas", nargs="+", default=cpu.supported_isas()[1:], help="also avx512_bf16")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()

    with contextlib.ExitStack() as stack:
        workers = [stack.enter_context(start_worker(folder, options.threads)) for folder in options.builds]
        print("milliseconds, and in brackets the ratio to the first, of", *options.builds)
        for job in jobs(options):
            times = compare(workers, job, options.rounds)
            variant = job.isa + "_bf16" * (job.dtype == torch.bfloat16)
            figures = "".join(f"{1000 * seconds:9.1f} ({seconds / times[0]:.2f})" for seconds in times)
            print(f"{job.case.model:10}{job.case.name:10}{variant:12}{figures}", flush=True)


if __name__ == "__main__":
    main()
