"""Which axis of an array is which, and how a flat row divides into joints."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np

from astm_fast.data.clip import HOW_TO_CONVERT
from astm_fast.data.detect.hints import HOLISTIC_ROWS, MOST_FRAMES, POSE_JOINTS, AmbiguousError, Hints
from astm_fast.data.readers.raw_clip import FEWEST_COUNTED, RawClip

PEOPLE_FIRST, CHANNELS_FIRST = "people, frames, joints, channels", "channels, frames, joints, people"
# With more people than this and than frames, the first axis is something else; a judgement.
_PLAUSIBLE_PEOPLE = 8
# Two people are more alike than this. Read the wrong way round, they are not more alike by this lead.
# Both were chosen on 800 pairs of clips from JHMDB, MSR Action3D, NW-UCLA and UTKinect.
_ALIKE, _CLEAR_LEAD = 0.4, 0.1
# The frames in which two people's shapes are compared, only to bound the time.
_COMPARED_FRAMES = 16
# Judgements: coordinates are fractional if under this share of the columns is whole numbers, and a row holds
# channel after channel if that order leaves under this share of the variance among the joints.
_FEW_WHOLE_COLUMNS, _LESS_SPREAD = 1 / 5, 1 / 2
_CHANNEL_COUNTS, _MOVENET_FRAME = (2, 3, 4), (1, 17, 3)
# By the length of a flat row, its joints and their channels. 84 and 150 each have two common meanings.
_FLAT_ROWS = {
    joints * channels: (joints, channels)
    for channels, counts in [
        (2, (17, 18, 21, 33)),
        (3, (17, 18, 20, 21, 25, 26, 33, 42, 67, 75, 133, 136, 137, 543, 553)),
        (4, (33, 75, 501, 543)),
    ]
    for joints in counts
}


def choose_axes(sample: Sequence[RawClip], hints: Hints) -> tuple[str | None, str]:
    """The order of bare arrays' four axes, and why. Those that start with a short one may be the models'."""
    arrays = [raw.points for raw in sample if raw.bare and raw.points.ndim == 4 and raw.points.size]
    if not arrays:
        return None, ""
    # The clips of a data set differ in their people, but not in their channels.
    starts, ends = ({array.shape[axis] for array in arrays} for axis in (0, 3))
    if len(starts) > 1 or starts.isdisjoint(_CHANNEL_COUNTS) or max(ends) > _PLAUSIBLE_PEOPLE:
        return PEOPLE_FIRST, "the shape allows no other"
    if len(ends) > 1 or ends.isdisjoint(_CHANNEL_COUNTS):
        return CHANNELS_FIRST, "the shape allows no other"
    arrays = [array[:, :: array.shape[1] // MOST_FRAMES + 1] for array in arrays]

    # Where someone or a joint is missing, all of its channels are blank.
    blanks = [np.isnan(array) | (array == 0) for array in arrays]
    blanks = [blank & ~blank.all(axis=(0, 3), keepdims=True) for blank in blanks]
    first, last = (sum(int(blank.all(axis=axis).sum()) for blank in blanks) for axis in (0, 3))
    if bool(first) != bool(last) and not (first and all(map(_may_be_one_channel, blanks))):
        return CHANNELS_FIRST if first else PEOPLE_FIRST, "from where joints are missing"
    shape, earlier = arrays[0].shape, hints.reading
    if earlier.axes and earlier.channels == shape[0 if earlier.axes == CHANNELS_FIRST else 3]:
        return earlier.axes, "the model's"
    if sample[0].in_memory:
        return PEOPLE_FIRST, "as documented for arrays in memory"

    arrays = [array[..., :2] for array in arrays] if first else arrays
    people_first = np.mean([_likeness(array) for array in arrays])
    people_last = np.mean([_likeness(array.transpose(3, 1, 2, 0)) for array in arrays])
    if max(people_first, people_last) > max(_ALIKE, min(people_first, people_last) + _CLEAR_LEAD):
        return (
            PEOPLE_FIRST if people_first > people_last else CHANNELS_FIRST,
            "from the likeness of the people",
        )
    # Three channels and two people is how the models take a clip.
    models_shape = (shape[0], shape[3]) == (3, 2) and not hints.default_scored
    # With as many people as channels, the shape favours neither order.
    margin = _CLEAR_LEAD if shape[0] == shape[3] == 2 else 0
    if models_shape or people_last > max(_ALIKE, people_first - margin):
        raise AmbiguousError(
            f"shape {shape} could be ({PEOPLE_FIRST}) or ({CHANNELS_FIRST}).{HOW_TO_CONVERT}"
        )
    return PEOPLE_FIRST, "nothing speaks against it"


def _may_be_one_channel(blank: np.ndarray) -> bool:
    """Whether blanks along all of the first axis could be everyone's z of 0, or an x that alone is NaN."""
    whole = np.asarray(blank.all(axis=0))
    by_chance = 2 * len(blank) * whole.sum() < blank.sum()  # most blanks are not like that
    slots = np.asarray(whole.any(axis=(0, 1)))
    return bool(by_chance or (len(slots) > 2 and (slots.sum() == 1 or not slots[:2].any())))


