"""From a file's rows of poses to people in evenly spaced frames."""

import re
from collections import Counter
from collections.abc import Hashable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from astm_fast.data.limits import check_shape
from astm_fast.data.people import LONGEST_STEP, Track, count_swaps, join_tracks, split_tracks, track_people
from astm_fast.data.readers.raw_clip import RawClip, Rows
from astm_fast.data.readers.timing import frame_rate, frame_times, index_frames, index_times, parse_times

_NUMBERED_IMAGE = re.compile(r"(.*?)(\d{1,15})(\D*|\.\w+)")
# The numbers below are judgements, checked on the cases in the tests.
# Numbers in images' names that leave more frames than this for each image only give their order.
_SPARSEST = 20
# Times that start later than this many seconds are a clock's, and not a recording's.
_LATEST_START = 3600
# Rows are tested for taking turns among up to so many people.
_MOST_TAKING_TURNS = 8
# A person's own steps are shorter than these shares of the steps between rows that take turns, and of the
# steps between rows that share a time.
_OWN_TURN, _OWN_FRAME = 1 / 5, 1 / 3
# Rows were sorted by something else if more than this share of them steps back in time.
_UNSORTED = 1 / 4
# A tracker mixes people up in less than this share of the frames that show several.
_RARE_SWAPS = 0.01
# These bound the cost of the tests.
_CHECKED_ROWS, _CHECKED_FRAMES, _MOST_RANKS = 1000, 2000, 32
# Beyond this, a float no longer holds every whole number.
_EXACT_NUMBERS = 2**53


def lay_out(poses: np.ndarray, dims: int, raw: RawClip, time_unit: float | None) -> dict[str, Any]:
    """A `Clip`'s points, frame numbers, times, ids and labels, from poses (N, V, C) with NaN for missing."""
    rows = raw.rows
    assert rows is not None
    frames, numbers = _place_rows(rows, poses)
    length = int(frames.max()) + 1
    check_shape((1, length, *poses.shape[1:]))
    ids = _usable_ids(rows, frames, poses)
    # Each pose takes its row along in a further channel, which tells afterwards where it went.
    row_channel = np.broadcast_to(np.arange(len(poses))[:, None, None], (*poses.shape[:2], 1))
    people = _follow(np.concatenate([poses, row_channel], axis=-1, dtype=np.float32), frames, ids, dims)
    row_at = np.nan_to_num(people[:, :, 0, -1], nan=-1).astype(np.int64)

    facts: dict[str, Any] = {"points": np.ascontiguousarray(people[..., :-1])}
    if ids:
        facts["person_ids"] = np.array([*ids, ""], object)[row_at]
    if rows.labels and any(rows.labels):
        nobody = (row_at < 0).all(axis=0)[frames]
        row_at[0, frames[nobody]] = np.flatnonzero(nobody)
        facts["frame_labels"] = np.array([*rows.labels, ""], object)[row_at]
    if numbers is not None and not (numbers % 1).any() and np.abs(numbers).max() < _EXACT_NUMBERS:
        indices, first_rows = np.unique(frames, return_index=True)
        between = np.interp(np.arange(length), indices, numbers[first_rows])
        facts["frame_numbers"] = np.floor(between).astype(np.int64)
    elif rows.stamps:
        facts["inserted_frames"] = length - len(np.unique(frames))
    return facts | _timing(raw, frames, facts.get("frame_numbers"), rows.time_unit or time_unit)


def is_single_frame(raw: RawClip) -> bool:
    """Whether a file is one of those that an estimator writes for each frame."""
    if raw.single_frame or not (raw.rows and raw.rows.detections and raw.points.ndim == 3):
        return raw.single_frame
    return not _place_rows(raw.rows, raw.points)[0].any()


