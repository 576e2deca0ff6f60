"""OpenPose's `--write_json`: `{"people": [...]}`, with a flat list for each part of a person.

AlphaPose writes the same with `--format open`, and `{"bodies": [{"joints"}]}` with `--format cmu`.
"""

from typing import Any

import numpy as np

from astm_fast.data.readers.json_poses import Pose, flat_joints
from astm_fast.layouts import LAYOUTS

_BODIES = {25: LAYOUTS["body25"], 18: LAYOUTS["openpose18"]}
_WHOLE = LAYOUTS["openpose137"].joints
_PARTS = {"face": _WHOLE[25:95], "hand_left": _WHOLE[95:116], "hand_right": _WHOLE[116:]}
_LAYOUTS = {layout.joints: layout for layout in LAYOUTS.values()}


def read_person(person: dict[str, Any]) -> Pose | None:
    """In 3D where `--3d` has filled those lists. Releases before 1.3 have no ending on the keys."""
    if person.get("pose_keypoints_3d"):
        ending, width = "_3d", 4
    else:
        ending, width = "_2d" if "pose_keypoints_2d" in person else "", 3
    parts = {part: flat_joints(person, f"{part}_keypoints{ending}", width) for part in ("pose", *_PARTS)}
    parts = {part: values for part, values in parts.items() if len(values)}
    if not parts:
        return None
    if parts.keys() & {"hand_left", "hand_right"}:
        for hand in ("hand_left", "hand_right"):
            parts[hand] = parts.pop(hand, np.full((len(_PARTS[hand]), width), np.nan))
    names: tuple[str, ...] = ()
    for part, values in parts.items():
        own = (
            _BODIES[len(values)].joints if part == "pose" and len(values) in _BODIES else _PARTS.get(part, ())
        )
        names += own[: len(values)]
    values = np.concatenate(list(parts.values()))
    return Pose(values, True, names, _LAYOUTS.get(names)) if len(names) == len(values) else Pose(values, True)


def is_person(content: dict[str, Any]) -> bool:
    flat = content.get("pose_keypoints")
    is_old = isinstance(flat, list) and bool(flat) and isinstance(flat[0], int | float) and len(flat) % 3 == 0
    return "pose_keypoints_2d" in content or (is_old and len(flat or ()) // 3 in (15, *_BODIES))
