"""Whether the last channel is z or a confidence.

The file's word counts first, then the user's, then values that leave no doubt, and then the run's data.
Only what is still open is guessed, or asked about. All thresholds here are judgements, made from the ranges
that estimators and depth cameras write.
"""

import numpy as np

from astm_fast.data.detect.hints import HAND_JOINTS, POSE_JOINTS, STATED, TOLD, AmbiguousError, Hints
from astm_fast.data.missing import is_sentinel
from astm_fast.data.readers.raw_clip import RawClip
from astm_fast.layouts import LAYOUTS, Layout, layouts_with

# The layouts of pose estimators. The others are those of depth cameras and 3D lifters.
_PICTURE_LAYOUTS = LAYOUTS.keys() - {"ntu25", "kinect20", "smarthome15"}
# Heat-map estimators overshoot 1 a little, and for this share of the joints by more.
_MAX_CONFIDENCE, _STRAY_SHARE = 1.25, 0.05
_PERCENT, _BYTE = 100, 255
# COCO's flags: not labelled, hidden, visible.
_FLAGS = (0, 1, 2)
# Estimators are surer than this of most joints.
_USUAL_CONFIDENCE = 0.6
# A person spans more pixels than this, and fewer metres; and is fewer metres from the camera.
_MOST_METRES = 10
# The central 80% of a body's joints lie within this many metres of each other in depth.
_BODY_DEPTH, _CENTRAL_JOINTS = 1.5, (0.1, 0.9)
# In fractions of the picture, hidden joints are placed up to here, and by this share of the top below 0.
_MAX_FRACTION, _OVERHANG = 1.5, 1 / 4
# Values that were scaled to 0 to 1 together with other clips' come this near to both ends.
_EDGE = 0.05
# True depth makes bones steadier by this factor, and does not make them longer by as much.
_STEADIER = 2


def choose_scored(raw: RawClip, poses: np.ndarray, layout: Layout | None, hints: Hints) -> tuple[bool, str]:
    """Whether the last channel of poses (N, V, C) is a confidence, and why. False passes over a fourth."""
    _, count, channels = poses.shape
    earlier = hints.reading_for(poses)
    told = earlier.scored if hints.scored is None and earlier.reasons.get("scored") == TOLD else hints.scored
    if channels == 2 or (channels == 3 and raw.scored is not None):
        return channels == 3 and bool(raw.scored), STATED
    if told is not None:
        return told, TOLD
    if channels == 4:
        return True, STATED if raw.scored else "it is the fourth channel"
    usual = earlier.scored
    if usual is None and hints.default_layout and hints.default_layout.num_joints == count:
        usual = hints.default_scored
    third = ThirdChannel(poses)
    if third.is_depth or third.is_confidence:
        return not third.is_depth, "from the values"
    if usual is not None or not third.values.size:
        return bool(usual), "the model's"
    return third.guess(layout), "from the values"


