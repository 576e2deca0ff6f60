"""What happens when in an uncut recording."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from astm_fast.data.classes import class_key
from astm_fast.data.clip import Clip

# The class of the frames that belong to no action. It comes after the actions.
BACKGROUND = "(background)"
# A model tells an action's beginning, middle and ending apart: the fewest parts whose cycle has a direction.
PHASES = 3
_BACKGROUND_NAMES = {"", "-", BACKGROUND, "background", "none", "nothing", "no action", "null", "nan", "n/a"}
# Uneven times are stored for every so many frames, about a second's, and for both ends of each pause.
_STORED_EVERY = 32


def is_background(label: str) -> bool:
    """Whether a label says that nothing happens."""
    return class_key(label).replace("_", " ") in _BACKGROUND_NAMES


class Action(NamedTuple):
    """The frames from index `start` up to, but without, `end`."""

    start: int
    end: int
    label: str


@dataclass(frozen=True)
class Annotated:
    """The actions of one stored recording, by their start. They may overlap.

    It is all of `file`, or only the `person` with that id, where the annotations name people. Its first frame
    is at `start_seconds` in the file. `numbering` pairs frames with the file's numbers for them, which rise
    evenly in between. `timing` does so with seconds, if the frames' times are not those of one rate.
    """

    file: str
    person: str | None
    actions: tuple[Action, ...]
    numbering: tuple[tuple[int, int], ...] = ()
    start_seconds: float = 0.0
    timing: tuple[tuple[int, float], ...] = ()

    @classmethod
    def of(cls, clip: Clip, file: str, person: str | None, actions: Sequence[Action]) -> "Annotated":
        numbers = clip.frame_number(np.arange(clip.points.shape[1]))
        bends = sorted({0, *(np.flatnonzero(np.diff(numbers, 2)) + 1).tolist(), len(numbers) - 1})
        numbering = tuple((frame, int(numbers[frame])) for frame in bends)
        return cls(file, person, tuple(actions), numbering, float(clip.seconds(0) or 0), _timing(clip))

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> "Annotated":
        """Undo `dataclasses.asdict` and JSON."""
        actions = tuple(Action(int(start), int(end), label) for start, end, label in fields["actions"])
        numbering = tuple((int(frame), int(number)) for frame, number in fields["numbering"])
        timing = tuple((int(frame), float(seconds)) for frame, seconds in fields.get("timing", ()))
        return cls(
            fields["file"], fields["person"], actions, numbering, float(fields["start_seconds"]), timing
        )

    def relabelled(self, labels: Mapping[str, str]) -> "Annotated":
        return replace(
            self, actions=tuple(action._replace(label=labels[action.label]) for action in self.actions)
        )

    def timed(self, clip: Clip) -> Clip:
        """The stored `clip` with its file's frame numbers and seconds."""
        frames = np.arange(clip.points.shape[1])
        if self.numbering:
            known, their_numbers = np.transpose(self.numbering)
            numbers = np.interp(frames, known, their_numbers)
            clip = replace(clip, frame_numbers=numbers.round().astype(np.int64))
        if self.timing:
            known, seconds = np.transpose(self.timing)
            return replace(clip, times=np.interp(frames, known, seconds))
        return replace(clip, times=self.start_seconds + frames / clip.fps) if clip.fps else clip


def _timing(clip: Clip) -> tuple[tuple[int, float], ...]:
    if clip.times is None or not clip.fps:
        return ()
    frames = np.arange(len(clip.times))
    frames_late = (clip.times - clip.times[0]) * clip.fps - frames
    if not frames_late.round().any():
        return ()
    pauses = np.flatnonzero(np.diff(frames_late) > 1)
    kept = np.unique(np.concatenate([frames[::_STORED_EVERY], pauses, pauses + 1, frames[-1:]]))
    return tuple(zip(kept.tolist(), clip.times[kept].tolist(), strict=True))


def frame_classes(actions: Sequence[Action], frames: int, classes: Sequence[str]) -> np.ndarray:
    """Each frame's index in `classes`, or `len(classes)` for the background: (frames,)."""
    number = {name: i for i, name in enumerate(classes)}
    labels = np.full(frames, len(classes), np.int64)
    for action in _longest_first(actions):
        labels[action.start : action.end] = number[action.label]
    return labels


def frame_labels(actions: Sequence[Action], frames: int, classes: Sequence[str], window: float) -> np.ndarray:
    """Each frame's class times `PHASES`, plus its phase: (frames,). The background has only phase 0."""
    firsts = {name: i * PHASES for i, name in enumerate(classes)}
    labels = np.full(frames, len(classes) * PHASES, np.int64)
    for start, end, label in _longest_first(actions):
        edge = edge_frames(np.array(end - start), window)
        for phase, begin in enumerate([start, start + edge, end - edge]):
            labels[begin:end] = firsts[label] + phase
    return labels


def edge_frames(lengths: np.ndarray, window: float) -> np.ndarray:
    """How long the beginning and the ending are of actions with these `lengths`: a third of them each.

    It is at most half a `window`, since a model cannot tell them from the middle with no edge in view.
    """
    return np.minimum(lengths / PHASES, window / 2).round().astype(np.int64)


def _longest_first(actions: Sequence[Action]) -> list[Action]:
    """Where actions overlap, the shorter one gets the frames, so that a long one cannot hide it."""
    return sorted(actions, key=lambda action: (action.start - action.end, action))
