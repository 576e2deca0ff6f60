"""Whole data sets in one file, as CTR-GCN, 2s-AGCN, PYSKL and MMAction2 keep them.

The NumPy forms are read one clip at a time, so that their size does not matter.
"""

import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from astm_fast.data.clip import NobodyError, check_points_shape
from astm_fast.data.limits import MAX_CLIPS, check_count
from astm_fast.data.readers import BUILT_IN, clip_suffixes
from astm_fast.data.readers.arrays import as_name, is_data_set, open_npy, open_npz
from astm_fast.data.readers.errors import naming
from astm_fast.data.readers.pickles import PickledArray, as_list, load_pickle
from astm_fast.data.readers.raw_clip import RawClip
from astm_fast.layouts import LAYOUTS

PICKLE_SUFFIXES = BUILT_IN["mmaction2"].suffixes
_AGCN_NAME = re.compile(r"(.+)_data(?:_joint)?\.npy")
_NTU = LAYOUTS["ntu25"]
# What centring and turning in float32 may change, as a share of the largest coordinate: about 100 ulp.
_ROUNDING = 1e-5


class ArchivedClip(NamedTuple):
    """A clip in an archive. `read` may raise, and that is a fault of this clip only."""

    id: str
    splits: list[str]
    read: Callable[[], RawClip]


def agcn_labels(path: Path) -> Path | None:
    """The label file that belongs to 2s-AGCN's `*_data_joint.npy`, if `path` is such a file."""
    match = _AGCN_NAME.fullmatch(path.name)
    labels = path.with_name(f"{match[1]}_label.pkl") if match else None
    return labels if labels and (labels.exists() or path.name.endswith("_joint.npy")) else None


def is_archive(path: Path) -> bool:
    if path.suffix.lower() == ".npz":
        with naming(path), open_npz(path) as arrays:
            return is_data_set(arrays)
    return path.suffix.lower() in PICKLE_SUFFIXES or agcn_labels(path) is not None


def read_archive(path: Path) -> Iterator[ArchivedClip]:
    with naming(path):
        if labels := agcn_labels(path):
            yield from _agcn(path, labels)
        else:
            yield from _ctr_gcn(path) if path.suffix.lower() == ".npz" else _pyskl(path)


