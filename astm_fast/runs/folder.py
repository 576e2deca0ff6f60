"""Reading a run's folder: its record, its settings, its splits and its scores. Training writes them."""

import json
import os
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.numpy
import yaml

from astm_fast.data.datasets import SYNTHETIC
from astm_fast.data.loading.options import ReadOptions
from astm_fast.data.seen import SeenClips
from astm_fast.runs.spec import RunSpec
from astm_fast.runs.storage import CHECKPOINT_FILE

RECORD_FILE, SETTINGS_FILE, SPLITS_FILE = "run.json", "settings.yaml", "splits.json"
SCORES_FILE, SEEN_FILE = "scores.json", "seen.safetensors"
FOLDS_FILE, FOLDS_FOLDER = "folds.json", "folds"


class Fold(NamedTuple):
    """One fold of a cross-validated run: its number or its group, the ids that it tests, and its own run."""

    name: str
    clips: list[str]
    run: "RunFolder"


class RunFolder:
    """What `train` wrote into a folder. It is a path too, so it goes wherever a run's folder does."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        path = Path(folder)
        self.path = path.parent if path.name == CHECKPOINT_FILE and path.is_file() else path
        self.checkpoint = self.path / CHECKPOINT_FILE

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self.path)!r})"

    def exists(self) -> bool:
        """Whether the folder has a run's record, rather than some other file of that name."""
        with suppress(ValueError, KeyError, TypeError):
            return "astm-fast" in self.record()["versions"]
        return False

    def started(self) -> bool:
        """Whether there is something to resume. A run that was stopped early has only its description."""
        return self.exists() and (self.path / SPLITS_FILE).is_file()

    def is_format_1(self) -> bool:
        """Whether the run began with checkpoint format 1, when the record had no id and no settings."""
        return "id" not in self.record()

    def record(self) -> dict[str, Any]:
        """The data's path (`data`, `synthetic`), and the `device` and `versions` that the run began with."""
        return self._read_json(RECORD_FILE)

    def saved_settings(self) -> dict[str, Any]:
        """The keys and values of its settings file."""
        try:
            return dict(yaml.safe_load(self._file(SETTINGS_FILE).read_bytes()))
        except (yaml.YAMLError, TypeError) as error:
            raise ValueError(f"{self.path / SETTINGS_FILE}: it is damaged: {error}") from None

    def read_options(self) -> ReadOptions:
        """How the run read and split its data."""
        saved = self.saved_settings()
        stated = {field.name: saved[field.name] for field in fields(ReadOptions) if field.name in saved}
        return ReadOptions(**stated | {"seed": saved.get("split_seed", 0)})

    def splits(self) -> dict[str, dict[str, list[Any]]]:
        """Each split's clips by id, each with its label and the digest of its points."""
        return self._read_json(SPLITS_FILE)

    def folds(self) -> list[Fold]:
        """The folds of a cross-validated run, finished or not. Any other run has none."""
        if not ((self.path / FOLDS_FILE).is_file() and self.exists()):
            return []
        listed = self._read_json(FOLDS_FILE)
        if not isinstance(listed, dict) or listed.get("run", "") != self.record().get("id"):
            return []  # it is another run's, or somebody else's file
        folds = enumerate(listed["folds"].items(), 1)
        return [Fold(name, clips, RunFolder(self.fold_path(number))) for number, (name, clips) in folds]

    def fold_path(self, number: int) -> Path:
        return self.path / FOLDS_FOLDER / str(number)

    def seen(self) -> SeenClips:
        """Its training and validation clips, and those of the runs that it was fine-tuned from."""
        try:
            return SeenClips(**safetensors.numpy.load(self._file(SEEN_FILE).read_bytes()))
        except (safetensors.SafetensorError, TypeError) as error:
            raise ValueError(f"{self.path / SEEN_FILE}: it is damaged: {error}") from None

    def scores(self) -> dict[str, Any]:
        """The summary of the finished run's scores on "val", "test" and "folds", where it has those."""
        return self._read_json(SCORES_FILE)

    def source(self) -> str:
        """The path of the run's data."""
        source = self.record()["data"]
        if source is None or not (source == SYNTHETIC or os.path.exists(source)):
            cause = "it was trained on clips in memory" if source is None else f"its data, {source}, has gone"
            raise ValueError(f"{self.path}: {cause}; name the data too")
        return source

    def require_own(self, checkpoint: RunSpec) -> None:
        """Refuse another run's checkpoint, which has seen other clips than this folder lists."""
        listed = {name for clips in self.splits().values() for name, _ in clips.values()}
        knows_them = checkpoint.task.per_frame or listed <= set(checkpoint.classes)
        if checkpoint.run_id != self.record().get("id") or not knows_them:
            raise ValueError(
                f"{self.checkpoint} comes from another run than the rest of its folder; put the run's own "
                "back, or move this one out and use it as a file"
            )

    def _file(self, name: str) -> Path:
        if not (self.path / name).is_file():
            raise ValueError(f"{self.path} is not a run's folder: it has no {name}")
        return self.path / name

    def _read_json(self, name: str) -> dict[str, Any]:
        try:
            return json.loads(self._file(name).read_bytes())
        except json.JSONDecodeError as error:
            raise ValueError(f"{self.path / name}: not valid JSON: {error}") from None


def seen_by(folder: str | os.PathLike[str] | None) -> SeenClips:
    """The training and validation clips of a run, and of the runs that it was fine-tuned from."""
    seen, visited = SeenClips.of_digests([], []), set()
    while folder and folder not in visited and (run := RunFolder(folder)).started():
        visited.add(folder)
        if not run.is_format_1():
            return seen + run.seen()
        listed = run.splits()
        train, val = ([int(digest, 16) for _, digest in listed[split].values()] for split in ("train", "val"))
        seen += SeenClips.of_digests(train, val)
        folder = run.saved_settings().get("init")
    return seen
