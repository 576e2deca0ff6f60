"""Parts of a skeleton: the limbs' tips, the legs and the face.

`torch.compile` traces `tips`, so all that it calls keeps to plain lists.
"""

from collections.abc import Sequence

from astm_fast.layouts.layout import NUM_TIPS, Layout
from astm_fast.layouts.names import joint_key

_FACE_WORDS = {"head", "face", "nose", "eye", "ear", "mouth"}


def tips(layout: Layout) -> list[int]:
    """A body's feet, hands and head. Of any other skeleton, five ends that lie far apart, or repeats.

    Stored models read these joints in this order, so the rule can never change.
    """
    if layout.tips is not None:
        return list(layout.tips)
    neighbours, lower = _neighbours(layout), legs(layout)
    ends = [joint for joint, beside in enumerate(neighbours) if len(beside) <= 1]
    feet = [joint for joint in ends if joint in lower]
    hands = [joint for joint in ends if joint in layout.hands]
    on_the_neck = [joint for neck in layout.neck for joint in neighbours[neck] if layout.upper[joint]]
    if not (feet and hands and on_the_neck):
        return _far_apart(layout, ends, NUM_TIPS)
    head = _farthest(layout, on_the_neck, layout.hands)
    return [*_far_apart(layout, feet, 2), *_far_apart(layout, hands, 2), head]


def legs(layout: Layout) -> list[int]:
    """The hips and every joint below them. There are none if the layout cannot tell its hip from its neck."""
    from_neck, from_hip = _bones_from(layout, layout.neck), _bones_from(layout, layout.hip)
    trunk = min(from_neck[layout.hip[0]], from_neck[layout.hip[1]])
    if not trunk:
        return []
    return [joint for joint in range(layout.num_joints) if from_neck[joint] >= trunk + from_hip[joint]]


def lower_legs(layout: Layout) -> list[int]:
    """The legs without the hips: the knees and every joint below them."""
    return [joint for joint in legs(layout) if joint not in layout.hip and "hip" not in _words(layout, joint)]


def face(layout: Layout) -> list[int]:
    return [joint for joint in range(layout.num_joints) if _words(layout, joint) & _FACE_WORDS]


def _words(layout: Layout, joint: int) -> set[str]:
    return set(joint_key(layout.joints[joint]).split("_"))


def _far_apart(layout: Layout, candidates: list[int], count: int) -> list[int]:
    """Each is the farthest from the neck and from those before it."""
    chosen: list[int] = []
    for _ in range(count):
        chosen.append(_farthest(layout, candidates, [*layout.neck, *chosen]))
    return chosen


def _farthest(layout: Layout, candidates: list[int], sources: Sequence[int]) -> int:
    bones = _bones_from(layout, sources)
    distances = [bones[joint] for joint in candidates]
    return candidates[distances.index(max(distances))]


def _neighbours(layout: Layout) -> list[list[int]]:
    neighbours: list[list[int]] = [[] for _ in layout.parents]
    for joint, parent in enumerate(layout.parents):
        if parent != joint:
            neighbours[joint].append(parent)
            neighbours[parent].append(joint)
    return neighbours


def _bones_from(layout: Layout, sources: Sequence[int]) -> list[int]:
    """For each joint, the bones on the way to the nearest of `sources`; `num_joints` if there is no way."""
    neighbours, unreached = _neighbours(layout), layout.num_joints
    bones = [0 if joint in sources else unreached for joint in range(layout.num_joints)]
    queue = list(sources)
    while queue:
        joint = queue.pop(0)
        for other in neighbours[joint]:
            if bones[other] == unreached:
                bones[other] = bones[joint] + 1
                queue.append(other)
    return bones
