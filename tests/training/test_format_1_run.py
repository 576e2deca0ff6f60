"""A run's folder from the time of checkpoint format 1 is still scored, and resumed as it began."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import astm_fast
from astm_fast.training import evaluate, load_checkpoint

# Stopped after the first of three epochs. Never write it again: it stands for users' folders.
RUN = Path(__file__).with_name("run_v1")
# What the release that wrote it reached without a stop.
TRAIN_LOSSES = [0.73861, 0.72966, 0.67471]


def write_data(folder):
    """Whole numbers, so that the digests are the same on every machine. Each joint moves one way only."""
    frame, joint, axis = np.ogrid[:8, :20, :3]
    for i in range(24):
        pose = 1000 + (7 * joint * joint + 131 * joint * axis + 13 * i * (joint + axis)) % 400
        pose = pose + 60 * (axis == 1) * (20 - joint)
        (folder / "ab"[i % 2]).mkdir(parents=True, exist_ok=True)
        points = pose + frame * (axis == i % 2) * (1 + (joint + i) % 5)
        np.save(folder / "ab"[i % 2] / f"{i}.npy", points.astype(np.float32))
    return folder


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(RUN, tmp_path / "run")


def test_it_is_scored_on_its_own_test_clips(run, tmp_path):
    data = write_data(tmp_path / "data")
    with pytest.warns(UserWarning, match="unfinished"):
        assert evaluate(run, data)["clips"] == 4
        (data / "a" / "0.npy").unlink()
        assert evaluate(run, data)["clips"] == 4


def test_it_resumes_with_the_settings_that_it_began_with(run, tmp_path):
    data = write_data(tmp_path / "data")
    before = load_checkpoint(run, resuming=True)
    resumed = astm_fast.train(data, run, resume=True, quiet=True)
    assert [row["train_loss"] for row in resumed.history()] == pytest.approx(TRAIN_LOSSES, rel=1e-3)
    after = load_checkpoint(run)
    assert (after.preprocessing, after.members[0].streams) == (before.preprocessing, "joint+joint_motion")
    assert evaluate(run) == resumed.scores()["test"]


def test_it_resumes_from_before_its_first_checkpoint(run, tmp_path):
    (run / "model.safetensors").unlink()
    resumed = astm_fast.train(write_data(tmp_path / "data"), run, resume=True, quiet=True)
    assert [row["train_loss"] for row in resumed.history()] == pytest.approx(TRAIN_LOSSES, rel=1e-3)