def _likeness(points: np.ndarray) -> float:
    """How well the people of (M, T, V, C) agree in the distances between joints, however they stand."""
    poses = np.nan_to_num(points[:, :: points.shape[1] // _COMPARED_FRAMES + 1], posinf=0, neginf=0)
    first, second = np.triu_indices(points.shape[2], 1)
    if not len(first):
        return 0.0
    offsets = poses[:, :, first].astype(np.float64) - poses[:, :, second]
    distances = np.linalg.norm(offsets, axis=-1).mean(axis=1)
    distances -= distances.mean(axis=1, keepdims=True)
    distances /= np.linalg.norm(distances, axis=1, keepdims=True).clip(min=np.finfo(float).tiny)
    return float(np.mean([a @ b for a, b in combinations(distances, 2)]))


def order_axes(points: np.ndarray, axes: str | None) -> np.ndarray:
    if points.shape[1:] == _MOVENET_FRAME and len(points) > _PLAUSIBLE_PEOPLE:
        raise ValueError(
            f"shape {points.shape} may be MoveNet's raw output, which has y before x. If so, give --format "
            f"movenet, or in Python values[:, None]; if x is first, values[:, 0].{HOW_TO_CONVERT}"
        )
    if points.ndim not in (3, 4):
        raise ValueError(
            f"the points have shape {points.shape}; expected (frames, joints, channels) "
            f"or ({PEOPLE_FIRST}).{HOW_TO_CONVERT}"
        )
    if points.ndim == 3:
        return points[None]
    if axes == CHANNELS_FIRST:
        return points.transpose(3, 1, 2, 0)
    if points.shape[1] == 1 and len(points) > _PLAUSIBLE_PEOPLE:  # one person's frames, and no crowd
        return points.swapaxes(0, 1)
    check_people_axis(points.shape, f"the axes are ({PEOPLE_FIRST}), so swap the first two")
    return points


def check_people_axis(shape: tuple[int, ...], advice: str) -> None:
    people, frames = shape[:2]
    if people > max(frames, _PLAUSIBLE_PEOPLE):
        raise ValueError(f"that would be {people} people in {frames} frames; {advice}.{HOW_TO_CONVERT}")


def refuse_counting_channel(poses: np.ndarray) -> None:
    """Scripts often keep a joint as (number, x, y), which must not pass for x, y and z."""
    steps = np.diff(poses[..., 0], axis=1)
    if not (rising := (steps == 1).all(axis=1)).any():
        return
    counts = rising & np.isin(poses[:, 0, 0], (0, 1))
    blank = ~np.nan_to_num(poses).any(axis=(1, 2))
    if poses.shape[1] >= FEWEST_COUNTED and poses.shape[2] > 2 and counts.any() and (counts | blank).all():
        raise AmbiguousError(
            f"its first channel counts the joints and is no x; leave it out.{HOW_TO_CONVERT}"
        )


def split_flat(rows: np.ndarray, hints: Hints) -> np.ndarray:
    """Rows (N, V * C) as joints (N, V, C)."""
    width = rows.shape[1]
    if width in HOLISTIC_ROWS:
        visibility = np.arange(3, 4 * POSE_JOINTS, 4)
        if ((rows[:, visibility] < 0) | (rows[:, visibility] > 1)).any():
            raise ValueError(f"its rows of {width} numbers do not start with the pose.{HOW_TO_CONVERT}")
        rows = np.delete(rows, visibility, axis=1)
        width = rows.shape[1]
    counts = [layout.num_joints for layout in hints.expected] + [_FLAT_ROWS.get(width, (0,))[0]]
    counts += [joints for joints in HOLISTIC_ROWS.values() if width == 3 * joints]
    joints = next((count for count in counts if width in (2 * count, 3 * count, 4 * count)), None)
    if not joints:
        raise ValueError(
            f"nothing says which joints its rows of {width} numbers hold; --layout does, if each joint has "
            f"its x, y and any further channels side by side.{HOW_TO_CONVERT}"
        )
    whole_numbers = (rows == rows.round()).all(axis=0) & rows.any(axis=0)
    if len(rows) > 1 and whole_numbers[0] and whole_numbers.mean() < _FEW_WHOLE_COLUMNS:
        raise ValueError(
            f"its first column holds whole numbers, as a count or a class does, and no x.{HOW_TO_CONVERT}"
        )
    points = rows.reshape(len(rows), joints, -1)
    by_channel = rows.reshape(len(rows), -1, joints).swapaxes(1, 2)
    if _spread(by_channel) < _LESS_SPREAD * _spread(points):
        raise ValueError(f"its rows seem to hold every x, then every y, not joint by joint.{HOW_TO_CONVERT}")
    return points


def _spread(poses: np.ndarray) -> float:
    """The variance among the joints of poses (N, V, C). Mixing the channels up raises it."""
    poses = poses[:MOST_FRAMES].astype(np.float64)
    whole = (np.abs(poses) < np.finfo(np.float32).max).all(axis=(1, 2))
    return float(poses[whole].var(axis=1).sum())
