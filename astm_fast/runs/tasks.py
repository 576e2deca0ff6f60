"""What a run's task must do, and what the tasks of cut clips and of recordings share."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import ClassVar, NamedTuple

import numpy as np

from astm_fast.bindings.streams import USUAL_FPS
from astm_fast.data.clip import Clip
from astm_fast.data.limits import check_shape
from astm_fast.data.pipeline.preprocessing import Preprocessing, RepairedClip
from astm_fast.data.pipeline.repair import repair
from astm_fast.data.readers.errors import naming
from astm_fast.layouts import Layout
from astm_fast.runs.familiarity import KNOWN, REASONS, Posture
from astm_fast.runs.prediction import Prediction, at_least_one
from astm_fast.runs.windows import SlidingWindows, Vote, Window

# So many live windows end within one typical action. Chosen on held-out training subjects of UTKinect.
LIVE_HOPS = 8
# Windows and waits follow a typical action's length only up to so many seconds, so that a live start comes
# within a few seconds however long the actions are. A judgement.
_LONGEST_TIMED = 5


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
    def classify_spans(self, score: Scorer, clip: Clip, spans: Sequence[range]) -> list[Prediction]:
        """One answer for each of these stretches of a longer clip, seen as the run's training saw actions."""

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
        return self.oddities([points])[0]

    def oddities(self, clips: Sequence[np.ndarray]) -> list[str | None]:
        """`oddity` of each. Clips of one length go together, which is much quicker."""
        reasons: list[str | None] = [None] * len(clips)
        if self.posture:
            for indices in _alike(clips):
                bodies = np.stack([clips[i][0, :, :, : self.preprocessing.dims] for i in indices])
                found = self.posture.reasons(bodies, np.full(len(bodies), bodies.shape[1]), self.layout)
                for i, reason in zip(indices, found, strict=True):
                    reasons[i] = REASONS[reason]
        return reasons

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
        slots, repaired = self.preprocessing.num_person, {}
        for indices in _alike(windows):
            batch = repair(np.stack([windows[i] for i in indices]), self.layout, self.preprocessing)
            for i, points, frames, order, people, _ in zip(indices, *batch, strict=True):
                if people:
                    left_out = tuple(sorted(order[slots:people].tolist()))
                    own = points[:people, sliding.margin : frames - sliding.margin]
                    repaired[i] = RepairedClip(own, left_out, sliding.fps)
        return repaired


def _alike(arrays: Sequence[np.ndarray]) -> list[list[int]]:
    """The indices of those with one shape, for each shape."""
    by_shape = defaultdict(list)
    for i, array in enumerate(arrays):
        by_shape[array.shape].append(i)
    return list(by_shape.values())


def timed_action(frames: float, frame_rate: float | None) -> float:
    """The length that windows and waits are made for, if a typical action has so many `frames`."""
    return max(min(frames, _LONGEST_TIMED * (frame_rate or USUAL_FPS)), 1)


def check_fps(fps: object) -> None:
    if fps is not None and not (isinstance(fps, Real) and 0 < float(fps) < math.inf):
        raise ValueError(f"fps must be a number above 0, not {fps!r}")


def live_waits(delay: int | None, bridge: int, usual_delay: int) -> tuple[int, int]:
    """The delay and the bridge. Bridging holds up every end, so it takes a longer delay than the usual."""
    delay = delay or usual_delay
    return delay, min(bridge, max(delay - usual_delay, 0))


def whole_frames(count: float) -> int:
    return max(round(count), 1)
