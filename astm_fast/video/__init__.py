"""From videos and cameras to keypoints, and back onto the video. Reading one needs `astm-fast[video]`."""

import importlib
from typing import TYPE_CHECKING, Any

from astm_fast.video.decoding import VideoError, is_video

if TYPE_CHECKING:
    from astm_fast.video.camera import Camera
    from astm_fast.video.estimation import estimate_videos, keypoint_file, read_video
    from astm_fast.video.estimators import PoseEstimator, PoseOptions, register_estimator
    from astm_fast.video.folders import keypoints_of, list_videos, write_keypoints
    from astm_fast.video.overlay import write_overlay

__all__ = ["Camera", "PoseEstimator", "PoseOptions", "VideoError", "estimate_videos", "is_video"]
__all__ += ["keypoint_file", "keypoints_of", "list_videos", "read_video", "register_estimator"]
__all__ += ["write_keypoints", "write_overlay"]

# These load on first use, so that a prediction from keypoints does not wait for them.
_HOMES = {
    "camera": ("Camera",),
    "estimation": ("estimate_videos", "keypoint_file", "read_video"),
    "estimators": ("PoseEstimator", "PoseOptions", "register_estimator"),
    "folders": ("keypoints_of", "list_videos", "write_keypoints"),
    "overlay": ("write_overlay",),
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
