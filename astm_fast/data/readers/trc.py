"""TRC files, as OpenSim, OpenCap, Pose2Sim and Cortex write them: a table under a header of five lines."""

import csv
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

from astm_fast.data.readers.csv_files import read_csv
from astm_fast.data.readers.csv_header import Header
from astm_fast.data.readers.markers import group_markers
from astm_fast.data.readers.raw_clip import RawClip

_LEADING = ("Frame#", "Time (s)")


def read_trc(path: Path) -> RawClip:
    """The rows give the frames and their times. The header's counts are often wrong, and are not used."""
    return replace(read_csv(path, _find_header), partial=True, markers=True)


def _find_header(lines: Sequence[str]) -> Header:
    filled = [(number, line) for number, line in enumerate(lines, 1) if re.search(r"\w", line)]
    for (_, line), (number, below) in pairwise(filled):
        if match := re.match(r'(?i)\s*"?Frame ?#"? *([\t,;| ]) *"?Time', line):
            titles, axes = (
                [cell.strip() for cell in next(csv.reader([text], delimiter=match[1], skipinitialspace=True))]
                for text in (line, below)
            )
            return _parse_header(number, match[1], list(filter(None, titles[2:])), list(filter(None, axes)))
    raise ValueError("not a TRC file: no line starts with Frame# and Time, and names the markers")


def _parse_header(line: int, separator: str, labels: list[str], axes: list[str]) -> Header:
    """Markers that have columns and no label come last."""
    count = len(axes) // 3
    if [axis[0].upper() for axis in axes] != list("XYZ") * count or count < len(labels):
        raise ValueError(f"line {line} should have an X, a Y and a Z for each of the {len(labels)} markers")
    markers = group_markers(labels)
    names = [*_LEADING, *(f"{label} {axis}" for label in labels for axis in "XYZ"), *axes[3 * len(labels) :]]
    coordinates = [
        [len(_LEADING) + 3 * index + axis if index >= 0 else -1 for axis in range(3)]
        for indices in markers.indices
        for index in indices
    ]
    return Header(
        line,
        separator,
        names,
        coordinates,
        scored=False,
        joints=markers.names,
        people=markers.subjects if len(markers.subjects) > 1 else (),
        roles={"frame": 0, "time": 1},
        full_names=names,
        short_rows=separator != " ",
    )
