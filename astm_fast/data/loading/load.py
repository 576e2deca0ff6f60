"""From a data path to a `ClipStore`: `prepare` converts, and `load_clips` does so when it must."""

import contextlib
import json
import shutil
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from astm_fast import __version__
from astm_fast.data.cache import cached_store
from astm_fast.data.detect import Hints
from astm_fast.data.loading.conversion import ProgressCallback, convert, is_ignored
from astm_fast.data.loading.labelled import convert_labelled
from astm_fast.data.loading.matching import match_annotations
from astm_fast.data.loading.options import PathLike, ReadOptions
from astm_fast.data.loading.recordings import convert_recordings, holds_recordings
from astm_fast.data.loading.sampling import decide_reading, stored_reading
from astm_fast.data.loading.sources import Source, is_note, scan
from astm_fast.data.readers.annotation_formats import LABELS
from astm_fast.data.readers.errors import naming
from astm_fast.data.readers.refused import REFUSED_SUFFIXES
from astm_fast.data.splits import split_store
from astm_fast.data.store import INDEX_FILE, POINTS_FILE, ClipStore, is_store
from astm_fast.layouts import get_layout, select_joints

_LOCK_FILE = ".lock"
_PARTIAL = ".partial"
_SHOWN_OMISSIONS = 5
# Files of these kinds in a class folder may be clips that the user expects to be read.
_DATA_SUFFIXES = (*REFUSED_SUFFIXES, ".txt", ".mat", ".pt", ".gz")


def load_clips(
    source: PathLike | ClipStore,
    options: ReadOptions | None = None,
    *,
    progress: ProgressCallback | None = None,
    **changes: Any,
) -> ClipStore:
    """The clips of a data set, split into "train" and "test".

    Args:
        source: a folder, an archive or a store. The first two are converted into the cache, and again
            whenever one of their files changes.
        options: how to read and split it.
        progress: called with the number of clips read and, if it is known, the total.
        **changes: fields of `ReadOptions`, which go on top of `options`.

    Returns:
        A `ClipStore`, whose points are mapped from disk.

    Raises:
        ValueError: the source holds no clips, or bad ones, which the message lists. See `skip_bad`.

    Example:
        >>> store = load_clips("clips", seed=1)
        >>> store
        <ClipStore: 36 clips, 3 classes, layout kinect20>
        >>> {name: len(indices) for name, indices in store.splits.items()}
        {'train': 30, 'test': 6}
    """
    options = replace(options or ReadOptions(), **changes)
    if isinstance(source, ClipStore):
        return split_store(source, options.protocol, options.group, options.seed)
    path = Path(source).expanduser()
    conversion = options.for_conversion()
    if is_store(path):
        store = _open_prepared(path, conversion)
    else:
        found = _scan(path, conversion)
        refresh = partial(_refresh, found, workers=None, progress=progress)
        store = cached_store(found.path, found.fingerprint, conversion, refresh)
    _warn_of_omissions(store)
    with naming(path):
        return split_store(store, options.protocol, options.group, options.seed)


def prepare(
    source: PathLike,
    out: PathLike,
    options: ReadOptions | None = None,
    *,
    overwrite: bool = False,
    workers: int | None = None,
    progress: ProgressCallback | None = None,
    **changes: Any,
) -> ClipStore:
    """Convert a data set into a store on disk, which opens at once, unless that store is up to date.

    Args:
        source: a folder or an archive.
        out: the store's folder, which goes wherever the data set does.
        options, progress, **changes: as in `load_clips`. The store keeps `protocol` and `group` as its
            way to split.
        overwrite: replace a store of other data.
        workers: the number of processes that read; by default one a core.

    Returns:
        The `ClipStore`.

    Raises:
        ValueError: as for `load_clips`, or `out` holds something else.

    Example:
        >>> from astm_fast.data import load_clips
        >>> prepare("clips", "store").ids == load_clips("store").ids
        True
    """
    options = replace(options or ReadOptions(), **changes)
    path, out = Path(source).expanduser(), Path(out).expanduser()
    if is_store(path):
        raise ValueError(f"{path}: this is a prepared store already")
    _check_destination(path, out, overwrite)
    conversion = options.for_conversion()
    created = not out.exists()
    try:
        store = _refresh(_scan(path, conversion), out, conversion, workers, progress)
    finally:
        if created and not is_store(out):
            shutil.rmtree(out, ignore_errors=True)
    _warn_of_omissions(store)
    # A mistyped protocol costs no second conversion, because the store is complete by now.
    protocol, group = options.protocol, options.group
    with naming(path):
        split = split_store(replace(store, protocol=protocol, group=group), seed=options.seed)
    if (store.protocol, store.group) != (protocol, group):
        index = json.loads((out / INDEX_FILE).read_bytes()) | {"protocol": protocol, "group": group}
        _write_index(out, index).replace(out / INDEX_FILE)
    return split


