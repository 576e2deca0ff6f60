"""A back end that runs the CPU kernels and notes their calls, as steps of a `bindings.program.Program`."""

import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from astm_fast.backends import cpu, load_backend
from astm_fast.bindings.forward import KERNELS
from astm_fast.bindings.program import Slot, Step, slots_in
from astm_fast.kernels.interface import map_tensors, tensors_of

NAME = "recording"
# A primitive's class has its kernel's name: `TemporalConv` for "temporal_conv".
_KERNEL_OF_CLASS = {name.replace("_", ""): name for name in KERNELS}
# Fields that only training uses: in a recording, norms are known beforehand and no body is skipped.
_UNUSED_FIELDS = "norm", "bodies"


class Trace(NamedTuple):
    """The steps from `inputs` to `result`, and the `constants` that they read: tensors that are no slots."""

    inputs: list[Slot]
    steps: list[Step]
    result: Slot
    constants: list[Tensor]


class _Tracer:
    """A tensor is a slot if it is an input, or if a step wrote it. Any other is taken for a constant."""

    def __init__(self, backend: Any) -> None:
        self.backend = backend
        self.steps: list[Step] = []
        self.constants: list[weakref.ref[Tensor]] = []
        self._slots = WeakIdKeyDictionary()  # so that activations are freed as in any other call

    def new_slot(self, tensor: Tensor) -> Slot:
        slot = self._slots[tensor] = Slot(tensor.shape)
        return slot

    def stand_in(self, tensor: Tensor) -> Slot | Tensor:
        return self._slots[tensor] if tensor in self._slots else tensor.detach()

    def add(self, kernel: str, fields: dict[str, Any], outputs: Sequence[Tensor]) -> None:
        inputs = {name: map_tensors(value, self.stand_in) for name, value in fields.items()}
        if slots_in(inputs.values()):  # a call that reads no slot makes a constant
            read = tensors_of(list(fields.values()))
            self.constants += [weakref.ref(tensor) for tensor in read if tensor not in self._slots]
            self.steps.append(Step(kernel, inputs, tuple(map(self.new_slot, outputs))))


_thread = threading.local()


def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    return cpu.empty(shape, dtype, device)


def pack(weight: Tensor, summed: int | None = None) -> Tensor:
    return _thread.tracer.backend.pack(weight, summed)


def fill(call: Any, *outputs: Any) -> Tensor | None:
    if kernel := _KERNEL_OF_CLASS.get(type(call).__name__.lower()):
        fields = {name: value for name, value in call._asdict().items() if name not in _UNUSED_FIELDS}
        _thread.tracer.add(kernel, fields, outputs)
    return _thread.tracer.backend.fill(call, *outputs)


def run(call: Any) -> Any:
    return call.run(sys.modules[__name__])


def noted(backend: str, step: str, out: Tensor, **inputs: Any) -> Tensor:
    """`out`, which PyTorch made of `inputs`. A recording notes it as that step of `bindings.array_steps`."""
    if backend == NAME:
        _thread.tracer.add(step, inputs, [out])
    return out


def trace(function: Callable[..., Tensor], inputs: Sequence[Tensor], backend: str = "cpu") -> Trace | None:
    """What `function`, which runs on this back end, does to `inputs`. The named `backend` has the kernels.

    A true constant outlives the call. So there is no trace if a step read a tensor that is gone by then,
    such as a result of PyTorch's, or if no step wrote the function's result.
    """
    tracer = _thread.tracer = _Tracer(load_backend(backend))
    slots = [tracer.new_slot(x) for x in inputs]
    try:
        result = tracer.stand_in(function(*inputs))
    finally:
        del _thread.tracer
    if not isinstance(result, Slot) or any(constant() is None for constant in tracer.constants):
        return None
    return Trace(
        slots, tracer.steps, result, tensors_of([list(step.inputs.values()) for step in tracer.steps])
    )
