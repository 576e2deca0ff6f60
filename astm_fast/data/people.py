"""Telling people apart from frame to frame, by their positions.

Points are NaN where they are missing. `dims` says how many of their channels are coordinates.
"""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from itertools import compress

import numpy as np

from astm_fast.data.array_ops import Array
from astm_fast.data.assignment import cheapest_pairs
from astm_fast.data.limits import check_shape

Track = tuple[np.ndarray, np.ndarray]  # rising frame indices (F,), and the poses (F, V, C) in those frames

# The numbers below are judgements, but for GHOST_FRAMES, which is the usual limit in cleaning NTU RGB+D.
# A fragment has less than these shares of the best-seen person's frames, or of their joints in a frame.
FRAGMENT_FRAMES, FRAGMENT_JOINTS = 1 / 4, 1 / 3
# A track of more frames than this is somebody, however long the recording.
GHOST_FRAMES = 11
# A pose this many body sizes from where someone is expected is someone else.
_GATE = 1.0
# From one frame to the next, a person moves by less than this share of their body's size.
LONGEST_STEP = 1 / 4
# Someone who leaps has changed slots if another slot's pose is nearer than this share of the leap.
_NEARER = 1 / 4
# Someone who is hidden is expected to move on for up to this many frames.
_COASTING_FRAMES = 20
# The newest step's share in a person's velocity.
_VELOCITY_SHARE = 0.2
# A track of fewer frames than this may be an estimator's double of someone else.
_CONFIRMED_FRAMES = 3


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
        pairs += _match(previous, current, rows, columns, dims, gate or _GATE)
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
    return [(int(rows[p]), int(columns[q])) for p, q in cheapest_pairs(distance) if allowed[p, q]]


@dataclass
class _Followed:
    """A person's last pose (V, dims), its frame, their velocity, and how many frames have shown them."""

    pose: np.ndarray
    frame: int
    velocity: np.ndarray
    frames_seen: int = 1

    def expected(self, frame: int) -> np.ndarray:
        return self.pose + min(frame - self.frame, _COASTING_FRAMES) * self.velocity


class Tracker:
    """Follows people by position, a frame at a time, in files, videos and live streams alike.

    Each is expected to move on as they did, so people who cross do not turn back. For each frame, ask
    `match` who is there, and tell `see` about everyone, with a new id for whoever was not matched.
    """

    def __init__(self, dims: int) -> None:
        self._dims = dims
        self._people: dict[Hashable, _Followed] = {}

    def match(self, poses: np.ndarray, frame: int) -> dict[int, Hashable]:
        """The id for the index of each of `poses` (Q, V, C) that continues someone. It changes nothing."""
        expected = {
            person: followed.expected(frame)
            for person, followed in self._people.items()
            if followed.frames_seen >= _CONFIRMED_FRAMES
        }
        # Someone who was only glimpsed, or who stopped while hidden, gets what the others leave.
        last = {person: followed.pose for person, followed in self._people.items()}
        found: dict[int, Hashable] = {}
        for places in (expected, last):
            people = [person for person in places if person not in found.values()]
            left = [index for index in range(len(poses)) if index not in found]
            if people and left:
                previous = np.stack([places[person] for person in people])
                found |= {
                    left[q]: people[p] for p, q in match_people(previous, poses[left], self._dims, _GATE)
                }
        return found

    def see(self, person: Hashable, pose: np.ndarray, frame: int) -> None:
        """Note that `person` has this pose (V, C) in a frame that is later than their last."""
        new = _Followed(pose[:, : self._dims], frame, np.zeros(self._dims, np.float32))
        if old := self._people.get(person):
            new.velocity, new.frames_seen = old.velocity, old.frames_seen + 1
            steps = new.pose - old.pose
            if len(steps := steps[~np.isnan(steps[:, 0])]):
                new.velocity += _VELOCITY_SHARE * (steps.mean(axis=0) / (frame - old.frame) - old.velocity)
        self._people[person] = new

    def forget(self, frame: int, absence: int = 0) -> None:
        """Drop those who, by `frame`, are no longer expected and have been away for more than `absence`."""
        first = frame - max(absence, _COASTING_FRAMES)
        self._people = {person: last for person, last in self._people.items() if last.frame >= first}


