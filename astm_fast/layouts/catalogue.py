"""The built-in layouts, and layouts from a user's file."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

from astm_fast.layouts import hands_and_face as extra
from astm_fast.layouts.layout import Layout, as_list

LayoutLike = str | os.PathLike[str] | Layout | Sequence[int] | Mapping[str, Any]

# Far above the largest description of `MAX_JOINTS` joints.
_MAX_FILE_BYTES = 1 << 20


def _limbs(parts: str, sides: str = "left right") -> str:
    """All the parts of one side, then those of the other."""
    return " ".join(f"{side}_{part}" for side in sides.split() for part in parts.split())


def _alternating(parts: str, sides: str = "left right") -> str:
    """Each part on both sides, then the next part."""
    return " ".join(_limbs(part, sides) for part in parts.split())


_KINECT_LIMBS = f"{_limbs('shoulder elbow wrist hand')} {_limbs('hip knee ankle foot')}"
_COCO = f"nose {_alternating('eye ear shoulder elbow wrist hip knee ankle')}"
_FOOT = "big_toe small_toe heel"
_OPENPOSE_TOP = f"nose neck {_limbs('shoulder elbow wrist', 'right left')}"
_OPENPOSE_REST = f"{_limbs('hip knee ankle', 'right left')} {_alternating('eye ear', 'right left')}"

_JOINTS_AND_PARENTS = {
    "ntu25": (
        f"hip_centre spine neck head {_KINECT_LIMBS} shoulder_centre {_limbs('hand_tip thumb')}",
        "1 20 20 2 20 4 5 6 20 8 9 10 0 12 13 14 0 16 17 18 20 22 7 24 11",
    ),
    "kinect20": (
        f"hip_centre spine shoulder_centre head {_KINECT_LIMBS}",
        "1 2 2 2 2 4 5 6 2 8 9 10 0 12 13 14 0 16 17 18",
    ),
    "coco17": (
        _COCO,
        "0 0 0 1 2 0 0 5 6 7 8 5 6 11 12 13 14",
    ),
    "openpose18": (
        f"{_OPENPOSE_TOP} {_OPENPOSE_REST}",
        "1 1 1 2 3 1 5 6 2 8 9 5 11 12 0 0 14 15",
    ),
    "body25": (
        f"{_OPENPOSE_TOP} hip_centre {_OPENPOSE_REST} {_limbs(_FOOT)}",
        "1 1 1 2 3 1 5 6 1 8 9 10 8 12 13 0 0 15 16 14 19 14 11 22 11",
    ),
    # MediaPipe's own edges form three parts with cycles. This tree joins them as coco17 does.
    "mediapipe33": (
        f"nose {_limbs('eye_inner eye eye_outer')} left_ear right_ear mouth_left mouth_right "
        + _alternating("shoulder elbow wrist pinky index thumb hip knee ankle heel foot_index"),
        "0 0 1 2 0 4 5 3 6 0 0 0 0 11 12 13 14 15 16 15 16 15 16 11 12 23 24 25 26 27 28 27 28",
    ),
    "smarthome15": (
        f"head {_alternating('shoulder elbow wrist hip knee ankle')} shoulder_centre hip_centre",
        "0 13 13 1 2 3 4 14 14 7 8 9 10 0 13",
    ),
    "halpe26": (
        f"{_COCO} head neck hip_centre {_alternating(_FOOT)}",
        "18 0 0 1 2 18 18 5 6 7 8 19 19 11 12 13 14 0 18 18 15 16 15 16 15 16",
    ),
    "hand21": (" ".join(extra.HAND_JOINTS), " ".join(map(str, extra.HAND_PARENTS))),
}

_FEET = [extra.Part(_limbs(_FOOT, side).split(), (0, 1, 2), f"{side}_ankle") for side in ("left", "right")]
_BODY_AND_PARTS = {
    "hands42": (None, extra.HANDS),
    "wholebody133": ("coco17", (*_FEET, extra.FACE68, *extra.HANDS)),
    "halpe136": ("halpe26", (extra.FACE68, *extra.HANDS)),
    "openpose67": ("body25", extra.HANDS),
    "openpose95": ("body25", (extra.FACE70,)),
    "openpose137": ("body25", (extra.FACE70, *extra.HANDS)),
    "holistic75": ("mediapipe33", extra.HANDS),
    "holistic501": ("mediapipe33", (extra.FACE468,)),
    "holistic543": ("mediapipe33", (extra.FACE468, *extra.HANDS)),
    "holistic553": ("mediapipe33", (extra.FACE478, *extra.HANDS)),
}


@cache
def _built_in(name: str) -> Layout:
    if name in _BODY_AND_PARTS:
        body, parts = _BODY_AND_PARTS[name]
        return extra.attach(name, _built_in(body) if body else None, *parts)
    joints, parents = _JOINTS_AND_PARENTS[name]
    return Layout.from_dict({"name": name, "joints": joints, "parents": parents, "up": "y"})


class _BuiltIn(Mapping[str, Layout]):
    """Makes each layout on first use. Those with a face would take a tenth of the runtime's start."""

    def __getitem__(self, name: str) -> Layout:
        return _built_in(name)

    def __iter__(self) -> Iterator[str]:
        return iter([*_JOINTS_AND_PARENTS, *_BODY_AND_PARTS])

    def __len__(self) -> int:
        return len(_JOINTS_AND_PARENTS) + len(_BODY_AND_PARTS)


