"""What `astm-fast predict` does for videos: find their keypoints, draw an overlay, and follow a camera."""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from astm_fast.cli.rows import Row

if TYPE_CHECKING:
    from astm_fast.inference.json_lines import Answer_co, Follower
    from astm_fast.video import Camera, PoseOptions

OverlayOption = Annotated[
    Path | None, Option(metavar="FILE", help="Write the video again, with its skeletons and labels drawn.")
]
CameraOption = Annotated[str | None, Option(metavar="N", help="Follow this camera live, in place of files.")]


def check_overlay_flag(files: list[Path], overlay: Path) -> None:
    """Before any pose is estimated."""
    from astm_fast.video import is_video
    from astm_fast.video.overlay import check_overlay

    if len(files) != 1 or not is_video(files[0]):
        raise ValueError("--overlay draws on one video; give a single file, such as clip.mp4")
    check_overlay(files[0], overlay)


def keypoint_files(paths: list[Path], poses: "PoseOptions") -> Iterator[tuple[Path, Path | ValueError]]:
    """Each path with the file to read for it, or its fault. All the videos are estimated at once."""
    from astm_fast.video import estimate_videos, is_video

    videos = [path for path in paths if is_video(path) and not path.is_dir()]
    outcomes = estimate_videos(videos, poses) if videos else {}
    return ((path, outcomes.get(path, path)) for path in paths)


def draw_overlay(video: Path, poses: "PoseOptions", rows: Iterable[Row], out: Path) -> None:
    """`rows` are the video's segments, or its one label."""
    from astm_fast.inference import Segment
    from astm_fast.video import read_video, write_overlay

    clip = read_video(video, poses)
    end = clip.frame_number(clip.points.shape[1])
    captions = []
    for row in rows:
        # The confidence of a rejected clip is that of the likeliest class, and not of "unknown".
        confidence = row["confidence"] if row.get("known", True) else math.nan
        frames = row.get("start", 0), row.get("end", end)
        captions.append(Segment(*frames, row["label"], confidence, row.get("person")))
    write_overlay(video, clip, captions, out)
    typer.echo(f"Overlay: {out}", err=True)


def reading_of(camera: "Camera") -> dict[str, Any]:
    return {"layout": camera.layout, "scored": True, "fps": camera.fps}


def from_camera(stream: "Follower[Answer_co]", camera: "Camera") -> Iterator["Answer_co"]:
    typer.echo(
        f"Following camera {camera.source} at {camera.fps:.4g} frames a second; Ctrl-C stops", err=True
    )
    return map(stream.push, camera)
