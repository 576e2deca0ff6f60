"""What the native engine takes from the machine: its kernels, its threads and memory to work in."""

import functools
import math
import os
import threading
import time
import weakref
from typing import Any

import numpy as np

from astm_fast.bindings import extensions
from astm_fast.bindings.guard import aligned_zeros
from astm_fast.bindings.program import Program

# Threads that have lost time rest for so many times as long, so trying them costs a twentieth of the time.
# The limit is for a process that was suspended.
_REST, _MOST_SECONDS_OF_REST = 20, 5.0
# Waking the threads and filling their caches may take so long, even on an idle machine. A judgement.
_WAKING_SECONDS = 5e-4

_importing_process = os.getpid()
_thread = threading.local()
# The least seconds in which one thread has run each program.
_seconds_alone: weakref.WeakKeyDictionary[Program, float] = weakref.WeakKeyDictionary()
_resting_until = 0.0


@functools.cache
def kernels() -> Any:
    """The kernels of the fastest instruction set that this processor runs."""
    native: Any = extensions.load("_cpu")
    if native is None:
        raise RuntimeError(f"an exported model needs the C++ kernels, but {extensions.why_not('_cpu')}")
    return getattr(native, native.isas[-1])


def thread_count() -> int:
    """`OMP_NUM_THREADS`, or else the cores that this process may use.

    After a fork it is 1, since OpenMP would wait for ever for the threads of the parent. So it is while
    the threads rest: see `run`.
    """
    if os.getpid() != _importing_process or time.perf_counter() < _resting_until:
        return 1
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if asked.isdecimal() and int(asked):
        return int(asked)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def threads_for(program: Program) -> int:
    """Its first run is on one thread, which shows how long that takes."""
    return thread_count() if program in _seconds_alone else 1


def run(program: Program, memory: np.ndarray, threads: int) -> None:
    """`program.run`, which gives the same bits on any number of threads.

    Threads spin for one another after every kernel. If other work has taken one's core, each such wait lasts
    a turn of the scheduler, and a small model takes dozens of times as long as on one thread. So whenever
    they were slower than one thread, they rest.
    """
    global _resting_until
    start = time.perf_counter()
    program.run(memory, kernels(), threads)
    end, alone = time.perf_counter(), _seconds_alone.get(program, math.inf)
    if threads == 1:
        _seconds_alone[program] = min(alone, end - start)
    elif (lost := end - start - len(memory) * alone - _WAKING_SECONDS) > 0:
        _resting_until = end + min(_REST * lost, _MOST_SECONDS_OF_REST)


def workspaces(copies: int, size: int) -> np.ndarray:
    """This thread's memory, `(copies, size)`, until its next call. Models share it, so it stays cached."""
    memory = getattr(_thread, "memory", None)
    if memory is None or len(memory) < copies * size:
        memory = _thread.memory = aligned_zeros(copies * size)
    return memory[: copies * size].reshape(copies, size)
