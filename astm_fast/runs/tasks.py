"""All that differs between using a run that learnt from cut clips and one that learnt from recordings."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import ClassVar, NamedTuple

import numpy as np

from astm_fast.bindings.streams import USUAL_FPS
from astm_fast.data.actions import PHASES
from astm_fast.data.clip import TOO_DOUBTFUL, Clip, NobodyError
from astm_fast.data.limits import MAX_FRAMES, check_shape
from astm_fast.data.pipeline.preprocessing import Preprocessing, RepairedClip, repair_clip
from astm_fast.data.pipeline.repair import repair
from astm_fast.data.readers.errors import naming
from astm_fast.layouts import Layout
from astm_fast.runs.familiarity import KNOWN, Posture
from astm_fast.runs.prediction import Prediction, at_least_one
from astm_fast.runs.windows import (
    Durations,
    Rules,
    SlidingWindows,
    Stride,
    Vote,
    Window,
    by_class,
    spreading,
    taper,
)

# The numbers below were chosen on UTKinect's training subjects, some of whom were held out for it.
# A model of cut clips has no background class. Its evidence for an action, the probability times the
# familiarity, must lie this share of the way from chance to 1. Raised to the power, a few sure windows
# outvote many that fit badly.
_ABOVE_CHANCE, _POWER = 1 / 3, 4
# Runs up to format 3 are surer of themselves, and their evidence must beat this.
_OLD_LEAST_EVIDENCE = 0.65
# So many windows end within one typical action: live, and in a timeline from a model of cut clips.
_LIVE_HOPS, _TIMELINE_HOPS = 8, 4
# A live stream waits for this share of a typical action, with a model of cut clips and of frames.
_CLIP_DELAY, _FRAME_DELAY = 1 / 3, 1 / 4
# From a model of cut clips, an action lasts at least this share of a window.
_SHORTEST = 1 / 4
# With a model of phases, a doubtful start waits for this share of a typical action more.
_PATIENCE = 3 / 4

# Windows and waits follow a typical action's length only up to so many seconds, so that a live start comes
# within a few seconds however long the actions are. A judgement.
_LONGEST_TIMED = 5

# Windows that a whole clip gives the model at once, so that its length costs no memory.
_WINDOWS_AT_ONCE = 16


class Scores(NamedTuple):
    """Of N clips: `probabilities` (N, classes) or (N, classes, steps), and `familiarity` (N,)."""

    probabilities: np.ndarray
    familiarity: np.ndarray


class NotFiniteError(ValueError):
    def __init__(self, row: int) -> None:
        super().__init__("the model's scores are not finite")
        self.row = row


# Runs the models on repaired clips, and averages over so many temporal crops.
Scorer = Callable[[Sequence[RepairedClip], int], Scores]
# Each window with the points (M, T, V, C) of its context, in the model's form.
Excerpts = Sequence[tuple[Window, np.ndarray]]


@dataclass(frozen=True)
class Framing:
    """How a run that gives a class for each frame finds actions. Lengths are frames at its frame rate.

    Attributes:
        window: what the model sees at once.
        shortest: a shorter action is dropped.
        bridge: without `durations`, two actions of one class are joined across a gap of up to this.
        smoothing: the probabilities are averaged over this many frames.
        confidence: an action starts only once the mean probability of its frames so far reaches this.
        durations: each action's typical length. A run that has them tells each action's phases apart.
        spread: the standard deviation of the logarithm of an action's length, within its class.
    """

    window: int
    shortest: int = 1
    bridge: int = 0
    smoothing: int = 1
    confidence: float = 0.0
    durations: tuple[float, ...] = ()
    spread: float = 1.0

    @property
    def phases(self) -> int:
        """The logits that its models have for each action."""
        return PHASES if self.durations else 1

    def __post_init__(self) -> None:
        object.__setattr__(self, "durations", tuple(self.durations))
        if not all(1 / MAX_FRAMES <= number <= MAX_FRAMES for number in (*self.durations, self.spread)):
            raise ValueError(f"durations and their spread must be above 0 and at most {MAX_FRAMES:,}")
        if not 0 <= self.confidence < 1:
            raise ValueError(f"confidence must be at least 0 and below 1, not {self.confidence!r}")
        for name, least in {"window": 1, "shortest": 1, "bridge": 0, "smoothing": 1}.items():
            frames = getattr(self, name)
            if not isinstance(frames, int) or not least <= frames <= MAX_FRAMES:
                raise ValueError(f"{name} must be from {least} to {MAX_FRAMES:,} frames, not {frames!r}")


@dataclass(frozen=True)
class Task(ABC):
    """How a run's scores become answers. `actions` are its classes without the background.

    Attributes:
        per_frame: whether the models give a class for each frame, and so a timeline is the natural answer.
        posture: what the taught bodies have in common, if the run is calibrated.
        min_familiarity: a clip, a window or a frame is known from this up.
    """

    per_frame: ClassVar[bool]

    actions: list[str]
    layout: Layout
    preprocessing: Preprocessing
    typical_frames: int
    frame_rate: float | None
    posture: Posture | None
    min_familiarity: float = field(default=KNOWN, kw_only=True)

    @abstractmethod
    def classify(self, score: Scorer, clips: Sequence[Clip], crops: int) -> list[Prediction]:
        """One answer for each whole clip."""

    @abstractmethod
    def vote(self, score: Scorer, excerpts: Excerpts, sliding: SlidingWindows) -> list[Vote | None]:
        """What each window says about its frames. One with nobody in it has no vote."""

    @abstractmethod
    def _sliding(
        self, pace: float, window: int | None, hop: int | None, delay: int | None, live: bool
    ) -> SlidingWindows: ...

    def with_limit(self, min_familiarity: float | None) -> "Task":
        """The same with another `min_familiarity`, if one is given."""
        if min_familiarity is None:
            return self
        if not (isinstance(min_familiarity, Real) and 0 <= float(min_familiarity) < math.inf):
            raise ValueError(f"min_familiarity must be a number from 0 up, not {min_familiarity!r}")
        return replace(self, min_familiarity=float(min_familiarity))

    def oddity(self, points: np.ndarray) -> str | None:
        """Why the main person of repaired `points` (M, T, V, C) is like no taught body, or None."""
        body = points[0, :, :, : self.preprocessing.dims]
        return self.posture.reason(body, self.layout) if self.posture else None

    def together(self, asked: bool | None = None) -> bool:
        """Whether the people in view are labelled as one scene: by default, if the model takes several."""
        return self.preprocessing.num_person > 1 if asked is None else asked

    def pace(self, fps: float | None) -> float:
        """The frames at `fps` that one of the run's own lasts; 1 if either rate is unknown."""
        return fps / self.frame_rate if fps and self.frame_rate else 1.0

    def sliding(
        self,
        fps: float | None = None,
        window: int | None = None,
        hop: int | None = None,
        delay: int | None = None,
        *,
        live: bool = False,
    ) -> SlidingWindows:
        """For a recording of `fps` frames a second. What is not given lasts as long as at the run's own rate.

        The feature kernel resizes every window to the model's frames, so nothing else is resampled.
        """
        check_fps(fps)
        window, hop, delay = (
            None if frames is None else at_least_one(name, frames)
            for name, frames in {"window": window, "hop": hop, "delay": delay}.items()
        )
        sliding = replace(self._sliding(self.pace(fps), window, hop, delay, live), fps=fps)
        with naming("window"):
            check_shape((1, sliding.longest, self.layout.num_joints, self.preprocessing.dims + 1))
        return sliding

    def _repair_windows(
        self, windows: Sequence[np.ndarray], sliding: SlidingWindows
    ) -> dict[int, RepairedClip]:
        """Those with somebody in them, by index. Windows of one shape go together, which is much quicker."""
        alike, slots, repaired = defaultdict(list), self.preprocessing.num_person, {}
        for i, window in enumerate(windows):
            alike[window.shape].append(i)
        for indices in alike.values():
            batch = repair(np.stack([windows[i] for i in indices]), self.layout, self.preprocessing)
            for i, points, frames, order, people, _ in zip(indices, *batch, strict=True):
                if people:
                    left_out = tuple(sorted(order[slots:people].tolist()))
                    own = points[:people, sliding.margin : frames - sliding.margin]
                    repaired[i] = RepairedClip(own, left_out, sliding.fps)
        return repaired


