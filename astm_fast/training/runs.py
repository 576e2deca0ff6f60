"""A run's folder: its settings, its record, its splits and its metrics. The checkpoint has its own module."""

import csv
import hashlib
import io
import json
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import safetensors.numpy

from astm_fast.checkpoint import CHECKPOINT_FILE, Checkpoint, is_foreign
from astm_fast.data.store import ClipStore
from astm_fast.files import write_atomically
from astm_fast.training.config import read_config
from astm_fast.training.datasets import SYNTHETIC
from astm_fast.training.recipes import from_format_1
from astm_fast.training.seen import SeenClips
from astm_fast.training.settings import MACHINE_KEYS, Settings

METRICS = ("member", "epoch", "learning_rate", "train_loss", "train_top1", "val_loss", "val_top1", "seconds")
_RECORD, _SETTINGS, _SPLITS = "run.json", "settings.yaml", "splits.json"
_METRICS, _SCORES, _TENSORBOARD = "metrics.csv", "scores.json", "tensorboard"
_SEEN, _REPORT = "seen.safetensors", "report.html"
# The record comes last: if clearing a folder is cut short, what is left is still known to be a run's.
_FILES = (CHECKPOINT_FILE, _SPLITS, _SEEN, _SETTINGS, _METRICS, _SCORES, _REPORT, _RECORD)
# A run that replaces another trains in the first of these subfolders, and moves out of the second.
_REPLACEMENT, _MOVING_IN = ".replacement", ".moving-in"


def list_splits(store: ClipStore, splits: Mapping[str, np.ndarray]) -> dict[str, dict[str, list[Any]]]:
    """Each split's clips by id, with their class, or a digest of their actions, and that of their points."""

    def label(i: int) -> str:
        if not store.annotations:
            return store.classes[store.labels[i]]
        return hashlib.sha256(json.dumps(store.annotations[i].actions).encode()).hexdigest()[:16]

    return {
        name: {store.ids[i]: [label(i), f"{store.digests[i]:016x}"] for i in indices}
        for name, indices in splits.items()
    }


