"""From raw clips to predictions. Streams, timelines and the `Recognizer` are built on this."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from astm_fast.checkpoint import Checkpoint
from astm_fast.data import Clip, NobodyError, as_clip
from astm_fast.data.clip import TOO_DOUBTFUL
from astm_fast.data.detect import Reading
from astm_fast.data.pipeline.model_input import preprocess
from astm_fast.data.pipeline.options import Crop
from astm_fast.data.pipeline.preprocessing import RepairedClip, repair_clip
from astm_fast.data.pipeline.repair import repair
from astm_fast.data.readers.errors import naming
from astm_fast.data.rows import at_rate
from astm_fast.devices import choose_device
from astm_fast.inference.prediction import Prediction, at_least_one
from astm_fast.inference.scoring import BATCH_SIZE, Scorer
from astm_fast.inference.sliding import check_fps
from astm_fast.layouts import LayoutLike
from astm_fast.video import PoseOptions, is_video, read_video


class _NotFinite(ValueError):
    def __init__(self, row: int) -> None:
        super().__init__("the model's scores are not finite")
        self.row = row


class ClipClassifier:
    """A frozen copy of a checkpoint's members on `device`, with their preprocessing.

    `classes` are the actions alone, without the background of a run that was trained on recordings.
    """

    def __init__(
        self, checkpoint: Checkpoint, device: str | torch.device = "cpu", precision: str = "fp32"
    ) -> None:
        self.device = choose_device(device)
        self._scorer = Scorer(checkpoint, self.device, precision)
        self.checkpoint = self._scorer.checkpoint
        self.classes = list(checkpoint.classes[: checkpoint.background])
        self.layout = checkpoint.layout
        self.preprocessing = checkpoint.preprocessing
        self.typical_frames = checkpoint.typical_frames
        self.reading = Reading.from_dict(checkpoint.reading)

    def read(
        self,
        source: Any,
        *,
        layout: LayoutLike | None = None,
        scored: bool | None = None,
        fps: float | None = None,
    ) -> Clip:
        """The source as the model takes it: on the model's joints, with the model's channels."""
        wanted = self.preprocessing
        check_fps(fps)
        if isinstance(source, str | os.PathLike) and is_video(source) and not os.path.isdir(source):
            source = read_video(source, PoseOptions(trained_with=self.checkpoint.reading.get("estimator")))
        defaults: Any = {"default_layout": self.layout, "default_scored": wanted.dims == 2}
        clip = as_clip(source, layout, scored=scored, fps=fps, reading=self.reading, **defaults)
        fits = clip.layout is self.layout and (clip.dims, clip.scored) == (wanted.dims, wanted.scored)
        if fits and not isinstance(source, Clip):  # `as_clip` has checked all that it made itself
            return clip
        if fps and isinstance(source, Clip):
            clip = replace(clip, **at_rate(fps, clip.frame_numbers, clip.points.shape[1]))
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

    def repair_all(self, points: np.ndarray) -> list[RepairedClip | None]:
        """Clips (N, M, T, V, C) in the model's form, repaired in one go. One with nobody in it is None."""
        repaired = repair(points, self.layout, self.preprocessing)
        slots = self.preprocessing.num_person
        return [
            RepairedClip(clip[:people, :frames], tuple(sorted(order[slots:people].tolist())))
            if people
            else None
            for clip, frames, order, people in zip(*repaired, strict=True)
        ]

    def predict_repaired(self, clips: Sequence[RepairedClip], crops: int = 1) -> list[Prediction]:
        """For one batch, from a model of cut clips."""
        probabilities, familiarity = self._probabilities(clips, crops)
        posture = self.checkpoint.posture
        predictions = []
        for i, (points, left_out) in enumerate(clips):
            body = points[0, :, :, : self.preprocessing.dims]
            oddity = posture.oddity(body, self.layout) if posture else None
            predictions.append(
                Prediction(
                    self.classes,
                    probabilities[i],
                    left_out,
                    familiarity=0.0 if oddity else float(familiarity[i]),
                    oddity=oddity,
                    frames=len(body),
                )
            )
        return predictions

    def step_probabilities(self, windows: Sequence[RepairedClip]) -> np.ndarray:
        """For one batch, from a model with a class for each frame: (N, steps, actions + 1)."""
        return self._probabilities(windows)[0].swapaxes(1, 2)

    def _classify(self, clips: Sequence[Clip], crops: int) -> list[Prediction]:
        try:
            return self.predict_repaired([self._repair(clip) for clip in clips], crops)
        except _NotFinite as error:
            raise ValueError(f"{clips[error.row].name or 'the clip'}: {error}") from None

    def _probabilities(self, clips: Sequence[RepairedClip], crops: int = 1) -> tuple[np.ndarray, np.ndarray]:
        """Those, and the clips' familiarities."""
        scores = self._scorer(partial(self._model_input, clips), crops)
        probabilities = torch.from_numpy(scores.logits).softmax(1, torch.float32).numpy()
        if not (finite := np.isfinite(probabilities)).all():
            raise _NotFinite(int(np.argwhere(~finite)[0, 0]))
        return probabilities, scores.familiarity

    def _repair(self, clip: Clip) -> RepairedClip:
        return repair_clip(clip, self.layout, self.preprocessing)

    def _model_input(self, clips: Sequence[RepairedClip], streams: str, crop: Crop = (0, 1)) -> Tensor:
        return preprocess(clips, self.layout, self.preprocessing, streams, crop, self.device)