@dataclass(frozen=True)
class ClipTask(Task):
    """A class for each clip."""

    per_frame = False

    @property
    def _is_old(self) -> bool:
        """Whether it is of format 3 or earlier, and must answer as it did then."""
        return self.preprocessing.repair_version == 1

    @property
    def _least_evidence(self) -> float:
        chance = 1 / max(len(self.actions), 2)
        return _OLD_LEAST_EVIDENCE if self._is_old else chance + _ABOVE_CHANCE * (1 - chance)

    def classify(self, score: Scorer, clips: Sequence[Clip], crops: int) -> list[Prediction]:
        repaired = [repair_clip(clip, self.layout, self.preprocessing) for clip in clips]
        try:
            return self._predict(score, repaired, crops)
        except NotFiniteError as error:
            raise ValueError(f"{clips[error.row].name or 'the clip'}: {error}") from None

    def vote(self, score: Scorer, excerpts: Excerpts, sliding: SlidingWindows) -> list[Vote | None]:
        repaired = self._repair_windows([points for _, points in excerpts], sliding)
        votes: list[Vote | None] = [None] * len(excerpts)
        clips = [clip._replace(points=_looped(clip.points, sliding.loops)) for clip in repaired.values()]
        for i, prediction in zip(repaired, self._predict(score, clips), strict=True):
            evidence = np.full(len(self.actions) + 1, self._least_evidence)
            # Or a limit below the usual one would let in nothing that could beat the background.
            weight = 1 - (1 - prediction.familiarity) * min(self.min_familiarity / KNOWN, 1)
            evidence[:-1] = prediction.probabilities * weight if prediction.known else 0
            votes[i] = Vote(taper(excerpts[i][0].length) * evidence**_POWER, prediction)
        return votes

    def _predict(self, score: Scorer, clips: Sequence[RepairedClip], crops: int = 1) -> list[Prediction]:
        predictions = []
        for clip, probabilities, familiarity in zip(clips, *score(clips, crops), strict=True):
            oddity = self.oddity(clip.points)
            predictions.append(
                Prediction(
                    self.actions,
                    probabilities,
                    clip.left_out,
                    familiarity=0.0 if oddity else float(familiarity),
                    oddity=oddity,
                    frames=clip.points.shape[1],
                    min_familiarity=self.min_familiarity,
                )
            )
        return predictions

    def _sliding(
        self, pace: float, window: int | None, hop: int | None, delay: int | None, live: bool
    ) -> SlidingWindows:
        """The model is sure only of a window that fits the action, so three lengths are tried.

        Its training clips were each repaired alone, so the windows have no margin. A stream cannot wait for
        a long action, so it plays the last few seconds over and over; runs up to format 3 do wait.
        """
        loops = 1
        if live and not (window or self._is_old):
            loops = round(self.typical_frames / timed_action(self.typical_frames, self.frame_rate))
        window = window or _frames(self.typical_frames * pace / loops)
        hop = hop or max(window // (_LIVE_HOPS if live else _TIMELINE_HOPS), 1)
        strides = [Stride(window, hop, window)]
        for length in (_frames(window / 2), 2 * window):
            strides.append(Stride(length, _frames(length * max(hop / window, 1 / _TIMELINE_HOPS)), length))
        shortest, prompt = _frames(window * _SHORTEST), _frames(window * _CLIP_DELAY)
        delay, bridge = _live_waits(delay, shortest - 1, prompt) if live else (2 * window, shortest - 1)
        return SlidingWindows(tuple(strides), delay, window // 2, Rules(shortest, bridge), loops=loops)


@dataclass(frozen=True)
class FrameTask(Task):
    """A class for each frame. After the `actions`, the models have one more class for the background."""

    per_frame = True

    framing: Framing

    @property
    def background(self) -> np.ndarray:
        """The probabilities (actions * phases + 1,) of a frame in which nothing known happens."""
        return np.append(np.zeros(len(self.actions) * self.framing.phases), 1)

    def classify(self, score: Scorer, clips: Sequence[Clip], crops: int) -> list[Prediction]:
        if crops > 1:
            raise ValueError("crops are for a model of cut clips; this one gives a class for each frame")
        return [self._mean_over_frames(score, clip) for clip in clips]

    def vote(self, score: Scorer, excerpts: Excerpts, sliding: SlidingWindows) -> list[Vote | None]:
        repaired = self._repair_windows([_centred(*excerpt, sliding) for excerpt in excerpts], sliding)
        votes: list[Vote | None] = [None] * len(excerpts)
        to_frames = spreading(self.preprocessing.frames, sliding.window, sliding.smoothing)
        for i, by_step in zip(repaired, score(list(repaired.values()), 1).probabilities, strict=True):
            length = excerpts[i][0].length
            own = slice(start := (sliding.window - length) // 2, start + length)
            probabilities = to_frames[own] @ by_step.T
            if oddity := self.min_familiarity and self.oddity(repaired[i].points[:, own]):
                probabilities[:] = self.background
            newest = self._prediction(probabilities[-sliding.hop :].sum(axis=0), length, oddity or None)
            if self.min_familiarity > KNOWN:  # up to there, the background wins such frames by itself
                probabilities[1 - probabilities[:, -1] < self.min_familiarity] = self.background
            votes[i] = Vote(probabilities * taper(sliding.window)[own], newest)
        return votes

    def _mean_over_frames(self, score: Scorer, clip: Clip) -> Prediction:
        seen = np.flatnonzero(clip.believed().any(axis=(0, 2)))
        if not len(seen):
            raise NobodyError(f"{clip.name or 'the clip'}: nobody is in it: {TOO_DOUBTFUL}")
        first, last, sliding = int(seen[0]), int(seen[-1]) + 1, self.sliding(clip.fps)
        ends, total = sliding.strides[0].ends(first, None, last, final=True), 0 * self.background
        usual, oddities = self.with_limit(min(self.min_familiarity, KNOWN)), []
        for start in range(0, len(ends), _WINDOWS_AT_ONCE):
            windows = [sliding.ending_at(end, first, last) for end in ends[start : start + _WINDOWS_AT_ONCE]]
            votes = usual.vote(
                score, [(window, clip.points[:, window.context]) for window in windows], sliding
            )
            total += sum(vote.scores.sum(axis=0) for vote in votes if vote)
            oddities += [vote.prediction.oddity for vote in votes if vote]
        return self._prediction(total, last - first, max(oddities, key=oddities.count, default=None))

    def _prediction(self, scores: np.ndarray, frames: int, oddity: str | None) -> Prediction:
        """From the scores (actions * phases + 1,) of a vote. It is `known` if an action is the likelier."""
        actions = by_class(scores, len(self.actions))[:-1].astype(np.float64) + 1e-30
        familiarity = min(float(actions.sum() / scores.sum()), 1.0)
        probabilities = (actions / actions.sum()).astype(np.float32)
        return Prediction(
            self.actions,
            probabilities,
            (),
            familiarity=0.0 if oddity else familiarity,
            oddity=oddity,
            frames=frames,
            min_familiarity=self.min_familiarity,
        )

    def _sliding(
        self, pace: float, window: int | None, hop: int | None, delay: int | None, live: bool
    ) -> SlidingWindows:
        """One window labels all of its frames, so two that overlap do, unless an answer is awaited."""
        framing = self.framing
        window = window or _frames(framing.window * pace)
        typical = (
            timed_action(self.typical_frames, self.frame_rate) if framing.durations else self.typical_frames
        )
        action = min(typical * pace, window)
        hop = hop or _frames(action / _LIVE_HOPS if live else window / 2)
        absence, bridge = int(action // 2), round(framing.bridge * pace)
        # Training fills a gap from the frames on both its sides, also where a window begins or ends in it.
        margin = absence + 1 if self.preprocessing.repair_version > 1 else 0
        prompt = _frames(action * _FRAME_DELAY)
        delay, bridge = _live_waits(delay, bridge, prompt) if live else (window + margin, bridge)
        # The model has learnt from windows that are partly empty, so a stream need not wait for a full one.
        wait = min(window, max(delay, _frames(window / _LIVE_HOPS)))
        rules = Rules(_frames(framing.shortest * pace), bridge, framing.confidence)
        smoothing = _frames(framing.smoothing * pace)
        sliding = SlidingWindows((Stride(window, hop, wait),), delay, absence, rules, smoothing, margin)
        if not framing.durations:
            return sliding
        lengths = tuple(frames * pace for frames in framing.durations)
        durations = Durations(lengths, framing.spread, framing.window * pace)
        return replace(sliding, durations=durations, patience=_frames(action * _PATIENCE))


def timed_action(frames: float, frame_rate: float | None) -> float:
    """The length that windows and waits are made for, if a typical action has so many `frames`."""
    return max(min(frames, _LONGEST_TIMED * (frame_rate or USUAL_FPS)), 1)


def check_fps(fps: object) -> None:
    if fps is not None and not (isinstance(fps, Real) and 0 < float(fps) < math.inf):
        raise ValueError(f"fps must be a number above 0, not {fps!r}")


def _centred(window: Window, points: np.ndarray, sliding: SlidingWindows) -> np.ndarray:
    """A whole window with its margins. Stretching too few frames would slow them, so empty ones pad it."""
    frames = sliding.window + 2 * sliding.margin
    if points.shape[1] == frames:
        return points
    padded = np.full((len(points), frames, *points.shape[2:]), np.nan, np.float32)
    start = (frames - window.length) // 2 - window.before
    padded[:, start : start + points.shape[1]] = points
    return padded


def _looped(points: np.ndarray, loops: int) -> np.ndarray:
    """Points (M, T, V, C), played forwards and backwards in turn so that nothing jumps."""
    earlier = (loops - 1) * points.shape[1]
    return np.pad(points, [(0, 0), (earlier, 0), (0, 0), (0, 0)], "reflect") if earlier else points


def _live_waits(delay: int | None, bridge: int, usual_delay: int) -> tuple[int, int]:
    """The delay and the bridge. Bridging holds up every end, so it takes a longer delay than the usual."""
    delay = delay or usual_delay
    return delay, min(bridge, max(delay - usual_delay, 0))


def _frames(count: float) -> int:
    return max(round(count), 1)
