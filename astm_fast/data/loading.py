"""From a data path to a `ClipStore`: `prepare` converts, and `load_clips` does so when it must."""

import contextlib
import json
import os
import shutil
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from astm_fast import __version__
from astm_fast.data.cache import cached_store
from astm_fast.data.clip import Hints
from astm_fast.data.conversion import Progress, convert, is_ignored
from astm_fast.data.limits import check_file
from astm_fast.data.readers import READERS
from astm_fast.data.readers.errors import naming
from astm_fast.data.sources import Source, is_note, scan
from astm_fast.data.splits import split_store
from astm_fast.data.store import INDEX_FILE, POINTS_FILE, ClipStore, is_store
from astm_fast.layouts import LayoutLike, get_layout

PathLike = str | os.PathLike[str]

_LOCK_FILE = ".lock"
_PARTIAL = ".partial"
# Files of these kinds in a class folder may be clips that the user expects to be read.
_DATA_SUFFIXES = (
    ".txt",
    ".xlsx",
    ".xls",
    ".mat",
    ".h5",
    ".hdf5",
    ".parquet",
    ".pkl",
    ".pt",
    ".gz",
    ".bvh",
    ".c3d",
)


def load_clips(
    source: PathLike | ClipStore,
    *,
    layout: LayoutLike | None = None,
    protocol: str | None = None,
    group: str | None = None,
    seed: int = 0,
    ignore: PathLike | None = None,
    scored: bool | None = None,
    skip_bad: bool = False,
    default_layout: LayoutLike | None = None,
    default_scored: bool | None = None,
    progress: Progress | None = None,
) -> ClipStore:
    """The clips of a folder, an archive or a prepared store, split into "train" and "test".

    A folder or archive is converted into the cache, and again whenever one of its files changes. The options
    are those of `prepare` and `read_clip`; `seed` draws the split where the data has none.
    """
    if isinstance(source, ClipStore):
        return split_store(source, protocol, group, seed)
    path = Path(source).expanduser()
    options = _options(layout, scored, ignore, skip_bad)
    if default_layout is not None:
        options |= {"default_layout": get_layout(default_layout).to_dict(), "default_scored": default_scored}
    if is_store(path):
        store = _open_prepared(path, options)
    else:
        found = scan(path)
        store = cached_store(found, options, lambda out, chosen: _refresh(found, out, chosen, None, progress))
    _warn_of_omissions(store)
    with naming(path):
        return split_store(store, protocol, group, seed)


def prepare(
    source: PathLike,
    out: PathLike,
    *,
    layout: LayoutLike | None = None,
    protocol: str | None = None,
    group: str | None = None,
    ignore: PathLike | None = None,
    scored: bool | None = None,
    skip_bad: bool = False,
    overwrite: bool = False,
    workers: int | None = None,
    progress: Progress | None = None,
) -> ClipStore:
    """Convert a folder or an archive into a store at `out`, unless that store is up to date.

    `layout` and `scored` are as in `read_clip`. `protocol` and `group` become the store's way to split.
    `ignore` is a text file with names of clips to leave out. Bad clips raise one `ValueError` that lists them
    all, unless `skip_bad`. A store of other data is replaced only with `overwrite`.
    `progress` is called with the number of clips read and, if known, the total.
    """
    path, out = Path(source).expanduser(), Path(out).expanduser()
    if is_store(path):
        raise ValueError(f"{path}: this is a prepared store already")
    _check_destination(path, out, overwrite)
    options = _options(layout, scored, ignore, skip_bad)
    created = not out.exists()
    try:
        store = _refresh(scan(path), out, options, workers, progress)
    finally:
        if created and not is_store(out):
            shutil.rmtree(out, ignore_errors=True)
    _warn_of_omissions(store)
    # A mistyped protocol costs no second conversion, because the store is complete by now.
    with naming(path):
        split = split_store(replace(store, protocol=protocol, group=group))
    if (store.protocol, store.group) != (protocol, group):
        index = json.loads((out / INDEX_FILE).read_bytes()) | {"protocol": protocol, "group": group}
        _write_index(out, index).replace(out / INDEX_FILE)
    return split


def _options(
    layout: LayoutLike | None, scored: bool | None, ignore: PathLike | None, skip_bad: bool
) -> dict[str, Any]:
    """All that decides how a source is read, in JSON's types."""
    return {
        "layout": None if layout is None else get_layout(layout).to_dict(),
        "scored": scored,
        "ignore": [] if ignore is None else _read_names(Path(ignore)),
        "skip_bad": skip_bad,
    }


