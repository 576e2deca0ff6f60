"""A run's folder: its settings, its record, its splits and its metrics. The checkpoint has its own module."""

import csv
import hashlib
import io
import json
import os
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import safetensors.numpy

from astm_fast.data.clip import Clip
from astm_fast.data.seen import SeenClips
from astm_fast.data.store import ClipStore
from astm_fast.files import write_atomically
from astm_fast.runs.folder import (
    FOLDS_FILE,
    FOLDS_FOLDER,
    RECORD_FILE,
    SCORES_FILE,
    SEEN_FILE,
    SETTINGS_FILE,
    SPLITS_FILE,
    RunFolder,
    seen_by,
)
from astm_fast.runs.storage import CHECKPOINT_FILE, is_foreign
from astm_fast.training.config import read_config
from astm_fast.training.recipes import from_format_1
from astm_fast.training.settings import MACHINE_KEYS, Settings

METRICS = ("member", "epoch", "learning_rate", "train_loss", "train_top1", "val_loss", "val_top1", "seconds")
_METRICS, _TENSORBOARD, _REPORT = "metrics.csv", "tensorboard", "report.html"
# The record comes last: if clearing a folder is cut short, what is left is still known to be a run's.
_FILES = (CHECKPOINT_FILE, SPLITS_FILE, SEEN_FILE, SETTINGS_FILE, _METRICS, SCORES_FILE, _REPORT, RECORD_FILE)
# A run that replaces another trains in the first of these subfolders, and moves out of the second.
_REPLACEMENT, _MOVING_IN = ".replacement", ".moving-in"
_AHEAD = ".member-{}.safetensors"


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


