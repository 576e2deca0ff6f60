"""A CSV file as a table: where its header is, what its columns mean, and its cells as numbers."""

import csv
import io
import itertools
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from astm_fast.data.readers.errors import naming

_SEPARATORS = ",;\t|"
_TITLE_LINES = 50
_BLANKS = {"", "na", "n/a", "#n/a", "<na>", "null", "none", "nan"}
# By decimal mark: a number, perhaps with the other mark or a space between its thousands.
_NUMBERS = {
    mark: re.compile(rf"[-+]?(?:[1-9]\d{{0,2}}(?:[{other}' ]\d{{3}})+|\d*)(?:[{mark}]\d*)?(?:[eE][-+]?\d+)?")
    for mark, other in (".,", ",.")
}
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
    "time": "timestamp time timestampms timems timesec times seconds t imagename imageid image filename",
    "person": "trackid trackerid trackingid personid person personindex personidx track bodyid body userid "
    "poseid",
    "joint": "landmarkid jointid keypointid landmarkindex jointindex keypointindex landmarkidx jointidx "
    "landmark joint keypoint jointtype landmarkname jointname keypointname bodypart point pointid "
    "name id index",
    "label": "label class action activity classname",
}
_UNIT = re.compile(r"\s*[(\[]\s*[^\W\d]{1,11}\s*[)\]]$|[ _](?:mm|cm|px|m)$", re.IGNORECASE)
_SUMMARY = re.compile(r"(?i)((grand |sub)?totals?|sum|mean|average|avg|median|min|max|std|count)\W*")
_NOT_A_JOINT = re.compile(r"(?i)bbox|^box|bounding")


@dataclass(frozen=True)
class Header:
    """`coordinates[joint][channel]` is a column. A long file has one entry there, and a "joint" role."""

    names: list[str]
    coordinates: list[list[int]]
    scored: bool
    joints: list[str] | None
    roles: dict[str, int]


class Table:
    """The rows below the header, each padded to the header's width."""

    def __init__(self, text: str) -> None:
        lines = io.StringIO(text, newline="")
        first, self.separator, self.header = _find_header(lines)
        width = len(self.header.names)
        coordinates = [column for joint in self.header.coordinates for column in joint]
        self.rows: list[list[str]] = []
        self.lines: list[int] = []
        reader = csv.reader(lines, delimiter=self.separator, skipinitialspace=True)
        for row in reader:
            line = first + reader.line_num
            # Where rows hold nothing but coordinates, a row of empty cells is a frame with nobody.
            if not "".join(row).strip() and not len(row) >= width == len(coordinates):
                continue
            if len(row) > width and "".join(row[width:]).strip():
                raise ValueError(f"line {line} has {len(row)} columns, but the header names only {width}")
            if len(row) < width:
                given = [row[i] for i in coordinates if i < len(row)]
                if len(given) < len(coordinates) and "".join(given).strip(" 0."):
                    raise ValueError(f"line {line} stops after {len(row)} of the header's {width} columns")
                row += [""] * (width - len(row))
            if line > first + 1 or not all(_is_unit(row[i]) for i in coordinates):
                self.rows.append(row)
                self.lines.append(line)
        while self.rows and (not "".join(self.rows[-1]).strip() or self._is_summary(self.rows[-1])):
            self.rows.pop()

    def _is_summary(self, row: list[str]) -> bool:
        """A spreadsheet's row of totals or means. A class or a person of such a name has other rows too."""
        columns = {0, *(self.header.roles.get(role, 0) for role in ("frame", "time"))}
        named = (i for i in columns if _SUMMARY.fullmatch(row[i].strip()))
        return len(self.rows) > 1 and any(sum(it[i] == row[i] for it in self.rows) == 1 for i in named)

    def text(self, role: str) -> list[str] | None:
        column = self.header.roles.get(role)
        return None if column is None else [row[column].strip() for row in self.rows]

    def numbers(self, columns: list[int]) -> np.ndarray:
        """These columns as (rows, columns), with NaN for an empty cell."""
        cells = [row[column] or "nan" for row in self.rows for column in columns]
        try:
            values = np.array(cells, np.float64)
        except ValueError:
            values = self._written_numbers(cells, columns)
        return values.reshape(-1, len(columns))

    def fault(self, row: int, cause: str) -> ValueError:
        return ValueError(f"line {self.lines[row]}: {cause}")

    def _written_numbers(self, cells: list[str], columns: list[int]) -> np.ndarray:
        """Numbers as spreadsheets write them. The decimal mark is the one that suits most cells."""

        def fault(i: int, cause: str) -> ValueError:
            row, column = divmod(i, len(columns))
            return self.fault(row, f"{self.header.names[columns[column]]} is {cells[i][:40]!r}, {cause}")

        plain = (unicodedata.normalize("NFKC", it).replace("\N{MINUS SIGN}", "-").strip() for it in cells)
        filled = {i: cell for i, cell in enumerate(plain) if cell.lower() not in _BLANKS and cell != "-"}
        misfits = {
            mark: [i for i, cell in filled.items() if not number.fullmatch(cell)]
            for mark, number in _NUMBERS.items()
        }
        commas = [i for i, cell in filled.items() if "," in cell]
        mark = min(",." if commas else ".", key=lambda it: len(misfits[it]))
        if misfits[mark]:
            raise fault(
                misfits[mark][0],
                "which is not a number as the others are written" if commas else "which is not a number",
            )
        if commas and not misfits["."] and mark == "," and self.separator != ";":
            raise fault(commas[0], "whose comma could mark decimals or thousands; write a decimal point")
        values = np.full(len(cells), np.nan)
        strip = str.maketrans({"'": None, " ": None, ".": None, ",": None} | {mark: "."})
        for i, cell in filled.items():
            try:
                values[i] = float(cell.translate(strip))
            except ValueError:
                raise fault(i, "which is not a number") from None
        return values


def _is_unit(cell: str) -> bool:
    """Whether a cell right below the header is something like `mm` or `[px]`."""
    return cell.strip().lower() not in _BLANKS and not re.search(r"\d|inf|#", cell.lower())


def _find_header(lines: io.StringIO) -> tuple[int, str, Header]:
    """The first line that names coordinates, under whichever separator makes it do so."""
    for number, line in enumerate(itertools.islice(lines, _TITLE_LINES), 1):
        for separator in sorted(_SEPARATORS, key=line.count, reverse=True):
            with naming(f"line {number}"):
                header = _parse_header(
                    next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
                )
            if header:
                return number, separator, header
    raise ValueError("no header names the coordinates; expected columns such as nose_x,nose_y or x1,y1")


def _parse_header(cells: Sequence[str]) -> Header | None:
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
    for corners in ({"1", "2"}, {"min", "max"}):  # a detector's box, beside joints that are named otherwise
        others = {joint: columns for joint, columns in joints.items() if joint.lower() not in corners}
        if len(others) == len(joints) - 2 > 1 and not any(map(str.isdecimal, others)):
            joints = others
    for i, name in enumerate(names) if len(joints) > 1 else ():
        lone = re.search(r"(?i:[\W_][xy])$|[a-z\d][XY]$|^(?i:[xy])[\W_]*\d+$", name)
        if lone and i not in claimed and not _NOT_A_JOINT.search(name) and column[_plain(name)] == i:
            raise ValueError(f"column {name!r} has no twin: each joint needs an x and a y")
    return joints
