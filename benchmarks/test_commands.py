"""Each command from a cold start, on a folder of generated clips and on one ten times as large."""

import json
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

from astm_fast import Recognizer, training, use_backend
from astm_fast.backends import cpu
from astm_fast.data import ClipStore
from astm_fast.data.synthetic import synthetic_clips
from benchmarks.test_recognizer import squatting

CLASSES = 8


class Project(NamedTuple):
    folder: Path
    store: Path
    run: Path
    files: list[Path]


def command(*arguments, text=None):
    arguments = [sys.executable, "-m", "astm_fast", *map(str, arguments)]
    return subprocess.check_output(arguments, input=text, text=True)


@pytest.fixture
def timed(benchmark):
    """Times a command, and returns its output."""
    return lambda *arguments, **options: benchmark.pedantic(command, arguments, options, rounds=3)


def make_project(root, clips):
    folder, files = root / "clips", []
    for clip in synthetic_clips(train=clips // CLASSES, test=0):
        files.append(folder / clip.label / f"{len(files)}.npy")
        files[-1].parent.mkdir(parents=True, exist_ok=True)
        np.save(files[-1], clip.points[0])
    command("prepare", folder, "--out", root / "store")
    run = training.train(root / "store", root / "run", preset="small", epochs=2, quiet=True)
    return Project(folder, root / "store", run.path, files)


@pytest.fixture(scope="module")
def few(tmp_path_factory):
    return make_project(tmp_path_factory.mktemp("few"), 400)


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    return make_project(tmp_path_factory.mktemp("many"), 4000)


@pytest.fixture(params=["few", "many"], ids=["400", "4000"])
def project(request):
    return request.getfixturevalue(request.param)


def test_import_of_torch_alone(benchmark):
    assert benchmark.pedantic(subprocess.call, [[sys.executable, "-c", "import torch"]], rounds=3) == 0


def test_help(timed):
    assert "predict" in timed("--help")


def test_prepare(benchmark, project, tmp_path):
    calls = [("prepare", project.folder, "--out", tmp_path / str(number)) for number in range(3)]
    benchmark.pedantic(command, setup=lambda: (calls.pop(), {}), rounds=3)
    assert len(ClipStore.open(tmp_path / "0")) == len(project.files)


def test_inspect(timed, project):
    assert "wave" in timed("inspect", project.store)


def test_train_one_epoch(timed, project, tmp_path):
    options = "--preset=small", "--epochs=1", "--no-report", "--overwrite"
    timed("train", project.store, "--out", tmp_path, *options)
    assert len(training.Run(tmp_path).history()) == 1


def test_evaluate_all_clips(timed, project):
    scores = json.loads(timed("evaluate", project.run, "--split=all", "--json"))
    assert scores["clips"] == len(project.files) and scores["top1"] > 1 / CLASSES


def test_report(timed, project):
    timed("report", project.run)
    assert "wave" in (project.run / "report.html").read_text(encoding="utf-8")


def test_predict_one_file(timed, few):
    (answer,) = json.loads(timed("predict", few.run, few.files[0], "--json"))
    with use_backend("reference"):
        assert answer["label"] == Recognizer.load(few.run).predict(few.files[0]).label


def test_predict_all_files(timed, project):
    assert len(json.loads(timed("predict", project.run, project.folder, "--json"))) == len(project.files)


@pytest.mark.parametrize("frames", [1000, 10_000])
def test_stream(timed, few, frames):
    points = np.resize(np.load(few.files[0]), (frames, *np.load(few.files[0]).shape[1:]))
    lines = "".join(f"{json.dumps(frame)}\n" for frame in points.tolist())
    answers = timed("predict", few.run, "-", text=lines).splitlines()
    assert len(answers) == frames and json.loads(answers[-1])["people"]


@pytest.mark.parametrize("kind", ["onnx", "pt2"])
def test_export(timed, few, tmp_path, kind):
    """The command checks the graph against the run before it writes."""
    if kind == "onnx":
        pytest.importorskip("onnxscript")
    timed("export", few.run, "--out", tmp_path / f"model.{kind}")
    assert (tmp_path / f"model.{kind}").stat().st_size > 900_000


@pytest.fixture(scope="module")
def exported(few):
    command("export", few.run, "--out", path := few.run.parent / "model.astm")
    return path


def test_export_for_the_runtime(timed, few, tmp_path):
    assert "within" in timed("export", few.run, "--out", tmp_path / "model.astm")


def test_predict_one_file_with_an_export(timed, few, exported):
    (answer,) = json.loads(timed("predict", exported, few.files[0], "--json"))
    assert answer["label"] == Recognizer.load(few.run).predict(few.files[0]).label


@pytest.mark.parametrize("clips", [10, 100])
def test_add_class(timed, few, exported, tmp_path, clips):
    timed("add-class", exported, "new", *few.files[:clips], "--out", tmp_path / "new.astm", "--overwrite")
    assert Recognizer.load(tmp_path / "new.astm").classes[-1] == "new"


def test_compare(timed, few, tmp_path):
    assert "other" in timed("compare", few.run, shutil.copytree(few.run, tmp_path / "other"))


@pytest.mark.parametrize("squats", [50, 500])
def test_count(timed, tmp_path, squats):
    np.save(tmp_path / "squats.npy", squatting(squats))
    found = re.search(r"(\d+) repetitions", timed("count", tmp_path / "squats.npy", "--fps=30"))
    assert abs(int(found[1]) - squats) <= 1


class Stopwatch:
    """Stands in for the native kernels, and adds up their time."""

    def __init__(self, kernels):
        self.kernels, self.seconds = kernels, 0.0

    def __getattr__(self, name):
        def kernel(*arguments):
            start = time.perf_counter()
            result = getattr(self.kernels, name)(*arguments)
            self.seconds += time.perf_counter() - start
            return result

        return kernel


@pytest.mark.parametrize("preset", ["small", "paper"])
def test_an_epoch_against_its_kernels(few, preset, tmp_path, monkeypatch, capsys):
    """The second epoch, with its batches and checkpoint."""
    watch, marks = Stopwatch(cpu._kernels), []
    monkeypatch.setattr(cpu, "_kernels", watch)
    monkeypatch.setattr(
        training.monitor.Monitor, "epoch", lambda *_: marks.append((time.perf_counter(), watch.seconds))
    )
    with use_backend("cpu"):
        history = training.train(few.store, tmp_path, preset=preset, epochs=2, quiet=True).history()
    assert history[1]["train_loss"] < history[0]["train_loss"]
    seconds, in_kernels = np.diff(marks, axis=0)[0]
    with capsys.disabled():
        print(f"\n{preset}: an epoch takes {seconds:.2f} s, {in_kernels / seconds:.0%} of it in kernels")
