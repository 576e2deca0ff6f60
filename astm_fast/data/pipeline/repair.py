"""Repairing what cameras really give: padding, gaps, jumps, doubtful joints and fragments of people.

The same code runs on NumPy arrays, for training and prediction, and on tensors, for an exported graph. So no
shape depends on the data: what is dropped becomes NaN. Between the steps, points are `x` (C, N, M, T, V).
"""

import math
from typing import NamedTuple

import numpy as np

from astm_fast.data.array_ops import (
    Array,
    arange,
    cast,
    namespace,
    permute,
    surely,
    take_frames,
    take_people,
)
from astm_fast.data.missing import LEAST_CONFIDENCE, is_sentinel, relative_confidence
from astm_fast.data.people import FRAGMENT_FRAMES, FRAGMENT_JOINTS
from astm_fast.data.pipeline.options import PreprocessingOptions
from astm_fast.data.pipeline.picture import match_picture
from astm_fast.layouts import Layout

# With fewer sightings of a joint than this, a jump cannot be told from a movement.
_LEAST_FOR_JUMPS = 5


class Repaired(NamedTuple):
    """Clip n is the first `frames[n]` frames of `points` (N, M, T, V, C), with at most a person a slot.

    `order` (N, all people) gives each person's index in the input, the main one first. Its first `people[n]`
    are real, and the others are absent or fragments.
    """

    points: Array
    frames: Array
    order: Array
    people: Array


def repair(points: Array, layout: Layout, preprocessing: PreprocessingOptions) -> Repaired:
    """Repair raw clips (N, M, T, V, C), with NaN for what is missing, as far as `preprocessing` says."""
    dims, slots = preprocessing.dims, preprocessing.num_person
    full = preprocessing.repair == "full"
    x = _real_points(permute(points, 4, 0, 1, 2, 3), preprocessing)
    x, frames = _trim(x, repeats=full)
    if preprocessing.repair != "off":
        sightings = _Sightings(x)
        if full:
            x = _remove_jumps(x, sightings)
        if not sightings.complete:
            x = _fill_gaps(x, sightings, dims)
    order, people = _rank_people(x, dims)
    if x.shape[2] > 1:
        x = take_people(x, order[:, :slots])
    if order.shape[1] > slots:
        x, frames = _trim(x, repeats=False)
    if full and preprocessing.bone_lengths:
        x = match_picture(x, layout, preprocessing)
    return Repaired(permute(x, 1, 2, 3, 4, 0), frames, order, people)


def count_people(points: Array, preprocessing: PreprocessingOptions) -> Array:
    """`repair(...).people`, without the cost of the other steps."""
    x = _real_points(permute(points, 4, 0, 1, 2, 3), preprocessing)
    return (_seen(x).sum((2, 3)) > 0).sum(1)


def _seen(x: Array) -> Array:
    return x[0] == x[0]


def _keep(x: Array, kept: Array) -> Array:
    return x if surely(kept) else namespace(x).where(kept, x, math.nan)


def _real_points(x: Array, preprocessing: PreprocessingOptions) -> Array:
    """`x` with NaN for sentinels, doubtful joints and fragments of people."""
    xp, dims = namespace(x), preprocessing.dims
    x = _keep(x, xp.isfinite(x).all(0))
    if preprocessing.repair == "off":
        return x
    x = _drop_padding(_keep(x, ~is_sentinel(list(x[:dims]))), dims)
    if preprocessing.scored:
        confidence = relative_confidence(x[dims])
        if preprocessing.repair == "full":
            x = xp.concatenate([x[:dims], confidence[None]])
        x = _keep(x, confidence >= LEAST_CONFIDENCE)
    return _drop_fragments(x) if x.shape[2] > 1 else x


def _drop_padding(x: Array, dims: int) -> Array:
    """Padding of any value puts all of a body's joints in one place. A clip with nothing else is spared."""
    spread = (x[:dims] != x[:dims, ..., :1]).any(0).any(3)
    if surely(spread):
        return x
    has_bodies = (spread & _seen(x).any(3)).any(2).any(1)
    return _keep(x, (spread | ~has_bodies[:, None, None])[..., None])


def _drop_fragments(x: Array) -> Array:
    xp = namespace(x)
    joints_in_frame = _seen(x).sum(3)
    points = cast(joints_in_frame.sum(2), x)
    frames = cast((joints_in_frame > 0).sum(2), x)
    joints = points / frames.clip(min=1)
    best_seen = points == xp.amax(points, axis=1, keepdims=True)
    usual_frames, usual_joints = (xp.amax(it * best_seen, axis=1, keepdims=True) for it in (frames, joints))
    whole = best_seen | (
        (frames >= FRAGMENT_FRAMES * usual_frames) & (joints >= FRAGMENT_JOINTS * usual_joints)
    )
    return _keep(x, whole[:, :, None, None])


