"""CSV files: wide, with a row for each frame, and long, with a row for each joint."""

import re
from collections import Counter
from itertools import pairwise
from pathlib import Path

import numpy as np

from astm_fast.data.classes import class_key
from astm_fast.data.clip import Hints, NobodyError, Recording, mark_missing
from astm_fast.data.limits import MAX_JOINTS, MAX_VALUES, check_count
from astm_fast.data.people import join_tracks, split_tracks, track_people
from astm_fast.data.readers.csv_table import Table
from astm_fast.data.readers.timing import index_frames, index_times, parse_times
from astm_fast.layouts import LAYOUTS, joint_key

_JOINT_NUMBER = re.compile(r"(?i:joint|landmark|keypoint|point|kp|lm|[jlp])?[ _]?(\d{1,9})(?:\.0*)?")


def read_csv(path: Path, hints: Hints) -> Recording:
    table = Table(path.read_bytes().decode("utf-8-sig"))
    header = table.header
    if not table.rows:
        raise ValueError("there are no rows below the header")
    check_count(len(header.coordinates), MAX_JOINTS, "joints")
    values = table.numbers([column for joint in header.coordinates for column in joint])
    values, scored = values.reshape(len(table.rows), len(header.coordinates), -1), header.scored
    if scored and np.isnan(values[..., -1]).all():
        values, scored = values[..., :-1], False
    if values.shape[-1] - scored == 3 and np.isnan(values[..., 2]).all():
        values = np.delete(values, 2, axis=-1)

    people = table.text("person")
    people = people if people and len(set(people) - {""}) > 1 else None
    frames, first, step = _frames(table, people, values)
    length, joints = int(frames.max()) + 1, header.joints
    if "joint" in header.roles:
        values, frames, people, joints = _gather_joints(table, values[:, 0], frames, people, hints)
    else:
        _check_repeats(table, frames, people)

    dims = values.shape[-1] - scored
    with np.errstate(over="ignore"):
        poses = values.astype(np.float32)
    if people is None and len(np.unique(frames)) == len(frames):
        points = join_tracks([(frames, poses)], length, dims)
    elif people is None:
        mark_missing(poses, scored)
        cuts = np.flatnonzero(np.diff(frames)) + 1
        by_frame = dict(zip(frames[[0, *cuts]].tolist(), np.split(poses, cuts), strict=True))
        points = track_people(by_frame, length, dims)
    elif tracks := split_tracks(people, frames, mark_missing(poses, scored)):
        points = join_tracks(tracks, length, dims)
    else:
        raise NobodyError
    labels = Counter(filter(None, table.text("label") or ()))
    label = labels.most_common(1)[0][0] if len(set(map(class_key, labels))) == 1 else None
    return Recording(points, scored, joints, label, first, step)


def _frames(table: Table, people: list[str] | None, values: np.ndarray) -> tuple[np.ndarray, int, int]:
    """Each row's frame index from 0, the file's number for the first frame, and its step between frames."""
    if "frame" in table.header.roles and not _named_frames(table):
        numbers = table.numbers([table.header.roles["frame"]])[:, 0]
        if not np.isfinite(numbers).all():
            raise table.fault(int(np.isfinite(numbers).argmin()), "the frame number is missing")
        return index_frames(numbers)
    keys = table.text("frame") or table.text("time")
    grouped = people or "joint" in table.header.roles
    if keys and (grouped or _are_people(keys, values)):
        return _in_time_order(keys, merged=True), 0, 1
    if grouped:
        raise ValueError("no Frame column says which rows belong together")
    return (_in_time_order(keys, merged=False) if keys else np.arange(len(table.rows))), 0, 1


def _are_people(keys: list[str], values: np.ndarray) -> bool:
    """Whether rows that share a time or an image are several people, rather than frames of a coarse clock.

    People differ far more from each other than from themselves in the frame before.
    """
    same = np.array([a == b for a, b in pairwise(keys)], bool)
    if same.all() or not same.any():
        return False
    poses = np.nan_to_num(values[..., :2], posinf=0, neginf=0).reshape(len(keys), -1)
    starts = np.flatnonzero(np.append(True, ~same))
    steps = np.abs(np.diff(poses, axis=0)).sum(axis=1)
    across = np.minimum(steps[~same], np.abs(np.diff(poses[starts], axis=0)).sum(axis=1))
    return bool(np.median(steps[same]) > 3 * np.median(across))