def _check_destination(source: Path, out: Path, overwrite: bool) -> None:
    ours = {name + end for name in (INDEX_FILE, POINTS_FILE) for end in ("", _PARTIAL)}
    names = (
        {entry.name for entry in out.iterdir() if not entry.name.startswith(".")} if out.is_dir() else set()
    )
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
    source: Source, out: Path, options: dict[str, Any], workers: int | None, progress: ProgressCallback | None
) -> ClipStore:
    """The store at `out`, converted anew if it is out of date. A failure leaves the old one as it was."""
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
        defaults = options.get("default_layout"), options.get("default_scored")
        hints = Hints.of(
            layout, options["scored"], *defaults, *map(options.get, ("reading", "fps", "format"))
        )
        hints = decide_reading(source, hints)
        points = out / (POINTS_FILE + _PARTIAL)
        try:
            with points.open("wb") as file:
                ignored = frozenset(options["ignore"])
                write = _converter(source, hints)
                index = write(source, file, hints, ignored, options["skip_bad"], workers, progress)
            index["origin"] = {"reading": stored_reading(hints)} | index["origin"] | origin
            written = _write_index(out, index)
            (out / INDEX_FILE).unlink(missing_ok=True)
            points.replace(out / POINTS_FILE)
            written.replace(out / INDEX_FILE)
        except OSError as error:  # a full disk names no file
            raise OSError(error.errno, error.strerror, error.filename or str(out)) from error
        finally:
            points.unlink(missing_ok=True)
        return ClipStore.open(out)


def _scan(path: Path, options: dict[str, Any]) -> Source:
    named = options.get("annotations")
    return replace(
        scan(path, Path(named) if named else None, options.get("format")), tier=options.get("tier")
    )


def _converter(source: Source, hints: Hints) -> Callable[..., dict[str, Any]]:
    """`convert`, or its like for the way in which `source` is labelled."""
    matched = match_annotations(source, hints)
    if matched and LABELS in source.annotations.values():
        return partial(convert_labelled, matched)
    return partial(convert_recordings, matched) if matched or holds_recordings(source, hints) else convert


def _write_index(out: Path, index: dict[str, Any]) -> Path:
    path = out / (INDEX_FILE + _PARTIAL)
    path.write_text(json.dumps(index, separators=(",", ":")))
    return path


def _open_prepared(path: Path, options: dict[str, Any]) -> ClipStore:
    """Open a store, with those options that can still take effect."""
    store = ClipStore.open(path)
    if options["layout"]:
        layout = get_layout(options["layout"])
        renamed = layout.named and store.layout.named and layout.joints != store.layout.joints
        if renamed or layout.num_joints != store.layout.num_joints:
            raise ValueError(f"{path}: it was prepared with layout {store.layout.name}, not {layout.name}")
        store = replace(store, layout=layout)
    if options["scored"] not in (None, store.scored) and store.points.shape[-1] == 3:
        kind = "with" if store.scored else "without"
        raise ValueError(f"{path}: it was prepared {kind} a confidence; prepare it again")
    if (part := options.get("reading", {}).get("part")) and not options.get("default_layout"):
        prepared_so = part == store.origin.get("reading", {}).get("part")
        if not prepared_so and select_joints(store.layout, part) != store.layout:
            raise ValueError(
                f"{path}: it was prepared with other joints; prepare it again with --joints {part}"
            )
    prepared_with = store.origin.get("options", {})
    for key in ("annotations", "tier"):
        if options.get(key) not in (None, prepared_with.get(key)):
            raise ValueError(f"{path}: it has the labels that it was prepared with; give --{key} to prepare")
    if ignored := frozenset(options["ignore"]):
        store = store.subset(np.array([not is_ignored(name, ignored) for name in store.ids]))
    with contextlib.suppress(ValueError, OSError):  # the source is often gone, or on another machine
        source = store.origin.get("source")
        if source and _scan(Path(source), prepared_with).fingerprint != store.origin.get("fingerprint"):
            warnings.warn(f"{source} has changed since {path} was prepared; run prepare again", stacklevel=3)
    return store


def _warn_of_omissions(store: ClipStore) -> None:
    if skipped := store.origin.get("skipped"):
        shown = skipped[:_SHOWN_OMISSIONS]
        if more := len(skipped) - len(shown):
            shown.append(f"and {more} more, which `astm-fast inspect` lists")
        warnings.warn("\n  ".join([f"{len(skipped)} clips are left out:", *shown]), stacklevel=3)
    if notes := store.origin.get("notes"):
        rest = [f"and {len(notes) - _SHOWN_OMISSIONS} more"] if len(notes) > _SHOWN_OMISSIONS else []
        warnings.warn("\n  ".join(notes[:_SHOWN_OMISSIONS] + rest), stacklevel=3)
    strays = store.origin.get("strays", ())
    if odd := [
        stray
        for stray in strays
        if "/" in stray and stray.lower().endswith(_DATA_SUFFIXES) and not is_note(stray)
    ]:
        advice = REFUSED_SUFFIXES.get(Path(odd[0]).suffix.lower(), "--format names the format of any file")
        warnings.warn(
            f"{len(odd)} files are in no known format and are left out, such as {odd[0]}; {advice}",
            stacklevel=3,
        )
