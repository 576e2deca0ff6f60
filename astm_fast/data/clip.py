"""A `Clip`, and the one place where what a file holds becomes one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from astm_fast.data.limits import check_shape
from astm_fast.data.missing import LEAST_CONFIDENCE, is_sentinel, rate_confidence
from astm_fast.layouts import LAYOUTS, Layout, LayoutLike, get_layout, is_mediapipe, map_joints


class NobodyError(ValueError):
    """A well-formed clip that shows no one."""

    def __init__(self, message: str = "nobody is in it: no joint is present in any frame") -> None:
        super().__init__(message)


TOO_DOUBTFUL = f"no joint has a confidence of {LEAST_CONFIDENCE} or more"
# Ends the message for a file that we cannot read, or could read in several ways.
HOW_TO_CONVERT = """
Python turns any array into a clip; save one for each file, and give those instead:
    from astm_fast.data import as_clip, save_clip
    # points: ([people,] frames, joints, channels). Move axes with transpose, as reshape would mix them up.
    # channels: x, y[, z][, confidence], in that order. `scored` says that there is a confidence.
    save_clip("clip.npz", as_clip(points, layout="coco17", scored=True))"""


@dataclass(frozen=True, eq=False)
class Clip:
    """The people in one clip or recording. Frames are evenly spaced, so a dropped one is empty.

    `read_clip` and `as_clip` make one, and check it. What a file does not state is None.

    Args:
        points: float32 (M, T, V, C), with NaN for a missing joint.
        layout: the skeleton of the V joints.
        scored: whether a confidence follows the two or three coordinates. `dims` counts those.
        name, label: what the clip is called, and its class.
        frame_numbers: int64 (T,), the file's own number of each frame.
        times: float64 (T,), each frame's time in seconds.
        fps: how many of these frames there are in a second.
        person_ids: (M, T) of str, the file's id of whoever is in a slot, or "". Ids that never appear
            together may share a slot.
        frame_labels: (M, T) of str, the label of each row of a table, or "".
        picture: its width and height in pixels.
        estimator: the pose estimator that found the points.
        joints: the file's names for the joints, if they fit no layout.
        inserted_frames: the empty frames that stand where the time stamps of unnumbered rows skip some.

    Methods:
        frame_number(frame): the file's number of a frame. `frame_index` is the reverse.
        seconds(frame): when a frame starts, or None if the rate is unknown.
        person(person_id): the same frames with only the person who has this id in the file.
        to_layout(layout): the same clip on another skeleton, as by `map_joints`.

    Example:
        >>> from astm_fast.layouts import get_layout
        >>> clip = Clip(np.load("wave.npy")[None], get_layout("kinect20"), label="wave", fps=30)
        >>> clip.dims, clip.seconds(15)
        (3, 0.5)
    """

    points: np.ndarray
    layout: Layout | None = None
    scored: bool = False
    name: str = ""
    label: str | None = None
    frame_numbers: np.ndarray | None = None
    times: np.ndarray | None = None
    fps: float | None = None
    person_ids: np.ndarray | None = None
    frame_labels: np.ndarray | None = None
    picture: tuple[int, int] | None = None
    estimator: str | None = None
    joints: tuple[str, ...] | None = None
    inserted_frames: int = 0

    @property
    def dims(self) -> int:
        return int(self.points.shape[-1] - self.scored)

    def frame_number(self, frame: Any) -> Any:
        """The file's number of a frame, or of an array of them. Frame T is the first after the end."""
        numbers = self._frame_edges[frame]
        return numbers if numbers.ndim else int(numbers)

    def frame_index(self, number: Any) -> Any:
        """The first frame, from 0 to T, whose number in the file is at least `number`."""
        frames = np.searchsorted(self._frame_edges[:-1], number)
        return frames if frames.ndim else int(frames)

    def seconds(self, frame: Any) -> Any:
        """When a frame starts, or an array of them, or None if the rate is unknown. Frame T is the end."""
        if self.fps is None:
            return None
        if self.times is None:
            return frame / self.fps
        last = np.minimum(frame, len(self.times) - 1)
        seconds = self.times[last] + (frame - last) / self.fps
        return seconds if seconds.ndim else float(seconds)

    @cached_property
    def _frame_edges(self) -> np.ndarray:
        numbers = self.frame_numbers
        if numbers is None:
            return np.arange(self.points.shape[1] + 1)
        step = round(np.median(np.diff(numbers))) if len(numbers) > 1 else 1
        return np.append(numbers, numbers[-1] + max(step, 1))

    def person_id(self, slot: int, frame: int = 0) -> str | None:
        """The file's id of whoever is in `slot` nearest to `frame`."""
        if self.person_ids is None:
            return None
        ids = self.person_ids[slot]
        if frame < len(ids) and ids[frame]:
            return str(ids[frame])
        named = np.flatnonzero(ids != "")
        return str(ids[named[np.abs(named - frame).argmin()]]) if len(named) else None

    def person(self, person_id: str) -> Clip:
        """The same frames with only the person who has this id in the file."""
        if self.person_ids is None or not (self.person_ids == person_id).any():
            raise ValueError(f"nobody in it has the id {person_id!r}")
        theirs = self.person_ids == person_id
        places = theirs.argmax(axis=0), np.arange(theirs.shape[1])
        seen = theirs.any(axis=0)[None]
        return replace(
            self,
            points=np.where(seen[..., None, None], self.points[places], np.nan),
            person_ids=np.where(seen, self.person_ids[places], ""),
            frame_labels=None if self.frame_labels is None else np.where(seen, self.frame_labels[places], ""),
        )

    def take_people(self, slots: Sequence[int] | np.ndarray) -> Clip:
        """Only these slots, in this order."""
        chosen = np.asarray(slots, np.int64)
        ids, labels = (
            None if names is None else names[chosen] for names in (self.person_ids, self.frame_labels)
        )
        return replace(self, points=self.points[chosen], person_ids=ids, frame_labels=labels)

    def believed(self) -> np.ndarray:
        """The joints (M, T, V) that are present, with a confidence that is not very low."""
        present = ~np.isnan(self.points[..., 0])
        return present & rate_confidence(self.points[None, ..., -1])[1][0] if self.scored else present

    def require_layout(self) -> Layout:
        """The clip's layout, or an error that says how to name one."""
        if self.layout is not None:
            return self.layout
        joints = self.points.shape[2]
        fitting = [layout.name for layout in LAYOUTS.values() if layout.num_joints == joints]
        if fitting:
            choices = fitting if len(fitting) > 1 else [*fitting, "a skeleton that needs a file of `parents`"]
            raise ValueError(f"{joints} joints could be {' or '.join(choices)}; say which with --layout")
        raise ValueError(
            f"its {joints} joints fit no built-in layout; give --layout a file that lists their `parents`"
        )

    def to_layout(self, layout: LayoutLike) -> Clip:
        """The same clip on another skeleton, whose joints must be here by name, or be midpoints of some."""
        target = get_layout(layout)
        if self.layout is target:
            return self
        joints = self.points.shape[2]
        if self.layout == target or (self.layout is None and joints == target.num_joints):
            return replace(self, layout=target)
        try:
            source = self.require_layout()
        except ValueError as error:
            raise ValueError(
                f"cannot map it to {target.name} ({target.num_joints} joints): {error}"
            ) from None
        return replace(self, points=map_joints(self.points, source, target, self.scored), layout=target)

    def to_form(self, layout: Layout, dims: int, scored: bool) -> Clip:
        """The clip as a model takes it: `to_layout`, with a confidence dropped or supplied.

        A joint of very low confidence goes with its confidence. Depth can go only if x and y are a
        picture's, as MediaPipe's are.
        """
        clip = self.to_layout(layout)
        if (self.dims, self.scored) == (dims, scored):
            return clip
        if self.dims != dims and not (self.dims == 3 and self.layout and is_mediapipe(self.layout)):
            problem = f"it has {self.dims}D points, but the model takes {dims}D points"
            if self.points.shape[3] == 3:
                problem += "; --scored or --no-scored says what a third channel is"
            raise ValueError(problem)
        points = clip.points[..., :dims]
        if scored:
            score = (
                clip.points[..., -1:]
                if self.scored
                else np.where(np.isnan(points[..., :1]), points[..., :1], 1)
            )
            points = np.concatenate([points, score], axis=-1)
        elif self.scored:
            points = np.where(clip.believed()[..., None], points, np.nan)
        return replace(clip, points=points, scored=scored)


def check_points_shape(shape: Sequence[int]) -> None:
    if shape[-1] not in (2, 3, 4):
        raise ValueError(
            f"the last axis has {shape[-1]} values; it should hold x, y, and perhaps z and a confidence."
            + HOW_TO_CONVERT
        )
    if 0 in shape:
        raise NobodyError
    check_shape(shape)


def mark_missing(points: np.ndarray, scored: bool) -> np.ndarray:
    """Turn the joints (..., C) that bear any mark of being missing into NaN, in place."""
    blank(points, at_origin(points, points.shape[-1] - scored), scored)
    return points


def at_origin(points: np.ndarray, dims: int) -> np.ndarray:
    zero = points[..., 0] == 0
    for axis in range(1, dims):
        zero &= points[..., axis] == 0
    return zero


def blank(points: np.ndarray, missing: np.ndarray, scored: bool) -> np.ndarray:
    """Turn the `missing` joints, and all others with a mark, into NaN in place, and return which they are."""
    missing |= is_sentinel([points[..., axis] for axis in range(points.shape[-1] - scored)])
    for channel in range(points.shape[-1]):
        missing |= np.isnan(points[..., channel])
    if scored:
        missing |= points[..., -1] <= 0
    points[missing] = np.nan
    return missing
