"""Where a video's poses are kept. They follow its content, so it may be moved or renamed."""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from astm_fast.data.cache import cache_folder

# Raise it with any change that gives other poses for the same video and estimator.
_VERSION = 2
_BLOCK_BYTES = 1 << 20


def key(*facts: Any) -> str:
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:24]


def folder_of(kind: str) -> Path:
    folder = cache_folder() / "poses" / kind
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def poses_file(video: Path, estimator_key: str) -> Path:
    """The video's keypoint file, which is empty if it shows nobody. It need not exist yet."""
    return folder_of("videos") / f"{key(_VERSION, estimator_key, _digest(video))}.npz"


def _digest(video: Path) -> str:
    """Of the whole file, which is read again only if it was touched."""
    stat = video.stat()
    stamp = [stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]
    note = folder_of("digests") / key(os.path.abspath(video))
    with suppress(OSError, ValueError):
        noted, digest = json.loads(note.read_bytes())
        if noted == stamp:
            return str(digest)
    content = hashlib.sha256()
    with video.open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            content.update(block)
    note.write_text(json.dumps([stamp, content.hexdigest()]))
    return content.hexdigest()
