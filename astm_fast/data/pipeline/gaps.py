"""The steps of the repair that follow each joint through time: filling its gaps, and removing its jumps.

As in `repair`, points are `x` (C, N, M, T, V), in NumPy or PyTorch, with NaN for what is missing.
"""

from collections.abc import Callable

import numpy as np

from astm_fast.data.array_ops import Array, arange, cast, earlier, namespace, surely, take_frames
from astm_fast.data.pipeline.options import PreprocessingOptions
from astm_fast.layouts import Layout

# Stored runs depend on these numbers, which are judgements unless they say otherwise:
# see `REPAIR_VERSION` before a change.
# With fewer detections of a joint than this, a jump cannot be told from a movement.
_LEAST_FOR_JUMPS = 5
# A detection is an outlier if its distance from the median of three is more than so many times that of the
# closest two, plus so many bones.
_OUTLIER_IN_STEPS, _OUTLIER_IN_BONES = 2, 0.4
# A jump leads further from that median than as many bones, plus so many of the joint's steps before or after.
# These keep all of a jab of 0.3 s at 10 frames a second. On validation clips of NW-UCLA with the corruptions
# `ni` and `rnd`, a model scored within a point of what it did with the median of every point.
_JUMP_IN_STEPS = 4
# The joints that tell where the body goes are seen at least this share as often as the best-seen one.
_STEADY_SHARE = 0.75
# Each round carries a movement one bone further into a limb that is lost.
_ROUNDS = 2
# After more frames than this without anybody (10 s at 30 fps), a recorder was stopped or a clock was set.
_LONGEST_GAP = 300


def seen_in(x: Array) -> Array:
    return x[0] == x[0]


def keep(x: Array, kept: Array) -> Array:
    return x if surely(kept) else namespace(x).where(kept, x, np.nan)


def close_pauses(x: Array) -> Array:
    """`x` with its long empty stretches moved to the end. Filled in, they would outweigh the action."""
    order = pauses_last(x)
    return x if order is None else take_frames(x, order)


def pauses_last(x: Array) -> Array | None:
    """The order of frames (N, 1, T, 1) that `close_pauses` gives, or None if it is surely their own."""
    xp = namespace(x)
    in_view = seen_in(x).any(3).any(1)[:, None, :, None]
    if surely(in_view):
        return None
    frames = _Detections(xp.where(in_view, 0.0, np.nan)[None])
    if frames.complete:
        return None
    pause = frames.frame(frames.latest + 1) - frames.frame(frames.latest) - 1
    dropped = ~in_view & (pause > _LONGEST_GAP)
    return xp.argsort(xp.where(dropped, frames.t + x.shape[3], frames.t), 2)


def mend(x: Array, layout: Layout, preprocessing: PreprocessingOptions) -> Array:
    """Fill each joint's gaps from the person's first frame to their last, and perhaps remove jumps.

    The jumps come last. Across a gap, the peak of a real movement would look like one.
    """
    dims, jumps, detections = preprocessing.dims, preprocessing.repair == "full", _Detections(x)
    if not detections.complete:
        anchors = _without_outliers(x, detections, layout, dims) if jumps else x
        x = namespace(x).where(detections.seen, x, _interpolate(anchors, detections, layout, dims))
    return _remove_jumps(x, detections, layout, preprocessing) if jumps else x


class _Detections:
    """The frames in which each joint of each person is seen. Arrays broadcast to (N, M, T, V)."""

    def __init__(self, x: Array) -> None:
        xp, length = namespace(x), x.shape[3]
        self.t = arange(length, x)[None, None, :, None]
        self.seen = seen_in(x)
        # Each joint is seen always or never, so there is nothing to fill.
        self.complete = surely(self.seen == self.seen[:, :, :1])
        self.count = self.seen.sum(2)[:, :, None]
        # The person's first and last frame.
        self.first, self.last = 0 * self.t[:, :, :1], self.t[:, :, -1:]
        if not self.complete:
            anywhere = self.seen.any(3)[..., None]
            self.first = xp.amin(xp.where(anywhere, self.t, self.last), axis=2, keepdims=True)
            self.last = xp.amax(xp.where(anywhere, self.t, 0), axis=2, keepdims=True)
            # The number, from 0, of the last detection up to each frame; -1 before the first.
            self.latest = xp.cumsum(self.seen, 2) - 1
            self._frames = xp.argsort(xp.where(self.seen, self.t, self.t + length), 2)

    def frame(self, number: Array) -> Array:
        """The frame of each joint's detection `number`, or of its first or last if there is no such one."""
        return take_frames(self._frames, namespace(number).minimum(number, self.count - 1).clip(min=0))


def _median(a: Array, b: Array, c: Array) -> Array:
    xp = namespace(a)
    return xp.maximum(xp.minimum(a, b), xp.minimum(xp.maximum(a, b), c))


def _lengths(vectors: Array) -> Array:
    return namespace(vectors).sqrt((vectors * vectors).sum(0))


