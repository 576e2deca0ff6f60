"""`annotations.csv`: a row for each action, with its file, start, end and label, and perhaps its person."""

import csv
import io
import itertools
import re
import unicodedata
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from astm_fast.data.readers.errors import naming
from astm_fast.data.readers.timing import GROUPED, without_thousands

# "unstated" is whole numbers below plain names. They count frames, unless they could be seconds too.
# "rows" are lines of a file that has one for each frame of its recording.
Unit = Literal["frames", "seconds", "unstated", "rows"]

NAME_THE_UNIT = "name the columns start_frame,end_frame or start_seconds,end_seconds"

SEPARATORS = ",;\t|"
# The header is sought in so many lines, and an error shows so many characters of a cell. Both are judgements.
TITLE_LINES, _LONGEST_CELL = 50, 40
# Times to the millisecond are seldom whole seconds. That they never are this often is a judgement.
_MANY_WHOLE = 1 / 4
# Each column's names, best first, in lower case and without spaces or punctuation.
_NAMES = {
    "file": "file filename filepath path recording video videoname videoid clip mediafilename mediafile",
    "label": "label action class activity behavior behaviour classname",
    "person": "person personid trackid track",
    "subject": "subject subjectid individual actor player animal",
}
_TIMES = {"start": "start|begin|onset|from", "end": "end|stop|offset|to"}
# What may stand beside those words: its unit, and how many of it make one. A time is never a frame number.
_UNITS: dict[str, tuple[Unit, float]] = {
    "": ("unstated", 1),
    "frames?(number|index)?": ("frames", 1),
    "(time(stamp)?)?(in)?(s|secs?|seconds?)?": ("seconds", 1),
    "(time(stamp)?)?(in)?(ms|msec|milliseconds?)": ("seconds", 1000),
    "(time)?(in)?(mins?|minutes?)": ("seconds", 1 / 60),
}
# The form of a clock, such as mm:ss or hh:mm:ss.fff, in a column's name.
_CLOCK_FORM = re.compile(r"\b(h+:)?(m+|min):(s+|sec)([.,](s+|ms|f+|0+))?\b", re.IGNORECASE)
_NUMBER = re.compile(r"\+?(\d+\.?\d*|\.\d+)(e[-+]?\d{1,2})?", re.IGNORECASE)
_CLOCK = re.compile(r"(?:(\d+):)?(\d+):([0-5]?\d(?:\.\d+)?)")
_CONTROL = re.compile(r"[\x00-\x1f\x7f]")
_SUMMARY = re.compile(r"(grand |sub)?totals?\W*", re.IGNORECASE)


class Annotation(NamedTuple):
    """One row, in any format. Without `start` and `end` it labels a cut clip, or only names a file.

    `line` is its number among the file's lines, or among what is `counted`. `fps` is the video's rate, for a
    recording that states none.
    """

    line: int
    file: str
    start: float | None
    end: float | None
    label: str
    person: str = ""
    unit: Unit = "unstated"
    fps: float | None = None
    group: str = ""
    split: str = ""
    counted: str = "line"

    @property
    def place(self) -> str:
        return f"{self.counted} {self.line}"


class Table(NamedTuple):
    """`names` has the title of each role's column, and `rows` the cells of each line by their role."""

    header_line: int
    separator: str
    names: dict[str, str]
    rows: dict[int, dict[str, str]]


def read_table(path: Path, columns_of: Callable[[list[str]], dict[str, int]], needed: Sequence[str]) -> Table:
    """A table as a spreadsheet saves it. Other columns, title rows and empty rows are skipped.

    `columns_of` gives each role's column in a line. The header is the first line with all `needed` roles.
    """
    lines = io.StringIO(path.read_bytes().decode("utf-8-sig"), newline="")
    header_line, separator, header, columns = _find_header(lines, columns_of, needed)
    rows = _read_rows(lines, header_line, separator, header, columns)
    if not rows:
        raise ValueError("there are no rows below the header")
    return Table(header_line, separator, {role: header[i] for role, i in columns.items()}, rows)


def read_annotations(path: Path) -> list[Annotation]:
    """The rows of a table of actions."""
    header_line, separator, names, rows = read_table(path, find_columns, ["file", "start", "end", "label"])
    with naming(f"line {header_line}"):
        scale = _scale({role: names[role] for role in _TIMES})
    unit, times = _read_times(rows, scale, separator)
    person = "subject" if "person" not in names and subjects_share_a_file(rows) else "person"
    return [_annotation(line, row, times[line], row.get(person, ""), unit) for line, row in rows.items()]


