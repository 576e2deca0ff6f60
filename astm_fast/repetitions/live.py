"""Counting live, a frame at a time, in memory that does not grow."""

from collections import deque
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from astm_fast.data import Clip
from astm_fast.data.readers.errors import naming
from astm_fast.inference.clock import Clock, check_seconds
from astm_fast.inference.people import PeopleReader
from astm_fast.layouts import LayoutLike
from astm_fast.repetitions.finder import USUAL_FPS, Repetition, RepetitionFinder
from astm_fast.repetitions.labels import RunLike, open_run, with_labels
from astm_fast.repetitions.postures import main_joints
from astm_fast.runs.tasks import check_fps

# Someone who was out of view for longer is forgotten, and counts from 1 again. A judgement.
_ABSENCE_SECONDS = 10


@dataclass
class _Person:
    """`poses` are their latest, NaN if they were not seen, and are kept only for a run to label."""

    finder: RepetitionFinder
    last_seen: int = 0
    poses: deque[np.ndarray] = field(default_factory=deque)


class RepetitionCounter:
    """Counts each person's repetitions as their frames come in. One thread feeds a counter.

    Args:
        run: a `Recognizer`, or the path of a run or an export, to label each repetition.
        fps: the camera's frame rate, which `push` otherwise learns from the frames' `seconds`.
        layout, scored: as for `find_repetitions`.

    Attributes:
        counts: by track id, the repetitions so far of everyone who is being followed.
        events: the repetitions that the latest frame brought.
        frames: how many were pushed.

    Methods:
        push(frame_points, track_ids=None, seconds=None): add a frame, (V, C) or (people, V, C), as for
            `Stream.push`. Returns the `Repetition`s that are now known to be complete.
        close(): the last repetitions, when no more frames will come.

    Example:
        >>> counter, found = RepetitionCounter(fps=30), []
        >>> for points in np.load("squats.npy"):
        ...     found += counter.push(points)
        >>> [repetition.count for repetition in found + counter.close()]
        [1, 2, 3, 4, 5]
    """

    def __init__(
        self,
        *,
        run: RunLike | None = None,
        fps: float | None = None,
        layout: LayoutLike | None = None,
        scored: bool | None = None,
    ) -> None:
        check_fps(fps)
        self.frames = 0
        self.events: list[Repetition] = []
        self._run = open_run(run)
        spec = self._run.checkpoint if self._run else None
        self._reader = PeopleReader(spec, layout, scored)
        self._clock = Clock(fps or (spec.frame_rate if spec else None))
        self._people: dict[Hashable, _Person] = {}

    @property
    def counts(self) -> dict[Hashable, int]:
        """The repetitions so far of everyone who is being followed, by track id."""
        return {key: person.finder.count for key, person in self._people.items()}

    def push(
        self, frame_points: Any, track_ids: Iterable[Hashable] | None = None, seconds: float | None = None
    ) -> list[Repetition]:
        """Add one frame, as for `Stream.push`. Returns the repetitions that are now known to be complete."""
        with naming(f"frame {self.frames}"):
            check_seconds(seconds)
            poses = self._reader.read(frame_points, track_ids, self.frames)
            if track_ids is None and len(poses) == len(self._people) == 1:  # the same, however far they jump
                poses = dict(zip(self._people, poses.values(), strict=True))
        if seconds is not None:
            self._clock.note(self.frames, seconds)
        fps, now = self._clock.fps or USUAL_FPS, self.frames
        self.frames, self.events = now + 1, []
        for key, pose in poses.items():
            self._reader.tracker.see(key, pose, now)
            if key not in self._people:
                self._people[key] = _Person(RepetitionFinder(self._reader.layout, fps, live=True, first=now))
            self._people[key].last_seen = now
        self._reader.tracker.forget(now, round(_ABSENCE_SECONDS * fps))

        for key, person in list(self._people.items()):
            pose = poses[key] if key in poses else self._reader.empty(1)[0]
            if self._run:
                person.poses.append(pose)
                while len(person.poses) > person.finder.history:
                    person.poses.popleft()
            person.finder.fps = fps
            self._report(key, person.finder.add(main_joints(self._as_clip([pose]))[0]))
            if now - person.last_seen > _ABSENCE_SECONDS * fps:
                self._leave(key)
        return self.events

    def close(self) -> list[Repetition]:
        """The last repetitions, when no more frames will come."""
        self.events = []
        for key in list(self._people):
            self._leave(key)
        return self.events

    def _leave(self, key: Hashable) -> None:
        self._report(key, self._people[key].finder.close())
        del self._people[key]

    def _report(self, key: Hashable, found: list[Repetition]) -> None:
        if self._run and found:
            poses = list(self._people[key].poses)
            clip = self._run.read(self._as_clip(poses))
            found = with_labels(self._run, found, clip, self.frames - len(poses))
        for one in found:
            start, end = map(self._clock.seconds, (one.start, one.end))
            self.events.append(
                replace(one, start_seconds=start, end_seconds=end, person=key, frame=self.frames - 1)
            )

    def _as_clip(self, poses: list[np.ndarray]) -> Clip:
        return Clip(np.stack(poses)[None], self._reader.layout, scored=True, fps=self._clock.fps)
