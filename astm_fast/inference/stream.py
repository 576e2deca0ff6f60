"""Live recognition: what each person does, and when that starts and ends, in memory that does not grow."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import numpy as np

from astm_fast.data.missing import LEAST_CONFIDENCE
from astm_fast.data.pipeline.options import Picture
from astm_fast.data.readers.errors import naming
from astm_fast.engines.engine import Engine
from astm_fast.inference.clock import Clock, check_seconds
from astm_fast.inference.finder import ActionFinder
from astm_fast.inference.segments import Event
from astm_fast.inference.tracks import Tracks
from astm_fast.layouts import LayoutLike
from astm_fast.runs.prediction import Prediction
from astm_fast.runs.windows import LEAST_SEEN, SlidingWindows, Vote, Window


@dataclass(frozen=True, eq=False, repr=False)
class LivePrediction(Prediction):
    """A `Prediction` in a stream, whose probabilities and familiarity are smoothed over time.

    Attributes:
        raw: the `Prediction` of the latest window alone.
        start, end: that window's frames, from `start` up to, but without, `end`.

    Example:
        >>> from astm_fast import Recognizer
        >>> stream = Recognizer.load("run").stream(window=40)
        >>> live = [stream.push(points) for points in np.load("wave.npy")[:40]][-1][0]
        >>> live.raw.label, live.start, live.end
        ('wave', 0, 40)
    """

    raw: Prediction
    start: int
    end: int


@dataclass
class _Subject:
    """What is being followed since frame `first`: one person or, with the `person` None, the whole scene.

    It has a `finder` while it is in view, which it last was before frame `end`. `wanted` and `awaited` are
    the windows that the finder and the next prediction need in the current frame.
    """

    person: Hashable
    first: int
    end: int = 0
    latest: LivePrediction | None = None
    finder: ActionFinder | None = None
    wanted: list[Window] = field(default_factory=list)
    awaited: Window | None = None


class Stream:
    """Classifies each person's latest frames, and reports when actions start and end.

    `Recognizer.stream` makes one. One thread feeds it, and its memory does not grow with time.

    Args:
        engine: the recognizer's, which `Recognizer.stream` passes.
        window, hop: the frames that an answer is about, and between two answers. By default they follow from
            the length of the run's actions.
        smoothing: the share that the earlier probabilities keep when a new window's are blended in.
        together: everyone in view forms one clip and gets that clip's answer, as interactions need. That is
            the default for a model with several slots.
        unknown: also give the answers that are not `known`.
        delay: the later frames that are seen before a frame counts for the events. More are more often right.
        fps: the camera's frame rate; by default the run's.
        min_familiarity, layout, scored, picture: as for `Recognizer.predict`.

    Attributes:
        events: the `Event`s of the latest frame: actions that have started or ended.
        actions: by person, the event that started what they are doing now.
        frames: how many were pushed.

    Methods:
        close(): the last events, when no more frames will come. Every action that has started ends.

    Example:
        >>> from astm_fast import Recognizer
        >>> stream = Recognizer.load("run").stream()
        >>> for points in np.load("session.npy"):
        ...     answers = stream.push(points, track_ids=["player"])
        >>> stream.actions["player"].label
        'kick'
    """

    def __init__(
        self,
        engine: Engine,
        window: int | None = None,
        hop: int | None = None,
        *,
        smoothing: float = 0.6,
        together: bool | None = None,
        unknown: bool = False,
        min_familiarity: float | None = None,
        delay: int | None = None,
        fps: float | None = None,
        layout: LayoutLike | None = None,
        scored: bool | None = None,
        picture: Picture | None = None,
    ) -> None:
        if not 0 <= smoothing < 1:
            raise ValueError(f"smoothing must be at least 0 and below 1, not {smoothing!r}")
        self._engine, self._task = engine, engine.spec.task.with_limit(min_familiarity)
        self.smoothing, self.unknown, self.together = smoothing, unknown, self._task.together(together)
        self.events: list[Event] = []
        self.actions: dict[Hashable, Event] = {}
        self._chosen = (window, hop, delay)
        self._sliding = self._plan(fps)
        self._clock = Clock(fps or self._task.frame_rate)
        self._tracks = Tracks(engine.spec, self._history(), layout, scored, picture)
        self._subjects: dict[Hashable, _Subject] = {}

    @property
    def frames(self) -> int:
        """How many were pushed."""
        return self._tracks.frames

    @property
    def window(self) -> int:
        return self._sliding.window

    @property
    def hop(self) -> int:
        return self._sliding.hop

    def push(
        self, frame_points: Any, track_ids: Iterable[Hashable] | None = None, seconds: float | None = None
    ) -> dict[Hashable, LivePrediction]:
        """Add one frame.

        Args:
            frame_points: (V, C), (people, V, C), or None or an empty list if it shows nobody.
            track_ids: a tracker's id for each person. Without them, people are followed by position and
                numbered from 0.
            seconds: the frame's time, from which the stream learns its frame rate.

        Returns:
            By track id, a `LivePrediction` for each person in this frame who has been followed for long
            enough, and who does something that the model knows.

        Raises:
            ValueError: the points do not fit the stream. A frame that is refused changes nothing.

        Example:
            >>> from astm_fast import Recognizer
            >>> stream = Recognizer.load("run").stream(window=40)
            >>> answers = [stream.push(points, track_ids=[7]) for points in np.load("wave.npy")]
            >>> answers[0], answers[-1]
            ({}, {7: LivePrediction('wave', confidence=...)})
        """
        with naming(f"frame {self.frames}"):
            check_seconds(seconds)
            people = self._tracks.read(frame_points, track_ids)
        before_pause = []
        if seconds is not None:
            if self._clock.skipped(self.frames, seconds) > self._sliding.longest:
                before_pause = [replace(event, frame=self.frames) for event in self.close()]
            self._keep_time(seconds)
        self._tracks.add(people)
        for person, pose in people.items():
            self._note(self._subject(person), pose)

        leaving = [gone for gone in self._subjects.values() if self.frames - gone.end > self._sliding.absence]
        self._advance(leaving)
        self.events[:0] = before_pause
        self._tracks.forget(self.window)
        followed = set(map(self._key, self._tracks.seen_since(self.frames - self.window)))
        self._subjects = {key: subject for key, subject in self._subjects.items() if key in followed}

        latest = {person: self._subjects[self._key(person)].latest for person in people}
        return {person: said for person, said in latest.items() if said and (said.known or self.unknown)}

    def close(self) -> list[Event]:
        """The last events, when no more frames will come. Every action that has started ends."""
        self._advance(leaving=list(self._subjects.values()))
        return self.events

    def _plan(self, fps: float | None) -> SlidingWindows:
        return self._task.sliding(fps, *self._chosen, live=True)

    def _history(self) -> int:
        """The last windows of someone who has left are cut only after their absence."""
        return self._sliding.longest + 2 * self._sliding.margin + self._sliding.absence + 1

    def _keep_time(self, seconds: float) -> None:
        before = self._clock.fps
        self._clock.note(self.frames, seconds)
        if self._clock.fps == before:
            return
        self._sliding = self._plan(self._clock.fps)
        self._tracks.lengthen(self._history())
        for subject in self._subjects.values():
            if subject.finder:
                subject.finder.follow(self._sliding)

    def _key(self, person: Hashable) -> Hashable:
        return None if self.together else person

    def _subject(self, person: Hashable) -> _Subject:
        key = self._key(person)
        if key not in self._subjects:
            self._subjects[key] = _Subject(key, self.frames - 1)
        return self._subjects[key]

    def _note(self, subject: _Subject, pose: np.ndarray) -> None:
        """The subject is in the newest frame, in this pose."""
        now = self.frames
        if subject.latest is None:
            is_due = now - subject.first >= self._sliding.strides[0].wait
        else:
            is_due = now - subject.latest.end >= self.hop
        if is_due:
            subject.awaited = self._sliding.ending_at(now, subject.first, now)
        if (pose[:, -1] >= LEAST_CONFIDENCE).any():
            subject.finder = subject.finder or ActionFinder(self._task.actions, self._sliding, now - 1)
            subject.end = now

    def _advance(self, leaving: list[_Subject]) -> None:
        """Run the model on all windows that are due, in one batch, and pass the votes on."""
        ending = {subject.person for subject in leaving}
        for subject in self._subjects.values():
            subject.wanted = (
                subject.finder.due(subject.end, subject.person in ending) if subject.finder else []
            )
        votes = self._votes()
        self.events = []
        for person, subject in self._subjects.items():
            if window := subject.awaited:
                self._predict(subject, window, votes.get((person, window)))
            if subject.finder:
                for window in subject.wanted:
                    subject.finder.add(window, votes.get((person, window)))
                for event in subject.finder.settle(final=person in ending):
                    self._report(event, person)
            if person in ending:
                subject.finder = None

    def _votes(self) -> dict[tuple[Hashable, Window], Vote | None]:
        wanted = dict.fromkeys(
            (person, window)
            for person, subject in self._subjects.items()
            for window in (subject.awaited, *subject.wanted)
            if window
        )
        if not wanted:
            return {}
        in_view, excerpts = cache(self._tracks.in_view), {}
        for person, window in wanted:
            seen, context = in_view(window.start, window.end), window.context
            people = self._tracks.seen_since(context.start) if self.together else [person]
            if np.any([seen[someone] for someone in people], axis=0).mean() >= LEAST_SEEN:
                excerpts[person, window] = window, self._tracks.window(people, context.start, context.stop)
        votes = self._task.vote(self._engine.probabilities, list(excerpts.values()), self._sliding)
        return dict(zip(excerpts, votes, strict=True))

    def _predict(self, subject: _Subject, window: Window, newest: Vote | None) -> None:
        subject.awaited = None
        if newest is None:
            subject.latest = None
            return
        raw = newest.prediction
        earlier = subject.latest or raw
        subject.latest = LivePrediction(
            raw.classes,
            raw.probabilities + self.smoothing * (earlier.probabilities - raw.probabilities),
            raw.left_out,
            raw,
            window.start,
            window.end,
            familiarity=raw.familiarity + self.smoothing * (earlier.familiarity - raw.familiarity),
            oddity=raw.oddity,
            frames=raw.frames,
            min_familiarity=raw.min_familiarity,
        )

    def _report(self, event: Event, person: Hashable) -> None:
        event = replace(event, person=person, frame=self.frames - 1)
        if event.end is None:
            event = self.actions[person] = replace(event, start_seconds=self._clock.seconds(event.start))
        else:
            started = self.actions.pop(person)
            seconds = self._clock.seconds(event.end)
            event = replace(event, start_seconds=started.start_seconds, end_seconds=seconds)
        self.events.append(event)
