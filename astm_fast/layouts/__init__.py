"""Skeleton layouts: which joints there are and how they connect."""

from astm_fast.layouts.catalogue import LAYOUTS, LayoutLike, get_layout
from astm_fast.layouts.layout import MAX_JOINTS, Layout
from astm_fast.layouts.names import joint_key

__all__ = ["LAYOUTS", "MAX_JOINTS", "Layout", "LayoutLike", "get_layout", "joint_key"]
