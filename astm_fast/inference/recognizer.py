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
    """A trained model or ensemble with its preprocessing, frozen for inference. Threads may share one.

    Its methods take a *source*: a `Clip`, the path of a keypoint file or a video, or raw points `(T, V, C)`
    or `(M, T, V, C)` of any length, with NaN or zeros for a missing joint.

    Args:
        run: a checkpoint, which runs in PyTorch, or an export, which needs none. `load` takes their paths.
        device, precision: as for `load`.

    Attributes:
        classes: the actions, in the order of every prediction's probabilities.
        layout: the skeleton that the model takes. Sources on another one are mapped to it by joint names.
        checkpoint: the run's description and, if it came from a checkpoint, its frozen models.
        read: a function that gives any source as a `Clip` on the model's joints, with the model's channels.

    Example:
        >>> recognizer = Recognizer.load("run")
        >>> recognizer.classes
        ['kick', 'squat', 'wave']
        >>> recognizer.predict("wave.npy").label
        'wave'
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
        """Open a trained run.

        Args:
            run: a run's folder, a checkpoint file or an `.astm` export.
            device: "cpu", "cuda", "cuda:N" or "auto". An export runs on the CPU.
            precision: of a checkpoint's products: "fp32", "bf16", or on a CPU "int8", which needs no
                calibration data.

        Raises:
            ValueError: there is no such run, it is damaged, or its model is not registered.

        Example:
            >>> Recognizer.load("model.astm").layout.name
            'kinect20'
        """
        return cls(load_run(run), device, precision)

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write what `load` opens, as after `with_class`.

        Args:
            path: a folder or a `.safetensors` file; or an `.astm` file, if this came from one.

        Returns:
            The file.

        Example:
            >>> Recognizer.load("run").save("copy").name
            'model.safetensors'
        """
        return save_run(self.checkpoint, path)

    def with_class(self, name: str, clips: Iterable[Any], **reading: Any) -> "Recognizer":
        """A recognizer that also knows the class `name`, with no training. This one stays as it is.

        Args:
            name: the new class, which comes last in `classes`. "unknown" adds examples of what to reject.
            clips: sources that show it; three or more, and best of different people.
            **reading: `layout`, `scored`, `fps`, `format` and `picture`, as for `predict`.

        Raises:
            ValueError: the run has the class already, or it learnt from uncut recordings.

        Example:
            >>> from astm_fast.data.synthetic import synthetic_clips
            >>> bows = [clip for clip in synthetic_clips(train=4, test=0) if clip.label == "bow"]
            >>> more = Recognizer.load("run").with_class("bow", bows[:3])
            >>> more.classes, more.predict(bows[3]).label
            (['kick', 'squat', 'wave', 'bow'], 'bow')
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
        """Classify one clip.

        Args:
            source: a `Clip`, the path of a keypoint file or a video, or points (T, V, C) or (M, T, V, C).
            crops: how many crops of the clip's frames are classified, with their logits averaged.
            min_familiarity: the limit from which a prediction is `known`; by default 0.5.
            layout: the source's skeleton, if it does not say. By default the model's, if the joints fit.
            scored: whether the third of three channels is a confidence, if the source does not say.
            fps: its frame rate, which is otherwise the file's, or else the run's.
            format: a file's format, in place of detection.
            picture: for points from 0 to 1, the picture's width and height. Otherwise the bones' lengths
                suggest its shape.

        Returns:
            A `Prediction`. It comes with a warning if the clip is far longer than the training clips, or has
            more people than the model has slots.

        Raises:
            NobodyError: the clip shows nobody. This is a `ValueError`, from `astm_fast.data`.
            ValueError: the source cannot be read, or its joints or channels do not fit the model.

        Example:
            >>> points = np.load("wave.npy")
            >>> prediction = Recognizer.load("run").predict(points, crops=3)
            >>> prediction.label, prediction.known
            ('wave', True)
        """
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
        """`predict` for each of `sources`, with the same options and errors, but in batches.

        Their lengths may differ, and only a few are in memory at once.

        Returns:
            A `Prediction` for each, in order.

        Example:
            >>> from astm_fast.data import list_clips
            >>> predictions = Recognizer.load("run").predict_batch(list_clips("clips/kick")[:3])
            >>> [prediction.label for prediction in predictions]
            ['kick', 'kick', 'kick']
        """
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
        """The pooled feature that the classifier reads, for clustering or search.

        The options and errors are those of `predict`.

        Args:
            source: one source, or a list of N paths, `Clip`s or arrays of whole clips.

        Returns:
            An array (width,), or (N, width) for a list. An ensemble's members stand side by side.

        Example:
            >>> Recognizer.load("run").embed(["wave.npy", "clips/kick/0.npy"]).shape
            (2, 16)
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
            source: as for `predict`.
            against: that other class; by default the likeliest of the rest.
            label: the class to explain; by default the likeliest, or that of `action`.
            action: one that `timeline` found in `source`, to explain in place of the whole.
            **reading: `layout`, `scored`, `fps`, `format` and `picture`, as for `predict`.

        Returns:
            An `Explanation`.

        Example:
            >>> Recognizer.load("run").explain("wave.npy", against="kick")
            Explanation('wave', against='kick', lead=...)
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
        """The graphs over the joints that each block applies to a clip's main person.

        Args:
            source: as for `predict`, as are the keywords.
            member: the index of the model, in an ensemble.

        Returns:
            For each block, tensors indexed [..., source joint, target joint]: `static` (K, V, V) for K kinds
            of edge; `adaptive` (K, s, V, V), from the movement in each of s segments of the clip, or None;
            and `fused`, which the block applies. A model with none of our spatial modules gives [].

        Raises:
            ValueError: this is an export, which has no graphs to give.

        Example:
            >>> first = Recognizer.load("run").graphs("wave.npy")[0]
            >>> first.static.shape, first.adaptive.shape
            (torch.Size([3, 20, 20]), torch.Size([3, 4, 20, 20]))
        """
        return self.engine.graphs(
            self._repaired(source, layout=layout, scored=scored, fps=fps, format=format, picture=picture),
            member,
        )

    def stream(self, window: int | None = None, hop: int | None = None, **options: Any) -> Stream:
        """Follow people live, a frame at a time.

        Args:
            window, hop, **options: those of `Stream`.

        Returns:
            A new `Stream`. Use one for each camera.

        Example:
            >>> stream = Recognizer.load("run").stream(fps=30)
            >>> for points in np.load("session.npy"):
            ...     answers = stream.push(points)
            >>> answers[0].label
            'kick'
        """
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
        """Find the actions in a long recording, from windows that slide over it.

        Args:
            source: as for `predict`, as are the other keywords and the errors.
            window, hop: the frames in a window, and between two of them. By default they suit the run.
            together: label everyone as one scene, and not each person alone. That is the default for a model
                with several slots.
            fps: replaces the recording's time stamps. With neither, it has the run's frame rate.

        Returns:
            `Segment`s, by their start. Frames in which nothing known happens belong to none.

        Example:
            >>> [action.label for action in Recognizer.load("run").timeline("session.npy")]
            ['wave', 'kick']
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
