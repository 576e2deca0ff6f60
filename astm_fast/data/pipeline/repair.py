"""Repairing what cameras really give: padding, gaps, jumps, doubtful joints and fragments of people.

The same code runs on NumPy arrays, for training and prediction, and on tensors, for an exported graph. So no
shape depends on the data: what is dropped becomes NaN. Between the steps, points are `x` (C, N, M, T, V).
"""

from typing import NamedTuple

import numpy as np

from astm_fast.data.array_ops import (
    Array,
    arange,
    earlier,
    namespace,
    permute,
    surely,
    take_frames,
    take_people,
)
from astm_fast.data.missing import is_sentinel, rate_confidence
from astm_fast.data.people import are_fragments
from astm_fast.data.pipeline.gaps import close_pauses, keep, mend, pauses_last, seen_in
from astm_fast.data.pipeline.options import PreprocessingOptions
from astm_fast.data.pipeline.picture import match_picture
from astm_fast.data.ranking import (
    are_partial,
    order_people,
    presence,
    rank_by_travel,
    rank_people,
    squared_ranges,
)
from astm_fast.layouts import Layout


class Repaired(NamedTuple):
    """Clip n is the first `frames[n]` frames of `points` (N, M, T, V, C), with at most a person a slot.

    `order` (N, all people) gives each person's index in the input, the main one first. Its first `people[n]`
    are real, and the others are absent or fragments. `trimmed` (N,) frames were dropped at the start.
    """

    points: Array
    frames: Array
    order: Array
    people: Array
    trimmed: Array


def repair(points: Array, layout: Layout, preprocessing: PreprocessingOptions) -> Repaired:
    """Repair raw clips (N, M, T, V, C), with NaN for what is missing, as far as `preprocessing` says."""
    dims, slots = preprocessing.dims, preprocessing.num_person
    full = preprocessing.repair == "full"
    x = _real_points(permute(points, 4, 0, 1, 2, 3), preprocessing)
    if preprocessing.trim:
        x, frames, trimmed = _trim(close_pauses(_drop_loops(x)) if full else x, repeats=full)
    else:
        frames = namespace(x).ones_like(seen_in(x)[:, 0, :, 0]).sum(1)
        trimmed = 0 * frames
    partial = are_partial(x) if preprocessing.repair != "off" and x.shape[2] > 1 else None
    if preprocessing.repair != "off":
        x = mend(x, layout, preprocessing)
    appear = seen_in(x).sum((2, 3)) > 0
    order, people = 0 * appear, appear.sum(1)
    if x.shape[2] > 1:
        order = _rank_people(x[:dims], preprocessing, partial)
        x = take_people(x, order[:, :slots])
    if order.shape[1] > slots and preprocessing.trim:
        x, frames, more = _trim(x, repeats=False)
        trimmed = trimmed + more
    if full and preprocessing.bone_lengths:
        x = match_picture(x, layout, preprocessing)
    return Repaired(permute(x, 1, 2, 3, 4, 0), frames, order, people, trimmed)


def source_frames(points: np.ndarray, repaired: Repaired, preprocessing: PreprocessingOptions) -> np.ndarray:
    """For each frame that the repair made of one raw clip (1, M, T, V, C), its index in that clip."""
    order = None
    if preprocessing.trim and preprocessing.repair == "full":
        order = pauses_last(_drop_loops(_real_points(permute(points, 4, 0, 1, 2, 3), preprocessing)))
    frames = repaired.trimmed[0] + np.arange(repaired.frames[0])
    return frames if order is None else order.ravel()[frames]


def count_people(points: Array, preprocessing: PreprocessingOptions) -> Array:
    """`repair(...).people`, without the cost of the other steps."""
    x = _real_points(permute(points, 4, 0, 1, 2, 3), preprocessing)
    return (seen_in(x).sum((2, 3)) > 0).sum(1)


def _real_points(x: Array, preprocessing: PreprocessingOptions) -> Array:
    """`x` with NaN for sentinels, doubtful joints and fragments of people."""
    xp, dims = namespace(x), preprocessing.dims
    x = keep(x, xp.isfinite(x).all(0))
    if preprocessing.repair == "off":
        return x
    x = _drop_padding(keep(x, ~is_sentinel(list(x[:dims]))), dims)
    if preprocessing.scored:
        confidence, sure = rate_confidence(x[dims])
        if preprocessing.repair == "full":
            x = xp.concatenate([x[:dims], confidence[None]])
        x = keep(x, sure)
    return _drop_fragments(x) if x.shape[2] > 1 else x