def _trim(x: Array, repeats: bool) -> tuple[Array, Array]:
    """Drop the empty frames at either end and, with `repeats`, the copies of the first and the last frame.

    Returns the clips moved to frame 0, and their lengths (N). A clip with nobody keeps one frame.
    """
    xp, length = namespace(x), x.shape[3]
    if xp is np and _moves_at_both_ends(x):
        return x, np.full(x.shape[1], length)
    t = arange(length, x)
    may_start = may_end = _seen(x).any(3).any(1)
    if repeats:
        before = take_frames(x, (t - 1).clip(min=0)[None, None, :, None])
        same = (x == before) | ((x != x) & (before != before))
        changed = ~same.all(0).all(3).all(1)
        may_end = may_end & (changed | (t == 0))
        may_start = may_start & xp.concatenate([changed, may_start[:, -1:]], axis=1)[:, 1:]
    first = xp.amin(xp.where(may_start, t, length - 1), axis=1, keepdims=True)
    last = xp.maximum(first, xp.amax(xp.where(may_end, t, 0), axis=1, keepdims=True))
    frames = last + 1 - first
    if xp is np:  # where a shape may depend on the data
        t = t[: frames.max()]
    moved = take_frames(x, xp.minimum(first + t, last)[:, None, :, None])
    return _keep(moved, (t < frames)[:, None, :, None]), frames[:, 0]


def _moves_at_both_ends(x: np.ndarray) -> bool:
    """A quick look that spares most clips the search for padding."""
    if x.shape[3] < 2:
        return False
    steps = x[0][:, :, [0, -1]] - x[0][:, :, [1, -2]]
    return bool((abs(steps) > 0).any(axis=(1, 3)).all())


class _Sightings:
    """The frames in which each joint of each person is seen. Arrays broadcast to (N, M, T, V)."""

    def __init__(self, x: Array) -> None:
        xp, length = namespace(x), x.shape[3]
        self.t = arange(length, x)[None, None, :, None]
        self.seen = _seen(x)
        # Each joint is seen always or never, so one list of frames serves all.
        self.complete = surely(self.seen == self.seen[:, :, :1])
        seen = self.t >= 0 if self.complete else self.seen
        self.count = seen.sum(2)[:, :, None]
        # The number, from 0, of the last sighting up to each frame; -1 before the first.
        self.latest = xp.cumsum(seen, 2) - 1
        self._frames = xp.argsort(xp.where(seen, self.t, self.t + length), 2)

    def frame(self, number: Array) -> Array:
        """The frame of each joint's sighting `number`, or of its first or last if there is no such one."""
        return take_frames(self._frames, namespace(number).minimum(number, self.count - 1).clip(min=0))


def _remove_jumps(x: Array, sightings: _Sightings) -> Array:
    """The median of each three sightings in a row. It comes before the filling, which would spread a jump."""
    xp = namespace(x)
    middle = xp.minimum(sightings.latest, sightings.count - 2).clip(min=1)
    a, b, c = (take_frames(x, sightings.frame(middle + step)) for step in (-1, 0, 1))
    median = xp.maximum(xp.minimum(a, b), xp.minimum(xp.maximum(a, b), c))
    replaced = sightings.seen & (sightings.count >= _LEAST_FOR_JUMPS)
    return median if surely(replaced) else xp.where(replaced, median, x)


def _fill_gaps(x: Array, sightings: _Sightings, dims: int) -> Array:
    """Interpolate each joint between its sightings, from the person's first frame to their last."""
    xp, t = namespace(x), sightings.t
    before = sightings.frame(sightings.latest)
    after = xp.where(sightings.seen, t, sightings.frame(sightings.latest + 1))
    weight = cast(t - before, x) / cast((after - before).clip(min=1), x)

    def interpolated(values: Array) -> Array:
        start = take_frames(values, before)
        return start + weight * (take_frames(values, after) - start)

    filled = interpolated(x)

    # A lost joint goes where the body goes: legs that leave the picture do not stay behind.
    steady = (sightings.count > 0) & (
        4 * sightings.count >= 3 * xp.amax(sightings.count, axis=3, keepdims=True)
    )
    body = xp.where(steady, filled[:dims], 0).sum(4) / cast(steady.sum(3).clip(min=1), x)
    carried = filled[:dims] + (body[..., None] - interpolated(body[..., None]))
    filled = xp.concatenate([carried, filled[dims:]]) if len(x) > dims else carried

    frames_so_far = xp.cumsum(sightings.seen.any(3), 2)
    to_come = frames_so_far < frames_so_far[:, :, -1:]
    in_view = sightings.seen.any(3) | ((frames_so_far > 0) & to_come)
    return _keep(filled, in_view[..., None])


def _rank_people(x: Array, dims: int) -> tuple[Array, Array]:
    """The people (N, M), those whose joints travel furthest first, and how many appear at all (N)."""
    xp = namespace(x)
    seen = _seen(x).sum((2, 3))
    if x.shape[2] == 1:
        return xp.zeros_like(seen), (seen > 0).sum(1)
    earlier = (arange(x.shape[3], x) - 1).clip(min=0)[None, None, :, None]
    steps = x[:dims] - take_frames(x[:dims], earlier)
    distances = xp.sqrt((steps * steps).sum(0))
    travel = xp.where(distances > 0, distances, 0).sum((2, 3))
    merit = xp.where(travel > 0, travel, -1 / cast(1 + seen, x))
    # A stable sort, which ONNX does not promise, spelt out.
    person = arange(x.shape[2], x)
    mine, theirs = merit[:, :, None], merit[:, None, :]
    place = ((theirs > mine) | ((theirs == mine) & (person < person[:, None]))).sum(2)
    return xp.argsort(place, 1), (seen > 0).sum(1)
