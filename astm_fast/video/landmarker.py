"""The built-in estimator: MediaPipe's pose landmarker."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, suppress
from typing import Any

import numpy as np

from astm_fast.data.readers.keys import LEAST_PRESENCE
from astm_fast.video.extra import INSTALL, require, why_not_loaded

# Their wheels hold no uploader on any platform. From 0.10.35 on, mediapipe sends usage metrics to Google.
RELEASES = ("0.10.31", "0.10.32", "0.10.33")
# The landmarker smooths over time. One pace, 30 a second, keeps that the same in frames for all videos.
_FRAME_MILLISECONDS = 33
# Two poses whose first 13 joints are closer than this share of a body's size are one person's: a judgement.
_HEAD_AND_SHOULDERS, _SAME_PERSON = 13, 0.06


def checked_version() -> str:
    """The installed release of mediapipe. One that may report to its makers is refused before its import."""
    from importlib import metadata  # slow to import

    try:
        version = metadata.version("mediapipe")
    except metadata.PackageNotFoundError:
        raise ValueError(f"videos need mediapipe, which is not installed: {INSTALL}") from None
    if version not in RELEASES:
        raise ValueError(
            f"mediapipe {version} is installed, but only {RELEASES[0]} to {RELEASES[-1]} are known to send "
            f"no usage metrics to Google: pip install mediapipe=={RELEASES[-1]}"
        )
    return version


class Landmarker:
    """Follows up to `people` through a video. It looks for more only in frames that show fewer."""

    layout = "mediapipe33"

    def __init__(self, model: bytes, people: int) -> None:
        checked_version()
        self._mediapipe = require("mediapipe")
        tasks = self._mediapipe.tasks
        self._options = tasks.vision.PoseLandmarkerOptions(
            tasks.BaseOptions(model_asset_buffer=model), tasks.vision.RunningMode.VIDEO, num_poses=people
        )
        self._task: Any = None
        self._milliseconds = 0

    def __call__(self, picture: np.ndarray) -> np.ndarray:
        self._task = self._task or self._start()
        self._milliseconds += _FRAME_MILLISECONDS
        image = self._mediapipe.Image(self._mediapipe.ImageFormat.SRGB, picture)
        people = self._task.detect_for_video(image, self._milliseconds).pose_landmarks
        marks = [[(mark.x, mark.y, mark.visibility, mark.presence) for mark in person] for person in people]
        return to_poses(np.array(marks), *picture.shape[:2]) if people else np.empty(0)

    def reset(self) -> None:
        if self._task:
            self._task.close()
        self._task, self._milliseconds = None, 0

    def _start(self) -> Any:
        try:
            return self._mediapipe.tasks.vision.PoseLandmarker.create_from_options(self._options)
        except OSError as error:
            raise ValueError(why_not_loaded("mediapipe", error)) from None
        except (RuntimeError, ValueError) as error:
            raise ValueError(f"the pose model is not one of MediaPipe's pose landmarker: {error}") from None


def to_poses(landmarks: np.ndarray, height: int, width: int) -> np.ndarray:
    """From (people, 33, 4), with x and y in 0..1, visibility and presence, to (people, 33, 3) in pixels.

    MediaPipe guesses where joints are outside the picture, often with a high visibility. They become missing.
    """
    places, presence = landmarks[..., :2], landmarks[..., 3]
    poses = landmarks[..., :3] * (width, height, 1)
    poses[((places < 0) | (places > 1)).any(axis=-1) | (presence < LEAST_PRESENCE), 2] = 0
    # Asked for two people, the landmarker at times finds one twice. The first is the one that it follows.
    sizes = np.linalg.norm(np.ptp(poses[..., :2], axis=1), axis=-1)
    heads = poses[:, :_HEAD_AND_SHOULDERS, :2]
    gaps = np.linalg.norm(heads[:, None] - heads, axis=-1).mean(axis=-1)
    same = gaps < _SAME_PERSON * np.minimum(sizes[:, None], sizes)
    return poses[~np.tril(same, -1).any(axis=1)]


@contextmanager
def without_native_logs() -> Iterator[None]:
    """MediaPipe logs several lines for each video, and has no switch for it. Python's own stderr stays."""
    sys.stderr.flush()
    with ExitStack() as stack:
        kept = stack.enter_context(open(os.dup(2), "w", buffering=1, errors="backslashreplace"))
        with suppress(OSError):  # a stream in memory has no number
            if sys.stderr.fileno() == 2:
                stack.enter_context(redirect_stderr(kept))
        stack.callback(os.dup2, kept.fileno(), 2)
        os.dup2(stack.enter_context(open(os.devnull, "w")).fileno(), 2)
        yield
