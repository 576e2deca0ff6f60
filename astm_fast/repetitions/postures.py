"""From one person's raw poses to a steady record of their posture, which needs no later frame."""

import math
import re
from functools import lru_cache

import numpy as np

from astm_fast.data import Clip
from astm_fast.layouts import Layout, is_mediapipe, named_parts

# A median of five frames removes glitches of one or two, and gives each pose this many frames late.
MEDIAN_DELAY = 2
# It takes those of the five that span at most so many seconds, or it would remove quick movement: three below
# 22 frames a second, and one below 11. Five and three do as well at 24, on half of the RepCount recordings.
_LONGEST_MEDIAN = 0.18
# That one goes at most so many times the other four's range beyond them, or a glitch would be a repetition.
_MOST_REACH = 5
# These would let the head, the hands and the feet outweigh the limbs.
_DETAILS = re.compile(
    r"(left_|right_)?(eye|ear|mouth|pinky|index|thumb|hand_tip|heel|foot_index|\w+_toe)(_.*)?"
)
# Fewer joints have no shape, apart from their place and their size.
_FEWEST_JOINTS = 3
# The weight of the whole body's travel beside its posture. A judgement.
_TRAVEL_WEIGHT = 0.5
# A step of the centre by more than the joints' mean distance from it is a cut or a slip of the tracker.
_LONGEST_STEP = 1.0


def main_joints(clip: Clip) -> np.ndarray:
    """The coordinates (M, T, V, dims) of the joints that are counted on, NaN where missing or doubtful."""
    if (joints := clip.points.shape[2]) < _FEWEST_JOINTS:
        raise ValueError(f"counting needs at least {_FEWEST_JOINTS} joints, not {joints}")
    points = clip.points.take(_limbs(clip.layout)[0], axis=2) if clip.layout else clip.points
    dims = 2 if is_mediapipe(clip.layout) else clip.dims  # its depth is a guess, and a noisy one
    coordinates = np.stack([points[..., axis] for axis in range(dims)], axis=-1, dtype=np.float32)
    coordinates[~Clip(points, scored=clip.scored).believed()] = np.nan
    return coordinates


@lru_cache
def _limbs(layout: Layout | None) -> tuple[list[int], int]:
    """The joints that are counted on, and how many pairs of left and right come first."""
    if not layout:
        return [], 0
    keys = layout.joint_keys
    joints = [joint for joint in named_parts(layout).get("body", ()) if not _DETAILS.fullmatch(keys[joint])]
    if len(joints) < _FEWEST_JOINTS:
        joints = list(range(layout.num_joints))
    pairs = [(left, right) for left, right in layout.pairs if left in joints and right in joints]
    paired = [left for left, _ in pairs] + [right for _, right in pairs]
    return paired + [joint for joint in joints if joint not in paired], len(pairs)


