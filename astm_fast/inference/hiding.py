"""Copies of a clip that lack a joint or a moment. Points are (M, T, V, C), with NaN for what is missing."""

import numpy as np

from astm_fast.layouts import Layout

# A skeleton with more joints has them hidden in so many groups. A judgement, above any plain body's count.
MOST_GROUPS = 40
# A moment lasts this share of its action. A judgement: a much shorter one is seldom missed.
_MOMENT_SHARE = 1 / 4


def joint_groups(body: np.ndarray, layout: Layout) -> list[np.ndarray]:
    """The joints that are seen in one person's coordinates (T, V, D), each alone if there are few.

    Otherwise those that short bones join stay together, as a finger's or a face's do. Alone, each would
    cost a pass through the model, and its neighbours would tell the model all that it does.
    """
    joints, parents = np.arange(layout.num_joints), np.array(layout.parents)
    seen = np.isfinite(body[..., 0]).any(0)
    lengths = np.fmax.reduce(np.linalg.norm(body - body[:, parents], axis=-1), axis=0)
    # A joint that hangs from nothing leads a group, and one that is never seen has no other in its group.
    lengths[np.isnan(lengths) | (parents == joints)] = np.inf
    leads = np.isinf(lengths)
    leads[np.argsort(-np.where(seen, lengths, -1), kind="stable")[:MOST_GROUPS]] = True
    leaders = np.where(leads, joints, parents)
    for _ in range(layout.num_joints.bit_length()):
        leaders = leaders[leaders]
    return [np.flatnonzero(leaders == leader) for leader in np.unique(leaders[seen])]


def without_joints(
    points: np.ndarray, person: int, joints: np.ndarray, layout: Layout, dims: int
) -> np.ndarray:
    """They are missing in every frame, so that nothing could fill them in.

    But the other joints are measured from the neck, the hip and the centre, and would be lost with them. So
    those stay, and only lose their own movement. On training clips of MSR and NW-UCLA they then were 2% of
    the four named joints in place of 23%, and holding the named ones still cost more.
    """
    body, points = points[person], points.copy()
    points[person, :, joints] = np.nan
    for joint in {*layout.neck, *layout.hip, *layout.centre}.intersection(joints.tolist()):
        points[person, :, joint] = body[:, joint]
        points[person, :, joint, :dims] = _carried(body[..., :dims], joint, np.array(layout.parents))
    return points


def _carried(body: np.ndarray, joint: int, parents: np.ndarray) -> np.ndarray:
    """A joint of `body` (T, V, D) as (T, D), at a fixed offset from the middle of its neighbours."""
    own, joints = body[:, joint], np.arange(len(parents))
    seen = np.isfinite(own[:, 0])
    neighbours = ((parents == joint) != (joints == parents[joint])) & np.isfinite(body[seen, :, 0]).all(0)
    middle = body[:, neighbours].sum(1) / max(neighbours.sum(), 1)
    return np.where(seen[:, None], middle + (own - middle)[seen].mean(0), np.nan)


def without_moment(points: np.ndarray, action: range, middle: int) -> np.ndarray:
    """The frames of the `action` around `middle` are cut out. It keeps at least one.

    No model has learnt from empty frames amid a clip, and the repair would fill them in. Bridged by a
    straight line, they would keep a pose that is held, and the ends would seem to matter most: in 88% of
    SBU's training clips, against 28% when cut out.
    """
    length = min(max(round(len(action) * _MOMENT_SHARE), 1), len(action) - 1)
    start = middle - length // 2
    return np.delete(points, slice(max(start, action.start), min(start + length, action.stop)), axis=1)
