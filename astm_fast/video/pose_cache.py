"""Where a video's poses are kept. They follow its content, so it may be moved or renamed."""

import hashlib
import json
import os
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from astm_fast.files import cache_folder
from astm_fast.video.extra import require

# Raise it with any change that gives other poses for the same video and estimator.
_VERSION = 3
# An .npz file without arrays, which stands for a video that shows nobody.
NOBODY = b"PK\x05\x06" + bytes(18)


def key(*facts: Any) -> str:
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:24]


def folder_of(kind: str) -> Path:
    folder = cache_folder() / "poses" / kind
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def poses_file(video: Path, estimator_key: str) -> Path:
    """The video's keypoint file, which need not exist yet."""
    return folder_of("videos") / f"{key(_VERSION, estimator_key, _digest(video))}.npz"


def is_whole(file: Path) -> bool:
    """Whether an .npz file is there, and its checksums hold. A damaged one is made anew."""
    with suppress(Exception), zipfile.ZipFile(file) as archive:  # damage raises errors of any kind
        return archive.testzip() is None and (bool(archive.namelist()) or file.read_bytes() == NOBODY)
    return False


def lock(file: Path) -> Any:
    """A context in which no other thread or process works on `file`."""
    return require("filelock").FileLock(f"{file}.lock")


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
        while block := file.read(1 << 20):
            content.update(block)
    note.write_text(json.dumps([stamp, content.hexdigest()]))
    return content.hexdigest()
