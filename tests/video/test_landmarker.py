import hashlib
import io
import os
import sys
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer
from importlib import metadata
from importlib.metadata import version as installed_version
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import pytest

from astm_fast.video import Camera, PoseOptions, download, landmarker, read_video


def task(text):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(zipfile.ZipInfo("pose_detector.tflite"), text)
    return file.getvalue()


@pytest.fixture(autouse=True)
def server(monkeypatch):
    """Stands in for the model's makers, and gives its `answers` in turn."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, content = mock.answers.pop(0)
            self.send_response(status)
            self.end_headers()
            self.wfile.write(content)

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as mock:
        mock.answers = []
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(download, "MODEL_URL", f"http://127.0.0.1:{mock.server_port}/model.task")
        monkeypatch.setattr(download, "MODEL_SHA256", hashlib.sha256(task("official")).hexdigest())
        monkeypatch.setattr(metadata, "version", lambda name: "0.10.33")
        threading.Thread(target=mock.serve_forever, args=(0.01,), daemon=True).start()
        yield mock
        mock.shutdown()


def test_the_model_is_downloaded_once_with_a_notice(server, capsys, tmp_path):
    server.answers = [(200, task("official"))] * 2
    assert download.load_model(None) == download.load_model(None) == task("official")
    assert len(server.answers) == 1 and capsys.readouterr().err.count(download.MODEL_URL) == 1

    next(tmp_path.rglob("*.task")).write_bytes(b"damaged on the disk")
    assert download.load_model(None) == task("official") and not server.answers


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ((200, b"<html>Log in"), "wrong SHA-256"),
        ((200, task("official")[:-9]), "wrong SHA"),
        ((404, b""), "404"),
    ],
)
def test_a_bad_download_is_not_saved(server, tmp_path, answer, message):
    server.answers = [answer]
    with pytest.raises(ValueError, match=f"{message}.*--pose-model FILE or ASTM_FAST_POSE_MODEL"):
        download.load_model(None)
    assert not list(tmp_path.rglob("*.task"))


def test_a_given_model_needs_no_download_and_its_run_finds_it_again(server, tmp_path, monkeypatch):
    server.answers = [(200, task("official"))]
    for name in ("flag", "variable"):
        (tmp_path / name).write_bytes(task(name))
    monkeypatch.setenv("ASTM_FAST_POSE_MODEL", str(tmp_path / "variable"))
    assert download.load_model(None) == task("variable")
    recorded = PoseOptions(pose_model=tmp_path / "flag", max_people=3).choose().name
    assert recorded == f"mediapipe (model {download.model_id(task('flag'))}, max_people 3)"
    (tmp_path / "flag").unlink()
    assert PoseOptions(trained_with=recorded).choose().name == recorded
    with pytest.warns(UserWarning, match="trained on poses from mediapipe"):
        PoseOptions(pose_model=tmp_path / "variable", trained_with=recorded).choose()
    assert server.answers


def test_a_wrong_model_file_is_named(tmp_path):
    (tmp_path / "model.pt").write_text("weights")
    for name, message in [("model.pt", "not a .task file"), ("gone.task", "no such file")]:
        with pytest.raises(ValueError, match=f"--pose-model .*{name}: {message}"):
            PoseOptions(pose_model=tmp_path / name).choose()


@pytest.mark.parametrize("version", ["0.10.21", "0.10.33.post1", "0.10.34", "0.10.35", "1.5.0"])
def test_a_release_that_may_send_metrics_is_refused_before_its_import(tmp_path, monkeypatch, version):
    (tmp_path / "mediapipe.py").write_text("raise AssertionError('imported')")
    (tmp_path / f"mediapipe-{version}.dist-info").mkdir()
    (tmp_path / f"mediapipe-{version}.dist-info/METADATA").write_text(f"Name: mediapipe\nVersion: {version}")
    monkeypatch.setattr(metadata, "version", installed_version)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "mediapipe", raising=False)
    for use in (PoseOptions().choose, lambda: Camera(0), lambda: landmarker.Landmarker(b"", 1)):
        with pytest.raises(ValueError, match=rf"mediapipe {version} is installed.*metrics.*==0\.10\.33"):
            use()


def test_the_extra_installs_only_releases_that_are_admitted():
    project = (Path(__file__).parents[2] / "pyproject.toml").read_text()
    assert '"mediapipe>=0.10.31,<=0.10.33"' in project
    assert landmarker.RELEASES == ("0.10.31", "0.10.32", "0.10.33")


def test_without_the_extra_the_error_says_how_to_get_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(ValueError, match=r"videos need av.*pip install .+\[video\]"):
        read_video("a.mp4")


def test_only_native_logs_are_hidden(capfd, monkeypatch):
    with open(2, "w", closefd=False) as stderr:
        monkeypatch.setattr(sys, "stderr", stderr)
        with landmarker.without_native_logs():
            os.write(2, b"native\n")
            print("ours", file=sys.stderr)
        os.write(2, b"later\n")
        monkeypatch.undo()
    assert capfd.readouterr().err == "ours\nlater\n"


def test_one_person_is_not_reported_twice():
    first = np.hstack([np.random.default_rng(0).uniform(0.1, 0.6, (33, 2)), np.ones((33, 2))])
    double, neighbour = first + np.array([0.01, 0.01, 0, 0]), first + np.array([0.08, 0.08, 0, 0])
    double[13:, :2] += 0.1  # its limbs may be far off
    kept = landmarker.to_poses(np.stack([first, double, neighbour]), 1, 1)
    np.testing.assert_array_equal(kept, [first[:, :3], neighbour[:, :3]])


def test_a_joint_outside_the_picture_is_missing_however_visible(server, monkeypatch):
    places = [(0.5, 0.25, 0.9), (0.5, 0.99, 0.1), (0.5, 1.2, 0.9), (-0.1, 0.5, 0.9)] + [(0.1, 0.1, 1)] * 29
    person = [SimpleNamespace(x=x, y=y, visibility=0.75, presence=presence) for x, y, presence in places]
    mediapipe = MagicMock()
    landmarks = mediapipe.tasks.vision.PoseLandmarker.create_from_options().detect_for_video()
    monkeypatch.setitem(sys.modules, "mediapipe", mediapipe)
    server.answers = [(200, task("official"))]
    estimator, picture = PoseOptions().choose(), np.zeros((100, 200, 3), np.uint8)

    landmarks.pose_landmarks = [person]
    (pose,) = estimator.find(estimator.make(), picture)
    assert pose[0].tolist() == [100, 25, 0.75] and np.flatnonzero(np.isnan(pose[:, 0])).tolist() == [1, 2, 3]
    landmarks.pose_landmarks = []
    assert estimator.find(estimator.make(), picture).shape == (0, 33, 3)
