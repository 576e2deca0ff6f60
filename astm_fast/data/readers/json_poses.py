"""One person in JSON: joints as lists of numbers or as objects, and all the people of a file as one array."""

import math
import reprlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from astm_fast.data.limits import MAX_JOINTS, MAX_VALUES, check_count
from astm_fast.data.readers.arrays import as_numbers
from astm_fast.data.readers.keys import JOINT_NUMBER, SCORES, plain
from astm_fast.data.readers.raw_clip import FEWEST_COUNTED, RawClip, Rows, drop_absent, trust_unrated
from astm_fast.layouts import Layout, joint_key

_NAME_KEYS = ("name", "part", "keypoint", "joint", "landmark", "landmarkname", "jointname", "label")
_NUMBER_KEYS = ("id", "index", "idx", "landmarkid", "jointid", "keypointid", "landmarkindex", "jointindex")


class Pose(NamedTuple):
    """One person's `values` (V, C), or flat (V * C,). `joints` are names or numbers."""

    values: np.ndarray
    scored: bool | None = None
    joints: tuple[str, ...] | tuple[int, ...] | None = None
    layout: Layout | None = None
    person_id: str = ""


def as_list(value: Any, what: str) -> list[Any]:
    if value is not None and not isinstance(value, list):
        raise ValueError(f"`{what}` should be a list, not {reprlib.repr(value)}")
    return value or []


def flat_joints(person: dict[str, Any], key: str, width: int) -> np.ndarray:
    """The numbers under `key` as (V, width)."""
    values = as_numbers(as_list(person.get(key), key), f"`{key}`").ravel()
    if len(values) % width:
        raise ValueError(f"`{key}` has {len(values)} numbers, which is not {width} for each joint")
    return values.reshape(-1, width)


def with_scores(pose: Pose, scores: Any, key: str) -> Pose:
    """A pose whose confidences are a list of their own."""
    values = as_numbers(scores, f"`{key}`").ravel()
    if pose.values.ndim == 1 and len(values) and not pose.values.size % len(values):
        pose = pose._replace(values=pose.values.reshape(len(values), -1))
    if len(values) != len(pose.values):
        raise ValueError(f"there are {len(pose.values)} joints, but `{key}` has {len(values)}")
    return pose._replace(values=trust_unrated(np.column_stack([pose.values, values])), scored=True)


def is_joint(value: Any) -> bool:
    if isinstance(value, dict):
        place = value.get("position", value)
        return is_joint(place) if isinstance(place, list) else isinstance(place, dict) and _has_x(place)
    return isinstance(value, list) and any(isinstance(item, int | float | str) for item in value)


def _has_x(place: dict[str, Any]) -> bool:
    return ("x" in place or "X" in place) and not isinstance(place.get("x"), list)


def read_joints(joints: Any) -> Pose | None:
    """A list of joints, an object with a joint under each name, or a flat list. None if there are none."""
    if isinstance(joints, dict):
        seen = {name: joint for name, joint in joints.items() if joint}
        pose = read_joints(list(seen.values()))
        return pose and pose._replace(joints=name_joints(list(seen)))
    joints = as_list(joints, "keypoints")
    if any(isinstance(joint, dict) for joint in joints):
        return _read_objects(joints)
    if _are_labelled(joints):
        pose = read_joints([joint[1:] for joint in joints])
        return pose and pose._replace(joints=name_joints([joint[0] for joint in joints]))
    width = next((len(joint) for joint in joints if isinstance(joint, list)), 0)
    values = as_numbers([joint or [None] * width for joint in joints] if width else joints, "the keypoints")
    if values.size and values.ndim > 2:
        raise ValueError("each joint should be a list of its own, such as [x, y], or have `x` and `y`")
    return Pose(values) if values.size else None


def _are_labelled(joints: list[Any]) -> bool:
    """Whether each joint starts with its name or running number: `["WRIST", x, y]` or `[0, x, y]`."""
    if not joints or not all(isinstance(joint, list) and len(joint) > 2 for joint in joints):
        return False
    labels = [joint[0] for joint in joints]
    if all(isinstance(label, str) and label[:1].isalpha() and label.lower() != "nan" for label in labels):
        return len(set(labels)) == len(labels)
    numbered = len(labels) >= FEWEST_COUNTED and JOINT_NUMBER.fullmatch(str(labels[0]))
    return bool(numbered and labels == [int(numbered[1]) + joint for joint in range(len(labels))])


def name_joints(names: Sequence[Any]) -> tuple[str, ...] | tuple[int, ...]:
    """Numbers if all names are such as `3` or `keypoint_3`; otherwise the names as they are compared."""
    matches = [match for name in names if (match := JOINT_NUMBER.fullmatch(str(name)))]
    if len(matches) == len(names):
        return tuple(int(match[1]) for match in matches)
    return tuple(joint_key(str(name)) for name in names)


