"""Two gloo processes on loopback against one process. One launch serves every test."""

import datetime
import json
import os
import runpy
import shlex
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from astm_fast.data.datasets import SYNTHETIC
from astm_fast.distributed import on_main, process_group
from astm_fast.models import registry
from astm_fast.training import Run, evaluate
from tests.training.tiny import SMALL_WINDOWS, assert_same_weights, clips, curves, recordings, train

OWN_MODELS = Path(__file__).with_name("own_models.py")
# With many input channels, rounding alone moves a weight by more than the tolerance.
FEW_CHANNELS = {"streams": "joint+joint_motion"}
# Where rounding flips a ReLU, a weight moves by up to 2e-4. Norms that are not shared must not pass.
ROUNDING = {"rtol": 1e-3, "atol": 5e-4}
CASES = {
    "even": FEW_CHANNELS,
    "uneven": FEW_CHANNELS | {"batch_size": 7, "balanced": True},
    "mb-agcn": {"model": "mb-agcn", "batch_size": 9, "epochs": 1},
}


def odd_clips():
    """An odd number of test clips, so that the processes' shares differ there too."""
    return clips().subset(torch.arange(48).numpy() != 47)


def in_each_process(folder):
    with process_group(torch.device("cpu")):
        train_every_case(folder)
        wait_for_a_slow_first_process(folder)
    threads = [path.read_text() for path in Path("/proc/self/task").glob("*/comm")]
    assert not any("gloo" in name for name in threads), "the group's threads can abort the process at exit"


def train_every_case(folder):
    for name, settings in CASES.items():
        train(folder / name, odd_clips(), **settings)
    train(folder / "recordings", recordings(), epochs=1, **SMALL_WINDOWS)
    train(folder / "own norms", odd_clips(), sync_norms=False, **FEW_CHANNELS)
    runpy.run_path(str(OWN_MODELS))
    train(folder / "own model", odd_clips(), model="Plain", widths=None, validation=0)
    try:
        train(folder / "even", odd_clips())
    except ValueError as error:
        (folder / f"refused{os.environ['RANK']}").write_text(str(error))


def wait_for_a_slow_first_process(folder):
    """The group's own collectives give up before the first process is done, as NCCL's do on large data."""
    dist.barrier()
    dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=0.2))
    (folder / f"waited{os.environ['RANK']}").write_text(on_main(lambda: time.sleep(1) or "prepared"))


def torchrun(*arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    launch = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    done = subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *launch, *map(str, arguments)],
        env=os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"},
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("two")
    torchrun("-m", "tests.training.test_distributed", folder)
    return folder


@pytest.mark.parametrize("name", CASES)
def test_two_processes_equal_one(name, folder, tmp_path):
    one, two = train(tmp_path, odd_clips(), **CASES[name]), Run(folder / name)
    assert two.record()["processes"] == 2
    assert_same_weights(two, one, **ROUNDING)
    assert curves(two) == [pytest.approx(row, abs=1e-3) for row in curves(one)]
    assert two.scores() == one.scores() and two.scores()["test"]["clips"] == 15


def test_so_they_do_on_uncut_recordings(folder, tmp_path):
    one, two = train(tmp_path, recordings(), epochs=1, **SMALL_WINDOWS), Run(folder / "recordings")
    assert_same_weights(two, one, **ROUNDING)
    assert curves(two) == [pytest.approx(row, abs=1e-3) for row in curves(one)]


def test_without_shared_norms_the_scores_are_still_those_of_the_saved_model(folder):
    run = Run(folder / "own norms")
    assert run.scores()["test"] == evaluate(run, odd_clips(), device="cpu")
    with pytest.raises(AssertionError):
        assert_same_weights(run, folder / "even", **ROUNDING)


def test_so_are_those_of_a_users_model_with_plain_norms(folder, monkeypatch):
    monkeypatch.setattr(registry, "_registry", dict(registry._registry))
    runpy.run_path(str(OWN_MODELS))
    run = Run(folder / "own model")
    assert run.scores()["test"] == evaluate(run, odd_clips(), device="cpu")


def test_every_process_hears_of_a_refusal(folder):
    assert all("already holds a run" in (folder / f"refused{rank}").read_text() for rank in (0, 1))


def test_the_others_wait_for_the_first_process_however_long_it_takes(folder):
    assert [(folder / f"waited{rank}").read_text() for rank in (0, 1)] == ["prepared"] * 2


def test_the_command_under_torchrun_speaks_once(tmp_path):
    flags = shlex.split("--epochs 1 --batch-size 99 --set widths=8 --set frames=4 --device cpu --no-report")
    output = torchrun("-m", "astm_fast", "train", SYNTHETIC, "--out", tmp_path, *flags)
    assert output.count("processes: 2") == output.count("epoch 1/1") == output.count("Run: ") == 1
    assert json.loads((tmp_path / "scores.json").read_text())["test"]["clips"] == 96


if __name__ == "__main__":
    in_each_process(Path(sys.argv[1]))
