"""Skeleton layouts: which joints there are and how they connect."""

from astm_fast.layouts.catalogue import (
    LAYOUTS,
    LayoutLike,
    get_layout,
    is_built_in,
    is_mediapipe,
    layouts_with,
)
from astm_fast.layouts.derivation import derive_layout, draw_tree
from astm_fast.layouts.layout import MAX_JOINTS, Layout
from astm_fast.layouts.mapping import can_map, map_joints
from astm_fast.layouts.names import joint_key
from astm_fast.layouts.selection import left_out, named_parts, select_joints

__all__ = [
    "LAYOUTS",
    "MAX_JOINTS",
    "Layout",
    "LayoutLike",
    "can_map",
    "derive_layout",
    "draw_tree",
    "get_layout",
    "is_built_in",
    "is_mediapipe",
    "joint_key",
    "layouts_with",
    "left_out",
    "map_joints",
    "named_parts",
    "select_joints",
]