class _Scale(NamedTuple):
    """What the header says of the times: their unit, how many of them make one, and if they are a clock's."""

    unit: Unit
    divisor: float
    on_clock: bool


def _scale(names: dict[str, str]) -> _Scale:
    stated = {unit for role, name in names.items() if (unit := _time_unit(name, role))} - {_UNITS[""]}
    if len(stated) > 1:
        raise ValueError(f"start and end have different units; {NAME_THE_UNIT}")
    return _Scale(*(stated.pop() if stated else _UNITS[""]), any(map(_CLOCK_FORM.search, names.values())))


def _read_times(
    rows: dict[int, dict[str, str]], scale: _Scale, separator: str
) -> tuple[Unit, dict[int, list[float]]]:
    """The unit, and by line the start and the end, as far as it has them."""
    places = [(line, role) for line, row in rows.items() for role in _TIMES if row[role]]
    cells = dict(zip(places, without_thousands([rows[line][role] for line, role in places]), strict=True))
    grouped = _are_grouped(cells, scale, separator)
    times: dict[int, list[float]] = {line: [] for line in rows}
    are_seconds = False
    for (line, role), cell in cells.items():
        time = _parse_time(re.sub("[.,]", "", cell) if grouped else cell, scale, line, role)
        times[line].append(time)
        are_seconds |= ":" in cell or cell.endswith("s") or time % 1 > 0
    return "seconds" if are_seconds else scale.unit, times


def subjects_share_a_file(rows: dict[int, dict[str, str]]) -> bool:
    """Otherwise a subject is a study's participant, who need not be the file's person of that number."""
    pairs = {(row["file"], row["subject"]) for row in rows.values() if row.get("subject")}
    return len(pairs) > len({file for file, _ in pairs})


def plain_name(name: str) -> str:
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).lower())


def _time_unit(name: str, role: str) -> tuple[Unit, float] | None:
    """What a column of this name counts, if it is the `role` "start" or "end"."""
    match = re.fullmatch(
        rf"(frame|time)?(?:{_TIMES[role]})(?:in)?(.*)", plain_name(_CLOCK_FORM.sub("s", name))
    )
    if not match:
        return None
    return next(
        (unit for form, unit in _UNITS.items() if re.fullmatch(form, match[2] or match[1] or "")), None
    )


def named_columns(header: list[str], names: dict[str, str]) -> dict[str, int]:
    """The column of each role that has one. `names` lists each role's plain names, best first."""
    titles = [plain_name(cell) for cell in header]
    columns = {}
    for role, spellings in names.items():
        if found := [titles.index(name) for name in spellings.split() if name in titles]:
            columns[role] = found[0]
    return columns


def find_columns(header: list[str]) -> dict[str, int]:
    columns = named_columns(header, _NAMES)
    for role in _TIMES:
        units = {i: unit for i, cell in enumerate(header) if (unit := _time_unit(cell, role))}
        if units:  # frames are exact, and need no rate
            columns[role] = min(
                units, key=lambda i: (["frames", "unstated", "seconds"].index(units[i][0]), i)
            )
    return columns


def _find_header(
    lines: io.StringIO, columns_of: Callable[[list[str]], dict[str, int]], needed: Sequence[str]
) -> tuple[int, str, list[str], dict[str, int]]:
    """The header's line number, separator and cells, and each role's column."""
    closest = 0, ""
    for number, line in enumerate(itertools.islice(lines, TITLE_LINES), 1):
        for separator in SEPARATORS:
            header = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            columns = columns_of(header)
            if not (absent := [role for role in needed if role not in columns]):
                names = list(map(plain_name, header))
                if twice := [i for i in columns.values() if names.count(names[i]) > 1]:
                    raise ValueError(f"line {number}: two columns are named {header[twice[0]]!r}")
                return number, separator, header, columns
            if len(columns) > max(closest[0], 1):
                closest = len(columns), f"; line {number} has no {' and no '.join(absent)}"
    raise ValueError(f"expected a header with the columns {','.join(needed)}{closest[1]}")


