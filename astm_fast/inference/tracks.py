"""The people of a live stream: reading each frame, telling who is who, and keeping their last poses."""

from collections.abc import Hashable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

import numpy as np

from astm_fast.data import Clip, NobodyError
from astm_fast.data.detect import Hints, Reading, decide
from astm_fast.data.detect.confidence import find_unrated
from astm_fast.data.people import Tracker
from astm_fast.data.pipeline.options import Picture
from astm_fast.data.pipeline.picture import check_takes_picture, to_pixels
from astm_fast.data.readers.arrays import as_numbers
from astm_fast.data.readers.raw_clip import Frame, RawClip
from astm_fast.data.reading import apply_reading
from astm_fast.layouts import LayoutLike
from astm_fast.runs import RunSpec


@dataclass
class _Track:
    """A person's last poses. Frame `t` is at `t % len(ring)`, and is NaN if they were not seen."""

    ring: np.ndarray
    last_seen: int

    def poses(self, start: int, end: int) -> np.ndarray:
        return self.ring.take(np.arange(start, end), axis=0, mode="wrap")


class Tracks:
    """Everyone's last `length` poses, on the model's joints. `frames` counts those that were added.

    Poses keep a confidence even if the model takes none: only a whole window tells which are low.
    """

    def __init__(
        self,
        model: RunSpec,
        length: int,
        layout: LayoutLike | None,
        scored: bool | None,
        picture: Picture | None,
    ) -> None:
        self.frames, self.length = 0, length
        self._layout, self._preprocessing = model.layout, model.preprocessing
        self._picture = check_takes_picture(model.preprocessing, picture)
        self._pose = (model.layout.num_joints, model.preprocessing.dims + 1)
        in_picture = model.preprocessing.dims == 2
        self._hints = Hints.of(layout, scored, model.layout, in_picture, Reading.from_dict(model.reading))
        self._decided: tuple[object, Reading] | None = None
        self._tracker = Tracker(model.preprocessing.dims)
        self._tracks: dict[Hashable, _Track] = {}
        self._new_ids: count[int] | None = count()

    @property
    def people(self) -> list[Hashable]:
        return list(self._tracks)

    def read(self, points: Any, track_ids: Iterable[Hashable] | None) -> dict[Hashable, np.ndarray]:
        """The pose (V, C) of each person in a frame, by their id."""
        poses = self._poses(points)
        return self._match(poses) if track_ids is None else self._identify(poses, track_ids)

    def add(self, people: dict[Hashable, np.ndarray]) -> None:
        now = self.frames
        self.frames += 1
        for track in self._tracks.values():
            track.ring[now % self.length] = np.nan
        for person, pose in people.items():
            track = self._tracks.get(person) or _Track(self._empty(self.length), now)
            track.ring[now % self.length], track.last_seen = pose, now
            self._tracks[person] = track
            self._tracker.see(person, pose, now)

    def forget(self, absence: int) -> None:
        """Drop those who were not in any of the last `absence` frames."""
        first = self.frames - absence
        self._tracks = {person: track for person, track in self._tracks.items() if track.last_seen >= first}
        self._tracker.forget(self.frames, absence)

    def lengthen(self, length: int) -> None:
        if length <= self.length:
            return
        kept = (self.frames - self.length, self.frames)
        for track in self._tracks.values():
            ring = self._empty(length)
            ring[np.arange(*kept) % length] = track.poses(*kept)
            track.ring = ring
        self.length = length

    def in_view(self, start: int, end: int) -> dict[Hashable, np.ndarray]:
        """The frames that show each person. A ghost's confidence is low against that of the others."""
        everyone = np.stack([track.poses(start, end) for track in self._tracks.values()])
        believed = Clip(everyone, scored=True).believed()
        return {person: joints.any(axis=1) for person, joints in zip(self._tracks, believed, strict=True)}

    def window(self, people: Iterable[Hashable], start: int, end: int) -> np.ndarray:
        """Their points (M, end - start, V, C) as the model takes them."""
        points = np.stack([self._tracks[person].poses(start, end) for person in people])
        clip = apply_reading(RawClip(points), Reading(layout=self._layout, scored=True), "", Hints())
        points = self._preprocessing.take(clip, self._layout)
        return to_pixels(points[None], clip.dims, self._picture)[0] if self._picture else points

    def _empty(self, count: int) -> np.ndarray:
        return np.full((count, *self._pose), np.nan, np.float32)

    def _poses(self, points: Any) -> np.ndarray:
        """The poses on the model's joints and with a confidence, (people, V, C), NaN where missing."""
        if not isinstance(points, Frame):
            points = Frame(as_numbers([] if points is None else points, "the points"))
        poses = points.poses[None] if points.poses.ndim == 2 and points.poses.size else points.poses
        if poses.size and poses.ndim != 3:
            raise ValueError(f"expected one frame's points, (V, C) or (people, V, C), not {poses.shape}")
        if poses.size and not self._has_no_confidence(poses):
            with suppress(NobodyError):
                return self._convert(points._replace(poses=poses))
        return self._empty(len(poses))

    def _convert(self, frame: Frame) -> np.ndarray:
        """The first frame that shows someone decides how to read all that have the same joints."""
        raw, form = frame.to_raw(), (frame.poses.shape[1:], frame.scored, frame.joints, frame.joint_numbers)
        reading = (
            self._decided[1] if self._decided and self._decided[0] == form else decide([raw], self._hints)
        )
        if reading.scored and not frame.joint_numbers:  # a hand that has no scores may come into view later
            reading = replace(reading, unrated=find_unrated(frame.poses, self._hints))
        clip = apply_reading(raw, reading, "", self._hints)
        poses = clip.to_form(self._layout, self._preprocessing.dims, True).points[:, 0]
        self._decided = form, reading
        if reading.channels == 3 and self._hints.scored is None:
            self._hints = replace(self._hints, scored=clip.scored)
        return poses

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

    def _match(self, poses: np.ndarray) -> dict[Hashable, np.ndarray]:
        """Once the caller has given ids, none are made up: they could clash with the caller's next."""
        found = self._tracker.match(poses, self.frames)
        if self._new_ids is not None:
            found |= {i: next(self._new_ids) for i in _present(poses) if i not in found}
        return {found[i]: poses[i] for i in sorted(found)}


def _present(poses: np.ndarray) -> list[int]:
    return np.flatnonzero(~np.isnan(poses[..., 0]).all(axis=1)).tolist()
