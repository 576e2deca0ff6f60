"""Which layout the joints belong to."""

from collections.abc import Sequence

import numpy as np

from astm_fast.data.clip import Clip
from astm_fast.data.detect.confidence import has_depth
from astm_fast.data.detect.hints import HAND_JOINTS, STATED, TOLD, Hints
from astm_fast.data.readers.raw_clip import RawClip
from astm_fast.layouts import LAYOUTS, Layout, derive_layout, joint_key, named_parts, select_joints

# Motion capture has bodies with as many joints as a hand, or as Halpe's body.
_SHARED_COUNTS = (21, 26)
# Joints that belong together are nearer than this share of the mean distance between any two.
_IN_ORDER = 0.7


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


def choose_layout(raw: RawClip, poses: np.ndarray, hints: Hints, reasons: dict[str, str]) -> Layout | None:
    count, keys = poses.shape[1], [joint_key(name) for name in raw.joints or ()]
    if hints.layout:
        reasons["layout"] = TOLD
        return hints.layout
    reasons["layout"] = "from the joints' names"
    if raw.partial and keys and (wider := [it for it in hints.expected if set(keys) < set(joint_keys(it))]):
        return wider[0]
    if raw.layout:
        reasons["layout"] = STATED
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
    if count == 17 and has_depth(raw, poses) and _starts_with_pelvis(poses[..., :3]):  # z may be up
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
    start, whole = extent(slice(HAND_JOINTS)), extent(slice(None))
    if mostly(whole / 4, np.nan_to_num(start)):
        return True
    for hand in (parts[side] for side in ("left_hand", "right_hand") if side in parts):
        gap = np.linalg.norm(places[:, hand[0]] - places[:, layout.parents[hand[0]]], axis=-1)
        if mostly(start / 2, extent(hand)) and mostly(gap, start / 3):
            return True
    return False
