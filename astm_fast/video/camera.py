"""Poses from a camera, at its own pace however slow the estimator is."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from queue import Empty, SimpleQueue
from typing import Any

import numpy as np

from astm_fast.video.detections import LONGEST_GAP_SECONDS
from astm_fast.video.estimators import PoseOptions, reset
from astm_fast.video.extra import require

# Judgements. A camera that states no rate from 1 to the most is taken to have the usual one.
_USUAL_FPS, _MOST_FPS = 30.0, 240.0


class Camera:
    """A context manager that iterates poses (people, V, 3), `fps` of them a second, for `Stream.push`.

    Only the newest picture is estimated, so answers never fall behind. Its poses are repeated for the frames
    that were missed. OpenCV reads the camera, because PyAV's wheels have no drivers for one.

    Args:
        source: a camera's number, or whatever else OpenCV opens. A video file is played at its own speed.
        options: which estimator finds the poses.

    Raises:
        ValueError: the camera does not open, or the extra `video` is not installed.

    Example:
        >>> from astm_fast import RepetitionCounter
        >>> with Camera("exercise.mp4") as camera:  # or Camera(0)
        ...     counter = RepetitionCounter(layout=camera.layout, scored=True, fps=camera.fps)
        ...     for poses in camera:
        ...         completed = counter.push(poses)
        >>> counter.frames
        60
    """

    def __init__(self, source: int | str, options: PoseOptions | None = None) -> None:
        self._estimator = (options or PoseOptions()).choose()
        self.layout = self._estimator.layout
        self.source = int(source) if str(source).isdecimal() else str(source)
        self._is_file = isinstance(self.source, str) and os.path.isfile(self.source)
        self.fps = _USUAL_FPS
        # The newest picture with its frame number, if it was not taken yet, and then None at the end.
        self._newest: SimpleQueue[tuple[int, np.ndarray] | None] = SimpleQueue()
        self._closed = threading.Event()

    def __enter__(self) -> "Camera":
        cv2 = require("cv2")
        with ExitStack() as stack:
            stack.enter_context(self._estimator.quiet())
            self._instance = self._estimator.make()
            stack.callback(reset, self._instance)
            capture = cv2.VideoCapture(self.source)
            stack.callback(capture.release)
            if not capture.isOpened():
                raise ValueError(f"cannot open camera {self.source}; is it connected, free and permitted?")
            if 1 <= (stated := capture.get(cv2.CAP_PROP_FPS)) <= _MOST_FPS:
                self.fps = float(stated)
            reader = threading.Thread(target=self._read, args=(capture,), daemon=True)
            reader.start()
            stack.callback(reader.join)
            stack.callback(self._closed.set)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def __iter__(self) -> Iterator[np.ndarray]:
        done = 0
        for frame, picture in iter(self._newest.get, None):
            poses = self._estimator.find(self._instance, np.ascontiguousarray(picture[..., ::-1]))
            for missed in range(frame - done, -1, -1):
                yield poses if missed <= LONGEST_GAP_SECONDS * self.fps else poses[:0]
            done = max(done, frame + 1)
        self._newest.put(None)
        if not self._is_file:
            raise ValueError(f"camera {self.source} gives no {'more ' if done else ''}pictures")

    def _read(self, capture: Any) -> None:
        """A camera's frames are numbered by the clock, since one in dim light gives fewer than it states."""
        start, count = None, 0
        try:
            while not self._closed.is_set() and (read := capture.read())[0]:
                start = start or time.monotonic()
                due = (time.monotonic() - start) * self.fps
                if self._is_file:
                    time.sleep(max(count - due, 0) / self.fps)
                with suppress(Empty):
                    self._newest.get_nowait()
                self._newest.put((count if self._is_file else round(due), read[1]))
                count += 1
        finally:
            self._newest.put(None)
