"""Explanations on the moving skeleton: discs on the joints that decided, above a strip of the frames."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from astm_fast.data import Clip
from astm_fast.inference import Explanation
from astm_fast.report import skeletons
from astm_fast.report.skeletons import SIDE_COLOURS, SVG_SIZE, bones_by_side, evenly, flatten, with_vertical
from astm_fast.report.style import font_file, shorten

_MARK, _INK, _FAINT, _PANEL = "#f7b733", "#1d2329", "#687078", "#f3f6f9"
# Marks are scaled to the largest number, or to this, so that nothing stands out where nothing matters. Joints
# below that share of it get no disc. Both are judgements.
_LEAST_SCALE, _LEAST_SHARE = 0.5, 1 / 3
# As shares of a figure's side: the largest disc's diameter, and the strip's height.
_DISC, _STRIP = 0.085, 0.09
_SVG_FRAMES, _SVG_SECONDS = 40, 3
_GIF_SIZE, _GIF_HEADER, _GIF_FRAMES, _USUAL_FPS = 440, 50, 150, 25.0


def _shares(losses: np.ndarray) -> np.ndarray:
    return (losses / max(losses.max(), _LEAST_SCALE)).clip(min=0)


def deciding_joints(explanation: Explanation) -> list[str]:
    """The names of the few joints that matter most, if any does."""
    count = int((_shares(explanation.joints) >= _LEAST_SHARE).sum())
    return [name for name, _ in explanation.top()[:count]]


def _discs(explanation: Explanation) -> list[tuple[int, int, float]]:
    """The person, the joint and the diameter of each."""
    shares = _shares(explanation.joints_by_person)
    return [(m, v, _DISC * shares[m, v]) for m, v in np.argwhere(shares >= _LEAST_SHARE).tolist()]


def _strip(explanation: Explanation) -> np.ndarray:
    """The corners (K, 2) of the frames' curve, on a strip from (0, 0) to (1, `_STRIP`) with y downwards."""
    heights = _shares(explanation.frames[explanation.explained])
    heights = heights[evenly(len(heights), _GIF_FRAMES)]
    curve = np.stack([np.linspace(0, 1, len(heights)), 1 - heights], axis=1)
    return np.array([(0, 1), *curve, (1, 1)]) * (1, _STRIP)


def _explained_part(explanation: Explanation, up: int | None) -> Clip:
    clip = explanation.clip
    return with_vertical(replace(clip, points=clip.points[:, explanation.explained]), up)


def explanation_svg(explanation: Explanation, up: int | None = None) -> str:
    """An `<svg>` element that plays in a loop, without scripts. Printed, it shows the deciding moment."""
    clip = _explained_part(explanation, up)
    flat = skeletons.svg_points(clip, _SVG_FRAMES)
    shown = explanation.explained[evenly(clip.points.shape[1], _SVG_FRAMES)]
    loop = _SVG_SECONDS, int(explanation.frames[shown].argmax())
    discs = "".join(
        skeletons.svg_path(
            [[(x, y, x, y)] if np.isfinite(x + y) else [] for x, y in flat[person, :, joint].tolist()],
            _MARK,
            SVG_SIZE * diameter,
            *loop,
        )
        for person, joint, diameter in _discs(explanation)
    )
    bottom = SVG_SIZE * (1 + _STRIP)
    corners = " ".join(f"{x:.0f},{SVG_SIZE + y:.0f}" for x, y in SVG_SIZE * _strip(explanation))
    cursor = [[(x, SVG_SIZE, x, bottom)] for x in np.linspace(0, SVG_SIZE, len(shown))]
    return (
        f'<svg class="skeleton" viewBox="0 0 {SVG_SIZE} {bottom:.0f}">{discs}'
        f"{skeletons.svg_bones(flat, clip.require_layout(), *loop)}"
        f'<rect y="{SVG_SIZE}" width="100%" height="100%" fill="#e4e7ea"/>'
        f'<polygon fill="{_MARK}" points="{corners}"/>{skeletons.svg_path(cursor, _INK, 2, *loop)}</svg>'
    )


