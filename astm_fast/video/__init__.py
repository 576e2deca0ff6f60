"""From videos and cameras to keypoints, and back onto the video. It needs the extra `astm-fast[video]`."""

from astm_fast.video.camera import Camera
from astm_fast.video.decoding import VideoError
from astm_fast.video.estimation import estimate_videos, keypoint_file, read_video
from astm_fast.video.estimators import PoseEstimator, PoseOptions, register_estimator
from astm_fast.video.folders import is_video, keypoints_of, list_videos, write_keypoints
from astm_fast.video.overlay import write_overlay

__all__ = [
    "Camera",
    "PoseEstimator",
    "PoseOptions",
    "VideoError",
    "estimate_videos",
    "is_video",
    "keypoint_file",
    "keypoints_of",
    "list_videos",
    "read_video",
    "register_estimator",
    "write_keypoints",
    "write_overlay",
]
