"""Recorded calls of the forward kernels, which run again on a workspace without a return to Python.

A frozen model and the native engine both run these. Between kernels that have swept the caches, Python would
take a tenth of a large model's time for one clip, and half of a small one's.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from astm_fast.bindings import extensions
from astm_fast.bindings.array_steps import ARRAY_STEPS
from astm_fast.bindings.forward import KERNELS
from astm_fast.bindings.guard import FLOAT_BYTES, LINE_FLOATS, Guard, Shape, Struct, array_address

# Cache lines between two slots, by judgement. Each takes an odd number, so they fall into different sets.
_GAP = 6


class Slot:
    """A float32 tensor in the workspace: an input of the program, or an output of one of its steps."""

    __slots__ = "shape", "size"

    def __init__(self, shape: Shape) -> None:
        self.shape, self.size = tuple(shape), math.prod(shape)


class Step(NamedTuple):
    """A call of one of `KERNELS` or `ARRAY_STEPS`. `inputs` are its primitive's fields, by name.

    A tensor among them is a `Slot`, or a constant such as a weight.
    """

    kernel: str
    inputs: dict[str, Any]
    outputs: tuple[Slot, ...]


# Runs consecutive steps on each row of the workspaces, `(copies, size)`.
_Stage = Callable[[np.ndarray], None]


class Program:
    """Steps from `inputs` to `result`, with a place in the workspace for each slot.

    Every call is checked here, by the code that checks a layer's calls, and no kernel runs before `run`.
    `constants` is the guard for the tensors that are no slots. Threads may share a program.
    """

    def __init__(self, inputs: Sequence[Slot], steps: Sequence[Step], result: Slot, constants: Guard) -> None:
        self.inputs, self.steps, self.result, self._constants = inputs, steps, result, constants
        self._starts, self.size = _place(inputs, steps, result)
        self._linked: dict[tuple[ModuleType, int], list[_Stage]] = {}
        guard = _WorkspaceGuard(constants, self._starts, base=0, threads=1)
        for step in steps:
            check = KERNELS.get(step.kernel) or ARRAY_STEPS[step.kernel].check
            check(guard, _call(step.inputs), *step.outputs)

    def view(self, workspaces: np.ndarray, slot: Slot) -> np.ndarray:
        """The slot in each of the workspaces, `(copies, *slot.shape)`."""
        start = self._starts[slot]
        return workspaces[:, start : start + slot.size].reshape(-1, *slot.shape)

    def run(self, workspaces: np.ndarray, kernels: ModuleType, threads: int) -> None:
        """Run the steps in each row of `workspaces`, float32 `(copies, size)`, whose inputs are filled in.

        One copy shares each call among `threads`. Several have a thread each, and never wait for one another.
        """
        array_address("the workspaces", workspaces, "float32", (len(workspaces), self.size))
        if (kernels, threads) not in self._linked:
            self._linked[kernels, threads] = self._first_run(workspaces[:1], kernels, threads)
            workspaces = workspaces[1:]
        if len(workspaces):
            for stage in self._linked[kernels, threads]:
                stage(workspaces)

    def _first_run(self, workspace: np.ndarray, kernels: ModuleType, threads: int) -> list[_Stage]:
        """Run the steps one by one, and give the stages that repeat them."""
        stages: list[_Stage] = []
        for compiled, steps in itertools.groupby(self.steps, lambda step: step.kernel in KERNELS):
            if compiled:
                stages.append(self._run_kernels(list(steps), workspace, kernels, threads))
            else:
                stages.append(functools.partial(self._run_in_numpy, list(steps)))
                stages[-1](workspace)
        return stages

    def _run_kernels(
        self, steps: list[Step], workspace: np.ndarray, kernels: ModuleType, threads: int
    ) -> _Stage:
        """The extension keeps these calls as it makes them, so the stage repeats them all in one."""
        native: Any = extensions.load("_cpu")
        calls, base = native.Program(), workspace.ctypes.data
        guard = _WorkspaceGuard(self._constants, self._starts, base, threads)
        try:
            native.record_into(calls)
            for kernel, inputs, outputs in steps:
                getattr(kernels, kernel)(*KERNELS[kernel](guard, _call(inputs), *outputs))
        finally:
            native.record_into(None)
        offsets = [start * FLOAT_BYTES for start in self._starts.values()]
        calls.relocate({base + offset: offset for offset in offsets})
        return lambda workspaces: calls.run(workspaces.ctypes.data, len(workspaces), workspaces.strides[0])

    def _run_in_numpy(self, steps: list[Step], workspaces: np.ndarray) -> None:
        def array(value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(map(array, value))
            return self.view(workspaces, value) if isinstance(value, Slot) else value

        for kernel, inputs, outputs in steps:
            arrays = {name: array(value) for name, value in inputs.items()}
            ARRAY_STEPS[kernel].run(_call(arrays), *array(outputs))


def _call(inputs: dict[str, Any]) -> SimpleNamespace:
    """A primitive's stand-in. A program skips no body."""
    return SimpleNamespace(**inputs, bodies=None)


def slots_in(values: Any) -> list[Slot]:
    """The slots among these values, and within the tuples among them."""
    slots = []
    for value in values:
        if isinstance(value, Slot):
            slots.append(value)
        elif isinstance(value, tuple):
            slots += slots_in(value)
    return slots


def _place(inputs: Sequence[Slot], steps: Sequence[Step], result: Slot) -> tuple[dict[Slot, int], int]:
    """Each slot's start, and the workspace's size, in floats. A place is used again after its last reader."""
    written = [inputs, *(step.outputs for step in steps)]
    read = [[], *(slots_in(step.inputs.values()) for step in steps)]
    last_use = {slot: index for index, slots in enumerate(written) for slot in slots}
    last_use |= {slot: index for index, slots in enumerate(read) for slot in slots} | {result: len(written)}
    places: dict[Slot, tuple[int, int]] = {}  # the start and the room
    free: list[tuple[int, int]] = []  # the last one freed comes first, since it may still be in the cache
    size = 0
    for index, outputs in enumerate(written):
        for slot in outputs:
            if fitting := [place for place in free if place[1] >= slot.size]:
                places[slot] = min(fitting, key=lambda place: place[1])
                free.remove(places[slot])
            else:
                places[slot] = size, slot.size
                size += (slot.size // LINE_FLOATS + _GAP | 1) * LINE_FLOATS
        free[:0] = {places[slot]: None for slot in (*read[index], *outputs) if last_use[slot] == index}
    return {slot: start for slot, (start, _) in places.items()}, size


class _WorkspaceGuard(Guard):
    """Gives slots their addresses in the workspace at `base`, and leaves other tensors to `constants`."""

    def __init__(self, constants: Guard, starts: dict[Slot, int], base: int, threads: int) -> None:
        self._constants, self._starts, self._base, self._threads = constants, starts, base, threads

    def given(self, name: str, tensor: Any, shape: Shape) -> int:
        if not isinstance(tensor, Slot):
            return self._constants.given(name, tensor, shape)
        if tensor.shape != tuple(shape):
            raise ValueError(f"{name} must have shape {tuple(shape)}, not {tensor.shape}")
        return self._base + self._starts[tensor] * FLOAT_BYTES

    def threads(self) -> int:
        return self._threads

    def packed(self, packed: Any, shape: Shape) -> Struct:
        return self._constants.packed(packed, shape)
