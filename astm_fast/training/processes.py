"""Jobs in forked processes, which report to this one and never outlive it.

A fork starts at once, shares the clips, and knows every registered model. A spawned process would import
PyTorch and run the caller's script again.
"""

import multiprocessing
import os
import pickle
import signal
import sys
import threading
import traceback
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, NamedTuple

import torch

from astm_fast.training.monitor import Monitor, Relay


class Job(NamedTuple):
    """`work` leaves its result in files. The `label` stands before each line that it relays."""

    label: str
    work: Callable[[Relay | None], None]


def why_not_fork() -> str | None:
    if sys.platform != "linux":
        return "only Linux forks safely"
    if torch.accelerator.is_available():
        return "PyTorch cannot train in a forked process on a machine with a GPU"
    return "this process may not start others" if multiprocessing.current_process().daemon else None


def free_memory() -> int:
    """The bytes that this process may still take, on the machine and within its control groups."""
    lines = Path("/proc/meminfo").read_text().splitlines()
    free = [1024 * int(line.split()[1]) for line in lines if line.startswith("MemAvailable")]
    taken = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        own = Path(line.split(":", 2)[2])
        for group in (own, *own.parents):
            for file in (
                f"/sys/fs/cgroup{group}/memory.max",
                f"/sys/fs/cgroup/memory{group}/memory.limit_in_bytes",
            ):
                if os.access(file, os.R_OK) and (limit := Path(file).read_text().strip()).isdecimal():
                    free.append(int(limit) - taken)
    return min(free, default=0)


def run_jobs(jobs: Sequence[Job], workers: int, most: int, threads: int, monitor: Monitor) -> None:
    """Run the jobs in their order, `workers` at a time, each on so many `threads`.

    The last ones start early if that makes at `most` so many at once: three on two cores then take the time
    of one and a half, not of two. The first error ends all of them, and is raised here.
    """
    waiting, running = deque(jobs), dict[Any, tuple[Job, BaseProcess]]()
    try:
        with monitor.bars() as draw:
            while waiting or running:
                while waiting and (len(running) < workers or len(running) + len(waiting) <= most):
                    reader, writer = multiprocessing.Pipe(duplex=False)
                    with writer:
                        job = waiting.popleft()
                        process: BaseProcess = multiprocessing.get_context("fork").Process(
                            target=_serve, args=(job, threads, writer), daemon=True
                        )
                        process.start()
                        running[reader] = job, process
                for ready in wait(list(running)):
                    job, process = running[ready]
                    match _receive(ready):
                        case "line", text:
                            monitor.say(f"[{job.label}] {text}")
                        case "bar", name, count, total:
                            draw(job.label, f"[{job.label}] {name}", count, total)
                        case "warning", text, category, file, line:
                            warnings.warn_explicit(text, category, file, line)
                        case "error", error, trace:
                            raise error from RuntimeError(f"in the process of [{job.label}]:\n{trace}")
                        case None:
                            process.join()
                            del running[ready]
                            draw(job.label, None, 0, None)
                            _require_success(job, process.exitcode)
    finally:
        for _, process in running.values():
            process.kill()  # every file is written in one step
        for _, process in running.values():
            process.join()


def _receive(reader: Any) -> tuple[Any, ...] | None:
    """None once the process has ended."""
    try:
        return reader.recv()
    except (EOFError, OSError):
        reader.close()
        return None


def _require_success(job: Job, code: int | None) -> None:
    if code:
        how = f"by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"with exit status {code}"
        cause = ", perhaps for want of memory" if code == -signal.SIGKILL else ""
        raise ChildProcessError(
            f"the process that trained [{job.label}] has ended {how}{cause}; "
            "--resume --workers 1 goes on with one at a time"
        )


def _serve(job: Job, threads: int, writer: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent
    # OpenMP would wait for ever for the parent's team of threads. A new thread gets a team of its own.
    threading.Thread(target=_work, args=(job, threads, writer), daemon=True).start()
    if parent := multiprocessing.parent_process():
        parent.join()
    os._exit(1)


def _work(job: Job, threads: int, writer: Connection) -> None:
    def relay(*message: Any) -> None:
        writer.send(message)

    def relay_warning(message: Warning | str, category: type, file: str, line: int, *_: Any) -> None:
        relay("warning", str(message), _portable(category, UserWarning), file, line)

    status = 1
    try:
        warnings.showwarning = relay_warning  # type: ignore[assignment]
        torch.set_num_threads(threads)
        job.work(relay)
        status = 0
    except BaseException as error:
        relay("error", _portable(error, RuntimeError(repr(error))), traceback.format_exc())
    finally:
        os._exit(status)


def _portable(value: Any, otherwise: Any) -> Any:
    try:
        return pickle.loads(pickle.dumps(value))
    except Exception:
        return otherwise
