"""MediaPipe's parts: a pose, a face and two hands, each numbered from 0, in JSON or in a table."""

import re
from collections.abc import Collection

from astm_fast.data.readers.keys import plain
from astm_fast.layouts import LAYOUTS, Layout, joint_key

_PARTS = {
    "pose": r"(pose|body)",
    "face": r"face(mesh)?",
    "left": r"(lefthand|handleft|lhand|lh|left)",
    "right": r"(righthand|handright|rhand|rh|right)",
}
_PART = {part: re.compile(rf"{name}(landmarks?|keypoints?|lm|kp)?") for part, name in _PARTS.items()}
_REFINED = LAYOUTS["holistic553"].joints
# Each part's joints by name. The refined face has ten more than the plain one.
JOINTS = {"pose": _REFINED[:33], "face": _REFINED[33:-42], "left": _REFINED[-42:-21], "right": _REFINED[-21:]}
_LAYOUTS = ("mediapipe33", "hands42", "holistic75", "holistic501", "holistic543", "holistic553")


def part_of(name: str) -> str | None:
    """The part that a key, a cell or the start of a column's name stands for: `left_hand_landmarks`, `lh`."""
    return next((part for part, pattern in _PART.items() if pattern.fullmatch(plain(name))), None)


def joint_name(part: str, landmark: int | str) -> str:
    """Our name for a part's landmark, which is given by its number or by MediaPipe's name."""
    names = JOINTS[part]
    if isinstance(landmark, str) and (number := re.search(r"\d{1,3}$", landmark)):
        landmark = int(number[0])
    if isinstance(landmark, int) and 0 <= landmark < len(names):
        return names[landmark]
    spellings = joint_key(str(landmark)), joint_key(f"{part}_hand_{landmark}")
    for name in names:
        if joint_key(name) in spellings:
            return name
    raise ValueError(f"MediaPipe's {part} part has no landmark {landmark!r}")


def smallest_layout(names: Collection[str]) -> Layout:
    """The smallest of MediaPipe's layouts that has all these joints."""
    return next(LAYOUTS[name] for name in _LAYOUTS if set(names) <= set(LAYOUTS[name].joints))
