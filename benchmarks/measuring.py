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
from typing import TypeVar

import torch

from benchmarks.contenders import Step
from benchmarks.results import CACHE
from benchmarks.workloads import Case

Key = TypeVar("Key")

PAUSE = 0.03  # seconds, in which the last contender's idle threads stop spinning


def interleaved(runs: Mapping[Key, Callable[[], object]], rounds: int, turn: float) -> dict[Key, list[float]]:
    """The seconds of each call. Contenders take turns of at least one call and `turn` seconds.

    A turn's first call wins back the caches and memory lost since the last, and is not counted.
    """

    def seconds_of(run: Callable[[], object]) -> float:
        start = time.perf_counter()
        run()
        return time.perf_counter() - start

    times: dict[Key, list[float]] = {key: [] for key in runs}
    for _ in range(rounds):
        for key, run in runs.items():
            time.sleep(PAUSE)
            run()
            calls: list[float] = []
            while sum(calls) <= turn:
                calls.append(seconds_of(run))
            times[key] += calls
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
def multiplier_peak(threads: int, element: str = "float32", march: str = "native") -> float:
    """Gop/s, the best of several short runs. "bfloat16" needs AVX512-BF16, and "int8" AVX2."""
    CACHE.mkdir(parents=True, exist_ok=True)
    source, library = Path(__file__).with_name("fma_peak.c"), CACHE / f"fma_peak_{element}_{march}.so"
    flags = ["-O3", f"-march={march}", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC"]
    flags.append(f"-D{element.upper()}")
    subprocess.run([os.environ.get("CC", "cc"), *flags, source, "-o", library], check=True)
    gflops = ctypes.CDLL(str(library)).gflops
    gflops.argtypes, gflops.restype = [ctypes.c_int, ctypes.c_long], ctypes.c_double
    return max(gflops(threads, 20_000_000) for _ in range(10))
