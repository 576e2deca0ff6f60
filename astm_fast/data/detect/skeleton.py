"""Which layout the joints belong to: the user's, the file's or the run's, or else the one that fits them."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from astm_fast.data.clip import Clip
from astm_fast.data.detect.confidence import ThirdChannel
from astm_fast.data.detect.hints import STATED, TOLD, Hints
from astm_fast.data.missing import is_sentinel
from astm_fast.data.readers.raw_clip import RawClip
from astm_fast.layouts import (
    LAYOUTS,
    Layout,
    derive_layout,
    is_mediapipe,
    joint_key,
    layouts_with,
    named_parts,
    select_joints,
)

# Joints that belong together are nearer than this share of the mean distance between any two. Clips of six
# public data sets reach 0.65 on their own layouts. Put in Human3.6M's order, they start at 0.95 on COCO's.
_NEAR = 0.8
# The poses and the pairs of joints that are measured, only to bound the time.
_MOST_POSES, _MOST_PAIRS = 200, 500
# A hand's knuckles lie side by side. Its bones alone are much like a body's limbs.
_KNUCKLES = ((5, 9), (9, 13), (13, 17))
# A standing body's lowest marker is between these shares of its length above the floor; a judgement, which
# allows for a floor that was calibrated a little too high, and for marker sets that end at the knees.
_FLOOR = (-0.1, 0.5)
_BY_NAMES = "from the joints' names"


def choose_numbering(numbers: Sequence[int], hints: Hints) -> tuple[int, int]:
    """The first joint's number and the count of joints, from the rising numbers of those that were seen."""
    low, high, earlier = numbers[0], numbers[-1], hints.reading
    first, count = earlier.first_joint, earlier.joints
    if first is not None and count and first <= low <= high < first + count:
        return first, count
    expected = [layout.num_joints for layout in hints.expected]
    if len(numbers) in expected:
        return low, len(numbers)
    sizes = [
        size
        for size in expected + [layout.num_joints for layout in LAYOUTS.values()]
        if size in (high, high + 1)
    ]
    first = int(low > 0 and (sizes[0] == high if sizes else low == 1))
    if earlier.first_joint in (0, first):
        first = earlier.first_joint
    return first, max(high + 1 - first, hints.layout.num_joints if hints.layout else 0)


def misplaced_joint(keys: Sequence[str], wanted: Sequence[str]) -> int | None:
    """The first joint that `wanted` has too, but elsewhere."""
    return next((i for i, key in enumerate(keys) if key != wanted[i] and key in wanted), None)


def _may_name(keys: Sequence[str], wanted: Sequence[str]) -> bool:
    """Whether `keys` can be spellings of `wanted`: some are the same, and the rest show the same sides."""
    for key, own in zip(keys, wanted, strict=True):
        side = own.partition("_")[0]  # `lsho` shows one, and `tail_base` does not
        if side in ("left", "right") and not (
            side in key or side[0] in key[:1] + key[-1:] or re.search(r"\d", key)
        ):
            return False
    return not set(keys).isdisjoint(wanted) and misplaced_joint(keys, wanted) is None


def choose_layout(raw: RawClip, poses: np.ndarray, hints: Hints) -> tuple[Layout | None, str]:
    """The layout of poses (N, V, C), or None if the user has to name it, and the reason."""
    count, keys = poses.shape[1], [joint_key(name) for name in raw.joints or ()]
    if hints.layout:
        return hints.layout, TOLD
    for layout in hints.expected if raw.partial and keys else ():
        if set(keys) < set(layout.joint_keys):
            return layout, _BY_NAMES
    if raw.layout:
        return raw.layout, STATED
    for layout in hints.expected + layouts_with(count) if keys else ():
        if set(keys) == set(layout.joint_keys):
            return layout, _BY_NAMES
    for layout in hints.expected:
        if layout.num_joints == count or (keys and set(layout.joint_keys) <= set(keys)):
            return layout, "the model's"
    left_open = hints.reading.joints == count and not keys  # by the data set as a whole
    fitting = [layout for layout in layouts_with(count) if not keys or _may_name(keys, layout.joint_keys)]
    # 15 joints come in many similar orders (KARD, CAD-60, SBU, JHMDB), and Smarthome's files name theirs.
    sure = len(fitting) == 1 and fitting[0].name != "smarthome15" and not left_open
    return fitting[0] if sure and not _is_refuted(
        fitting[0], raw, poses
    ) else None, "from the number of joints"


