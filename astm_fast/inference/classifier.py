"""From raw clips to predictions. Streams, timelines and the `Recognizer` are built on this."""

import os
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from astm_fast.checkpoint import Checkpoint
from astm_fast.data import Clip, NobodyError, as_clip
from astm_fast.data.clip import TOO_DOUBTFUL
from astm_fast.data.pipeline.options import Crop
from astm_fast.data.pipeline.preprocessing import RepairedClip, preprocess, repair_clip
from astm_fast.data.readers.errors import naming
from astm_fast.devices import choose_device
from astm_fast.inference.prediction import Prediction, at_least_one
from astm_fast.inference.scoring import BATCH_SIZE, Scorer
from astm_fast.layouts import LayoutLike


class ClipClassifier:
    """A frozen copy of a checkpoint's members on `device`, with their preprocessing."""

    def __init__(self, checkpoint: Checkpoint, device: str | torch.device = "cpu") -> None:
        self.device = choose_device(device)
        self._scorer = Scorer(checkpoint, self.device)
        self.checkpoint = self._scorer.checkpoint
        self.classes = list(checkpoint.classes)
        self.layout = checkpoint.layout
        self.preprocessing = checkpoint.preprocessing
        self.typical_frames = checkpoint.typical_frames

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
            doubtful = clip.scored and np.isfinite(clip.points).any() and not clip.believed().any()
            clip = clip.to_form(self.layout, wanted.dims, wanted.scored)
            if not (np.abs(clip.points[..., : clip.dims]) > 0).any():
                raise NobodyError(f"nobody is in it: {TOO_DOUBTFUL}") if doubtful else NobodyError
        return clip

    def classify(self, clips: Iterable[Clip], crops: int = 1) -> Iterator[tuple[Clip, Prediction]]:
        """Clips that came from `read`, each with its prediction, worked out in batches as they are needed."""
        remaining, crops = iter(clips), at_least_one("crops", crops)
        while batch := list(islice(remaining, BATCH_SIZE[self.device.type])):
            yield from zip(batch, self._classify(batch, crops), strict=True)

    def _classify(self, clips: Sequence[Clip], crops: int) -> list[Prediction]:
        repaired = [self._repair(clip) for clip in clips]
        scores = self._scorer(partial(self._model_input, repaired), crops)
        probabilities = torch.from_numpy(scores.logits).softmax(1, torch.float32).numpy()
        posture = self.checkpoint.posture
        predictions = []
        for i, (points, left_out) in enumerate(repaired):
            if not np.isfinite(probabilities[i]).all():
                raise ValueError(f"{clips[i].name or 'the clip'}: the model's scores are not finite")
            body = points[0, :, :, : self.preprocessing.dims]
            oddity = posture.oddity(body, self.layout) if posture else None
            predictions.append(
                Prediction(
                    self.classes,
                    probabilities[i],
                    left_out,
                    familiarity=0.0 if oddity else float(scores.familiarity[i]),
                    oddity=oddity,
                    frames=len(body),
                )
            )
        return predictions

    def _repair(self, clip: Clip) -> RepairedClip:
        return repair_clip(clip, self.layout, self.preprocessing)

    def _model_input(self, clips: Sequence[RepairedClip], streams: str, crop: Crop = (0, 1)) -> Tensor:
        return preprocess(clips, self.layout, self.preprocessing, streams, crop, self.device)
