"""Whether a clip is like anything that a model was taught: by its likeness to a class, and by its body."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from astm_fast.data.array_ops import Array, arange, cast, namespace, permute, take_frames
from astm_fast.data.pipeline.gaps import seen_in
from astm_fast.data.ranking import squared_ranges
from astm_fast.layouts import Layout, parts

# A clip is known from this familiarity up, unless the caller sets another limit. `Likeness` gives it meaning.
KNOWN = 0.5
UPSIDE_DOWN, LYING, SCATTERED, STILL = "upside down", "lying", "not a body", "motionless"
REASONS = (None, UPSIDE_DOWN, LYING, SCATTERED, STILL)

# This only keeps degenerate data from dividing by zero.
_TINY = 1e-30
# Either test leaves at most this share of the training clips unknown. A judgement.
_MOST_UNKNOWN = 0.01
# Keeps rounding from putting the last of those clips below the limit.
_SLACK = 0.99

# `Likeness`'s rule: the limit is this share of the likeness that nine in ten held-out training clips reach.
# The margin is for new people, and for clips that the network has not fitted. It was chosen on validation
# tasks with people and classes left out, to keep 92% of the taught clips.
_MARGIN, _LOW_SHARE = 0.84, 0.1
# Takes that are all alike say little about the next person, so the limit stays within these shares of the
# typical likeness. The upper was chosen with the margin, and the lower only keeps it above 0.
_LIMIT_RANGE = (0.1, 0.68)
# With one clip a class, none can be held out. Two clips a class gave about this low and typical likeness.
_OF_SINGLE_CLIPS = (0.3, 0.6)

# `Posture`'s rule. The next three were chosen on held-out thirds of the training splits of six data sets.
# A posture is taught if this share of any one class has it. At 0.05, tracking errors set JHMDB's limits.
_TAUGHT_SHARE = 0.1
# The tilt, the movement (negated) and the scatter of an ordinary person, whom any run knows.
_ORDINARY = (30, -0.5, 0.7)
# How far beyond that person, or beyond what was taught, a body may lie.
_MARGINS = (20, 0.25, 0.1)
# Beyond this tilt a body is upside down, not lying, and a head is not merely nodding. A judgement.
_INVERTED = 110
# Enough frames to measure a pose by, at a cost that does not grow with the clip. A judgement.
_SAMPLED_FRAMES = 8
# Among a few neighbouring joints, such as a face, bones are as long as any other distance. A judgement.
_LEAST_BONES = 8
# In formats 2 and 3, the joints that are seen tell which way is up if they hold this share of the usual
# spread in height. Stored runs depend on it.
_LEAST_HEIGHT = 0.55


class Likeness(NamedTuple):
    """The likenesses to a class that have the familiarities `KNOWN` and 1. The defaults change no likeness.

    Example:
        >>> Likeness(limit=0.3, typical=0.8).familiarity(np.array([0, 0.3, 0.8])).tolist()
        [0.0, 0.5, 1.0]
    """

    limit: float = KNOWN
    typical: float = 1.0

    @classmethod
    def fit(cls, held_out: np.ndarray, fitted: np.ndarray) -> "Likeness":
        """From training clips' likenesses (N,) to prototypes that were made without them, and with them."""
        low, typical = np.quantile(held_out, [_LOW_SHARE, 0.5]) if len(held_out) else _OF_SINGLE_CLIPS
        limit = min(_MARGIN * low, _SLACK * np.quantile(fitted, _MOST_UNKNOWN, method="lower"))
        typical = max(float(typical), _LIMIT_RANGE[0])
        return cls(round(typical * float(np.clip(limit / typical, *_LIMIT_RANGE)), 4), round(typical, 4))

    def familiarity(self, likeness: Array) -> Array:
        """Of an array or a tensor. It is linear on either side of the limit."""
        above = KNOWN + (likeness - self.limit) * ((1 - KNOWN) / (self.typical - self.limit))
        return namespace(likeness).where(likeness < self.limit, likeness * (KNOWN / self.limit), above)


