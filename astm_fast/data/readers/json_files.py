"""JSON: pose estimators' frames, OpenPose, Kinetics-skeleton, NW-UCLA and Toyota Smarthome."""

import json
import os
import re
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from astm_fast.data.clip import Hints, NobodyError, Recording, check_points_shape, mark_missing
from astm_fast.data.limits import MAX_FRAMES, check_count, check_file
from astm_fast.data.people import track_people
from astm_fast.data.protocols import NW_UCLA_CLASSES, SMARTHOME_NAME
from astm_fast.data.readers.arrays import as_name, as_numbers, as_points, check_axes
from astm_fast.data.readers.errors import naming
from astm_fast.data.readers.timing import index_frames, index_times, parse_times
from astm_fast.layouts import LAYOUTS, joint_key

OPENPOSE_FRAME = re.compile(r"(?:(.*)_)?(\d{12})_keypoints\.json", re.IGNORECASE)
_OPENPOSE_JOINTS = {25: LAYOUTS["body25"].joints, 18: LAYOUTS["openpose18"].joints}
_SCORE_KEYS = ("visibility", "score", "confidence", "conf", "visible")
FRAME_KEYS = ("frame", "frame_id", "frame_index", "frame_idx", "frame_number")
TIME_KEYS = ("timestamp", "timestamp_ms", "time", "time_ms", "t")


class Frame(NamedTuple):
    """Poses (people, V, C) as one frame holds them. `scored` is None for bare lists of numbers."""

    poses: np.ndarray
    scored: bool | None = None
    joints: Sequence[str] | None = None


def read_json(path: Path, hints: Hints) -> Recording:
    content = _decode(path.read_bytes())
    if isinstance(content, list):
        return _read_list(content, hints)
    if isinstance(content, dict):
        if "skeletons" in content:
            return _nw_ucla(content)
        if isinstance(content.get("data"), list):
            return _kinetics(content)
        if isinstance(content.get("frames"), list):
            name = SMARTHOME_NAME.match(path.stem)
            return replace(_read_list(content["frames"], hints), label=name and name["action"])
        if "people" in content or "keypoints" in content:
            return _assemble([(0, content)], hints)
    raise ValueError("not a known JSON form; expected a list of frames, each with `keypoints`")


def read_json_lines(path: Path, hints: Hints) -> Recording:
    frames = []
    for number, line in enumerate(path.read_bytes().splitlines(), 1):
        if line.strip():
            frames.append(_decode(line, number))
    return _read_list(frames, hints)


def read_openpose(path: Path) -> Recording:
    """`path` is a folder of one video's frames or, where videos share a folder, `folder/video`."""
    folder, videos = path if path.is_dir() else path.parent, dict[str, dict[int, str]]()
    for name in os.listdir(folder):
        if (match := OPENPOSE_FRAME.fullmatch(name)) and not name.startswith("."):
            videos.setdefault(match[1] or "frames", {})[int(match[2])] = name
    if folder != path and path.name not in videos:
        raise ValueError("No such file or directory")
    if folder == path and len(videos) != 1:
        raise ValueError(
            f"a folder is one clip if it holds OpenPose's frames of one video, not of {len(videos)}"
        )
    files = videos[path.name] if folder != path else videos.popitem()[1]
    frames = {}
    for number, name in sorted(files.items()):
        with naming(name):
            check_file(folder / name)
            frames[number] = parse_frame(_decode((folder / name).read_bytes()))
    return _track(frames, Hints())


def parse_frame(content: Any) -> Frame | None:
    """The people in one decoded frame, or None if there are none. Marks of missing joints stay as they are.

    A frame is a person, a list of people, or OpenPose's `{"people": [...]}`. A person is a list of joints or
    has one under `keypoints`, and a joint is a list of numbers or has `x`, `y`, perhaps `z` and a confidence.
    """
    if isinstance(content, dict) and "people" in content:
        content = _list(content["people"], "people")
    if not isinstance(content, list) or any(map(_is_joint, content)):
        content = [content]
    people = [person for person in map(_person, content) if person is not None]
    if not people:
        return None
    for person in people:
        _check_alike(person, people[0], "another person")
    check_points_shape((len(people), 1, *people[0].poses.shape[1:]))
    return people[0]._replace(poses=np.concatenate([person.poses for person in people]))


