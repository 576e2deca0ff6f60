"""Live recognition: a sliding window for each person, in memory that does not grow with time."""

from collections.abc import Hashable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

import numpy as np

from astm_fast.data import Clip, NobodyError
from astm_fast.data.detect import Hints
from astm_fast.data.limits import check_shape
from astm_fast.data.people import GATE, match_people
from astm_fast.data.readers.arrays import as_numbers
from astm_fast.data.readers.errors import naming
from astm_fast.data.readers.json_files import Frame
from astm_fast.data.readers.raw_clip import RawClip
from astm_fast.data.reading import make_clip
from astm_fast.inference.classifier import ClipClassifier
from astm_fast.inference.prediction import Prediction
from astm_fast.layouts import LayoutLike

# Someone who is seen in less than this share of a window is not classified.
LEAST_SEEN = 0.25


@dataclass(frozen=True, eq=False, repr=False)
class LivePrediction(Prediction):
    """Smoothed over time. `raw` is the latest window alone: frames `start` up to, but without, `end`."""

    raw: Prediction
    start: int
    end: int


@dataclass
class _Subject:
    """What is being classified, one person or the whole scene, since frame `first`."""

    first: int
    latest: LivePrediction | None = None


@dataclass
class _Track:
    """A person's last `window` poses. Frame `t` is at `t % window`, and is NaN if they were not seen."""

    ring: np.ndarray
    last_seen: int
    subject: _Subject


