"""Reads a recording, which may come from anywhere, into checked programs. Nothing here runs a step.

A recording is JSON data and weights, in float32 or quantised. It names its tensors and holds no offset or
address, so places in memory are only ever chosen here. `engines.recorder` writes it:

    {"version": 1, "input_shape": [C, T, V, M], "networks": [network, ...]}

A network has these keys. The model's logits are the sum over its networks.

    streams       null; or the "layout", "names" and "scored" of the streams that it makes of the input first
    scale, shift  the input norm: names of weights (M, 1, V, C)
    blocks        a program from one body's channels, (1, T, V, c) for each input, to (1, steps, v, width)
    head          a program from the mean of that over joints and people, to (1, steps, 1, classes)
    spread        null for one class a clip; or the name of a weight (steps, frames), from steps to frames
    factor        on its logits

A program is {"inputs": {name: shape}, "steps": [step, ...], "result": name}, and a step is
{"kernel": name, "inputs": {field: value}, "outputs": [[name, shape], ...]}. Among a step's inputs, a string
names a weight, an input of the program or an earlier output.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from astm_fast.bindings import int8
from astm_fast.bindings.array_steps import ARRAY_STEPS
from astm_fast.bindings.forward import KERNELS
from astm_fast.bindings.guard import Guard, Shape, Struct, aligned_zeros, array_address, packed_floats
from astm_fast.bindings.program import Program, Slot, Step
from astm_fast.engines.native import processor

VERSION = 1

# Every whole number in a recording is below this, as the layers' strides are, so no size overflows.
_NUMBER_LIMIT = 2**15
# The floats that one clip may take in any one array: 256 MB, a judgement that is far above any model's need.
MAX_FLOATS = 2**26


class OtherRelease(ValueError):
    """The recording may be sound, but this release cannot run it."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"this release of astm_fast cannot run the model: {cause}; export it again")


def read_shape(value: Any, *ranks: int) -> Struct:
    """A list of so many sizes, each at least 1."""
    if len(value) not in ranks or not all(type(size) is int and 0 < size < _NUMBER_LIMIT for size in value):
        raise ValueError(f"a shape has too many or too few axes, or one outside 1 to {_NUMBER_LIMIT - 1}")
    return tuple(value)


class Weights(Guard):
    """A recording's weights, and the room for those that the kernels want packed."""

    def __init__(self, arrays: Mapping[str, np.ndarray | int8.Quantised]) -> None:
        self._arrays = arrays
        self._checked: dict[str, np.ndarray] = {}
        self._packed: dict[str, np.ndarray] = {}

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self._checked:
            array = self._arrays.get(name)
            if isinstance(array, int8.Quantised):
                array = array.floats()
            if not isinstance(array, np.ndarray) or array.dtype != np.float32:
                raise ValueError(f"it has no float32 weight {name!r}")
            read_shape(array.shape, 1, 2, 3, 4, 5)
            self._checked[name] = np.require(array, requirements=["C", "ALIGNED"])
        return self._checked[name]

    def shaped(self, name: str, shape: Shape) -> np.ndarray:
        self.given(name, self[name], shape)
        return self[name]

    def with_packed(self, name: str) -> tuple[np.ndarray | int8.Quantised, np.ndarray]:
        """A product's weight `(taps, C_out, C_in)`, and the room that `pack` fills. Bytes need no kernel."""
        if isinstance(weight := self._arrays.get(name), int8.Quantised):
            read_shape(weight.shape, 3)
            return weight, int8.pack(weight)
        if name not in self._packed:
            self._packed[name] = aligned_zeros(packed_floats(read_shape(self[name].shape, 3)))
        return self[name], self._packed[name]

    def pack(self) -> None:
        """Lay the products' weights out for this processor."""
        for name, packed in self._packed.items():
            struct = self.weight_struct(self[name], None, self[name].shape[2])
            processor.kernels().pack(struct, 1, packed.ctypes.data)

    def given(self, name: str, tensor: Any, shape: Shape) -> int:
        if isinstance(tensor, int8.Quantised) and name == "weight":
            array_address(name, tensor.values, "int8", shape)
            return 0  # the kernels read only its packed form
        if not isinstance(tensor, np.ndarray):
            raise ValueError(f"{name} must be a tensor")
        return array_address(name, tensor, "float32", shape)

    def packed(self, packed: np.ndarray, shape: Shape) -> Struct:
        if packed.dtype != np.int8:
            return super().packed(packed, shape)
        return 0, 0, array_address("packed weight", packed, "int8", (int8.packed_bytes(shape),))


def read_program(description: Mapping[str, Any], weights: Weights) -> Program:
    """The program, once every call in it has passed the checks of its kernel."""
    slots: dict[str, Slot] = {}

    def new_slot(name: str, shape: Any) -> Slot:
        if name in slots:
            raise ValueError(f"it writes {name!r} twice")
        slots[name] = Slot(read_shape(shape, 4, 5))
        return slots[name]

    def read_value(value: Any) -> Any:
        if isinstance(value, str):
            return slots[value] if value in slots else weights[value]
        if value is None or (isinstance(value, int) and 0 <= value < _NUMBER_LIMIT):
            return value
        raise ValueError(f"a kernel cannot take {value!r:.40}")

    def read_field(field: str, value: Any) -> Any:
        if field == "weight":
            return weights.with_packed(value)
        if field == "scale":
            return float(value)
        return tuple(map(read_value, value)) if isinstance(value, list) else read_value(value)

    inputs = [new_slot(name, shape) for name, shape in description["inputs"].items()]
    steps = []
    for step in description["steps"]:
        kernel = step["kernel"]
        if kernel not in KERNELS and kernel not in ARRAY_STEPS:
            raise OtherRelease(f"it calls the unknown kernel {kernel!r:.40}")
        fields = {field: read_field(field, value) for field, value in step["inputs"].items()}
        steps.append(Step(kernel, fields, tuple(new_slot(*output) for output in step["outputs"])))
    program = Program(inputs, steps, slots[description["result"]], weights)
    if program.size > MAX_FLOATS:
        raise ValueError(f"it asks for a workspace of {program.size:,} numbers for each person")
    return program
