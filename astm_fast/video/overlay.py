"""A copy of a video with the skeletons and the labels drawn on it."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from astm_fast.data import Clip
from astm_fast.video.decoding import Video
from astm_fast.video.extra import require
from astm_fast.video.painting import Painter

SUFFIXES = (".mp4", ".mov", ".mkv")
# In an overlay's metadata, so that only an earlier overlay is ever replaced, and none is taken for data.
_MARK = "astm-fast overlay"
# An overlay's metadata lie within so many bytes of a Matroska file's start, and of an MP4 file's end.
_METADATA_BYTES = 4096
_TICK = Fraction(1, 90000)  # MPEG's clock


def check_overlay(video: Path, out: Path) -> None:
    if out.suffix.lower() not in SUFFIXES:
        raise ValueError(f"{out}: an overlay's name must end in {', '.join(SUFFIXES)}")
    if out.exists() and video.exists() and out.samefile(video):
        raise ValueError(f"{out}: the overlay would replace the video itself; choose another name")
    if out.exists() and not is_overlay(out):
        raise ValueError(f"{out}: it exists, and is not an earlier overlay; remove it, or name another")


def write_overlay(
    video: str | os.PathLike[str], clip: Clip, captions: Sequence[Any], out: str | os.PathLike[str]
) -> None:
    """Write a video again, with the skeletons and captions drawn on it, as H.264 without sound.

    Args:
        video: the original.
        clip: what `read_video` gave for it.
        captions: `Segment`s in the video's own frames, such as a timeline. A NaN confidence is not shown.
        out: the new video.

    Example:
        >>> from astm_fast.inference import Segment
        >>> from astm_fast.video import read_video
        >>> clip = read_video("exercise.mp4")
        >>> write_overlay("exercise.mp4", clip, [Segment(0, 20, "arms up", 0.9)], "captioned.mp4")
    """
    av = require("av")
    video, out = Path(video).expanduser(), Path(out).expanduser()
    check_overlay(video, out)
    if clip.picture is None or clip.fps is None:
        raise ValueError("an overlay needs the clip that read_video gave for this video")
    source = Video.probe(video)
    painter = Painter(clip, captions)
    out.parent.mkdir(parents=True, exist_ok=True)
    partial = out.absolute().with_name(f".{out.stem}.partial{out.suffix}")
    with ExitStack() as stack:
        stack.callback(partial.unlink, missing_ok=True)
        with av.open(str(partial), "w") as container:
            container.metadata["comment"] = _MARK
            rate = Fraction(source.fps).limit_denominator(1001)
            stream = container.add_stream("libx264", rate, options={"preset": "veryfast"})
            codec = stream.codec_context
            codec.width, codec.height = (max(side - side % 2, 2) for side in clip.picture)  # H.264's rule
            stream.time_base = codec.time_base = _TICK
            for number, (seconds, picture) in enumerate(_timed_pictures(source, clip)):
                if picture is None:
                    continue
                image = painter.paint(picture[: codec.height, : codec.width], number, seconds)
                frame = av.VideoFrame.from_ndarray(image)
                frame.pts, frame.time_base = round(seconds / _TICK), _TICK
                container.mux(stream.encode(frame))
            container.mux(stream.encode())
        partial.replace(out)


def is_overlay(path: Path) -> bool:
    """It is asked of every video in a folder, so it does without FFmpeg, which decodes to open a file."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                start = file.read(_METADATA_BYTES)
                file.seek(max(path.stat().st_size - _METADATA_BYTES, 0))
                return _MARK.encode() in start + file.read()
    return False


def _timed_pictures(video: Video, clip: Clip) -> Iterator[tuple[float, np.ndarray | None]]:
    """With strictly rising seconds from 0. An uneven video keeps its own times."""
    assert clip.fps
    frames = np.arange(clip.points.shape[1])
    is_even = np.array_equal(clip.frame_number(frames), frames)
    first, latest = 0.0, -1.0
    for number, (time, picture) in enumerate(video.pictures()):
        first = first if number else time
        latest = max(number / clip.fps if is_even else time - first, latest + 0.001)
        yield latest, picture
