"""Whether the last channel is z or a confidence."""

import numpy as np

from astm_fast.data.detect.hints import HAND_JOINTS, POSE_JOINTS, STATED, TOLD, AmbiguousError, Hints, Reading
from astm_fast.data.missing import is_sentinel
from astm_fast.data.readers.raw_clip import RawClip
from astm_fast.layouts import LAYOUTS, Layout

# Layouts of depth cameras and 3D lifters. The others come from pictures, and often with a confidence.
_DEPTH_LAYOUTS = ("ntu25", "kinect20", "smarthome15")
# Heat-map estimators overshoot 1 a little, and now and then by more.
_MAX_CONFIDENCE, _STRAY_SHARE = 1.25, 0.05
_PERCENT, _BYTE = 100, 255
# COCO's flags: not labelled, hidden, visible.
_FLAGS = (0, 1, 2)
# Estimators are surer than this of most joints.
_USUAL_CONFIDENCE = 0.6
# A person spans more pixels than this, and fewer metres; and is fewer metres from the camera.
_PIXEL_SPAN = 10
# Most joints of a body lie within this many metres of each other in depth.
_BODY_DEPTH = 1.5
# In fractions of the picture, estimators place hidden joints up to about here.
_MAX_FRACTION = 1.5


def has_depth(raw: RawClip, poses: np.ndarray) -> bool:
    """Whether the third channel is surely z, before the layout is known."""
    if poses.shape[2] != 3:
        return poses.shape[2] == 4
    return _around_zero(*_range(poses[..., :2])) if raw.scored is None else not raw.scored


def choose_scored(
    raw: RawClip, poses: np.ndarray, layout: Layout | None, hints: Hints, reasons: dict[str, str]
) -> bool:
    """Whether the last channel is a confidence. With four channels, False means that it is passed over."""
    _, count, channels = poses.shape
    earlier = (
        hints.reading if (hints.reading.joints, hints.reading.channels) == (count, channels) else Reading()
    )
    told = hints.scored
    if told is None and earlier.reasons.get("scored") == TOLD:
        told = earlier.scored
    if channels == 2 or (channels == 3 and raw.scored is not None):
        reasons["scored"] = STATED
        return channels == 3 and bool(raw.scored)
    if told is not None:
        reasons["scored"] = TOLD
        return told
    if channels == 4:
        reasons["scored"] = STATED if raw.scored else "it is the fourth channel"
        return True

    reasons["scored"] = "from the values"
    default = earlier.scored
    if default is None and hints.default_layout and hints.default_layout.num_joints == count:
        default = hints.default_scored
    return _third_is_confidence(poses, layout, default)


def _third_is_confidence(poses: np.ndarray, layout: Layout | None, default: bool | None) -> bool:
    """From the values of poses (N, V, 3). `default` decides in doubt."""
    marked = is_sentinel([poses[..., 0], poses[..., 1]]) | (poses[..., 2] == -1)
    poses = np.where(marked[..., None], np.nan, poses)
    third = poses[..., 2][~np.isnan(poses[..., 2])]
    if not third.size:  # nothing but sentinels, which are missing either way
        return bool(default)
    low, high = _range(poses[..., :2])
    in_pixels = high - low > _PIXEL_SPAN
    highest = third.max()
    strays = _STRAY_SHARE * third.size if in_pixels else 0
    if (third < 0).sum() > strays or not 0 < highest <= (_BYTE if default else _PERCENT):
        return False
    if highest == _FLAGS[-1] and np.isin(third, _FLAGS).all():
        return True
    up_to_one = (third > _MAX_CONFIDENCE).sum() <= strays
    if up_to_one and in_pixels:
        return True
    fitting = [layout] if layout else [it for it in LAYOUTS.values() if it.num_joints == poses.shape[1]]
    from_pictures = bool(fitting) and all(it.name in LAYOUTS.keys() - _DEPTH_LAYOUTS for it in fitting)

    if not up_to_one and highest <= _PIXEL_SPAN:
        # It could be metres from the camera, or a score with no bound, as RTMPose's.
        if default is not None or not in_pixels:
            return bool(default) and (in_pixels or (not _around_zero(low, high) and high <= _MAX_FRACTION))
        if not from_pictures:
            return False
        depths = np.ma.masked_invalid(poses[..., 2]).filled(np.median(third))
        if np.median(np.ptp(np.quantile(depths, [0.1, 0.9], axis=1), axis=0)) > _BODY_DEPTH:
            return True
        raise _doubtful_third_channel()
    scale = 1 if up_to_one else _PERCENT
    if scale > 1 and _around_zero(low, high):
        return False
    if default is not None:
        return default
    if layout and layout.name not in LAYOUTS and np.median(third) > _USUAL_CONFIDENCE * scale:
        raise _doubtful_third_channel()
    return from_pictures and not _fills_unit_cube(poses) and not _rigid_in_3d(poses, fitting[0])


def _around_zero(low: float, high: float) -> bool:
    """Whether an x and y of this range are centred, as no picture's are."""
    return low < -high / 4


def _doubtful_third_channel() -> AmbiguousError:
    return AmbiguousError(
        "its third channel could be z or a confidence; say which with --no-scored or --scored"
    )


def _fills_unit_cube(poses: np.ndarray) -> bool:
    """Whether each axis seems scaled to run from 0 to 1. People seldom reach all four edges of a picture."""
    ranges = [_range(poses[..., axis]) for axis in range(3)]
    filled = all(0 <= low < 0.05 and 0.95 < high <= 1 for low, high in ranges)
    return filled and bool(np.nanmedian(poses[..., 2]) < _USUAL_CONFIDENCE)


def _rigid_in_3d(poses: np.ndarray, layout: Layout) -> bool:
    """Whether bones keep their lengths over time far better with the third channel than without."""
    if len(poses) < 2 or layout.num_joints != poses.shape[1]:
        return False
    bones = poses - poses[:, layout.parents]
    flat, solid = np.linalg.norm(bones[..., :2], axis=-1), np.linalg.norm(bones, axis=-1)
    flat_change, solid_change = (np.nansum(np.abs(np.diff(it, axis=0))) for it in (flat, solid))
    # A steady confidence that dwarfs the bones would also steady their lengths.
    return bool(solid_change < flat_change / 2 and np.nansum(solid) < 2 * np.nansum(flat))


def _range(values: np.ndarray) -> tuple[float, float]:
    return float(np.fmin.reduce(values, axis=None)), float(np.fmax.reduce(values, axis=None))


def find_unrated(poses: np.ndarray, hints: Hints) -> tuple[int, ...]:
    """MediaPipe leaves the visibility of hands and face at 0: a whole hand that has places and no score."""
    _, count, channels = poses.shape
    if count != HAND_JOINTS and count <= POSE_JOINTS:
        return ()
    rated = np.asarray((poses[..., -1] > 0).any(axis=0))
    earlier = hints.reading
    if (earlier.joints, earlier.channels) == (count, channels):
        if earlier.unrated and not rated[list(earlier.unrated)].any():
            return earlier.unrated
        if channels == 3 and not earlier.unrated:  # hands have scores here, and 0 means not found
            return ()
    placed = (np.abs(poses[..., :2]) > 0).any(axis=-1) & ~is_sentinel([poses[..., 0], poses[..., 1]])
    if (placed.any(axis=0) & ~rated).sum() < HAND_JOINTS:
        return ()
    return tuple(np.flatnonzero(~rated).tolist())
