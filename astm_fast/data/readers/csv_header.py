"""What the columns of a CSV file mean."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

_SCORES = (
    "visibility",
    "score",
    "confidence",
    "conf",
    "likelihood",
    "probability",
    "prob",
    "vis",
    "v",
    "c",
    "p",
)
# Each role's names, best first, in lower case and without spaces or punctuation.
_ROLES = {
    "frame": "frame frameid frameindex frameidx framenumber framenum frameno framenr framecount frames",
    "time": "timestamp time timestampms timems times t imagename image filename",
    "person": "trackid trackingid personid person personindex personidx track bodyid body userid poseid",
    "joint": "landmarkid jointid keypointid landmarkindex jointindex keypointindex landmarkidx jointidx "
    "landmark joint keypoint jointtype landmarkname jointname keypointname bodypart point pointid "
    "name id index",
    "label": "label class action activity classname",
}
_UNIT = re.compile(r"\s*[(\[]\s*[^\W\d]{1,11}\s*[)\]]$|[ _](?:mm|cm|px|m)$", re.IGNORECASE)
_NOT_A_JOINT = re.compile(r"(?i)bbox|^box|bounding")


@dataclass(frozen=True)
class Header:
    """`coordinates[joint][channel]` is a column. A long file has one entry there, and a "joint" role."""

    names: list[str]
    coordinates: list[list[int]]
    scored: bool
    joints: list[str] | None
    roles: dict[str, int]


def parse_header(cells: Sequence[str]) -> Header | None:
    """The meaning of a row of column names, or None if it names no coordinates."""
    names = [_UNIT.sub("", cell.strip().lstrip("#").strip()) for cell in cells]
    while names and not names[-1]:
        names.pop()
    column = {_plain(name): i for i, name in enumerate(names)}
    joints = _find_joints(names, column)
    if not joints:
        return None
    for i, name in enumerate(names):
        if column[_plain(name)] != i and any(column[_plain(name)] in it.values() for it in joints.values()):
            raise ValueError(f"two columns are named {name!r}")
    roles = {}
    for role, spellings in _ROLES.items():
        if found := [column[name] for name in spellings.split() if name in column]:
            roles[role] = found[0]
    if len(joints) > 1:
        roles.pop("joint", None)
        joints.pop("", None)  # beside named joints, a bare x and y are where the person is
    elif "joint" not in roles:
        raise ValueError("there is one x and one y column, but none such as LandmarkID that names the joint")

    used = {channel for columns in joints.values() for channel in columns}
    channels = [channel for channel in ("x", "y", "z", "confidence") if channel in used]
    for joint, columns in joints.items():
        if absent := used - columns.keys():
            raise ValueError(f"joint {joint!r} has no {absent.pop()} column, as other joints do")
    numbers = [re.fullmatch(r"(\D*)(\d+)\D*", joint) for joint in joints]
    numbered = all(numbers) and len({it[1].lower() for it in numbers if it}) == 1
    order = sorted(joints, key=lambda joint: int(re.sub(r"\D", "", joint))) if numbered else list(joints)
    coordinates = [[joints[joint][channel] for channel in channels] for joint in order]
    return Header(names, coordinates, "confidence" in used, None if numbered else order, roles)


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _find_joints(names: list[str], column: dict[str, int]) -> dict[str, dict[str, int]]:
    """A joint is a column that starts or ends with x and has a twin with y, such as `nose_x` or `X1`."""
    joints: dict[str, dict[str, int]] = {}
    for i, name in enumerate(names):
        key = _plain(name)
        for pattern, joint in (("{1}{0}", re.sub(r"(?i)[\W_]*x[\W_]*$", "", name)), ("{0}{1}", name[1:])):
            stem, joint = _plain(joint), joint.strip(" _.-:[]()")
            if key == pattern.format("x", stem) and pattern.format("y", stem) in column:
                found = {axis: column.get(pattern.format(axis, stem)) for axis in "yz"}
                scores = (column.get(pattern.format(word, stem)) for word in _SCORES)
                found["confidence"] = next((it for it in scores if it is not None), None)
                if not _NOT_A_JOINT.search(joint):
                    joints[joint] = {"x": i} | {
                        channel: it for channel, it in found.items() if it is not None
                    }
                break
    claimed = {i for columns in joints.values() for i in columns.values()}
    for i, name in enumerate(names) if len(joints) > 1 else ():
        lone = re.search(r"(?i:[\W_][xy])$|[a-z\d][XY]$|^(?i:[xy])[\W_]*\d+$", name)
        if lone and i not in claimed and not _NOT_A_JOINT.search(name) and column[_plain(name)] == i:
            raise ValueError(f"column {name!r} has no twin: each joint needs an x and a y")
    return joints
