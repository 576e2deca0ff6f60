"""The little that training and evaluation need from several processes. Each works in one process too."""

import datetime
import gc
import os
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

# Imported once a group exists, as the first optimiser would do, this module holds on to the group for good.
# Its threads then outlive the interpreter, and can abort a process that has finished its work.
import torch.distributed.nn
from torch import Tensor

T = TypeVar("T")

# Preparing a large data set can take hours. A process that dies still ends the wait at once.
_PATIENCE = datetime.timedelta(days=30)
_host_groups: "weakref.WeakValueDictionary[int, dist.ProcessGroup]" = weakref.WeakValueDictionary()


def _joined() -> bool:
    return dist.is_available() and dist.is_initialized()


def rank() -> int:
    return dist.get_rank() if _joined() else 0


def world_size() -> int:
    return dist.get_world_size() if _joined() else 1


def is_main() -> bool:
    """Whether this process writes and prints. It also answers after the group has been left."""
    return (rank() if _joined() else int(os.environ.get("RANK", 0))) == 0


@contextmanager
def process_group(device: torch.device) -> Iterator[None]:
    """Make `device` current, and join the processes that torchrun started unless the caller has."""
    with torch.cuda.device(device if device.type == "cuda" else -1):
        if _joined() or int(os.environ.get("WORLD_SIZE", 1)) == 1:
            yield
            return
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        try:
            yield
        finally:
            gc.collect()  # DistributedDataParallel holds the group too
            dist.destroy_process_group()


def _host_group() -> "dist.ProcessGroup":
    """All processes again, for exchanges between the hosts, where NCCL would give up after ten minutes."""
    world = id(dist.group.WORLD)
    if (group := _host_groups.get(world)) is None:
        group = _host_groups[world] = dist.new_group(backend="gloo", timeout=_PATIENCE)
    return group


def from_each_process(own: T) -> list[T]:
    """Every process's value, in their order. It waits for the slowest, however long that takes."""
    if world_size() == 1:
        return [own]
    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, own, _host_group())
    return values


def on_main(action: Callable[[], T]) -> T:
    """Run `action` in the first process alone. Every process waits for its result, or its error."""
    if world_size() == 1:
        return action()
    group = _host_group()  # made first, while no process is busy
    outcome: list[Any] = [None, None]
    if rank() == 0:
        try:
            outcome[0] = action()
        except (ValueError, OSError) as error:
            outcome[1] = error
    dist.broadcast_object_list(outcome, 0, group)
    dist.barrier(group)  # another machine may still be reading its own copy of the data
    if outcome[1] is not None:
        raise outcome[1]
    return outcome[0]


def own_share(items: np.ndarray) -> np.ndarray:
    """This process's part of the last axis. Parts differ by at most one item, and none is padded."""
    return np.array_split(items, world_size(), axis=-1)[rank()]


def sum_over_processes(tensor: Tensor) -> Tensor:
    if world_size() > 1:
        dist.all_reduce(tensor)
    return tensor


def average_gradients(parameters: Iterable[Tensor]) -> None:
    """One all-reduce for all. These models' gradients are a few MB, too few to gain from an early start."""
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    flat = torch.cat([gradient.reshape(-1) for gradient in gradients]).div_(world_size())
    dist.all_reduce(flat)
    parts = flat.split([gradient.numel() for gradient in gradients])
    torch._foreach_copy_(gradients, [part.view_as(own) for part, own in zip(parts, gradients, strict=True)])


def share_tensors(tensors: Iterable[Tensor]) -> None:
    """Give every process the first one's values, in place."""
    for tensor in tensors if world_size() > 1 else ():
        dist.broadcast(tensor.detach(), 0)


def share_buffers(model: torch.nn.Module) -> None:
    """Give every process the first one's running statistics, which are the ones that get saved."""
    share_tensors(model.buffers())
