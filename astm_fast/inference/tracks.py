"""The last poses of the people in a live stream."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from astm_fast.data import Clip
from astm_fast.data.detect import Hints, Reading
from astm_fast.data.pipeline.options import Picture
from astm_fast.data.pipeline.picture import check_takes_picture, to_pixels
from astm_fast.data.readers.raw_clip import RawClip
from astm_fast.data.reading import apply_reading
from astm_fast.inference.people import PeopleReader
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
        self._reader = PeopleReader(model, layout, scored)
        self._tracks: dict[Hashable, _Track] = {}

    def seen_since(self, frame: int) -> list[Hashable]:
        return [person for person, track in self._tracks.items() if track.last_seen >= frame]

    def read(self, points: Any, track_ids: Iterable[Hashable] | None) -> dict[Hashable, np.ndarray]:
        """The pose (V, C) of each person in a frame, by their id."""
        return self._reader.read(points, track_ids, self.frames)

    def add(self, people: dict[Hashable, np.ndarray]) -> None:
        now = self.frames
        self.frames += 1
        for track in self._tracks.values():
            track.ring[now % self.length] = np.nan
        for person, pose in people.items():
            track = self._tracks.get(person) or _Track(self._reader.empty(self.length), now)
            track.ring[now % self.length], track.last_seen = pose, now
            self._tracks[person] = track
            self._reader.tracker.see(person, pose, now)

    def forget(self, absence: int) -> None:
        """Stop expecting those who missed the last `absence` frames. Windows may still need their poses."""
        self._tracks = {person: self._tracks[person] for person in self.seen_since(self.frames - self.length)}
        self._reader.tracker.forget(self.frames, absence)

    def lengthen(self, length: int) -> None:
        if length <= self.length:
            return
        kept = (self.frames - self.length, self.frames)
        for track in self._tracks.values():
            ring = self._reader.empty(length)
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
