"""Where MediaPipe's model comes from. Its download is the only use of the network in astm-fast."""

import hashlib
import os
import sys
import zipfile
from pathlib import Path

from astm_fast.files import write_atomically
from astm_fast.video.pose_cache import folder_of, lock

MODEL_VARIABLE = "ASTM_FAST_POSE_MODEL"
MODEL_URL = (
    "https://storage.googleapis.com/mediapipe-models/pose_landmarker/"
    "pose_landmarker_full/float16/1/pose_landmarker_full.task"
)
MODEL_SHA256 = "5134a3aad27a58b93da0088d431f366da362b44e3ccfbe3462b3827a839011b1"
# Judgements: far more than any pose model takes, and than a working server keeps one waiting.
_MAX_BYTES, _TIMEOUT_SECONDS = 1 << 28, 30


def model_id(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]


def load_model(file: str | os.PathLike[str] | None, earlier: str | None = None) -> bytes:
    """The first there is of: `file`, the model with the id `earlier`, the variable's, and Google's.

    Each is kept in the cache under its id, so that a run finds again the model that it was trained with.
    """
    folder = folder_of("models")
    with lock(folder):
        if file:
            content = _read(Path(file).expanduser(), "--pose-model")
        elif kept := _kept(folder, earlier):
            content = kept
        elif named := os.environ.get(MODEL_VARIABLE):
            content = _read(Path(named).expanduser(), MODEL_VARIABLE)
        else:
            content = _kept(folder, MODEL_SHA256[:12]) or _download(folder)
        if not _kept(folder, model_id(content)):
            write_atomically(folder / f"{model_id(content)}.task", content)
    return content


def _read(path: Path, origin: str) -> bytes:
    if not path.is_file():
        raise ValueError(f"{origin} {path}: no such file")
    if path.stat().st_size > _MAX_BYTES or not zipfile.is_zipfile(path):
        raise ValueError(f"{origin} {path}: not a .task file of MediaPipe's pose landmarker")
    return path.read_bytes()


def _kept(folder: Path, wanted: str | None) -> bytes | None:
    path = folder / f"{wanted}.task"
    content = path.read_bytes() if path.is_file() else b""
    return content if model_id(content) == wanted else None


def _download(folder: Path) -> bytes:
    import http.client  # both are slow to import
    import urllib.request

    print(
        f"Downloading MediaPipe's pose model (9 MB, by Google, Apache-2.0) from {MODEL_URL} into {folder}. "
        "This happens once, and nothing of yours is sent.",
        file=sys.stderr,
    )
    advice = f"get {MODEL_URL} in another way, and give it with --pose-model FILE or {MODEL_VARIABLE}"
    try:
        with urllib.request.urlopen(MODEL_URL, timeout=_TIMEOUT_SECONDS) as response:
            content: bytes = response.read(_MAX_BYTES)
    except (OSError, http.client.HTTPException) as error:
        raise ValueError(f"cannot download the pose model ({error}); {advice}") from None
    if hashlib.sha256(content).hexdigest() != MODEL_SHA256:
        raise ValueError(f"the downloaded pose model has the wrong SHA-256, so it was not saved; {advice}")
    return content
