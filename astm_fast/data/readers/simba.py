"""SimBA's CSV files: an unnamed index, x, y and p for each body part, then features and behaviours."""

import re
from collections.abc import Sequence

from astm_fast.data.readers.csv_header import Header

_SEPARATORS = (",", ";", "\t")
_ANIMALS_PART = re.compile(r"(.+)_(\d)")


def body_parts(names: Sequence[str]) -> list[str]:
    """The body parts that a header starts with, if it is laid out as SimBA's."""
    parts: list[str] = []
    for x, y, p in zip(names[1::3], names[2::3], names[3::3], strict=False):
        part = x[:-2]
        if names[0] or [x.lower(), y.lower(), p.lower()] != [f"{part.lower()}_{axis}" for axis in "xyp"]:
            break
        parts.append(part)
    return parts


def find_header(lines: Sequence[str]) -> Header | None:
    """The header, if it has the same parts for each of several animals. One animal is an ordinary table."""
    for number, line in enumerate(lines, 1):
        if line.startswith(_SEPARATORS) and "_p" in line.lower():
            return _parse_header(number, line[0], [name.strip('" \r\n') for name in line.split(line[0])])
    return None


def _parse_header(line: int, separator: str, names: list[str]) -> Header | None:
    animals: dict[str, list[str]] = {}
    parts = body_parts(names)
    for part in parts:
        if not (match := _ANIMALS_PART.fullmatch(part)):
            return None
        animals.setdefault(match[2], []).append(match[1])
    joints = next(iter(animals.values()), [])
    in_turn = [f"{joint}_{animal}" for animal in animals for joint in joints]
    if len(animals) < 2 or len(joints) < 2 or parts != in_turn:
        return None
    coordinates = [[3 * i + 1, 3 * i + 2, 3 * i + 3] for i in range(len(parts))]
    return Header(line, separator, names, coordinates, scored=True, joints=joints, people=list(animals))
