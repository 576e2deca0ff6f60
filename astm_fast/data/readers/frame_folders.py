"""A folder with a numbered file for each frame, as OpenPose, Ultralytics and many scripts write."""

import os
import re
from collections import Counter
from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from astm_fast.data.clip import NobodyError
from astm_fast.data.readers.errors import naming
from astm_fast.data.readers.json_poses import Pose, stack_poses
from astm_fast.data.readers.raw_clip import RawClip, Rows

# The video's name, the frame's number, and what follows, such as `_keypoints.json`.
_FRAME_FILE = re.compile(r"(.*?)[_\-. ]?(\d{1,15})((?:[_\-. ]\D*)?\.\w+)")
_VIDEO_FILE = re.compile(r"(?i).+\.(mp4|m4v|mov|avi|mkv|webm|mpe?g|wmv)")
# A picture's name has an extension or a word, and no time of day.
_PICTURE_NAME = re.compile(r"(?i)(?!.*\d:\d\d).*([a-z]{2}|\.[a-z]).*")


def group_frames(names: Iterable[str]) -> dict[str, list[tuple[int, str]]]:
    """Those of `names` that have a number, in its order, by the video that they would be frames of."""
    videos: dict[str, list[tuple[int, str]]] = {}
    for name in names:
        if match := _FRAME_FILE.fullmatch(name):
            videos.setdefault(match[1] or "frames", []).append((int(match[2]), name))
    return {video: sorted(files) for video, files in videos.items()}


def refuse_several_videos(videos: Sequence[str] | None, rows: Rows) -> None:
    """Refuse rows that come from several videos, by the `videos` that they name, or by their pictures."""
    stamps = [stamp for stamp in dict.fromkeys(rows.stamps or ()) if isinstance(stamp, str)]
    frames: Iterable[Hashable] = (rows.stamps or rows.entries) if rows.numbers is None else rows.numbers
    # A name that changes with every frame is the frame's own.
    lengths = Counter(video for video, _ in dict.fromkeys(zip(videos or (), frames, strict=False)) if video)
    found = [video for video, length in lengths.items() if length > 1]
    pictures = group_frames(f"{stamp}.jpg" for stamp in stamps if _PICTURE_NAME.fullmatch(stamp))
    starts = {video: files[0][0] for video, files in pictures.items() if len(files) > 1}
    # Names that differ only in digits, and whose numbers run on, may hold a clock's time.
    restart = (
        len(set(starts.values())) < len(starts) or len({re.sub(r"\d", "", video) for video in starts}) > 1
    )
    for names in (found, list(filter(_VIDEO_FILE.fullmatch, stamps)), list(starts) if restart else []):
        if len(names) > 1:
            raise ValueError(
                f"it holds {len(names)} videos or clips, such as {names[0]!r} and {names[1]!r}; "
                "save each as a file of its own"
            )


def read_frames(path: Path, suffixes: Container[str], read: Callable[[Path], RawClip]) -> RawClip:
    """`path` is a folder of one video's frames or, where videos share a folder, `folder/video`."""
    folder = path if path.is_dir() else path.parent
    names = (name for name in os.listdir(folder) if os.path.splitext(name)[1].lower() in suffixes)
    videos = group_frames(name for name in names if not name.startswith("."))
    if folder != path and path.name not in videos:
        raise ValueError("No such file or directory")
    if folder == path and len(videos) != 1:
        raise ValueError(
            f"a folder is one clip if it holds a numbered file for each frame of one video, not {len(videos)}"
        )
    files = videos[path.name] if folder != path else videos.popitem()[1]
    frames: dict[int, RawClip | None] = {}
    for number, name in files:
        with naming(name):
            if number in frames:
                raise ValueError(f"another file has frame {number} too")
            frames[number] = _read_frame(folder / name, read)
    first = next(filter(None, frames.values()), None)
    joined, rows = stack_poses(list(map(_people, frames.values())), [name for _, name in files])
    if first is None or not joined.points.size:
        raise NobodyError
    rows.numbers = np.array(list(frames), np.float64)[rows.entries]
    return replace(
        joined, rows=rows, single_frame=len(frames) == 1, source_fps=first.source_fps, facts=first.facts
    )


def _read_frame(path: Path, read: Callable[[Path], RawClip]) -> RawClip | None:
    if not path.stat().st_size:
        return None
    try:
        raw = read(path)
    except NobodyError:
        return None
    if raw.rows is None or not (raw.single_frame or raw.rows.detections):
        raise ValueError("it is a clip and not a frame, so its folder is not one clip")
    return raw


def _people(frame: RawClip | None) -> list[Pose]:
    if frame is None:
        return []
    joints: Any = tuple(frame.joints or frame.joint_numbers or ()) or None
    ids = (frame.rows and frame.rows.ids) or [""] * len(frame.points)
    return [
        Pose(pose, frame.scored, joints, frame.layout, person)
        for pose, person in zip(frame.points, ids, strict=True)
    ]
