"""Why a clip got its class: how much of the class's lead is lost when a joint or a moment is hidden.

That takes only a run's answers, so it works with any engine and any model.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any, TypeVar

import numpy as np

from astm_fast.data.clip import Clip, NobodyError
from astm_fast.data.pipeline.preprocessing import RepairedClip
from astm_fast.data.pipeline.repair import repair, source_frames
from astm_fast.engines.engine import Engine
from astm_fast.inference.hiding import joint_groups, without_joints, without_moment
from astm_fast.inference.segments import Segment
from astm_fast.runs.prediction import at_least_one
from astm_fast.runs.tasks import NotFiniteError
from astm_fast.runs.windows import Window, by_class

Item = TypeVar("Item")

# So many moments are hidden, from end to end. They overlap, and each costs a pass through the models.
_MOMENTS = 13


@dataclass(frozen=True, eq=False, repr=False)
class Explanation:
    """Why `clip` is taken for `label` and not for `against`.

    Every number is what the `lead` loses when something is hidden. A negative one speaks for `against`.

    Attributes:
        lead: the natural logarithm of the odds of `label` to `against`.
        joints_by_person: (M, V), for the people in the clip's order and the joints of the run's layout.
        joints: (V,), each of the person in whom it counts most.
        frames: (T,), for the moment around each frame of the clip.
        peak: the index of the frame that speaks most for `label`.
        people, explained: the indices of the people and the frames that were looked at. Any other has 0.
        clip: the source, as the run read it.

    Methods:
        top(k=3): the names and numbers of the `k` joints that speak most for `label`.

    Example:
        >>> from astm_fast import Recognizer
        >>> why = Recognizer.load("run").explain("wave.npy")
        >>> why.joints.shape, why.top(1)
        ((20,), [('right_...', ...)])
    """

    label: str
    against: str
    lead: float
    joints_by_person: np.ndarray
    frames: np.ndarray
    people: np.ndarray
    explained: np.ndarray
    clip: Clip

    @property
    def joints(self) -> np.ndarray:
        """(V,), each of the person in whom it counts most."""
        return self.joints_by_person[self.people].max(0)

    @property
    def frame_numbers(self) -> np.ndarray:
        """(T,), the file's own number of each of the `frames`."""
        return self.clip.frame_number(np.arange(len(self.frames)))

    @property
    def peak(self) -> int:
        """The index of the frame that speaks most for `label`."""
        return int(self.explained[self.frames[self.explained].argmax()])

    def top(self, k: int = 3) -> list[tuple[str, float]]:
        """The names and numbers of the `k` joints that speak most for `label`."""
        names, joints = self.clip.require_layout().joints, self.joints
        order = np.argsort(-joints, kind="stable")[: at_least_one("k", k)]
        return [(names[i], float(joints[i])) for i in order]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.label!r}, against={self.against!r}, lead={self.lead:.2f})"


@dataclass(frozen=True)
class _View:
    """What a run's answer for a clip rests on.

    Attributes:
        points: (M, T, V, C), repaired beforehand, so that hiding cannot change its people or its ends.
        people, frames: (M,) and (T,), their indices in the clip.
        action: the frames of `points` that the answer is about.
        logits: gives those (N, classes) for N altered copies of `points`.
    """

    points: np.ndarray
    people: np.ndarray
    frames: np.ndarray
    action: range
    classes: Sequence[str]
    logits: Callable[[Sequence[np.ndarray]], np.ndarray]


def explain_clip(
    engine: Engine, clip: Clip, label: str | None, against: str | None, action: Segment | None
) -> Explanation:
    """`Recognizer.explain`, for a clip in the model's form."""
    spec, task = engine.spec, engine.spec.task
    view = (_view_of_frames if task.per_frame else _view_of_clip)(engine, clip, *_place(clip, action))
    if label is None:
        label = action.label if action else task.classify(engine.probabilities, [clip], 1)[0].label
    own, rivals = _columns(view.classes, label, against)

    dims = spec.preprocessing.dims
    bodies = enumerate(view.points[..., :dims])
    groups = [(person, joints) for person, body in bodies for joints in joint_groups(body, spec.layout)]
    middles = np.unique(np.linspace(view.action[0], view.action[-1], _MOMENTS).round().astype(int))
    copies = chain(
        [view.points],
        (without_joints(view.points, *group, spec.layout, dims) for group in groups),
        (without_moment(view.points, view.action, middle) for middle in middles),
    )
    logits = np.concatenate(list(map(view.logits, _batches(copies, engine.batch_size))))
    if not np.isfinite(logits).all():
        raise ValueError(f"{clip.name or 'the clip'}: {NotFiniteError(0)} once a joint or a moment is hidden")
    rival = rivals[logits[0, rivals].argmax()]
    leads = logits[:, own] - logits[:, rival]
    of_groups, of_moments = np.split(leads[0] - leads[1:], [len(groups)])

    people, frames, joints, _ = clip.points.shape
    by_joint, by_frame = np.zeros((people, joints), np.float32), np.zeros(frames, np.float32)
    for (person, group), loss in zip(groups, of_groups, strict=True):
        by_joint[view.people[person], group] = loss
    explained = view.frames[view.action]
    by_frame[explained] = np.interp(view.action, middles, of_moments)
    return Explanation(
        label, view.classes[rival], float(leads[0]), by_joint, by_frame, view.people, explained, clip
    )


