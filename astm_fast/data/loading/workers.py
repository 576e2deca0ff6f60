"""Reading many files on all cores, in order, with only a few of them in memory at a time."""

import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from typing import TypeVar

from astm_fast.data.loading.sources import Entry

T = TypeVar("T")

# A worker's task ends at this many files or bytes.
_TASK_FILES, _TASK_BYTES = 64, 8 << 20
# Less than this in all is not worth starting workers.
_SMALL_SOURCE_BYTES = 4 << 20
_MAX_WORKERS = 16


def map_files(
    read: Callable[[Entry], T], entries: list[Entry], workers: int | None
) -> Generator[T, None, None]:
    if workers is None:
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        workers = (
            min(cores, _MAX_WORKERS) if sum(entry.size for entry in entries) > _SMALL_SOURCE_BYTES else 1
        )
    if workers == 1:
        yield from map(read, entries)
        return
    pool = _pool(workers)
    running: deque[Future[list[T]]] = deque()
    try:
        for task in _tasks(entries):
            running.append(pool.submit(_run, read, task))
            if len(running) > 2 * workers:
                yield from running.popleft().result()
        for future in running:
            yield from future.result()
    finally:
        pool.shutdown(cancel_futures=True)


def _run(read: Callable[[Entry], T], task: list[Entry]) -> list[T]:
    return list(map(read, task))


def _tasks(entries: list[Entry]) -> Iterator[list[Entry]]:
    start = size = 0
    for end, entry in enumerate(entries, 1):
        size += entry.size
        if size >= _TASK_BYTES or end - start == _TASK_FILES or end == len(entries):
            yield entries[start:end]
            start, size = end, 0


def _pool(workers: int) -> Executor:
    """Forked workers, since spawned ones would run the caller's script again; else threads."""
    if sys.platform != "linux" or multiprocessing.current_process().daemon:
        return ThreadPoolExecutor(workers)
    return ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start_worker)


def _start_worker() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which shuts the pool down
    threading.Thread(target=_end_with_parent, daemon=True).start()
    # Once glibc has freed a large block, it keeps smaller ones for reuse and no file pays for page faults.
    bytes(2 * _TASK_BYTES)


def _end_with_parent() -> None:
    """A worker that outlived a killed parent would hold the store's lock for ever."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
