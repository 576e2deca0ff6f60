"""The data sets of the accuracy table: where each one is, and how the derived ones are made."""

import csv
import shutil
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

FEW_CLIPS = 5
# The pairs of people on whom SBU's first fold tests.
_FIRST_FOLD = ("s01s02", "s03s04", "s05s02", "s06s04")


def folder_of(name: str, seed: int, root: Path, work: Path) -> Path:
    """The data set `name` for a run with that seed. A derived one is written under `work`, once."""
    if name == "jhmdb":  # each seed takes another of its three splits
        return root / f"jhmdb{seed % 3 + 1}"
    if name == "utkinect":
        return _derive(root / name, work / "utkinect-clips", _cut_at_annotations)
    if name == "sbu":
        return _derive(root / name, work / "sbu-fold1", _split_off_first_fold)
    if name.endswith("-few"):
        source = root / name.removesuffix("-few")
        return _derive(source, work / f"{name}{seed}", partial(_keep_a_few, seed=seed))
    return root / name


def _derive(source: Path, target: Path, write: Callable[[Path, Path], None]) -> Path:
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        unfinished = Path(tempfile.mkdtemp(dir=target.parent))
        for layout in source.glob("layout.*"):
            shutil.copy(layout, unfinished)
        write(source, unfinished)
        unfinished.rename(target)
    return target


def _cut_at_annotations(source: Path, target: Path) -> None:
    with (source / "annotations.csv").open(newline="") as file:
        for row in csv.DictReader(file):
            recording = Path(row["file"])
            clip = target / recording.parent / row["label"] / recording.name
            clip.parent.mkdir(parents=True, exist_ok=True)
            np.save(clip, np.load(source / recording)[int(row["start"]) : int(row["end"])])


def _split_off_first_fold(source: Path, target: Path) -> None:
    for clip in source.glob("*/*.npy"):
        folder = target / ("test" if clip.name.startswith(_FIRST_FOLD) else "train") / clip.parent.name
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(clip, folder)


def _keep_a_few(source: Path, target: Path, seed: int) -> None:
    """A few training clips of each class, drawn by the seed, and all the test clips."""
    rng = np.random.default_rng(seed)
    shutil.copytree(source / "test", target / "test")
    for folder in sorted((source / "train").iterdir()):
        clips = sorted(folder.iterdir())
        (target / "train" / folder.name).mkdir(parents=True)
        for index in rng.permutation(len(clips))[:FEW_CLIPS]:
            shutil.copy(clips[index], target / "train" / folder.name)
