"""From one skeleton to another: joints go by name, and midpoints are derived."""

import numpy as np

from astm_fast.layouts.layout import Layout

# What a joint is the middle of, in order of preference. An end may be derived in its turn.
_MIDPOINTS: dict[str, list[tuple[str, ...]]] = {
    "hip_centre": [("hip",), ("left_hip", "right_hip")],
    "shoulder_centre": [("left_shoulder", "right_shoulder")],
    "neck": [("shoulder_centre",)],
    "spine": [("hip_centre", "shoulder_centre")],
    "head": [("left_ear", "right_ear")],
}

# The joints of the source that make up one joint, with their weights.
_Mix = dict[int, float]


def map_joints(points: np.ndarray, source: Layout, target: Layout, scored: bool = False) -> np.ndarray:
    """Points on the joints of another skeleton, which are found by name, or as midpoints of others.

    Args:
        points: (..., V, C), on the joints of `source`.
        source, target: the two `Layout`s.
        scored: whether the last channel is a confidence. A midpoint has the lowest of its ends'.

    Returns:
        (..., the target's V, C). A midpoint is missing where one of its ends is.

    Raises:
        ValueError: `source` cannot supply a joint of `target`.

    Example:
        >>> from astm_fast.layouts import get_layout
        >>> map_joints(np.load("squats.npy"), get_layout("coco17"), get_layout("openpose18")).shape
        (220, 18, 2)
    """
    mixes = _mixes(source, target)
    mapped = points.take([next(iter(mix)) for mix in mixes], axis=-2)
    for joint, mix in enumerate(mixes):
        if len(mix) > 1:
            ends = points.take(list(mix), axis=-2)
            mapped[..., joint, :] = np.average(ends, axis=-2, weights=list(mix.values()))
            if scored:
                mapped[..., joint, -1] = ends[..., -1].min(axis=-1)
    return mapped


def can_map(source: Layout, target: Layout) -> bool:
    try:
        _mixes(source, target)
    except ValueError:
        return False
    return True


def _mixes(source: Layout, target: Layout) -> list[_Mix]:
    unnamed = not (source.named and target.named)
    if source == target or (unnamed and source.parents == target.parents):
        return [{joint: 1.0} for joint in range(target.num_joints)]
    problem = (
        f"cannot map layout {source.name} ({source.num_joints} joints) "
        f"to {target.name} ({target.num_joints} joints)"
    )
    if unnamed:
        raise ValueError(f"{problem}: their trees differ, and one has no joint names")
    index = {key: joint for joint, key in enumerate(source.joint_keys)}
    mixes = [_mix(key, index) for key in target.joint_keys]
    if absent := [name for name, mix in zip(target.joints, mixes, strict=True) if not mix]:
        more = f" and {len(absent) - 8} more" if len(absent) > 8 else ""
        raise ValueError(f"{problem}: {source.name} has no {', '.join(absent[:8])}{more}")
    return mixes


def _mix(key: str, index: dict[str, int]) -> _Mix:
    """Empty if the joint is neither in `index` nor a midpoint of joints that are."""
    if key in index:
        return {index[key]: 1.0}
    for ends in _MIDPOINTS.get(key, ()):
        mixes = [_mix(end, index) for end in ends]
        if all(mixes):
            return {joint: weight / len(ends) for mix in mixes for joint, weight in mix.items()}
    return {}