def _place_rows(rows: Rows, poses: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """Each row's frame index from 0, and its number if the file gives one."""
    numbers = rows.numbers if rows.numbers is not None else _numbers_of_images(rows)
    if numbers is not None and np.ptp(numbers) > 0:
        return index_frames(numbers), numbers

    starts = np.flatnonzero(np.diff(rows.entries, prepend=-1))
    lone = len(starts) == len(poses)
    stamps = [rows.stamps[row] for row in starts.tolist()] if rows.stamps else []
    if len(set(stamps)) > 1:
        named = lone and bool(rows.ids) and len(set(rows.ids or ())) > 1
        merged = rows.merged or named or (lone and _are_people(stamps, poses))
        frames = _in_time_order(stamps, merged)[rows.entries]
        if len(np.unique(frames)) == len(frames):
            _refuse_taking_turns(poses[frames.argsort()])
        return frames, None
    if lone:
        _refuse_taking_turns(poses)
        in_one_picture = rows.detections or numbers is not None or rows.merged
        if in_one_picture and not _is_one_person(poses):
            return np.zeros(len(poses), np.int64), numbers
    return rows.entries, None


def _numbers_of_images(rows: Rows) -> np.ndarray | None:
    """The numbers in names such as `frame_12.jpg`, however the names were sorted."""
    if not rows.stamps or not all(isinstance(stamp, str) for stamp in rows.stamps):
        return None
    names = list(dict.fromkeys(map(str, rows.stamps)))
    if parse_times(names[:_SPARSEST]) is not None:
        return None
    matches = [match for match in map(_NUMBERED_IMAGE.fullmatch, names) if match]
    if len(matches) < len(names) or len({(match[1], match[3]) for match in matches}) > 1:
        return None
    numbers = np.array([int(match[2]) for match in matches])
    if len(numbers) > 1 and np.ptp(numbers) > _SPARSEST * len(numbers) * np.diff(np.sort(numbers)).min():
        numbers = numbers.argsort().argsort()
    number_of = dict(zip(names, numbers.tolist(), strict=True))
    return np.array([number_of[str(name)] for name in rows.stamps], np.float64)


def _steps(poses: np.ndarray, lag: int) -> float:
    """How far joints usually are from where they were `lag` rows before, in body sizes."""
    places = poses[:_CHECKED_ROWS, :, :2].astype(np.float64)
    sizes = np.linalg.norm(np.fmax.reduce(places, axis=1) - np.fmin.reduce(places, axis=1), axis=-1)
    with np.errstate(divide="ignore", invalid="ignore"):
        steps = np.linalg.norm(places[lag:] - places[:-lag], axis=-1) / sizes[lag:, None]
    steps = steps[np.isfinite(steps)]
    return float(np.median(steps)) if steps.size else 0.0


def _is_one_person(poses: np.ndarray) -> bool:
    return len(poses) > 1 and _steps(poses, 1) < LONGEST_STEP


def _refuse_taking_turns(poses: np.ndarray) -> None:
    """Rows that go from person to person must not pass for one person who jumps back and forth."""
    step = _steps(poses, 1) if len(poses) > 4 else 0
    if step < LONGEST_STEP:
        return
    for people in range(2, min(_MOST_TAKING_TURNS, len(poses) // 3) + 1):
        if _steps(poses, people) < _OWN_TURN * step:
            raise ValueError(
                f"its rows seem to take turns among {people} people, but nothing says which rows are one "
                "frame; give each a number under the name `frame`"
            )


def _are_people(stamps: list[Hashable], poses: np.ndarray) -> bool:
    """Whether rows that share a time or an image are several people, rather than frames of a coarse clock.

    People differ far more from each other than from themselves in the frame before.
    """
    same = np.array([a == b for a, b in pairwise(stamps)], bool)
    if same.all() or not same.any():
        return False
    places = np.nan_to_num(poses[..., :2], posinf=0, neginf=0).reshape(len(stamps), -1)
    starts = np.flatnonzero(np.append(True, ~same))
    steps = np.abs(np.diff(places, axis=0)).sum(axis=1)
    across = np.minimum(steps[~same], np.abs(np.diff(places[starts], axis=0)).sum(axis=1))
    return bool(np.median(across) < _OWN_FRAME * np.median(steps[same]))


def _in_time_order(stamps: list[Hashable], merged: bool) -> np.ndarray:
    """Each stamp's frame index; if `merged`, equal stamps share it. A pause in the times leaves a gap.

    Rows keep their order, since a clock may wrap, unless the times show that they were sorted another way.
    """
    order = {stamp: i for i, stamp in enumerate(dict.fromkeys(stamps))}
    frames = np.array([order[stamp] for stamp in stamps]) if merged else np.arange(len(stamps))
    times = parse_times(list(order) if merged else stamps)
    if times is None:
        return frames
    if (np.diff(times) < 0).sum() > _UNSORTED * len(times):
        frames = times.argsort(kind="stable").argsort()[frames]
        times = np.sort(times)
    return index_times(times)[frames]


def _usable_ids(rows: Rows, frames: np.ndarray, poses: np.ndarray) -> list[str] | None:
    """The rows' ids. One that a frame has twice is a placeholder for "not tracked", and becomes ""."""
    seen = (~np.isnan(poses[..., 0])).any(axis=1).tolist()
    ids = list(rows.ids or [""] * len(frames))
    keys = list(zip(frames.tolist(), ids, strict=True))
    if rows.lines is not None:
        _check_repeats(keys, poses, rows.lines, named=len(set(ids) - {""}) > 1)
    counts = Counter(key for key, is_seen in zip(keys, seen, strict=True) if is_seen)
    repeated = {person for (_, person), count in counts.items() if count > 1}
    ids = ["" if person in repeated else person for person in ids]
    named = list(filter(None, ids))
    counts_rows = len(set(named)) == len(named) > _MOST_TAKING_TURNS
    if not named or (counts_rows and frames.max() > 0):
        return None
    return None if _are_ranks(ids, frames, poses) else ids


def _are_ranks(ids: list[str], frames: np.ndarray, poses: np.ndarray) -> bool:
    """Whether ids only count each frame's people in a detector's order, and so pass among them."""
    rows = np.flatnonzero((~np.isnan(poses[..., 0])).any(axis=1) & (frames < _CHECKED_FRAMES))
    distinct = {ids[row] for row in rows}
    first = int("0" not in distinct)
    rank_of = {str(first + rank): rank for rank in range(len(distinct))}
    if not 1 < len(distinct) <= _MOST_RANKS or distinct != rank_of.keys():
        return False
    points = np.full((len(distinct), frames[rows].max() + 1, poses.shape[1], 2), np.nan, np.float32)
    points[[rank_of[ids[row]] for row in rows], frames[rows]] = poses[rows, :, :2]
    present = np.asarray((~np.isnan(points[..., 0])).any(axis=2))
    if (present[1:] & ~present[:-1]).any():  # a tracker's ids outlast those before them
        return False
    return bool(count_swaps(points) > _RARE_SWAPS * present[1].sum())


def _check_repeats(keys: list[tuple[int, str]], poses: np.ndarray, lines: Sequence[int], named: bool) -> None:
    """A table's rows of one frame are different people. If they are not named so, they must be adjacent."""
    last_row: dict[tuple[int, str], int] = {}
    for row, key in enumerate(keys):
        if key in last_row:
            adjacent = keys[row - 1][0] == key[0]
            is_copy = np.array_equal(poses[row], poses[last_row[key]], equal_nan=True)
            if (named and key[1]) or not adjacent or (is_copy and not np.isnan(poses[row]).all()):
                raise ValueError(
                    f"line {lines[row]}: repeats the frame of line {lines[last_row[key]]}; "
                    "a file holds one clip, and several people need a `person` column"
                )
        last_row[key] = row


def _follow(poses: np.ndarray, frames: np.ndarray, ids: list[str] | None, dims: int) -> np.ndarray:
    """People (M, T, V, C), by their ids, and by position where they have none."""
    length = int(frames.max()) + 1
    seen = (~np.isnan(poses[..., 0])).any(axis=1)
    named = seen & np.array(list(map(bool, ids))) if ids else np.zeros_like(seen)
    tracks: list[Track] = []
    if ids:
        tracks = split_tracks([ids[row] for row in np.flatnonzero(named)], frames[named], poses[named])
    unnamed = np.flatnonzero(seen & ~named)
    if len(unnamed):
        unnamed = unnamed[np.argsort(frames[unnamed], kind="stable")]
        indices, starts = np.unique(frames[unnamed], return_index=True)
        by_frame = dict(zip(indices.tolist(), np.split(poses[unnamed], starts[1:]), strict=True))
        people = track_people(by_frame, length, dims)
        if not tracks:
            return people
        for person in people:
            present = np.flatnonzero(~np.isnan(person[:, 0, -1]))
            tracks.append((present, person[present]))
    return join_tracks(tracks, length, dims)


def _timing(
    raw: RawClip, frames: np.ndarray, numbers: np.ndarray | None, unit: float | None
) -> dict[str, Any]:
    """The clip's `times` and `fps`, from its stamps, or else from a rate that the file states."""
    length = int(frames.max()) + 1
    stamps = parse_times(raw.rows.stamps) if raw.rows and raw.rows.stamps and unit else None
    if stamps is not None and unit:
        rows = np.flatnonzero(np.isfinite(stamps))
        stamped, first_rows = np.unique(frames[rows], return_index=True)
        origin, seconds = stamps[rows[0]], np.full(length, np.nan)
        seconds[stamped] = (stamps[rows[first_rows]] - origin) * unit  # a clock's large numbers lose digits
        if fps := frame_rate(seconds, np.arange(length)):
            times = frame_times(seconds, fps)
            is_recordings = abs(times[0] + origin * unit) < _LATEST_START
            return {"times": times + (origin * unit if is_recordings else -times[0]), "fps": round(fps, 3)}
    return at_rate(raw.source_fps, numbers, length) if raw.source_fps else {}


def at_rate(source_fps: float, numbers: np.ndarray | None, length: int) -> dict[str, Any]:
    """`times` and `fps` of frames with these `numbers` in a video at `source_fps`."""
    numbers = np.arange(length) if numbers is None else numbers
    step = np.ptp(numbers) / (length - 1) if length > 1 and np.ptp(numbers) else 1
    return {"times": numbers / source_fps, "fps": float(source_fps / step)}
