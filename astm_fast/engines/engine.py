"""What all engines share: from repaired clips to a run's scores. Evaluation and prediction both come here."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from astm_fast.data.pipeline.options import Crop
from astm_fast.data.pipeline.preprocessing import RepairedClip
from astm_fast.runs.answers import answer
from astm_fast.runs.spec import RunSpec
from astm_fast.runs.tasks import NotFiniteError, Scores

# Clips that are scored together, for each kind of device. More gain nothing on a CPU; a GPU's is a judgement.
BATCH_SIZE = {"cpu": 16, "cuda": 128}

# Gives the model input (N, C, T, V, M) of a batch of clips, for these streams and this crop.
InputMaker = Callable[[str, Crop], Any]


class BatchScores(NamedTuple):
    """Of N clips: calibrated, fused `logits` (N, outputs), their `familiarity` (N,), and each member's own.

    With a class for each frame, the logits are (N, actions * phases + 1, steps).
    """

    logits: np.ndarray
    familiarity: np.ndarray
    member_logits: list[np.ndarray]
    embeddings: list[np.ndarray]


class Engine(ABC):
    """Runs the members of `spec`. Threads may share one."""

    spec: RunSpec
    batch_size = BATCH_SIZE["cpu"]

    @abstractmethod
    def model_input(self, clips: Sequence[RepairedClip], streams: str, crop: Crop = (0, 1)) -> Any:
        """The input (N, C, T, V, M) of a member on these `streams`, in the form that `run_member` takes."""

    @abstractmethod
    def run_member(self, member: int, x: Any) -> tuple[np.ndarray, np.ndarray]:
        """That member's logits and embeddings (N, width), in float32."""

    def graphs(self, clip: RepairedClip, member: int) -> list[Any]:
        """The graphs of each block of that member, for the clip's main person."""
        raise ValueError("an export holds no graphs to look at; load the run itself")

    def serving(self, spec: RunSpec) -> "Engine":
        """An engine that shares these models, for another description of them."""
        engine = copy.copy(self)
        engine.spec = spec
        return engine

    def probabilities(self, clips: Sequence[RepairedClip], crops: int = 1) -> Scores:
        """Of any number of clips. This is the `Scorer` that a task is given."""
        if not clips:
            return Scores(np.zeros((0, len(self.spec.outputs))), np.zeros(0))
        size = self.batch_size
        batches = [self.score(clips[start : start + size], crops) for start in range(0, len(clips), size)]
        logits = np.concatenate([batch.logits for batch in batches])
        if not (finite := np.isfinite(highest := logits.max(1, keepdims=True))).all():
            raise NotFiniteError(int(np.argwhere(~finite)[0, 0]))
        weights = np.exp(logits - highest)
        familiarity = np.concatenate([batch.familiarity for batch in batches])
        return Scores(weights / weights.sum(1, keepdims=True), familiarity)

    def score(self, clips: Sequence[RepairedClip], crops: int = 1) -> BatchScores:
        """Score one batch. Each member's logits and embeddings are its means over `crops` temporal crops."""
        return self.score_inputs(lambda streams, crop: self.model_input(clips, streams, crop), crops)

    def score_inputs(self, make_input: InputMaker, crops: int = 1) -> BatchScores:
        """`score`, for a caller who makes the model input."""
        make_input = cache(make_input)  # members may share their streams
        logits, embeddings = [], []
        for i, member in enumerate(self.spec.members):
            outputs = [self.run_member(i, make_input(member.streams, (crop, crops))) for crop in range(crops)]
            own_logits, own = (
                outputs[0] if crops == 1 else (np.mean(o, 0) for o in zip(*outputs, strict=True))
            )
            logits.append(own_logits)
            embeddings.append(own)
        return BatchScores(*answer(self.spec, logits, embeddings), logits, embeddings)
