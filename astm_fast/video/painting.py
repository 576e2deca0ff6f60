"""Drawing a clip's skeletons and labels on its pictures."""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from astm_fast.data import Clip
from astm_fast.layouts import Layout, joint_key, named_parts
from astm_fast.video.extra import require

# One a person, from Okabe and Ito's colours, which colour-blind people can tell apart.
COLOURS = ("#56b4e9", "#e69f00", "#009e73", "#f0e442", "#cc79a7", "#d55e00")
# Judgements: a line's width and a letter's height as shares of the picture's shorter side, and in pixels.
_LINE_SHARE, _THINNEST_LINE, _FONT_SHARE, _SMALLEST_FONT = 1 / 180, 2, 1 / 22, 12
_ASCII = "".join(map(chr, range(32, 127)))
_FONT_FOLDERS = ["/usr/share/fonts", "/usr/local/share/fonts", "~/.local/share/fonts", "~/.fonts"]
_FONT_FOLDERS += ["/System/Library/Fonts", "/Library/Fonts", "~/Library/Fonts", "C:/Windows/Fonts"]


class Painter:
    """Draws the captions of `write_overlay`, and the joints that are confident enough for a model to use."""

    def __init__(self, clip: Clip, captions: Sequence[Any]) -> None:
        assert clip.picture and clip.fps
        self.fps, self.captions = clip.fps, captions
        self.points = np.where(clip.believed()[..., None], clip.points[..., :2], np.nan)
        self.bones = _bones(clip.require_layout())
        self.width = max(round(min(clip.picture) * _LINE_SHARE), _THINNEST_LINE)
        self.font_size = max(round(min(clip.picture) * _FONT_SHARE), _SMALLEST_FONT)
        labels = dict.fromkeys(caption.label for caption in captions)
        self.fonts = _choose_fonts(set(_ASCII).union(*labels), self.font_size)
        for label in labels:
            if set(label) - self.fonts.keys():
                problem = f"no installed font has the characters of {label!r}, so the overlay spells them out"
                warnings.warn(f"{problem}; install a font for its script, such as Noto's", stacklevel=1)

    def paint(self, picture: np.ndarray, number: int, seconds: float) -> np.ndarray:
        """`picture` is the video's frame `number`, which is shown `seconds` after its first."""
        image = require("PIL.Image").fromarray(picture)
        draw = require("PIL.ImageDraw").Draw(image)
        poses = self.points[:, min(round(seconds * self.fps), self.points.shape[1] - 1)]
        for person, pose in enumerate(poses):
            for bone in pose[self.bones]:
                if not np.isnan(bone).any():
                    draw.line(bone.flatten().tolist(), COLOURS[person % len(COLOURS)], self.width)
            for joint in pose[~np.isnan(pose[:, 0])]:
                draw.ellipse([*(joint - self.width), *(joint + self.width)], "white")
        free: dict[int | None, float] = {}  # the row at which each person's next caption goes
        for caption in self.captions:
            person = caption.person
            if not caption.start <= number < caption.end:
                continue
            if person is not None and np.isnan(poses[person]).all():
                continue
            share = "" if np.isnan(caption.confidence) else f" {caption.confidence:.0%}"
            text = "".join(char if char in self.fonts else ascii(char)[1:-1] for char in caption.label)
            runs = [("".join(chars), font) for font, chars in groupby(text + share, self.fonts.__getitem__)]
            margin = self.font_size // 3
            starts = np.cumsum([margin, *(font.getlength(run) for run, font in runs)])
            box = np.array([starts[-1] + margin, self.font_size + 2 * margin])
            corner = (0, 0) if person is None else np.nanmin(poses[person], 0) - (0, box[1] + self.font_size)
            left, top = np.maximum(np.minimum(corner, image.size - box), 0)
            top = free.get(person, top)
            free[person] = top + box[1]
            colour = "white" if person is None else COLOURS[person % len(COLOURS)]
            draw.rectangle((left, top, left + box[0], top + box[1]), colour)
            for start, (run, font) in zip(starts, runs, strict=False):
                draw.text((left + start, top + self.font_size + margin // 2), run, "black", font, "ls")
        return np.asarray(image)


def _choose_fonts(characters: set[str], size: int) -> dict[str, Any]:
    """For each character, the first installed font that has it. Pillow's own, for ASCII, comes last."""
    pillow, matplotlib = require("PIL.ImageFont"), find_spec("matplotlib")
    folders = [*((matplotlib and matplotlib.submodule_search_locations) or ()), *_FONT_FOLDERS]
    files = [file for folder in folders for file in Path(folder).expanduser().rglob("*.[to]t[fc]")]
    fonts: dict[str, Any] = {}
    # A family's plainest face has the shortest name. LastResort has a placeholder for every character.
    for file in sorted(files, key=lambda file: ("Sans" not in file.name, len(file.name), file.name)):
        if (wanted := characters - fonts.keys()) and "LastResort" not in file.name:
            with suppress(OSError):  # a damaged font, or one of fixed sizes
                # No font has U+FFFF, so it gives the placeholder. Shaping would add a circle to an accent's.
                mask = pillow.truetype(str(file), size, layout_engine=pillow.Layout.BASIC).getmask
                found = [char for char in wanted if bytes(mask(char)) != bytes(mask("\uffff"))]
                fonts |= dict.fromkeys(found, pillow.truetype(str(file), size))
    return dict.fromkeys(_ASCII, pillow.load_default(size)) | fonts


def _bones(layout: Layout) -> np.ndarray:
    """The joints (bones, 2) to join. Shoulders that hang from the nose are joined to each other instead."""
    mesh = set(named_parts(layout).get("face", ()))
    bones = [(parent, joint) for joint, parent in enumerate(layout.parents) if joint not in mesh]
    keys = [joint_key(name) for name in layout.joints]
    bones = [(a, b) for a, b in bones if not (keys[a] == "nose" and keys[b].endswith("shoulder"))]
    spans = [layout.neck, layout.hip] if layout.neck != layout.hip else []
    return np.array(bones + spans)
