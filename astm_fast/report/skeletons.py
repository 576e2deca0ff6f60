"""Clips as stick figures: flattened for drawing, and animated as a GIF or as SVG."""

import io
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from astm_fast.data import Clip, NobodyError
from astm_fast.layouts import Layout

SIDE_COLOURS = {"left": "#2166ac", "right": "#d6604d", "middle": "#4a5057"}
# In radians. Seen a little from the side, a 3D clip shows what moves towards the camera.
OBLIQUE = 0.35
# The side of an SVG figure, in its own units.
SVG_SIZE = 400


def bones_by_side(layout: Layout) -> dict[str, np.ndarray]:
    """The (joint, parent) pairs of the left side, the right side and the middle of the body."""
    sides = {joint: side for pair in layout.pairs for joint, side in zip(pair, SIDE_COLOURS, strict=False)}
    bones: dict[str, list[tuple[int, int]]] = {}
    for joint, parent in enumerate(layout.parents):
        bones.setdefault(sides.get(joint, "middle"), []).append((joint, parent))
    return {side: np.array(pairs) for side, pairs in bones.items()}


def with_vertical(clip: Clip, up: int | None) -> Clip:
    """The clip with that vertical axis, such as the one that a run's training clips showed, if any."""
    return clip if up is None else replace(clip, layout=replace(clip.require_layout(), up=up))


def flatten(clip: Clip, turn: float = 0.0) -> np.ndarray:
    """The clip as (M, T, V, 2) picture coordinates: upright, y downwards, centred in the unit square.

    `turn` is the angle about the vertical, in radians, from which a 3D clip is seen.
    """
    points = clip.points[..., : clip.dims].astype(np.float64)
    if np.isnan(points).all():
        raise NobodyError
    axis, downwards = _vertical(points, clip.require_layout())
    ground = np.delete(points, axis, axis=-1)
    across = ground @ np.array([math.cos(turn), math.sin(turn)] if clip.dims == 3 else [1.0])
    flat = np.stack([across, downwards * points[..., axis]], axis=-1)
    # One scale for every `turn`, and percentiles, so that one wild joint does not shrink the whole figure.
    low, high = np.nanpercentile(points, [0.2, 99.8], axis=(0, 1, 2))
    middle = np.nanpercentile(flat, [0.2, 99.8], axis=(0, 1, 2)).mean(axis=0)
    return (flat - middle) * (0.86 / ((high - low).max() or 1)) + 0.5


def _vertical(points: np.ndarray, layout: Layout) -> tuple[int, float]:
    """The vertical axis, and the sign that makes it point down. Files differ, so the torso decides."""
    dims = points.shape[-1]
    torso = points[:, :, list(layout.neck)].mean(axis=2) - points[:, :, list(layout.hip)].mean(axis=2)
    torso = np.nansum(torso, axis=(0, 1))
    if layout.up is not None and layout.up < dims:
        axis = layout.up
    else:
        axis = int(np.abs(torso).argmax()) if torso.any() else 1
    return axis, -np.sign(torso[axis]) or (1.0 if dims == 2 else -1.0)


def evenly(frames: int, most: int) -> np.ndarray:
    return np.linspace(0, frames - 1, min(frames, most)).round().astype(int)


