"""From whatever a caller has, an array, a file, a video or a `Clip`, to points that a run can take."""

import os
from dataclasses import replace
from typing import Any

import numpy as np

from astm_fast import video
from astm_fast.data.clip import TOO_DOUBTFUL, Clip, NobodyError
from astm_fast.data.detect import Reading
from astm_fast.data.pipeline.options import Picture
from astm_fast.data.pipeline.picture import check_takes_picture, to_pixels
from astm_fast.data.readers.errors import naming
from astm_fast.data.reading import as_clip
from astm_fast.data.rows import at_rate
from astm_fast.layouts import LayoutLike
from astm_fast.runs import RunSpec
from astm_fast.runs.tasks import check_fps


def read_source(
    source: Any,
    layout: LayoutLike | None,
    *,
    fps: float | None,
    reading: Reading | None = None,
    **options: Any,
) -> Clip:
    """As `as_clip`, which takes the other `options`; but it reads videos, and gives a `Clip` the `fps`."""
    check_fps(fps)
    if isinstance(source, str | os.PathLike) and video.is_video(source) and not os.path.isdir(source):
        poses = video.PoseOptions(trained_with=reading.estimator if reading else None)
        source = video.read_video(source, poses)
    clip = as_clip(source, layout, fps=fps, reading=reading, **options)
    if clip.points.ndim != 4 or (clip.layout and clip.layout.num_joints != clip.points.shape[2]):
        with naming(name_of(source, clip)):
            raise ValueError(f"expected points (M, T, V, C) that fit its layout, not {clip.points.shape}")
    if fps and isinstance(source, Clip):
        return replace(clip, **at_rate(fps, clip.frame_numbers, clip.points.shape[1]))
    return clip


def name_of(source: Any, clip: Clip) -> Any:
    return source if isinstance(source, str | os.PathLike) else clip.name or "the clip"


class SourceReader:
    """Reads sources as the training files of the run `spec` were read, where they leave something open."""

    def __init__(self, spec: RunSpec) -> None:
        self._spec, self._reading = spec, Reading.from_dict(spec.reading)

    def __call__(
        self,
        source: Any,
        *,
        layout: LayoutLike | None = None,
        scored: bool | None = None,
        fps: float | None = None,
        format: str | None = None,
        picture: Picture | None = None,
    ) -> Clip:
        """The source as the model takes it: on the model's joints, with the model's channels.

        With a `picture`, as width and height, points that are fractions of it become its pixels.
        """
        picture = check_takes_picture(self._spec.preprocessing, picture)
        clip = self._in_form(source, layout, scored, fps, format)
        return replace(clip, points=to_pixels(clip.points[None], clip.dims, picture)[0]) if picture else clip

    def _in_form(
        self,
        source: Any,
        layout: LayoutLike | None,
        scored: bool | None,
        fps: float | None,
        format: str | None,
    ) -> Clip:
        joints, wanted = self._spec.layout, self._spec.preprocessing
        defaults: Any = {"default_layout": joints, "default_scored": wanted.dims == 2}
        clip = read_source(
            source, layout, scored=scored, fps=fps, format=format, reading=self._reading, **defaults
        )
        fits = clip.layout is joints and (clip.dims, clip.scored) == (wanted.dims, wanted.scored)
        if fits and not isinstance(source, Clip):  # `as_clip` has checked all that it made itself
            return clip
        with naming(name_of(source, clip)):
            doubtful = clip.scored and np.isfinite(clip.points).any() and not clip.believed().any()
            clip = clip.to_form(joints, wanted.dims, wanted.scored)
            if not (np.abs(clip.points[..., : clip.dims]) > 0).any():
                raise NobodyError(f"nobody is in it: {TOO_DOUBTFUL}") if doubtful else NobodyError
        return clip
