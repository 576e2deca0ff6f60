"""Finding a CSV file's header, and what its columns mean."""

import csv
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from string import digits

from astm_fast.data.clip import HOW_TO_CONVERT
from astm_fast.data.readers import mediapipe
from astm_fast.data.readers.errors import naming
from astm_fast.data.readers.keys import JOINT_NUMBER, SCORES, is_position, is_usual, plain, with_role
from astm_fast.layouts.names import WORD

_SEPARATORS = ",;\t|"
_SCORES = (*SCORES, "v", "c", "p")
_ROLES = ("frame", "time", "joint", "part", "person", "label", "fps", "video")
_UNIT = re.compile(r"\s*[(\[]\s*[^\W\d]{1,11}\s*[)\]]$|[ _](?:mm|cm|px|m)$", re.IGNORECASE)
# A letter before the axis, as in `hip_rx` beside `hip_x` or `hip_tx`: a rotation, velocity, acceleration or
# difference.
_DERIVED = re.compile(r"(?i)(.+)[\W_](?:[rva]|dd?)x")
# Files with these have the same joints once more, in other coordinates.
_SECOND_VIEW = re.compile(r"(?i)world|colou?r|depth|pixel|norm|(^|[\W_])(px|2d|img|image)($|[\W_])")
# Where a column's name has its axis: at the end, at the start, or before a number, as in `left_hand_x3`.
_AXIS_PLACES = [
    re.compile(pattern)
    for pattern in (r"(?i)(.*?)[\W_]*x[\W_]*()", r"(?i)()x(.*)", r"(?i)(.+?)[\W_]*x[\W_]*(\d+)")
]
_NUMBER = re.compile(r'(?i)\s*"?([-+]?[\d.]+(e[-+]?\d+)?|nan)?"?\s*')
# SLEAP's `inst0.nose`, or a script's `person_1_nose`.
_PERSONS_JOINT = re.compile(
    r"(?i)(?:inst|instance|track|person|player|animal|individual)[\W_]*(\d+)[\W_]+(.+)"
)
# Fewer bare numbers in a row are taken for a title; a judgement.
_FEWEST_NUMBERED_COLUMNS = 8
# The joints of COCO's, OpenPose's and Halpe's bodies, which are not the start of MediaPipe's pose.
_OTHER_BODIES = (17, 18, 25, 26)

# By a joint's name, the column of each of its channels.
_Joints = dict[str, dict[str, int]]


@dataclass(frozen=True)
class Header:
    """What the columns hold.

    Attributes:
        line: the header's line from 1, or 0 for bare rows of numbers.
        names, full_names: the columns' names, without and with their units.
        coordinates: the column of each joint's each channel, or -1 for a confidence that a joint lacks.
            A long file has one joint here, and a "joint" role.
        presence: each joint's column of MediaPipe's `presence`, or -1.
        scored: None if the columns have no names. They then stand as the channels of one joint.
        people: their ids, if a row holds several. `coordinates` then has one's joints after another's.
        has_parts: the joints are named as MediaPipe's parts.
        roles: the columns for "frame", "time", "person" and so on.
        short_rows: a row may end early, after any whole joint, if the rest are missing.
    """

    line: int
    separator: str
    names: list[str]
    coordinates: list[list[int]]
    presence: Sequence[int] = ()
    scored: bool | None = None
    joints: list[str] | None = None
    joint_numbers: list[int] | None = None
    people: Sequence[str] = ()
    has_parts: bool = False
    roles: dict[str, int] = field(default_factory=dict)
    full_names: Sequence[str] = ()
    short_rows: bool = False


def find_header(lines: Sequence[str]) -> Header:
    """The first line that names coordinates, under whichever separator makes it do so."""
    for number, line in enumerate(lines, 1):
        for separator in sorted(_SEPARATORS, key=line.count, reverse=True):
            with naming(f"line {number}"):
                cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
                if header := _parse_header(number, separator, cells):
                    return header
    for separator in (*_SEPARATORS, " ") if lines else ():
        cells = lines[0].strip().rstrip(separator).split(separator if separator != " " else None)
        if len(cells) >= _FEWEST_NUMBERED_COLUMNS and all(map(_NUMBER.fullmatch, cells)):
            names = [f"column {i}" for i in range(1, len(cells) + 1)]
            return Header(0, separator, names, [list(range(len(cells)))])
    raise ValueError(
        f"no header names the coordinates; expected columns such as nose_x,nose_y or x1,y1.{HOW_TO_CONVERT}"
    )