@dataclass(frozen=True)
class Posture:
    """The limits of the bodies that training showed. A network alone puts even noise near some class.

    A body has three measures, and is unknown if one lies outside what training showed, by a margin:

    - *tilt*: the trunk's angle with the vertical, in degrees, at the start and at the end of the clip.
      A pose that a clip only passes through, as in a bow, does not count.
    - *movement*: the range of the joint that moves most, in radii of the body.
    - *scatter*, for its proportions: the length of the bones over the distance between any two joints.
      It is about 0.4 for a person, and 1 for random points.

    `heights` is each joint's usual place along the vertical axis `up`, and tells which way is upright.
    Without a vertical, no body is tilted. The two defaults pass every body.

    Example:
        >>> posture = Posture.fit(bodies, labels, layout, up=1)  # doctest: +SKIP
        >>> posture.reason(bodies[0] * [1, -1, 1], layout)  # doctest: +SKIP
        'upside down'
    """

    up: int | None
    heights: Sequence[float]
    most_scatter: float
    most_tilt: float = 180.0
    least_movement: float = 0.0

    @classmethod
    def fit(
        cls, bodies: Sequence[np.ndarray], labels: np.ndarray, layout: Layout, up: int | None
    ) -> "Posture":
        """The limits that leave a margin around every class of training clips.

        Args:
            bodies: the repaired coordinates (T, V, D) of each clip's main person.
            labels: each clip's class.
            layout: their skeleton.
            up: the vertical axis, if they have one.
        """
        heights = np.concatenate([_Bodies.of(body).heights(up or 0) for body in bodies]).mean(0, np.float64)
        strictest = cls(up, tuple(heights.round(3).tolist()), 0.0, 0.0, math.inf)
        return strictest.widened(bodies, labels, layout)

    def widened(self, bodies: Sequence[np.ndarray], labels: np.ndarray, layout: Layout) -> "Posture":
        """With a margin around these classes too. The arguments are those of `fit`."""
        # (clips, 2 ends, 3 measures). With the movement negated, more is stranger for all three.
        measures = np.empty((len(bodies), 2, 3))
        for row, clip in zip(measures, map(_Bodies.of, bodies), strict=True):
            row[:, 0] = np.hstack(clip.tilts(layout, tuple(self.heights), self.up))
            row[:, 1], row[:, 2] = -clip.movement(), clip.scatter(layout)
        extremes: list[Array] = [
            np.quantile(measures[labels == label], 1 - _TAUGHT_SHARE, axis=(0, 1), method="higher")
            for label in np.unique(labels)
        ]
        extremes.append(np.quantile(measures.min(1), 1 - _MOST_UNKNOWN, axis=0, method="higher"))
        tilt, stillness, scatter = (np.max([*extremes, _ORDINARY], axis=0) + _MARGINS).round(3).tolist()
        return replace(
            self,
            most_scatter=max(self.most_scatter, scatter),
            most_tilt=max(self.most_tilt, min(tilt, 180.0)),
            least_movement=min(self.least_movement, max(0.0, -stillness)),
        )

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any], layout: Layout) -> "Posture":
        """Undo `to_dict`, for a checkpoint of any format whose skeleton is `layout`."""
        fields = {**fields, "heights": tuple(fields["heights"])}
        if len(fields["heights"]) != layout.num_joints or fields["up"] not in (None, 0, 1, 2):
            raise ValueError("its posture does not fit its layout")
        if "least_uprightness" in fields:  # formats 2 and 3 also limit a cosine of the whole pose's tilt
            return _EarlierPosture(**fields)
        return cls(**fields)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"heights": list(self.heights)}

    def reason(self, body: np.ndarray, layout: Layout) -> str | None:
        """Why the repaired coordinates `body` (T, V, D) are unknown: one of `REASONS`, or None."""
        return REASONS[self.reasons(body[None], np.array([len(body)]), layout)[0]]

    def reasons(self, bodies: Array, frames: Array, layout: Layout) -> Array:
        """`reason` for a batch of arrays or tensors, as indices (N,) into `REASONS`; 0 is a known body.

        Body n is the first `frames[n]` frames of `bodies` (N, T, V, D), and the rest is NaN.
        """
        xp, clips = namespace(bodies), self._measured(bodies, frames)
        found = 0 * frames
        if self.least_movement:  # the dearest measure
            found = xp.where(clips.movement() < self.least_movement, REASONS.index(STILL), found)
        if self.up is not None:
            tilted, inverted = self._tilted(clips, layout, self.up)
            found = xp.where(tilted, REASONS.index(LYING), found)
            found = xp.where(inverted, REASONS.index(UPSIDE_DOWN), found)
        return xp.where(clips.scatter(layout) > self.most_scatter, REASONS.index(SCATTERED), found)

    def _measured(self, bodies: Array, frames: Array) -> "_Bodies":
        return _Bodies(bodies, frames)

    def _tilted(self, clips: "_Bodies", layout: Layout, up: int) -> tuple[Array, Array]:
        """Which clips (N,) are tilted too far, and which of them are upside down."""
        tilt = clips.xp.minimum(*clips.tilts(layout, tuple(self.heights), up))
        return tilt > self.most_tilt, tilt > max(self.most_tilt, _INVERTED)