LAYOUTS = _BuiltIn()


def layouts_with(joints: int) -> list[Layout]:
    """The built-in layouts that have this many joints."""
    return [layout for layout in LAYOUTS.values() if layout.num_joints == joints]


def is_built_in(layout: Layout) -> bool:
    """Whether `layout` is one of ours. A user's own may be equal to one, and its `up` is still their word."""
    return LAYOUTS.get(layout.name) == layout


def is_mediapipe(layout: Layout | None) -> bool:
    """Whether `layout` holds MediaPipe's pose, or its upper body. Its x and y are a picture's, even in 3D."""
    joints = LAYOUTS["mediapipe33"].joints
    upper_body = joints[: joints.index("left_hip")]
    return layout is not None and layout.joints[: len(upper_body)] == upper_body


def get_layout(layout: LayoutLike) -> Layout:
    """A `Layout`, from whatever names or describes one. Every argument called `layout` goes through this.

    Args:
        layout: a built-in's name, a YAML or JSON file, a description for `Layout.from_dict`, or a list with
            each joint's parent.

    Raises:
        ValueError: there is no such layout, or its description is faulty.

    Example:
        >>> get_layout("coco17").joints[:3]
        ('nose', 'left_eye', 'right_eye')
        >>> get_layout([0, 0, 1, 1]).num_joints
        4
    """
    if isinstance(layout, Layout):
        return layout
    if not isinstance(layout, str | os.PathLike):
        return _described(layout if isinstance(layout, Mapping) else {"parents": layout})
    if str(layout).lower() in LAYOUTS:
        return LAYOUTS[str(layout).lower()]
    if os.path.isfile(layout):
        return _read_layout(Path(layout))
    raise ValueError(f"layout {str(layout)!r} is neither a file nor one of {', '.join(LAYOUTS)}")


def _described(description: Mapping[str, Any]) -> Layout:
    layout = Layout.from_dict(description)
    is_stored = description.keys() == layout.to_dict().keys()
    if not is_stored and _count_roots(layout) > 1 and _counts_from_one(description["parents"]):
        raise ValueError(
            f"`parents` has {_count_roots(layout)} roots, but would be one tree if joints counted from 1; "
            "they count from 0, so subtract 1 from each, or else write every root as -1"
        )
    return layout


def _counts_from_one(parents: Any) -> bool:
    with suppress(ValueError):  # parents by name, or a cycle
        numbers = [int(parent) for parent in as_list(parents, "parents")]
        lowered = Layout.from_dict({"parents": [max(number - 1, -1) for number in numbers]})
        return _count_roots(lowered) == 1
    return False


def _count_roots(layout: Layout) -> int:
    return sum(joint == parent for joint, parent in enumerate(layout.parents))


def _read_layout(path: Path) -> Layout:
    import yaml

    try:
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise ValueError(f"too large for a layout file (the limit is {_MAX_FILE_BYTES:,} bytes)")
        # JSON is YAML, except that it may be indented with tabs.
        content = yaml.safe_load(path.read_text(encoding="utf-8-sig").expandtabs())
        layout = get_layout(content if isinstance(content, dict) else {"parents": content})
        return replace(layout, name=f"{layout.name} of {path.name}") if is_built_in(layout) else layout
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        raise ValueError(f"{path}: {' '.join(str(error).split())}") from None
