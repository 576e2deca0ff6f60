"""A `Clip`, and the one place where what a file holds becomes one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from astm_fast.data.limits import check_shape
from astm_fast.data.missing import LEAST_CONFIDENCE, is_sentinel, rate_confidence
from astm_fast.data.third_channel import looks_scored
from astm_fast.layouts import LAYOUTS, Layout, LayoutLike, get_layout, joint_key


class NobodyError(ValueError):
    """A well-formed clip that shows no one."""

    def __init__(self, message: str = "nobody is in it: no joint is present in any frame") -> None:
        super().__init__(message)


TOO_DOUBTFUL = f"no joint has a confidence of {LEAST_CONFIDENCE} or more"


@dataclass(frozen=True, eq=False)
class Clip:
    """One recording. `points` is float32 (people, frames, joints, channels), and NaN marks a missing joint.

    The channels are two or three coordinates and, when `scored`, a confidence. Frames are evenly spaced, so
    a dropped one is empty. The attributes below are None where the file does not give them.

    Attributes:
        frame_numbers: int64 (T,), the file's own number of each frame.
        times: float64 (T,), each frame's time in seconds.
        fps: how many of these frames there are in a second.
        person_ids: (M, T) of str, the file's id of whoever is in a slot, or "". Ids that never appear
            together may share a slot.
        frame_labels: (M, T) of str, the label of each row of a table, or "".
        picture: its width and height in pixels.
        estimator: the pose estimator that found the points.
    """

    points: np.ndarray
    layout: Layout | None = None
    scored: bool = False
    name: str = ""
    label: str | None = None
    first_frame: int = 0
    frame_step: int = 1
    frame_numbers: np.ndarray | None = None
    times: np.ndarray | None = None
    fps: float | None = None
    person_ids: np.ndarray | None = None
    frame_labels: np.ndarray | None = None
    picture: tuple[int, int] | None = None
    estimator: str | None = None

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
            return self.first_frame + self.frame_step * np.arange(self.points.shape[1] + 1)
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
        ids, labels = (None if it is None else it[chosen] for it in (self.person_ids, self.frame_labels))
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
        """The same clip on another skeleton, whose joints must all be here under the same names."""
        target = get_layout(layout)
        if self.layout == target:
            return self
        joints = self.points.shape[2]
        if self.layout is None and joints == target.num_joints:
            return replace(self, layout=target)
        try:
            source = self.require_layout()
        except ValueError as error:
            raise ValueError(
                f"cannot map it to {target.name} ({target.num_joints} joints): {error}"
            ) from None
        return replace(self, points=self.points[:, :, target.indices_in(source)], layout=target)

    def to_form(self, layout: Layout, dims: int, scored: bool) -> Clip:
        """The clip as a model takes it: `to_layout`, with a confidence dropped or supplied.

        A joint of very low confidence goes with its confidence. Depth can go only if x and y are a
        picture's, as MediaPipe's are.
        """
        clip = self.to_layout(layout)
        if (self.dims, self.scored) == (dims, scored):
            return clip
        if self.dims != dims and not (self.dims == 3 and self.layout == LAYOUTS["mediapipe33"]):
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


@dataclass(frozen=True)
class Hints:
    """What the caller knows and a file may not say. A default serves only where the file leaves it open."""

    layout: Layout | None = None
    scored: bool | None = None
    default_layout: Layout | None = None
    default_scored: bool | None = None

    @classmethod
    def of(
        cls,
        layout: LayoutLike | None,
        scored: bool | None,
        default: LayoutLike | None,
        default_scored: bool | None,
    ) -> Hints:
        given, fallback = (None if it is None else get_layout(it) for it in (layout, default))
        return cls(given, scored, fallback, default_scored)

    def is_scored(self, points: np.ndarray, layout: Layout | None, stated: bool | None) -> bool:
        """Whether the last channel of `points` is a confidence, given what their file has `stated`."""
        scored = self.scored if stated is None else stated
        if scored is not None and points.shape[-1] == 3:
            return scored
        is_default = self.default_layout is not None and self.default_layout.num_joints == points.shape[-2]
        return looks_scored(points, layout, self.default_scored if is_default else None)


@dataclass
class Recording:
    """Points (M, T, V, C) as a reader found them, with whatever the format says about them."""

    points: np.ndarray
    scored: bool | None = None
    joints: Sequence[str] | None = None
    label: str | None = None
    first_frame: int = 0
    frame_step: int = 1
    # Some data sets are centred on a joint, so that only a whole body of zeros is missing.
    centred: bool = False

    def to_clip(self, name: str, hints: Hints) -> Clip:
        check_points_shape(self.points.shape)
        with np.errstate(over="ignore"):
            points = np.array(self.points, np.float32, order="C")
        if np.isinf(points).any():
            _, frame, joint, _ = np.argwhere(np.isinf(points))[0]
            raise ValueError(f"frame {self.first_frame + frame * self.frame_step}, joint {joint} is infinite")
        points, layout = _choose_layout(points, self.joints, hints)
        scored = hints.is_scored(points, layout, self.scored)
        dims = points.shape[-1] - scored
        zero = _at_origin(points, dims)
        if self.centred:
            zero &= zero.all(axis=-1, keepdims=True)
        elif layout is not None and zero.any():
            _spare_origin_joint(zero, points[..., :dims], layout)
        if _blank(points, zero, scored).all():
            raise NobodyError(f"{NobodyError()} with a confidence above 0") if scored else NobodyError
        return Clip(points, layout, scored, name, self.label, self.first_frame, self.frame_step)


def check_points_shape(shape: Sequence[int]) -> None:
    if shape[-1] not in (2, 3, 4):
        raise ValueError(
            f"the last axis has {shape[-1]} values; it should hold x, y, and perhaps z and a confidence"
        )
    if 0 in shape:
        raise NobodyError
    check_shape(shape)


def mark_missing(points: np.ndarray, scored: bool) -> np.ndarray:
    """Turn the joints (..., C) that bear any mark of being missing into NaN, in place."""
    _blank(points, _at_origin(points, points.shape[-1] - scored), scored)
    return points


def _at_origin(points: np.ndarray, dims: int) -> np.ndarray:
    zero = points[..., 0] == 0
    for axis in range(1, dims):
        zero &= points[..., axis] == 0
    return zero


def _blank(points: np.ndarray, missing: np.ndarray, scored: bool) -> np.ndarray:
    missing |= is_sentinel([points[..., axis] for axis in range(points.shape[-1] - scored)])
    for channel in range(points.shape[-1]):
        missing |= np.isnan(points[..., channel])
    if scored:
        missing |= points[..., -1] <= 0
    points[missing] = np.nan
    return missing


def _spare_origin_joint(zero: np.ndarray, coordinates: np.ndarray, layout: Layout) -> None:
    """In points that are already centred, one torso joint is always 0 and others are negative. Keep it."""
    always = (zero | np.isnan(coordinates[..., 0])).all(axis=1)
    surrounded = (coordinates < 0).any(axis=(2, 3))
    for first, second in {layout.hip, layout.centre, layout.neck}:
        if first == second:
            zero[:, :, first] &= ~(always[:, first, None] & surrounded)


def _choose_layout(
    points: np.ndarray, names: Sequence[str] | None, hints: Hints
) -> tuple[np.ndarray, Layout | None]:
    """Choose the layout, and put named joints in its order."""
    count = points.shape[2]
    keys = [joint_key(name) for name in names or ()]
    layout = hints.layout or _recognise(points, keys, hints.default_layout)
    if layout is None:
        return points, None
    wanted = _keys(layout) if keys else []
    if keys and set(wanted) <= set(keys):
        return (points if wanted == keys else points.take([keys.index(k) for k in wanted], axis=2)), layout
    if count != layout.num_joints:
        raise ValueError(f"it has {count} joints, but layout {layout.name} has {layout.num_joints}")
    if names and not layout.named:
        return points, replace(layout, joints=tuple(names))
    if (i := _misplaced(keys, wanted)) is not None:
        raise ValueError(
            f"its joint {i} is {keys[i]}, but in layout {layout.name} that is {layout.joints[i]}"
        )
    return points, layout


def _recognise(points: np.ndarray, keys: list[str], default: Layout | None) -> Layout | None:
    count = points.shape[2]
    fitting = [layout for layout in LAYOUTS.values() if layout.num_joints == count]
    if keys:
        for layout in fitting:
            if set(_keys(layout)) == set(keys):
                return layout
        fitting = [it for it in fitting if set(_keys(it)) & set(keys) and _misplaced(keys, _keys(it)) is None]
    if default and (default.num_joints == count or (keys and set(_keys(default)) <= set(keys))):
        return default
    # 15 joints come in many orders (KARD, CAD-60, SBU, JHMDB), and Smarthome's own files name theirs.
    if len(fitting) != 1 or count == 15 or (count == 17 and _starts_with_pelvis(points)):
        return None
    return fitting[0]


def _starts_with_pelvis(points: np.ndarray) -> bool:
    """Human3.6M's 17 joints, which 3D lifters give: 0 is midway between hips 1 and 4, and 2 is a knee."""
    pelvis, hip, knee, _, other_hip = np.moveaxis(points[:, :, :5, :2], 2, 0)
    offset, thigh, width = (
        np.nansum(np.linalg.norm(gap, axis=-1))
        for gap in (pelvis - (hip + other_hip) / 2, knee - hip, other_hip - hip)
    )
    return bool(offset < width / 8 and thigh > width)


def _keys(layout: Layout) -> list[str]:
    return [joint_key(name) for name in layout.joints]


def _misplaced(keys: list[str], wanted: list[str]) -> int | None:
    return next((i for i, key in enumerate(keys) if key != wanted[i] and key in wanted), None)
