"""Runs the programs in examples/."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from astm_fast import Recognizer
from astm_fast.bindings.extensions import why_not
from astm_fast.data.synthetic import synthetic_clips
from astm_fast.models import registry
from astm_fast.training import Run, load_checkpoint
from astm_fast.video.decoding import Video

ROOT = Path(__file__).parents[1]


@pytest.fixture
def run_example(tmp_path, monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return capsys.readouterr().out.splitlines()

    monkeypatch.chdir(tmp_path)
    return run


def test_a_video_is_counted(run_example):
    from tests.video.films import three_waves  # without PyAV this skips the test

    three_waves(Path("waves.mp4"))
    total, *lines = run_example("count_video.py", "waves.mp4", "--estimator", "dots", "--out", "counted.mp4")
    assert total == "3 repetitions"
    assert [float(line.split()[3]) for line in lines] == pytest.approx([0.8, 1.6, 2.4], abs=0.15)
    assert len(list(Video.probe(Path("counted.mp4")).pictures())) == 60


@pytest.mark.skipif(bool(why_not("_cpu")), reason="needs the C++ kernels")
def test_a_stream_is_followed_without_pytorch():
    model, recording = (
        ROOT / "tests/runtime/fixtures" / name for name in ("recordings.astm", "recording.npy")
    )
    command = [sys.executable, "-X", "importtime", ROOT / "examples/live_runtime.py", model, recording]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    packages = set(re.findall(r"^import time:.*\| +(\w+)", result.stderr, re.MULTILINE))
    assert "astm_fast" in packages and not packages & {"torch", "scipy", "matplotlib"}

    stream, events = Recognizer.load(model).stream(), []
    for points in np.load(recording):
        stream.push(points)
        events += stream.events
    expected = [f"frame {event.frame}: {event.label} {event.kind}" for event in events + stream.close()]
    assert expected and [line.partition(" (")[0] for line in result.stdout.splitlines()] == expected


def test_lightning_trains_a_block_of_ones_own(run_example, monkeypatch):
    pytest.importorskip("lightning")
    monkeypatch.setattr(registry, "_registry", dict(registry._registry))
    lines = run_example("lightning_block.py", "--epochs", "5")
    accuracy = Run("run").scores()["test"]["top1"]
    assert accuracy > 0.5 and lines[-1] == f"Test accuracy: {accuracy:.1%}"
    assert type(load_checkpoint("run").members[0].model.blocks[1]).__name__ == "JointGate"
    assert Recognizer.load("run").classes == synthetic_clips(train=1, test=0).classes
