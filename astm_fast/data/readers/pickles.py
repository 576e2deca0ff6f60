"""Pickles of plain containers and NumPy arrays, read without running anything that they name.

Even NumPy's own constructors can be made to read arbitrary memory. So none is called: a pickle gets small
stand-ins that only collect its bytes, and `numpy.frombuffer` makes the arrays.
"""

import io
import mmap
import pickle
import pickletools
from pathlib import Path
from typing import IO, Any

import numpy as np

from astm_fast.data.limits import MAX_PICKLE_BYTES, check_file


class _Dtype:
    def __init__(self, code: str, *_: Any) -> None:
        if not isinstance(code, str) or code[0] not in "fiubUSO" or not code[1:].isdecimal():
            raise ValueError("it holds an array of something other than numbers or text")
        self.dtype = np.dtype(code if code[0] != "O" else "O")

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class PickledArray:
    """An array in a pickle. `array` is the array itself."""

    array = np.zeros(0)

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, dtype, fortran, data = state
        self.array = _values(data, dtype).reshape(shape, order="F" if fortran else "C")


def _values(data: Any, dtype: _Dtype) -> np.ndarray:
    if dtype.dtype.hasobject and isinstance(data, list):
        return np.fromiter(data, object)
    # Python 2 wrote bytes as text.
    return np.frombuffer(_encode(data) if isinstance(data, str) else data, dtype.dtype)


def _from_buffer(data: Any, dtype: _Dtype, shape: tuple[int, ...], order: str, *axes: Any) -> PickledArray:
    result = PickledArray()
    result.__setstate__((1, shape, dtype, order == "F", data))
    if axes and axes[0]:
        result.array = result.array.transpose(axes[0])
    return result


def _scalar(dtype: _Dtype, data: Any) -> Any:
    return _values(data, dtype).item()


def _encode(text: str = "", _: str = "") -> bytes:
    return text.encode("latin1")


_STAND_INS: dict[str, dict[str, Any]] = {
    "numpy": {
        "ndarray": PickledArray,
        "_reconstruct": PickledArray,
        "dtype": _Dtype,
        "_frombuffer": _from_buffer,
        "scalar": _scalar,
    },
    "_codecs": {"encode": _encode},
    "collections": {"OrderedDict": dict},
    "builtins": {"bytes": _encode, "set": list},
    "__builtin__": {"bytes": _encode, "set": list},
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        stand_in = _STAND_INS.get(module.partition(".")[0], {}).get(name)
        if stand_in is None:
            raise ValueError(f"it asks for {module}.{name}; only plain containers and NumPy arrays are read")
        # A new function each time, because a pickle can set attributes on whatever it is given.
        return lambda *arguments: stand_in(*arguments)


def load_pickle(path: Path) -> Any:
    check_file(path, MAX_PICKLE_BYTES)
    with path.open("rb") as file:
        with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            _check_claims(content)
        return _load(file)


def parse_pickle(content: bytes) -> Any:
    _check_claims(content)
    return _load(io.BytesIO(content))


def _load(file: IO[bytes]) -> Any:
    try:
        return _Unpickler(file, encoding="latin1").load()
    except (TypeError, AttributeError, LookupError, MemoryError) as error:
        raise ValueError(f"the pickle is damaged ({error})") from None


def _check_claims(content: Any) -> None:
    """The unpickler allocates whatever length or memo index it is told, so walk through the file first."""
    try:
        for count, (opcode, argument, _) in enumerate(pickletools.genops(content)):
            limit = {"PUT": count + 1, "LONG_BINPUT": count + 1, "FRAME": len(content)}.get(opcode.name)
            if limit is not None and isinstance(argument, int) and argument > limit:
                raise ValueError(f"{opcode.name} claims {argument:,}")
    except ValueError as error:
        raise ValueError(f"not a whole pickle ({error})") from None


def as_list(value: Any, what: str) -> list[Any]:
    if isinstance(value, PickledArray) and value.array.ndim == 1:
        return list(value.array.tolist())
    if not isinstance(value, list | tuple):
        raise ValueError(f"{what} should be a list")
    return list(value)