def track_people(frames: Mapping[int, np.ndarray], length: int, dims: int) -> np.ndarray:
    """Follow people who have no ids. `frames` maps frame indices to poses (Q, V, C), in any order.

    Returns (M, length, V, C), laid out by `join_tracks`, which also finds whoever was away for long.
    """
    poses = np.concatenate(list(frames.values()))
    indices = np.repeat(list(frames), [len(people) for people in frames.values()])
    if max(map(len, frames.values())) == 1 or not _seen(poses).any():
        points = _empty((1, length, *poses.shape[1:]))
        points[0, indices] = poses
        return points
    tracker, ids = Tracker(dims), {}
    for frame in sorted(frames):
        tracker.forget(frame)
        found = tracker.match(frames[frame], frame)
        ids[frame] = [found.get(index, (frame, index)) for index in range(len(frames[frame]))]
        for person, pose in compress(zip(ids[frame], frames[frame], strict=True), _seen(frames[frame])):
            tracker.see(person, pose, frame)
    tracks = split_tracks([person for frame in frames for person in ids[frame]], indices, poses)
    return join_tracks(tracks, length, dims)


def count_swaps(points: np.ndarray) -> int:
    """In how many frames of `points` (M, T, V, C) someone is in another slot than in the frame before."""
    places = points[..., :2]
    sizes = np.linalg.norm(np.fmax.reduce(places, axis=2) - np.fmin.reduce(places, axis=2), axis=-1)
    leaps = _mean_distance(places[:, 1:], places[:, :-1])
    slots, frames = np.nonzero(leaps > LONGEST_STEP * sizes[:, 1:])
    went = _mean_distance(places[:, frames + 1], places[slots, frames])
    came = _mean_distance(places[:, frames], places[slots, frames + 1])
    return len(set(frames[(np.fmin(went, came) < _NEARER * leaps[slots, frames]).any(axis=0)]))


def _mean_distance(poses: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Between the joints (..., V, 2) that both show, or NaN. It tells apart two who overlap."""
    distances = np.hypot(*np.moveaxis(poses - others, -1, 0))
    seen = ~np.isnan(distances)
    with np.errstate(invalid="ignore"):
        return np.asarray(distances.sum(axis=-1, where=seen) / seen.sum(axis=-1))


def mend_swaps(points: np.ndarray, dims: int) -> np.ndarray:
    """`points` (M, T, V, C) themselves if everyone keeps their slot, or else followed by position."""
    if len(points) < 2 or not count_swaps(points):
        return points
    return track_people(dict(enumerate(points.swapaxes(0, 1))), points.shape[1], dims)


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
        if not people.extend(track, _GATE) and not strays.extend(track):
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
        self.taken: list[bytearray] = []  # 1 in a person's frames; `rfind` reads only back to the last

    def add(self, track: Track) -> None:
        shape = (self.length, *track[1].shape[1:])
        check_shape((len(self.points) + 1, *shape))
        self.points.append(_empty((1, *shape))[0])
        self.taken.append(bytearray(self.length))
        self._write(-1, track)

    def extend(self, track: Track, gate: float | None = None) -> bool:
        """Give the track to the nearest person who is free in its frames, if there is one within `gate`."""
        frames, poses = track
        free = [slot for slot, taken in enumerate(self.taken) if not np.frombuffer(taken, bool)[frames].any()]
        if len(free) > 1 or (free and gate):
            last = np.stack([self._last_pose(slot, frames[0]) for slot in free])
            nearest = [free[p] for p, _ in match_people(last, poses[:1], self.dims, gate)]
            free = nearest if nearest or gate else free
        if free:
            self._write(free[0], track)
        return bool(free)

    def _last_pose(self, slot: int, frame: int) -> np.ndarray:
        """The person's last pose before `frame`, or else their first."""
        last = self.taken[slot].rfind(1, 0, frame)
        return self.points[slot][last if last >= 0 else self.taken[slot].find(1)]

    def _write(self, slot: int, track: Track) -> None:
        frames, poses = track
        self.points[slot][frames] = poses
        np.frombuffer(self.taken[slot], bool)[frames] = True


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