def _read_objects(listed: list[Any]) -> Pose:
    if not all(joint is None or (isinstance(joint, dict) and is_joint(joint)) for joint in listed):
        raise ValueError("each joint should have `x` and `y`")
    joints = [_flatten(joint or {}) for joint in listed]
    used = {key for joint in joints for key, value in joint.items() if value is not None}
    axes = ["x", "y", "z"] if "z" in used else ["x", "y"]
    for i, joint in enumerate(joints):
        if joint.get("x") is not None and (absent := [key for key in axes if key not in joint]):
            raise ValueError(f"joint {i} has no `{absent[0]}`")
    score = next((key for key in (*SCORES, "c", "v") if key in used), None)
    keys = [*axes, score] if score else axes
    values = as_numbers([[joint.get(key) for key in keys] for joint in joints], "the keypoints")
    if values.ndim != 2:
        raise ValueError(f"`{'`, `'.join(keys)}` should each be one number")
    if "presence" in used:
        drop_absent(
            values, as_numbers([joint.get("presence") for joint in joints], "`presence`"), bool(score)
        )
    pose = Pose(trust_unrated(values) if score else values, bool(score))
    for key in (key for key in (*_NAME_KEYS, *_NUMBER_KEYS) if key in used):
        names = [name for joint in joints if isinstance(name := joint.get(key), int | float | str)]
        if len(set(names) - {""}) == len(joints):
            return pose._replace(joints=name_joints(names))
    return pose


def _flatten(joint: dict[str, Any]) -> dict[str, Any]:
    """PoseNet and others keep a joint's coordinates under `position`."""
    place = joint.get("position")
    if isinstance(place, list):
        place = dict(zip("xyz", place, strict=False))
    merged = joint | place if isinstance(place, dict) else joint
    return {plain(key): value for key, value in merged.items()}


def stack_poses(frames: Sequence[Sequence[Pose]], names: Sequence[object]) -> tuple[RawClip, Rows]:
    """Each frame's people as rows on the same joints. The frames' `names` serve in messages."""
    nobody: Sequence[Pose | None] = [None]
    listed = [people or nobody for people in frames]
    poses = [pose for people in listed for pose in people]
    entries = np.repeat(np.arange(len(frames)), list(map(len, listed)))
    rows = Rows(entries, ids=[pose.person_id if pose else "" for pose in poses])
    seen = [(row, pose) for row, pose in enumerate(poses) if pose and not np.isnan(pose.values).all()]
    if not seen:
        return RawClip(np.zeros((len(poses), 0, 2))), rows
    first_row, first = max(seen, key=lambda pair: _fullness(pair[1]))
    orders = dict.fromkeys([first.joints, *(pose.joints for _, pose in seen)])
    joints: list[Any] = list(dict.fromkeys(joint for order in orders for joint in order or ()))
    numbered = bool(joints) and all(isinstance(joint, int) for joint in joints)
    if not numbered and any(isinstance(joint, int) for joint in joints):
        raise ValueError("some frames number their joints, and others name them")
    joints = sorted(joints) if numbered else joints
    check_count(len(joints), MAX_JOINTS, "joints")
    place = {joint: i for i, joint in enumerate(joints)}
    places = {order: [place[joint] for joint in order] if order else slice(None) for order in orders}

    shape = (len(joints), first.values.shape[-1]) if joints else first.values.shape
    check_count(len(poses) * math.prod(shape), MAX_VALUES, "values in one clip")
    points = np.full((len(poses), *shape), np.nan)
    for row, pose in seen:
        values = pose.values
        if first.scored and pose.scored is False:
            values = trust_unrated(np.column_stack([values, np.full(len(values), np.nan)]))
        alike = values.shape[-1] == shape[-1] if joints else values.shape == shape
        if not alike or bool(pose.joints) != bool(joints):
            raise ValueError(
                f"frame {names[entries[row]]}: {_describe(pose)}, "
                f"but frame {names[entries[first_row]]} has {_describe(first)}"
            )
        points[row, places[pose.joints]] = values
    raw = RawClip(points, first.scored, partial=bool(joints))
    if numbered:
        raw.joint_numbers = joints
    elif joints:
        raw.joints = joints
        raw.layout = first.layout if first.layout and first.layout.joints == tuple(joints) else None
    return raw, rows


def _fullness(pose: Pose) -> tuple[bool, int, bool]:
    """A frame may lack a part, and with the pose, all confidences. The fullest one sets the form."""
    return bool(pose.scored), len(pose.values) if pose.layout else 0, bool(pose.joints)


def _describe(pose: Pose) -> str:
    if pose.values.ndim == 1:
        return f"{len(pose.values)} numbers"
    joints, values = pose.values.shape
    form = f"{joints} {'named ' if pose.joints else ''}joints of {values} values"
    return f"{form} with a confidence" if pose.scored else form
