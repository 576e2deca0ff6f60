"""Every guess about what files leave open: the axes, the layout, the third channel and the unit of time.

`decide` makes them from a sample of a data set. The `Reading` goes into the store and the run, and settles
the same doubts for each file, in training and in prediction. It never overrules what a file states, or what
its values show beyond doubt; only the user's options do that.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from itertools import combinations
from statistics import fmean
from typing import Any

import numpy as np

from astm_fast.data.clip import HOW_TO_CONVERT, Clip, check_points_shape
from astm_fast.data.limits import MAX_JOINTS, MAX_VALUES, check_count
from astm_fast.data.missing import is_sentinel
from astm_fast.data.readers.raw_clip import FEWEST_COUNTED, RawClip
from astm_fast.data.readers.timing import choose_time_unit, parse_times
from astm_fast.layouts import (
    LAYOUTS,
    Layout,
    LayoutLike,
    derive_layout,
    get_layout,
    joint_key,
    named_parts,
    select_joints,
)

PEOPLE_FIRST, CHANNELS_FIRST = "people, frames, joints, channels", "channels, frames, joints, people"
# With more people than this and than frames, the first axis is something else.
_PLAUSIBLE_PEOPLE = 8
# Two people are more alike than this. Read the wrong way round, they are not more alike by this lead.
_ALIKE, _CLEAR_LEAD = 0.4, 0.1
# The frames in which two people's shapes are compared.
_COMPARED_FRAMES = 16
# A guess looks at no more than this many frames of a clip.
_MOST_FRAMES = 2000

# By the length of a flat row, its joints and their channels. 84 and 150 each have two common meanings.
_FLAT_ROWS = {
    joints * channels: (joints, channels)
    for channels, counts in [
        (2, (17, 18, 21, 33)),
        (3, (17, 18, 20, 21, 25, 26, 33, 42, 67, 75, 133, 136, 137, 543, 553)),
        (4, (33, 75, 501, 543)),
    ]
    for joints in counts
}
# MediaPipe Holistic's rows, where only the joints of the pose, which come first, have a visibility.
_POSE_JOINTS, _HAND_JOINTS = 33, 21
_HOLISTIC_ROWS = {3 * joints + _POSE_JOINTS: joints for joints in (75, 501, 543, 553)}

# Motion capture has bodies with as many joints as a hand, or as Halpe's body.
_SHARED_COUNTS = (21, 26)
# Joints that belong together are nearer than this share of the mean distance between any two.
_IN_ORDER = 0.7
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

_STATED, _TOLD = "the files say so", "as given"


class AmbiguousError(ValueError):
    """The data could be read in several ways, and the user has to say which."""


@dataclass(frozen=True)
class Reading:
    """How a data set's files are read. None means that the question did not come up, or has no answer.

    Attributes:
        axes: the order of a bare array's four axes.
        first_joint: the number of the first joint, where files number theirs.
        joints, channels: how many the files have.
        layout: their skeleton, before any part of it is chosen.
        scored: whether the last channel is a confidence.
        unrated: joints whose confidence is always 0 because the estimator gives none.
        time_unit: the seconds in a unit of the files' time stamps.
        estimator: the pose estimator that the files name.
        part: the joints that are kept, as `--joints` names them.
        reasons: for each decision, what it rests on.
    """

    axes: str | None = None
    first_joint: int | None = None
    joints: int | None = None
    channels: int | None = None
    layout: Layout | None = None
    scored: bool | None = None
    unrated: tuple[int, ...] = ()
    time_unit: float | None = None
    estimator: str | None = None
    part: str | None = None
    reasons: dict[str, str] = field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"layout": self.layout and self.layout.to_dict(), "unrated": list(self.unrated)}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Reading:
        known = {it.name: stored[it.name] for it in fields(cls) if stored.get(it.name) is not None}
        if "layout" in known:
            known["layout"] = get_layout(known["layout"])
        known["unrated"] = tuple(known.get("unrated", ()))
        return cls(**known)


@dataclass(frozen=True)
class Hints:
    """What the caller knows and a file may not say.

    `layout`, `scored` and `fps` are the user's word. `reading` holds earlier decisions, and the defaults
    describe a model; these serve only where a file leaves the choice open.
    """

    layout: Layout | None = None
    scored: bool | None = None
    default_layout: Layout | None = None
    default_scored: bool | None = None
    reading: Reading = field(default_factory=Reading)
    fps: float | None = None

    @classmethod
    def of(
        cls,
        layout: LayoutLike | None,
        scored: bool | None,
        default: LayoutLike | None,
        default_scored: bool | None,
        reading: Reading | Mapping[str, Any] | None = None,
        fps: float | None = None,
    ) -> Hints:
        if fps is not None and not 0 < fps < np.inf:
            raise ValueError(f"fps must be above 0, not {fps!r}")
        given, fallback = (None if it is None else get_layout(it) for it in (layout, default))
        earlier = reading if isinstance(reading, Reading) else Reading.from_dict(reading or {})
        return cls(given, scored, fallback, default_scored, earlier, fps)

    @property
    def expected(self) -> list[Layout]:
        """The layouts that a file is likely to have, the likeliest first."""
        return [it for it in (self.layout, self.reading.layout, self.default_layout) if it]


def decide(sample: Sequence[RawClip], hints: Hints) -> Reading:
    """Read `sample` in one way. The commonest form decides; clips of another show up when they are read."""
    reasons: dict[str, str] = {}
    axes = _choose_axes(sample, hints, reasons)
    numbers = sorted({number for raw in sample for number in raw.joint_numbers or ()})
    first_joint, count = _choose_numbering(numbers, hints) if numbers else (None, None)
    reading = Reading(axes=axes, first_joint=first_joint, joints=count)
    alike = _commonest_form(sample, reading, hints)
    model = max(alike, key=lambda raw: raw.points.shape[-2])
    poses = _pool([raw for raw in alike if raw.points.shape[-2] == model.points.shape[-2]])
    _refuse_counting_channel(poses)

    layout = _choose_layout(model, poses, hints, reasons)
    scored = _choose_scored(model, poses, layout, hints, reasons)
    if model.layout_in_3d and not scored and not hints.layout:
        layout, reasons["layout"] = model.layout_in_3d, "the format's usual one"
    return replace(
        reading,
        joints=poses.shape[1],
        channels=poses.shape[2],
        layout=layout,
        scored=scored,
        unrated=_find_unrated(poses, hints) if scored else (),
        time_unit=_choose_time_unit(sample, hints),
        estimator=model.facts.get("estimator"),
        reasons=reasons,
    )


def arrange(raw: RawClip, reading: Reading, hints: Hints) -> RawClip:
    """The clip with points (M, T, V, C), or (N, V, C) if it has rows, and numbered joints in their places."""
    points = raw.points
    if raw.bare:
        points = _order_axes(points, reading.axes)
    elif points.ndim == 2:
        raw = replace(raw, scored=False) if points.shape[1] in _HOLISTIC_ROWS else raw
        points = _split_flat(points, hints)
    if raw.joint_numbers and reading.joints != len(raw.joint_numbers):
        places = np.array(raw.joint_numbers) - reading.first_joint
        points = scatter_joints(points, places, reading.joints or 0)
    check_points_shape(points.shape if raw.rows is None else (1, 1, *points.shape[1:]))
    return replace(raw, points=points, bare=False, joint_numbers=None)


def scatter_joints(points: np.ndarray, places: Sequence[int] | np.ndarray, count: int) -> np.ndarray:
    """Points (..., V, C) at their `places` among `count` joints, the others of which are missing."""
    check_count(count, MAX_JOINTS, "joints")
    check_count(points.size / points.shape[-2] * count, MAX_VALUES, "values in one clip")
    spread = np.full((*points.shape[:-2], count, points.shape[-1]), np.nan)
    spread[..., places, :] = points
    return spread


def _commonest_form(sample: Sequence[RawClip], reading: Reading, hints: Hints) -> list[RawClip]:
    arranged = []
    for raw in sample:
        with suppress(ValueError):
            arranged.append(arrange(raw, reading, hints))
    arranged = arranged or [arrange(sample[0], reading, hints)]
    forms = [(raw.points.shape[-1], raw.partial or raw.points.shape[-2]) for raw in arranged]
    usual = Counter(forms).most_common(1)[0][0]
    return [raw for raw, form in zip(arranged, forms, strict=True) if form == usual]


def _pool(sample: Sequence[RawClip]) -> np.ndarray:
    """Poses (N, V, C) of all clips, in their order, with NaN for what is infinite."""
    poses = [raw.points.reshape(-1, *raw.points.shape[-2:]) for raw in sample]
    pooled = np.concatenate([it[:: len(it) // _MOST_FRAMES + 1] for it in poses], dtype=np.float64)
    return np.where(np.abs(pooled) < np.finfo(np.float32).max, pooled, np.nan)


# The axes


def _choose_axes(sample: Sequence[RawClip], hints: Hints, reasons: dict[str, str]) -> str | None:
    """Arrays that start and end with a short axis may be in the models' own order."""
    arrays = [raw.points for raw in sample if raw.bare and raw.points.ndim == 4 and raw.points.size]
    if not arrays:
        return None
    reasons["axes"] = "the shape allows no other"
    if not all(2 <= it.shape[0] <= 4 and it.shape[3] <= _PLAUSIBLE_PEOPLE for it in arrays):
        return PEOPLE_FIRST
    if len({it.shape[0] for it in arrays}) > 1:
        return PEOPLE_FIRST
    if len({it.shape[3] for it in arrays}) > 1 or arrays[0].shape[3] not in (2, 3, 4):
        return CHANNELS_FIRST
    arrays = [it[:, :: it.shape[1] // _MOST_FRAMES + 1] for it in arrays]

    # Where someone or a joint is missing, all of its channels are blank.
    blanks = [np.isnan(it) | (it == 0) for it in arrays]
    blanks = [it & ~it.all(axis=(0, 3), keepdims=True) for it in blanks]
    first, last = (sum(int(it.all(axis=axis).sum()) for it in blanks) for axis in (0, 3))
    # Blanks at the end of the last axis could also be a z of 0.
    flat_z = all(it.shape[3] > 2 and not it[..., :2].all(axis=0).any() for it in blanks)
    if bool(first) != bool(last) and not (first and flat_z):
        reasons["axes"] = "from where joints are missing"
        return CHANNELS_FIRST if first else PEOPLE_FIRST
    shape, earlier = arrays[0].shape, hints.reading
    if earlier.axes and earlier.channels == shape[0 if earlier.axes == CHANNELS_FIRST else 3]:
        return earlier.axes
    if sample[0].in_memory:
        return PEOPLE_FIRST

    reasons["axes"] = "from the likeness of the people"
    arrays = [it[..., :2] for it in arrays] if first else arrays
    people_first = fmean(_likeness(it) for it in arrays)
    people_last = fmean(_likeness(it.transpose(3, 1, 2, 0)) for it in arrays)
    if people_first > max(_ALIKE, people_last + _CLEAR_LEAD):
        return PEOPLE_FIRST
    if people_last > max(_ALIKE, people_first + _CLEAR_LEAD):
        return CHANNELS_FIRST
    # Three channels and two people is how the models take a clip.
    models_shape = (shape[0], shape[3]) == (3, 2) and not hints.default_scored
    # With as many people as channels, the shape favours neither order.
    margin = _CLEAR_LEAD if shape[0] == shape[3] == 2 else 0
    if models_shape or people_last > max(_ALIKE, people_first - margin):
        raise AmbiguousError(
            f"shape {shape} could be ({PEOPLE_FIRST}) or ({CHANNELS_FIRST}).{HOW_TO_CONVERT}"
        )
    reasons["axes"] = "nothing speaks against it"
    return PEOPLE_FIRST


def _likeness(points: np.ndarray) -> float:
    """How well the people of (M, T, V, C) agree in the distances between joints, however they stand."""
    poses = np.nan_to_num(points[:, :: points.shape[1] // _COMPARED_FRAMES + 1], posinf=0, neginf=0)
    first, second = np.triu_indices(points.shape[2], 1)
    if not len(first):
        return 0.0
    offsets = poses[:, :, first].astype(np.float64) - poses[:, :, second]
    distances = np.linalg.norm(offsets, axis=-1).mean(axis=1)
    distances -= distances.mean(axis=1, keepdims=True)
    distances /= np.maximum(np.linalg.norm(distances, axis=1, keepdims=True), 1e-30)
    return fmean(a @ b for a, b in combinations(distances, 2))


def _order_axes(points: np.ndarray, axes: str | None) -> np.ndarray:
    if points.ndim not in (3, 4):
        raise ValueError(
            f"the points have shape {points.shape}; expected (frames, joints, channels) "
            f"or ({PEOPLE_FIRST}).{HOW_TO_CONVERT}"
        )
    if points.ndim == 3:
        return points[None]
    if axes == CHANNELS_FIRST:
        return points.transpose(3, 1, 2, 0)
    check_people_axis(points.shape, f"the axes are ({PEOPLE_FIRST})")
    return points


def check_people_axis(shape: tuple[int, ...], advice: str) -> None:
    people, frames = shape[:2]
    if people > max(frames, _PLAUSIBLE_PEOPLE):
        raise ValueError(f"that would be {people} people in {frames} frames; {advice}.{HOW_TO_CONVERT}")


def _refuse_counting_channel(poses: np.ndarray) -> None:
    """Scripts often keep a joint as (number, x, y), which must not pass for x, y and z."""
    steps = np.diff(poses[..., 0], axis=1)
    counts = (steps == 1).all(axis=1) & np.isin(poses[:, 0, 0], (0, 1))
    blank = ~np.nan_to_num(poses).any(axis=(1, 2))
    if poses.shape[1] >= FEWEST_COUNTED and poses.shape[2] > 2 and counts.any() and (counts | blank).all():
        raise AmbiguousError(
            f"its first channel counts the joints and is no x; leave it out.{HOW_TO_CONVERT}"
        )


def _split_flat(rows: np.ndarray, hints: Hints) -> np.ndarray:
    """Rows (N, V * C) as joints (N, V, C)."""
    width = rows.shape[1]
    if width in _HOLISTIC_ROWS:
        visibility = np.arange(3, 4 * _POSE_JOINTS, 4)
        if ((rows[:, visibility] < 0) | (rows[:, visibility] > 1)).any():
            raise ValueError(f"its rows of {width} numbers do not start with the pose.{HOW_TO_CONVERT}")
        rows = np.delete(rows, visibility, axis=1)
        width = rows.shape[1]
    counts = [it.num_joints for it in hints.expected] + [_FLAT_ROWS.get(width, (0,))[0]]
    counts += [joints for joints in _HOLISTIC_ROWS.values() if width == 3 * joints]
    joints = next((count for count in counts if width in (2 * count, 3 * count, 4 * count)), None)
    if not joints:
        raise ValueError(
            f"nothing says which joints its rows of {width} numbers hold; --layout does, if each joint has "
            f"its x, y and any further channels side by side.{HOW_TO_CONVERT}"
        )
    whole_numbers = (rows == rows.round()).all(axis=0) & rows.any(axis=0)
    if len(rows) > 1 and whole_numbers[0] and whole_numbers.mean() < 1 / 5:
        raise ValueError(
            f"its first column holds whole numbers, as a count or a class does, and no x.{HOW_TO_CONVERT}"
        )
    points = rows.reshape(len(rows), joints, -1)
    by_channel = rows.reshape(len(rows), -1, joints).swapaxes(1, 2)
    if _spread(by_channel) < _spread(points) / 2:
        raise ValueError(f"its rows seem to hold every x, then every y, not joint by joint.{HOW_TO_CONVERT}")
    return points


def _spread(poses: np.ndarray) -> float:
    """The variance among the joints of poses (N, V, C). Mixing the channels up raises it."""
    poses = poses[:_MOST_FRAMES].astype(np.float64)
    whole = (np.abs(poses) < np.finfo(np.float32).max).all(axis=(1, 2))
    return float(poses[whole].var(axis=1).sum())


# The layout


def _choose_numbering(numbers: Sequence[int], hints: Hints) -> tuple[int, int]:
    """The first joint's number and the count of joints, from the rising numbers of those that were seen."""
    low, high, earlier = numbers[0], numbers[-1], hints.reading
    first, count = earlier.first_joint, earlier.joints
    if first is not None and count and first <= low <= high < first + count:
        return first, count
    expected = [layout.num_joints for layout in hints.expected]
    if len(numbers) in expected:
        return low, len(numbers)
    sizes = [
        size for size in expected + [it.num_joints for it in LAYOUTS.values()] if size in (high, high + 1)
    ]
    first = int(low > 0 and (sizes[0] == high if sizes else low == 1))
    if earlier.first_joint in (0, first):
        first = earlier.first_joint
    return first, max(high + 1 - first, hints.layout.num_joints if hints.layout else 0)


def joint_keys(layout: Layout) -> list[str]:
    return [joint_key(name) for name in layout.joints]


def misplaced_joint(keys: Sequence[str], wanted: Sequence[str]) -> int | None:
    """The first joint that `wanted` has too, but elsewhere."""
    return next((i for i, key in enumerate(keys) if key != wanted[i] and key in wanted), None)


def _shows_side(key: str, wanted: str) -> bool:
    """Whether `key` can spell a left or right joint, as `lsho` can and `tail_base` cannot."""
    side = wanted.partition("_")[0]
    if side not in ("left", "right") or any(map(str.isdecimal, key)):
        return True
    return side in key or side[0] in (key[0], key[-1])


def _choose_layout(raw: RawClip, poses: np.ndarray, hints: Hints, reasons: dict[str, str]) -> Layout | None:
    count, keys = poses.shape[1], [joint_key(name) for name in raw.joints or ()]
    if hints.layout:
        reasons["layout"] = _TOLD
        return hints.layout
    reasons["layout"] = "from the joints' names"
    if raw.partial and keys and (wider := [it for it in hints.expected if set(keys) < set(joint_keys(it))]):
        return wider[0]
    if raw.layout:
        reasons["layout"] = _STATED
        return raw.layout
    fitting = [layout for layout in LAYOUTS.values() if layout.num_joints == count]
    if keys:
        if same := [it for it in hints.expected + fitting if set(joint_keys(it)) == set(keys)]:
            return same[0]
        fitting = [it for it in fitting if set(joint_keys(it)) & set(keys)]
        fitting = [it for it in fitting if misplaced_joint(keys, joint_keys(it)) is None]
        fitting = [it for it in fitting if all(map(_shows_side, keys, joint_keys(it)))]
    for layout in hints.expected:
        if layout.num_joints == count or (keys and set(joint_keys(layout)) <= set(keys)):
            reasons["layout"] = "the model's"
            return layout
    if hints.reading.joints == count and not keys:  # the data set as a whole left it open
        return None
    reasons["layout"] = "from the number of joints"
    # 15 joints come in many orders (KARD, CAD-60, SBU, JHMDB), and Smarthome's own files name theirs.
    if len(fitting) != 1 or count == 15:
        return None
    places = np.where((poses[..., :2] == 0).all(axis=-1, keepdims=True), np.nan, poses[..., :2])
    if count == 17 and _starts_with_pelvis(places):
        return None
    if count == 17 and _has_depth(raw, poses) and _starts_with_pelvis(poses[..., :3]):  # z may be up
        return None
    if not keys and _parts_are_misplaced(places, fitting[0]):
        return None
    if count in _SHARED_COUNTS and not keys and _bones_are_far(places, fitting[0]):
        return None
    return fitting[0]


def layout_for_names(clips: Sequence[Clip]) -> tuple[Layout, str] | None:
    """For clips with named joints and no layout: a part of a built-in one, or else a tree from the data."""
    names = max((clip.joints for clip in clips if clip.joints), key=len, default=())
    if len(names) < 2:
        return None
    keys = set(map(joint_key, names))
    for layout in sorted(LAYOUTS.values(), key=lambda it: it.num_joints):
        if keys < set(joint_keys(layout)):
            return select_joints(layout, ",".join(keys)), "from the joints' names"
    bodies = [it for clip in clips if clip.joints == names for it in clip.points[..., : clip.dims]]
    return derive_layout(names, bodies), "a tree derived from the data"


def _bones_are_far(places: np.ndarray, layout: Layout) -> bool:
    """Whether the joints are in some skeleton's order, as neighbours are close, but not in this one's."""
    children = np.arange(1, layout.num_joints)
    parents = np.array(layout.parents[1:])

    def typical(first: np.ndarray, second: np.ndarray) -> float:
        lengths = np.linalg.norm(places[:200, first] - places[:200, second], axis=-1)
        return float(np.mean(lengths[np.isfinite(lengths)])) if np.isfinite(lengths).any() else np.nan

    any_two = typical(*np.triu_indices(layout.num_joints, 1))
    ordered = typical(children, children - 1) < _IN_ORDER * any_two
    if layout.name == "halpe26":
        return ordered and typical(children, parents) > _IN_ORDER * any_two
    # Of a hand, the four knuckles lie side by side, far from the wrist.
    knuckles = np.array([5, 9, 13])
    return ordered and typical(knuckles, knuckles + 4) > _IN_ORDER * typical(knuckles, 0 * knuckles)


def _starts_with_pelvis(places: np.ndarray) -> bool:
    """Human3.6M's 17 joints, which 3D lifters give: 0 is between hips 1 and 4, far above ankles 3 and 6.

    In COCO's order, joints 0 to 4 are the face, which is small beside the shoulders and the arms.
    """
    places = places[~np.isnan(places[:, :7]).any(axis=(1, 2))]

    def distance(a: int, b: int) -> float:
        return float(np.linalg.norm(places[:, a] - places[:, b], axis=-1).sum())

    hips = max(distance(0, 1), distance(0, 4))
    legs = min(distance(1, 3), distance(4, 6))
    offset = np.linalg.norm(places[:, 0] - (places[:, 1] + places[:, 4]) / 2, axis=-1).sum()
    width = distance(1, 4)
    return bool(legs > 2 * hips > 0 or (offset < width / 8 and distance(1, 2) > width))


def _has_depth(raw: RawClip, poses: np.ndarray) -> bool:
    """Whether the third channel is surely z, before the layout is known."""
    if poses.shape[2] != 3:
        return poses.shape[2] == 4
    return _around_zero(*_range(poses[..., :2])) if raw.scored is None else not raw.scored


def _parts_are_misplaced(places: np.ndarray, layout: Layout) -> bool:
    """Scripts join body, face and hands in any order. Here the body is first, and hands are at its wrists."""
    parts = named_parts(layout)
    if "body" not in parts or len(parts["body"]) == layout.num_joints:
        return False

    def extent(joints: Sequence[int] | slice) -> np.ndarray:
        chosen = places[:, joints]
        return np.linalg.norm(np.fmax.reduce(chosen, axis=1) - np.fmin.reduce(chosen, axis=1), axis=-1)

    def mostly(values: np.ndarray, above: np.ndarray) -> bool:
        return bool((values > above).sum() > (values <= above).sum())

    # The first joints of a body span its head and both arms; those of a hand or a face lie close together.
    start, whole = extent(slice(_HAND_JOINTS)), extent(slice(None))
    if mostly(whole / 4, np.nan_to_num(start)):
        return True
    for hand in (parts[side] for side in ("left_hand", "right_hand") if side in parts):
        gap = np.linalg.norm(places[:, hand[0]] - places[:, layout.parents[hand[0]]], axis=-1)
        if mostly(start / 2, extent(hand)) and mostly(gap, start / 3):
            return True
    return False


# The confidence


def _choose_scored(
    raw: RawClip, poses: np.ndarray, layout: Layout | None, hints: Hints, reasons: dict[str, str]
) -> bool:
    """Whether the last channel is a confidence. With four channels, False means that it is passed over."""
    _, count, channels = poses.shape
    earlier = (
        hints.reading if (hints.reading.joints, hints.reading.channels) == (count, channels) else Reading()
    )
    told = hints.scored
    if told is None and earlier.reasons.get("scored") == _TOLD:
        told = earlier.scored
    if channels == 2 or (channels == 3 and raw.scored is not None):
        reasons["scored"] = _STATED
        return channels == 3 and bool(raw.scored)
    if told is not None:
        reasons["scored"] = _TOLD
        return told
    if channels == 4:
        reasons["scored"] = _STATED if raw.scored else "it is the fourth channel"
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


def _find_unrated(poses: np.ndarray, hints: Hints) -> tuple[int, ...]:
    """MediaPipe leaves the visibility of hands and face at 0: a whole hand that has places and no score."""
    _, count, channels = poses.shape
    if count != _HAND_JOINTS and count <= _POSE_JOINTS:
        return ()
    rated = np.asarray((poses[..., -1] > 0).any(axis=0))
    earlier = hints.reading
    if (earlier.joints, earlier.channels) == (count, channels):
        if earlier.unrated and not rated[list(earlier.unrated)].any():
            return earlier.unrated
        if channels == 3 and not earlier.unrated:  # hands have scores here, and 0 means not found
            return ()
    placed = (np.abs(poses[..., :2]) > 0).any(axis=-1) & ~is_sentinel([poses[..., 0], poses[..., 1]])
    if (placed.any(axis=0) & ~rated).sum() < _HAND_JOINTS:
        return ()
    return tuple(np.flatnonzero(~rated).tolist())


# The unit of time


def _choose_time_unit(sample: Sequence[RawClip], hints: Hints) -> float | None:
    periods = []
    for rows in (raw.rows for raw in sample if raw.rows and raw.rows.stamps and not raw.rows.time_unit):
        times = parse_times(list(dict.fromkeys(rows.stamps or ()))[:_MOST_FRAMES])
        if times is not None and (gaps := np.diff(times)[np.diff(times) > 0]).size:
            periods.append(np.median(gaps))
    return choose_time_unit(float(np.median(periods)), hints.reading.time_unit) if periods else None
