"""BVH files: a tree of joints, and each frame's rotations, from which the joints' places follow."""

import math
import os
import re
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from astm_fast.data.clip import check_points_shape
from astm_fast.data.limits import MAX_FRAMES, MAX_JOINTS, MAX_VALUES, check_count
from astm_fast.data.readers.errors import naming
from astm_fast.data.readers.raw_clip import RawClip
from astm_fast.layouts import Layout, joint_key

_CHANNELS = [axis + kind for kind in ("position", "rotation") for axis in "xyz"]
# So many frames are posed at once, only to bound the memory.
_CHUNK_FRAMES = 4096

_Lines = Iterator[tuple[int, str]]


@dataclass
class _Joint:
    name: str
    parent: int
    offset: list[float] = field(default_factory=list)
    channels: list[str] = field(default_factory=list)


def read_bvh(path: Path) -> RawClip:
    with path.open(encoding="utf-8-sig") as file:
        lines = ((number, line.strip()) for number, line in enumerate(file, 1) if line.strip())
        if next(lines, (0, ""))[1].upper() != "HIERARCHY":
            raise ValueError("not a BVH file: it does not start with HIERARCHY")
        joints = _read_hierarchy(lines)
        facts = _read_rate(lines)
        motion = _read_motion(lines, joints)
    check_points_shape((1, len(motion), len(joints), 3))
    chunks = (motion[start : start + _CHUNK_FRAMES] for start in range(0, len(motion), _CHUNK_FRAMES))
    points = np.concatenate([_pose(joints, chunk) for chunk in chunks])
    layout = _layout(joints)
    return RawClip(points[None], False, layout.joints, layout=layout, centred=True, facts=facts)


def _read_hierarchy(lines: _Lines) -> list[_Joint]:
    """The joints, each after its parent, up to the word MOTION. End Sites are left out."""
    joints: list[_Joint] = []
    nesting: list[int | None] = []  # the joints whose braces are open, with None for an End Site
    for number, line in lines:
        with naming(f"line {number}"):
            for statement in filter(str.strip, re.split("([{}])", line)):
                keyword, *words = statement.split()
                keyword, inner = keyword.upper(), nesting[-1] if nesting else None
                if keyword == "MOTION" and joints and not nesting:
                    return joints
                if keyword == "ROOT" and joints:
                    raise ValueError("it has a second ROOT; save each skeleton as a file of its own")
                if keyword == "ROOT" or (keyword == "JOINT" and inner is not None):
                    nesting.append(len(joints))
                    joints.append(_Joint(" ".join(words), -1 if inner is None else inner))
                    check_count(len(joints), MAX_JOINTS, "joints")
                elif keyword == "END" and inner is not None:
                    nesting.append(None)
                elif keyword == "}" and nesting:
                    nesting.pop()
                elif keyword == "OFFSET" and nesting:
                    if inner is not None:
                        joints[inner].offset = _numbers(words, 3)
                elif keyword == "CHANNELS" and inner is not None:
                    joints[inner].channels = _channels(words)
                elif keyword != "{":
                    raise ValueError(f"{statement.strip()[:40]!r} has no place here; do the braces match?")
    raise ValueError("it ends before the word MOTION")


def _channels(words: list[str]) -> list[str]:
    channels = [word.lower() for word in words[1:]]
    if words[:1] != [str(len(channels))] or not set(channels) <= set(_CHANNELS):
        raise ValueError("CHANNELS should give their number, and then only positions and rotations")
    return channels


def _numbers(words: list[str], count: int) -> list[float]:
    """Spaces separate the numbers, so a comma can only mark decimals."""
    if len(words) != count:
        raise ValueError(f"it has {len(words)} numbers, and should have {count}")
    numbers = [float(word.replace(",", ".")) for word in words]
    if any(map(math.isinf, numbers)):
        raise ValueError("a number is infinite")
    return numbers


def _read_rate(lines: _Lines) -> dict[str, Any]:
    """The line `Frames` is passed over, since the rows say how many there are."""
    next(lines, None)
    number, line = next(lines, (0, ""))
    if not (match := re.fullmatch(r"(?i)Frame\s*Time\s*:(.*)", line)):
        raise ValueError("the lines `Frames:` and `Frame Time:` should follow the word MOTION")
    with naming(f"line {number}"):
        (seconds,) = _numbers(match[1].split(), 1)
    # Files round the time: 0.016667 stands for 60 frames a second.
    return {"fps": float(f"{1 / seconds:.4g}")} if seconds > 0 else {}


def _read_motion(lines: _Lines, joints: list[_Joint]) -> np.ndarray:
    """(frames, channels), with the channels of one joint after another."""
    width, values, frames = sum(len(joint.channels) for joint in joints), array("f"), 0
    for frames, (number, line) in enumerate(lines, 1):
        check_count(frames, MAX_FRAMES, "frames")
        check_count(frames * max(width, 3 * len(joints)), MAX_VALUES, "values in one clip")
        with naming(f"line {number}"):
            values.extend(_numbers(line.split(), width))
    return np.array(values).reshape(frames, width)


def _pose(joints: list[_Joint], motion: np.ndarray) -> np.ndarray:
    """Forward kinematics: the places (frames, joints, 3)."""
    places = np.zeros((len(motion), len(joints), 3))
    orientations: list[np.ndarray] = []
    columns = iter(motion.T.astype(np.float64))
    for index, joint in enumerate(joints):
        if not joint.offset:
            raise ValueError(f"joint {joint.name!r} has no OFFSET")
        above = orientations[joint.parent] if index else np.eye(3)
        orientation, offset = above, np.tile(joint.offset, (len(motion), 1))
        for channel in joint.channels:
            axis = "xyz".index(channel[0])
            if channel.endswith("position"):
                offset[:, axis] = next(columns)
            else:
                orientation = orientation @ _rotations(axis, np.radians(next(columns)))
        places[:, index] = (above @ offset[..., None])[..., 0] + (places[:, joint.parent] if index else 0)
        orientations.append(orientation)
    return places.astype(np.float32)


def _rotations(axis: int, angles: np.ndarray) -> np.ndarray:
    """Matrices (N, 3, 3) that turn about `axis`."""
    first, second = (axis + 1) % 3, (axis + 2) % 3
    matrices = np.zeros((len(angles), 3, 3))
    matrices[:, axis, axis] = 1
    matrices[:, first, first] = matrices[:, second, second] = np.cos(angles)
    matrices[:, second, first] = np.sin(angles)
    matrices[:, first, second] = -np.sin(angles)
    return matrices


def _layout(joints: list[_Joint]) -> Layout:
    """The file's tree. The names lose the character's, as in `mixamorig:Hips` or `Ana_Hips`."""
    start = os.path.commonprefix([joint.name for joint in joints])  # noqa: RUF071
    shared = start[: max(map(start.rfind, ":_ ")) + 1]
    names = [joint.name.removeprefix(shared) for joint in joints]
    hip = next((i for i, name in enumerate(names) if joint_key(name) in ("hips", "hip", "hip_centre")), 0)
    parents = [joint.parent for joint in joints]
    layout = Layout.from_dict({"name": f"bvh{len(names)}", "joints": names, "parents": parents, "hip": hip})
    # Where the names show a spine, the data tells which axis is up. The format's custom is y.
    return layout if layout.neck != (0, 0) else replace(layout, up=1)
