"""What the labels of motion-capture markers mean, in C3D and TRC files alike."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from astm_fast.data.limits import MAX_JOINTS, MAX_PEOPLE, check_count

# As Vicon, Motive and Cortex call a reflection that nobody has identified.
_UNLABELLED = re.compile(r"(?i)|\*\d+|unlabell?ed[ _]?\d*|u_\d+")


class Markers(NamedTuple):
    """The subjects, their markers' names, and for each subject each marker's index in the file, or -1."""

    subjects: list[str]
    names: list[str]
    indices: list[list[int]]


def group_markers(labels: Sequence[str]) -> Markers:
    """Sort labels such as `Ana:LKNE` by subject, without unlabelled markers and props.

    The subject with the most markers is a person, and so is each who has over half of the same ones.
    """
    subjects: dict[str, dict[str, int]] = {}
    for index, label in enumerate(labels):
        subject, _, name = (part.strip() for part in label.rpartition(":"))
        if (
            not _UNLABELLED.fullmatch(name)
            and subjects.setdefault(subject, {}).setdefault(name, index) != index
        ):
            raise ValueError(f"two markers are labelled {label!r}")
    if not subjects:
        raise ValueError("it has no labelled markers")
    fullest = max(subjects.values(), key=len)
    people = {who: own for who, own in subjects.items() if 2 * len(own.keys() & fullest) > len(fullest)}
    names = list(dict.fromkeys(name for own in people.values() for name in own))
    check_count(len(people), MAX_PEOPLE, "people")
    check_count(len(names), MAX_JOINTS, "joints")
    return Markers(list(people), names, [[own.get(name, -1) for name in names] for own in people.values()])
