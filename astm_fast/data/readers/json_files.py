"""JSON files: where their frames are, and what they say about each. `json_people` reads one frame."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from astm_fast.data.clip import HOW_TO_CONVERT, NobodyError, check_points_shape
from astm_fast.data.limits import MAX_FRAMES, check_count
from astm_fast.data.protocols import NW_UCLA_CLASSES, SMARTHOME_NAME
from astm_fast.data.readers.arrays import as_name, as_numbers, from_array
from astm_fast.data.readers.csv_files import read_records
from astm_fast.data.readers.errors import naming
from astm_fast.data.readers.frame_folders import refuse_several_videos
from astm_fast.data.readers.json_people import find_people, is_detection
from astm_fast.data.readers.json_poses import Pose, as_list, stack_poses
from astm_fast.data.readers.keys import as_id, is_usual, plain, stated_time_unit, with_role
from astm_fast.data.readers.raw_clip import Frame, RawClip
from astm_fast.layouts import LAYOUTS

# The keys, as `plain` gives them, under which a file keeps its list of frames.
_FRAME_LISTS = ("frames", "instanceinfo", "data", "sequence", "framedata", "posedata", "annotations")
_PEOPLE_LISTS = {"people", "bodies", "instances", "persons"}
# A bare list of up to this many poses may be one picture's people; a judgement.
_SMALL_CROWD = 12
# MMPose's skeletons that are built-in layouts under other names of the joints.
_FOUND_BY_COUNT = ("coco_wholebody", "halpe", "halpe26", "coco_wholebody_hand", "onehand10k")
_NUMBERED_KEY = re.compile(r"(?i)(?:frame|image|img)?[ _-]?\d+(?:\.(?:jpe?g|png))?")


def read_json(path: Path) -> RawClip:
    content = _decode(path.read_bytes())
    if isinstance(content, list):
        return _read_list(content)
    if not isinstance(content, dict):
        raise ValueError(f"not a known JSON form; expected a list of frames.{HOW_TO_CONVERT}")
    if "skeletons" in content:
        return _nw_ucla(content)
    raw = _read_object(content)
    if "frames" in content and (name := SMARTHOME_NAME.match(path.stem)):
        raw.label = name["action"]
    return replace(raw, source_fps=_stated_rate(content))


def read_json_lines(path: Path) -> RawClip:
    lines = enumerate(path.read_bytes().splitlines(), 1)
    entries = [_decode(line, number) for number, line in lines if line.strip()]
    return read_records(entries) if _are_records(entries) else _read_entries(entries)


def parse_frame(content: Any) -> Frame | None:
    """The people in one decoded frame, or None if there are none. Marks of missing joints stay."""
    people = find_people(content)
    raw, _ = stack_poses([people], [0])
    if not raw.points.size:
        return None
    if raw.points.ndim != 3:
        raise ValueError("each joint should be a list of its own, such as [x, y], or have `x` and `y`")
    check_points_shape((len(people), 1, *raw.points.shape[1:]))
    ids = [pose.person_id for pose in people]
    return Frame(raw.points, raw.scored, raw.joints, raw.joint_numbers, ids if any(ids) else None)


def _decode(text: bytes, first_line: int = 1) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"line {first_line + error.lineno - 1}, column {error.colno}: not JSON: {error.msg}"
        ) from None


def _read_list(entries: list[Any]) -> RawClip:
    """A list of frames, unless it is the joints or the people of one."""
    if entries and all(isinstance(item, dict) and len(item) == 1 and _are_numbered(item) for item in entries):
        return _read_numbered({key: value for entry in entries for key, value in entry.items()})
    if _are_records(entries):
        return read_records(entries)
    if _is_one_pose(entries):
        return replace(_read_entries([entries]), single_frame=True)
    raw = _read_entries(entries)
    if raw.rows and raw.rows.numbers is None and raw.rows.stamps is None:
        raw.rows.detections = all(map(is_detection, entries))
    return raw


def _are_records(entries: list[Any]) -> bool:
    """Whether these are a table's rows: flat objects with coordinates, other than the joints of one pose."""
    if not entries or not all(isinstance(entry, dict) for entry in entries):
        return False
    if any(isinstance(value, list | dict) for entry in entries for value in entry.values()):
        return False
    keys = {plain(key) for entry in entries for key in entry}
    if "x" in keys:
        return bool(with_role("frame", keys) or with_role("time", keys))
    return any(key.replace("x", "y") in keys for key in keys if "x" in key)