def seen_by(folder: str | os.PathLike[str] | None) -> SeenClips:
    """The training and validation clips of a run, and of the runs that it was fine-tuned from."""
    seen, visited = SeenClips.of_digests([], []), set()
    while folder and folder not in visited and (run := Run(folder)).started():
        visited.add(folder)
        if not run.is_format_1():
            return seen + run.seen()
        listed = run.splits()
        train, val = ([int(digest, 16) for _, digest in listed[split].values()] for split in ("train", "val"))
        seen += SeenClips.of_digests(train, val)
        folder = run.settings().init
    return seen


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

    def is_format_1(self) -> bool:
        """Whether the run began with checkpoint format 1, when the record had no id and no settings."""
        return "id" not in self.record()

    def replacement(self) -> "Run":
        """Where a run that overwrites this one trains, so that this one stays whole until it has finished."""
        return Run(self.path / _REPLACEMENT)

    def latest(self) -> "Run":
        """The run that resuming continues: this one, or its unfinished replacement."""
        return self.replacement() if self.replacement().started() else self

    def has_weights(self) -> bool:
        return self.checkpoint.exists() or self.replacement().checkpoint.exists()

    def settings(self) -> Settings:
        saved = read_config(self._file(_SETTINGS))
        return Settings(**from_format_1(saved) if self.is_format_1() else saved)

    def record(self) -> dict[str, Any]:
        """The data's path (`data`, `synthetic`), and the `device` and `versions` that the run began with."""
        return self._read_json(_RECORD)

    def splits(self) -> dict[str, dict[str, list[Any]]]:
        """See `list_splits`."""
        return self._read_json(_SPLITS)

    def seen(self) -> SeenClips:
        """Its training and validation clips, and those of the runs that it was fine-tuned from."""
        try:
            return SeenClips(**safetensors.numpy.load(self._file(_SEEN).read_bytes()))
        except (safetensors.SafetensorError, TypeError) as error:
            raise ValueError(f"{self.path / _SEEN}: it is damaged: {error}") from None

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
        self._require_ours()
        created = not self.path.exists()
        self.path.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self.path / ".lock")
        try:
            lock.acquire(timeout=0)
        except filelock.Timeout:
            raise ValueError(f"{self.path}: another process is training into this folder") from None
        try:
            self._move_in()
            yield
        finally:
            lock.release()
            if created and not self.exists():  # it was refused before it began
                (self.path / ".lock").unlink(missing_ok=True)
                with suppress(OSError):
                    self.path.rmdir()

    def _require_ours(self) -> None:
        """Refuse a folder in which a run would replace someone else's file."""
        names = [*_FILES, _TENSORBOARD]
        if self.exists():
            names = [CHECKPOINT_FILE] if is_foreign(self.checkpoint) else []
        for name in names:
            if os.path.lexists(self.path / name):
                raise ValueError(
                    f"{self.path} holds a {name} that is not a run's, and that a run would replace; "
                    "choose another folder"
                )

    def require_free(self) -> None:
        """Refuse a folder that holds a run. A run that never saved is free."""
        if self.has_weights():
            raise ValueError(
                f"{self.path} already holds a run; continue it with --resume, replace it with --overwrite, "
                "or choose another folder"
            )

    def require_own(self, checkpoint: Checkpoint) -> None:
        """Refuse another run's checkpoint, which has seen other clips than this folder lists."""
        listed = {name for clips in self.splits().values() for name, _ in clips.values()}
        knows_them = checkpoint.framing or listed <= set(checkpoint.classes)
        if checkpoint.run_id != self.record().get("id") or not knows_them:
            raise ValueError(
                f"{self.checkpoint} comes from another run than the rest of its folder; put the run's own "
                "back, or move this one out and use it as a file"
            )

    def require_unedited(self) -> None:
        """Refuse a settings file that no longer says what the run began with."""
        now = json.loads(json.dumps(asdict(self.settings())))
        for key, value in self.record().get("settings", {}).items():
            if now[key] != value:
                raise ValueError(
                    f"{self.path / _SETTINGS} has been edited: the run began with {key} {value!r}, not "
                    f"{now[key]!r}. Undo that, or start a new run from its weights with --init"
                )

    def start(
        self, settings: Settings, record: dict[str, Any], splits: dict[str, Any], seen: SeenClips
    ) -> None:
        """Clear an earlier run's files, and no others, and describe the new one."""
        self.path.mkdir(exist_ok=True)
        shutil.rmtree(self.replacement(), ignore_errors=True)
        self._remove_curves()
        for name in _FILES:
            (self.path / name).unlink(missing_ok=True)
        fixed = {key: value for key, value in asdict(settings).items() if key not in MACHINE_KEYS}
        inputs = json.dumps([fixed, splits["train"], splits["val"]], sort_keys=True)
        run_id = hashlib.sha256(inputs.encode()).hexdigest()[:16]
        self.write_record(record | {"id": run_id, "settings": fixed})
        self._write(_SETTINGS, settings.to_yaml())
        write_atomically(self.path / _SEEN, safetensors.numpy.save(vars(seen)))
        self._write(_SPLITS, json.dumps(splits) + "\n")

    def adopt_replacement(self) -> None:
        """Put the finished replacement in this run's place."""
        self._remove_curves()
        (self.path / _REPORT).unlink(missing_ok=True)
        self.replacement().path.rename(self.path / _MOVING_IN)
        self._move_in()

    def _move_in(self) -> None:
        """If this is cut short, whoever locks the folder next completes it."""
        folder = self.path / _MOVING_IN
        if not folder.exists():
            return
        for file in sorted(filter(Path.is_file, folder.rglob("*"))):
            target = self.path / file.relative_to(folder)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(file, target)
        shutil.rmtree(folder)

    def _remove_curves(self) -> None:
        """Only the members' own: TensorBoard's folder may be shared with other projects."""
        members = {row["member"] for row in self.history()}
        for folder in self.tensorboard.glob("*/"):
            if folder.name in members:
                for events in folder.glob("events.out.tfevents.*"):
                    events.unlink()
                with suppress(OSError):
                    folder.rmdir()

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