def _read_rows(
    lines: io.StringIO, header_line: int, separator: str, header: list[str], columns: dict[str, int]
) -> dict[int, dict[str, str]]:
    """Each row's cells by their role, by its line."""
    rows = {}
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    line = header_line + 1
    for cells in reader:
        if "".join(cells[len(header) :]).strip():
            raise ValueError(f"line {line} has {len(cells)} columns, but the header names only {len(header)}")
        cells += [""] * (len(header) - len(cells))
        if any("\n" in cells[i].strip() and separator in cells[i] for i in columns.values()):
            raise ValueError(f"line {line} opens a quotation mark that it does not close")
        row = {role: clean_cell(cells[i], f"line {line}") for role, i in columns.items()}
        repeats_header = list(map(plain_name, cells)) == list(map(plain_name, header))
        is_summary = _SUMMARY.fullmatch(cells[0].strip()) and not (row["label"] and row["file"])
        is_comment = cells[0].startswith("#") and not all(row.get(role, row["label"]) for role in _TIMES)
        if any(row.values()) and not (repeats_header or is_summary or is_comment):
            rows[line] = row
        line = header_line + reader.line_num + 1
    return rows


def clean_cell(cell: str, place: str) -> str:
    """With single spaces, and none at its ends."""
    cell = " ".join(cell.replace("\u200b", "").split())
    if _CONTROL.search(cell):
        raise ValueError(f"{place}: {cell[:_LONGEST_CELL]!r} holds a control character")
    return cell


def _are_grouped(cells: dict[tuple[int, str], str], scale: _Scale, separator: str) -> bool:
    """Whether the mark in 1,250 or 1.250 divides thousands, in a table that has no other marks."""
    marked = {place: cell for place, cell in cells.items() if not cell.isdecimal()}
    if not marked or not all(map(GROUPED.fullmatch, marked.values())):
        return False
    if scale.unit == "frames" or scale.divisor > 1:
        return True
    (line, role), cell = next(iter(marked.items()))
    many_whole = len(cells) - len(marked) >= _MANY_WHOLE * len(cells)
    if scale.unit == "unstated" and many_whole:
        return True
    if (separator == "," and "." in cell) or (scale.unit == "seconds" and not many_whole):
        return False
    if scale.unit == "seconds":
        whole = re.sub("[.,]", "", cell)
        raise ValueError(f"line {line}: the mark in {role} {cell!r} is unclear; write {whole} or {cell}0")
    raise ValueError(f"line {line}: {role} {cell!r} could be frames or seconds; {NAME_THE_UNIT}")


def parse_seconds(cell: str, line: int, role: str) -> float:
    """A time in a format that always counts seconds. `line` and `role` place it in an error."""
    return _parse_time(cell, _Scale("seconds", 1, False), line, role)


def _parse_time(cell: str, scale: _Scale, line: int, role: str) -> float:
    """In frames or seconds. A cell that shows its own unit, as 1:05 and 65s do, overrules the header's."""
    text, (unit, divisor, on_clock) = cell.replace(",", "."), scale
    if unit != "frames":
        if text.endswith("s"):
            text, divisor, on_clock = text[:-1], 1, False
        if clock := _CLOCK.fullmatch(text):
            return 3600 * float(clock[1] or 0) + 60 * float(clock[2]) + float(clock[3])
    place = f"line {line}: {role} is {cell[:_LONGEST_CELL]!r}"
    if on_clock and text.strip("0."):  # 1.30 could be 1.3 s or 90 s
        raise ValueError(f"{place}, but its column asks for a time such as 1:05")
    if not _NUMBER.fullmatch(text) or len(text) > _LONGEST_CELL or (unit == "frames" and float(text) % 1):
        expected = {"frames": "a frame number", "seconds": "a time"}.get(unit, "a frame number or a time")
        raise ValueError(f"{place}, which is not {expected} from 0 on")
    return float(text) / divisor


def person_id(cell: str) -> str:
    """Empty for everyone, for which BORIS has a word of its own."""
    return re.sub(r"^(\d+)[.,]0+$", r"\1", cell).removeprefix("No focal subject")


def _annotation(line: int, row: dict[str, str], times: list[float], person: str, unit: Unit) -> Annotation:
    person = person_id(person)
    if not row["file"]:
        raise ValueError(f"line {line} names no file; each row needs its own")
    if not times and not row["label"]:
        return Annotation(line, row["file"], None, None, "", person, unit)
    if absent := [role for role in ("start", "end", "label") if not row[role]]:
        raise ValueError(f"line {line} has no {absent[0]}")
    start, end = times
    if end <= start:
        raise ValueError(
            f"line {line}: end {row['end']} is not after start {row['start']}; "
            "the end is the first frame after the action"
        )
    return Annotation(line, row["file"], start, end, row["label"], person, unit)
