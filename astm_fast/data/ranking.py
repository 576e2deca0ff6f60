"""Who matters most in a clip. Stores and the repair order people by this one rule.

Coordinates are (D, N, M, T, V), in NumPy or PyTorch, with NaN for what is missing.
"""

import math
from collections.abc import Callable

import numpy as np

from astm_fast.data.array_ops import Array, arange, cast, earlier, namespace

# All three numbers are judgements. Stored runs depend on them: see `REPAIR_VERSION` before a change.
# A mean over so many frames calms an estimator's jitter, and keeps a gesture.
_SMOOTHED_FRAMES = 5
# A partial person has less than this share of the most complete one's joints.
_PARTIAL_SHARE = 0.5
# A passer-by stays for less than this share of the time that the longest stay lasts.
_PASSING_SHARE = 0.75


def rank_people(coordinates: Array, partial: Array) -> Array:
    """Each clip's people (N, M): those who stay, by how much they move, then passers-by and the `partial`."""
    xp, t = namespace(coordinates), arange(coordinates.shape[3], coordinates)
    seen = coordinates[0] == coordinates[0]
    in_view = seen.any(3)
    first, last = xp.amin(xp.where(in_view, t, t[-1]), axis=2), xp.amax(xp.where(in_view, t, 0), axis=2)
    stay = cast(last + 1 - first, coordinates)
    passing = stay < _PASSING_SHARE * xp.amax(stay, axis=1, keepdims=True)
    movement = _one_by_one(lambda some: squared_ranges(some).sum(2), coordinates)
    return order_people(movement, seen.sum((2, 3)), passing | partial)


def rank_by_travel(coordinates: Array, partial: Array | None = None) -> Array:
    """The plainer rule of the papers: those whose joints travel furthest come first."""
    seen = (coordinates[0] == coordinates[0]).sum((2, 3))
    return order_people(_one_by_one(travel, coordinates), seen, partial)


def order_people(movement: Array, seen: Array, behind: Array | None = None) -> Array:
    """Each clip's people (N, M): by `movement`, then the motionless and then those `behind` by points `seen`.

    The arguments are (N, M).
    """
    xp = namespace(movement)
    merit = xp.where(movement > 0, movement, -1 / cast(1 + seen, movement))
    if behind is not None:  # below -1, where no other is
        merit = xp.where(behind, -1 - 1 / cast(1 + seen, movement), merit)
    # A stable sort, which ONNX does not promise, spelt out.
    person = arange(movement.shape[1], movement)
    mine, theirs = merit[:, :, None], merit[:, None, :]
    return xp.argsort(((theirs > mine) | ((theirs == mine) & (person < person[:, None]))).sum(2), 1)


def presence(coordinates: Array) -> tuple[Array, Array]:
    """The frames in which each person is seen (N, M), and their mean number of joints in those."""
    joints_in_frame = (coordinates[0] == coordinates[0]).sum(3)
    frames = cast((joints_in_frame > 0).sum(2), coordinates)
    return frames, cast(joints_in_frame.sum(2), coordinates) / frames.clip(min=1)


def are_partial(coordinates: Array) -> Array:
    """Who (N, M) shows far fewer joints in a frame than the most complete person."""
    _, joints = presence(coordinates)
    return joints < _PARTIAL_SHARE * namespace(joints).amax(joints, axis=1, keepdims=True)


def travel(coordinates: Array) -> Array:
    """The length of all the paths of each person's joints (N, M)."""
    xp, steps = namespace(coordinates), coordinates - earlier(coordinates, 1)
    distances = xp.sqrt((steps * steps).sum(0))
    return xp.where(distances > 0, distances, 0).sum((2, 3))


def squared_ranges(coordinates: Array) -> Array:
    """The squared diagonal (N, M, V) of the box that each joint moves in. Jitter does not add up in it."""
    xp = namespace(coordinates)
    before = (earlier(coordinates, frames) for frames in range(1, _SMOOTHED_FRAMES))
    smoothed = sum(before, coordinates) / _SMOOTHED_FRAMES
    seen = smoothed == smoothed
    highest = xp.amax(xp.where(seen, smoothed, -math.inf), axis=3)
    lowest = xp.amin(xp.where(seen, smoothed, math.inf), axis=3)
    return ((highest - lowest).clip(min=0) ** 2).sum(0)


def _one_by_one(measure: Callable[[Array], Array], coordinates: Array) -> Array:
    """`measure(coordinates)`, (N, M). In NumPy, a crowd takes no more memory for it than one person does."""
    if not isinstance(coordinates, np.ndarray):
        return measure(coordinates)
    return np.concatenate([measure(coordinates[:, :, m : m + 1]) for m in range(coordinates.shape[2])], 1)
