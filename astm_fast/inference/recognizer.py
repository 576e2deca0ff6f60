"""A trained run, ready to classify raw points."""

import copy
import os
import warnings
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from astm_fast.data.clip import Clip
from astm_fast.data.pipeline.options import Picture
from astm_fast.data.pipeline.preprocessing import RepairedClip, repair_clip
from astm_fast.data.readers.errors import naming
from astm_fast.engines.choice import engine_for, load_run, save_run
from astm_fast.engines.engine import Engine
from astm_fast.inference.explanation import Explanation, explain_clip
from astm_fast.inference.segments import Segment
from astm_fast.inference.sources import SourceReader
from astm_fast.inference.stream import Stream
from astm_fast.inference.timeline import find_actions, in_file_terms
from astm_fast.layouts import LayoutLike
from astm_fast.runs import RunSpec
from astm_fast.runs.answers import check_new_class, with_class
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
    `format` names a file's format, in place of detection.
    `min_familiarity` is the limit from which a clip or a window is known; by default 0.5.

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
        self._use(engine_for(run, device, precision))

    def _use(self, engine: Engine) -> None:
        run = engine.spec
        self.engine, self.checkpoint, self.task, self.read = engine, run, run.task, SourceReader(run)
        self.classes, self.typical_frames = self.task.actions, run.typical_frames
        self.layout, self.preprocessing = run.layout, run.preprocessing

    @classmethod
    def load(cls, run: str | os.PathLike[str], device: Any = "cpu", precision: str = "fp32") -> "Recognizer":
        """Open a run's folder, a checkpoint file or an `.astm` export."""
        return cls(load_run(run), device, precision)

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write what `load` opens, and return the file.

        Args:
            path: a folder or a `.safetensors` file; or an `.astm` file, if this came from one.
        """
        return save_run(self.checkpoint, path)

    def with_class(self, name: str, clips: Iterable[Any], **reading: Any) -> "Recognizer":
        """A recognizer that also knows the class `name`, with no training. This one stays as it is.

        Args:
            name: the new class, which comes last in `classes`. "unknown" adds examples of what to reject.
            clips: sources that show it; three or more, and best of different people.
            **reading: `layout`, `scored`, `fps`, `format` and `picture`, as for `predict`.

        Example:
            >>> recognizer.with_class("bow", ["a.npy", "b.npy", "c.npy"]).save("more")  # doctest: +SKIP
        """
        check_new_class(self.checkpoint, name)
        repaired = list(self._repair_each(clips, **reading))
        if not repaired:
            raise ValueError(f"the class {name!r} needs at least one clip")
        embeddings = self._embeddings(repaired)
        if not all(np.isfinite(own).all() for own in embeddings):
            raise ValueError(f"the model's scores for the clips of {name!r} are not finite")
        bodies = [clip.points[0, :, :, : self.preprocessing.dims] for clip in repaired]
        recognizer = copy.copy(self)
        recognizer._use(self.engine.serving(with_class(self.checkpoint, name, embeddings, bodies)))
        return recognizer

    def predict(
        self,
        source: Any,
        *,
        crops: int = 1,
        min_familiarity: float | None = None,
        layout: LayoutLike | None = None,
        scored: bool | None = None,
        fps: float | None = None,
        format: str | None = None,
        picture: Picture | None = None,
    ) -> Prediction:
        """Classify one clip, averaging the logits of `crops` temporal crops."""
        ((clip, prediction),) = self.classify(
            [self.read(source, layout=layout, scored=scored, fps=fps, format=format, picture=picture)],
            crops,
            min_familiarity,
        )
        return self._with_warnings(clip, prediction)

    def predict_batch(
        self,
        sources: Iterable[Any],
        *,
        crops: int = 1,
        min_familiarity: float | None = None,
        layout: LayoutLike | None = None,
        scored: bool | None = None,
        fps: float | None = None,
        format: str | None = None,
        picture: Picture | None = None,
    ) -> list[Prediction]:
        """`predict` for each source, in order. Their lengths may differ; only a few are in memory at once."""
        clips = self._read_each(
            sources, layout=layout, scored=scored, fps=fps, format=format, picture=picture
        )
        answers = self.classify(clips, crops, min_familiarity)
        return [self._with_warnings(clip, prediction) for clip, prediction in answers]

    def classify(
        self, clips: Iterable[Clip], crops: int = 1, min_familiarity: float | None = None
    ) -> Iterator[tuple[Clip, Prediction]]:
        """Clips that came from `read`, each with its prediction, worked out in batches as they are needed."""
        remaining, crops = iter(clips), at_least_one("crops", crops)
        task = self.task.with_limit(min_familiarity)
        while batch := list(islice(remaining, self.engine.batch_size)):
            yield from zip(batch, task.classify(self.engine.probabilities, batch, crops), strict=True)

    def embed(
        self,
        source: Any,
        *,
        layout: LayoutLike | None = None,
        scored: bool | None = None,
        fps: float | None = None,
        format: str | None = None,
        picture: Picture | None = None,
    ) -> np.ndarray:
        """The pooled feature (width,) that the classifier reads; an ensemble's members side by side.

        A list of N paths, `Clip`s or arrays of whole clips gives (N, width).
        """
        reading: Any = {"layout": layout, "scored": scored, "fps": fps, "format": format, "picture": picture}
        if not _is_list_of_sources(source):
            return np.concatenate(self.engine.score([self._repaired(source, **reading)]).embeddings, 1)[0]
        if not source:
            raise ValueError("the list of clips is empty")
        return np.concatenate(self._embeddings(self._repair_each(source, **reading)), 1)

    def explain(
        self,
        source: Any,
        against: str | None = None,
        *,
        label: str | None = None,
        action: Segment | None = None,
        **reading: Any,
    ) -> Explanation:
        """How much each joint and each frame of a clip speaks for its class, and against another one.

        Args:
            against: that other class; by default the likeliest of the rest.
            label: the class to explain; by default the likeliest, or that of `action`.
            action: one that `timeline` found in `source`, to explain in place of the whole.
            **reading: `layout`, `scored`, `fps`, `format` and `picture`, as for `predict`.

        Example:
            >>> recognizer.explain("clip.csv", against="clap").top(2)  # doctest: +SKIP
            [('right_hand', 2.9), ('right_wrist', 2.1)]
        """
        return explain_clip(self.engine, self.read(source, **reading), label, against, action)

    def graphs(
        self,
        source: Any,
        member: int = 0,
        *,
        layout: LayoutLike | None = None,
        scored: bool | None = None,
        fps: float | None = None,
        format: str | None = None,
        picture: Picture | None = None,
    ) -> list[Any]:
        """Each block's `Graphs` for the clip's main person: `static` (K, V, V), the others (K, s, V, V).

        The list is empty for a model that has none of our spatial modules. An export has no graphs to give.
        """
        return self.engine.graphs(
            self._repaired(source, layout=layout, scored=scored, fps=fps, format=format, picture=picture),
            member,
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
        min_familiarity: float | None = None,
        layout: LayoutLike | None = None,
        scored: bool | None = None,
        fps: float | None = None,
        format: str | None = None,
        picture: Picture | None = None,
    ) -> list[Segment]:
        """The actions in a long recording, by their start.

        People are labelled `together`, as one scene, if the model has several slots; otherwise each alone.
        `fps` replaces the recording's time stamps. With neither, it is taken to have the run's frame rate.
        """
        clip = self.read(source, layout=layout, scored=scored, fps=fps, format=format, picture=picture)
        actions = find_actions(self.engine, clip, together, window, hop, min_familiarity)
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

    def _read_each(self, sources: Iterable[Any], **reading: Any) -> Iterator[Clip]:
        if isinstance(sources, str | os.PathLike | Clip):
            raise TypeError("expected several sources, such as a list of paths; `predict` takes a single one")
        for index, source in enumerate(sources):
            with naming(f"clip {index}"):
                clip = self.read(source, **reading)
            yield clip

    def _repaired(self, source: Any, **reading: Any) -> RepairedClip:
        return repair_clip(self.read(source, **reading), self.layout, self.preprocessing)

    def _repair_each(self, sources: Iterable[Any], **reading: Any) -> Iterator[RepairedClip]:
        for clip in self._read_each(sources, **reading):
            yield repair_clip(clip, self.layout, self.preprocessing)

    def _embeddings(self, clips: Iterable[RepairedClip]) -> list[np.ndarray]:
        """Each member's (N, width), worked out in batches."""
        remaining, batches = iter(clips), []
        while batch := list(islice(remaining, self.engine.batch_size)):
            batches.append(self.engine.score(batch).embeddings)
        return [np.concatenate(own) for own in zip(*batches, strict=True)]


def _is_list_of_sources(source: Any) -> bool:
    """Nested lists of numbers, and a list of frames (V, C), are the points of one clip."""
    return isinstance(source, list | tuple) and all(
        isinstance(item, str | os.PathLike | Clip) or getattr(item, "ndim", 0) >= 3 for item in source
    )