def _in_time_order(keys: list[str], merged: bool) -> np.ndarray:
    """Each row's frame index; if `merged`, rows with one key share it. A pause in the times leaves a gap.

    Rows keep their order, since a clock may wrap, unless the times show that they were sorted another way.
    """
    order = {key: i for i, key in enumerate(dict.fromkeys(keys))}
    frames = np.array([order[key] for key in keys]) if merged else np.arange(len(keys))
    times = parse_times(list(order) if merged else keys)
    if times is None:
        return frames
    if 4 * (np.diff(times) < 0).sum() > len(times):
        frames = times.argsort(kind="stable").argsort()[frames]
        times = np.sort(times)
    return index_times(times)[frames]


def _named_frames(table: Table) -> bool:
    """Whether the frame column holds names, such as those of images."""
    return all(re.search("[a-df-z]", cell, re.IGNORECASE) for cell in table.text("frame") or ())


def _check_repeats(table: Table, frames: np.ndarray, people: list[str] | None) -> None:
    """Rows of one frame are different people. If they are not named so, they must at least be adjacent."""
    seen: dict[object, int] = {}
    for row, frame in enumerate(frames.tolist()):
        key = (frame, people and people[row])
        if key in seen and (people or seen[key] != row - 1 or table.rows[row] == table.rows[row - 1]):
            raise table.fault(
                row, f"repeats the frame of line {table.lines[seen[key]]}; a file holds one clip"
            )
        seen[key] = row


def _gather_joints(
    table: Table, values: np.ndarray, frames: np.ndarray, people: list[str] | None, hints: Hints
) -> tuple[np.ndarray, np.ndarray, list[str] | None, list[str] | None]:
    """A long file's rows as poses, with their frames and people, and the joints' names."""
    cells = table.text("joint") or []
    rows = [row for row, cell in enumerate(cells) if cell or not np.isnan(values[row]).all()]
    if not rows:
        raise NobodyError
    poses: dict[tuple[int, str], int] = {}
    pose_of = [poses.setdefault((frames[row], people[row] if people else ""), len(poses)) for row in rows]
    matches = [_JOINT_NUMBER.fullmatch(cells[row]) for row in rows]
    numbers, names = [int(match[1]) for match in matches if match], None
    if len(numbers) == len(rows):
        joint_of, count = _numbered_joints(numbers, len(poses), hints)
    elif odd := [
        row for row, it in zip(rows, matches, strict=True) if not it and (numbers or not cells[row])
    ]:
        raise table.fault(odd[0], f"cannot tell which joint {cells[odd[0]][:40]!r} is")
    else:
        joint_of, names = _named_joints([cells[row] for row in rows], hints)
        count = len(names)
    check_count(count, MAX_JOINTS, "joints")
    check_count(len(poses) * count * values.shape[-1], MAX_VALUES, "values in one clip")
    seen: dict[tuple[int, int], int] = {}
    for row, key in zip(rows, zip(pose_of, joint_of, strict=True), strict=True):
        if seen.setdefault(key, row) != row:
            hint = "" if people else "; several people need a `person` column"
            raise table.fault(row, f"repeats the frame and joint of line {table.lines[seen[key]]}{hint}")
    gathered = np.full((len(poses), count, values.shape[-1]), np.nan)
    gathered[pose_of, joint_of] = values[rows]
    return gathered, np.array([frame for frame, _ in poses]), people and [it for _, it in poses], names


def _named_joints(cells: list[str], hints: Hints) -> tuple[list[int], list[str]]:
    """The index of each cell's joint, and the joints' names."""
    keys = [joint_key(cell) for cell in cells]
    names = list(dict.fromkeys(keys))
    # A joint that was never seen has no rows, so these may be only some of the expected joints.
    expected = hints.layout or hints.default_layout
    if expected and set(names) < set(map(joint_key, expected.joints)):
        names = list(map(joint_key, expected.joints))
    index = {name: i for i, name in enumerate(names)}
    return [index[key] for key in keys], names


def _numbered_joints(numbers: list[int], poses: int, hints: Hints) -> tuple[list[int], int]:
    """Joint numbers from 0 or from 1 as indices, and how many joints there are."""
    low, high = min(numbers), max(numbers)
    layouts = (hints.layout, hints.default_layout, *LAYOUTS.values())
    sizes = [layout.num_joints for layout in layouts if layout and layout.num_joints in (high, high + 1)]
    base = int(low > 0 and (sizes[0] == high if sizes else low == 1))
    count = high + 1 - base
    if hints.layout and len(numbers) < poses * count:  # missing joints have no rows, perhaps the last too
        count = max(count, hints.layout.num_joints)
    return [number - base for number in numbers], count
