"""Toyota Smarthome: `{"frames": [[{"pose2d", "pose3d"}]]}`, with all x, then all y, then all z."""

from typing import Any

import numpy as np

from astm_fast.data.clip import mark_missing
from astm_fast.data.readers.json_poses import Pose, flat_joints
from astm_fast.layouts import LAYOUTS

_JOINTS = 13
_LAYOUT = LAYOUTS["smarthome15"]


def is_person(content: dict[str, Any]) -> bool:
    return "pose3d" in content or "pose2d" in content


def read_person(person: dict[str, Any]) -> Pose:
    """The joints in reverse order, and then the midpoints of the shoulders and of the hips."""
    key, dims = ("pose3d", 3) if "pose3d" in person else ("pose2d", 2)
    values = flat_joints(person, key, dims)
    if len(values) != _JOINTS:
        raise ValueError(f"`{key}` has {values.size} numbers, not {_JOINTS * dims}")
    joints = mark_missing(values.reshape(dims, _JOINTS).T[::-1].copy(), scored=False)
    shoulders, hips = joints[1:3].mean(axis=0), joints[7:9].mean(axis=0)
    return Pose(np.vstack([joints, shoulders, hips]), False, _LAYOUT.joints, _LAYOUT)
