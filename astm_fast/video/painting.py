"""Drawing a clip's skeletons and labels on its pictures."""

from collections.abc import Sequence
from importlib import resources
from typing import Any, Protocol

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from astm_fast.data import Clip
from astm_fast.layouts import Layout, joint_key, named_parts

# One a person, from Okabe and Ito's colours, which colour-blind people can tell apart.
COLOURS = ("#56b4e9", "#e69f00", "#009e73", "#f0e442", "#cc79a7", "#d55e00")
# Pillow's own font has few letters beyond ASCII.
_FONT = "mpl-data/fonts/ttf/DejaVuSans.ttf"


class Caption(Protocol):
    """A label for the video's frames from `start` up to, but without, `end`, such as a `Segment`."""

    @property
    def start(self) -> int: ...
    @property
    def end(self) -> int: ...
    @property
    def label(self) -> str: ...
    @property
    def confidence(self) -> float: ...
    @property
    def person(self) -> Any:
        """An index among the clip's people, or None for all of them."""


class Painter:
    """Draws only the joints whose confidence is high enough for a model to use them."""

    def __init__(self, clip: Clip, captions: Sequence[Caption]) -> None:
        assert clip.picture and clip.fps
        self.fps, self.captions = clip.fps, captions
        self.points = np.where(clip.believed()[..., None], clip.points[..., :2], np.nan)
        self.bones = _bones(clip.require_layout())
        self.width = max(round(min(clip.picture) / 180), 2)
        font = str(resources.files("matplotlib") / _FONT)
        self.font = ImageFont.truetype(font, max(min(clip.picture) // 22, 12))

    def paint(self, picture: np.ndarray, number: int, seconds: float) -> Image.Image:
        """`picture` is the video's frame `number`, which is shown `seconds` after its first."""
        image = Image.fromarray(picture)
        draw = ImageDraw.Draw(image)
        poses = self.points[:, min(round(seconds * self.fps), self.points.shape[1] - 1)]
        for person, pose in enumerate(poses):
            self._skeleton(draw, pose, COLOURS[person % len(COLOURS)])
        now = [caption for caption in self.captions if caption.start <= number < caption.end]
        for person in dict.fromkeys(caption.person for caption in now):
            text = "\n".join(f"{it.label} {it.confidence:.0%}" for it in now if it.person == person)
            if person is None:
                self._label(draw, image.size, text, (0, 0), "white")
            elif not np.isnan(poses[person]).all():
                corner = np.nanmin(poses[person], axis=0) - (0, 3 * self.font.size)
                self._label(draw, image.size, text, tuple(corner), COLOURS[person % len(COLOURS)])
        return image

    def _skeleton(self, draw: ImageDraw.ImageDraw, pose: np.ndarray, colour: str) -> None:
        for bone in pose[self.bones]:
            if not np.isnan(bone).any():
                draw.line(bone.flatten().tolist(), colour, self.width)
        radius = 0.75 * self.width
        for x, y in pose[~np.isnan(pose[:, 0])].tolist():
            draw.ellipse((x - radius, y - radius, x + radius, y + radius), "white")

    def _label(
        self,
        draw: ImageDraw.ImageDraw,
        size: tuple[int, int],
        text: str,
        corner: Sequence[float],
        colour: str,
    ) -> None:
        """Black on `colour`, as near to `corner` as the picture allows."""
        margin = self.width * 2
        _, _, width, height = draw.multiline_textbbox((0, 0), text, self.font)
        box = np.array([width, height]) + 2 * margin
        left, top = np.maximum(np.minimum(corner, size - box), 0)
        draw.rectangle((left, top, left + box[0], top + box[1]), colour)
        draw.multiline_text((left + margin, top + margin), text, "black", self.font)


def _bones(layout: Layout) -> np.ndarray:
    """The joints (bones, 2) to join. Shoulders that hang from the nose are joined to each other instead."""
    mesh = set(named_parts(layout).get("face", ()))
    bones = [(parent, joint) for joint, parent in enumerate(layout.parents) if joint not in mesh]
    keys = [joint_key(name) for name in layout.joints]
    bones = [(a, b) for a, b in bones if not (keys[a] == "nose" and keys[b].endswith("shoulder"))]
    spans = [layout.neck, layout.hip] if layout.neck != layout.hip else []
    return np.array(bones + spans)