class Stream:
    """Classifies each person's last `window` frames, once every `hop` frames. One thread feeds a stream.

    Each new window's probabilities are blended with the earlier ones, which keep the share `smoothing`.
    With `together`, everyone in view forms one clip and gets that clip's answer, as interactions need.
    Someone who does nothing that the model knows gets no answer or, with `unknown`, one that is not `known`.
    `layout` and `scored` are as for `Recognizer.predict`.
    """

    def __init__(
        self,
        recognizer: ClipClassifier,
        window: int,
        hop: int,
        *,
        smoothing: float = 0.6,
        together: bool = False,
        unknown: bool = False,
        layout: LayoutLike | None = None,
        scored: bool | None = None,
    ) -> None:
        if not 0 <= smoothing < 1:
            raise ValueError(f"smoothing must be at least 0 and below 1, not {smoothing!r}")
        # Poses keep a confidence even if the model takes none: only a whole window tells which are low.
        self._shape = (window, recognizer.layout.num_joints, recognizer.preprocessing.dims + 1)
        with naming("window"):
            check_shape((1, *self._shape))
        self.recognizer, self.window, self.hop = recognizer, window, hop
        self.smoothing, self.together, self.unknown = smoothing, together, unknown
        self.frames = 0
        self._hints = Hints.of(layout, scored, recognizer.layout, recognizer.preprocessing.dims == 2)
        self._tracks: dict[Hashable, _Track] = {}
        self._new_ids: count[int] | None = count()

    def push(
        self, frame_points: Any, track_ids: Iterable[Hashable] | None = None
    ) -> dict[Hashable, LivePrediction]:
        """Add one frame: `(V, C)`, `(people, V, C)`, or None or an empty list if it shows nobody.

        Returns, by track id, the current prediction of each person in this frame who has been followed for
        a whole window. Without `track_ids`, people are followed by position and numbered from 0. A frame
        that is refused leaves the stream as it was.
        """
        with naming(f"frame {self.frames}"):
            poses = self._read(frame_points)
            people = self._match(poses) if track_ids is None else self._identify(poses, track_ids)
        now = self.frames
        self.frames += 1
        self._tracks = {i: track for i, track in self._tracks.items() if now - track.last_seen <= self.window}
        for track in self._tracks.values():
            track.ring[now % self.window] = np.nan
        for person, pose in people.items():
            track = self._tracks.get(person) or self._start(person, now)
            track.ring[now % self.window], track.last_seen = pose, now

        seen = [self._tracks[person] for person in people]
        groups = [list(self._tracks.values())] if self.together and seen else [[track] for track in seen]
        self._update([group for group in groups if self._is_due(group[0].subject)])
        latest = {i: track.subject.latest for i, track in zip(people, seen, strict=True)}
        return {i: it for i, it in latest.items() if it and (it.known or self.unknown)}

    def _read(self, points: Any) -> np.ndarray:
        """The poses on the model's joints and with a confidence, (people, V, C), NaN where missing."""
        if not isinstance(points, Frame):
            points = Frame(as_numbers([] if points is None else points, "the points"))
        poses = points.poses[None] if points.poses.ndim == 2 and points.poses.size else points.poses
        if poses.size and poses.ndim != 3:
            raise ValueError(f"expected one frame's points, (V, C) or (people, V, C), not {poses.shape}")
        if poses.size and not self._has_no_confidence(poses):
            with suppress(NobodyError):
                clip = make_clip(points._replace(poses=poses).to_raw(), "", self._hints)
                taken = clip.to_form(self.recognizer.layout, self._shape[2] - 1, True).points[:, 0]
                if poses.shape[2] == 3 and self._hints.scored is None:  # one guess holds for the whole stream
                    self._hints = replace(self._hints, scored=clip.scored)
                return taken
        return np.full((len(poses), *self._shape[1:]), np.nan, np.float32)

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
        present, known = _present(poses), list(self._tracks)
        found: dict[int, Hashable] = {}
        if present and known:
            last = np.stack([track.ring[track.last_seen % self.window] for track in self._tracks.values()])
            pairs = match_people(last, poses, self.recognizer.preprocessing.dims, GATE)
            found = {current: known[previous] for previous, current in pairs}
        if self._new_ids is not None:
            found |= {i: next(self._new_ids) for i in present if i not in found}
        return {found[i]: poses[i] for i in sorted(found)}

    def _start(self, person: Hashable, now: int) -> _Track:
        shared = next(iter(self._tracks.values())).subject if self.together and self._tracks else None
        ring = np.full(self._shape, np.nan, np.float32)
        self._tracks[person] = _Track(ring, now, shared or _Subject(now))
        return self._tracks[person]

    def _is_due(self, subject: _Subject) -> bool:
        if subject.latest is None:
            return self.frames - subject.first >= self.window
        return self.frames - subject.latest.end >= self.hop

    def _update(self, groups: list[list[_Track]]) -> None:
        """Classify the window of each group of people, all in one batch."""
        if not groups:
            return
        model, subjects, clips = self.recognizer, [], []
        # A ghost's confidence is low against that of the people around it.
        tracks = list(self._tracks.values())
        believed = Clip(np.stack([track.ring for track in tracks]), scored=True).believed()
        in_view = {id(track): joints.any(axis=1) for track, joints in zip(tracks, believed, strict=True)}
        for group in groups:
            if np.any([in_view[id(track)] for track in group], axis=0).mean() < LEAST_SEEN:
                group[0].subject.latest = None
                continue
            subjects.append(group[0].subject)
            points = np.roll([track.ring for track in group], -self.frames, axis=1)
            clip = make_clip(RawClip(points, scored=True), "", Hints(model.layout))
            clips.append(clip.to_form(model.layout, model.preprocessing.dims, model.preprocessing.scored))
        for subject, (_, raw) in zip(subjects, model.classify(clips), strict=True):
            earlier = subject.latest or raw
            subject.latest = LivePrediction(
                raw.classes,
                raw.probabilities + self.smoothing * (earlier.probabilities - raw.probabilities),
                raw.left_out,
                raw,
                self.frames - self.window,
                self.frames,
                familiarity=raw.familiarity + self.smoothing * (earlier.familiarity - raw.familiarity),
                oddity=raw.oddity,
                frames=raw.frames,
            )


def _present(poses: np.ndarray) -> list[int]:
    return np.flatnonzero(~np.isnan(poses[..., 0]).all(axis=1)).tolist()
