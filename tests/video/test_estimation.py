import shutil
import threading

import pytest

from astm_fast.video import (
    PoseOptions,
    VideoError,
    decoding,
    estimate_videos,
    estimation,
    estimators,
    keypoint_file,
    pose_cache,
    read_video,
    register_estimator,
)
from tests.video.films import DOTS, Dots, draw, film, walk


@pytest.fixture(autouse=True)
def _own_registry(monkeypatch):
    monkeypatch.setattr(estimators, "_registry", dict(estimators._registry))


def test_poses_follow_the_content(tmp_path):
    first = read_video(walk(tmp_path / "a.mp4"), DOTS)
    shutil.copy(tmp_path / "a.mp4", tmp_path / "b.mp4")
    assert (read_video(tmp_path / "b.mp4", DOTS).points == first.points).all()
    assert len(Dots.pictures) == 12
    assert read_video(walk(tmp_path / "a.mp4", y=20), DOTS).points[0, 0, 0, 1] == pytest.approx(20, abs=1)

    register_estimator("dots", version="2")(Dots)
    read_video(tmp_path / "b.mp4", DOTS)
    assert len(Dots.pictures) == 36


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: content[:22],
        lambda content: content[:100],
        lambda content: content[:300] + bytes([content[300] ^ 1]) + content[301:],
    ],
)
def test_damaged_poses_in_the_cache_are_estimated_again(tmp_path, damage):
    file = keypoint_file(walk(tmp_path / "a.mp4"), DOTS)
    whole = read_video(tmp_path / "a.mp4", DOTS).points
    file.write_bytes(damage(file.read_bytes()))
    assert (read_video(tmp_path / "a.mp4", DOTS).points == whole).all() and len(Dots.pictures) == 24


def test_poses_from_before_presence_counted_are_not_served(tmp_path, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr(pose_cache, "_VERSION", 2)
        read_video(walk(tmp_path / "a.mp4"), DOTS)
    read_video(tmp_path / "a.mp4", DOTS)
    assert len(Dots.pictures) == 24


def test_nobody_is_found_only_once_and_stops_no_other(tmp_path):
    paths = [film(tmp_path / "empty.mp4", [draw([])] * 4), tmp_path / "gone.mp4", walk(tmp_path / "a.mp4")]
    for _ in range(2):
        empty, gone, good = estimate_videos(paths, DOTS).values()
        assert str(empty) == f"{paths[0]}: dots finds nobody in it"
        assert isinstance(gone, VideoError) and good.is_file()
    assert len(Dots.pictures) == 16


def test_an_interrupted_video_goes_on_from_its_last_piece(tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "PIECE_FRAMES", 10)
    calls = []

    @register_estimator("tiring", threads=1)
    class Tiring(Dots):
        def __call__(self, picture):
            calls.append(1)
            if len(calls) == 35:
                raise KeyboardInterrupt
            return super().__call__(picture)

    path, options = walk(tmp_path / "a.mp4", 40), PoseOptions(estimator="tiring")
    with pytest.raises(KeyboardInterrupt):
        read_video(path, options)
    next(tmp_path.rglob("*.piece")).write_bytes(b"damaged on the disk")
    assert read_video(path, options).points[0, :, 0, 0] == pytest.approx(range(20, 60), abs=1)
    assert len(calls) == 55 and not list(tmp_path.rglob("*.piece"))


def test_each_core_has_an_estimator_that_is_reset_between_videos(tmp_path, monkeypatch):
    monkeypatch.setattr(estimation, "_cores", lambda: 2)
    together, runs = threading.Barrier(2, timeout=30), []

    @register_estimator("counting")
    class Counting(Dots):
        def __init__(self):
            self.seen = 0

        def __call__(self, picture):
            if not self.seen:
                together.wait()
            self.seen += 1
            return super().__call__(picture)

        def reset(self):
            runs.append(self.seen)
            self.seen = 0

    estimate_videos([walk(tmp_path / f"{n}.mp4", n) for n in (3, 4, 5, 6)], PoseOptions(estimator="counting"))
    assert sorted(runs) == [3, 4, 5, 6]


def test_an_estimator_that_breaks_the_protocol_is_named(tmp_path):
    register_estimator("flat")(type("Flat", (Dots,), {"__call__": lambda self, picture: [[1, 2, 1]] * 3}))
    with pytest.raises(ValueError, match=r"estimator flat gave an array \(3, 3\); expected \(people, 3, 3\)"):
        estimate_videos([walk(tmp_path / "a.mp4")], PoseOptions(estimator="flat"))
    with pytest.raises(ValueError, match="needs a class attribute"):
        register_estimator("bare")(type("Bare", (), {}))


def test_a_run_gets_the_estimator_that_it_was_trained_with():
    assert PoseOptions(trained_with="dots").choose().name == "dots"
    with pytest.raises(ValueError, match="trained on poses from estimator 'yolo'; --import the file"):
        PoseOptions(trained_with="yolo").choose()
    with pytest.warns(UserWarning, match="trained on poses from yolo, and these are from dots"):
        PoseOptions(estimator="dots", trained_with="yolo").choose()
    with pytest.raises(ValueError, match="are for mediapipe"):
        PoseOptions(estimator="dots", max_people=3).choose()