def explanation_gif(
    explanations: Sequence[Explanation],
    examples: Sequence[Clip | None] | None = None,
    *,
    up: int | None = None,
    fps: float | None = None,
) -> bytes:
    """The bytes of a GIF that plays each of the `explanations` in turn, with the joints that count marked.

    Args:
        examples: a training clip for each, or None, to play beside it in the same time.
        up: the vertical axis, such as a recognizer's `preprocessing.up`; by default the torso tells it.
        fps: the pace; by default the clip's, or 25.

    Example:
        >>> from astm_fast import Recognizer
        >>> explanation_gif([Recognizer.load("run").explain("wave.npy")])[:3]
        b'GIF'
    """
    if not explanations:
        raise ValueError("there is no explanation to draw")
    examples = examples or [None] * len(explanations)
    pictures: list[Image.Image] = []
    durations: list[float] = []
    for explanation, example in zip(explanations, examples, strict=True):
        rate = (explanation.clip.fps or _USUAL_FPS) if fps is None else fps
        shown, milliseconds = skeletons.gif_frames(len(explanation.explained), rate, _GIF_FRAMES)
        pictures += _pictures(explanation, example, shown, up, panels=1 + any(examples))
        durations += [milliseconds] * len(shown)
    return skeletons.encode_gif(pictures, durations)


def _pictures(
    explanation: Explanation, example: Clip | None, shown: np.ndarray, up: int | None, panels: int
) -> Iterator[Image.Image]:
    size, top = _GIF_SIZE, _GIF_HEADER
    clip, bottom = _explained_part(explanation, up), round(top + size * (1 + _STRIP))
    bones, discs, flat = bones_by_side(clip.require_layout()), _discs(explanation), _pixels(clip, 0)
    beside = _pixels(_without_empty_frames(with_vertical(example, up)), 1) if example else None
    backdrop, font = _backdrop(explanation, example, (panels * size, bottom)), _font("", 12)
    palette = None
    for frame in shown:
        image, progress = backdrop.copy(), frame / max(shown[-1], 1)
        pen = ImageDraw.Draw(image)
        for person, joint, diameter in discs:
            if np.isfinite(centre := flat[person, frame, joint]).all():
                pen.ellipse([*(centre - size * diameter / 2), *(centre + size * diameter / 2)], _MARK)
        skeletons.draw_bones(pen, flat[:, frame], bones, width=4)
        if beside is not None:
            skeletons.draw_bones(pen, beside[:, round(progress * (beside.shape[1] - 1))], bones, width=4)
        pen.line([progress * (size - 2), top + size, progress * (size - 2), bottom], _INK, width=2)
        number = explanation.frame_numbers[explanation.explained[frame]]
        pen.text((8, top + size - 18), f"frame {number}", _FAINT, font)
        palette = palette or image.quantize(64)  # one for all, so that a GIF stores only what moves
        yield image.quantize(palette=palette, dither=Image.Dither.NONE)


def _without_empty_frames(clip: Clip) -> Clip:
    return replace(clip, points=clip.points[:, np.isfinite(clip.points).any((0, 2, 3))])


def _pixels(clip: Clip, panel: int) -> np.ndarray:
    """A wild joint stays within its panel."""
    return _GIF_SIZE * flatten(clip, skeletons.OBLIQUE).clip(0, 1) + (panel * _GIF_SIZE, _GIF_HEADER)


def _font(text: str, size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(font_file(text), size)


def _backdrop(explanation: Explanation, example: Clip | None, shape: tuple[int, int]) -> Image.Image:
    """All that stands still. It has every colour, since the GIF takes its palette from the first picture."""
    size, top = _GIF_SIZE, _GIF_HEADER
    image = Image.new("RGB", shape, "white")
    pen = ImageDraw.Draw(image)

    def write(text: str, x: int, y: int, points: int, colour: str) -> None:
        fitting = points * (size - 16) / max(_font(text, points).getlength(text), size - 16)
        pen.text((x + 8, y), text, colour, _font(text, int(fitting)))

    pen.rectangle((0, top, size - 1, top + size), _PANEL)
    pen.rectangle((0, top + size, size - 1, shape[1]), "#e4e7ea")
    pen.polygon((size * _strip(explanation) + (0, top + size)).ravel().tolist(), _MARK)
    write(f"{shorten(explanation.label)}, not {shorten(explanation.against)}", 0, 5, 17, _INK)
    pen.ellipse((8, 30, 20, 42), _MARK)
    write(", ".join(map(shorten, deciding_joints(explanation))) or "no single joint", 18, 29, 12, _FAINT)
    for row, side in enumerate(("left", "right") if explanation.clip.require_layout().pairs else ()):
        pen.line((8, top + 14 + 16 * row, 24, top + 14 + 16 * row), SIDE_COLOURS[side], width=4)
        write(side, 22, top + 6 + 16 * row, 12, _FAINT)
    if example:
        pen.rectangle((size + 4, top, 2 * size, top + size), _PANEL)
        write("nearest training example", size, 5, 17, _INK)
        write(shorten(example.name), size, 29, 12, _FAINT)
    return image
