"""Telling people apart: within a clip by motion, and across frames by position.

Points are NaN where they are missing. `dims` says how many of their channels are coordinates.
"""

from collections.abc import Iterable, Mapping
from itertools import compress

import numpy as np

from astm_fast.data.array_ops import Array
from astm_fast.data.limits import check_shape

Track = tuple[np.ndarray, np.ndarray]  # rising frame indices (F,), and the poses (F, V, C) in those frames

# A fragment has less than these shares of the best-seen person's frames, or of their joints in a frame.
FRAGMENT_FRAMES, FRAGMENT_JOINTS = 1 / 4, 1 / 3
# A track of more frames than this is somebody, however long the recording.
GHOST_FRAMES = 11
# A pose this many body sizes from where someone was last seen may be someone else.
GATE = 1.0
# Someone who is hidden is expected to move on for up to this many frames, at their recent velocity.
_COASTING_FRAMES, _VELOCITY_SHARE = 20, 0.2
# Fewer sightings than this may be an estimator's double of someone else.
_SURE_SIGHTINGS = 3
# Looking this far back first keeps the joining of many tracks linear in time.
_RECENT_FRAMES = 256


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
    the diagonal of its bounding box. Fragments of a few joints get only what whole poses leave, and only
    nearby. Poses with no joint at all are never paired.
    """
    counts = [(~np.isnan(poses[..., 0])).sum(axis=-1) for poses in (previous, current)]
    least = max(FRAGMENT_JOINTS * max(count.max(initial=0) for count in counts), 1)
    rows, columns = (np.flatnonzero(count >= least) for count in counts)
    pairs = _match(previous, current, rows, columns, dims, gate)
    if all(len(pairs) < len(count) for count in counts) and any(count.min() < least for count in counts):
        for p, q in pairs:
            counts[0][p] = counts[1][q] = 0
        rows, columns = map(np.flatnonzero, counts)
        pairs += _match(previous, current, rows, columns, dims, gate or GATE)
    return sorted(pairs)


def _match(
    previous: np.ndarray,
    current: np.ndarray,
    rows: np.ndarray,
    columns: np.ndarray,
    dims: int,
    gate: float | None,
) -> list[tuple[int, int]]:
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

    Returns (M, length, V, C), where M is the most people that one frame shows, and any stray fragments.
    """
    slots = max(map(len, frames.values()))
    points = _empty((slots, length, *next(iter(frames.values())).shape[1:]))
    if slots == 1:
        points[0, list(frames)] = np.concatenate(list(frames.values()))
        return points
    followed, used = _Followed(points[:, 0], dims), 0
    for frame in sorted(frames):
        poses = frames[frame][_seen(frames[frame])]
        slot_of = {q: p for p, q in followed.match(poses, frame)}
        spare = (slot for slot in (*range(used, slots), *range(used)) if slot not in slot_of.values())
        for q, pose in enumerate(poses):
            slot = slot_of[q] if q in slot_of else next(spare)
            used = max(used, slot + 1)
            points[slot, frame] = pose
            followed.see(slot, pose, frame, continues=q in slot_of)
    tracks = [track for person in points[:used] for track in _cut_at_leaps(person, dims)]
    return join_tracks(tracks, length, dims) if tracks else points[:1]


class _Followed:
    """Each slot's last pose, and how it was moving. People who cross go on, and do not turn back."""

    def __init__(self, empty: np.ndarray, dims: int) -> None:
        self.last, self.dims = empty[..., :dims].copy(), dims
        self.velocity = np.zeros((len(empty), dims), np.float32)
        self.frame, self.sightings = np.zeros((2, len(empty)), np.int64)

    def match(self, poses: np.ndarray, frame: int) -> list[tuple[int, int]]:
        """As `match_people`. Someone who was only glimpsed gets what the others leave."""
        ahead = np.minimum(frame - self.frame, _COASTING_FRAMES)[:, None] * self.velocity
        expected = self.last + ahead[:, None]
        glimpsed = (self.sightings > 0) & (self.sightings < _SURE_SIGHTINGS)
        if not glimpsed.any() or len(poses) >= np.count_nonzero(self.sightings):
            return match_people(expected, poses, self.dims)
        pairs = match_people(np.where(glimpsed[:, None, None], np.nan, expected), poses, self.dims, GATE)
        rest = poses.copy()
        for slot, pose in pairs:
            expected[slot] = rest[pose] = np.nan
        return pairs + match_people(expected, rest, self.dims)

    def see(self, slot: int, pose: np.ndarray, frame: int, continues: bool) -> None:
        steps = pose[:, : self.dims] - self.last[slot]
        steps = steps[~np.isnan(steps[:, 0])]
        if continues and len(steps):
            velocity = steps.mean(axis=0) / (frame - self.frame[slot])
            self.velocity[slot] += _VELOCITY_SHARE * (velocity - self.velocity[slot])
        else:
            self.velocity[slot] = self.sightings[slot] = 0
        self.last[slot], self.frame[slot] = pose[:, : self.dims], frame
        self.sightings[slot] += 1