@dataclass(frozen=True)
class _EarlierPosture(Posture):
    """The rule that the limits of formats 2 and 3 were fitted for. It reads other frames of a clip, and calls
    a body upside down by its median tilt, or by the cosine of its pose with the `heights`.
    """

    least_uprightness: float = -1.0

    def _measured(self, bodies: Array, frames: Array) -> "_Bodies":
        step = (frames[:, None] + _SAMPLED_FRAMES - 1) // _SAMPLED_FRAMES
        return _Bodies(bodies, frames, arange(_SAMPLED_FRAMES, frames) * step)

    def _tilted(self, clips: "_Bodies", layout: Layout, up: int) -> tuple[Array, Array]:
        xp, limit, heights = clips.xp, max(self.most_tilt, _INVERTED), np.array(self.heights)
        angles, shown = clips.angles(*_landmarks(layout, tuple(self.heights), halves=False), up)
        above = angles > limit
        lead = 2 * above.sum(1) - shown.sum(1)  # at 0, the median lies between the two nearest the limit
        nearest = xp.amin(xp.where(above, angles, 180), axis=1) + xp.amax(xp.where(above, 0, angles), axis=1)
        inverted = (lead > 0) | ((lead == 0) & (nearest > 2 * limit))

        usual = cast(heights, clips.seen) * clips.seen
        usual = (usual - (usual.sum(2) / clips.joints.clip(min=1))[..., None]) * clips.seen
        spreads = (usual * usual).sum(2)
        tall = xp.amax(spreads, axis=1) > _LEAST_HEIGHT**2 * float(heights.var()) * len(heights)
        cosine = (usual * clips.poses[up]).sum((1, 2)) / xp.sqrt(clips.squares * spreads.sum(1) + _TINY)
        inverted = inverted | (tall & (cosine < self.least_uprightness))
        return xp.minimum(*_at_ends(angles, shown)) > self.most_tilt, inverted


