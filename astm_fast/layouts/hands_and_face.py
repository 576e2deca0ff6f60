"""The hand and the face meshes that estimators add to a body."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from astm_fast.layouts.layout import Layout, Pair
from astm_fast.layouts.parts import tips

_FINGERS = ("index_finger", "middle_finger", "ring_finger", "pinky")
# MediaPipe's names. OpenPose, Halpe and COCO-WholeBody have the same order.
HAND_JOINTS = (
    "wrist",
    *(f"thumb_{joint}" for joint in ("cmc", "mcp", "ip", "tip")),
    *(f"{finger}_{joint}" for finger in _FINGERS for joint in ("mcp", "pip", "dip", "tip")),
)
# Each finger is a chain of four joints from the wrist.
HAND_PARENTS = (0, *(0 if joint % 4 == 1 else joint - 1 for joint in range(1, len(HAND_JOINTS))))
INDEX_TIPS = ("left_hand_index_finger_tip", "right_hand_index_finger_tip")
_THUMB_TIPS = ("left_hand_thumb_tip", "right_hand_thumb_tip")


class Part(NamedTuple):
    """Joints whose root hangs from the body's joint `anchor`.

    `pairs` are the mirror images that no name shows. They are None if they are not known.
    """

    joints: Sequence[str]
    parents: Sequence[int]
    anchor: str
    pairs: Sequence[Pair] | None = ()


def hand(side: str) -> Part:
    return Part([f"{side}_hand_{joint}" for joint in HAND_JOINTS], HAND_PARENTS, f"{side}_wrist")


def _mesh(points: int, nose_tip: int, pairs: Sequence[Pair] | None) -> Part:
    return Part([f"face_{point}" for point in range(points)], [nose_tip] * points, "nose", pairs)


def _face68_pairs() -> list[Pair]:
    """The 68 points of iBUG 300-W. Each line of them runs from the person's right to their left."""
    jaw, brows, nostrils = range(17), range(17, 27), range(31, 36)
    upper_lids, lower_lids = (36, 37, 38, 39, 42, 43, 44, 45), (41, 40, 47, 46)
    lips = (range(48, 55), range(59, 54, -1), range(60, 65), range(67, 64, -1))
    lines: list[Sequence[int]] = [jaw, brows, nostrils, upper_lids, lower_lids, *lips]
    return [(line[-1 - i], line[i]) for line in lines for i in range(len(line) // 2)]


HANDS = (hand("left"), hand("right"))
FACE68 = _mesh(68, 30, _face68_pairs())
FACE70 = _mesh(70, 30, [*_face68_pairs(), (69, 68)])  # with the pupils
FACE468 = _mesh(468, 1, None)
FACE478 = _mesh(478, 1, None)  # with the irises


def attach(name: str, body: Layout | None, *parts: Part) -> Layout:
    """`body`, followed by the joints of each part. Without a body, each part is a tree of its own."""
    joints, parents = (list(body.joints), list(body.parents)) if body else ([], [])
    unnamed_pairs: list[Pair] = []
    for part in parts:
        first = len(joints)
        for joint, parent in enumerate(part.parents):
            hangs_from_body = body is not None and parent == joint
            parents.append(joints.index(part.anchor) if hangs_from_body else first + parent)
        joints += part.joints
        unnamed_pairs += [(first + left, first + right) for left, right in part.pairs or ()]

    description: dict[str, Any] = {"name": name, "joints": joints, "parents": parents, "up": "y"}
    if body is None:
        roots = [joint for joint, parent in enumerate(parents) if joint == parent]
        description |= dict.fromkeys(("centre", "neck", "hip"), roots)
    # The tree alone would choose several fingers of one hand, and none of the other.
    if body is None:
        description["tips"] = [*_THUMB_TIPS, *INDEX_TIPS, "right_hand_pinky_tip"]
    elif INDEX_TIPS[0] in joints:
        *feet, _, _, head = tips(body)
        description["tips"] = [*feet, *INDEX_TIPS, head]
    # Mirroring the body alone would leave the face inside out.
    can_mirror = all(part.pairs is not None for part in parts)
    layout = Layout.from_dict(description)
    return replace(layout, pairs=(*layout.pairs, *unnamed_pairs) if can_mirror else ())
