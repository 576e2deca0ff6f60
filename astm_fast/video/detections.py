"""From the poses in each of a video's frames to a clip: people followed, and frames evenly spaced."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from astm_fast.data.clip import Clip
from astm_fast.data.limits import check_shape
from astm_fast.data.people import track_people
from astm_fast.data.readers.timing import frame_rate, frame_times
from astm_fast.files import write_atomically

# These four are judgements. A stamp may be off by this share of a step; a shorter step is part of a burst.
_JITTER = 0.25
# Stamps are often rounded to milliseconds, so the rate that a file states wins if it is off by no more.
_RATE_TOLERANCE = 0.01
# Nobody knows what people did during a longer gap between two frames.
LONGEST_GAP_SECONDS = 0.5
# A video with a greater share of damaged frames counts as broken.
_MOST_DAMAGED = 0.1


class Detections(NamedTuple):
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
    def load(cls, path: Path) -> "Detections":
        with np.load(path) as arrays:
            return cls(**arrays)


def to_clip(pieces: Sequence[Detections], stated_fps: float) -> Clip | None:
    """The clip of a video's pieces, or None if they show nobody."""
    times, counts, poses, _, damaged = map(np.concatenate, zip(*pieces, strict=True))
    if not len(damaged):
        raise ValueError("none of its frames can be decoded")
    if damaged.mean() > _MOST_DAMAGED:
        raise ValueError(f"{damaged.sum()} of its {len(damaged)} frames are damaged")
    if not len(poses):
        return None
    by_frame = np.split(poses, np.cumsum(counts)[:-1])
    points = track_people({t: by_frame[t] for t in np.flatnonzero(counts).tolist()}, len(times), dims=2)
    times, fps = _timing(times, stated_fps)
    numbers = np.arange(len(times))
    if np.abs(times * fps - numbers).max() > _JITTER:
        points, numbers = _resample(points, times, fps)
    width, height = next(piece.picture for piece in pieces if len(piece.poses)).tolist()
    return Clip(points, scored=True, frame_numbers=numbers, fps=fps, picture=(width, height))


def _timing(stamps: np.ndarray, stated_fps: float) -> tuple[np.ndarray, float]:
    """Rising times from 0 for frames in the order shown, and their rate."""
    stamps = np.sort(stamps)  # AVI files stamp frames in the order decoded
    if np.isnan(stamps).any() or not (fps := frame_rate(stamps)):
        return np.arange(len(stamps)) / stated_fps, stated_fps
    # Only the first frame of a burst is stamped with its own time.
    stamps = np.where(np.diff(stamps, prepend=-np.inf) * fps < _JITTER, np.nan, stamps - stamps[0])
    fps = frame_rate(stamps) or fps
    fps = stated_fps if abs(fps / stated_fps - 1) < _RATE_TOLERANCE else round(fps, 3)
    return frame_times(stamps, fps), fps


def _resample(points: np.ndarray, times: np.ndarray, fps: float) -> tuple[np.ndarray, np.ndarray]:
    """`points` (M, T, V, 3) at an even `fps`, and the number of the video's frame that is nearest to each."""
    length = round(times[-1] * fps) + 1
    check_shape((len(points), length, *points.shape[2:]))
    wanted = np.arange(length) / fps
    place = np.interp(wanted, times, np.arange(len(times)))
    before, after, nearest = (rounded(place).astype(np.int64) for rounded in (np.floor, np.ceil, np.rint))
    weight = (place - before).astype(np.float32)[:, None, None]
    between = points[:, before] + weight * (points[:, after] - points[:, before])
    between[:, times[after] - times[before] > LONGEST_GAP_SECONDS] = np.nan
    is_close = np.abs(times[nearest] - wanted) <= 0.5 / fps
    stand_in = np.where(is_close[:, None, None], points[:, nearest], np.nan)
    return np.where(np.isnan(between), stand_in, between), nearest
