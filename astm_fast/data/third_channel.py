"""Whether the third of a bare array's three channels is z or a confidence."""

import numpy as np

from astm_fast.data.missing import is_sentinel
from astm_fast.layouts import LAYOUTS, Layout

# Layouts of estimators that work on images, where a third channel is often a confidence.
_IMAGE_LAYOUTS = ("coco17", "openpose18", "body25", "mediapipe33")
# Heat-map estimators overshoot 1 a little.
_MAX_CONFIDENCE = 1.25
_PERCENT, _BYTE = 100, 255
# COCO's flags: not labelled, hidden, visible.
_FLAGS = (0, 1, 2)
# Estimators are surer than this of most joints.
_USUAL_CONFIDENCE = 0.6
# A person spans more pixels than this, and fewer metres; and is fewer metres from the camera.
_PIXEL_SPAN = 10
# In fractions of the picture, estimators place hidden joints up to about here.
_MAX_FRACTION = 1.5


def looks_scored(points: np.ndarray, layout: Layout | None = None, default: bool | None = None) -> bool:
    """Whether the last channel of `points` (..., T, V, C) is a confidence. `default` decides in doubt."""
    if points.shape[-1] != 3:
        return bool(points.shape[-1] == 4)
    marked = is_sentinel([points[..., 0], points[..., 1]]) | (points[..., 2] == -1)
    if marked.any():
        points = np.where(marked[..., None], np.nan, points)
    third = points[..., 2]
    lowest, highest = _range(third)
    if np.isnan(highest):  # nothing but sentinels, which are missing either way
        return bool(default)
    if not (lowest >= 0 and 0 < highest <= (_BYTE if default else _PERCENT)):
        return False
    if highest == _FLAGS[-1] and (np.isin(third, _FLAGS) | np.isnan(third)).all():
        return True
    low, high = _range(points[..., :2])
    if _MAX_CONFIDENCE < highest <= _PIXEL_SPAN:
        # It could be metres from the camera, so it takes a 2D model, and an x and y that are a picture's.
        in_picture = high - low > _PIXEL_SPAN or (low >= -high / 4 and high <= _MAX_FRACTION)
        return bool(default) and in_picture
    scale = 1 if highest <= _MAX_CONFIDENCE else _PERCENT
    if scale == 1 and high - low > _PIXEL_SPAN:
        return True
    if scale > 1 and low < -high / 4:  # x and y are around 0, as no picture's are
        return False
    if default is not None:
        return default
    fitting = [layout] if layout else [it for it in LAYOUTS.values() if it.num_joints == points.shape[-2]]
    if layout and layout.name not in LAYOUTS and np.nanmedian(third) > _USUAL_CONFIDENCE * scale:
        raise ValueError(
            "its third channel could be z or a confidence; say which with --no-scored or --scored"
        )
    if not fitting or any(it.name not in _IMAGE_LAYOUTS for it in fitting):
        return False
    return not _fills_unit_cube(points) and not _rigid_in_3d(points, fitting[0])


def _fills_unit_cube(points: np.ndarray) -> bool:
    """Whether each axis seems scaled to run from 0 to 1. People seldom reach all four edges of a picture."""
    ranges = [_range(points[..., axis]) for axis in range(3)]
    filled = all(0 <= low < 0.05 and 0.95 < high <= 1 for low, high in ranges)
    return filled and bool(np.nanmedian(points[..., 2]) < _USUAL_CONFIDENCE)


def _rigid_in_3d(points: np.ndarray, layout: Layout) -> bool:
    """Whether bones keep their lengths over time far better with the third channel than without."""
    if points.ndim < 3 or points.shape[-3] < 2:
        return False
    bones = points - points[..., layout.parents, :]
    flat, solid = np.linalg.norm(bones[..., :2], axis=-1), np.linalg.norm(bones, axis=-1)
    flat_change, solid_change = (np.nansum(np.abs(np.diff(it, axis=-2))) for it in (flat, solid))
    # A steady confidence that dwarfs the bones would also steady their lengths.
    return bool(solid_change < flat_change / 2 and np.nansum(solid) < 2 * np.nansum(flat))


def _range(values: np.ndarray) -> tuple[float, float]:
    return float(np.fmin.reduce(values, axis=None)), float(np.fmax.reduce(values, axis=None))