class Run(RunFolder):
    """A run's folder, as `train` returns it. It is a path too, so it goes wherever the folder's does.

    Args:
        folder: its path, which `.path` gives back.

    Methods:
        scores(): what `evaluate` gave at the end, under "val", "test" and "folds", where the run has those.
        history(): a dict for each member and epoch, with its `learning_rate`, `train_loss`, `train_top1`,
            `val_loss`, `val_top1` and `seconds`.
        settings(): every setting as an attribute, with the values that the run chose.
        splits(): each split's clips, by id.
        folds(): of a cross-validated run, each fold's `name`, test `clips` and own `run`.

    Example:
        >>> run = Run("run")
        >>> run.scores()["test"]["top1"], run.settings().epochs == len(run.history())
        (1.0, True)
    """

    @property
    def tensorboard(self) -> Path:
        return self.path / _TENSORBOARD

    def ahead(self, member: int) -> Path:
        """Where a member that trains before its turn is saved, until the checkpoint takes it over."""
        return self.path / _AHEAD.format(member)

    def clear_ahead(self) -> None:
        for file in self._files_ahead():
            file.unlink()

    def _files_ahead(self) -> list[Path]:
        return list(self.path.glob(_AHEAD.format("*")))

    def replacement(self) -> "Run":
        """Where a run that overwrites this one trains, so that this one stays whole until it has finished."""
        return Run(self.path / _REPLACEMENT)

    def latest(self) -> "Run":
        """The run that resuming continues: this one, or its unfinished replacement."""
        return self.replacement() if self.replacement().started() else self

    def has_weights(self) -> bool:
        runs = self, self.replacement()
        folds = (fold.run for run in runs for fold in run.folds())
        return any(run.checkpoint.exists() for run in (*runs, *folds)) or any(map(Run._files_ahead, runs))

    def settings(self) -> Settings:
        saved = read_config(self._file(SETTINGS_FILE))
        return Settings(**from_format_1(saved) if self.is_format_1() else saved)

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

    def for_new_run(self, overwrite: bool) -> "Run":
        """Where a new run trains. A run that never saved leaves its folder free."""
        if not self.has_weights():
            return self
        if not overwrite:
            raise ValueError(
                f"{self.path} already holds a run; continue it with --resume, replace it with --overwrite, "
                "or choose another folder"
            )
        return self.replacement()

    def require_room_for_folds(self, count: int) -> None:
        """Refuse a folder in which so many folds would replace anything but this run's own folds."""
        own = len(self.folds())
        places = [Run(self.fold_path(number)) for number in range(own + 1, count + 1)]
        taken = [place.path for place in places if place.exists() or place.path.is_file()]
        if not own and os.path.lexists(self.path / FOLDS_FILE):
            taken.append(self.path / FOLDS_FILE)
        if (self.path / FOLDS_FOLDER).is_file():
            taken.append(self.path / FOLDS_FOLDER)
        if taken:
            raise ValueError(f"{taken[0]} stands where this run's folds would go; choose another folder")
        for place in places:
            place._require_ours()

    def require_unedited(self) -> None:
        """Refuse a settings file that no longer says what the run began with."""
        now = json.loads(json.dumps(asdict(self.settings())))
        for key, value in self.record().get("settings", {}).items():
            if now[key] != value:
                raise ValueError(
                    f"{self.path / SETTINGS_FILE} has been edited: the run began with {key} {value!r}, not "
                    f"{now[key]!r}. Undo that, or start a new run from its weights with --init"
                )

    def start(
        self,
        settings: Settings,
        record: dict[str, Any],
        splits: dict[str, Any],
        seen: SeenClips,
        folds: Mapping[str, list[str]],
    ) -> None:
        """Clear an earlier run's files, and no others, and describe the new one."""
        self.path.mkdir(parents=True, exist_ok=True)
        shutil.rmtree(self.replacement(), ignore_errors=True)
        self._clear()
        fixed = {key: value for key, value in asdict(settings).items() if key not in MACHINE_KEYS}
        inputs = json.dumps([fixed, splits["train"], splits["val"]], sort_keys=True)
        run_id = hashlib.sha256(inputs.encode()).hexdigest()[:16]
        self.write_record(record | {"id": run_id, "settings": fixed})
        self._write(SETTINGS_FILE, settings.to_yaml())
        write_atomically(self.path / SEEN_FILE, safetensors.numpy.save(vars(seen)))
        if folds:
            self._write(FOLDS_FILE, json.dumps({"run": run_id, "folds": folds}) + "\n")
        self._write(SPLITS_FILE, json.dumps(splits) + "\n")

    def adopt_replacement(self) -> None:
        """Put the finished replacement in this run's place."""
        self._remove_curves()
        self._remove_folds()
        self.clear_ahead()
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

    def _clear(self, names: Sequence[str] = _FILES) -> None:
        self._remove_curves()
        self._remove_folds()
        self.clear_ahead()
        for name in names:
            (self.path / name).unlink(missing_ok=True)

    def _remove_folds(self) -> None:
        """Their own files, and their folders if that empties them."""
        if not (folds := [Run(fold.run) for fold in self.folds()]):
            return
        for fold in folds:
            fold._clear()
        for folder in [
            *(path for fold in folds for path in (fold.tensorboard, fold.path)),
            self.path / FOLDS_FOLDER,
        ]:
            with suppress(OSError):
                folder.rmdir()
        (self.path / FOLDS_FILE).unlink()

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
        self._write(RECORD_FILE, json.dumps(record, indent=2) + "\n")

    def write_history(self, rows: Sequence[Mapping[str, Any]]) -> None:
        text = io.StringIO()
        writer = csv.DictWriter(text, METRICS)
        writer.writeheader()
        writer.writerows(rows)
        self._write(_METRICS, text.getvalue())

    def write_scores(self, scores: dict[str, Any]) -> None:
        self._write(SCORES_FILE, json.dumps(scores, indent=2) + "\n")

    def _write(self, name: str, text: str) -> None:
        write_atomically(self.path / name, text.encode())


def save_derived(source: Path, target: Path, save: Callable[[Path], object], clips: Sequence[Clip]) -> None:
    """`save` a checkpoint that came from the run `source`, and learnt `clips` too, to a file or a folder.

    A folder gets the source's record, so it is tested on the same clips, and never on those that taught it.
    It keeps nothing that speaks of the checkpoint that it held before.
    """
    old, new = Run(source), Run(target)
    names_a_file = target.suffix == Path(CHECKPOINT_FILE).suffix and not target.is_dir()
    if not new.exists() and (names_a_file or not old.started()):
        save(target)
        return
    record = {}
    if old.started():
        indices = np.arange(len(clips))
        seen = seen_by(old) + SeenClips.of(ClipStore.from_clips(clips), indices, indices[:0])
        record[SEEN_FILE] = safetensors.numpy.save(vars(seen))
        record |= {name: old._file(name).read_bytes() for name in (RECORD_FILE, SETTINGS_FILE, SPLITS_FILE)}
    with new.locked():
        save(new.path)
        if new.path.resolve() != old.path.resolve():
            new._clear([name for name in _FILES if name != CHECKPOINT_FILE])
        for name in (SCORES_FILE, _REPORT):
            (new.path / name).unlink(missing_ok=True)
        for name, content in record.items():
            write_atomically(new.path / name, content)