def _read_names(path: Path) -> list[str]:
    """Each line as a clip's name, with or without its extension. Lines of prose match no clip."""
    with naming(path):
        check_file(path)
        lines = [line.strip() for line in path.read_text("utf-8-sig", "replace").splitlines()]
    stems = {stem for stem, suffix in map(os.path.splitext, lines) if suffix.lower() in READERS}
    return sorted({*lines, *stems} - {""})


def _check_destination(source: Path, out: Path, overwrite: bool) -> None:
    ours = {name + end for name in (INDEX_FILE, POINTS_FILE) for end in ("", _PARTIAL)}
    names = {it.name for it in out.iterdir() if not it.name.startswith(".")} if out.is_dir() else set()
    if out.is_file() or (names - ours and not (is_store(out) and POINTS_FILE in names)):
        raise ValueError(f"{out}: it exists and is not a clip store; choose another --out")
    if is_store(out) and not overwrite:
        try:
            same = ClipStore.open(out).origin.get("source") == str(source.resolve())
        except ValueError:
            same = False
        if not same:
            raise ValueError(f"{out}: it holds another store; choose another --out, or add --overwrite")


def _refresh(
    source: Source, out: Path, options: dict[str, Any], workers: int | None, progress: Progress | None
) -> ClipStore:
    """The store at `out`, converted anew if it is out of date. A failure leaves the old one as it was."""
    from filelock import FileLock

    origin = {
        "source": str(source.path.resolve()),
        "fingerprint": source.fingerprint,
        "options": options,
        "version": __version__,
    }
    out.mkdir(parents=True, exist_ok=True)
    with FileLock(out / _LOCK_FILE):
        with contextlib.suppress(ValueError, KeyError):
            if origin.items() <= (store := ClipStore.open(out)).origin.items():
                # Stray files come and go with no effect on the clips.
                return replace(store, origin=store.origin | {"strays": source.strays + store.origin["loose"]})
        layout = options["layout"] or source.layout_file
        hints = Hints.of(
            layout, options["scored"], options.get("default_layout"), options.get("default_scored")
        )
        points = out / (POINTS_FILE + _PARTIAL)
        try:
            with points.open("wb") as file:
                ignored = frozenset(options["ignore"])
                index = convert(source, file, hints, ignored, options["skip_bad"], workers, progress)
            index["origin"] |= origin
            written = _write_index(out, index)
            (out / INDEX_FILE).unlink(missing_ok=True)
            points.replace(out / POINTS_FILE)
            written.replace(out / INDEX_FILE)
        except OSError as error:  # a full disk names no file
            raise OSError(error.errno, error.strerror, error.filename or str(out)) from error
        finally:
            points.unlink(missing_ok=True)
        return ClipStore.open(out)


def _write_index(out: Path, index: dict[str, Any]) -> Path:
    path = out / (INDEX_FILE + _PARTIAL)
    path.write_text(json.dumps(index, separators=(",", ":")))
    return path


def _open_prepared(path: Path, options: dict[str, Any]) -> ClipStore:
    """Open a store, with those options that can still take effect."""
    store = ClipStore.open(path)
    if options["layout"] and (layout := get_layout(options["layout"])) != store.layout:
        renamed = layout.named and store.layout.named and layout.joints != store.layout.joints
        if renamed or layout.num_joints != store.layout.num_joints:
            raise ValueError(f"{path}: it was prepared with layout {store.layout.name}, not {layout.name}")
        store = replace(store, layout=layout)
    if options["scored"] not in (None, store.scored) and store.points.shape[-1] == 3:
        raise ValueError(
            f"{path}: it was prepared with{'out' * (not store.scored)} a confidence; prepare it again"
        )
    if ignored := frozenset(options["ignore"]):
        store = store.subset(np.array([not is_ignored(name, ignored) for name in store.ids]))
    with contextlib.suppress(ValueError, OSError):  # the source is often gone, or on another machine
        source = store.origin.get("source")
        if source and scan(Path(source)).fingerprint != store.origin.get("fingerprint"):
            warnings.warn(f"{source} has changed since {path} was prepared; run prepare again", stacklevel=3)
    return store


def _warn_of_omissions(store: ClipStore) -> None:
    if skipped := store.origin.get("skipped"):
        shown = [*skipped[:5], f"and {len(skipped) - 5} more, which `astm-fast inspect` lists"][
            : len(skipped)
        ]
        warnings.warn("\n  ".join([f"{len(skipped)} clips are left out:", *shown]), stacklevel=3)
    strays = store.origin.get("strays", ())
    if odd := [it for it in strays if "/" in it and it.lower().endswith(_DATA_SUFFIXES) and not is_note(it)]:
        warnings.warn(
            f"{len(odd)} files are in no known format and are left out, such as {odd[0]}", stacklevel=3
        )
