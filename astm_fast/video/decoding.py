"""A video's pictures as a player shows them: upright, with square pixels, and each with its time."""

import heapq
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from astm_fast.video.extra import require

SUFFIXES = (".mp4", ".mov", ".m4v", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".mts", ".m2ts", ".wmv", ".3gp")
# A piece has at least this many frames, so that an estimator's start is a small part of it: a judgement.
PIECE_FRAMES = 300
# These formats stamp every frame and seek exactly. A video in another one is a single piece.
_INDEXED = ("mov", "matroska")
_USUAL_FPS = 25  # FFmpeg's own default


def is_video(path: str | os.PathLike[str]) -> bool:
    """Whether the name ends like a video's, in any letter case. The file is not opened."""
    return os.fspath(path).lower().endswith(SUFFIXES)


class VideoError(ValueError):
    """A fault of one video, which need not stop the others."""


class Piece(NamedTuple):
    """The frames stamped from `start` up to, but without, `end`. None stands for the video's own ends."""

    start: int | None = None
    end: int | None = None
    frames: int = 0


@dataclass(frozen=True)
class Video:
    """`fps` is the rate that the file states. Its `pieces` begin at key frames, and decode on their own."""

    path: Path
    fps: float
    pieces: tuple[Piece, ...]

    @classmethod
    def probe(cls, path: Path) -> "Video":
        """Reads the file's packets, and decodes none."""
        with _open(path) as stream:
            packets = [(packet.pts, packet.is_keyframe) for packet in _packets(stream) if packet.size]
            kind = stream.container.format.name.split(",")[0]
            fps = float(stream.guessed_rate or stream.average_rate or _USUAL_FPS)
            if _stated_bytes(path, stream, kind) > stream.container.size:
                raise VideoError(f"{path}: the file is cut short, after {len(packets)} frames")
        if not packets:
            raise VideoError(f"{path}: it has no frames")
        pieces, start, first = [], None, 0
        if kind in _INDEXED and all(stamp is not None for stamp, _ in packets):
            for number, (stamp, is_key) in enumerate(packets):
                if is_key and stamp > 0 and min(number - first, len(packets) - number) >= PIECE_FRAMES:
                    pieces.append(Piece(start, stamp, number - first))
                    start, first = stamp, number
        return cls(path, fps, (*pieces, Piece(start, None, len(packets) - first)))

    def pictures(self, piece: Piece | None = None) -> Iterator[tuple[float, np.ndarray | None]]:
        """Each frame's time in seconds, NaN if it has none, and its RGB picture (height, width, 3).

        A damaged frame has no picture. It still counts, so that the later ones keep their numbers.
        """
        start, end, _ = piece or Piece()
        with _open(self.path) as stream:
            stream.codec_context.thread_count = 1  # the other cores have videos of their own
            if start is not None:
                stream.container.seek(start, stream=stream)
            first, graphs = None, {}  # a video's size and pixel format may change on the way
            for stamp, frame in _frames(stream):
                if end is not None and stamp >= end:
                    return
                if start is not None and not stamp >= start:
                    continue
                picture = None
                if frame is not None:
                    first = first or frame
                    if (form := (frame.width, frame.height, frame.format.name)) not in graphs:
                        graphs = {form: _filter_graph(frame, first, float(stream.sample_aspect_ratio or 1))}
                    graphs[form].push(frame)
                    picture = np.ascontiguousarray(graphs[form].pull().to_ndarray())
                yield float(stamp * stream.time_base), picture


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    av = require("av")
    # Before release 19, which has no such option, PyAV refuses a video whose tags are not UTF-8.
    lenient = {"metadata_errors": "ignore"} if int(av.__version__.partition(".")[0]) < 19 else {}
    try:
        # An absolute path, since FFmpeg takes a name with a colon for an address.
        with av.open(str(path.absolute()), **lenient) as container:
            streams = container.streams.video
            if not streams or streams[0].codec_context is None:
                raise VideoError(f"{path}: it holds no video that FFmpeg can decode")
            yield container.streams.best("video") or streams[0]
    except av.FFmpegError as error:
        raise VideoError(f"{path}: cannot read this video: {error.strerror}") from None


def _packets(stream: Any) -> Iterator[Any]:
    # After the last packet, PyAV trips over any stream that turned up in the middle of the file.
    with suppress(IndexError):
        yield from stream.container.demux(stream)


def _stated_bytes(path: Path, stream: Any, kind: str) -> int:
    """The least length that the file's header promises, or 0. One that was streamed promises none."""
    if kind == "mov":
        return max((entry.pos + entry.size for entry in stream.index_entries), default=0)
    with path.open("rb") as file:
        header = file.read(1024)
    if kind == "avi":
        return int.from_bytes(header[4:8], "little") % 0xFFFFFFFF  # all ones stands for "unknown"
    # Matroska's Segment holds all else. Its size takes `width` bytes, and follows their first set bit.
    before, segment, after = header.partition(b"\x18\x53\x80\x67")
    if kind != "matroska" or not after:
        return 0
    width = 9 - after[0].bit_length()
    unknown = (1 << 7 * width) - 1
    return len(before + segment) + width + (int.from_bytes(after[:width], "big") & unknown) % unknown


def _frames(stream: Any) -> Iterator[tuple[float, Any]]:
    """Each frame's stamp, or NaN, and the frame, or None if it is damaged. They come in the order shown."""
    av = require("av")
    damaged: list[float] = []
    for packet in _packets(stream):
        try:
            frames = packet.decode()
        except av.InvalidDataError:
            if not packet.is_discard:  # trimming a video on a phone only marks its frames so
                heapq.heappush(damaged, _stamp(packet))
            continue
        for frame in frames:
            while damaged and not damaged[0] > _stamp(frame):
                yield heapq.heappop(damaged), None
            yield _stamp(frame), frame
    for stamp in sorted(damaged):
        yield stamp, None


def _stamp(frame_or_packet: Any) -> float:
    return np.nan if frame_or_packet.pts is None else frame_or_packet.pts


def _filter_graph(frame: Any, first: Any, pixel_aspect: float) -> Any:
    """From frames like `frame` to upright RGB pictures of the size of the video's `first`."""
    filters = [f"scale={max(round(first.width * pixel_aspect), 1)}:{first.height}"]
    if turns := _turns(first):
        filters += ["format=yuv420p", *turns]  # it is quicker to turn before a pixel has three bytes
    graph = require("av.filter").Graph()
    graph.threads = 1
    source = graph.add_buffer(
        width=frame.width, height=frame.height, format=frame.format, time_base=frame.time_base
    )
    nodes = [graph.add(*text.split("=")) for text in [*filters, "format=rgb24", "buffersink"]]
    graph.link_nodes(source, *nodes).configure()
    return graph


def _turns(frame: Any) -> list[str]:
    """FFmpeg's filters for the matrix with which a phone says how to show what its sensor saw."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return []
    a, b, c, d = np.frombuffer(matrix, np.int32)[[0, 1, 3, 4]].tolist()  # x' = ax + cy, y' = bx + dy
    if abs(a) >= abs(b):
        return ["hflip"] * (a < 0) + ["vflip"] * (d < 0)
    return ["transpose=" + (("cclock_flip", "clock"), ("cclock", "clock_flip"))[b < 0][c < 0]]