def _parse_header(line: int, separator: str, cells: Sequence[str]) -> Header | None:
    """The meaning of a row of column names, or None if it names no coordinates."""
    names = [_UNIT.sub("", cell.strip().lstrip("#").strip()) for cell in cells]
    while names and not names[-1]:
        names.pop()
    column = {plain(name): i for i, name in enumerate(names)}
    joints = _find_joints(names, column)
    if not joints:
        numbered = _numbered_columns(names)
        roles = _find_roles(names, set(numbered), is_long=False) if numbered else {}
        return Header(line, separator, names, [numbered], roles=roles, full_names=cells) if numbered else None
    claimed = {i for columns in joints.values() for i in columns.values()}
    for i, name in enumerate(names):
        if column[plain(name)] != i and column[plain(name)] in claimed:
            raise ValueError(
                f"two columns are named {name!r}; each needs its joint in its own name, as `nose_x` has. "
                "Joints that are named in a row above, as Vicon and Motive write them, are not read"
            )

    joint_columns = with_role("joint", names)
    is_long = len(joints) == 1 or ("" in joints and any(is_usual("joint", name) for name in joint_columns))
    if is_long and not joint_columns:
        raise ValueError("there is one x and one y column, but none such as LandmarkID that names the joint")
    if is_long:
        joints = {"": joints.get("") or next(iter(joints.values()))}
        _add_ratings(
            joints, {"": ("", "")}, {word: column[word] for word in (*SCORES, "presence") if word in column}
        )
    else:
        joints.pop("", None)  # beside named joints, a bare x and y are where the person is
    roles = _find_roles(names, claimed, is_long)

    people = _by_person(joints)
    joints = next(iter(people.values()))
    parts = _as_parts(list(joints))
    used = {channel for person in people.values() for columns in person.values() for channel in columns}
    channels = [channel for channel in ("x", "y", "z", "confidence") if channel in used]
    for joint, columns in (pair for person in people.values() for pair in person.items()):
        if absent := used - columns.keys() - {"presence", "confidence" if parts else ""}:
            raise ValueError(f"joint {joint!r} has no {absent.pop()} column, as other joints do")
    numbers = None if parts else _as_numbers(list(joints))
    order = sorted(joints, key=numbers.__getitem__) if numbers else list(joints)
    ordered = [person[joint] for person in people.values() for joint in order]
    # `kp0, kp5` leaves joints out, but `Marker 0, Marker 5` may be all that there are.
    has_gaps = numbers and numbers[order[-1]] - numbers[order[0]] >= len(order)
    is_index = JOINT_NUMBER.match(order[0]) or mediapipe.part_of(order[0].rstrip(digits))
    return Header(
        line,
        separator,
        names,
        coordinates=[[columns.get(channel, -1) for channel in channels] for columns in ordered],
        presence=[columns.get("presence", -1) for columns in ordered] if "presence" in used else (),
        scored="confidence" in used,
        joints=None if is_long or (numbers and (is_index or not has_gaps)) else parts or order,
        joint_numbers=sorted(numbers.values()) if numbers else None,
        people=list(people) if len(people) > 1 else (),
        has_parts=bool(parts),
        roles=roles,
        full_names=cells,
    )


def _by_person(joints: _Joints) -> dict[str, _Joints]:
    """Each person's joints, if all names start with a person's number and the people have the same joints."""
    people: dict[str, _Joints] = {}
    for name, columns in joints.items():
        if not (match := _PERSONS_JOINT.fullmatch(name)):
            return {"": joints}
        people.setdefault(match[1], {})[match[2]] = columns
    return people if len({frozenset(person) for person in people.values()}) == 1 else {"": joints}


def _find_roles(names: list[str], claimed: set[int], is_long: bool) -> dict[str, int]:
    free = {name: i for i, name in enumerate(names) if i not in claimed}
    roles = {}
    for role in _ROLES:
        if (is_long or role not in ("joint", "part")) and (found := with_role(role, free)):
            roles[role] = free.pop(found[0])
    return roles


def _numbered_columns(names: list[str]) -> list[int]:
    """The columns 0, 1, 2 and so on, as pandas heads those of an array."""
    columns = [i for i, name in enumerate(names) if name.isdecimal()]
    in_order = [names[i] for i in columns] == [str(n) for n in range(len(columns))]
    return columns if in_order and len(columns) >= _FEWEST_NUMBERED_COLUMNS else []


