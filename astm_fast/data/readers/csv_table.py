"""The rows of a CSV file below its header, and their cells as text or as numbers."""

import csv
import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import groupby, islice
from typing import Any, TextIO

import numpy as np

from astm_fast.data.clip import HOW_TO_CONVERT
from astm_fast.data.limits import MAX_FRAMES, MAX_VALUES, check_count
from astm_fast.data.readers.csv_header import Header

_BLANKS = {"", "na", "n/a", "#n/a", "<na>", "null", "none", "nan"}
# By decimal mark: a number, perhaps with the other mark or a space between its thousands.
_NUMBERS = {
    mark: re.compile(rf"[-+]?(?:[1-9]\d{{0,2}}(?:[{other}' ]\d{{3}})+|\d*)(?:[{mark}]\d*)?(?:[eE][-+]?\d+)?")
    for mark, other in (".,", ",.")
}
_SUMMARY = re.compile(r"(?i)((grand |sub)?totals?|sum|mean|average|avg|median|min|max|std|count)\W*")
# A row is kept as one text with this between its cells, in a tenth of the memory that a list takes.
_JOIN = "\0"
# How much is converted or read at once, only to bound the memory.
_CHUNK_CELLS, _CHUNK_CHARACTERS = 1 << 18, 1 << 20

# Opens the text from its start, with line ends as they are.
Opener = Callable[[], TextIO]


class Table:
    """The rows below the header, each padded to the header's width."""

    def __init__(self, open_file: Opener, header: Header) -> None:
        self.header, self.separator = header, header.separator
        self._columns = [column for joint in header.coordinates for column in joint if column >= 0]
        self._open = open_file
        self._check_size()
        self._rows: list[str] = []
        self.lines: list[int] = []
        for line, row in self._read():
            self._rows.append(_JOIN.join(row))
            self.lines.append(line)
            if self._rows[-1].count(_JOIN) >= len(row):
                raise ValueError(f"line {line} is not UTF-8 text; save the file as UTF-8")
        while self._rows and (not self._rows[-1].strip(_JOIN + " \t") or self._ends_with_summary()):
            self._rows.pop()
            self.lines.pop()
        if not self._rows:
            raise ValueError("there are no rows below the header")

    def __len__(self) -> int:
        return len(self._rows)

    def _read(self) -> Iterator[tuple[int, list[str]]]:
        first, width, columns = self.header.line, len(self.header.names), self._columns
        with self._open() as file:
            reader = csv.reader(islice(file, first, None), delimiter=self.separator, skipinitialspace=True)
            for row in reader:
                line = first + reader.line_num
                # Where rows hold nothing but coordinates, a row of empty cells is a frame with nobody.
                if not "".join(row).strip() and not len(row) >= width == len(columns):
                    continue
                if len(row) > width and "".join(row[width:]).strip():
                    raise ValueError(f"line {line} has {len(row)} columns, but the header names only {width}")
                if len(row) < width:
                    given = [row[i] for i in columns if i < len(row)]
                    may_end = self.header.short_rows and not len(given) % len(self.header.coordinates[0])
                    if len(given) < len(columns) and "".join(given).strip(" 0.") and not may_end:
                        raise ValueError(
                            f"line {line} stops after {len(row)} of the header's {width} columns"
                        )
                    row += [""] * (width - len(row))
                if line > first + 1 or not first or not all(_is_unit(row[i]) for i in columns):
                    yield line, row

    def _check_size(self) -> None:
        """Refuse a file that is past the limits before any of it is kept."""
        with self._open() as file:
            chunks = iter(partial(file.read, _CHUNK_CHARACTERS), "")
            lines = sum(max(chunk.count("\n"), chunk.count("\r")) for chunk in chunks)
        check_count((lines - self.header.line) * len(self._columns), MAX_VALUES, "values in one clip")
        if lines > MAX_FRAMES:
            column = self.header.roles.get("frame", self.header.roles.get("time"))
            frames = groupby(line if column is None else row[column] for line, row in self._read())
            check_count(sum(1 for _ in frames), MAX_FRAMES, "frames")

    def _ends_with_summary(self) -> bool:
        """A footer, or a row of totals or means. A class or a person of such a name has other rows too."""
        row = [cell.strip() for cell in self._rows[-1].split(_JOIN)]
        if not any(row[1:]) and not re.search(r"\d", row[0]):
            return True
        columns = {0, *(self.header.roles.get(role, 0) for role in ("frame", "time"))}
        named = (i for i in columns if _SUMMARY.fullmatch(row[i]))
        return len(self) > 1 and any(self.cells(i).count(row[i]) == 1 for i in named)

    def cells(self, column: int) -> list[str]:
        return [row.split(_JOIN, column + 1)[column].strip() for row in self._rows]

    def text(self, role: str) -> list[str] | None:
        return self.cells(self.header.roles[role]) if role in self.header.roles else None

    def numbers(self, wanted: Sequence[Any]) -> np.ndarray:
        """The `wanted` columns, of any shape, as (rows, *shape). An empty cell and column -1 are NaN."""
        places = np.array(wanted)
        columns = places[places >= 0].tolist()
        step = _CHUNK_CELLS // len(columns) + 1
        try:
            chunks = (self._cells(columns, self._rows[at : at + step]) for at in range(0, len(self), step))
            values = np.concatenate([np.array(cells, np.float64) for cells in chunks])
        except ValueError:
            values = self._written_numbers(self._cells(columns, self._rows), columns)
        table = np.full((len(self), *places.shape), np.nan)
        table[:, places >= 0] = values.reshape(len(self), -1)
        return table

    @staticmethod
    def _cells(columns: list[int], rows: list[str]) -> list[str]:
        last = max(columns)
        split = (row.split(_JOIN, last + 1) for row in rows)
        return [row[column] or "nan" for row in split for column in columns]

    def fault(self, row: int, cause: str) -> ValueError:
        return ValueError(f"line {self.lines[row]}: {cause}")

    def _written_numbers(self, cells: list[str], columns: list[int]) -> np.ndarray:
        """Numbers as spreadsheets write them. The decimal mark is the one that suits most cells."""

        def fault(i: int, cause: str) -> ValueError:
            row, column = divmod(i, len(columns))
            return self.fault(row, f"{self.header.names[columns[column]]} is {cells[i][:40]!r}, {cause}")

        plain = (unicodedata.normalize("NFKC", cell).replace("\N{MINUS SIGN}", "-").strip() for cell in cells)
        filled = {i: cell for i, cell in enumerate(plain) if cell.lower() not in _BLANKS and cell != "-"}
        misfits = {
            mark: [i for i, cell in filled.items() if not number.fullmatch(cell)]
            for mark, number in _NUMBERS.items()
        }
        if (nested := next((i for i, cell in filled.items() if cell[0] in "[({"), None)) is not None:
            raise fault(nested, f"where each number needs a column of its own.{HOW_TO_CONVERT}")
        commas = [i for i, cell in filled.items() if "," in cell]
        mark = min(",." if commas else ".", key=lambda mark: len(misfits[mark]))
        if misfits[mark]:
            raise fault(
                misfits[mark][0],
                "which is not a number as the others are written" if commas else "which is not a number",
            )
        # Between semicolons, a comma in every number marks decimals.
        all_decimals = self.separator == ";" and len(commas) == len(filled)
        if commas and not misfits["."] and mark == "," and not all_decimals:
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
