"""However a run is stopped, resuming ends with the bytes of an unbroken run."""

import errno
import os
import shutil
import signal
import subprocess
import sys

import pytest
import torch

import astm_fast
from astm_fast.training import Run, TrainingStep, load_checkpoint
from tests.training.tiny import TINY, clips, curves, train, write_folder

# Two members of three epochs of two steps, with dropout and a change of weight decay.
HARD = {"streams": "joint,bone", "epochs": 3, "recipe": "paper2", "drop_out": 0.3, "mirror": 0.5}


def after_steps(monkeypatch, count, action):
    real, steps = TrainingStep.__call__, iter(range(1, 1000))

    def call(step):
        real(step)
        if next(steps) == count:
            action(step)

    monkeypatch.setattr(TrainingStep, "__call__", call)


def interrupt(_):
    raise KeyboardInterrupt


def assert_resumes_to(unbroken, out):
    resumed = astm_fast.train(clips(), out, resume=True, quiet=True)
    assert resumed.checkpoint.read_bytes() == unbroken.checkpoint.read_bytes()
    assert (curves(resumed), resumed.scores()) == (curves(unbroken), unbroken.scores())


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return train(tmp_path_factory.mktemp("unbroken"), **HARD)


@pytest.mark.parametrize(("steps", "minutes"), [(1, 10), (4, 0), (7, 10), (10, 10)])
def test_after_ctrl_c(steps, minutes, unbroken, tmp_path, monkeypatch):
    """Before the first checkpoint, within an epoch, between the members, and in the second."""
    after_steps(monkeypatch, steps, interrupt)
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, checkpoint_minutes=minutes, **HARD)
    if not minutes:
        assert load_checkpoint(tmp_path, resuming=True).progress.counters["position"]["step"] == 3
    assert_resumes_to(unbroken, tmp_path)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_adamw_while_fine_tuning(device, ensemble, tmp_path, monkeypatch):
    options = {"optimizer": "adamw", "init": ensemble, "device": device}
    unbroken = train(tmp_path / "unbroken", **options)
    after_steps(monkeypatch, 3, interrupt)
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path / "broken", **options)
    assert_resumes_to(unbroken, tmp_path / "broken")


def test_after_a_full_disk(unbroken, tmp_path, monkeypatch):
    def full(descriptor):
        if os.fstat(descriptor).st_size > 10_000:  # the metrics still fit
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        after_steps(patch, 3, lambda _: patch.setattr(os, "fsync", full))
        with pytest.raises(OSError, match=r"No space left.*model\.safetensors"):
            train(tmp_path, **HARD)
    assert not list(tmp_path.glob("*.partial"))
    with pytest.warns(UserWarning, match="unfinished"):
        assert load_checkpoint(tmp_path).progress.counters["position"]["step"] == 2
    assert_resumes_to(unbroken, tmp_path)


_KILLED_WHILE_SAVING = """
import os, signal, sys, torch
from tests.training.test_resume import HARD, train

def replace(source, target, real=os.replace):
    if str(target).endswith(".safetensors") and os.path.exists(target):
        os.truncate(source, 1000)
        os.kill(os.getpid(), signal.SIGKILL)
    real(source, target)

os.replace = replace
torch.set_num_threads(int(sys.argv[2]))
train(sys.argv[1], **HARD)
"""


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
def test_after_kill_9_in_the_middle_of_a_save(unbroken, tmp_path, request):
    command = [sys.executable, "-c", _KILLED_WHILE_SAVING, tmp_path, str(torch.get_num_threads())]
    assert subprocess.run(command, cwd=request.config.rootpath, timeout=600).returncode == -signal.SIGKILL
    assert_resumes_to(unbroken, tmp_path)


@pytest.mark.parametrize(
    ("steps", "message"), [(3, r"loss is nan at step 4 \(epoch 2\)"), (4, "weights are not finite at step 4")]
)
def test_non_finite_numbers_stop_the_run_and_leave_the_last_good_checkpoint(
    steps, message, unbroken, tmp_path, monkeypatch
):
    after_steps(monkeypatch, steps, lambda step: step.model.head.bias.data.fill_(torch.nan))
    with pytest.raises(FloatingPointError, match=f"{message}.*member joint.*last good checkpoint"):
        train(tmp_path, **HARD)
    assert len(Run(tmp_path).history()) == 1
    assert_resumes_to(unbroken, tmp_path)


def test_resuming_a_finished_run_changes_nothing(unbroken):
    before = unbroken.checkpoint.stat().st_mtime_ns
    train(unbroken, resume=True, **HARD)
    assert unbroken.checkpoint.stat().st_mtime_ns == before


def test_other_settings_or_data_are_refused(unbroken):
    with pytest.raises(ValueError, match="started with epochs 3 and cannot resume with 5"):
        astm_fast.train(clips(), unbroken, resume=True, epochs=5)
    with pytest.raises(ValueError, match="has changed since"):
        astm_fast.train(clips(1), unbroken, resume=True)


@pytest.mark.parametrize(("old", "new"), [("batch_size: 12", "batch_size: 24"), ("group: null", "group: a")])
def test_an_edited_settings_file_is_refused(old, new, unbroken, tmp_path):
    file = shutil.copytree(unbroken, tmp_path / "run") / "settings.yaml"
    file.write_text(file.read_text().replace("checkpoint_minutes: 10", "checkpoint_minutes: 5"))
    astm_fast.train(clips(), file.parent, resume=True, quiet=True)
    file.write_text(file.read_text().replace(old, new))
    with pytest.raises(ValueError, match=rf"settings\.yaml has been edited: .* {old.split(':')[0]} "):
        astm_fast.train(clips(), file.parent, resume=True, quiet=True)


def test_another_runs_checkpoint_is_neither_resumed_nor_scored(unbroken, ensemble, tmp_path):
    run = shutil.copytree(unbroken, tmp_path / "run")
    shutil.copy(ensemble.checkpoint, run)
    with pytest.raises(ValueError, match="comes from another run"):
        astm_fast.train(clips(), run, resume=True)
    with pytest.raises(ValueError, match="comes from another run"):
        astm_fast.training.evaluate(run, clips())


def test_a_run_finds_its_own_data_from_any_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(write_folder(tmp_path / "data").parent)
    (tmp_path / "skeleton.json").write_text(str(list(clips().layout.parents)))
    after_steps(monkeypatch, 4, interrupt)
    with pytest.raises(KeyboardInterrupt):
        astm_fast.train("data", "run", layout="skeleton.json", resume=True, quiet=True, **TINY)
    monkeypatch.chdir("run")
    assert len(astm_fast.train(out=".", resume=True, quiet=True).history()) == TINY["epochs"]
    moved = (tmp_path / "data").rename(tmp_path / "moved")
    assert astm_fast.train(moved, ".", resume=True, quiet=True).source() == str(moved)
