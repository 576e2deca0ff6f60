"""Lets a plain model on a CPU keep what it derives from its parameters, without ever using stale values.

Version counters miss writes through `.data`, NumPy or a fused optimiser, so each call compares the bytes
themselves. That takes a fraction of the time of deriving everything again.
"""

import operator
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from astm_fast.backends import cpu


class Snapshot(NamedTuple):
    """Where a model's tensors were, its modules' attributes, a copy of the tensors, and the constants."""

    addresses: list[int]
    settings: list[Any]
    values: Tensor
    constants: dict[Hashable, Any]


def all_modules(model: nn.Module) -> list[nn.Module]:
    """As `model.modules()`, without its generators and names."""
    modules = [model]
    for module in modules:
        modules.extend(child for child in module._modules.values() if child is not None)
    return modules


def is_stock_class(kind: type) -> bool:
    return kind.__module__.startswith(("astm_fast.", "torch.nn.modules."))


def _settings(modules: list[nn.Module]) -> list[Any]:
    """What the constants may depend on. Classes of the user's get no programs, and may count their calls."""
    root, *others = modules
    own = {name: value for name, value in vars(root).items() if name != "_snapshot"}
    settings: list[Any] = [type(root), *(own.values() if is_stock_class(type(root)) else ())]
    for module in others:
        kind, attributes = type(module), vars(module)
        settings += module, kind, *module._forward_hooks, *module._forward_pre_hooks
        settings += attributes.values() if is_stock_class(kind) else [attributes.get("eps")]
    return settings


def refreshed(snapshot: Snapshot | None, modules: list[nn.Module]) -> Snapshot | None:
    """`snapshot` if nothing has changed since it was taken, else a new one, if changes can be seen at all."""
    tensors = [
        tensor
        for module in modules
        for tensor in (*module._parameters.values(), *module._buffers.values())
        if tensor is not None
    ]
    addresses = [tensor.data_ptr() for tensor in tensors]
    settings = _settings(modules) + tensors  # constants are kept under the objects that they come from
    if (
        snapshot is not None
        and snapshot.addresses == addresses
        and len(snapshot.settings) == len(settings)
        and all(map(operator.is_, snapshot.settings, settings))
        and cpu.same_bytes(tensors, snapshot.values)
    ):
        return snapshot
    unregistered = any(isinstance(value, Tensor) for module in modules for value in vars(module).values())
    if unregistered or not all(tensor.is_cpu and tensor.is_contiguous() for tensor in tensors):
        return None
    values = torch.cat([tensor.detach().view(-1).view(torch.uint8) for tensor in tensors])
    return Snapshot(addresses, settings, values, {})
