"""A tree for joints that have names but no known bones, such as an animal's."""

import warnings
from collections.abc import Sequence

import numpy as np

from astm_fast.layouts.layout import Layout

# The sample is cut to these sizes, only to bound time and memory.
_MOST_FRAMES, _MOST_DISTANCES = 2000, 1 << 23
# A bone is short and keeps its length. It costs its greatest length, and this many times its range.
# Chosen for the true bones that it finds in NW-UCLA, MSR Action3D, UTKinect and JHMDB.
_RANGE_WEIGHT = 4
# The least and the greatest, without an estimator's slips; a judgement.
_PERCENTILES = (5, 95)


def derive_layout(names: Sequence[str], clips: Sequence[np.ndarray]) -> Layout:
    """The tree that joins the joints which stay at a short, steady distance, with its root in its middle.

    Args:
        names: the V joints.
        clips: coordinates (T, V, dims) of one body each, with NaN for what is missing.
    """
    count = len(names)
    description = {"name": f"derived{count}", "joints": list(names)}
    mirror = np.arange(count)
    for left, right in Layout.from_dict(description | {"parents": [0] * count}).pairs:
        mirror[[left, right]] = right, left
    costs = _costs(clips, count)
    costs = (costs + costs[np.ix_(mirror, mirror)]) / 2

    # Prim's algorithm: the tree takes in whichever joint is cheapest to reach, and counts the bones to it.
    inside, bones = np.arange(count) == 0, np.zeros((count, count), np.int64)
    nearest = np.zeros(count, np.int64)
    for _ in range(count - 1):
        reach = costs[nearest, range(count)]
        joint = np.where(inside, np.inf, reach).argmin()
        bones[joint, inside] = bones[inside, joint] = bones[nearest[joint], inside] + 1
        inside[joint] = True
        nearest[costs[joint] < reach] = joint
    root = int(bones.sum(axis=1).argmin())
    # A joint's parent is its neighbour that is nearest to the root.
    parents = np.where(bones <= 1, bones[root], count).argmin(axis=1)
    # Names such as "neck" and "hip" would bring in what holds for people: a spine that points up, and legs.
    landmarks = dict.fromkeys(("centre", "neck", "hip"), root)
    return Layout.from_dict(description | {"parents": parents.tolist()} | landmarks)


def _costs(clips: Sequence[np.ndarray], count: int) -> np.ndarray:
    """(V, V), in sizes of each clip's body. Joints that are never seen together cost more than any."""
    budget = min(_MOST_FRAMES, _MOST_DISTANCES // count**2)
    clips = clips[:: len(clips) // budget + 1]
    samples = [np.full((1, count, count), np.nan)]
    for clip in clips:
        seen = clip[(~np.isnan(clip[..., 0])).sum(axis=1) > 1]
        poses = seen[:: len(seen) * len(clips) // budget + 1]
        distances = np.linalg.norm(poses[:, :, None] - poses[:, None], axis=-1)
        if (distances > 0).any():
            samples.append(distances / distances[distances > 0].mean())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # joints that are never seen together
        near, far = np.nanpercentile(np.concatenate(samples), _PERCENTILES, axis=0)
    costs = far + _RANGE_WEIGHT * (far - near)
    return np.where(np.isnan(costs), np.nan_to_num(costs).max() + 1, costs)


def draw_tree(layout: Layout) -> str:
    """A line for each chain of joints, indented under the joint from which it branches off."""
    children: list[list[int]] = [[] for _ in layout.parents]
    for joint, parent in enumerate(layout.parents):
        if parent != joint:
            children[parent].append(joint)
    stack = [(joint, 0) for joint, parent in enumerate(layout.parents) if parent == joint][::-1]
    lines = []
    while stack:
        joint, depth = stack.pop()
        chain = [joint]
        while len(children[chain[-1]]) == 1:
            chain += children[chain[-1]]
        lines.append("  " * depth + " - ".join(layout.joints[link] for link in chain))
        stack += [(child, depth + 1) for child in reversed(children[chain[-1]])]
    return "\n".join(lines)
