"""What the native engine takes from the machine: its kernels, its threads and memory to work in."""

import functools
import os
import threading
from typing import Any

import numpy as np

from astm_fast.bindings import extensions
from astm_fast.bindings.guard import aligned_zeros

_importing_process = os.getpid()
_thread = threading.local()


@functools.cache
def kernels() -> Any:
    """The kernels of the fastest instruction set that this processor runs."""
    native: Any = extensions.load("_cpu")
    if native is None:
        raise RuntimeError(f"an exported model needs the C++ kernels, but {extensions.why_not('_cpu')}")
    return getattr(native, native.isas[-1])


def thread_count() -> int:
    """`OMP_NUM_THREADS`, or else the cores that this process may use.

    After a fork it is 1, since OpenMP would wait for ever for the threads of the parent.
    """
    if os.getpid() != _importing_process:
        return 1
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if asked.isdecimal() and int(asked):
        return int(asked)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def workspaces(copies: int, size: int) -> np.ndarray:
    """This thread's memory, `(copies, size)`, until its next call. Models share it, so it stays cached."""
    memory = getattr(_thread, "memory", None)
    if memory is None or len(memory) < copies * size:
        memory = _thread.memory = aligned_zeros(copies * size)
    return memory[: copies * size].reshape(copies, size)
