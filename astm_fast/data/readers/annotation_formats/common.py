"""What the formats of annotations share: the start of a file, and what a reader may ask of its caller."""

import csv
import re
from collections.abc import Callable, Collection
from functools import cached_property, lru_cache
from pathlib import Path
from typing import NamedTuple

from astm_fast.data.limits import MAX_FILE_BYTES
from astm_fast.data.readers.annotations import SEPARATORS, TITLE_LINES, find_columns, plain_name

# A sign is sought in so many bytes. It is a judgement, with room for SimBA's hundreds of columns.
_HEAD_BYTES = 1 << 16
# So many columns that are named 0, 1, 2 and so on hold an array, as they do for the reader of clips.
_FEWEST_NUMBERED_COLUMNS = 8
_WORD = re.compile(r"[^\W\d_eE]")


class Context(NamedTuple):
    """`tier` is the user's choice. `seconds_of(name, fps)` is a recording's length, at its rate or `fps`."""

    tier: str | None
    seconds_of: Callable[[str, float | None], float]

    def choose_tier(self, tiers: Collection[str], used: Collection[str]) -> str | None:
        """The one of a file's `tiers` that holds the actions. Those in `used` are not empty."""
        names = ", ".join(map(repr, used or tiers))
        if self.tier is None and len(used) > 1:
            raise ValueError(f"it has several tiers ({names}); name the one with the actions with --tier")
        if self.tier is not None and self.tier not in tiers:
            raise ValueError(f"it has no tier {self.tier!r}, only {names}")
        return self.tier or next(iter(used), None)


class Titles(NamedTuple):
    """A line, if it were a table's header: its plain names, the roles among them, and if a clip has it."""

    names: frozenset[str]
    roles: frozenset[str]
    has_coordinates: bool


class Head:
    """The start of a file. `vouched` says that the user has named it as annotations."""

    def __init__(self, path: Path, vouched: bool = False) -> None:
        self.path, self.vouched = path, vouched
        with path.open("rb") as file:
            self.text = file.read(_HEAD_BYTES).decode("utf-8-sig", "replace")
            self._is_whole = not file.read(1)

    def holds(self, *signs: str) -> bool:
        """In a named file they are sought to its end, since much may come before the first action."""
        if not self.vouched or self.path.stat().st_size > MAX_FILE_BYTES:
            return all(sign in self.text for sign in signs)
        content = self.path.read_bytes()
        return all(sign.encode() in content for sign in signs)

    @cached_property
    def lines(self) -> list[str]:
        """The first whole lines that are not empty."""
        lines = self.text.splitlines()[: None if self._is_whole else -1]
        return [line for line in lines[:TITLE_LINES] if line.strip(f"{SEPARATORS} ")]

    @cached_property
    def titles(self) -> list[Titles]:
        """The lines that could be a header, up to the first that names coordinates."""
        found = []
        for line in filter(_WORD.search, self.lines):
            found.append(_titles(line))
            if found[-1].has_coordinates:
                break
        return found


def separator_of(line: str) -> str:
    return max(SEPARATORS, key=line.count)


def cells_of(line: str, separator: str | None = None) -> list[str]:
    row = next(csv.reader([line.replace("\0", "")], delimiter=separator or separator_of(line)), [])
    return [cell.strip() for cell in row]


@lru_cache(maxsize=64)  # the clips of a data set share their header
def _titles(line: str) -> Titles:
    cells = cells_of(line)
    names = frozenset(map(plain_name, cells))
    twins = (f"{before}y{after}" for name in names for before, x, after in _around_x(name) if x)
    is_array = names.issuperset(map(str, range(_FEWEST_NUMBERED_COLUMNS)))
    return Titles(names, frozenset(find_columns(cells)), is_array or not names.isdisjoint(twins))


def _around_x(name: str) -> tuple[tuple[str, str, str], ...]:
    return name.partition("x"), name.rpartition("x")
