"""The HDF5 files of DeepLabCut and SLEAP. h5py decodes them; no link is followed, and no pickle runs code."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from astm_fast.data.clip import HOW_TO_CONVERT, NobodyError
from astm_fast.data.limits import MAX_FRAMES, MAX_JOINTS, MAX_VALUES, check_count
from astm_fast.data.readers import deeplabcut
from astm_fast.data.readers.arrays import as_numbers
from astm_fast.data.readers.extra import require
from astm_fast.data.readers.pickles import as_list, parse_pickle
from astm_fast.data.readers.raw_clip import RawClip, Rows, trust_unrated
from astm_fast.data.readers.refused import REFUSED_SUFFIXES

_DEEPLABCUT_KEYS = ("df_with_missing", "df", "tracks")
_VALUE_BYTES = 8


def read_hdf5(path: Path) -> RawClip:
    h5py = _h5py()
    if not h5py.is_hdf5(path):
        raise ValueError("not an HDF5 file: it does not start as one")
    try:
        with h5py.File(path, "r", locking=False) as file:
            names = set(file)
            for key in _DEEPLABCUT_KEYS:
                if key in names and "pandas_type" in (frame := _member(file, key)).attrs:
                    return _read_deeplabcut(frame)
            if {"tracks", "node_names"} <= names:
                return _read_sleap(file)
    except (LookupError, TypeError, AttributeError, RuntimeError) as error:
        raise ValueError(f"the file is damaged ({error!r})") from None
    if "pred_points" in names:
        raise ValueError(REFUSED_SUFFIXES[".slp"])
    found = "`tracks` without `node_names`, as sleap-anipose's does" if "tracks" in names else "neither"
    raise ValueError(
        f"it should hold DeepLabCut's table or SLEAP's analysis, and holds {found}.{HOW_TO_CONVERT}"
    )


def _h5py() -> Any:
    return require("h5py", "HDF5 files")


def _member(group: Any, name: str) -> Any:
    """A group or an array that is stored right here. A soft link could lead on to another file."""
    if isinstance(group.get(name, _h5py().HardLink(), getlink=True), _h5py().HardLink):
        member = group[name]
        if not isinstance(member, _h5py().Dataset) or not (member.is_virtual or member.external):
            return member
    raise ValueError(f"its {name!r} is a link or is kept in another file, and those are not followed")


def _array(group: Any, name: str) -> np.ndarray:
    """A small file can unpack into a large array, so its size is checked first."""
    array = _member(group, name)
    count = max(array.size, math.prod(array.chunks or ()))
    check_count(count * max(array.dtype.itemsize / _VALUE_BYTES, 1), MAX_VALUES, f"values in {name!r}")
    return np.asarray(array[()])


def _texts(values: Any) -> list[str]:
    return [value.decode(errors="replace") if isinstance(value, bytes) else str(value) for value in values]


def _read_deeplabcut(frame: Any) -> RawClip:
    """A pandas frame, whose columns are (scorer, perhaps individual, body part, coordinate)."""
    index, columns, blocks = _table_form(frame) if "table" in set(frame) else _fixed_form(frame)
    values = as_numbers(np.concatenate(blocks, axis=1), "its columns")
    if {len(column) for column in columns} not in ({3}, {4}) or values.shape != (len(index), len(columns)):
        raise ValueError("its table's columns are not DeepLabCut's: scorer, bodyparts and coords")
    levels = zip(
        ("coords", "bodyparts", "individuals"), list(zip(*columns, strict=True))[:0:-1], strict=False
    )
    header = deeplabcut.parse_levels(0, "", {name: _texts(level) for name, level in levels})
    poses = values[:, header.coordinates].reshape(
        len(index), len(header.people), len(header.joints or ()), -1
    )
    if index.dtype.kind in "iu":
        return _from_tracks(poses, bool(header.scored), header.joints, header.people, index)
    pictures = _texts(index)  # of an analysed folder of images
    if pictures[0].startswith(deeplabcut.LABELLED):
        raise ValueError(deeplabcut.NOT_A_VIDEO)
    raw = _from_tracks(poses, bool(header.scored), header.joints, header.people, np.arange(len(index)))
    assert raw.rows
    raw.rows.numbers, raw.rows.stamps = None, [pictures[entry] for entry in raw.rows.entries]
    return raw


def _table_form(frame: Any) -> tuple[np.ndarray, list[Any], list[np.ndarray]]:
    """The rows' index, the columns' names and the blocks of columns. The names are pickled."""
    table, attributes = _array(frame, "table"), _member(frame, "table").attrs
    blocks = [name for name in table.dtype.names or () if name.startswith("values_block_")]
    pickles = (parse_pickle(bytes(attributes[f"{block}_kind"])) for block in blocks)
    columns = [column for names in pickles for column in as_list(names, "the columns' names")]
    columns = [column if isinstance(column, tuple) else (column,) for column in columns]
    if not all(isinstance(name, str | int) for column in columns for name in column):
        raise ValueError("the columns' names should be text")
    return table["index"], columns, [table[block] for block in blocks]


def _fixed_form(frame: Any) -> tuple[np.ndarray, list[Any], list[np.ndarray]]:
    """The same, where each level of the names is a list of words, and each column's place in that list."""
    if "axis1_level0" in set(frame):
        raise ValueError(deeplabcut.NOT_A_VIDEO)
    columns: list[Any] = []
    blocks: list[np.ndarray] = []
    for block in (f"block{number}" for number in range(frame.attrs["nblocks"])):
        blocks.append(_array(frame, f"{block}_values"))
        check_count(sum(values.size for values in blocks), MAX_VALUES, "values in one clip")
        levels = [
            _array(frame, f"{block}_items_level{level}")[_array(frame, f"{block}_items_label{level}")]
            for level in range(frame.attrs.get(f"{block}_items_nlevels", 0))
        ]
        columns += zip(*levels, strict=True)
    return _array(frame, "axis1"), columns, blocks


