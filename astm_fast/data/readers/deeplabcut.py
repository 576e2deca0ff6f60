"""DeepLabCut's CSV files, whose header has the rows scorer, perhaps individuals, bodyparts and coords."""

import csv
import re
from collections.abc import Sequence

from astm_fast.data.readers.csv_header import Header

_CHANNELS = ("x", "y", "z", "likelihood")
# In a project with several animals, points of the scene are kept as this individual.
_SCENE = "single"
# The folder of the scattered pictures that a project is trained on.
LABELLED = "labeled-data"
NOT_A_VIDEO = (
    "it holds the pictures that were labelled to train DeepLabCut, and not a video's frames; "
    "give the file that analyze_videos writes"
)


def find_header(lines: Sequence[str]) -> Header | None:
    """The header, if these are the first lines of such a file."""
    for start, line in enumerate(lines):
        if match := re.match(r'(?i)\s*"?(?:scorer|individuals|bodyparts)"?\s*([,;\t|])', line):
            levels = {}
            for end, row in enumerate(csv.reader(lines[start : start + 4], delimiter=match[1]), start + 1):
                levels["".join(row[:1]).strip().lower()] = [cell.strip() for cell in row]
                if {"bodyparts", "coords"} <= levels.keys():
                    if "".join(lines[end:]).lstrip('" \r\n').startswith(LABELLED):
                        raise ValueError(NOT_A_VIDEO)
                    return parse_levels(end, match[1], levels)
    return None


def parse_levels(line: int, separator: str, levels: dict[str, list[str]]) -> Header:
    """The header that ends on `line`, from each level's cell in each column."""
    individuals = levels.get("individuals") or [""] * len(levels["coords"])
    names = list(zip(individuals, levels["bodyparts"], map(str.lower, levels["coords"]), strict=False))
    column: dict[tuple[str, str, str], int] = {}
    for i, name in enumerate(names):
        if name[2] in _CHANNELS and column.setdefault(name, i) != i:
            raise ValueError(f"two columns are {name[1]} {name[2]}; animals need a row headed `individuals`")
    kept = [name for name in column if name[0] != _SCENE] or list(column)
    animals, joints, used = (list(dict.fromkeys(name[level] for name in kept)) for level in range(3))
    if not {"x", "y"} <= set(used):
        raise ValueError("the `coords` row names no x and y")
    used.sort(key=_CHANNELS.index)
    try:
        coordinates = [[column[animal, joint, key] for key in used] for animal in animals for joint in joints]
    except KeyError as error:
        raise ValueError(f"there is no column for {' '.join(error.args[0]).strip()}") from None
    # Analysed videos have the frame's number first, and analysed folders of images the image's name.
    roles = {"frame": min(column.values()) - 1}
    titles = [f"{joint} {channel}" for _, joint, channel in names]
    scored = "likelihood" in used
    return Header(
        line, separator, titles, coordinates, scored=scored, joints=joints, people=animals, roles=roles
    )
