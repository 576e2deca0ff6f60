"""The marks of a missing joint, as `Recognizer.read` follows them, without branches on the data."""

import torch
from torch import Tensor

from astm_fast.data.detect.hints import HAND_JOINTS, POSE_JOINTS
from astm_fast.data.missing import is_sentinel, rate_confidence
from astm_fast.layouts import Layout, is_mediapipe
from astm_fast.runs import RunSpec


def read_points(points: Tensor, run: RunSpec) -> Tensor:
    """Raw points (N, M, T, V, C) in the model's form, with NaN for every joint that is missing or doubtful.

    A model that takes no confidence may still be given one, as a further channel.
    """
    dims = run.preprocessing.dims
    # By index, because a slice would fix the number of channels in a traced graph.
    last = torch.full((1,), points.shape[4] - 1, device=points.device)
    coordinates = points.index_select(4, torch.arange(dims, device=points.device))
    confidence = torch.where(last >= dims, points.index_select(4, last)[..., 0], 1)
    if has_spare_depth(run):  # z is measured from the hips, and no confidence but the mark -1 is negative
        is_depth = (last == dims) & ((confidence < 0) & (confidence != -1)).flatten(1).any(1)
        confidence = torch.where(is_depth[:, None, None, None], 1, confidence)
    placed = coordinates.isfinite().all(-1) & ~is_sentinel(coordinates.unbind(-1))
    placed = placed & ~_are_zeroed(coordinates, run.layout)
    if _may_have_unrated_joints(run):
        unrated = ~(confidence > 0).any(2).any(1)
        whole_hand = (unrated & placed.any(2).any(1)).sum(1, keepdim=True) >= HAND_JOINTS
        confidence = torch.where((unrated & whole_hand)[:, None, None], 1, confidence)
    confidence = torch.where(placed, confidence, 0)
    if run.preprocessing.scored:  # the repair judges the confidences
        points = torch.cat([coordinates, confidence[..., None]], -1)
        return torch.where(confidence[..., None] > 0, points, torch.nan)
    return torch.where(rate_confidence(confidence)[1][..., None], coordinates, torch.nan)


def has_spare_depth(run: RunSpec) -> bool:
    """Whether points may come with MediaPipe's z after x and y, which the graph then passes over."""
    return is_mediapipe(run.layout) and run.preprocessing.channels == 2


def _are_zeroed(coordinates: Tensor, layout: Layout) -> Tensor:
    """All zeros mark a missing joint, but for the torso joint that the points are already centred on."""
    zero = (coordinates == 0).all(-1)
    torso = [(joint, joint) in (layout.hip, layout.centre, layout.neck) for joint in range(layout.num_joints)]
    always = (zero | coordinates[..., 0].isnan()).all(2, keepdim=True)
    surrounded = (coordinates < 0).flatten(3).any(3, keepdim=True)
    return zero & ~(torch.tensor(torso, device=zero.device) & always & surrounded)


def _may_have_unrated_joints(run: RunSpec) -> bool:
    """MediaPipe leaves the confidence of hands and face at 0. Estimators in 2D mean "not found" by it."""
    joints, reading = run.layout.num_joints, run.reading
    rated_in_training = (reading.get("joints"), reading.get("channels")) == (joints, 3) and not reading.get(
        "unrated"
    )
    return (joints == HAND_JOINTS or joints > POSE_JOINTS) and not (
        rated_in_training and run.preprocessing.dims == 2
    )
