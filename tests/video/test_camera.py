"""OpenCV is replaced by a camera that the test steps."""

import queue
import sys
import threading
from types import SimpleNamespace

import pytest

from astm_fast.video import Camera, camera
from tests.video.films import DOTS, Dots, draw, figure


class Capture:
    def __init__(self):
        self.frames, self.now, self.released = queue.Queue(), 1.0, False
        self.asked = threading.Semaphore(0)

    def show(self, *numbers):
        """Returns once the camera has read them all."""
        for number in numbers:
            self.frames.put(number)
            assert number is None or self.asked.acquire(timeout=30)

    def read(self):
        self.asked.release()
        number = self.frames.get(timeout=30)
        if number is None:
            return False, None
        self.now = 1 + number / 10
        return True, draw([figure(20 + number)])[..., ::-1]

    def get(self, _):
        return 10

    def release(self):
        self.released = True


@pytest.fixture
def capture(monkeypatch):
    capture = Capture()

    def open_camera(source):
        capture.isOpened = lambda: source == 0
        return capture

    monkeypatch.setitem(sys.modules, "cv2", SimpleNamespace(VideoCapture=open_camera, CAP_PROP_FPS=5))
    monkeypatch.setattr(camera, "time", SimpleNamespace(monotonic=lambda: capture.now))
    return capture


def test_a_slow_estimator_skips_pictures_and_keeps_the_pace(capture):
    with Camera("0", DOTS) as live:
        frames = iter(live)
        assert live.fps == 10 and capture.asked.acquire(timeout=30)
        capture.show(0)
        assert next(frames)[0, 0, 0] == 20
        capture.show(1, 2, 3)
        assert [next(frames)[0, 0, 0] for _ in range(3)] == [23] * 3
        capture.show(11, None)
        assert [len(next(frames)) for _ in range(8)] == [0] * 2 + [1] * 6
        with pytest.raises(ValueError, match="camera 0 gives no more pictures"):
            next(frames)
    assert len(Dots.pictures) == 3 and capture.released


def test_a_camera_that_is_not_there(capture):
    with pytest.raises(ValueError, match="cannot open camera 3"), Camera(3, DOTS):
        pass
