"""The `video` step of check-installs, run by the new environment's Python."""

import os
import re
import sys
from importlib import metadata


def print_requirements() -> None:
    """Those of the installed package and its `video` extra, without the large ones that models need."""
    for line in metadata.requires("astm-fast"):
        requirement, _, marker = line.partition(";")
        is_large = re.match(r"torch|triton", requirement)
        if "video" in marker or not (is_large or "extra" in marker):
            print(requirement)


def read_a_video() -> None:
    import av
    import cv2
    import numpy as np

    from astm_fast.video import PoseOptions, VideoError, read_video, register_estimator, write_overlay
    from astm_fast.video.extra import require
    from astm_fast.video.landmarker import checked_version

    with av.open("grey.mp4", "w") as container:
        stream = container.add_stream("libx264", 25)
        stream.codec_context.width, stream.codec_context.height = 64, 48
        for _ in range(5):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.full((48, 64, 3), 128, np.uint8))))
        container.mux(stream.encode())

    @register_estimator("corners")
    class Corners:
        layout = (0, 0)

        def __call__(self, picture: np.ndarray) -> list:
            return [[(1, 1, 1), (picture.shape[1], picture.shape[0], 1)]]

    clip = read_video("grey.mp4", PoseOptions(estimator="corners"))
    assert clip.points[0, :, 1].tolist() == [[64, 48, 1]] * 5
    write_overlay("grey.mp4", clip, [], "overlay.mp4")
    assert cv2.VideoCapture("overlay.mp4").read()[1].shape == (48, 64, 3)

    assert require("mediapipe").__version__ == checked_version()
    if os.environ.get("ASTM_FAST_POSE_MODEL"):
        try:
            read_video("grey.mp4")
        except VideoError as error:
            assert "finds nobody" in str(error), error
        else:
            sys.exit("MediaPipe found somebody in a grey picture")


if __name__ == "__main__":
    print_requirements() if sys.argv[1:] == ["requirements"] else read_a_video()
