"""Generated videos of figures whose joints are coloured squares, and a stand-in estimator that finds them."""

import struct
from fractions import Fraction

import numpy as np
import pytest

from astm_fast.video import PoseOptions, register_estimator

av = pytest.importorskip("av")  # this skips every test file that imports this one

LAYOUT = {"joints": "neck left_wrist right_wrist", "parents": [0, 0, 0]}
# By person and joint.
COLOURS = 255 * np.array([[(1, 0, 0), (0, 1, 0), (0, 0, 1)], [(1, 1, 0), (0, 1, 1), (1, 0, 1)]])
SIZE = (96, 64)
DOTS = PoseOptions(estimator="dots")


@register_estimator("dots")
class Dots:
    """Lists people from left to right, so their order changes when they cross."""

    layout = LAYOUT
    pictures = []  # noqa: RUF012

    def __call__(self, picture):
        Dots.pictures.append(picture.shape)
        codes = (picture > 127) @ np.array([1, 2, 4])
        people = []
        for colours in COLOURS:
            places = [np.argwhere(codes == (colour > 0) @ [1, 2, 4]) for colour in colours]
            if any(len(it) > 12 for it in places):
                people.append(
                    [(*np.median(it, 0)[::-1] + 0.5, 0.9) if len(it) > 12 else (0, 0, 0) for it in places]
                )
        return sorted(people)


def figure(x, y=30, left=0, right=0):
    """A neck at (x, y), and two wrists that are raised by so many pixels."""
    return np.array([(x, y), (x + 10, y + 8 - left), (x - 10, y + 8 - right)], float)


def draw(people, size=SIZE):
    picture = np.zeros((size[1], size[0], 3), np.uint8)
    for joints, colours in zip(people, COLOURS, strict=False):
        for (x, y), colour in zip(np.rint(joints).astype(int), colours, strict=True):
            picture[y - 3 : y + 3, x - 3 : x + 3] = colour
    return picture


def film(path, pictures, fps=25, times=None, pixel_aspect=1, codec="libx264", **muxer):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", options=muxer) as container:
        options = {"crf": "12", "preset": "superfast", "bf": "2"} if codec == "libx264" else {}
        stream = container.add_stream(codec, fps, options=options)
        encoder = stream.codec_context
        encoder.height, encoder.width = pictures[0].shape[:2]
        encoder.gop_size, encoder.thread_count = 10, 1
        encoder.sample_aspect_ratio = Fraction(pixel_aspect)
        tick = 1 / Fraction(fps) if times is None else Fraction(1, 1000)
        encoder.time_base = tick
        for number, picture in enumerate(pictures):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(picture))
            frame.pts, frame.time_base = number if times is None else round(times[number] * 1000), tick
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def walk(path, frames=12, y=30, **options):
    """One figure, who moves a pixel a frame from x = 20."""
    return film(path, [draw([figure(20 + t, y)]) for t in range(frames)], **options)


def three_waves(path):
    """One figure, who raises both arms three times, in 20 frames each."""
    heights = 24 * np.sin(np.pi * np.arange(60) / 20) ** 2
    return film(path, [draw([figure(48, 30, up, up)]) for up in heights])


def spoil(path, frames):
    """Make these frames undecodable."""
    content = bytearray(path.read_bytes())
    with av.open(str(path)) as container:
        packets = sorted((it.pts, it.pos, it.size) for it in container.demux() if it.size)
    for _, start, size in (packets[frame] for frame in frames):
        content[start : start + size] = b"\xff" * size
    path.write_bytes(content)
    return path


def set_display_matrix(path, a, b, c, d):
    """As a phone does, in the track's header."""
    content = bytearray(path.read_bytes())
    start = content.index(b"tkhd") + 44
    content[start : start + 20] = struct.pack(">5i", *(it << 16 for it in (a, b, 0, c, d)))
    path.write_bytes(content)
