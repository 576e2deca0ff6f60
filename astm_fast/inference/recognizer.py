"""A trained run, ready to classify raw points."""

import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from astm_fast.checkpoint import load_checkpoint
from astm_fast.data import Clip
from astm_fast.data.readers.errors import naming
from astm_fast.inference.classifier import ClipClassifier
from astm_fast.inference.prediction import Prediction, at_least_one
from astm_fast.inference.segments import Segment
from astm_fast.inference.sliding import pace_of
from astm_fast.inference.stream import Stream
from astm_fast.inference.timeline import find_actions, in_file_terms, main_action
from astm_fast.layouts import LayoutLike
from astm_fast.nn import Graphs

# A recording is taken for several actions beyond these multiples of the typical and of a long training clip.
_TIMES_TYPICAL, _TIMES_LONG = 4, 1.5


class Recognizer(ClipClassifier):
    """A frozen copy of a run's model or ensemble, with its preprocessing. Threads may share one.

    A source is a `Clip`, a clip's path, or raw points `(T, V, C)` or `(M, T, V, C)` of any length. Where the
    source itself does not say so, `layout` names its skeleton (by default the model's, if the number of
    joints fits), and `scored` says whether the third of three channels is a confidence.
    """

    @classmethod
    def load(
        cls, run: str | os.PathLike[str], device: str | torch.device = "cpu", precision: str = "fp32"
    ) -> "Recognizer":
        """Open a run's folder or a checkpoint file. With the `precision` "bf16", products are in bfloat16."""
        return cls(load_checkpoint(run), device, precision)

    def predict(
        self, source: Any, *, crops: int = 1, layout: LayoutLike | None = None, scored: bool | None = None
    ) -> Prediction:
        """Classify one clip, averaging the logits of `crops` temporal crops."""
        clip = self.read(source, layout=layout, scored=scored)
        return self._with_warnings(clip, self._classify([clip], at_least_one("crops", crops))[0])

    def predict_batch(
        self,
        sources: Iterable[Any],
        *,
        crops: int = 1,
        layout: LayoutLike | None = None,
        scored: bool | None = None,
    ) -> list[Prediction]:
        """`predict` for each source, in order. Their lengths may differ; only a few are in memory at once."""
        if isinstance(sources, str | os.PathLike | Clip):
            raise TypeError("expected several sources, such as a list of paths; `predict` takes a single one")

        def clips() -> Iterator[Clip]:
            for index, source in enumerate(sources):
                with naming(f"clip {index}"):
                    clip = self.read(source, layout=layout, scored=scored)
                yield clip

        return [self._with_warnings(clip, prediction) for clip, prediction in self.classify(clips(), crops)]

    def embed(
        self, source: Any, *, layout: LayoutLike | None = None, scored: bool | None = None
    ) -> np.ndarray:
        """The pooled feature (width,) that the classifier reads; an ensemble's members side by side."""
        clips = [self._repair(self.read(source, layout=layout, scored=scored))]
        embeddings = []
        for member, model in zip(self.checkpoint.members, self._scorer.models, strict=True):
            _, own = model(self._model_input(clips, member.streams))
            embeddings.append(own)
        return torch.cat(embeddings, 1)[0].float().cpu().numpy()

    def graphs(
        self, source: Any, member: int = 0, *, layout: LayoutLike | None = None, scored: bool | None = None
    ) -> list[Graphs]:
        """Each block's graphs for the clip's main person: `static` (K, V, V), the others (K, s, V, V).

        The list is empty for a model that has none of our spatial modules.
        """
        clip = self._repair(self.read(source, layout=layout, scored=scored))
        x = self._model_input([clip], self.checkpoint.members[member].streams)
        return self._scorer.models[member].graphs(x)

    def stream(self, window: int | None = None, hop: int | None = None, **options: Any) -> Stream:
        """Follow people frame by frame. See `Stream` for the options."""
        return Stream(self, window, hop, **options)

    def timeline(
        self,
        source: Any,
        window: int | None = None,
        hop: int | None = None,
        *,
        together: bool | None = None,
        fps: float | None = None,
        layout: LayoutLike | None = None,
        scored: bool | None = None,
    ) -> list[Segment]:
        """The actions in a long recording, by their start.

        People are labelled `together`, as one scene, if the model has several slots; otherwise each alone.
        `fps` replaces the recording's time stamps. With neither, it is taken to have the run's frame rate.
        """
        clip = self.read(source, layout=layout, scored=scored, fps=fps)
        together = self.preprocessing.num_person > 1 if together is None else together
        actions = find_actions(self, clip, together, window, hop)
        return [in_file_terms(action, clip, self.checkpoint.frame_rate) for action in actions]

    def warn_if_long(self, clip: Clip, prediction: Prediction) -> None:
        """Point to `timeline` if one label is unlikely to do for the whole clip."""
        limit = max(_TIMES_TYPICAL * self.typical_frames, _TIMES_LONG * self.checkpoint.long_frames)
        if prediction.frames > limit * pace_of(self.checkpoint, clip.fps):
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
                f"left out those who move least: person {people} (counting from 0)",
                stacklevel=3,
            )
        return prediction

    def _classify(self, clips: Sequence[Clip], crops: int) -> list[Prediction]:
        if self.checkpoint.framing is None:
            return super()._classify(clips, crops)
        if crops > 1:
            raise ValueError("crops are for a model of cut clips; this one gives a class for each frame")
        return [main_action(self, clip) for clip in clips]
