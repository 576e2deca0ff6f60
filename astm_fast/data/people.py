"""Telling people apart: within a clip by motion, and across frames by position.

Points are NaN where they are missing. `dims` says how many of their channels are coordinates.
"""

from collections.abc import Iterable, Mapping

import numpy as np

from astm_fast.data.limits import check_shape

Track = tuple[np.ndarray, np.ndarray]  # rising frame indices (F,), and the poses (F, V, C) in those frames


def rank_people(points: np.ndarray, dims: int) -> np.ndarray:
    """The people of `points` (M, T, V, C) who appear at all, those whose joints travel furthest first."""
    seen = (~np.isnan(points[..., 0])).sum(axis=(1, 2))
    present = np.flatnonzero(seen)
    if len(present) < 2:
        return present
    steps = np.diff(points[present, ..., :dims], axis=1)
    travel = np.nansum(np.sqrt(np.einsum("...c,...c", steps, steps)), axis=(1, 2), dtype=np.float64)
    return present[np.lexsort((-seen[present], -travel))]


def match_people(
    previous: np.ndarray, current: np.ndarray, dims: int, gate: float | None = None
) -> list[tuple[int, int]]:
    """Pair poses (P, V, C) with poses (Q, V, C), as (p, q), so that they move least in total.

    With a `gate`, a pose is not paired with one that is more than `gate` body sizes away. A body's size is
    the diagonal of its bounding box. Poses with no joint at all are never paired.
    """
    rows, columns = (np.flatnonzero(_seen(poses)) for poses in (previous, current))
    if not len(rows) or not len(columns):
        return []
    before, after = previous[rows, :, :dims], current[columns, :, :dims]
    gaps = np.linalg.norm(before[:, None] - after, axis=-1)
    shared = (~np.isnan(gaps)).sum(axis=-1)
    distance = np.nansum(gaps, axis=-1) / np.maximum(shared, 1)
    if not shared.all():
        centres = np.linalg.norm(np.nanmean(before, axis=1)[:, None] - np.nanmean(after, axis=1), axis=-1)
        distance = np.where(shared, distance, centres)
    allowed = np.ones_like(distance, dtype=bool)
    if gate is not None:
        allowed = distance <= gate * np.maximum(_size(before)[:, None], _size(after))
        distance = np.where(allowed, distance, distance.sum() + 1)
    if 1 in distance.shape:
        pairs = [divmod(int(distance.argmin()), len(columns))]
    else:
        from scipy.optimize import linear_sum_assignment  # slow to import, and most clips show one person

        pairs = list(zip(*linear_sum_assignment(distance), strict=True))
    return [(int(rows[p]), int(columns[q])) for p, q in pairs if allowed[p, q]]


def track_people(frames: Mapping[int, np.ndarray], length: int, dims: int) -> np.ndarray:
    """Follow people who have no identities. `frames` maps frame indices to poses (Q, V, C), in any order.

    Returns (M, length, V, C), where M is the most people that one frame shows.
    """
    slots = max(map(len, frames.values()))
    points = _empty((slots, length, *next(iter(frames.values())).shape[1:]))
    if slots == 1:
        points[0, list(frames)] = np.concatenate(list(frames.values()))
        return points
    last, used = points[:, 0].copy(), 0
    for frame in sorted(frames):
        poses = frames[frame][_seen(frames[frame])]
        slot_of = {q: p for p, q in match_people(last[:used], poses, dims)}
        for q, pose in enumerate(poses):
            slot = slot_of.get(q, used)
            used = max(used, slot + 1)
            points[slot, frame] = last[slot] = pose
    return points[: max(used, 1)]


def join_tracks(tracks: Iterable[Track], length: int, dims: int) -> np.ndarray:
    """Lay tracks out as (M, length, V, C). Tracks that share no frame become one person.

    Trackers give a new id to someone whom they lost for a moment, so a track continues the person who was
    last seen nearest to where it starts.
    """
    people: list[np.ndarray] = []
    taken: list[np.ndarray] = []
    for frames, poses in sorted(tracks, key=lambda track: track[0][0]):
        free = [slot for slot, used in enumerate(taken) if not used[frames].any()]
        if len(free) > 1:
            last = np.stack([people[slot][np.flatnonzero(taken[slot][: frames[0]])[-1]] for slot in free])
            free = [free[p] for p, _ in match_people(last, poses[:1], dims)] or free
        if not free:
            check_shape((len(people) + 1, length, *poses.shape[1:]))
            free = [len(people)]
            people.append(_empty((1, length, *poses.shape[1:]))[0])
            taken.append(np.zeros(length, bool))
        people[free[0]][frames] = poses
        taken[free[0]][frames] = True
    return np.stack(people)


def split_tracks(ids: Iterable[object], frames: np.ndarray, poses: np.ndarray) -> list[Track]:
    """Group poses (N, V, C), each with a person's id and a frame index, into one track for each id."""
    rows: dict[object, list[int]] = {}
    for row, (person, seen) in enumerate(zip(ids, _seen(poses).tolist(), strict=True)):
        if seen:
            rows.setdefault(person, []).append(row)
    in_order = (np.array(track)[np.argsort(frames[track])] for track in rows.values())
    return [(frames[track], poses[track]) for track in in_order]


def _empty(shape: tuple[int, ...]) -> np.ndarray:
    check_shape(shape)
    return np.full(shape, np.nan, np.float32)


def _seen(poses: np.ndarray) -> np.ndarray:
    return np.asarray(~np.isnan(poses[..., 0]).all(axis=-1))


def _size(poses: np.ndarray) -> np.ndarray:
    return np.linalg.norm(np.nanmax(poses, axis=1) - np.nanmin(poses, axis=1), axis=-1)
