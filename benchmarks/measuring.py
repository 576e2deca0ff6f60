"""Measurements on a CPU: interleaved times, peak memory, and the machine's arithmetic peak."""

import ctypes
import functools
import multiprocessing
import os
import re
import subprocess
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from benchmarks.contenders import Step
from benchmarks.results import CACHE
from benchmarks.workloads import Case

PAUSE = 0.03  # seconds, in which the last contender's idle threads stop spinning


def interleaved(runs: Mapping[str, Callable[[], object]], rounds: int, turn: float) -> dict[str, list[float]]:
    """The seconds of each call. Contenders take turns of at least one call and `turn` seconds.

    A turn opens with an untimed call, which wins back the caches and memory lost since the last turn.
    """
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            time.sleep(PAUSE)
            run()
            spent = 0.0
            while spent <= turn:
                start = time.perf_counter()
                run()
                times[name].append(time.perf_counter() - start)
                spent += times[name][-1]
    return times


def peak_memory(contender: str, case: Case) -> float:
    """The MB by which two steps raise the resident memory of a new process, whoever allocates it (Linux)."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_memory_of_steps, contender, case, torch.get_num_threads()).result()


def _memory_of_steps(contender: str, case: Case, threads: int) -> float:
    def status(field: str) -> float:
        return 1024e-6 * int(re.findall(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0])

    torch.set_num_threads(threads)
    step = Step(contender, case, case.models())
    before = status("VmRSS")
    step()
    step()
    return status("VmHWM") - before


@functools.cache
def fma_peak(threads: int) -> float:
    """GFLOP/s in float32, the best of several short runs."""
    CACHE.mkdir(parents=True, exist_ok=True)
    source, library = Path(__file__).with_name("fma_peak.c"), CACHE / "fma_peak.so"
    flags = ["-O3", "-march=native", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC"]
    subprocess.run([os.environ.get("CC", "cc"), *flags, source, "-o", library], check=True)
    gflops = ctypes.CDLL(str(library)).gflops
    gflops.argtypes, gflops.restype = [ctypes.c_int, ctypes.c_long], ctypes.c_double
    return max(gflops(threads, 20_000_000) for _ in range(10))