def _as_numbers(joints: list[str]) -> dict[str, int] | None:
    """Each joint's number, if the names differ in nothing else."""
    matches = [match for joint in joints if (match := re.fullmatch(r"(\D*)(\d{1,9})\D*", joint))]
    numbers = {match[0]: int(match[2]) for match in matches}
    alike = len(set(numbers.values())) == len(joints) and len({match[1].lower() for match in matches}) == 1
    return numbers if alike else None


def _as_parts(joints: list[str]) -> list[str] | None:
    """The joints' own names, if the columns are such as `pose_0` and `left_hand_20`."""
    matches = [match for joint in joints if (match := re.fullmatch(r"(\D+)(\d{1,3})", joint))]
    parts = [mediapipe.part_of(match[1]) or "" for match in matches]
    if len(matches) < len(joints) or not all(parts) or len(set(parts)) < 2:
        return None
    numbers = [int(match[2]) for match in matches]
    first = min(min(numbers), 1)
    body = [number for part, number in zip(parts, numbers, strict=True) if part == "pose"]
    if body and min(body) == first and len(body) in _OTHER_BODIES:
        return None
    return [mediapipe.joint_name(part, number - first) for part, number in zip(parts, numbers, strict=True)]


def _find_joints(names: list[str], column: dict[str, int]) -> _Joints:
    """A joint is a column with an x that has a twin with y, such as `nose_x` or `X1`."""
    joints: _Joints = {}
    affixes: dict[str, tuple[str, str]] = {}
    claimed: set[int] = set()
    for i, name in enumerate(names):
        for match in filter(None, (place.fullmatch(name) for place in _AXIS_PLACES)):
            before, after = plain(match[1]), plain(match[2])
            if f"{before}y{after}" not in column:
                continue
            columns = {"x": i} | {
                axis: column[key] for axis in "yz" if (key := before + axis + after) in column
            }
            claimed.update(columns.values())
            joint = "_".join(filter(None, (affix.strip(" _.-:[]()") for affix in match.groups())))
            is_quaternion = "z" in columns and f"{before}w{after}" in column and bool(joint)
            if not is_quaternion and is_position(joint):
                joints[joint], affixes[joint] = columns, (before, after)
            break
    for joint, columns in list(joints.items()):
        stem = plain(found[1]) if (found := _DERIVED.fullmatch(names[columns["x"]])) else None
        if stem and column.keys() & {f"{stem}x", f"{stem}tx"} and f"{stem}lx" not in column:
            del joints[joint]
    joints = {name: columns for name, columns in joints.items() if not _SECOND_VIEW.search(name)} or joints
    for corners in ({"1", "2"}, {"min", "max"}):  # a detector's box, beside joints that are named otherwise
        others = {joint: columns for joint, columns in joints.items() if joint.lower() not in corners}
        if len(others) == len(joints) - 2 > 1 and not any(map(str.isdecimal, others)):
            joints = others
    for i, name in enumerate(names) if len(joints) > 1 else ():
        lone = re.search(r"(?i:[\W_][xy])$|[a-z\d][XY]$|^(?i:[xy])[\W_]*\d+$", name)
        if lone and i not in claimed and is_position(name) and column[plain(name)] == i:
            raise ValueError(f"column {name!r} has no twin: each joint needs an x and a y")
    _add_ratings(joints, affixes, column)
    return joints


def _add_ratings(joints: _Joints, affixes: dict[str, tuple[str, str]], column: dict[str, int]) -> None:
    """Give each joint the columns of its confidence and its presence.

    Their names have that word in place of the axis, and may lack what all joints share: `v0` for `x0_coord`.
    """
    words = {joint: WORD.findall(joint) for joint in joints}
    shared = set.intersection(*map(set, words.values())) if words else set()
    for joint, columns in joints.items():
        own = plain("".join(word for word in words[joint] if word not in shared) or joint)
        places = [affixes[joint], (plain(joint), ""), ("", plain(joint)), (own, ""), ("", own)]
        for channel, spellings in (("confidence", _SCORES), ("presence", ("presence",))):
            keys = (before + word + after for before, after in places for word in spellings)
            if key := next((key for key in keys if key in column), None):
                columns.setdefault(channel, column[key])
