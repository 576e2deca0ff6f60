"""A store's clips, each repaired once, so that no batch has to do it."""

import hashlib
import io
import json
import weakref
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

import numpy as np
from filelock import FileLock

from astm_fast import __version__
from astm_fast.data.cache import repaired_folder
from astm_fast.data.clip import Clip
from astm_fast.data.pipeline.preprocessing import Preprocessing
from astm_fast.data.pipeline.repair import repair
from astm_fast.data.store import POINTS_FILE, ClipStore, map_points
from astm_fast.layouts import Layout

# A memory-mapped store of more bytes than this is repaired into a file in the cache.
MAX_IN_MEMORY = 256 << 20
# The same for pieces, which overlap, and whose recordings must cost no memory however long they are.
MAX_PIECES_IN_MEMORY = 4 << 20
_SIZES_FILE = "sizes.npy"

_kept: weakref.WeakKeyDictionary[ClipStore, dict[str, ClipStore]] = weakref.WeakKeyDictionary()


def repaired(store: ClipStore, preprocessing: Preprocessing, pieces: np.ndarray | None = None) -> ClipStore:
    """`store` with its clips in the model's form, and repaired. Their names, labels, digests and splits stay.

    With `pieces` (P, 3), each a clip's index, a start and an end, the points, offsets, people and frames are
    those of the pieces instead. The result is kept for as long as `store` lives.
    """
    # What only the feature kernel reads makes no difference.
    settings = replace(preprocessing, frames=1, smoothing=False, crop=1, multi_crop=1).to_dict()
    limit = MAX_IN_MEMORY if pieces is None else MAX_PIECES_IN_MEMORY
    if pieces is None:
        pieces = np.stack([np.arange(len(store)), np.zeros_like(store.frames), store.frames], 1)
    cuts = hashlib.sha256(pieces.tobytes()).hexdigest()
    key = json.dumps([settings, store.layout.to_dict(), cuts, __version__])
    versions = _kept.setdefault(store, {})
    if key not in versions:
        if store.path and store.points.nbytes > limit:
            clips = hashlib.sha256(
                store.digests.tobytes()
            ).hexdigest()  # it may be a part of the files' clips
            versions[key] = _in_cache(store, pieces, preprocessing, repaired_folder(store.path, key + clips))
        else:
            versions[key] = _in_memory(store, pieces, preprocessing)
    return versions[key]


def in_form(store: ClipStore, layout: Layout, preprocessing: Preprocessing) -> ClipStore:
    """The clips with a model's joints and channels, as `predict` would take them, and not yet repaired."""
    form = layout, preprocessing.dims, preprocessing.scored
    if (store.layout, store.dims, store.scored) == form:
        return store
    # Clip by clip, since a confidence is low or not against the others of its clip.
    points = np.empty((len(store.points), layout.num_joints, preprocessing.channels), np.float32)
    for i, start in enumerate(store.offsets):
        rows = store[i].to_form(*form).points.reshape(-1, *points.shape[1:])
        points[start : start + len(rows)] = rows
    return replace(store, points=points, layout=layout, scored=preprocessing.scored, path=None)


def _in_memory(store: ClipStore, pieces: np.ndarray, preprocessing: Preprocessing) -> ClipStore:
    buffer = io.BytesIO()
    sizes = _write(store, pieces, preprocessing, buffer)
    points = np.frombuffer(buffer.getbuffer(), "<f4").reshape(
        -1, store.layout.num_joints, preprocessing.channels
    )
    return _with_points(store, points, preprocessing.scored, sizes, None)


def _in_cache(store: ClipStore, pieces: np.ndarray, preprocessing: Preprocessing, folder: Path) -> ClipStore:
    """Processes that train together, and later runs, share one file. Its sizes are written last."""
    with FileLock(folder / ".lock"):
        if not (folder / _SIZES_FILE).is_file():
            with (folder / POINTS_FILE).open("wb") as file:
                np.save(folder / "partial.npy", _write(store, pieces, preprocessing, file))
            (folder / "partial.npy").replace(folder / _SIZES_FILE)
    sizes = np.load(folder / _SIZES_FILE)
    shape = int(sizes.prod(axis=1).sum()), store.layout.num_joints, preprocessing.channels
    return _with_points(store, map_points(folder, shape), preprocessing.scored, sizes, folder)


def _write(store: ClipStore, pieces: np.ndarray, preprocessing: Preprocessing, file: BinaryIO) -> np.ndarray:
    """Write one repaired piece after another, and return the people and frames of each."""
    sizes = np.empty((len(pieces), 2), np.int64)
    for index, piece in enumerate(pieces.tolist()):
        raw = preprocessing.take(Clip(store.excerpt(*piece), store.layout, store.scored), store.layout)
        clip = repair(raw[None], store.layout, preprocessing)
        points = clip.points[0, : max(clip.people[0], 1)]
        file.write(points.astype("<f4").data)
        sizes[index] = points.shape[:2]
    return sizes


def _with_points(
    store: ClipStore, points: np.ndarray, scored: bool, sizes: np.ndarray, path: Path | None
) -> ClipStore:
    people, frames = sizes.T
    offsets = np.cumsum(people * frames) - people * frames
    return replace(
        store, points=points, scored=scored, offsets=offsets, people=people, frames=frames, path=path
    )