def _is_one_pose(entries: list[Any]) -> bool:
    """Whether these are the joints or the numbers of one pose, and no frames."""

    def is_joint(entry: Any) -> bool:
        if isinstance(entry, list):
            return 2 <= len(entry) <= 4 and isinstance(entry[0], int | float)
        return isinstance(entry, dict) and (isinstance(entry.get("x"), int | float) or "position" in entry)

    return bool(entries) and all(isinstance(entry, int | float) or is_joint(entry) for entry in entries)


def _read_object(content: dict[str, Any]) -> RawClip:
    keys = {plain(key): key for key in content}
    for held in (content[keys[name]] for name in _FRAME_LISTS if name in keys):
        if isinstance(held, dict) and _are_numbered(held):
            return _read_numbered(held)
        if isinstance(held, list):
            if keys.get("data") and all(isinstance(entry, dict) and "skeleton" in entry for entry in held):
                return _kinetics(content)
            raw, names = _read_list(held), _joint_names(content)
            fit = raw.points.shape[1:-1] == (len(set(names)),) and not all(map(str.isdecimal, names))
            return replace(raw, joints=names) if fit and not raw.joints else raw
    if _are_numbered(content):
        return _read_numbered(content)

    if content and not any(isinstance(value, list | dict | None) for value in content.values()):
        raise ValueError(f"not a known JSON form; expected frames, each with `keypoints`.{HOW_TO_CONVERT}")
    if keys.keys() & _PEOPLE_LISTS or any(is_usual("frame", key) for key in content):
        return replace(_read_entries([content]), single_frame=True)

    # Any other list, such as `keypoints`, may hold the frames of a clip or the people of one frame.
    lists = [value for value in content.values() if isinstance(value, list)]
    lists = [entries for entries in lists if any(isinstance(entry, list | dict) for entry in entries)]
    raw = _read_list(lists[0]) if len(lists) == 1 and not _is_one_pose(lists[0]) else _read_entries([content])
    if not raw.rows or len(raw.points) == 1:
        return replace(raw, single_frame=True)
    if not raw.rows.entries.any():
        raw.rows.entries = np.arange(len(raw.points))
    in_no_frame = raw.rows.numbers is None and raw.rows.stamps is None
    raw.rows.detections = in_no_frame and len(raw.points) <= _SMALL_CROWD
    return raw


def _are_numbered(content: dict[str, Any]) -> bool:
    """Whether the keys are frames, such as `12`, `frame_12` or `12.jpg`, and not one pose's joints."""
    numbered = bool(content) and all(map(_NUMBERED_KEY.fullmatch, content))
    return numbered and not _is_one_pose(list(content.values()))


def _read_numbered(content: dict[str, Any]) -> RawClip:
    numbers = [float(re.findall(r"\d+", key)[0]) for key in content]
    return _read_entries(list(content.values()), np.array(numbers))


