"""The generated references are up to date, and the example of each entry point runs."""

import doctest
import importlib
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

import astm_fast
from astm_fast.bindings.extensions import why_not
from astm_fast.data.readers import custom
from astm_fast.data.synthetic import synthetic_clips, synthetic_recordings
from astm_fast.export import export
from astm_fast.models import registry
from astm_fast.video import PoseOptions, estimators
from astm_fast.video.decoding import Video
from docs import generate
from tests.repetitions.exercises import filmed, workout

pytest.importorskip("sklearn")  # the API's page imports every entry point


@pytest.mark.parametrize("name", generate.PAGES)
def test_the_page_is_up_to_date(name):
    written = (generate.FOLDER / name).read_text(encoding="utf-8")
    assert written == generate.page(name), f"docs/reference/{name} is stale: run `python docs/generate.py`"


def test_every_name_at_the_top_level_is_listed():
    assert {("astm_fast", name) for name in astm_fast.__all__} <= set(generate.entry_points())


def session(*labels):
    """One person does each action for 120 frames."""
    store = synthetic_recordings(train=1, test=0)
    found = {
        label: store[0].points[0, start + 6 : end - 6] for start, end, label in store.annotations[0].actions
    }
    parts = [found[label] - found[label][0, 0] + 1 for label in labels]
    return np.concatenate([np.pad(part, [(0, 120 - len(part)), (0, 0), (0, 0)], "reflect") for part in parts])


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """The folder that docs/reference/api.md describes, but for the videos."""
    folder = tmp_path_factory.mktemp("files")
    clips = list(synthetic_clips(train=13, test=0))
    takes = {
        label: [clip.points[0] for clip in clips if clip.label == label]
        for label in ("kick", "squat", "wave")
    }
    for label, points in takes.items():
        (folder / "clips" / label).mkdir(parents=True)
        for number in range(12):
            np.save(folder / "clips" / label / f"{number}.npy", points[number])
    np.save(folder / "wave.npy", takes["wave"][12])
    np.save(folder / "session.npy", session("wave", "kick"))
    np.save(folder / "squats.npy", filmed(workout(10, *[("squat", 40)] * 5, 10)[0]))
    settings = {"widths": (16, 16), "frames": 16, "epochs": 100, "device": "cpu", "quiet": True}
    run = astm_fast.train(folder / "clips", folder / "run", **settings)
    if not why_not("_cpu"):
        export(astm_fast.Recognizer.load(run), folder / "model.astm")
    return folder


def add_videos(monkeypatch):
    """With the estimator of tests/video in place of MediaPipe, and PyAV in place of OpenCV."""
    from tests.video import films  # without PyAV this skips the test

    def capture(file):
        video = Video.probe(Path(file))
        reads = ((True, picture[..., ::-1]) for _, picture in video.pictures())
        return SimpleNamespace(
            isOpened=lambda: True,
            get=lambda _: video.fps,
            read=lambda: next(reads, [False]),
            release=reads.close,
        )

    shutil.copy(films.three_waves(Path("videos/exercise.mp4")), ".")
    monkeypatch.setattr(PoseOptions, "_mediapipe", lambda *_: films.DOTS.choose())
    monkeypatch.setitem(sys.modules, "cv2", SimpleNamespace(VideoCapture=capture, CAP_PROP_FPS=None))


@pytest.mark.parametrize(("module", "name"), generate.entry_points())
def test_the_example_runs(module, name, files, tmp_path, monkeypatch):
    text, owner = generate.docstring(module, name), name.partition(".")[0]
    names = {
        "np": np,
        "torch": torch,
        "astm_fast": astm_fast,
        owner: getattr(importlib.import_module(module), owner),
    }
    example = doctest.DocTestParser().get_doctest(text, names | {"__name__": "__main__"}, name, None, 0)
    assert "\nExample:\n" in text and example.examples, f"the docstring of {name} needs an Example"
    assert "SKIP" not in text, "every line of an example must run"

    code = "".join(line.source for line in example.examples)
    if why_not("_cpu") and (".astm" in code or "check_module" in code):
        pytest.skip("needs the C++ kernels")
    if ".onnx" in code:
        pytest.importorskip("onnxruntime")
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "files"))
    if module == "astm_fast.video":
        add_videos(monkeypatch)
    monkeypatch.setattr(registry, "_registry", dict(registry._registry))
    monkeypatch.setattr(estimators, "_registry", dict(estimators._registry))
    torch.manual_seed(0)
    report = []
    with mock.patch.dict(custom.REGISTERED):
        failed, _ = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS).run(
            example, out=report.append
        )
    if failed:
        pytest.fail("".join(report), pytrace=False)