def _batches(items: Iterator[Item], size: int) -> Iterator[list[Item]]:
    while batch := list(islice(items, size)):
        yield batch


def _columns(classes: Sequence[str], label: str, against: str | None) -> tuple[int, list[int]]:
    """That of `label`, and those of the classes among which its rival is chosen."""
    for name in (label, against):
        if name is not None and name not in classes:
            raise ValueError(f"the run has no class {name!r}, only {', '.join(classes)}")
    rivals = [i for i, name in enumerate(classes) if name != label and against in (None, name)]
    if not rivals:
        raise ValueError(f"{label!r} is the class that is explained, and it takes another to compare with")
    return classes.index(label), rivals


def _place(clip: Clip, action: Segment | None) -> tuple[np.ndarray, range]:
    """The indices of the action's people and frames in the clip, or of all."""
    people, frames = clip.points.shape[:2]
    if action is None:
        return np.arange(people), range(frames)
    own = range(clip.frame_index(action.start), clip.frame_index(action.end))
    if not own or action.person not in (None, *range(people)):
        raise ValueError(f"{clip.name or 'the clip'} does not have the frames or the person of {action}")
    return np.arange(people) if action.person is None else np.array([action.person]), own


def _repair(
    engine: Engine, clip: Clip, people: np.ndarray, frames: range, **changes: Any
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A part of the clip as the model sees it, with the indices in the clip of its people and its frames."""
    preprocessing = replace(engine.spec.preprocessing, **changes)
    part = clip.points[None, :, frames.start : frames.stop][:, people].astype(np.float32)
    repaired = repair(part, engine.spec.layout, preprocessing)
    if not repaired.people[0]:
        raise NobodyError(f"{clip.name or 'the clip'}: nobody is in the frames to explain")
    points = repaired.points[0, : repaired.people[0]]
    kept = frames.start + source_frames(part, repaired, preprocessing)
    return points, people[repaired.order[0, : len(points)]], kept


def _view_of_clip(engine: Engine, clip: Clip, people: np.ndarray, frames: range) -> _View:
    def logits(copies: Sequence[np.ndarray]) -> np.ndarray:
        return engine.score([RepairedClip(points, (), clip.fps) for points in copies]).logits

    points, people, kept = _repair(engine, clip, people, frames)
    return _View(points, people, kept, range(len(kept)), engine.spec.outputs, logits)


def _view_of_frames(engine: Engine, clip: Clip, people: np.ndarray, frames: range) -> _View:
    """With a class for each frame, the answer is the mean over the action, amid the frames around it."""
    task = engine.spec.task.with_limit(0)  # a body that lacks a joint is not to be rejected as odd
    sliding, total = task.sliding(clip.fps), clip.points.shape[1]
    seen = frames.start + np.flatnonzero(clip.believed()[people, frames.start : frames.stop].any((0, 2)))
    frames = range(seen[0], seen[-1] + 1) if len(seen) else frames
    length = min(max(sliding.window, len(frames)), total)
    start = min(max((frames.start + frames.stop - length) // 2, 0), total - length)
    action = range(frames.start - start, frames.stop - start)
    classes = [*task.actions, engine.spec.classes[-1]]

    def excerpts(copies: Sequence[np.ndarray]) -> Iterator[tuple[int, slice, Window, np.ndarray]]:
        """Each copy's windows, with the action's frames in them. A moment that is cut out shortens it."""
        for row, points in enumerate(copies):
            left = points.shape[1]
            for end in sliding.strides[0].ends(0, None, left, final=True):
                window = sliding.ending_at(end, 0, left)
                edges = (max(edge - window.start, 0) for edge in (action.start, action.stop - length + left))
                yield row, slice(*edges), window, points[:, window.context]

    def logits(copies: Sequence[np.ndarray]) -> np.ndarray:
        totals = np.zeros((len(copies), len(classes)))
        for batch in _batches(excerpts(copies), engine.batch_size):
            votes = task.vote(engine.probabilities, [excerpt[2:] for excerpt in batch], sliding)
            for (row, own, _, _), vote in zip(batch, votes, strict=True):
                totals[row] += by_class(vote.scores[own].sum(0), len(task.actions)) if vote else 0
        return np.log(totals + np.finfo(np.float32).tiny)

    # Each window is repaired again, and the picture's shape must be matched only once.
    repaired = _repair(engine, clip, people, range(start, start + length), bone_lengths=None)
    return _View(*repaired, action, classes, logits)
