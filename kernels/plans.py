"""A launcher's work for one set of shapes, worked out once.

Choosing tiles and finding the compiled kernels takes the host several times as long as launching them. A plan
keeps both, so that a later call only allocates its scratch memory and passes its tensors on.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
import triton
from torch import Tensor

from astm_fast.kernels import launch
from astm_fast.kernels.interface import allows_tf32, map_tensors, tensors_of
from astm_fast.kernels.launch import Launch

_ALIGNMENT = 16  # in bytes; Triton compiles another binary for a pointer that lacks it
_SEQUENCES = tuple, list
_TENSORS = frozenset((Tensor, torch.nn.Parameter))
_SCALARS = frozenset((type(None), bool, int, float, str))

Pick = Callable[[list[Any]], tuple[Any, ...]]


def describe(args: Sequence[Any]) -> tuple[Hashable, list[Tensor]]:
    """All that a plan for these arguments depends on, and their tensors in order."""
    key: list[Any] = []
    tensors: list[Tensor] = []
    _describe(args, key, tensors)
    first = tensors[0]
    return (first.device, first.dtype is torch.float32 and allows_tf32(), *key), tensors


def _describe(args: Sequence[Any], key: list[Any], tensors: list[Tensor]) -> None:
    """A step comes here with thousands of values, so the common types do without `isinstance`."""
    for arg in args:
        kind = type(arg)
        if kind in _SCALARS:
            key.append(arg)
        elif kind not in _TENSORS and isinstance(arg, _SEQUENCES):
            _describe(arg, key, tensors)
        elif kind in _TENSORS or isinstance(arg, Tensor):
            tensors.append(arg)
            key += arg.shape, arg.dtype, arg.data_ptr() % _ALIGNMENT
        else:
            key.append(arg)


def _options(step: Launch, capability: int) -> dict[str, Any]:
    return {
        "num_warps": step.tile.warps,
        "num_stages": step.tile.stages,
        # Left to itself, ptxas may spill a tensor-core kernel's values to reach a round number of registers.
        "maxnreg": step.tile.registers if step.constants.get("PRECISION") == "tf32" else None,
        "launch_pdl": capability >= 90,
        "enable_fp_fusion": True,
    }


def _picker(places: Sequence[int]) -> Pick:
    if len(places) == 1:
        return lambda values: (values[places[0]],)
    return operator.itemgetter(*places)


class Plan:
    """Calling it with the tensors of arguments that `describe` cannot tell from `args` runs the launcher.

    A run has one list of values: the caller's tensors, and then scratch memory, constants and tuples of
    earlier values. Each launch picks its arguments from that list.
    """

    def __init__(self, launcher: Callable[..., Any], args: Sequence[Any]) -> None:
        tensors = tensors_of(args)
        self.device, self.capability = tensors[0].device, launch.capability(tensors[0].device)
        # Stand-ins are all distinct, even where the caller gives one tensor twice.
        self.args = map_tensors(args, lambda tensor: launch.scratch(tensor, *tensor.shape))
        self.launches, result = launch.launches_of(launcher, self.args)

        self._places = {id(tensor): place for place, tensor in enumerate(tensors_of(self.args))}
        self._given = len(tensors)
        self._constants: list[Any] = []
        self._scratch: list[tuple[int, torch.Size, torch.dtype]] = []
        self._tuples: list[tuple[int, type, Pick]] = []
        self._picks = [self._pick(self._arguments(step)) for step in self.launches]
        self._result = self._place(result)
        self._steps: list[tuple[Callable[..., Any], Pick]] = []

    def _arguments(self, step: Launch) -> list[Any]:
        constants = step.constants | {"SM": self.capability}
        return [*step.args, *(constants[name] for name in step.kernel.arg_names[len(step.args) :])]

    def _pick(self, values: Sequence[Any]) -> Pick:
        return _picker([self._place(value) for value in values])

    def _place(self, value: Any) -> int:
        if id(value) in self._places:
            return self._places[id(value)]
        items = self._pick(value) if isinstance(value, tuple) and tensors_of(value) else None
        place = self._places[id(value)] = self._given + len(self._constants)
        self._constants.append(value)
        if items is not None:
            self._tuples.append((place, type(value), items))
        elif isinstance(value, Tensor):
            assert not value._is_view(), "a launch cannot take a view"
            self._scratch.append((place, value.shape, value.dtype))
        return place

    def _values(self, tensors: list[Tensor]) -> list[Any]:
        values = tensors + self._constants
        for place, shape, dtype in self._scratch:
            values[place] = launch.empty(shape, dtype, self.device)
        for place, kind, items in self._tuples:
            values[place] = tuple.__new__(kind, items(values))
        return values

    def compile(self, tensors: list[Tensor]) -> list[Any]:
        """Each launch's compiled kernel. This needs no GPU, only a Triton driver that names the target."""
        values = self._values(tensors)
        with self._on_device():
            return [
                step.kernel.warmup(*pick(values), grid=(step.programs,), **_options(step, self.capability))
                for step, pick in zip(self.launches, self._picks, strict=True)
            ]

    def load(self, tensors: list[Tensor]) -> set[Hashable]:
        """Make the plan ready to run. Returns what identifies its binaries."""
        if launch.INTERPRETED:
            runners = [functools.partial(_interpret, step) for step in self.launches]
            binaries: set[Hashable] = {repr((step.kernel.fn, step.constants)) for step in self.launches}
        else:
            kernels = self.compile(tensors)
            with self._on_device():
                pairs = zip(kernels, self.launches, strict=True)
                runners = [kernel[step.programs, 1, 1] for kernel, step in pairs]
            binaries = {kernel.hash for kernel in kernels}
        self._steps = list(zip(runners, self._picks, strict=True))
        return binaries

    def bound_launches(self, tensors: list[Tensor]) -> list[Callable[..., Any]]:
        """Each launch on its own, for a profile. They share their scratch memory, and take a `stream`."""
        values = self._values(tensors)
        return [functools.partial(runner, *pick(values)) for runner, pick in self._steps]

    def _on_device(self) -> contextlib.AbstractContextManager[Any]:
        return torch.cuda.device(self.device) if self.device.type == "cuda" else contextlib.nullcontext()

    def __call__(self, tensors: list[Tensor]) -> Any:
        """Launch on the current stream of the tensors' device."""
        if tensors[0].is_cuda and self.device.index != torch.cuda.current_device():
            with self._on_device():
                return self(tensors)
        values, stream = self._values(tensors), current_stream(self.device)
        for runner, pick in self._steps:
            runner(*pick(values), stream=stream)
        return values[self._result]


def current_stream(device: torch.device) -> int:
    return 0 if launch.INTERPRETED else triton.runtime.driver.active.get_current_stream(device.index)


def _interpret(step: Launch, *args: Any, stream: int) -> None:
    step.kernel[(step.programs,)](*args)