class _Bodies:
    """The measures (N,) of a batch of bodies, taken as `Posture.reasons` is given them.

    `poses` (D, N, S, V) are a few frames of each, centred on the mean of their joints, with 0 where missing.
    """

    def __init__(self, bodies: Array, frames: Array, sampled: Array = None) -> None:
        self.xp = xp = namespace(bodies)
        self.coordinates = permute(bodies, 3, 0, 1, 2)[:, :, None]
        last = frames[:, None] - 1
        if sampled is None:
            sampled = arange(_SAMPLED_FRAMES, frames) * last // (_SAMPLED_FRAMES - 1)
        poses = take_frames(self.coordinates, xp.minimum(sampled, last)[:, None, :, None])[:, :, 0]
        seen = seen_in(poses) & (sampled <= last)[..., None]
        self.seen, poses = cast(seen, poses), xp.where(seen, poses, 0)
        self.joints = self.seen.sum(2)
        self.poses = (poses - (poses.sum(3) / self.joints.clip(min=1))[..., None]) * self.seen
        self.squares = (self.poses * self.poses).sum((0, 2, 3)) + _TINY
        self.radius = xp.sqrt(self.squares / self.joints.sum(1).clip(min=1))

    @classmethod
    def of(cls, body: np.ndarray) -> "_Bodies":
        return cls(body[None], np.array([len(body)]))

    def heights(self, up: int) -> Array:
        """Of each joint (N, V), in radii."""
        return self.poses[up].mean(1) / self.radius[:, None]

    def movement(self) -> Array:
        return self.xp.sqrt(self.xp.amax(squared_ranges(self.coordinates), axis=(1, 2))) / self.radius

    def scatter(self, layout: Layout) -> Array:
        """It is 0 if too few bones are seen to tell."""
        xp, parents = self.xp, list(layout.parents)
        has_parent = cast([parent != joint for joint, parent in enumerate(parents)], self.seen)
        whole = self.seen * self.seen[..., parents] * has_parent
        bones, counts = (self.poses - self.poses[..., parents]) * whole, whole.sum(2)
        bone = (bones * bones).sum((0, 2, 3)) / counts.sum(1).clip(min=1)
        any_pair = 2 * self.squares / (self.joints - 1).clip(min=0).sum(1).clip(min=1)
        return xp.where(xp.amax(counts, axis=1) >= _LEAST_BONES, xp.sqrt(bone / any_pair), 0)

    def tilts(self, layout: Layout, heights: tuple[float, ...], up: int | None) -> tuple[Array, Array]:
        """In the first and the last frame that show the trunk. Without any, the head stands in for it."""
        if up is None:
            return 0 * self.radius, 0 * self.radius
        return _at_ends(*self.angles(*_landmarks(layout, heights), up))

    def angles(self, landmarks: Array, signs: Array, up: int) -> tuple[Array, Array]:
        """The tilt in each pose (N, S), or 0 if it shows none, and which poses show one."""
        xp = self.xp
        landmarks, signs = cast(landmarks, self.poses), cast(signs, self.poses)
        counts = self.seen @ landmarks
        centres = self.poses @ landmarks / counts.clip(min=1)
        lines = (centres[..., 1:] - centres[..., :-1]) * signs
        lengths = xp.sqrt((lines * lines).sum(0))
        angles = xp.arccos((lines[up] / (lengths + _TINY)).clip(-1, 1)) * (180 / math.pi)
        shown = counts[..., 1:] * counts[..., :-1] * lengths > 0
        has_trunk, head = shown[..., 0].any(1)[:, None], angles[..., 1]
        angles = xp.where(has_trunk, angles[..., 0], xp.where(head > _INVERTED, head, 0))
        shown = shown[..., 0] | (shown[..., 1] & ~has_trunk)
        return xp.where(shown, angles, 0), shown


def _at_ends(angles: Array, shown: Array) -> tuple[Array, Array]:
    """The first and the last of each clip's `angles` that is `shown`."""
    xp = namespace(angles)
    number = xp.cumsum(shown, 1)
    return xp.where(number == 1, angles, 0).sum(1), xp.where(number == number[:, -1:], angles, 0).sum(1)


@functools.lru_cache(maxsize=16)
def _landmarks(
    layout: Layout, heights: tuple[float, ...], halves: bool = True
) -> tuple[np.ndarray, np.ndarray]:
    """Which joints (V, 3) make up the hip, the neck and the face, and the signs (2,) of the usual rise
    from each to the next: a picture's y points down. A skeleton without a trunk has two `halves` instead.
    """
    usual, joints = np.array(heights), np.arange(layout.num_joints)
    groups = [np.isin(joints, group) for group in (layout.hip, layout.neck, parts.face(layout))]
    if halves and layout.hip == layout.neck:
        groups[:2] = usual < usual.mean(), usual >= usual.mean()
    landmarks = np.stack(groups, 1).astype(np.float32)
    return landmarks, np.sign(np.diff(usual @ landmarks / landmarks.sum(0).clip(min=1)))
