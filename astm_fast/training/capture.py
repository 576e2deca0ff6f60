"""Capturing a function as a CUDA graph, and going on without one when that fails."""

import contextlib
import functools
import gc
import warnings
from collections.abc import Callable

import torch

from astm_fast import distributed

# Graphs whose capture CUDA invalidated, and to which PyTorch may still hold a pointer; see `_recover`.
_abandoned: list["torch.cuda.CUDAGraph"] = []
# An error of CUDA's is followed by several lines of general advice. The length is a judgement.
_REASON_LENGTH = 300


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One stream for every warm-up and capture: cuBLAS keeps a workspace for each stream that it has seen."""
    return torch.cuda.Stream(device)


def capture(
    function: Callable[[], None], warm_up: Callable[[], None], device: torch.device, together: bool = False
) -> "torch.cuda.CUDAGraph | None":
    """The graph of `function`, which has not run yet, or `None` with a warning.

    Processes that capture `together` all get a graph or none does, because NCCL needs them to agree.
    """
    stream, failure = _capture_stream(device), None
    stream.wait_stream(torch.cuda.current_stream())
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        warm_up()
        gc.collect()  # an earlier graph that is collected during the capture would abort it
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        pool = torch.cuda.graph_pool_handle()
        try:
            _record(graph, function, pool)
        except RuntimeError as error:
            failure = " ".join(str(error.__context__ or error).split())[:_REASON_LENGTH]
            _recover(graph, device, pool)
    torch.cuda.current_stream().wait_stream(stream)
    failures = distributed.from_each_process(failure) if together else [failure]
    if reason := next(filter(None, failures), None):
        warnings.warn(f"training goes on without a CUDA graph, which is slower: {reason}", stacklevel=2)
        return None
    return graph


def _record(
    graph: "torch.cuda.CUDAGraph", function: Callable[[], object], pool: tuple[int, int] | None
) -> None:
    # NCCL's watchdog thread polls its events meanwhile, which the default mode takes for an error.
    graph.capture_begin(pool=pool, capture_error_mode="thread_local")  # type: ignore[arg-type]
    try:
        function()
    finally:
        graph.capture_end()


def _recover(graph: "torch.cuda.CUDAGraph", device: torch.device, pool: tuple[int, int]) -> None:
    """A capture that CUDA has invalidated leaves the allocators and the random generator as if it went on.

    The device's allocator can be told that it is over. That of pinned host memory has no such call in Python:
    in torch 2.11 it goes on asking `graph`, by a raw pointer, whether an allocation belongs to its capture.
    A living graph always says no, so it is kept. An empty capture then resets the generator.
    """
    # This raises if PyTorch has ended both pools itself: the error was not CUDA's, or the release is newer.
    with contextlib.suppress(RuntimeError):
        torch._C._cuda_endAllocateToPool(device.index, pool)
        _abandoned.append(graph)
        torch._C._cuda_releasePool(device.index, pool)  # steps without a graph need that memory
    _record(torch.cuda.CUDAGraph(), lambda: torch.zeros(1, device=device), None)
