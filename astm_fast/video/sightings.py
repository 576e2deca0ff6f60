"""From the poses in each of a video's frames to a clip: people followed, and frames evenly spaced."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from astm_fast.data.clip import Clip
from astm_fast.data.limits import check_shape
from astm_fast.data.people import track_people
from astm_fast.files import write_atomically
from astm_fast.video.decoding import in_order

# Frames that all lie within this share of a step from an even pace are taken as they are.
_EVEN = 0.25
# Nobody knows what people did during a longer gap between two frames.
_LONGEST_GAP_SECONDS = 0.5


class Sightings(NamedTuple):
    """Frame t has the time `times[t]`, and shows the next `counts[t]` of the `poses` (N, V, 3).

    `picture` is the width and the height. A frame that is `damaged[t]` shows nobody.
    """

    times: np.ndarray
    counts: np.ndarray
    poses: np.ndarray
    picture: np.ndarray
    damaged: np.ndarray

    def save(self, path: Path) -> None:
        file = io.BytesIO()
        np.savez(file, **self._asdict())
        write_atomically(path, file.getvalue())

    @classmethod
    def load(cls, path: Path) -> "Sightings":
        with np.load(path) as arrays:
            return cls(**arrays)


def to_clip(pieces: Sequence[Sightings], stated_fps: float) -> Clip | None:
    """The clip of a video's pieces, or None if they show nobody."""
    times, counts, poses, *_ = (np.concatenate(arrays) for arrays in zip(*pieces, strict=True))
    if not len(poses):
        return None
    by_frame = np.split(poses, np.cumsum(counts)[:-1])
    points = track_people({t: by_frame[t] for t in np.flatnonzero(counts).tolist()}, len(times), dims=2)
    times = in_order(times, stated_fps)
    fps = _frame_rate(times, stated_fps)
    numbers = np.arange(len(times))
    if np.abs(times * fps - numbers).max() > _EVEN:
        points, numbers = _resample(points, times, fps)
    width, height = next(piece.picture for piece in pieces if len(piece.poses)).tolist()
    return Clip(points, scored=True, frame_numbers=numbers, fps=fps, picture=(width, height))


def _frame_rate(times: np.ndarray, stated: float) -> float:
    """The usual pace. Stamps are often rounded to milliseconds, so a stated rate that is close wins."""
    steps = np.diff(times)
    steps = steps[steps > 0]
    if not len(steps):
        return stated
    middle = np.sort(steps)[len(steps) // 2]
    measured = 1 / steps[np.abs(steps - middle) <= _EVEN * middle].mean()
    return stated if abs(measured - stated) < 0.01 * stated else round(float(measured), 3)


def _resample(points: np.ndarray, times: np.ndarray, fps: float) -> tuple[np.ndarray, np.ndarray]:
    """`points` (M, T, V, 3) at an even `fps`, and the number of the video's frame that is nearest to each."""
    length = round(times[-1] * fps) + 1
    check_shape((len(points), length, *points.shape[2:]))
    wanted = np.arange(length) / fps
    place = np.interp(wanted, times, np.arange(len(times)))
    before, after, nearest = (rounded(place).astype(np.int64) for rounded in (np.floor, np.ceil, np.rint))
    weight = (place - before).astype(np.float32)[:, None, None]
    between = points[:, before] + weight * (points[:, after] - points[:, before])
    between[:, times[after] - times[before] > _LONGEST_GAP_SECONDS] = np.nan
    is_close = np.abs(times[nearest] - wanted) <= 0.5 / fps
    stand_in = np.where(is_close[:, None, None], points[:, nearest], np.nan)
    return np.where(np.isnan(between), stand_in, between), nearest
