import multiprocessing
import os
import signal
import subprocess
import sys
import warnings
from types import SimpleNamespace

import pytest
import torch

import astm_fast
from astm_fast.training import Run, side_by_side
from astm_fast.training.monitor import Monitor
from astm_fast.training.processes import Job, run_jobs, why_not_fork
from astm_fast.training.trainer import Trainer
from tests.training.tiny import FOLDED, TINY, curves, few_clips, train, write_people

pytestmark = pytest.mark.skipif(bool(why_not_fork()), reason="this machine trains in one process")

THREE = {"streams": "joint,bone,joint_motion"}


@pytest.fixture(autouse=True)
def one_thread():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)
    assert not multiprocessing.active_children()


@pytest.fixture
def two_threads(monkeypatch):
    """Even a tiny run then goes side by side. Real threads would crawl beside other tests."""
    monkeypatch.setattr(side_by_side, "torch", SimpleNamespace(get_num_threads=lambda: 2))
    monkeypatch.setattr(side_by_side, "_LEAST_STEPS", 0)


def after_saving(monkeypatch, member, action):
    def save(trainer, real=Trainer._save):
        real(trainer)
        if trainer.member.name == member:
            action()

    monkeypatch.setattr(Trainer, "_save", save)


def result(run):
    run = Run(run)
    return run.checkpoint.read_bytes(), curves(run), run.scores(), sorted(os.listdir(run.path))


def test_members_get_the_bits_that_they_get_in_turn(tmp_path, capsys):
    in_turn = train(tmp_path / "a", few_clips(), **THREE)
    astm_fast.train(few_clips(), tmp_path / "b", workers=2, **TINY | THREE)
    assert result(tmp_path / "b") == result(in_turn)
    printed = capsys.readouterr().out
    assert "[3] epoch 2/2" in printed and printed.count("astmnet on bone") == 1


def test_folds_get_the_bits_that_they_get_in_turn(tmp_path):
    data = write_people(tmp_path / "data")
    ours, theirs = (train(tmp_path / str(n), data, workers=n, **FOLDED) for n in (2, 1))
    assert ours.record()["worker_threads"] == 1 and "worker_threads" not in theirs.record()
    assert result(ours) == result(theirs)
    assert [result(fold.run) for fold in ours.folds()] == [result(fold.run) for fold in theirs.folds()]


@pytest.mark.parametrize("workers", [1, 3])
def test_a_killed_worker_is_named_and_the_run_resumes_to_the_same_bits(
    workers, tmp_path, monkeypatch, two_threads
):
    whole = train(tmp_path / "a", few_clips(), **THREE)
    with monkeypatch.context() as patch:
        after_saving(patch, "bone", lambda: os.kill(os.getpid(), signal.SIGKILL))
        with pytest.raises(ChildProcessError, match=r"\[2\] has ended by signal 9.*--resume"):
            train(tmp_path / "b", few_clips(), **THREE)
    with pytest.raises(ValueError, match="already holds a run"):
        train(tmp_path / "b", few_clips(), **THREE)
    assert result(train(tmp_path / "b", few_clips(), resume=True, workers=workers)) == result(whole)


def test_the_default_member_takes_all_threads_once_its_companions_are_done(tmp_path, capsys, two_threads):
    settings = {"frames": 6, "epochs": 2, "device": "cpu"}
    whole = astm_fast.train(few_clips(), tmp_path / "a", **settings)
    lines = capsys.readouterr().out.splitlines()
    assert [line[:13] for line in lines if "epoch 2/2" in line] == ["[2] epoch 2/2"] * 2 + ["epoch 2/2   t"]
    with pytest.MonkeyPatch.context() as patch:
        after_saving(patch, "pose-rocket", lambda: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            astm_fast.train(few_clips(), tmp_path / "b", quiet=True, **settings)
    assert result(astm_fast.train(few_clips(), tmp_path / "b", resume=True, quiet=True)) == result(whole)


def test_a_worker_of_several_threads_does_not_wait_for_those_of_its_parent(capsys):
    def work(relay):
        relay("line", f"{torch.ones(1 << 20).sum():.0f} on {torch.get_num_threads()}")

    torch.set_num_threads(2)
    torch.ones(1 << 20).sum()  # starts this process's team
    run_jobs([Job("1", work)], 1, 1, 2, Monitor(None, quiet=False))
    assert capsys.readouterr().out == f"[1] {1 << 20} on 2\n"


def test_a_workers_warnings_and_errors_reach_the_caller(tmp_path, monkeypatch):
    after_saving(monkeypatch, "bone", lambda: warnings.warn("look out", stacklevel=1))
    with pytest.warns(UserWarning, match="look out"):
        train(tmp_path / "a", few_clips(), workers=2, **THREE)
    with pytest.raises(FloatingPointError, match="A lower learning_rate"):
        train(tmp_path / "b", few_clips(), workers=2, learning_rate=1e30, **THREE)


@pytest.mark.parametrize("case", ["loss", "callbacks", "memory", "one thread", "few steps"])
def test_it_stays_in_one_process_unless_that_is_safe_and_gains(case, tmp_path, monkeypatch, two_threads):
    own = {"loss": {"loss": torch.nn.CrossEntropyLoss()}, "callbacks": {"callbacks": [id]}}.get(case, {})
    if case == "memory":
        monkeypatch.setattr(side_by_side, "free_memory", lambda: 500 << 20)
    if case == "few steps":
        monkeypatch.setattr(side_by_side, "_LEAST_STEPS", 3)
    if case == "one thread":
        monkeypatch.setattr(side_by_side, "torch", torch)
    run = train(tmp_path, few_clips(), streams="joint,bone", epochs=1, **own)
    assert "worker_threads" not in run.record()


def test_workers_that_cannot_be_had_are_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="not in 2: callbacks"):
        train(tmp_path, few_clips(), streams="joint,bone", epochs=1, workers=2, callbacks=[id])


_UNGUARDED = """
import os, signal, time
from astm_fast.training.monitor import Monitor
from astm_fast.training.processes import Job, run_jobs

def work(relay):
    relay("line", os.getpid())
    time.sleep(60)

signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs start with it ignored
run_jobs([Job("1", work), Job("2", work)], 2, 2, 1, Monitor(None, False))
"""


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM])
def test_no_worker_outlives_its_parent(how):
    command = [sys.executable, "-c", _UNGUARDED]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as parent:
        assert len({int(parent.stdout.readline().split()[1]) for _ in range(2)}) == 2
        parent.send_signal(how)
        parent.communicate(timeout=30)  # the workers hold its output open for as long as they live