def layout_for_names(clips: Sequence[Clip]) -> tuple[Layout, str] | None:
    """For clips with named joints and no layout: a part of a built-in one, or else a tree from the data."""
    names = max((clip.joints for clip in clips if clip.joints), key=len, default=())
    if len(names) < 2:
        return None
    keys = set(map(joint_key, names))
    for layout in sorted(LAYOUTS.values(), key=lambda layout: layout.num_joints):
        if keys < set(layout.joint_keys):
            return select_joints(layout, ",".join(keys)), _BY_NAMES
    bodies = [body for clip in clips if clip.joints == names for body in clip.points[..., : clip.dims]]
    return replace(derive_layout(names, bodies), up=_standing_axis(bodies)), "a tree derived from the data"


def _standing_axis(bodies: Sequence[np.ndarray]) -> int | None:
    """The vertical of bodies (T, V, 3) in a lab: they are longest along it, and stand on a floor at 0."""
    poses = np.concatenate([body[:: len(body) // _MOST_POSES + 1] for body in bodies])
    poses = poses[~np.isnan(poses[..., 0]).all(axis=1)]
    if poses.shape[2] != 3 or not len(poses):
        return None
    lowest, highest = np.nanmin(poses, axis=1), np.nanmax(poses, axis=1)
    lengths = np.median(highest - lowest, axis=0)
    axis = int(lengths.argmax())
    below, above = np.multiply(_FLOOR, lengths[axis])
    return axis if below < np.median(lowest[:, axis]) < above else None


def _is_refuted(layout: Layout, raw: RawClip, poses: np.ndarray) -> bool:
    """Whether the joints are in some skeleton's order, since neighbours are near, but not in this one's.

    The bones must be short on the whole, and so must each link at which scripts join parts in another order.
    """
    has_z = poses.shape[2] == 4 or (
        poses.shape[2] == 3 and not raw.scored and (raw.scored is False or ThirdChannel(poses).is_depth)
    )
    # z may be the vertical. MediaPipe's is not, and each of its parts has another origin for it.
    places = poses[:: len(poses) // _MOST_POSES + 1, :, : 3 if has_z and not is_mediapipe(layout) else 2]
    missing = ~places[..., :2].any(axis=-1) | is_sentinel([places[..., 0], places[..., 1]])
    places = np.where(missing[..., None], np.nan, places)

    def distance(pairs: Sequence[Sequence[int]] | np.ndarray) -> float:
        first, second = np.transpose(pairs[:: len(pairs) // _MOST_PAIRS + 1])
        lengths = np.linalg.norm(places[:, first] - places[:, second], axis=-1)
        return float(lengths[~np.isnan(lengths)].mean()) if not np.isnan(lengths).all() else np.nan

    def size(joints: Sequence[int]) -> float:
        return distance(np.take(joints, np.transpose(np.triu_indices(len(joints), 1))))

    joints, parts = range(layout.num_joints), named_parts(layout)
    bones = [(joint, parent) for joint, parent in enumerate(layout.parents) if joint != parent]
    wrists = [parts[hand][0] for hand in ("left_hand", "right_hand") if hand in parts]
    links = _KNUCKLES if layout.name == "hand21" else [(wrist, layout.parents[wrist]) for wrist in wrists]
    near = _NEAR * size(joints)
    misfit = distance(bones) > near or any(distance([link]) > near for link in links)
    face_first = "face" in parts and size(parts["body"]) < _NEAR * size(parts["face"])
    return distance(list(pairwise(joints))) < near and (misfit or face_first)