class ThirdChannel:
    """What poses (N, V, 3) show about their third channel. `is_depth` and `is_confidence` leave no doubt."""

    def __init__(self, poses: np.ndarray) -> None:
        marked = is_sentinel([poses[..., 0], poses[..., 1]]) | (poses[..., 2] == -1)
        self.poses = np.where(marked[..., None], np.nan, poses)
        self.values = values = self.poses[..., 2][~np.isnan(self.poses[..., 2])]
        low, high = _range(self.poses[..., :2])
        self.in_pixels, self.top = high - low > _MOST_METRES, _range(self.poses[..., 2])[1]
        strays = _STRAY_SHARE * values.size if self.in_pixels else 0
        self.up_to_one = (values > _MAX_CONFIDENCE).sum() <= strays

        # No confidence is negative or passes 255, and none passes 1 beside an x and y that are no picture's.
        no_picture = low < -_OVERHANG * high
        if self.top <= _MOST_METRES:  # it is in metres only if x and y are
            no_picture = not self.in_pixels and (no_picture or high > _MAX_FRACTION)
        are_flags = self.top == _FLAGS[-1] and np.isin(values, _FLAGS).all()
        out_of_range = (values < 0).sum() > strays or self.top <= 0 or self.top > _BYTE
        self.is_depth = bool(out_of_range or (no_picture and not self.up_to_one and not are_flags))
        # No depth is one of COCO's flags throughout, or stays within 0 to 1 beside pixels.
        self.is_confidence = bool(are_flags or (self.up_to_one and self.in_pixels))

    def guess(self, layout: Layout | None) -> bool:
        """A pose estimator's skeleton has a confidence, unless the values behave as depth does."""
        in_metres = not self.up_to_one and self.top <= _MOST_METRES
        if self.top > _PERCENT or (in_metres and not self.in_pixels):
            return False
        fitting = [layout] if layout else layouts_with(self.poses.shape[1])
        if fitting and all(candidate.name in _PICTURE_LAYOUTS for candidate in fitting):
            if not in_metres or self._spread() > _BODY_DEPTH:  # RTMPose's scores have no bound
                return not self._fills_unit_cube() and not self._steadies_bones(fitting[0])
        elif not layout or layout.name in LAYOUTS or in_metres or not self._is_mostly_high():
            return False
        raise AmbiguousError(
            "its third channel could be z or a confidence; say which with --no-scored or --scored"
        )

    def _is_mostly_high(self) -> bool:
        return bool(np.median(self.values) >= _USUAL_CONFIDENCE * (1 if self.up_to_one else _PERCENT))

    def _spread(self) -> float:
        """How much the values usually differ within a pose."""
        values = np.nan_to_num(self.poses[..., 2], nan=np.median(self.values))
        return float(np.median(np.ptp(np.quantile(values, _CENTRAL_JOINTS, axis=1), axis=0)))

    def _fills_unit_cube(self) -> bool:
        """Whether each axis was scaled to run from 0 to 1. People seldom reach all edges of a picture.

        Values that could be a confidence must meet the ends exactly. Flags have no values between.
        """
        edge = 0 if self._is_mostly_high() else _EDGE
        ranges = [_range(self.poses[..., axis]) for axis in range(3)]
        scaled = all(0 <= low <= edge and 1 - edge <= high <= 1 for low, high in ranges)
        return scaled and not np.isin(self.values, _FLAGS).all()

    def _steadies_bones(self, layout: Layout) -> bool:
        """Whether bones keep their lengths over time far better with the third channel than without."""
        if layout.num_joints != self.poses.shape[1]:
            return False
        bones = self.poses - self.poses[:, layout.parents]
        flat, solid = np.linalg.norm(bones[..., :2], axis=-1), np.linalg.norm(bones, axis=-1)
        flat_change, solid_change = (np.nansum(np.abs(np.diff(lengths, axis=0))) for lengths in (flat, solid))
        return bool(_STEADIER * solid_change < flat_change and np.nansum(solid) < _STEADIER * np.nansum(flat))


def _range(values: np.ndarray) -> tuple[float, float]:
    return float(np.fmin.reduce(values, axis=None)), float(np.fmax.reduce(values, axis=None))


def find_unrated(poses: np.ndarray, hints: Hints) -> tuple[int, ...]:
    """MediaPipe leaves the visibility of hands and face at 0: a whole hand that has places and no score."""
    count = poses.shape[1]
    if count != HAND_JOINTS and count <= POSE_JOINTS:
        return ()
    rated, earlier = np.asarray((poses[..., -1] > 0).any(axis=0)), hints.reading_for(poses)
    if earlier.unrated and not rated[list(earlier.unrated)].any():
        return earlier.unrated
    if earlier.channels == 3 and not earlier.unrated:  # hands have scores here, and 0 means not found
        return ()
    placed = (np.abs(poses[..., :2]) > 0).any(axis=-1) & ~is_sentinel([poses[..., 0], poses[..., 1]])
    return (
        tuple(np.flatnonzero(~rated).tolist()) if (placed.any(axis=0) & ~rated).sum() >= HAND_JOINTS else ()
    )