def _ctr_gcn(path: Path) -> Iterator[ArchivedClip]:
    with open_npz(path) as arrays:
        splits = [split for split in ("train", "val", "test") if f"x_{split}" in arrays]
        for split in splits:
            x, y = arrays[f"x_{split}"], arrays.get(f"y_{split}")
            if len(x.shape) != 3 or x.shape[2] not in (75, 150):
                raise ValueError(f"x_{split} has shape {x.shape}; expected (clips, frames, 150)")
            check_count(x.shape[0], MAX_CLIPS, "clips")
            check_points_shape((x.shape[2] // 75, x.shape[1], 25, 3))
            if y is None or len(y.shape) not in (1, 2) or y.shape[0] != x.shape[0]:
                raise ValueError(f"y_{split} should have one label for each of the {x.shape[0]} clips")
        for split in splits:
            rows = zip(arrays[f"x_{split}"].rows(), arrays[f"y_{split}"].read(), strict=True)
            for i, (x_row, y_row) in enumerate(rows):
                yield ArchivedClip(f"{split}/{i:06}", [split], partial(_ctr_gcn_clip, x_row, y_row))


def _ctr_gcn_clip(values: np.ndarray, label: np.ndarray) -> RawClip:
    used = np.flatnonzero(values.any(axis=1))
    if not len(used):
        raise NobodyError
    if label.size > 1 and np.count_nonzero(label) != 1:
        raise ValueError("its label is not one-hot")
    points = values[: used[-1] + 1].reshape(used[-1] + 1, -1, 25, 3).swapaxes(0, 1)
    if np.array_equal(points[0], points[-1]):  # NTU-120's files copy a lone person into the second slot
        points = points[:1]
    name = _label(int(label.argmax()) if label.size > 1 else label.item())
    return RawClip(points, False, _NTU.joints, name, layout=_NTU, centred=True)


def _agcn(path: Path, label_file: Path) -> Iterator[ArchivedClip]:
    with naming(label_file.name):
        content = as_list(load_pickle(label_file), "its content")
        if len(content) != 2:
            raise ValueError("expected a pair (names, labels)")
        names, labels = as_list(content[0], "the names"), as_list(content[1], "the labels")
    split = label_file.name.removesuffix("_label.pkl")
    with open_npy(path) as array:
        if len(array.shape) != 5 or not array.shape[0] == len(names) == len(labels):
            raise ValueError(
                f"it has shape {array.shape}; expected ({len(names)}, C, T, V, M), as its labels say"
            )
        check_points_shape([array.shape[axis] for axis in (4, 2, 3, 1)])
        for name, label, values in zip(names, labels, array.rows(), strict=True):
            yield ArchivedClip(_id(name), [split], partial(_agcn_clip, values, label))


def _agcn_clip(values: np.ndarray, label: Any) -> RawClip:
    points = np.ascontiguousarray(values.transpose(3, 1, 2, 0))
    lengths = [_period(person) for person in points]
    for person, length in zip(points, lengths, strict=True):
        person[length:] = 0
    return _toolbox_clip(points[:, : max(lengths)], label, centred=True)


def _period(person: np.ndarray) -> int:
    """How many frames a person (T, V, C) has before the padding, which is zeros or the same frames again.

    Each person is looped before the first one's centre is subtracted, so only their shape repeats.
    """
    used = np.flatnonzero(person.any(axis=(1, 2)))
    person = person[: used[-1] + 1 if len(used) else 0]
    shapes = (person - person[:, :1]).reshape(len(person), person.shape[1] * person.shape[2])
    tolerance = _ROUNDING * np.abs(person).max(initial=0)

    def repeats(values: np.ndarray, period: int, error: float) -> bool:
        return bool((np.abs(values[period:] - values[:-period]) <= error).all())

    candidates = np.flatnonzero((np.abs(shapes[1:] - shapes[:1]) <= tolerance).all(axis=1)) + 1
    for period in candidates.tolist():
        # A rigid body that only travels has one shape throughout, and is no loop.
        if repeats(person, period, 0) or (
            repeats(shapes, period, tolerance) and not repeats(shapes, 1, tolerance)
        ):
            return period
    return len(person)


def read_annotation(path: Path) -> RawClip:
    """One clip's entry in a file of its own, as MMAction2's pose extraction writes it."""
    if not _is_annotation(content := load_pickle(path)):
        raise ValueError("it is not one clip's `keypoint`; give a data set to train or prepare by itself")
    return _pyskl_clip({"label": ""} | content)


def _is_annotation(content: Any) -> bool:
    return isinstance(content, dict) and "keypoint" in content


def _pyskl(path: Path) -> Iterator[ArchivedClip]:
    content = load_pickle(path)
    if _is_annotation(content):
        raise ValueError("it holds one clip and not a data set; --format mmaction2 reads such files")
    content = content if isinstance(content, dict) else {"annotations": content}
    annotations = as_list(content.get("annotations"), "`annotations`")
    check_count(len(annotations), MAX_CLIPS, "clips")
    if not isinstance(lists := content.get("split", {}), dict):
        raise ValueError("`split` should map names to lists of clips")
    splits: dict[str, list[str]] = {}
    for split, names in lists.items():
        for name in dict.fromkeys(map(_id, as_list(names, f"split {_id(split)}"))):
            splits.setdefault(name, []).append(_id(split))
    for i, entry in enumerate(annotations):
        if not isinstance(entry, dict):
            raise ValueError(f"annotation {i} is not a dictionary; this is not PYSKL's or MMAction2's form")
        name = _id(entry.get("frame_dir", entry.get("filename", i)))
        yield ArchivedClip(name, splits.get(name, []), partial(_pyskl_clip, entry))


def _pyskl_clip(entry: dict[str, Any]) -> RawClip:
    points, scores = entry.get("keypoint"), entry.get("keypoint_score")
    if points is None:
        raise NobodyError("it has no `keypoint`")
    if not _is_numeric(points, 4):
        raise ValueError("`keypoint` should be an array (people, frames, joints, channels)")
    if scores is None:
        return _toolbox_clip(points.array, entry.get("label"))
    if not _is_numeric(scores, 3) or scores.array.shape != points.array.shape[:3]:
        raise ValueError(f"`keypoint_score` should be an array of shape {points.array.shape[:3]}")
    both = np.concatenate([points.array, scores.array[..., None]], axis=-1)
    return RawClip(both, True, label=_label(entry.get("label")), untracked=True)


def _is_numeric(value: Any, axes: int) -> bool:
    return isinstance(value, PickledArray) and value.array.ndim == axes and value.array.dtype.kind in "fiu"


def _toolbox_clip(points: np.ndarray, label: Any, centred: bool = False) -> RawClip:
    """In these toolboxes' files, 25 joints in 3D are NTU's."""
    check_points_shape(points.shape)
    usual = _NTU if points.shape[2:] == (25, 3) else None
    return RawClip(points, label=_label(label), layout_in_3d=usual, centred=centred, untracked=not centred)


def _label(value: Any) -> str:
    return as_name(value, "its label")


def _id(value: Any) -> str:
    name = as_name(value, "the name of each clip and split")
    suffix = PurePosixPath(name).suffix
    return name.removesuffix(suffix) if suffix in clip_suffixes() else name
