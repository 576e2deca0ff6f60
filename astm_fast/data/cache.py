"""The stores that `load_clips` makes for itself: one for each reading of a source, and none stale."""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from astm_fast import __version__
from astm_fast.data.store import INDEX_FILE, ClipStore
from astm_fast.files import cache_folder

# A store's folder is named after its source and options. The user's own folders may lie beside it.
_NAME = re.compile(r"[0-9a-f]{20}")
# In a folder that is made from a store: where that store is, and when it was written.
_MADE_FROM = "made_from.json"
Options = dict[str, Any]


def cached_store(
    source: Path, fingerprint: str, options: Options, refresh: Callable[[Path, Options], ClipStore]
) -> ClipStore:
    """`source` as read with `options`. `refresh(folder, options)` converts it unless the folder is current.

    `fingerprint` changes whenever the source's files do.
    Options that turn out to change nothing share the earlier store, which gets an empty file of their name.
    """
    cache, prefix, key = cache_folder(), _hash(str(source.resolve())), _hash(options)
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(cache / f".{prefix}.lock"):
        for mark in cache.glob(f"{prefix}*/{key}"):
            origin = _index(mark.parent).get("origin")
            if origin and mark.read_text() == _state(origin) == f"{fingerprint} {__version__}":
                return refresh(mark.parent, origin["options"])
            mark.unlink()

        folder = cache / (prefix + key)
        before = _modified(folder)
        store = refresh(folder, options)
        if _modified(folder) == before:
            return store
        _remove_stale(cache, store.origin)
        for other in cache.glob(f"{prefix}*"):
            if other != folder and _content(other) == _content(folder):
                (other / key).write_text(_state(store.origin))
                shutil.rmtree(folder, ignore_errors=True)
                return refresh(other, _index(other)["origin"]["options"])
        return store


def repaired_folder(store: Path, key: str) -> Path:
    """Where the clips of the store at `store` are kept as repaired in the way that `key` stands for."""
    cache, made_from = cache_folder(), [str(store), _modified(store)]
    folder = cache / f"repaired-{_hash(made_from)}{_hash(key)}"
    if not (folder / _MADE_FROM).is_file():
        folder.mkdir(parents=True, exist_ok=True)
        (folder / _MADE_FROM).write_text(json.dumps(made_from))
        _remove_stale_repairs(cache)
    return folder


def _hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:10]


def _modified(folder: Path) -> int | None:
    return (folder / INDEX_FILE).stat().st_mtime_ns if (folder / INDEX_FILE).exists() else None


def _index(folder: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError):
        return json.loads((folder / INDEX_FILE).read_bytes())
    return {}


def _state(origin: dict[str, Any]) -> str:
    """Changes when the source's files do, or the release that reads them."""
    return f"{origin['fingerprint']} {origin['version']}"


def _inputs(origin: dict[str, Any]) -> tuple[str, str | None]:
    """The paths that its fingerprint covers."""
    return origin["source"], origin.get("options", {}).get("annotations")


def _content(folder: Path) -> dict[str, Any]:
    """All of a store but its options and their reasons. Its index holds a digest of each clip."""
    index = _index(folder)
    origin = index.get("origin", {})
    return index | {
        "origin": origin | {"options": None, "reading": origin.get("reading", {}) | {"reasons": None}}
    }


def _remove_stale(cache: Path, current: dict[str, Any]) -> None:
    """Remove the stores of sources that have gone, and of earlier states of the `current` one."""
    for folder in cache.iterdir():
        origin = _index(folder).get("origin", {}) if _NAME.fullmatch(folder.name) else {}
        if "source" not in origin:
            continue
        outdated = _inputs(origin) == _inputs(current) and _state(origin) != _state(current)
        if outdated or not os.path.exists(origin["source"]):
            shutil.rmtree(folder, ignore_errors=True)
    _remove_stale_repairs(cache)


def _remove_stale_repairs(cache: Path) -> None:
    for note in cache.glob(f"repaired-*/{_MADE_FROM}"):
        with suppress(OSError, ValueError):  # another process may be writing or removing it
            store, modified = json.loads(note.read_bytes())
            if _modified(Path(store)) != modified:
                shutil.rmtree(note.parent)