def _read_entries(entries: list[Any], numbers: np.ndarray | None = None) -> RawClip:
    """An entry is a frame, or with others of the same number or time, a part of one."""
    numbers = _frame_numbers(entries) if numbers is None else numbers
    shown = range(len(entries)) if numbers is None else [round(number) for number in numbers.tolist()]
    frames: list[list[Pose]] = []
    try:
        frames.extend(map(find_people, entries))
    except ValueError:
        with naming(f"frame {shown[len(frames)]}"):
            raise
    raw, rows = stack_poses(frames, shown)
    if not raw.points.size:
        raise NobodyError
    if numbers is not None:
        rows.numbers = numbers[rows.entries]
    for key, stamps in islice(_columns("time", entries), 1):
        rows.stamps = [stamps[entry] for entry in rows.entries]
        rows.time_unit, rows.merged = stated_time_unit(key, rows.stamps[0]), plain(key) == "imageid"
    videos = next((values for _, values in _columns("video", entries)), [None] * len(entries))
    refuse_several_videos([as_id(videos[entry]) for entry in rows.entries], rows)
    return replace(raw, rows=rows)


def _columns(role: str, entries: list[Any], *others: str) -> Iterator[tuple[str, list[Any]]]:
    """The keys with `role`, then the `others`, that most entries have, and their plain values."""
    first = next((entry for entry in entries if isinstance(entry, dict) and entry), {})
    for key in [*with_role(role, first), *(first.keys() & others)]:
        values = [entry.get(key) if isinstance(entry, dict) else None for entry in entries]
        values = [value if isinstance(value, int | float | str) else None for value in values]
        if 2 * values.count(None) < len(values):
            yield key, values


def _frame_numbers(entries: list[Any]) -> np.ndarray | None:
    """Each entry's number, if all have one. COCO's results number their images."""
    found = []
    for key, values in _columns("frame", entries, "image_id"):
        with suppress(ValueError):
            if np.isfinite(numbers := as_numbers(values, f"`{key}`")).all():
                found.append(numbers)
    return max(found, key=lambda numbers: np.ptp(numbers) > 0, default=None)


def _stated_rate(content: dict[str, Any]) -> float | None:
    for holder in [content, *(value for value in content.values() if isinstance(value, dict))]:
        for key in with_role("fps", holder):
            if isinstance(holder[key], int | float) and 0 < holder[key] < np.inf:
                return float(holder[key])
    return None


def _joint_names(content: dict[str, Any]) -> list[str]:
    """From MMPose's demos or COCO's `categories`. PoseTrack and AP-10K have 17 that are not COCO's."""
    match content:
        case {"meta_info": {"keypoint_id2name": dict(names)} as meta} if (
            meta.get("dataset_name") not in _FOUND_BY_COUNT
        ):
            return [str(names[str(joint)]) for joint in range(len(names)) if str(joint) in names]
        case {"categories": list(categories)}:
            listed = (category.get("keypoints") for category in categories if isinstance(category, dict))
            return next((list(map(str, names)) for names in listed if isinstance(names, list)), [])
    return []


def _nw_ucla(content: dict[str, Any]) -> RawClip:
    raw, label = from_array(content["skeletons"]), _label(content)
    if raw.points.shape[-2:] != (20, 3):
        return replace(raw, label=label)
    names = {str(number): name for number, name in enumerate(NW_UCLA_CLASSES, 1)}
    layout, label = LAYOUTS["kinect20"], label and names.get(label, label)
    return replace(raw, scored=False, joints=layout.joints, layout=layout, label=label)


def _kinetics(content: dict[str, Any]) -> RawClip:
    """Frames count from 1, and those with nobody may be left out."""
    frames: dict[int, Any] = {}
    for entry in content["data"]:
        number = as_name(entry.get("frame_index"), "each `frame_index`")
        if not number.isdecimal() or int(number) in frames:
            raise ValueError(f"`frame_index` {number[:20]} is repeated, or is no frame's number")
        check_count(int(number), MAX_FRAMES, "frames")
        frames[int(number)] = as_list(entry["skeleton"], "skeleton")
    numbers = np.arange(min([1, *frames]), max([1, *frames]) + 1)
    raw = _read_entries([frames.get(number) for number in numbers.tolist()], numbers.astype(np.float64))
    return replace(raw, label=_label(content))


def _label(content: dict[str, Any]) -> str | None:
    return None if content.get("label") in (None, "") else as_name(content["label"], "`label`")