def _decode(text: bytes, first_line: int = 1) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"line {first_line + error.lineno - 1}, column {error.colno}: not JSON: {error.msg}"
        ) from None


def _list(value: Any, what: str) -> list[Any]:
    if value is not None and not isinstance(value, list):
        raise ValueError(f"`{what}` should be a list, not {reprlib.repr(value)}")
    return value or []


def _is_joint(value: Any) -> bool:
    if isinstance(value, dict):
        return "x" in value or "X" in value
    return isinstance(value, list) and any(isinstance(it, int | float | str) for it in value)


def _person(content: Any) -> Frame | None:
    if isinstance(content, dict):
        if "pose_keypoints_2d" in content:
            values = _flat(content, "pose_keypoints_2d", 3)
            names = _OPENPOSE_JOINTS.get(len(values) // 3)
            return Frame(values.reshape(1, -1, 3), True, names) if values.size else None
        if "pose3d" in content or "pose2d" in content:
            return _smarthome_person(content)
        if "pose" in content and "score" in content:
            pose, score = _flat(content, "pose", 2).reshape(-1, 2), _flat(content, "score", 1)
            if len(pose) != len(score):
                raise ValueError(f"`pose` has {len(pose)} joints, but `score` has {len(score)}")
            return Frame(np.column_stack([pose, score])[None], scored=True) if len(pose) else None
        if "keypoints" not in content:
            raise ValueError(f"expected `keypoints`, found {reprlib.repr(list(content))}")
        content = content["keypoints"]
        if isinstance(content, dict) and "x" in content:  # Ultralytics: a list for each channel
            rows = as_numbers(list(content.values()), "the keypoints").reshape(len(content), -1).T
            content = [dict(zip(content, row, strict=True)) for row in rows.tolist()]
    joints = _list(content, "keypoints")
    if any(isinstance(joint, dict) for joint in joints):
        return _labelled_joints(joints)
    values = as_numbers(joints, "the keypoints")
    if values.size and values.ndim != 2:
        raise ValueError("each joint should be a list of its own, such as [x, y], or have `x` and `y`")
    return Frame(values[None]) if values.size else None


def _flat(person: dict[str, Any], key: str, width: int) -> np.ndarray:
    values = as_numbers(_list(person[key], key), f"`{key}`").ravel()
    if len(values) % width:
        raise ValueError(f"`{key}` has {len(values)} numbers, which is not {width} for each joint")
    return values


def _labelled_joints(listed: list[Any]) -> Frame:
    if not all(joint is None or (_is_joint(joint) and isinstance(joint, dict)) for joint in listed):
        raise ValueError("each joint should have `x` and `y`")
    joints = [{key.lower(): value for key, value in (joint or {}).items()} for joint in listed]
    used = {key for joint in joints for key, value in joint.items() if value is not None}
    score = [key for key in _SCORE_KEYS if key in used][:1]
    keys = ["x", "y", *{"z"} & used, *score]
    for i, joint in enumerate(joints):
        if joint.get("x") is not None and (absent := [key for key in keys if key not in joint]):
            raise ValueError(f"joint {i} has no `{absent[0]}`")
    values = as_numbers([[joint.get(key) for key in keys] for joint in joints], "the keypoints")
    if values.ndim != 2:
        raise ValueError(f"`{'`, `'.join(keys)}` should each be one number")
    names = [joint_key(joint["name"]) for joint in joints if isinstance(joint.get("name"), str)]
    return Frame(values[None], bool(score), names if len(names) == len(joints) else None)


def _smarthome_person(person: dict[str, Any]) -> Frame:
    key, dims = ("pose3d", 3) if "pose3d" in person else ("pose2d", 2)
    values = _flat(person, key, dims)
    if len(values) != 13 * dims:
        raise ValueError(f"`{key}` has {len(values)} numbers, not {13 * dims}")
    joints = mark_missing(values.reshape(dims, 13).T[::-1].copy(), scored=False)
    shoulders, hips = joints[1:3].mean(axis=0), joints[7:9].mean(axis=0)
    return Frame(np.vstack([joints, shoulders, hips])[None], False, LAYOUTS["smarthome15"].joints)


def _check_alike(frame: Frame, first: Frame, other: str) -> None:
    def describe(it: Frame) -> str:
        _, joints, values = it.poses.shape
        form = f"{joints} joints of {values} values"
        return f"{form} with a confidence" if it.scored else form

    if describe(frame) != describe(first):
        raise ValueError(f"{describe(frame)}, but {other} has {describe(first)}")
    if frame.joints and first.joints and list(frame.joints) != list(first.joints):
        name, usual = next(
            pair for pair in zip(frame.joints, first.joints, strict=True) if pair[0] != pair[1]
        )
        raise ValueError(f"joint {name!r} stands where {other} has {usual!r}")


def _read_list(entries: list[Any], hints: Hints) -> Recording:
    """An entry is a frame. If entries give frame numbers, those that share one are its people.

    Frames that the numbers, or else the times, pass over are left empty.
    """
    for key in FRAME_KEYS:
        numbers = [entry.get(key) if isinstance(entry, dict) else None for entry in entries]
        if all(isinstance(it, int) for it in numbers) and len(set(numbers)) > 1:
            indices, first, step = index_frames(as_numbers(numbers, f"`{key}`"))
            groups: dict[int, list[Any]] = {}
            for index, entry in zip(indices.tolist(), entries, strict=True):
                groups.setdefault(first + index, []).append(entry)
            frames = ((number, it if len(it) > 1 else it[0]) for number, it in groups.items())
            return replace(_assemble(frames, hints), frame_step=step)
    for key in TIME_KEYS:
        times = parse_times([entry.get(key) if isinstance(entry, dict) else None for entry in entries])
        if times is not None:
            return _assemble(zip(index_times(times).tolist(), entries, strict=True), hints)
    return _assemble(enumerate(entries), hints)


def _assemble(contents: Iterable[tuple[int, Any]], hints: Hints) -> Recording:
    frames = {}
    for number, content in contents:
        with naming(f"frame {number}"):
            frames[number] = parse_frame(content)
    return _track(frames, hints)


def _track(frames: Mapping[int, Frame | None], hints: Hints) -> Recording:
    seen = {number: it for number, it in frames.items() if it and not np.isnan(it.poses).all()}
    if not seen:
        raise NobodyError
    start, first = min(frames), seen[min(seen)]
    for number, frame in seen.items():
        with naming(f"frame {number}"):
            _check_alike(frame, first, f"frame {min(seen)}")
    scored = hints.is_scored(np.concatenate([it.poses for it in seen.values()]), hints.layout, first.scored)
    # With one person there is nothing to match, and their marks can wait until the layout is known.
    crowd = any(len(frame.poses) > 1 for frame in seen.values())
    poses = {n - start: mark_missing(it.poses, scored) if crowd else it.poses for n, it in seen.items()}
    with np.errstate(over="ignore"):
        points = track_people(poses, max(frames) - start + 1, first.poses.shape[-1] - scored)
    if first.scored is None:  # bare lists may be an array with its first two axes the other way round
        check_axes(points.shape, "in JSON, the outer list holds the frames")
    return Recording(points, scored, first.joints, first_frame=start)


def _nw_ucla(content: dict[str, Any]) -> Recording:
    points, label = as_points(content["skeletons"]), _label(content)
    if points.shape[2:] != (20, 3):
        return Recording(points, label=label)
    names = {str(number): name for number, name in enumerate(NW_UCLA_CLASSES, 1)}
    return Recording(points, False, LAYOUTS["kinect20"].joints, label and names.get(label, label))


def _kinetics(content: dict[str, Any]) -> Recording:
    frames: dict[int, Any] = {}
    for entry in content["data"]:
        number = as_name(entry.get("frame_index") if isinstance(entry, dict) else None, "each `frame_index`")
        if not number.isdecimal() or int(number) in frames:
            raise ValueError(f"`frame_index` {number[:20]} is repeated, or is no frame's number")
        check_count(int(number), MAX_FRAMES, "frames")
        frames[int(number)] = _list(entry.get("skeleton"), "skeleton")
    return replace(_assemble(({1: []} | frames).items(), Hints()), label=_label(content))


def _label(content: dict[str, Any]) -> str | None:
    return None if content.get("label") in (None, "") else as_name(content["label"], "`label`")