def _read_sleap(file: Any) -> RawClip:
    names, tracks = set(file), as_numbers(_array(file, "tracks"), "`tracks`")
    joints = _texts(_array(file, "node_names"))
    fits = tracks.ndim == 4 and tracks.shape[1:3] == (2, len(joints))
    if fits and "track_occupancy" in names:  # it tells two animals from an x and a y
        fits = _member(file, "track_occupancy").shape == (tracks.shape[3], len(tracks))
    if not fits:
        raise ValueError(
            f"`tracks` has shape {tracks.shape}; SLEAP's Export Analysis HDF5 writes "
            f"(animals, 2, {len(joints)}, frames).{HOW_TO_CONVERT}"
        )
    scores = as_numbers(_array(file, "point_scores"), "`point_scores`") if "point_scores" in names else None
    if scores is not None and not np.isnan(scores).all():
        if scores.shape != tracks[:, 0].shape:
            raise ValueError(f"`point_scores` has shape {scores.shape}, and not {tracks[:, 0].shape}")
        tracks = np.concatenate([tracks, scores[:, None]], axis=1)
    animals = _texts(_array(file, "track_names")) if "track_names" in names else []
    animals = animals if len(animals) == len(tracks) else [""] * len(tracks)  # nobody was tracked
    poses = tracks.transpose(3, 0, 2, 1)
    return _from_tracks(poses, poses.shape[3] == 3, joints, animals, np.arange(len(poses)))


def _from_tracks(
    poses: np.ndarray, scored: bool, joints: Sequence[str] | None, animals: Sequence[str], numbers: np.ndarray
) -> RawClip:
    """Poses (frames, animals, V, C) as rows, so that the fragments of a track are joined as a table's are."""
    if not poses.size:
        raise NobodyError
    check_count(len(poses), MAX_FRAMES, "frames")
    check_count(poses.shape[2], MAX_JOINTS, "joints")
    kept = ~np.isnan(poses[..., 0]).all(axis=2)
    kept[:, 0] |= ~kept.any(axis=1)  # a frame with nobody keeps a row
    frames, slots = np.nonzero(kept)
    rows = Rows(frames, numbers[frames].astype(np.float64), ids=[animals[slot] for slot in slots.tolist()])
    return RawClip(trust_unrated(poses[kept]) if scored else poses[kept], scored, joints, rows=rows)
