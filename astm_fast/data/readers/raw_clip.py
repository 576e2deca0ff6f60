"""What a reader returns: all that its file states, and nothing else."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from astm_fast.data.limits import MAX_JOINTS, MAX_VALUES, check_count
from astm_fast.data.readers.keys import LEAST_PRESENCE
from astm_fast.layouts import Layout

# Fewer values than this may rise by one by chance, without being the joints' numbers; a judgement.
FEWEST_COUNTED = 10


@dataclass
class Rows:
    """What a file says about each of its N poses. A frame with nobody is a pose of NaN.

    Attributes:
        entries: (N,) rising from 0. Poses of one entry of the file, such as a JSON line, are in one frame.
        numbers: (N,) frame numbers.
        stamps: times or the names of images, as they are written.
        time_unit: the seconds in a unit of `stamps`.
        ids: the people's ids, with "" for none.
        labels: classes, with "" for none.
        lines: a table's line of each pose. A table has each person once in a frame.
        merged: poses with one stamp are certainly in one frame.
        detections: entries are written as a detector writes the people of one picture.
    """

    entries: np.ndarray
    numbers: np.ndarray | None = None
    stamps: Sequence[Hashable] | None = None
    time_unit: float | None = None
    ids: Sequence[str] | None = None
    labels: Sequence[str] | None = None
    lines: Sequence[int] | None = None
    merged: bool = False
    detections: bool = False

    def take(self, rows: Sequence[int]) -> Rows:
        """These rows, in this order. One that is taken twice is two poses of one entry."""
        columns = {key: getattr(self, key) for key in ("stamps", "ids", "labels", "lines")}
        taken: dict[str, Any] = {
            key: cells and [cells[row] for row in rows] for key, cells in columns.items()
        }
        numbers = None if self.numbers is None else self.numbers[rows]
        return replace(self, entries=np.unique(rows, return_inverse=True)[1], numbers=numbers, **taken)


@dataclass
class RawClip:
    """Points as a file holds them. An attribute is None where the file does not say.

    Attributes:
        points: (M, T, V, C), or with `rows` (N, V, C) or flat (N, V * C).
        bare: the file does not even say that the axes are in that order.
        in_memory: it is a caller's array, for which that order is the documented one.
        scored: whether the last channel is a confidence.
        layout: the skeleton, where the file or its format names one.
        layout_in_3d: the skeleton, if the points turn out to be 3D.
        joints, joint_numbers: each joint's name, or its number in rising order. With both, the numbers may
            be mere names.
        partial: a joint that was never seen may be left out of those.
        markers: the names are markers' labels, so another name is another marker and no other spelling.
        centred: the points are centred on a joint, so that only a whole body of zeros is missing.
        untracked: nothing says that a person keeps their slot from frame to frame.
        single_frame: the format is one that keeps a file for each frame.
        source_fps: the rate of the video whose frames `rows.numbers` counts.
        facts: further attributes of the `Clip`.
    """

    points: np.ndarray
    scored: bool | None = None
    joints: Sequence[str] | None = None
    label: str | None = None
    rows: Rows | None = None
    bare: bool = False
    in_memory: bool = False
    layout: Layout | None = None
    layout_in_3d: Layout | None = None
    joint_numbers: Sequence[int] | None = None
    partial: bool = False
    markers: bool = False
    centred: bool = False
    untracked: bool = False
    single_frame: bool = False
    source_fps: float | None = None
    facts: dict[str, Any] = field(default_factory=dict)


class Frame(NamedTuple):
    """Poses (people, V, C) as one frame holds them. `scored` is None for bare lists of numbers."""

    poses: np.ndarray
    scored: bool | None = None
    joints: Sequence[str] | None = None
    joint_numbers: Sequence[int] | None = None
    ids: list[str] | None = None

    def to_raw(self) -> RawClip:
        """As a clip of one frame, with the people in their order."""
        points = self.poses[:, None]
        return RawClip(points, self.scored, self.joints, joint_numbers=self.joint_numbers, partial=True)


def scatter_joints(points: np.ndarray, places: Sequence[int] | np.ndarray, count: int) -> np.ndarray:
    """Points (..., V, C) at their `places` among `count` joints, the others of which are missing."""
    check_count(count, MAX_JOINTS, "joints")
    check_count(points.size / points.shape[-2] * count, MAX_VALUES, "values in one clip")
    spread = np.full((*points.shape[:-2], count, points.shape[-1]), np.nan, points.dtype)
    spread[..., places, :] = points
    return spread


def drop_absent(poses: np.ndarray, presence: np.ndarray, scored: bool) -> np.ndarray:
    """Blank, in place, the joints (..., C) that MediaPipe's `presence` (...) puts outside the picture.

    A presence of 0 is unset if all are 0, or if the visibility is unset too, as for hands and face.
    """
    is_set = (presence > 0) | ((poses[..., -1] > 0) & scored & (presence > 0).any())
    poses[is_set & (presence < LEAST_PRESENCE)] = np.nan
    return poses


def trust_unrated(poses: np.ndarray) -> np.ndarray:
    """Give a confidence of 1, in place, to joints (..., C) that have a place and a blank for their score."""
    poses[..., -1][np.isnan(poses[..., -1]) & ~np.isnan(poses[..., 0])] = 1
    return poses
