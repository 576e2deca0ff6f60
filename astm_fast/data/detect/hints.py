"""What is known before a file is read: earlier decisions, and the word of the user or the model."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import numpy as np

from astm_fast.data.readers import read_raw
from astm_fast.data.readers.raw_clip import RawClip
from astm_fast.layouts import Layout, LayoutLike, get_layout

# A guess looks at no more than this many frames of a clip, only to bound its time.
MOST_FRAMES = 2000
# MediaPipe Holistic's rows, where only the joints of the pose, which come first, have a visibility.
POSE_JOINTS, HAND_JOINTS = 33, 21
HOLISTIC_ROWS = {3 * joints + POSE_JOINTS: joints for joints in (75, 501, 543, 553)}
# The reasons of decisions that were no guess.
STATED, TOLD = "the files say so", "as given"


class AmbiguousError(ValueError):
    """The data could be read in several ways, and the user has to say which."""


@dataclass(frozen=True)
class Reading:
    """How a data set's files are read. None means that the question did not come up, or has no answer.

    Attributes:
        axes: the order of a bare array's four axes.
        first_joint: the number of the first joint, where files number theirs.
        joints, channels: how many the files have.
        layout: their skeleton, before any part of it is chosen.
        scored: whether the last channel is a confidence.
        unrated: joints whose confidence is always 0 because the estimator gives none.
        time_unit: the seconds in a unit of the files' time stamps.
        estimator: the pose estimator that the files name.
        part: the joints that are kept, as `--joints` names them.
        format: the files' format, if the user named it.
        reasons: for each decision, what it rests on.
    """

    axes: str | None = None
    first_joint: int | None = None
    joints: int | None = None
    channels: int | None = None
    layout: Layout | None = None
    scored: bool | None = None
    unrated: tuple[int, ...] = ()
    time_unit: float | None = None
    estimator: str | None = None
    part: str | None = None
    format: str | None = None
    reasons: dict[str, str] = field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"layout": self.layout and self.layout.to_dict(), "unrated": list(self.unrated)}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Reading:
        known = {
            entry.name: stored[entry.name] for entry in fields(cls) if stored.get(entry.name) is not None
        }
        if "layout" in known:
            known["layout"] = get_layout(known["layout"])
        known["unrated"] = tuple(known.get("unrated", ()))
        return cls(**known)


@dataclass(frozen=True)
class Hints:
    """What the caller knows and a file may not say.

    `layout`, `scored`, `fps` and `format` are the user's word. `reading` holds earlier decisions, and the
    defaults describe a model; these serve only where a file leaves the choice open.
    """

    layout: Layout | None = None
    scored: bool | None = None
    default_layout: Layout | None = None
    default_scored: bool | None = None
    reading: Reading = field(default_factory=Reading)
    fps: float | None = None
    format: str | None = None

    @classmethod
    def of(
        cls,
        layout: LayoutLike | None,
        scored: bool | None,
        default: LayoutLike | None,
        default_scored: bool | None,
        reading: Reading | Mapping[str, Any] | None = None,
        fps: float | None = None,
        format: str | None = None,
    ) -> Hints:
        if fps is not None and not 0 < fps < np.inf:
            raise ValueError(f"fps must be above 0, not {fps!r}")
        given, fallback = (None if name is None else get_layout(name) for name in (layout, default))
        earlier = reading if isinstance(reading, Reading) else Reading.from_dict(reading or {})
        return cls(given, scored, fallback, default_scored, earlier, fps, format and format.lower())

    def read(self, path: Path) -> RawClip:
        """What the file states, in the format that was named now or for the run, or else in its own."""
        return read_raw(path, self.format, self.reading.format)

    def reading_for(self, poses: np.ndarray) -> Reading:
        """The earlier decisions, if they were made for poses (N, V, C) with as many joints and channels."""
        return self.reading if (self.reading.joints, self.reading.channels) == poses.shape[1:] else Reading()

    @property
    def expected(self) -> list[Layout]:
        """The layouts that a file is likely to have, the likeliest first."""
        return [layout for layout in (self.layout, self.reading.layout, self.default_layout) if layout]
