"""BatchNorm statistics shared between processes."""

import weakref
from collections.abc import Callable

import torch.distributed as dist
from torch import Tensor

from astm_fast.kernels.interface import RAW_TERM

# Primitives take plain values only, so groups travel by name.
_GROUPS: "weakref.WeakValueDictionary[str, dist.ProcessGroup]" = weakref.WeakValueDictionary()


def group_name(group: "dist.ProcessGroup | None") -> str:
    """A name for the group (`None` is the world), or "" when this process is alone in it."""
    if not (dist.is_available() and dist.is_initialized()) or dist.get_world_size(group) == 1:
        return ""
    if group is None:
        return "world"
    _GROUPS[group.group_name] = group
    return group.group_name


def find_group(name: str) -> "dist.ProcessGroup | None":
    return None if name == "world" else _GROUPS[name]


def gather_moments(moments: Tensor, name: str, merge_into: Callable[[Tensor], object]) -> Tensor:
    """Moments with one part for each process of the group. `merge_into` writes this one's, `(1, 3, C)`."""
    group = find_group(name)
    parts = moments.new_zeros(dist.get_world_size(group), *moments.shape[1:])
    merge_into(parts.narrow(0, dist.get_rank(group), 1))
    dist.all_reduce(parts, group=group)  # unlike `all_gather`, it needs no copy for each process
    return parts


def reduce_sums(sums: Tensor, name: str) -> None:
    """Add up, in place, the terms that are linear in the sums. Parameter gradients stay local."""
    dist.all_reduce(sums[RAW_TERM:], group=find_group(name))
