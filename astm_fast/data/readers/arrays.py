"""NumPy files. An array's header is checked before its data is read, and no pickle is ever loaded."""

import math
import tokenize
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import numpy as np

from astm_fast.data.clip import HOW_TO_CONVERT, NobodyError
from astm_fast.data.limits import MAX_VALUES, check_count, check_shape
from astm_fast.data.readers.keypoint_file import DESCRIPTION, read_keypoint_file
from astm_fast.data.readers.keys import with_role
from astm_fast.data.readers.raw_clip import RawClip, Rows, drop_absent
from astm_fast.layouts import LAYOUTS

_POINTS_KEYS = ("points", "keypoints", "keypoint")
_SCORE_WORDS = ("score", "conf", "visib")
_MOST_CHANNELS = 4
# What MoveNet returns for a picture: a batch of one, a person, the joints, and y, x and a score.
_MOVENET_FRAME = (1, 1, 17, 3)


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
            members = (info for info in archive.infolist() if info.filename.endswith(".npy"))
            yield {info.filename[:-4]: ArrayFile(archive.open(info), info.file_size) for info in members}
    except RuntimeError as error:  # zipfile's word for an encrypted member or an unknown compression
        raise ValueError(str(error)) from None


def read_npy(path: Path) -> RawClip:
    with open_npy(path) as array:
        return _from_file(_read_points(array))


def read_movenet(path: Path) -> RawClip:
    """MoveNet's outputs, however they were stacked, or a single one."""
    with open_npy(path) as array:
        if array.shape[-2:] != _MOVENET_FRAME[-2:] or math.prod(array.shape[1:-2]) != 1:
            raise ValueError(f"it has shape {array.shape}, and MoveNet's frames have {_MOVENET_FRAME}")
        raw = _from_movenet(as_numbers(array.read(), "the points"))
    if raw.points.shape[1] > 1:
        return raw
    return replace(raw, points=raw.points[0], rows=Rows(np.zeros(1, np.int64)), single_frame=True)


def _from_movenet(values: np.ndarray) -> RawClip:
    return RawClip(
        values.reshape(1, -1, *_MOVENET_FRAME[-2:])[..., [1, 0, 2]], True, layout=LAYOUTS["coco17"]
    )


def read_npz(path: Path) -> RawClip:
    """The one array that can be points, and perhaps an array of confidences with the same leading axes."""
    with open_npz(path) as arrays:
        if is_data_set(arrays):
            raise ValueError("it holds a whole data set, not one clip; give it to train or prepare by itself")
        if DESCRIPTION in arrays:
            return read_keypoint_file({key: array.read() for key, array in arrays.items()})
        scores = [key for key in arrays if any(word in key.lower() for word in _SCORE_WORDS)]
        keys = [key for key in arrays if key.lower() in _POINTS_KEYS] or [
            key
            for key, array in arrays.items()
            if len(arrays) == 1 or (len(array.shape) > 2 and key not in scores)
        ]
        if len(keys) != 1:
            raise ValueError(
                f"cannot tell which of its arrays ({', '.join(arrays)}) is the clip; name it `points`"
            )
        points, scored = _read_points(arrays[keys[0]]), None
        for key in scores:
            if not scored and arrays[key].shape in (points.shape[:-1], (*points.shape[:-1], 1)):
                confidence = arrays[key].read().reshape(*points.shape[:-1], 1)
                points, scored = np.concatenate([points, confidence], axis=-1), True
        if "presence" in arrays and arrays["presence"].shape == points.shape[:-1]:
            points = drop_absent(
                points.astype(np.float64), arrays["presence"].read(), scored or points.shape[-1] == 4
            )
        raw = replace(_from_file(points), scored=scored)
        for key in with_role("fps", arrays):
            if math.prod(arrays[key].shape) == 1 and 0 < (fps := arrays[key].read().item()) < math.inf:
                raw.facts["fps"] = float(fps)
        return raw


def is_data_set(arrays: dict[str, ArrayFile]) -> bool:
    return "x_train" in arrays or "x_test" in arrays


def from_array(values: Any) -> RawClip:
    """An array, tensor or nested list. With two axes it has a flat row for each frame."""
    if hasattr(values, "detach"):
        values = values.detach().cpu().float()
    points = as_numbers(values, "the points")
    if not points.size:
        raise NobodyError
    if points.shape[1:] == _MOVENET_FRAME:
        return _from_movenet(points)
    if points.ndim == 2 and points.shape[1] > _MOST_CHANNELS:
        return RawClip(points, rows=Rows(np.arange(len(points))))
    return RawClip(points, bare=True, untracked=True)


def _from_file(points: np.ndarray) -> RawClip:
    """A file may also hold a single pose, flat or as (V, C)."""
    if points.size and (points.ndim == 1 or (points.ndim == 2 and points.shape[1] <= _MOST_CHANNELS)):
        return RawClip(
            as_numbers(points[None], "the points"), rows=Rows(np.zeros(1, np.int64)), single_frame=True
        )
    return from_array(points)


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


def _read_points(array: ArrayFile) -> np.ndarray:
    if array.dtype.hasobject:
        raise ValueError(f"it holds pickled Python objects, which could run code.{HOW_TO_CONVERT}")
    if len(array.shape) in (3, 4):
        check_shape((1, *array.shape)[-4:])
    return array.read()
