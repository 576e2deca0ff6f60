"""NumPy files. An array's header is checked before its data is read, and no pickle is ever loaded."""

import math
import tokenize
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from astm_fast.data.clip import Hints, Recording, check_points_shape
from astm_fast.data.limits import MAX_VALUES, check_count

_POINTS_KEYS = ("points", "keypoints", "keypoint")
_SCORE_WORDS = ("score", "conf", "visib")
# With more people than this and than frames, the first two axes are taken to be swapped.
_PLAUSIBLE_PEOPLE = 8


class ArrayFile:
    """An array in `.npy` form, of `size` bytes, read whole or one row at a time."""

    def __init__(self, file: IO[bytes], size: int) -> None:
        formats = np.lib.format
        try:
            old = formats.read_magic(file) == (1, 0)
            header = (formats.read_array_header_1_0 if old else formats.read_array_header_2_0)(file)
        except (ValueError, TypeError, SyntaxError, tokenize.TokenError):
            raise ValueError("not an array as numpy.save writes it") from None
        self.shape, self._fortran, self.dtype = header
        self._file, self._size = file, size - file.tell()

    def read(self) -> np.ndarray:
        check_count(math.prod(self.shape), MAX_VALUES, "values")
        self._check()
        return self._next(self.shape)

    def rows(self) -> Iterator[np.ndarray]:
        self._check()
        if self._fortran:
            raise ValueError("the array is in Fortran order; save numpy.ascontiguousarray of it")
        return (self._next(self.shape[1:]) for _ in range(self.shape[0]))

    def _check(self) -> None:
        if self.dtype.kind not in "fiub":
            raise ValueError(f"it holds {self.dtype.name} values, not numbers; save one numeric array a clip")
        if (
            not 0 <= math.prod(self.shape) * self.dtype.itemsize <= self._size
            or min(self.shape, default=0) < 0
        ):
            raise ValueError(f"it claims shape {self.shape}, but is cut short after {self._size:,} bytes")

    def _next(self, shape: tuple[int, ...]) -> np.ndarray:
        values = np.frombuffer(self._file.read(math.prod(shape) * self.dtype.itemsize), self.dtype)
        return values.reshape(shape, order="F" if self._fortran else "C")


@contextmanager
def open_npy(path: Path) -> Iterator[ArrayFile]:
    with path.open("rb") as file:
        yield ArrayFile(file, path.stat().st_size)


@contextmanager
def open_npz(path: Path) -> Iterator[dict[str, ArrayFile]]:
    try:
        with zipfile.ZipFile(path) as archive:
            members = (it for it in archive.infolist() if it.filename.endswith(".npy"))
            yield {it.filename[:-4]: ArrayFile(archive.open(it), it.file_size) for it in members}
    except RuntimeError as error:  # zipfile's word for an encrypted member or an unknown compression
        raise ValueError(str(error)) from None


def read_npy(path: Path, hints: Hints) -> Recording:
    with open_npy(path) as array:
        return Recording(_read_points(array))


def read_npz(path: Path, hints: Hints) -> Recording:
    """The one array that can be points, and perhaps an array of confidences with the same leading axes."""
    with open_npz(path) as arrays:
        if is_data_set(arrays):
            raise ValueError("it holds a whole data set, not one clip; give it to train or prepare by itself")
        scores = [key for key in arrays if any(word in key.lower() for word in _SCORE_WORDS)]
        keys = [key for key in arrays if key.lower() in _POINTS_KEYS] or [
            key for key, it in arrays.items() if len(arrays) == 1 or (len(it.shape) > 2 and key not in scores)
        ]
        if len(keys) != 1:
            raise ValueError(
                f"cannot tell which of its arrays ({', '.join(arrays)}) is the clip; name it `points`"
            )
        shape, points = arrays[keys[0]].shape, _read_points(arrays[keys[0]])
        for key in scores:
            if arrays[key].shape in (shape[:-1], (*shape[:-1], 1)):
                confidence = arrays[key].read().reshape(*points.shape[:-1], 1)
                return Recording(np.concatenate([points, confidence], axis=-1), scored=True)
        return Recording(points)


def is_data_set(arrays: dict[str, ArrayFile]) -> bool:
    return "x_train" in arrays or "x_test" in arrays


def as_points(values: Any) -> np.ndarray:
    """An array, tensor or nested list (T, V, C) or (M, T, V, C) as numbers (M, T, V, C)."""
    if hasattr(values, "detach"):
        values = values.detach().cpu().float()
    points = as_numbers(values, "the points")
    return points.reshape(_with_people(points.shape))


def as_numbers(values: Any, what: str) -> np.ndarray:
    """`values` as a float array, in which None is NaN."""
    try:
        array = np.asarray(values)
        if array.dtype.kind != "c":
            return array if array.dtype.kind == "f" else array.astype(np.float64)
    except (ValueError, TypeError, OverflowError):
        pass
    raise ValueError(f"{what} should be real numbers, in lists of equal length")


def as_name(value: Any, what: str) -> str:
    """A label or other name, which files hold as text or as a whole number."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if not isinstance(value, int | str):
        raise ValueError(f"{what} should be one whole number or name")
    return str(value)


def check_axes(shape: tuple[int, ...], advice: str) -> None:
    people, frames = shape[:2]
    if people > max(frames, _PLAUSIBLE_PEOPLE):
        raise ValueError(f"that would be {people} people in {frames} frames; {advice}")


def _with_people(shape: tuple[int, ...]) -> tuple[int, ...]:
    if len(shape) not in (3, 4):
        raise ValueError(
            f"the points have shape {shape}; expected (frames, joints, channels) "
            "or (people, frames, joints, channels)"
        )
    shape = (1, *shape)[-4:]
    check_axes(shape, "the axes are (people, frames, joints, channels)")
    return shape


def _read_points(array: ArrayFile) -> np.ndarray:
    if array.dtype.hasobject:
        raise ValueError("it holds pickled Python objects, which could run code; save a numeric array")
    shape = _with_people(array.shape)
    check_points_shape(shape)
    return array.read().reshape(shape)
