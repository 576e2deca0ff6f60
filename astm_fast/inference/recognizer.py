"""A trained run, ready to classify raw points."""

import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from astm_fast.checkpoint import Checkpoint, Member, load_checkpoint, weighted_mean
from astm_fast.data import Clip, NobodyError, as_clip
from astm_fast.data.pipeline.options import Crop
from astm_fast.data.pipeline.preprocessing import RepairedClip, preprocess, repair_clip
from astm_fast.data.readers.errors import naming
from astm_fast.devices import choose_device
from astm_fast.inference.prediction import Prediction, at_least_one
from astm_fast.inference.stream import Stream
from astm_fast.inference.timeline import Segment, label_recording
from astm_fast.layouts import LayoutLike
from astm_fast.models import freeze
from astm_fast.models.network import Network
from astm_fast.nn import Graphs

_BATCH_SIZE = {"cpu": 16, "cuda": 128}
# A recording is taken for several actions beyond these multiples of the typical and of a long training clip.
_TIMES_TYPICAL, _TIMES_LONG = 4, 1.5


class Recognizer:
    """A frozen copy of a run's model or ensemble, with its preprocessing. Threads may share one.

    A source is a `Clip`, a clip's path, or raw points `(T, V, C)` or `(M, T, V, C)` of any length. Where the
    source itself does not say so, `layout` names its skeleton (by default the model's, if the number of
    joints fits), and `scored` says whether the third of three channels is a confidence.
    """

    def __init__(self, checkpoint: Checkpoint, device: str | torch.device = "cpu") -> None:
        self.device = choose_device(device)
        members = [replace(m, model=freeze(m.model).to(self.device)) for m in checkpoint.members]
        self.checkpoint = replace(checkpoint, members=members, progress=None)
        self.classes = list(checkpoint.classes)
        self.layout = checkpoint.layout
        self.preprocessing = checkpoint.preprocessing
        self.typical_frames = checkpoint.typical_frames

    @classmethod
    def load(cls, run: str | os.PathLike[str], device: str | torch.device = "cpu") -> "Recognizer":
        """Open a run's folder or a checkpoint file."""
        return cls(load_checkpoint(run), device)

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
        """The pooled feature that the classifier reads; an ensemble's members side by side."""
        clips = [self._repair(self.read(source, layout=layout, scored=scored))]
        features = [member.model.embed(self._input(clips, member)) for member in self.checkpoint.members]
        return torch.cat(features, 1)[0].float().cpu().numpy()

    def graphs(
        self, source: Any, member: int = 0, *, layout: LayoutLike | None = None, scored: bool | None = None
    ) -> list[Graphs]:
        """Each block's graphs for the clip's main person: `static` (K, V, V), the others (K, s, V, V)."""
        chosen = self.checkpoint.members[member]
        x = self._input([self._repair(self.read(source, layout=layout, scored=scored))], chosen)
        return [
            Graphs(static.cpu(), None if adaptive is None else adaptive[0, 0].cpu(), fused[0, 0].cpu())
            for static, adaptive, fused in chosen.model.graphs(x)
        ]

    def stream(self, window: int | None = None, hop: int | None = None, **options: Any) -> Stream:
        """Follow people frame by frame. See `Stream` for the options."""
        return Stream(self, *self._window_and_hop(window, hop), **options)

    def timeline(
        self,
        source: Any,
        window: int | None = None,
        hop: int | None = None,
        *,
        together: bool | None = None,
        layout: LayoutLike | None = None,
        scored: bool | None = None,
    ) -> list[Segment]:
        """Cut a long recording into labelled segments.

        People are labelled `together`, as one scene, if the model has several slots; otherwise each alone.
        """
        clip = self.read(source, layout=layout, scored=scored)
        together = self.preprocessing.num_person > 1 if together is None else together
        return label_recording(self, clip, *self._window_and_hop(window, hop), together)

    def read(self, source: Any, *, layout: LayoutLike | None = None, scored: bool | None = None) -> Clip:
        """The source as the model takes it: on the model's joints, with the model's channels."""
        wanted = self.preprocessing
        clip = as_clip(
            source, layout, scored=scored, default_layout=self.layout, default_scored=wanted.dims == 2
        )
        fits = clip.layout is self.layout and (clip.dims, clip.scored) == (wanted.dims, wanted.scored)
        if fits and clip is not source:  # `as_clip` has checked all that it made itself
            return clip
        with naming(source if isinstance(source, str | os.PathLike) else clip.name or "the clip"):
            if clip.points.ndim != 4 or (clip.layout and clip.layout.num_joints != clip.points.shape[2]):
                raise ValueError(f"expected points (M, T, V, C) that fit its layout, not {clip.points.shape}")
            clip = clip.to_form(self.layout, wanted.dims, wanted.scored)
            if not (np.abs(clip.points[..., : clip.dims]) > 0).any():
                raise NobodyError
        return clip

    def classify(self, clips: Iterable[Clip], crops: int = 1) -> Iterator[tuple[Clip, Prediction]]:
        """Clips that came from `read`, each with its prediction, worked out in batches as they are needed."""
        remaining, crops = iter(clips), at_least_one("crops", crops)
        while batch := list(islice(remaining, _BATCH_SIZE[self.device.type])):
            yield from zip(batch, self._classify(batch, crops), strict=True)

    def warn_if_long(self, clip: Clip, prediction: Prediction) -> None:
        """Point to `timeline` if one label is unlikely to do for the whole clip."""
        limit = max(_TIMES_TYPICAL * self.typical_frames, _TIMES_LONG * self.checkpoint.long_frames)
        if prediction.frames > limit:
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
        run, repaired = self.checkpoint, [self._repair(clip) for clip in clips]
        with torch.no_grad():
            logits, familiarities = zip(
                *(self._run(member, repaired, crops) for member in run.members), strict=True
            )
        probabilities = run.fuse(logits).softmax(1, torch.float32).cpu().numpy()
        familiarity = weighted_mean(familiarities, [member.weight for member in run.members]).tolist()
        predictions = []
        for i, (points, left_out) in enumerate(repaired):
            if not np.isfinite(probabilities[i]).all():
                raise ValueError(f"{clips[i].name or 'the clip'}: the model's scores are not finite")
            body = points[0, :, :, : self.preprocessing.dims]
            oddity = run.posture.oddity(body, self.layout) if run.posture else None
            predictions.append(
                Prediction(
                    self.classes,
                    probabilities[i],
                    left_out,
                    familiarity=0.0 if oddity else familiarity[i],
                    oddity=oddity,
                    frames=len(body),
                )
            )
        return predictions

    def _run(self, member: Member, clips: Sequence[RepairedClip], crops: int) -> tuple[Tensor, np.ndarray]:
        """The member's logits and familiarity for each clip, from the mean over its crops."""
        x = torch.cat([self._input(clips, member, (crop, crops)) for crop in range(crops)])
        if member.prototypes is None or not isinstance(member.model, Network):
            return member.model(x).unflatten(0, (crops, -1)).mean(0), np.ones(len(clips))
        embeddings = member.model.embed(x).unflatten(0, (crops, -1)).mean(0)
        return member.model.head(embeddings), member.prototypes.familiarity(embeddings.float().cpu().numpy())

    def _repair(self, clip: Clip) -> RepairedClip:
        return repair_clip(clip, self.layout, self.preprocessing)

    def _input(self, clips: Sequence[RepairedClip], member: Member, crop: Crop = (0, 1)) -> Tensor:
        return preprocess(clips, self.layout, self.preprocessing, member.streams, crop, self.device)

    def _window_and_hop(self, window: int | None, hop: int | None) -> tuple[int, int]:
        window = self.typical_frames if window is None else at_least_one("window", window)
        return window, max(window // 8, 1) if hop is None else at_least_one("hop", hop)
