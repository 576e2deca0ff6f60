"""The built-in layouts, and layouts from a user's file."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from astm_fast.layouts.layout import Layout

LayoutLike = str | os.PathLike[str] | Layout | Sequence[int] | Mapping[str, Any]

_MAX_FILE_BYTES = 1 << 20


def _limbs(parts: str, sides: str = "left right") -> str:
    """All the parts of one side, then those of the other."""
    return " ".join(f"{side}_{part}" for side in sides.split() for part in parts.split())


def _alternating(parts: str, sides: str = "left right") -> str:
    """Each part on both sides, then the next part."""
    return " ".join(_limbs(part, sides) for part in parts.split())


_KINECT_LIMBS = f"{_limbs('shoulder elbow wrist hand')} {_limbs('hip knee ankle foot')}"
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
        f"nose {_alternating('eye ear shoulder elbow wrist hip knee ankle')}",
        "0 0 0 1 2 0 0 5 6 7 8 5 6 11 12 13 14",
    ),
    "openpose18": (
        f"{_OPENPOSE_TOP} {_OPENPOSE_REST}",
        "1 1 1 2 3 1 5 6 2 8 9 5 11 12 0 0 14 15",
    ),
    "body25": (
        f"{_OPENPOSE_TOP} hip_centre {_OPENPOSE_REST} {_limbs('big_toe small_toe heel')}",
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
}

LAYOUTS = {
    name: Layout.from_dict({"name": name, "joints": joints, "parents": parents, "up": "y"})
    for name, (joints, parents) in _JOINTS_AND_PARENTS.items()
}


def get_layout(layout: LayoutLike) -> Layout:
    """A layout from a built-in's name, a YAML or JSON file, a description, or a list of parents."""
    if isinstance(layout, Layout):
        return layout
    if not isinstance(layout, str | os.PathLike):
        return Layout.from_dict(layout if isinstance(layout, Mapping) else {"parents": layout})
    if str(layout).lower() in LAYOUTS:
        return LAYOUTS[str(layout).lower()]
    if os.path.isfile(layout):
        return _read_layout(Path(layout))
    raise ValueError(f"layout {str(layout)!r} is neither a file nor one of {', '.join(LAYOUTS)}")


def _read_layout(path: Path) -> Layout:
    import yaml

    try:
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise ValueError(f"too large for a layout file (the limit is {_MAX_FILE_BYTES:,} bytes)")
        # JSON is YAML, except that it may be indented with tabs.
        content = yaml.safe_load(path.read_text(encoding="utf-8-sig").expandtabs())
        return get_layout(content if isinstance(content, dict) else {"parents": content})
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        raise ValueError(f"{path}: {' '.join(str(error).split())}") from None