def clip_svg(clip: Clip, most_frames: int = 40, seconds: float = 2.4) -> str:
    """The text of an `<svg>` element that plays a clip in a loop, without scripts.

    Args:
        clip, most_frames: as for `clip_gif`.
        seconds: how long a loop lasts.

    Example:
        >>> from astm_fast.data import read_clip
        >>> clip_svg(read_clip("wave.npy"))
        '<svg class="skeleton" ...</svg>'
    """
    flat = svg_points(clip, most_frames)
    bones = svg_bones(flat, clip.require_layout(), seconds, still=flat.shape[1] // 2)
    return f'<svg class="skeleton" viewBox="0 0 {SVG_SIZE} {SVG_SIZE}">{bones}</svg>'


def svg_points(clip: Clip, most_frames: int) -> np.ndarray:
    """(M, T, V, 2) in the units of an SVG figure, for evenly spread frames."""
    return SVG_SIZE * flatten(clip, OBLIQUE)[:, evenly(clip.points.shape[1], most_frames)]


def svg_bones(flat: np.ndarray, layout: Layout, seconds: float, still: int) -> str:
    """A moving path for each side of the body."""
    return "".join(
        svg_path(
            [_lines(people, bones) for people in flat.swapaxes(0, 1)], SIDE_COLOURS[side], 5, seconds, still
        )
        for side, bones in bones_by_side(layout).items()
    )


def svg_path(
    frames: Sequence[Iterable[Sequence[float]]], colour: str, width: float, seconds: float, still: int
) -> str:
    """Each frame's lines (x1, y1, x2, y2) in a loop. Where nothing can move, frame `still` is shown."""
    shapes = [
        "".join("M{:.0f} {:.0f}L{:.0f} {:.0f}".format(*line) for line in lines) or "M0 0" for lines in frames
    ]
    # The caps are a style, since matplotlib's figures in the same page have one that beats any attribute.
    return (
        f'<path stroke="{colour}" stroke-width="{width:.0f}" style="stroke-linecap: round" '
        f'd="{shapes[still]}">'
        f'<animate attributeName="d" dur="{seconds}s" repeatCount="indefinite" calcMode="discrete" '
        f'values="{";".join(shapes)}"/></path>'
    )


def _lines(people: np.ndarray, bones: np.ndarray) -> list[list[float]]:
    """The x1, y1, x2, y2 of each bone in one frame that has both its ends."""
    ends = people[:, bones].reshape(-1, 4)
    return ends[np.isfinite(ends).all(axis=1)].tolist()


def draw_bones(
    pen: ImageDraw.ImageDraw, people: np.ndarray, bones: dict[str, np.ndarray], width: int
) -> None:
    """One frame's `people` (M, V, 2) in pixels, with the bones that `bones_by_side` gave."""
    for side, pairs in bones.items():
        for line in _lines(people, pairs):
            pen.line(line, SIDE_COLOURS[side], width=width)


def gif_frames(total: int, fps: float, most: int) -> tuple[np.ndarray, float]:
    """Which of so many frames a GIF shows, and for how many milliseconds each. It cannot go below 20."""
    if not 0 < fps < math.inf:
        raise ValueError(f"fps must be positive, not {fps}")
    shown = evenly(total, min(most, math.ceil(total * 50 / fps)))
    return shown, min(1000 * total / fps / len(shown), 200.0)


def encode_gif(pictures: Iterable[Image.Image], milliseconds: float | list[float]) -> bytes:
    first, *rest = pictures
    file = io.BytesIO()
    first.save(file, "GIF", save_all=True, append_images=rest, duration=milliseconds, loop=0)
    return file.getvalue()


def clip_gif(clip: Clip, fps: float = 25.0, size: int = 420, most_frames: int = 300) -> bytes:
    """The bytes of a GIF of a clip, with numbered joints; a 3D clip from the front and from the side.

    Args:
        clip: a `Clip` with a layout.
        fps: the pace at which it plays.
        size: each view's width and height, in pixels.
        most_frames: a longer clip is thinned out to so many pictures.

    Example:
        >>> from astm_fast.data import read_clip
        >>> clip_gif(read_clip("wave.npy"), size=200)[:3]
        b'GIF'
    """
    shown, milliseconds = gif_frames(clip.points.shape[1], fps, most_frames)
    layout = clip.require_layout()
    turns = (0.0, math.pi / 2) if clip.dims == 3 else (0.0,)
    views = [(flatten(clip, turn) + np.array([i, 0])).clip(-1, 3) * size for i, turn in enumerate(turns)]
    bones, font = bones_by_side(layout), ImageFont.load_default(11)
    # Setting text is slower than all the rest, so each joint's number is set once.
    numbers = [Image.new("1", (28, 14)) for _ in layout.joints]
    for joint, mask in enumerate(numbers):
        ImageDraw.Draw(mask).text((0, 0), str(joint), 1, font)

    def picture(frame: int) -> Image.Image:
        image = Image.new("P", (size * len(views), size), "white")
        pen = ImageDraw.Draw(image)
        pen.text((8, 6), f"frame {clip.frame_number(frame)}", "black", font)
        for row, side in enumerate(("left", "right") if layout.pairs else ()):
            pen.text((8, 22 + 14 * row), side, SIDE_COLOURS[side], font)
        draw_bones(pen, np.concatenate([view[:, frame] for view in views]), bones, width=3)
        for person in views[0][:, frame]:
            for joint in np.flatnonzero(np.isfinite(person).all(axis=1)):
                x, y = person[joint]
                pen.ellipse((x - 3, y - 3, x + 3, y + 3), "black")
                pen.bitmap((round(x) + 5, round(y) - 6), numbers[joint], "#666666")
        return image

    return encode_gif(map(picture, shown), milliseconds)
