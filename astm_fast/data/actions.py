"""What happens when in an uncut recording."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

# The class of the frames that belong to no action. It comes after the actions.
BACKGROUND = "(background)"


class Action(NamedTuple):
    """The frames from index `start` up to, but without, `end`."""

    start: int
    end: int
    label: str


@dataclass(frozen=True)
class Annotated:
    """The actions of one stored recording, by their start. They may overlap.

    It is all of `file`, or only the `person` with that id, where the annotations name people.
    """

    file: str
    person: str | None
    actions: tuple[Action, ...]


def frame_classes(actions: Sequence[Action], frames: int, classes: Sequence[str]) -> np.ndarray:
    """Each frame's index in `classes`, or `len(classes)` for the background: (frames,).

    Where actions overlap, the shorter one gets the frames, so that a long one cannot hide it.
    """
    number = {name: i for i, name in enumerate(classes)}
    labels = np.full(frames, len(classes), np.int64)
    for action in sorted(actions, key=lambda it: (it.start - it.end, it.start, it.label)):
        labels[action.start : action.end] = number[action.label]
    return labels
