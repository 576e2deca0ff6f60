import json

import pytest
from typer.testing import CliRunner

from astm_fast.cli import app
from astm_fast.video import overlay
from astm_fast.video.decoding import Video
from tests.video.films import three_waves


def count(*arguments):
    result = CliRunner().invoke(
        app, ["count", "--estimator", "dots", *map(str, arguments)], catch_exceptions=False
    )
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.fixture
def video(tmp_path):
    return three_waves(tmp_path / "waves.mp4")


def test_the_overlay_shows_the_running_count(video, tmp_path, monkeypatch):
    captions, painter = [], overlay.Painter
    monkeypatch.setattr(
        overlay, "Painter", lambda clip, given: captions.extend(given) or painter(clip, given)
    )
    rows = json.loads(count(video, "--json", "--overlay", tmp_path / "out.mp4"))
    assert [row["end_seconds"] for row in rows] == pytest.approx([0.8, 1.6, 2.4], abs=0.1)
    shown = [[one.label for one in captions if one.start <= frame < one.end] for frame in (0, 10, 30, 50, 59)]
    assert shown == [["0"], ["0"], ["1"], ["2"], ["3"]]
    assert len(list(Video.probe(tmp_path / "out.mp4").pictures())) == 60


def test_a_camera_is_counted_live(video, monkeypatch):
    """Every picture is estimated here, so that a busy machine drops none."""
    cv2 = pytest.importorskip("cv2")

    def every_picture(camera, capture):
        for number, (_, picture) in enumerate(Video.probe(video).pictures()):
            camera._newest.put((number, cv2.cvtColor(picture, cv2.COLOR_RGB2BGR)))
        camera._newest.put(None)

    monkeypatch.setattr("astm_fast.video.camera.Camera._read", every_picture)
    assert [json.loads(line)["count"] for line in count("--camera", video).splitlines()] == [1, 2, 3]
