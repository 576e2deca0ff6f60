"""A trained run, ready to classify raw points."""

import os
import warnings
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np

from astm_fast.data.clip import Clip
from astm_fast.data.pipeline.options import Picture
from astm_fast.data.pipeline.preprocessing import RepairedClip, repair_clip
from astm_fast.data.readers.errors import naming
from astm_fast.engines.choice import engine_for, load_run
from astm_fast.inference.segments import Segment
from astm_fast.inference.sources import SourceReader
from astm_fast.inference.stream import Stream
from astm_fast.inference.timeline import find_actions, in_file_terms
from astm_fast.layouts import LayoutLike
from astm_fast.runs import RunSpec
from astm_fast.runs.prediction import Prediction, at_least_one

# A clip is taken for several actions beyond these multiples of the typical and of a long training clip.
# Both are judgements, and decide only a warning.
_TIMES_TYPICAL, _TIMES_LONG = 4, 1.5


class Recognizer:
    """A frozen copy of a run's model or ensemble, with its preprocessing. Threads may share one.

    A source is a `Clip`, the path of a keypoint file or a video, or raw points `(T, V, C)` or `(M, T, V, C)`
    of any length. Where the source itself does not say so, `layout` names its skeleton (by default the
    model's, if the number of joints fits), and `scored` says whether the third of three channels is a
    confidence. `fps` states its frame rate, which is otherwise the file's, or else the run's. For points from
    0 to 1, `picture` states the picture's width and height, whose shape is otherwise guessed from the bones.

    Args:
        run: a checkpoint, which runs in PyTorch, or an export, which needs none. `load` takes their paths.
        device: "cpu", "cuda", "cuda:N" or "auto". An export runs on the CPU.
        precision: "fp32", or "bf16" for a checkpoint's products in bfloat16.

    Attributes:
        classes: the actions, in the order of every prediction's probabilities.
        checkpoint: the run's description and, if it came from a checkpoint, its frozen models.
        read: gives any source as a `Clip` on the model's joints, with the model's channels.

    Example:
        >>> recognizer = Recognizer.load("model.astm")  # doctest: +SKIP
        >>> recognizer.predict("clip.csv")  # doctest: +SKIP
        Prediction('wave', confidence=0.931)
    """

    def __init__(self, run: RunSpec, device: Any = "cpu", precision: str = "fp32") -> None:
        self.engine = engine_for(run, device, precision)
        self.checkpoint = self.engine.spec
        self.task, self.read = self.checkpoint.task, SourceReader(self.checkpoint)
        self.classes, self.typical_frames = self.task.actions, run.typical_frames
        self.layout, self.preprocessing = run.layout, run.preprocessing

    @classmethod
    def load(cls, run: str | os.PathLike[str], device: Any = "cpu", precision: str = "fp32") -> "Recognizer":
        """Open a run's folder, a checkpoint file or an `.astm` export."""
        return cls(load_run(run), device, precision)

    def predict(
        self,
        source: Any,
        *,
        crops: int = 1,
        layout: LayoutLike | None = None,
        scored: bool | None = None,
        fps: float | None = None,
        picture: Picture | None = None,
    ) -> Prediction:
        """Classify one clip, averaging the logits of `crops` temporal crops."""
        ((clip, prediction),) = self.classify(
            [self.read(source, layout=layout, scored=scored, fps=fps, picture=picture)], crops
        )
        return self._with_warnings(clip, prediction)

    def predict_batch(
        self,
        sources: Iterable[Any],
        *,
        crops: int = 1,
        layout: LayoutLike | None = None,
        scored: bool | None = None,
        fps: float | None = None,
        picture: Picture | None = None,
    ) -> list[Prediction]:
        """`predict` for each source, in order. Their lengths may differ; only a few are in memory at once."""
        if isinstance(sources, str | os.PathLike | Clip):
            raise TypeError("expected several sources, such as a list of paths; `predict` takes a single one")

        def clips() -> Iterator[Clip]:
            for index, source in enumerate(sources):
                with naming(f"clip {index}"):
                    clip = self.read(source, layout=layout, scored=scored, fps=fps, picture=picture)
                yield clip

        return [self._with_warnings(clip, prediction) for clip, prediction in self.classify(clips(), crops)]

    def classify(self, clips: Iterable[Clip], crops: int = 1) -> Iterator[tuple[Clip, Prediction]]:
        """Clips that came from `read`, each with its prediction, worked out in batches as they are needed."""
        remaining, crops = iter(clips), at_least_one("crops", crops)
        while batch := list(islice(remaining, self.engine.batch_size)):
            yield from zip(batch, self.task.classify(self.engine.probabilities, batch, crops), strict=True)

    def embed(
        self,
        source: Any,
        *,
        layout: LayoutLike | None = None,
        scored: bool | None = None,
        fps: float | None = None,
        picture: Picture | None = None,
    ) -> np.ndarray:
        """The pooled feature (width,) that the classifier reads; an ensemble's members side by side."""
        return np.concatenate(
            self.engine.score(
                [self._repaired(source, layout=layout, scored=scored, fps=fps, picture=picture)]
            ).embeddings,
            1,
        )[0]

    def graphs(
        self,
        source: Any,
        member: int = 0,
        *,
        layout: LayoutLike | None = None,
        scored: bool | None = None,
        fps: float | None = None,
        picture: Picture | None = None,
    ) -> list[Any]:
        """Each block's `Graphs` for the clip's main person: `static` (K, V, V), the others (K, s, V, V).

        The list is empty for a model that has none of our spatial modules. An export has no graphs to give.
        """
        return self.engine.graphs(
            self._repaired(source, layout=layout, scored=scored, fps=fps, picture=picture), member
        )

    def stream(self, window: int | None = None, hop: int | None = None, **options: Any) -> Stream:
        """Follow people frame by frame. See `Stream` for the options."""
        return Stream(self.engine, window, hop, **options)

    def timeline(
        self,
        source: Any,
        window: int | None = None,
        hop: int | None = None,
        *,
        together: bool | None = None,
        layout: LayoutLike | None = None,
        scored: bool | None = None,
        fps: float | None = None,
        picture: Picture | None = None,
    ) -> list[Segment]:
        """The actions in a long recording, by their start.

        People are labelled `together`, as one scene, if the model has several slots; otherwise each alone.
        `fps` replaces the recording's time stamps. With neither, it is taken to have the run's frame rate.
        """
        clip = self.read(source, layout=layout, scored=scored, fps=fps, picture=picture)
        actions = find_actions(self.engine, clip, together, window, hop)
        return [in_file_terms(action, clip, self.checkpoint.frame_rate) for action in actions]

    def warn_if_long(self, clip: Clip, prediction: Prediction) -> None:
        """Point to `timeline` if one label is unlikely to do for the whole clip."""
        limit = max(_TIMES_TYPICAL * self.typical_frames, _TIMES_LONG * self.checkpoint.long_frames)
        if prediction.frames > limit * self.task.pace(clip.fps):
            warnings.warn(
                f"{clip.name or 'the clip'} has {prediction.frames:,} frames, and the training clips "
                f"typically {self.typical_frames}, so one label may not do; --timeline, or "
                "Recognizer.timeline, labels each part of it",
                stacklevel=4,
            )

    def _with_warnings(self, clip: Clip, prediction: Prediction) -> Prediction:
        self.warn_if_long(clip, prediction)
        if prediction.left_out:
            people = ", ".join(map(str, prediction.left_out))
            warnings.warn(
                f"{clip.name or 'the clip'} has more people than the model has slots; "
                f"left out passers-by and those who move least: person {people} (counting from 0)",
                stacklevel=3,
            )
        return prediction

    def _repaired(self, source: Any, **reading: Any) -> RepairedClip:
        return repair_clip(self.read(source, **reading), self.layout, self.preprocessing)