def _cut_at_leaps(person: np.ndarray, dims: int) -> list[Track]:
    """A slot's poses (T, V, C) as tracks, cut wherever it may have passed to someone else."""
    frames = np.flatnonzero(_seen(person))
    poses = person[frames, :, :dims]
    leaps = np.linalg.norm(np.diff(np.nanmean(poses, axis=1), axis=0), axis=-1)
    sizes = _size(poses)
    cuts = np.flatnonzero(leaps > GATE * np.maximum(sizes[:-1], sizes[1:])) + 1
    return [(part, person[part]) for part in np.split(frames, cuts)]


def join_tracks(tracks: Iterable[Track], length: int, dims: int) -> np.ndarray:
    """Lay tracks out as (M, length, V, C). Tracks that share no frame become one person.

    Trackers give a new id to someone whom they lost for a moment, so a track continues the person who was
    seen nearest to where it starts. Fragments come last, so that they stand in nobody's way, and continue
    only a person who is close by.
    """
    in_order = sorted(tracks, key=lambda track: track[0][0])
    fragments = _fragment_tracks(in_order)
    people, strays = _Slots(length, dims), _Slots(length, dims)
    for track in compress(in_order, ~fragments):
        if not people.extend(track):
            people.add(track)
    for track in compress(in_order, fragments):
        if not people.extend(track, GATE) and not strays.extend(track):
            strays.add(track)
    check_shape((len(people.points) + len(strays.points), *people.points[0].shape))
    return np.stack(people.points + strays.points)


def _fragment_tracks(tracks: list[Track]) -> np.ndarray:
    frames = np.array([len(frames) for frames, _ in tracks])
    points = np.array([np.count_nonzero(~np.isnan(poses[..., 0])) for _, poses in tracks])
    joints, best = points / frames, points.argmax()
    return np.asarray(are_fragments(frames, joints, frames[best], joints[best]))


def are_fragments(frames: Array, joints: Array, usual_frames: Array, usual_joints: Array) -> Array:
    """From people's numbers of frames and of joints in a frame, and those of the best-seen person."""
    brief = (frames <= GHOST_FRAMES) & (frames < FRAGMENT_FRAMES * usual_frames)
    return brief | (joints < FRAGMENT_JOINTS * usual_joints)


class _Slots:
    """People who are being put together from tracks."""

    def __init__(self, length: int, dims: int) -> None:
        self.length, self.dims = length, dims
        self.points: list[np.ndarray] = []
        self.taken: list[np.ndarray] = []

    def add(self, track: Track) -> None:
        shape = (self.length, *track[1].shape[1:])
        check_shape((len(self.points) + 1, *shape))
        self.points.append(_empty((1, *shape))[0])
        self.taken.append(np.zeros(self.length, bool))
        self._write(-1, track)

    def extend(self, track: Track, gate: float | None = None) -> bool:
        """Give the track to the nearest person who is free in its frames, if there is one within `gate`."""
        frames, poses = track
        free = [slot for slot, taken in enumerate(self.taken) if not taken[frames].any()]
        if len(free) > 1 or (free and gate):
            last = np.stack([self._last_pose(slot, frames[0]) for slot in free])
            nearest = [free[p] for p, _ in match_people(last, poses[:1], self.dims, gate)]
            free = nearest if nearest or gate else free
        if free:
            self._write(free[0], track)
        return bool(free)

    def _last_pose(self, slot: int, frame: int) -> np.ndarray:
        """The person's last pose before `frame`, or else their first."""
        taken = self.taken[slot]
        for start in (max(frame - _RECENT_FRAMES, 0), 0):
            if len(earlier := np.flatnonzero(taken[start:frame])):
                return self.points[slot][start + earlier[-1]]
        return self.points[slot][taken.argmax()]

    def _write(self, slot: int, track: Track) -> None:
        frames, poses = track
        self.points[slot][frames] = poses
        self.taken[slot][frames] = True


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
