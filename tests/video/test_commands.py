import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from typer.testing import CliRunner

from astm_fast import Recognizer
from astm_fast.cli import app
from astm_fast.training import load_checkpoint
from astm_fast.video import estimators
from astm_fast.video.decoding import Video
from tests.video.films import Dots, draw, figure, film

TINY = ["--set", "widths=[8,16]", "--set", "frames=8", "--streams", "joint+joint_motion", "--no-report"]


def cli(*arguments, status=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def act(label, seed, frames=12):
    """A wave moves the wrists, and a slide the whole figure."""
    rng = np.random.default_rng(seed)
    x, y, swing = rng.uniform(35, 60), rng.uniform(25, 40), np.sin(np.arange(frames) * rng.uniform(0.6, 0.9))
    if label == "wave":
        return [draw([figure(x, y, 10 + 10 * it, 10 + 10 * it)]) for it in swing]
    return [draw([figure(x + 15 * it, y)]) for it in swing]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A folder with `videos`, one of them broken, and the `run` that they trained."""
    folder = tmp_path_factory.mktemp("project")
    for label in ("slide", "wave"):
        for seed in range(8):
            film(folder / f"videos/{label}/{seed}.mp4", act(label, seed))
    (folder / "videos/wave/broken.mp4").write_bytes(b"no video")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ASTM_FAST_CACHE", str(folder / "cache"))
        flags = ["--estimator", "dots", "--epochs", 80, *TINY]
        assert (
            "broken.mp4: cannot read"
            in cli("train", folder / "videos", "--out", folder / "run", *flags).stderr
        )
    return folder


def test_a_run_records_its_estimator_and_evaluates_from_the_cache(project, monkeypatch):
    monkeypatch.setenv("ASTM_FAST_CACHE", str(project / "cache"))
    assert load_checkpoint(project / "run").reading["estimator"] == "dots"
    assert json.loads(cli("evaluate", project / "run", "--json").stdout)["top1"] == 1
    assert "16 in 2 classes" in cli("inspect", project / "videos", "--estimator", "dots").stdout
    assert "25 a second" in cli("inspect", project / "videos/wave/0.mp4", "--estimator", "dots").stdout
    assert not Dots.pictures


def test_predict_labels_a_folder_of_videos_and_names_the_bad_one(project, tmp_path):
    film(tmp_path / "new/a.mp4", act("wave", 20)), film(tmp_path / "new/c.mov", act("slide", 21))
    film(tmp_path / "new/b.mp4", [draw([])] * 3)
    result = cli("predict", project / "run", tmp_path / "new", "--json", status=1)
    found = [(row["file"], row["top"][0]["label"]) for row in json.loads(result.stdout)]
    assert found == [(str(tmp_path / "new/a.mp4"), "wave"), (str(tmp_path / "new/c.mov"), "slide")]
    assert "b.mp4: dots finds nobody in it" in result.stderr


def test_a_recognizer_takes_a_video(project, tmp_path):
    assert (
        Recognizer.load(project / "run").predict(film(tmp_path / "a.mp4", act("slide", 24))).label == "slide"
    )


def test_a_timeline_with_an_overlay(project, tmp_path):
    video, out = film(tmp_path / "a.mp4", act("wave", 22, 40)), tmp_path / "out.mp4"
    rows = json.loads(cli("predict", project / "run", video, "--timeline", "--overlay", out, "--json").stdout)
    assert {row["label"] for row in rows} == {"wave"}
    assert rows[0]["end_seconds"] == pytest.approx(rows[0]["end"] / 25)
    assert len(list(Video.probe(out).pictures())) == len(Dots.pictures) == 40
    assert "one video" in cli("predict", project / "run", video, video, "--overlay", out, status=1).stderr


def test_a_camera_is_followed_live(project, tmp_path, monkeypatch):
    """A file stands in for the camera, so that its frames are numbered by count and not by the clock."""
    pictures = iter(act("wave", 23, 16))
    (tmp_path / "camera").touch()

    def read():
        picture = next(pictures, None)
        return (False, None) if picture is None else (True, picture[..., ::-1])

    capture = SimpleNamespace(isOpened=lambda: True, get=lambda _: 25, read=read, release=lambda: None)
    monkeypatch.setitem(sys.modules, "cv2", SimpleNamespace(VideoCapture=lambda _: capture, CAP_PROP_FPS=5))
    output = cli("predict", project / "run", "--camera", tmp_path / "camera").stdout
    lines = list(map(json.loads, output.splitlines()))
    assert [line["frame"] for line in lines] == list(range(16))
    assert [person["id"] for person in lines[-1]["people"]] == [0]
    assert "either files or --camera" in cli("predict", project / "run", status=1).stderr


def test_pose_writes_the_good_videos_and_fails_for_the_bad(project, tmp_path, monkeypatch):
    monkeypatch.setenv("ASTM_FAST_CACHE", str(project / "cache"))
    result = cli("pose", project / "videos", "--out", tmp_path / "out", "--estimator", "dots", status=1)
    assert "16 videos" in result.stdout and "broken.mp4" in result.stderr
    assert "dots" in cli("inspect", tmp_path / "out").stdout


def test_nothing_of_the_extra_is_imported_before_a_video_is_read():
    script = """
import sys
from astm_fast.video import Camera, PoseOptions, estimate_videos, is_video, read_video
assert is_video("a.MOV") and PoseOptions(trained_with="mediapipe")
assert not {"urllib.request", "importlib.metadata", "astm_fast.data.loading"} & set(sys.modules)
from astm_fast.video import list_videos
assert list_videos("astm_fast") == []
heavy = {"av", "cv2", "mediapipe", "torch", "PIL", "rich", "filelock", "matplotlib", "scipy"}
assert not heavy & set(sys.modules), heavy & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parents[2])


def test_show_draws_a_videos_skeleton(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    film(tmp_path / "ana.mp4", act("slide", 0))
    assert "ana.gif: 12 frames, 1 tracked" in cli("show", "ana.mp4", "--estimator", "dots").stdout
    assert (tmp_path / "ana.gif").read_bytes().startswith(b"GIF")


def test_show_takes_an_imported_estimator_and_no_layout_of_other_files(tmp_path, monkeypatch):
    monkeypatch.setattr(estimators, "_registry", dict(estimators._registry))
    monkeypatch.setattr(sys, "path", list(sys.path))
    video, module = film(tmp_path / "data/a.mp4", act("slide", 0, 3)), tmp_path / "own_dots.py"
    (tmp_path / "data/layout.yaml").write_text("parents: [0, 0]")
    module.write_text("from tests.video.films import *\nregister_estimator('own')(Dots)")
    flags = ["--import", module, "--estimator", "own", "--out", tmp_path / "a.gif"]
    assert "a.gif: 3 frames, 1 tracked" in cli("show", video, *flags).stdout