def _drop_padding(x: Array, dims: int) -> Array:
    """Padding of any value puts all of a body's joints in one place. A clip with nothing else is spared."""
    spread = (x[:dims] != x[:dims, ..., :1]).any(0).any(3)
    if surely(spread):
        return x
    has_bodies = (spread & seen_in(x).any(3)).any(2).any(1)
    return keep(x, (spread | ~has_bodies[:, None, None])[..., None])


def _drop_fragments(x: Array) -> Array:
    xp = namespace(x)
    frames, joints = presence(x)
    points = seen_in(x).sum((2, 3))
    best_seen = points == xp.amax(points, axis=1, keepdims=True)
    usual_frames, usual_joints = (
        xp.amax(count * best_seen, axis=1, keepdims=True) for count in (frames, joints)
    )
    whole = best_seen | ~are_fragments(frames, joints, usual_frames, usual_joints)
    return keep(x, whole[:, :, None, None])


def _drop_loops(x: Array) -> Array:
    """`x` with NaN from the frame on where a clip starts over, and does nothing but repeat itself exactly.

    The first person decides: 2s-AGCN's files subtract their position from the others, who then never repeat.
    """
    xp, length, person = namespace(x), x.shape[3], x[:, :, :1]
    t = arange(length, x)

    def first_of(frames: Array) -> Array:
        return xp.amin(xp.where(frames, t, length), axis=1, keepdims=True)

    def equals(frames: Array) -> Array:
        return _same_frames(person, take_frames(person, frames.clip(0, length - 1)[:, None, :, None]))

    in_view = seen_in(person).any(3)[:, 0]
    start = first_of(in_view)
    as_at_start = equals(start)
    moved = first_of((t > start) & in_view & ~as_at_start)
    again = first_of((t > moved) & as_at_start)
    if surely(again == length):
        return x
    period = again - start
    repeated = (t >= again) & in_view
    # A return to the first pose is no loop until the movement from there is repeated too.
    looped = (equals(t - period) | ~repeated).all(1) & (repeated & (t >= moved + period)).any(1)
    return keep(x, ((t < again) | ~looped[:, None])[:, None, :, None])


def _same_frames(x: Array, other: Array) -> Array:
    """The frames (N, T) in which all points are equal, or missing in both."""
    return ((x == other) | ((x != x) & (other != other))).all(0).all(3).all(1)


def _trim(x: Array, repeats: bool) -> tuple[Array, Array, Array]:
    """Drop the empty frames at either end and, with `repeats`, the copies of the first and the last frame.

    Returns the clips moved to frame 0, their lengths (N), and by how many frames (N) they have moved. A clip
    with nobody keeps one frame.
    """
    xp, length = namespace(x), x.shape[3]
    if xp is np and _moves_at_both_ends(x):
        return x, np.full(x.shape[1], length), np.zeros(x.shape[1], np.int64)
    t = arange(length, x)
    may_start = may_end = seen_in(x).any(3).any(1)
    if repeats:
        changed = ~_same_frames(x, earlier(x, 1))
        may_end = may_end & (changed | (t == 0))
        may_start = may_start & xp.concatenate([changed, may_start[:, -1:]], axis=1)[:, 1:]
    first = xp.amin(xp.where(may_start, t, length - 1), axis=1, keepdims=True)
    last = xp.maximum(first, xp.amax(xp.where(may_end, t, 0), axis=1, keepdims=True))
    frames = last + 1 - first
    if xp is np:  # where a shape may depend on the data
        t = t[: frames.max()]
    moved = take_frames(x, xp.minimum(first + t, last)[:, None, :, None])
    return keep(moved, (t < frames)[:, None, :, None]), frames[:, 0], first[:, 0]


def _moves_at_both_ends(x: np.ndarray) -> bool:
    """A quick look that spares most clips the search for padding."""
    if x.shape[3] < 2:
        return False
    steps = x[0][:, :, [0, -1]] - x[0][:, :, [1, -2]]
    return bool((abs(steps) > 0).any(axis=(1, 3)).all())


def _rank_people(coordinates: Array, preprocessing: PreprocessingOptions, partial: Array | None) -> Array:
    """The people (N, M), the main one first."""
    if preprocessing.repair != "off" and preprocessing.repair_version > 1:
        return rank_people(coordinates, partial)
    if preprocessing.repair != "full":
        return rank_by_travel(coordinates, partial)
    return order_people(squared_ranges(coordinates).sum(2), seen_in(coordinates).sum((2, 3)), partial)
