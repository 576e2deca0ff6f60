"""Using a run that learnt from recordings, and gives a class for each frame."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from astm_fast.data.actions import PHASES
from astm_fast.data.clip import TOO_DOUBTFUL, Clip, NobodyError
from astm_fast.data.limits import MAX_FRAMES
from astm_fast.runs.familiarity import KNOWN
from astm_fast.runs.prediction import Prediction
from astm_fast.runs.tasks import LIVE_HOPS, Excerpts, Scorer, Task, live_waits, timed_action, whole_frames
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
# A live stream waits for this share of a typical action.
_DELAY = 1 / 4
# With a model of phases, a doubtful start waits for this share of a typical action more.
_PATIENCE = 3 / 4

# Windows that a whole clip gives the model at once, so that its length costs no memory.
_WINDOWS_AT_ONCE = 16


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
        frames = [_seen_frames(clip) for clip in clips]
        return [self._mean_over(score, clip, own, own) for clip, own in zip(clips, frames, strict=True)]

    def classify_spans(self, score: Scorer, clip: Clip, spans: Sequence[range]) -> list[Prediction]:
        """Amid the frames around it: the model takes much of an action that is cut out for background."""
        frames, reach = clip.points.shape[1], self.sliding(clip.fps).window // 2
        answers = []
        for span in spans:
            shown = range(max(span.start - reach, 0), min(span.stop + reach, frames))
            answers.append(self._mean_over(score, clip, span, shown))
        return answers

    def vote(self, score: Scorer, excerpts: Excerpts, sliding: SlidingWindows) -> list[Vote | None]:
        repaired = self._repair_windows([_centred(*excerpt, sliding) for excerpt in excerpts], sliding)
        votes: list[Vote | None] = [None] * len(excerpts)
        to_frames = spreading(self.preprocessing.frames, sliding.window, sliding.smoothing)
        lengths = [excerpts[i][0].length for i in repaired]
        owns = [slice(start := (sliding.window - length) // 2, start + length) for length in lengths]
        clips = list(repaired.values())
        bodies = [clip.points[:, own] for clip, own in zip(clips, owns, strict=True)]
        oddities = self.oddities(bodies) if self.min_familiarity else [None] * len(clips)
        rows = zip(repaired, lengths, owns, oddities, score(clips, 1).probabilities, strict=True)
        for i, length, own, oddity, by_step in rows:
            probabilities = to_frames[own] @ by_step.T
            if oddity:
                probabilities[:] = self.background
            newest = self._prediction(probabilities[-sliding.hop :].sum(axis=0), length, oddity)
            if self.min_familiarity > KNOWN:  # up to there, the background wins such frames by itself
                probabilities[1 - probabilities[:, -1] < self.min_familiarity] = self.background
            votes[i] = Vote(probabilities * taper(sliding.window)[own], newest)
        return votes

    def _mean_over(self, score: Scorer, clip: Clip, frames: range, shown: range) -> Prediction:
        """Of the votes on these `frames`, by windows that slide over those that are `shown`."""
        first, last, sliding = shown.start, shown.stop, self.sliding(clip.fps)
        ends, total = sliding.strides[0].ends(first, None, last, final=True), 0 * self.background
        usual, oddities = self.with_limit(min(self.min_familiarity, KNOWN)), []
        for start in range(0, len(ends), _WINDOWS_AT_ONCE):
            windows = [sliding.ending_at(end, first, last) for end in ends[start : start + _WINDOWS_AT_ONCE]]
            votes = usual.vote(
                score, [(window, clip.points[:, window.context]) for window in windows], sliding
            )
            for window, vote in zip(windows, votes, strict=True):
                if vote:
                    own = slice(max(frames.start - window.start, 0), max(frames.stop - window.start, 0))
                    total += vote.scores[own].sum(axis=0)
                    oddities.append(vote.prediction.oddity)
        total = total if total.any() else self.background
        return self._prediction(total, len(frames), max(oddities, key=oddities.count, default=None))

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
        window = window or whole_frames(framing.window * pace)
        typical = (
            timed_action(self.typical_frames, self.frame_rate) if framing.durations else self.typical_frames
        )
        action = min(typical * pace, window)
        hop = hop or whole_frames(action / LIVE_HOPS if live else window / 2)
        absence, bridge = int(action // 2), round(framing.bridge * pace)
        # Training fills a gap from the frames on both its sides, also where a window begins or ends in it.
        margin = absence + 1 if self.preprocessing.repair_version > 1 else 0
        prompt = whole_frames(action * _DELAY)
        delay, bridge = live_waits(delay, bridge, prompt) if live else (window + margin, bridge)
        # The model has learnt from windows that are partly empty, so a stream need not wait for a full one.
        wait = min(window, max(delay, whole_frames(window / LIVE_HOPS)))
        rules = Rules(whole_frames(framing.shortest * pace), bridge, framing.confidence)
        smoothing = whole_frames(framing.smoothing * pace)
        sliding = SlidingWindows((Stride(window, hop, wait),), delay, absence, rules, smoothing, margin)
        if not framing.durations:
            return sliding
        lengths = tuple(frames * pace for frames in framing.durations)
        durations = Durations(lengths, framing.spread, framing.window * pace)
        return replace(sliding, durations=durations, patience=whole_frames(action * _PATIENCE))


def _seen_frames(clip: Clip) -> range:
    """From the first that shows somebody to the last."""
    seen = np.flatnonzero(clip.believed().any(axis=(0, 2)))
    if not len(seen):
        raise NobodyError(f"{clip.name or 'the clip'}: nobody is in it: {TOO_DOUBTFUL}")
    return range(seen[0], seen[-1] + 1)


def _centred(window: Window, points: np.ndarray, sliding: SlidingWindows) -> np.ndarray:
    """A whole window with its margins. Stretching too few frames would slow them, so empty ones pad it."""
    frames = sliding.window + 2 * sliding.margin
    if points.shape[1] == frames:
        return points
    padded = np.full((len(points), frames, *points.shape[2:]), np.nan, np.float32)
    start = (frames - window.length) // 2 - window.before
    padded[:, start : start + points.shape[1]] = points
    return padded
