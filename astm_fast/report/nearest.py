"""The training clip that is most like an explained one, as the run's models see them."""

import os
from dataclasses import replace

import numpy as np

from astm_fast.data import Clip
from astm_fast.data.pipeline.preprocessing import repair_clip
from astm_fast.evaluation.evaluator import Evaluator
from astm_fast.inference import Explanation, Recognizer
from astm_fast.runs.folder import RunFolder

# Each candidate goes through the models, so those of a larger class are sampled evenly.
_MOST_CANDIDATES = 1000


class TrainingExamples:
    """The training clips of a run's folder. It is a `ValueError` if they are not at hand.

    Args:
        run: the folder, whose data must still be where it was.
        recognizer: the run, loaded.

    Methods:
        nearest(explanation): the training `Clip` of the explained class whose embedding is most alike. For a
            class that was added later, None.

    Example:
        >>> from astm_fast import Recognizer
        >>> recognizer = Recognizer.load("run")
        >>> TrainingExamples("run", recognizer).nearest(recognizer.explain("wave.npy")).label
        'wave'
    """

    def __init__(self, run: str | os.PathLike[str], recognizer: Recognizer) -> None:
        if recognizer.task.per_frame:
            raise ValueError("the run learnt from uncut recordings")
        if not (folder := RunFolder(run)).exists():
            raise ValueError(f"only a run's folder knows its data, and {run} is none")
        try:
            folder.source()
        except ValueError:
            raise ValueError(f"the data of {run} is not where it was in training") from None
        training = Evaluator(run, split="train", device="cpu")
        self._store, self._indices, self._recognizer = training.store, training.indices, recognizer

    def nearest(self, explanation: Explanation) -> Clip | None:
        """Among those of the explained class, by their embeddings. A class that was added later has none."""
        store, engine = self._store, self._recognizer.engine
        candidates = [
            i for i in self._indices.tolist() if store.classes[store.labels[i]] == explanation.label
        ]
        if not candidates:
            return None
        candidates = candidates[:: -(-len(candidates) // _MOST_CANDIDATES)]
        clip, size = explanation.clip, engine.batch_size
        own = self._embed([replace(clip, points=clip.points[explanation.people][:, explanation.explained])])
        batches = [
            self._embed([store[i] for i in candidates[start : start + size]])
            for start in range(0, len(candidates), size)
        ]
        distances = [
            np.linalg.norm(np.concatenate(rest) - first, axis=1)
            for first, *rest in zip(own, *batches, strict=True)
        ]
        # Each member's embeddings have a scale of their own.
        return store[candidates[engine.spec.mean([row / (row.mean() or 1) for row in distances]).argmin()]]

    def _embed(self, clips: list[Clip]) -> list[np.ndarray]:
        run = self._recognizer
        return run.engine.score(
            [repair_clip(clip, run.layout, run.preprocessing) for clip in clips]
        ).embeddings
