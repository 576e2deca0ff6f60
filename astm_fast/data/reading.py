"""Reading one clip: a reader states what the file says, `detect` settles the rest, and here they meet."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from astm_fast.data.clip import Clip, NobodyError, at_origin, blank
from astm_fast.data.detect import Hints, Reading, arrange, check_people_axis, decide, misplaced_joint
from astm_fast.data.people import mend_swaps
from astm_fast.data.readers.arrays import from_array
from astm_fast.data.readers.errors import naming
from astm_fast.data.readers.raw_clip import RawClip, scatter_joints
from astm_fast.data.rows import at_rate, is_single_frame, lay_out
from astm_fast.layouts import Layout, LayoutLike, joint_key


def read_clip(
    path: str | os.PathLike[str],
    layout: LayoutLike | None = None,
    *,
    scored: bool | None = None,
    fps: float | None = None,
    format: str | None = None,
    reading: Reading | Mapping[str, Any] | None = None,
    default_layout: LayoutLike | None = None,
    default_scored: bool | None = None,
) -> Clip:
    """Read one `Clip` from a file, or from a folder with a file for each frame.

    Args:
        path: in any built-in or registered format.
        layout: what the file's joints are. Without it, the format or the joints' names decide, then
            `reading` or `default_layout` if it fits, then the number of joints. If none does, the clip's
            layout is None.
        scored: whether the last channel is a confidence, where the file does not say. Without it the values
            decide, and where they could be either, `reading` or `default_scored` does.
        fps: the rate of the frames that the file numbers. It replaces the file's time stamps.
        format: the file's format, such as "csv" or "movenet". Without it, its name and its content decide.
        reading: the decisions that were made for a data set, as its store and its runs keep them.

    Raises:
        ValueError: the file cannot be read, or it leaves open something that an option has to say. The
            message names the file and the cause.

    Example:
        >>> clip = read_clip("squats.npy")
        >>> clip.points.shape, clip.layout.name
        ((1, 220, 17, 2), 'coco17')
    """
    hints = Hints.of(layout, scored, default_layout, default_scored, reading, fps, format)
    return read_path(Path(path), hints, frame_allowed=True)


def read_path(path: Path, hints: Hints, frame_allowed: bool = False) -> Clip:
    with naming(path):
        raw = hints.read(path)
        if not frame_allowed and is_single_frame(raw):
            raise ValueError(
                "it holds a single frame and not a clip; give the folder of its video's frames, "
                "whose names must be numbered"
            )
        return make_clip(raw, path.stem if path.is_file() else path.name, hints)


def as_clip(
    source: Any,
    layout: LayoutLike | None = None,
    *,
    scored: bool | None = None,
    fps: float | None = None,
    format: str | None = None,
    reading: Reading | Mapping[str, Any] | None = None,
    default_layout: LayoutLike | None = None,
    default_scored: bool | None = None,
) -> Clip:
    """A clip from a path, a `Clip`, or points (T, V, C) or (M, T, V, C), with the options of `read_clip`.

    The points are copied, and zeros, sentinels and zero confidences become NaN. A `Clip` is taken as it
    is, and only gains a layout if it has none. A file of a single frame is refused.

    Example:
        >>> points = np.load("squats.npy")
        >>> points[0, 3] = 0  # a joint that the estimator missed
        >>> as_clip(points, layout="coco17").points[0, 0, 3].tolist()
        [nan, nan]
    """
    if isinstance(source, Clip) and source.layout is not None:
        return source
    hints = Hints.of(layout, scored, default_layout, default_scored, reading, fps, format)
    if isinstance(source, str | os.PathLike):
        return read_path(Path(source), hints)
    if not isinstance(source, Clip):
        if format:
            raise ValueError("a format is for files; the channels of points in memory start with x and y")
        return make_clip(replace(from_array(source), in_memory=True), "", hints)
    raw = RawClip(np.asarray(source.points), source.scored, source.joints, bare=np.ndim(source.points) != 4)
    laid_out = make_clip(raw, source.name, hints)
    return replace(source, points=laid_out.points, layout=laid_out.layout, scored=laid_out.scored)


def make_clip(raw: RawClip, name: str, hints: Hints) -> Clip:
    """What a file states as a clip, with NaN for all that it marks as missing."""
    return apply_reading(raw, decide([raw], hints), name, hints)


def apply_reading(raw: RawClip, reading: Reading, name: str, hints: Hints) -> Clip:
    """As `make_clip`, with the decisions already made."""
    raw = arrange(raw, reading, hints)
    with np.errstate(over="ignore"):
        points = np.array(raw.points if raw.rows is None else raw.points[None], np.float32, order="C")
    _check_finite(points, raw)
    points, scored = _settle_confidence(points, reading)
    points, layout = _fit_joints(points, raw, reading.layout)
    dims = points.shape[-1] - scored

    zero = at_origin(points, dims)
    if raw.centred and not scored:
        zero &= zero.all(axis=-1, keepdims=True)
    elif layout is not None and zero.any():
        _spare_origin_joint(zero, points[..., :dims], layout)
    if blank(points, zero, scored).all():
        raise NobodyError(f"{NobodyError()} with a confidence above 0") if scored else NobodyError

    facts: dict[str, Any] = {"points": points} | raw.facts
    if raw.untracked:
        facts["points"] = mend_swaps(points, dims)
    if raw.rows is not None:
        facts |= lay_out(points[0], dims, raw, reading.time_unit)
        if raw.scored is None:  # bare lists may be an array with its first two axes the other way round
            check_people_axis(facts["points"].shape, "in JSON, the outer list holds the frames")
    if hints.fps:
        facts |= at_rate(hints.fps, facts.get("frame_numbers"), facts["points"].shape[1])
    names = tuple(raw.joints) if raw.joints and layout is None else None
    return Clip(layout=layout, scored=scored, name=name, label=raw.label, joints=names, **facts)


def _check_finite(points: np.ndarray, raw: RawClip) -> None:
    if not np.isinf(points).any():
        return
    _, row, joint, _ = np.argwhere(np.isinf(points))[0]
    if raw.rows and raw.rows.lines:
        raise ValueError(f"line {raw.rows.lines[row]}: joint {joint} is infinite")
    raise ValueError(f"frame {raw.rows.entries[row] if raw.rows else row}, joint {joint} is infinite")


def _settle_confidence(points: np.ndarray, reading: Reading) -> tuple[np.ndarray, bool]:
    """Drop a confidence that says nothing, and believe the joints that the estimator does not rate."""
    if len(reading.unrated) == points.shape[2] or (points.shape[3] == 4 and not reading.scored):
        return np.ascontiguousarray(points[..., :-1]), False
    if reading.unrated:
        points[:, :, reading.unrated, -1] = 1
    return points, bool(reading.scored)


def _fit_joints(points: np.ndarray, raw: RawClip, layout: Layout | None) -> tuple[np.ndarray, Layout | None]:
    """Put named joints in the order of `layout`, or check that unnamed ones fit it."""
    if layout is None or layout is raw.layout:
        return points, layout
    count, keys = points.shape[2], [joint_key(name) for name in raw.joints or ()]
    wanted = layout.joint_keys if keys else []
    if keys and set(wanted) <= set(keys):
        return (points if wanted == keys else points.take([keys.index(k) for k in wanted], axis=2)), layout
    if keys and raw.partial and set(keys) <= set(wanted):
        return scatter_joints(points, [wanted.index(key) for key in keys], len(wanted)), layout
    if count != layout.num_joints:
        raise ValueError(f"it has {count} joints, but layout {layout.name} has {layout.num_joints}")
    if raw.joints and not layout.named:
        return points, replace(layout, joints=tuple(raw.joints))
    if (i := misplaced_joint(keys, wanted)) is not None:
        raise ValueError(
            f"its joint {i} is {keys[i]}, but in layout {layout.name} that is {layout.joints[i]}"
        )
    return points, layout


def _spare_origin_joint(zero: np.ndarray, coordinates: np.ndarray, layout: Layout) -> None:
    """In points that are already centred, one torso joint is always 0 and others are negative. Keep it."""
    always = (zero | np.isnan(coordinates[..., 0])).all(axis=1)
    surrounded = (coordinates < 0).any(axis=(2, 3))
    for first, second in {layout.hip, layout.centre, layout.neck}:
        if first == second:
            zero[:, :, first] &= ~(always[:, first, None] & surrounded)