def _mean_bone(coordinates: Array, layout: Layout) -> Array:
    """Each person's mean bone length, (N, M, 1, 1)."""
    bones = _lengths(coordinates - coordinates[..., list(layout.parents)])
    total = namespace(bones).where(bones > 0, bones, 0).sum((2, 3))
    return (total / cast((bones > 0).sum((2, 3)).clip(min=1), bones))[:, :, None, None]


def _remove_jumps(
    x: Array, detections: _Detections, layout: Layout, preprocessing: PreprocessingOptions
) -> Array:
    """A clip whose gaps are filled, with the median of three frames in a row in place of each jump.

    A jump comes out of nowhere, where a jab or a tremor has the joint moving both before and after. Version 1
    takes the median of every point.
    """
    xp, t, dims = namespace(x), detections.t, preprocessing.dims

    def around(values: Array, room: int, offsets: tuple[int, ...]) -> list[Array]:
        """The values so many frames from each, which keeps `room` frames from the person's first and last."""
        middle = xp.maximum(xp.minimum(t, detections.last - room), detections.first + room)
        return [take_frames(values, xp.minimum(middle + offset, t[:, :, -1:])) for offset in offsets]

    median = _median(*around(x, 1, (-1, 0, 1)))
    replaced = seen_in(x) & (detections.count >= _LEAST_FOR_JUMPS)
    if preprocessing.repair_version > 1:
        excess = _lengths((x - median)[:dims]) - _OUTLIER_IN_BONES * _mean_bone(x[:dims], layout)
        if surely(~(excess > 0)):
            return x
        steps = xp.minimum(*around(_lengths(x[:dims] - earlier(x[:dims], 1)), 2, (-1, 2)))
        replaced = replaced & (excess > _JUMP_IN_STEPS * steps)
    return median if surely(replaced) else xp.where(replaced, median, x)


def _without_outliers(x: Array, detections: _Detections, layout: Layout, dims: int) -> Array:
    """`x` with a neighbouring detection in place of each clear jump, which would spread over a gap."""
    xp = namespace(x)
    middle = xp.minimum(detections.latest, detections.count - 2).clip(min=1)
    a, b, c = (take_frames(x, detections.frame(middle + step)) for step in (-1, 0, 1))
    median = _median(a, b, c)
    bone = _mean_bone(x[:dims], layout)
    step = xp.minimum(_lengths((a - c)[:dims]), _lengths((a - b)[:dims]))
    step = xp.minimum(step, _lengths((b - c)[:dims]))

    def is_far_from(expected: Array, step: Array) -> Array:
        limit = _OUTLIER_IN_STEPS * step + _OUTLIER_IN_BONES * bone
        return (_lengths((x - expected)[:dims]) > limit) & (detections.count >= _LEAST_FOR_JUMPS)

    anchors = xp.where(is_far_from(median, step), median, x)
    # Across a long gap a joint moves far, so the two frames on a detection's other side tell better.
    for side in (-1, 1):
        frames = (xp.maximum(detections.t + side * k, detections.first) for k in (-1, 1, 2))
        beyond, near, far = (take_frames(x, xp.minimum(t, detections.last)) for t in frames)
        outlier = ~seen_in(beyond) & is_far_from(near, _lengths((near - far)[:dims]))
        anchors = xp.where(outlier, near, anchors)
    return anchors


def _interpolate(x: Array, detections: _Detections, layout: Layout, dims: int) -> Array:
    """Each joint moves linearly between its detections, as seen from the joints that it is joined to."""
    xp, t = namespace(x), detections.t
    linear = _between_detections(detections, x)
    straight = linear(x)
    ever = detections.count > 0
    start = xp.where(ever, straight[:dims], 0)

    # A lost joint first goes where the body goes: legs that leave the picture do not stay behind.
    steady = ever & (detections.count >= _STEADY_SHARE * xp.amax(detections.count, axis=3, keepdims=True))
    body = (xp.where(steady, start, 0).sum(4) / cast(steady.sum(3).clip(min=1), x))[..., None]
    filled = carried = start + (body - linear(body))

    links = cast(_links(layout), x)
    neighbours = cast(ever, x) @ links
    for _ in range(_ROUNDS):
        guide = xp.where(ever, filled, 0) @ links / neighbours.clip(min=1)
        filled = xp.where(neighbours > 0, start + (guide - linear(guide)), carried)

    filled = xp.concatenate([filled, straight[dims:]]) if len(x) > dims else filled
    return keep(filled, ever & (t >= detections.first) & (t <= detections.last))


def _between_detections(detections: _Detections, like: Array) -> Callable[[Array], Array]:
    """A function that interpolates any values linearly between the frames of each joint's detections."""
    t = detections.t
    before = detections.frame(detections.latest)
    after = namespace(like).where(detections.seen, t, detections.frame(detections.latest + 1))
    weight = cast(t - before, like) / cast((after - before).clip(min=1), like)

    def linear(values: Array) -> Array:
        start = take_frames(values, before)
        return start + weight * (take_frames(values, after) - start)

    return linear


def _links(layout: Layout) -> np.ndarray:
    """(V, V), with 1 where a bone joins two joints."""
    is_parent = np.eye(layout.num_joints, dtype=bool)[list(layout.parents)]
    return (is_parent ^ is_parent.T).astype(np.float32)
