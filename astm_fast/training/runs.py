"""A run's folder: its settings, its record, its splits and its metrics. The checkpoint has its own module."""

import csv
import io
import json
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from astm_fast.data.conversion import Progress
from astm_fast.data.loading import load_clips
from astm_fast.data.store import ClipStore
from astm_fast.data.synthetic import synthetic_clips
from astm_fast.training.checkpoint import CHECKPOINT_FILE, write_atomically
from astm_fast.training.settings import Settings, read_config

# In place of a path, this names the built-in synthetic clips.
SYNTHETIC = ":synthetic:"
Data = str | os.PathLike[str] | ClipStore

METRICS = ("member", "epoch", "learning_rate", "train_loss", "train_top1", "val_loss", "val_top1", "seconds")
_RECORD, _SETTINGS, _SPLITS = "run.json", "settings.yaml", "splits.json"
_METRICS, _SCORES, _TENSORBOARD = "metrics.csv", "scores.json", "tensorboard"
# The record comes last: if clearing a folder is cut short, what is left is still known to be a run's.
_CONTENTS = (CHECKPOINT_FILE, _SPLITS, _SETTINGS, _METRICS, _SCORES, _TENSORBOARD, "report.html", _RECORD)


def open_data(data: Data, settings: Settings, progress: Progress | None = None, **more: Any) -> ClipStore:
    """The clips, read and split as `settings` say. `more` options of `load_clips` go on top."""
    if str(data) == SYNTHETIC:
        return synthetic_clips()
    options = {
        key: getattr(settings, key) for key in ("layout", "protocol", "group", "ignore", "scored", "skip_bad")
    }
    return load_clips(data, seed=settings.split_seed, progress=progress, **options | more)


def list_splits(store: ClipStore, splits: Mapping[str, np.ndarray]) -> dict[str, dict[str, list[Any]]]:
    """Each split's clips by id, with their class and the digest of their points."""
    return {
        name: {store.ids[i]: [store.classes[store.labels[i]], f"{store.digests[i]:016x}"] for i in indices}
        for name, indices in splits.items()
    }


def listed_digests(folder: str | os.PathLike[str] | None, splits: Sequence[str]) -> np.ndarray:
    """The digests of a run's clips in `splits`, and of those of the runs that it was fine-tuned from."""
    digests: list[int] = []
    visited = set()
    while folder and folder not in visited and (run := Run(folder)).started():
        visited.add(folder)
        listed = run.splits()
        digests += [int(digest, 16) for split in splits for _, digest in listed.get(split, {}).values()]
        folder = run.settings().init
    return np.array(digests, np.uint64)


class Run:
    """What `train` wrote into a folder. It is a path too, so it goes wherever a run's folder does."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        path = Path(folder)
        self.path = path.parent if path.name == CHECKPOINT_FILE and path.is_file() else path
        self.checkpoint = self.path / CHECKPOINT_FILE
        self.tensorboard = self.path / _TENSORBOARD

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    def exists(self) -> bool:
        """Whether the folder has a run's record, rather than some other file of that name."""
        with suppress(ValueError, KeyError, TypeError):
            return "astm-fast" in self.record()["versions"]
        return False

    def started(self) -> bool:
        """Whether there is something to resume. A run that was stopped early has only its description."""
        return self.exists() and (self.path / _SPLITS).is_file()

    def settings(self) -> Settings:
        return Settings(**read_config(self._file(_SETTINGS)))

    def record(self) -> dict[str, Any]:
        """The data's path (`data`, `synthetic`), and the `device` and `versions` that the run began with."""
        return self._read_json(_RECORD)

    def splits(self) -> dict[str, dict[str, list[Any]]]:
        """See `list_splits`."""
        return self._read_json(_SPLITS)

    def scores(self) -> dict[str, Any]:
        """The summary of the finished run's scores on "val" and "test", where it has those."""
        return self._read_json(_SCORES)

    def history(self) -> list[dict[str, Any]]:
        """A row of `METRICS` for each member and epoch. Without validation clips, `val_*` are None."""
        if not (self.path / _METRICS).is_file():
            return []
        with (self.path / _METRICS).open(newline="", encoding="utf-8") as file:
            kinds = dict.fromkeys(METRICS, float) | {"member": str, "epoch": int}
            return [
                {key: kind(row[key]) if row.get(key) else None for key, kind in kinds.items()}
                for row in csv.DictReader(file)
            ]

    def source(self) -> str:
        """The path of the run's data."""
        source = self.record()["data"]
        if source is None or not (source == SYNTHETIC or os.path.exists(source)):
            cause = "it was trained on clips in memory" if source is None else f"its data, {source}, has gone"
            raise ValueError(f"{self.path}: {cause}; name the data too")
        return source

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep out a second training. The system drops the lock when its process dies."""
        created = not self.path.exists()
        self.path.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self.path / ".lock")
        try:
            lock.acquire(timeout=0)
        except filelock.Timeout:
            raise ValueError(f"{self.path}: another process is training into this folder") from None
        try:
            yield
        finally:
            lock.release()
            if created and not self.exists():  # it was refused before it began
                (self.path / ".lock").unlink(missing_ok=True)
                with suppress(OSError):
                    self.path.rmdir()

    def require_free(self) -> None:
        """Refuse a folder in which a new run would replace something. A run that never saved is free."""
        if self.checkpoint.exists():
            raise ValueError(
                f"{self.path} already holds a run; continue it with --resume, replace it with --overwrite, "
                "or choose another folder"
            )
        for name in () if self.exists() else _CONTENTS:
            if (self.path / name).exists():
                raise ValueError(
                    f"{self.path} holds a {name} that a run would replace; choose another folder"
                )

    def start(self, settings: Settings, record: dict[str, Any], splits: dict[str, Any]) -> None:
        """Clear an earlier run's files, and no others, and describe the new one."""
        for path in (self.path / name for name in _CONTENTS):
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)
        self.write_record(record)
        self._write(_SETTINGS, settings.to_yaml())
        self._write(_SPLITS, json.dumps(splits) + "\n")

    def write_record(self, record: dict[str, Any]) -> None:
        self._write(_RECORD, json.dumps(record, indent=2) + "\n")

    def write_history(self, rows: Sequence[Mapping[str, Any]]) -> None:
        text = io.StringIO()
        writer = csv.DictWriter(text, METRICS)
        writer.writeheader()
        writer.writerows(rows)
        self._write(_METRICS, text.getvalue())

    def write_scores(self, scores: dict[str, Any]) -> None:
        self._write(_SCORES, json.dumps(scores, indent=2) + "\n")

    def _write(self, name: str, text: str) -> None:
        write_atomically(self.path / name, text.encode())

    def _file(self, name: str) -> Path:
        if not (self.path / name).is_file():
            raise ValueError(f"{self.path} is not a run's folder: it has no {name}")
        return self.path / name

    def _read_json(self, name: str) -> dict[str, Any]:
        try:
            return json.loads(self._file(name).read_bytes())
        except json.JSONDecodeError as error:
            raise ValueError(f"{self.path / name}: not valid JSON: {error}") from None
