"""The people in a live frame: reading their poses, and telling who is who."""

from collections.abc import Hashable, Iterable
from contextlib import suppress
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np

from astm_fast.data import Clip, NobodyError
from astm_fast.data.detect import Hints, Reading, decide
from astm_fast.data.detect.confidence import find_unrated
from astm_fast.data.people import Tracker
from astm_fast.data.readers.arrays import as_numbers
from astm_fast.data.readers.raw_clip import Frame
from astm_fast.data.reading import apply_reading
from astm_fast.layouts import LayoutLike
from astm_fast.runs import RunSpec


class PeopleReader:
    """Gives poses with a confidence, on the joints of `model` or, with none, on those of the first person.

    `layout` and `scored` describe the frames. Once the caller accepts a frame, it tells `tracker`.
    """

    def __init__(self, model: RunSpec | None, layout: LayoutLike | None, scored: bool | None) -> None:
        self.layout = model.layout if model else None
        self._joints, self._dims = (model.layout.num_joints, model.preprocessing.dims) if model else (0, 2)
        in_picture, reading = (self._dims == 2, Reading.from_dict(model.reading)) if model else (None, None)
        self._hints = Hints.of(layout, scored, self.layout, in_picture, reading)
        self._decided: tuple[object, Reading] | None = None
        self._new_ids: count[int] | None = count()
        self.tracker = Tracker(self._dims)

    def read(
        self, points: Any, track_ids: Iterable[Hashable] | None, frame: int
    ) -> dict[Hashable, np.ndarray]:
        """The pose (V, C) of each person in a frame, by their id."""
        poses = self._poses(points)
        return self._match(poses, frame) if track_ids is None else self._identify(poses, track_ids)

    def empty(self, count: int) -> np.ndarray:
        return np.full((count, self._joints, self._dims + 1), np.nan, np.float32)

    def _poses(self, points: Any) -> np.ndarray:
        """The poses (people, V, C), NaN where missing."""
        if not isinstance(points, Frame):
            points = Frame(as_numbers([] if points is None else points, "the points"))
        poses = points.poses[None] if points.poses.ndim == 2 and points.poses.size else points.poses
        if poses.size and poses.ndim != 3:
            raise ValueError(f"expected one frame's points, (V, C) or (people, V, C), not {poses.shape}")
        if poses.size and not self._has_no_confidence(poses):
            with suppress(NobodyError):
                return self._convert(points._replace(poses=poses))
        return self.empty(len(poses))

    def _convert(self, frame: Frame) -> np.ndarray:
        """The first frame that shows someone decides how to read all that have the same joints."""
        raw, form = frame.to_raw(), (frame.poses.shape[1:], frame.scored, frame.joints, frame.joint_numbers)
        reading = (
            self._decided[1] if self._decided and self._decided[0] == form else decide([raw], self._hints)
        )
        if reading.scored and not frame.joint_numbers:  # a hand that has no scores may come into view later
            reading = replace(reading, unrated=find_unrated(frame.poses, self._hints))
        clip = apply_reading(raw, reading, "", self._hints)
        poses = self._in_form(clip)
        self._decided = form, reading
        if reading.channels == 3 and self._hints.scored is None:
            self._hints = replace(self._hints, scored=clip.scored)
        return poses

    def _in_form(self, clip: Clip) -> np.ndarray:
        joints, dims = clip.points.shape[2], clip.dims
        if not self._joints:
            self.layout, self._joints, self._dims, self.tracker = clip.layout, joints, dims, Tracker(dims)
        if self.layout:
            return clip.to_form(self.layout, self._dims, True).points[:, 0]
        if (joints, dims) != (self._joints, self._dims):
            raise ValueError(
                f"expected {self._joints} joints in {self._dims}D as before, not {joints} in {dims}D"
            )
        poses = clip.points[:, 0]
        return poses if clip.scored else np.concatenate([poses, poses[..., :1] * 0 + 1], axis=-1)

    def _has_no_confidence(self, poses: np.ndarray) -> bool:
        """On its own, a frame whose confidences are all 0 would pass for flat 3D points."""
        undecided = self._hints.scored is None and self._hints.default_scored and poses.shape[2] == 3
        return bool(undecided) and not np.nan_to_num(poses[..., 2]).any()

    def _identify(self, poses: np.ndarray, track_ids: Any) -> dict[Hashable, np.ndarray]:
        ids = track_ids.tolist() if hasattr(track_ids, "tolist") else track_ids
        if not isinstance(ids, Iterable) or isinstance(ids, str):
            raise ValueError(f"track_ids must be a list with an id for each person, not {ids!r}")
        ids = list(ids)
        if not all(isinstance(i, Hashable) for i in ids) or not len(poses) == len(ids) == len(set(ids)):
            raise ValueError(f"expected a different track id for each of {len(poses)} people, not {ids}")
        if ids:
            self._new_ids = None
        return {ids[i]: poses[i] for i in _present(poses)}

    def _match(self, poses: np.ndarray, frame: int) -> dict[Hashable, np.ndarray]:
        """Once the caller has given ids, none are made up: they could clash with the caller's next."""
        found = self.tracker.match(poses, frame)
        if self._new_ids is not None:
            found |= {i: next(self._new_ids) for i in _present(poses) if i not in found}
        return {found[i]: poses[i] for i in sorted(found)}


def _present(poses: np.ndarray) -> list[int]:
    return np.flatnonzero(~np.isnan(poses[..., 0]).all(axis=1)).tolist()
