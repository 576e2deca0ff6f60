"""Using a run that learnt from cut clips."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from astm_fast.data.clip import Clip
from astm_fast.data.pipeline.preprocessing import RepairedClip, repair_clip
from astm_fast.runs.familiarity import KNOWN
from astm_fast.runs.prediction import Prediction
from astm_fast.runs.tasks import (
    LIVE_HOPS,
    Excerpts,
    NotFiniteError,
    Scorer,
    Task,
    live_waits,
    timed_action,
    whole_frames,
)
from astm_fast.runs.windows import (
    Rules,
    SlidingWindows,
    Stride,
    Vote,
    taper,
)

# The numbers below were chosen on UTKinect's training subjects, some of whom were held out for it.
# A model of cut clips has no background class. Its evidence for an action, the probability times the
# familiarity, must lie this share of the way from chance to 1. Raised to the power, a few sure windows
# outvote many that fit badly.
_ABOVE_CHANCE, _POWER = 1 / 3, 4
# Runs up to format 3 are surer of themselves, and their evidence must beat this.
_OLD_LEAST_EVIDENCE = 0.65
# So many windows of a timeline end within one typical action.
_TIMELINE_HOPS = 4
# A live stream waits for the first share of a typical action, and an action lasts at least the second.
_DELAY, _SHORTEST = 1 / 3, 1 / 4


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

    def classify_spans(self, score: Scorer, clip: Clip, spans: Sequence[range]) -> list[Prediction]:
        cuts = (clip.points[:, span.start : span.stop] for span in spans)
        clips = [Clip(points, clip.layout, clip.scored, clip.name, fps=clip.fps) for points in cuts]
        return self.classify(score, clips, 1)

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
        predictions, oddities = [], self.oddities([clip.points for clip in clips])
        for clip, oddity, probabilities, familiarity in zip(
            clips, oddities, *score(clips, crops), strict=True
        ):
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
        window = window or whole_frames(self.typical_frames * pace / loops)
        hop = hop or max(window // (LIVE_HOPS if live else _TIMELINE_HOPS), 1)
        strides = [Stride(window, hop, window)]
        for length in (whole_frames(window / 2), 2 * window):
            strides.append(
                Stride(length, whole_frames(length * max(hop / window, 1 / _TIMELINE_HOPS)), length)
            )
        shortest, prompt = whole_frames(window * _SHORTEST), whole_frames(window * _DELAY)
        delay, bridge = live_waits(delay, shortest - 1, prompt) if live else (2 * window, shortest - 1)
        return SlidingWindows(tuple(strides), delay, window // 2, Rules(shortest, bridge), loops=loops)


def _looped(points: np.ndarray, loops: int) -> np.ndarray:
    """Points (M, T, V, C), played forwards and backwards in turn so that nothing jumps."""
    earlier = (loops - 1) * points.shape[1]
    return np.pad(points, [(0, 0), (earlier, 0), (0, 0), (0, 0)], "reflect") if earlier else points