class Postures:
    """Takes poses (T, V, dims) in pieces of any length, and keeps the latest, for `end` frames in all.

    A frame's features are its joints about their centre, scaled to a length of 1, and then the `dims`
    coordinates of the centre's travel. So neither the units matter, nor where the person stands. The last
    column, beyond these `width`, is the frame's jitter. A lost frame repeats the one before, and a missing
    joint moves along with the body. Each pair of joints gives its lesser and its greater coordinates, in
    place of left and right. So the sides may take turns, and an estimator may mix them up.
    """

    def __init__(self, first_pose: np.ndarray, layout: Layout | None) -> None:
        self._pairs = _limbs(layout)[1]
        self.start = self.end = 0
        self.dims, self.width = first_pose.shape[1], first_pose.size + first_pose.shape[1]
        self._raw, self._filled = first_pose[None], np.repeat(first_pose[None], 2 * MEDIAN_DELAY, 0)
        self._pose, self._travel = first_pose[None], np.zeros(self.dims)
        self._newest, self._seen_at = np.zeros(self.width + 1), np.zeros(2 * MEDIAN_DELAY, int)
        self._origin = self._features(self._pose, np.zeros(1))[0]
        # Row i has the pose of frame `start + i`, and the sum of the features of all frames before it.
        self._poses: np.ndarray = np.zeros((1, *first_pose.shape), np.float32)
        self._sums: np.ndarray = np.zeros((1, len(self._origin)))

    def add(self, poses: np.ndarray, fps: float, keep: int) -> None:
        """At least `keep` earlier frames stay at hand."""
        seen = ~np.isnan(poses[..., 0]).all(axis=1)
        seen_at = np.concatenate([self._seen_at, self.end + np.flatnonzero(seen)])
        self._seen_at = seen_at[-2 * MEDIAN_DELAY :]
        spans = seen_at[2 * MEDIAN_DELAY :] - seen_at[: -2 * MEDIAN_DELAY]
        steady, jitter = self._steady(poses[seen], spans / fps)
        features = self._features(steady, jitter) - self._origin
        features[0] = self._newest  # with its jitter, for lost frames to repeat
        self._pose, self._newest = steady[-1:], features[-1]
        self._make_room(len(poses), keep)
        row, latest = self.end - self.start, np.cumsum(seen)
        self._poses[row : row + len(poses)] = steady[latest]
        self._sums[row + 1 : row + 1 + len(poses)] = self._sums[row] + np.cumsum(features[latest], axis=0)
        self.end += len(poses)

    def flush(self, fps: float) -> None:
        """Let the last poses through the median."""
        self.add(np.repeat(self._raw, MEDIAN_DELAY, 0), fps, keep=self.end)

    def means(self, edges: np.ndarray) -> np.ndarray:
        """The mean features between consecutive `edges`, or those of the frame before two equal ones."""
        sums, frames = self._sums_before(edges), np.diff(edges)
        totals = (sums[1:] - sums[:-1]).astype(np.float32)
        if len(equal := np.flatnonzero(frames == 0)):
            totals[equal] = sums[equal] - self._sums_before(edges[equal] - 1)
        return np.asarray(totals / np.maximum(frames, 1).astype(np.float32)[:, None])

    def jitter(self, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """The mean jitter from each of `starts` to its end, in the frames that are at hand."""
        first, last = (frames.clip(self.start, self.end) - self.start for frames in (starts, ends))
        totals = self._sums[last, -1] - self._sums[first, -1]
        return np.asarray(totals / np.maximum(last - first, 1), np.float32)

    def along(self, direction: np.ndarray, start: int, end: int, frames: int = 1) -> np.ndarray:
        """The mean features of each run of `frames` from `start` to `end`, projected on a direction."""
        sums = self._sums[start - self.start : end + 1 - self.start, :-1] @ direction
        return np.asarray(sums[frames:] - sums[:-frames]) / frames

    def distance(self, first: int, second: int) -> float:
        """The longest way of any joint between two frames, over the diagonal of the first pose's box."""
        before, after = self._poses[first - self.start], self._poses[second - self.start]
        size = math.hypot(*(np.fmax.reduce(before) - np.fmin.reduce(before)))
        return math.sqrt(np.fmax.reduce(np.square(after - before).sum(axis=1))) / (size or math.inf)

    def _sums_before(self, frames: np.ndarray) -> np.ndarray:
        """The first pose and the last hold beyond the ends."""
        sums = self._sums[frames.clip(self.start, self.end) - self.start, :-1]
        beyond = np.flatnonzero(frames > self.end)
        sums[beyond] += (frames[beyond, None] - self.end) * self._newest[:-1]
        return np.asarray(sums)

    def _steady(self, poses: np.ndarray, seconds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The latest steady pose and those of `poses`, each with its jitter as a sum of squares.

        `seconds` is how long the five frames of each pose's median span.
        """
        raw = np.concatenate([self._raw, poses])
        travel = np.cumsum(_centres(np.diff(raw, axis=0, prepend=self._raw)), axis=0)[:, None]
        in_place = np.concatenate([self._filled[-1:], poses]) - travel
        last_seen = np.maximum.accumulate(~np.isnan(in_place[..., 0]) * np.arange(len(raw))[:, None])
        rows = last_seen * raw.shape[1] + np.arange(raw.shape[1])
        filled = in_place.reshape(-1, self.dims).take(rows, axis=0) + travel
        filled = np.concatenate([self._filled, filled[1:]])
        self._raw, self._filled = raw[-1:], filled[-2 * MEDIAN_DELAY :]
        a, b, c, d, e = (filled[shift : shift + len(poses)] for shift in range(2 * MEDIAN_DELAY + 1))
        # Of four values, only the middle two can be the median of five. This is far quicker than sorting.
        one = np.maximum(np.minimum(a, b), np.minimum(c, d))
        other = np.minimum(np.maximum(a, b), np.maximum(c, d))
        around, seconds = (a, b, d, e), seconds[:, None, None]
        if (sparse := seconds > _LONGEST_MEDIAN).any():
            one, other, e = np.where(sparse, b, one), np.where(sparse, d, other), np.where(sparse, c, e)
        median = np.maximum(np.minimum(one, other), np.minimum(np.maximum(one, other), e))
        # Jitter is what the median removes from values that also scatter. A lone spike is simply gone.
        removed = np.fmax(np.minimum(np.square(c - median), np.square(one - other)), 0)
        if (alone := seconds / 2 > _LONGEST_MEDIAN).any():
            low, high = np.min(around, axis=0), np.max(around, axis=0)
            reach = _MOST_REACH * (high - low)
            median = np.where(alone, c.clip(low - reach, high + reach), median)
        return np.concatenate([self._pose, median]), np.append(0, np.einsum("tvd->t", removed))

    def _features(self, poses: np.ndarray, jitter: np.ndarray) -> np.ndarray:
        """The first of `poses` is the last of the call before."""
        centres = _centres(poses)
        shapes = (poses - centres[:, None]).reshape(len(poses), -1)
        shapes[np.isnan(shapes)] = 0
        side = self._pairs * self.dims
        left, right = shapes[:, :side], shapes[:, side : 2 * side]
        left[:], right[:] = np.minimum(left, right), np.maximum(left, right)
        lengths = np.sqrt(np.einsum("td,td->t", shapes, shapes))[:, None]
        lengths[lengths == 0] = np.inf
        steps = np.diff(centres, axis=0, prepend=centres[:1]) * poses.shape[1] ** 0.5 / lengths  # in radii
        steps[np.linalg.norm(steps, axis=1) > _LONGEST_STEP] = 0
        travel = self._travel + _TRAVEL_WEIGHT * np.cumsum(steps, axis=0, dtype=float)
        self._travel = travel[-1]
        return np.concatenate([shapes / lengths, travel, np.sqrt(jitter)[:, None] / lengths], axis=1)

    def _make_room(self, frames: int, keep: int) -> None:
        used = self.end - self.start
        if used + frames >= len(self._sums):
            kept = min(used, keep)
            room = kept + frames + MEDIAN_DELAY
            self._poses, self._sums = (
                np.concatenate([rows[used - kept : used + 1], np.empty((room, *rows.shape[1:]), rows.dtype)])
                for rows in (self._poses, self._sums)
            )
            self.start = self.end - kept


def _centres(points: np.ndarray) -> np.ndarray:
    """The mean (T, dims) of the points (T, V, dims) that are there, or 0."""
    missing, ones = np.isnan(points), np.ones(points.shape[1], np.float32)
    counts = (~missing[..., 0] @ ones).clip(min=1)
    return np.asarray(ones @ np.where(missing, np.float32(0), points) / counts[:, None])
