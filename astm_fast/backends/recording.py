"""A back end that runs the CPU kernels and records their calls, so that they can run again without Python.

Between kernels that have swept the caches, Python takes a tenth of a large model's time for one clip, and
half of a small one's.
"""

import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from astm_fast.backends import cpu, load_backend
from astm_fast.bindings import extensions
from astm_fast.kernels.interface import tensors_of

NAME = "recording"
_LINE = 16  # floats in a cache line
_GAP = 6  # cache lines between two tensors


class Program(NamedTuple):
    """Kernel calls on a workspace of `size` floats, which starts with the input, and on `fixed` tensors."""

    calls: Any
    size: int
    result: slice
    shape: torch.Size
    fixed: list[Tensor]
    addresses: list[int]

    def is_valid(self) -> bool:
        """Whether the fixed tensors are still where they were. `share_memory_`, for one, moves them."""
        return [tensor.data_ptr() for tensor in self.fixed] == self.addresses

    def __call__(self, x: Tensor) -> Tensor:
        """`x` has the recorded shape, or a multiple of its bodies: then a thread takes each part.

        The result may be a strided view, which keeps the workspace alive.
        """
        copies = len(x) // self.shape[0]
        workspaces = cpu.empty((copies, self.size), x.dtype, x.device)
        workspaces[:, : x.numel() // copies] = x.view(copies, -1)
        self.calls.run(workspaces.data_ptr(), copies, self.size * x.element_size())
        return workspaces[:, self.result].reshape(len(x), *self.shape[1:])


class _Tensors:
    """The tensors that kernels touch in one recording."""

    def __init__(self) -> None:
        self.own: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        # Tensors that shared an address in the recording can share one in the workspace.
        self.sizes: dict[int, int] = {}
        self.others: list[weakref.ref[Tensor]] = []

    def adopt(self, tensor: Tensor) -> Tensor:
        address = tensor.data_ptr()
        self.own[address], self.sizes[address] = tensor, max(self.sizes.get(address, 0), tensor.numel())
        return tensor

    def is_own(self, tensor: Tensor) -> bool:
        return self.own.get(tensor.data_ptr()) is tensor


_thread = threading.local()


def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    return _thread.tensors.adopt(cpu.empty(shape, dtype, device))


def pack(weight: Tensor) -> Tensor:
    packed = _thread.backend.pack(weight)
    _thread.tensors.others.append(weakref.ref(weight))
    return packed


def fill(call: Any, *outputs: Any) -> Tensor | None:
    tensors: _Tensors = _thread.tensors
    touched = tensors_of((call, outputs))
    tensors.others += [weakref.ref(tensor) for tensor in touched if not tensors.is_own(tensor)]
    return _thread.backend.fill(call, *outputs)


def run(call: Any) -> Any:
    return call.run(sys.modules[__name__])


def record(function: Callable[[Tensor], Tensor], x: Tensor, backend: str = "cpu") -> Program | None:
    """A program that does to inputs of this shape what `function`, which runs on this back end, does to `x`.

    Its kernels are those of the named `backend`.
    There is no program if a kernel read a result of PyTorch's from this call, or if none wrote the result.
    """
    native: Any = extensions.load("_cpu")
    calls, tensors = native.Program(), _Tensors()
    _thread.tensors, _thread.backend = tensors, load_backend(backend)
    tensors.adopt(x)
    try:
        native.record_into(calls)
        out = function(x)
    finally:
        native.record_into(None)
        del _thread.tensors, _thread.backend
    fixed = [tensor.detach() for other in tensors.others if (tensor := other()) is not None]
    addresses = [tensor.data_ptr() for tensor in fixed]
    # A tensor that was made meanwhile may lie where an activation did, and would be taken for it.
    if len(fixed) < len(tensors.others) or tensors.sizes.keys() & addresses or not tensors.is_own(out):
        return None
    starts, size = {}, 0
    for address, floats in tensors.sizes.items():
        starts[address] = size
        lines = floats // _LINE + _GAP
        if lines % 2 == 0:
            lines += 1  # so that the tensors do not fall into the same cache sets
        size += lines * _LINE
    calls.relocate({address: start * x.element_size() for address, start in starts.items()})
    first = starts[out.data_ptr()]
    return Program(calls, size, slice(first, first + out.numel()), out.shape, fixed, addresses)
