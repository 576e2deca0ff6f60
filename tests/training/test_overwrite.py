"""`--overwrite` touches only a run's own files, and only once the new run has finished."""

import shutil

import pytest
import torch
from safetensors.torch import save_file

import astm_fast
from astm_fast.training import Run
from tests.training.test_resume import after_steps, interrupt
from tests.training.tiny import clips, train

NAMES = [
    "model.safetensors",
    "metrics.csv",
    "settings.yaml",
    "run.json",
    "report.html",
    "tensorboard/a/events",
]
NEW = {"streams": "bone", "seed": 5}


def files(folder):
    found = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in found}


@pytest.fixture
def old(ensemble, tmp_path):
    return shutil.copytree(ensemble, tmp_path / "run")


@pytest.fixture(scope="module")
def new(tmp_path_factory):
    return train(tmp_path_factory.mktemp("new"), **NEW)


def assert_is(folder, expected):
    run = Run(folder)
    assert run.checkpoint.read_bytes() == expected.checkpoint.read_bytes()
    assert (run.record(), run.scores()) == (expected.record(), expected.scores())
    assert {path.name for path in folder.iterdir()} == {path.name for path in expected.path.iterdir()}


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("flags", [{}, {"overwrite": True}, {"resume": True}])
def test_a_folder_that_is_no_run_is_not_touched(name, flags, tmp_path):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text("mine")
    with pytest.raises(ValueError, match="not a run's") as refusal:
        train(tmp_path, **flags)
    assert "--overwrite" not in str(refusal.value)
    assert files(tmp_path) == {name: b"mine"}


def test_another_programs_model_in_a_runs_folder_stays(old):
    save_file({"weight": torch.ones(1)}, old / "model.safetensors")
    before = files(old)
    with pytest.raises(ValueError, match=r"model\.safetensors that is not a run's"):
        train(old, overwrite=True)
    assert files(old) == before


def test_only_the_old_runs_curves_and_report_go(old, new):
    (old / "report.html").write_text("of the old run")
    (old / "tensorboard" / "other").mkdir()
    (old / "tensorboard" / "other" / "events.out.tfevents.1").write_text("mine")
    assert train(old, overwrite=True, **NEW).path == old
    assert_is(old, new)
    assert {path.parent.name for path in old.glob("tensorboard/*/events*")} == {"other", "bone"}


@pytest.mark.parametrize("steps", [1, 3])
def test_the_old_run_stays_whole_until_the_new_one_has_finished(steps, old, new, monkeypatch):
    before = files(old)
    after_steps(monkeypatch, steps, interrupt)
    with pytest.raises(KeyboardInterrupt):
        train(old, overwrite=True, **NEW)
    assert files(old).items() >= before.items()
    astm_fast.train(clips(), old, resume=True, quiet=True)
    assert_is(old, new)


def test_a_new_run_that_diverges_costs_nothing(old, new):
    before = files(old)
    with pytest.raises(FloatingPointError, match="the earlier run is kept"):
        train(old, overwrite=True, learning_rate=1e30)
    assert files(old).items() >= before.items()
    train(old, overwrite=True, **NEW)
    assert_is(old, new)


def test_a_move_that_is_cut_short_is_completed(old, new, monkeypatch):
    def move_one(*arguments, real=shutil.move):
        real(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(shutil, "move", move_one)
        train(old, overwrite=True, **NEW)
    astm_fast.train(clips(), old, resume=True, quiet=True)
    assert_is(old, new)
