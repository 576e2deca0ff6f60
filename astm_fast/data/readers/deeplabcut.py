"""DeepLabCut's CSV files, whose header has the rows scorer, perhaps individuals, bodyparts and coords."""

import csv
import re
from collections.abc import Sequence

import numpy as np

from astm_fast.data.readers.csv_table import Table
from astm_fast.data.readers.frame_folders import refuse_several_videos
from astm_fast.data.readers.raw_clip import RawClip, Rows, trust_unrated

_CHANNELS = ("x", "y", "z", "likelihood")
# In a project with several animals, points of the scene are kept as this individual.
_SCENE = "single"
# The folder of the scattered pictures that a project is trained on.
_LABELLED = "labeled-data"


def find_header(lines: Sequence[str]) -> tuple[int, str, dict[str, list[str]]] | None:
    """The header's last line from 1, the separator, and its rows by name, if this is such a file."""
    for start, line in enumerate(lines):
        if match := re.match(r'(?i)\s*"?(?:scorer|individuals|bodyparts)"?\s*([,;\t|])', line):
            header = {}
            for end, row in enumerate(csv.reader(lines[start : start + 4], delimiter=match[1]), start + 1):
                header["".join(row[:1]).strip().lower()] = [cell.strip() for cell in row]
                if {"bodyparts", "coords"} <= header.keys():
                    return end, match[1], header
    return None


def read_table(table: Table, header: dict[str, list[str]]) -> RawClip:
    if table.cells(0)[0].startswith(_LABELLED):
        raise ValueError(
            "it holds the pictures that were labelled to train DeepLabCut, and not a video's frames; "
            "give the file that analyze_videos writes with save_as_csv=True"
        )
    individuals = header.get("individuals") or [""] * len(header["coords"])
    columns: dict[str, dict[str, dict[str, int]]] = {}
    for i, (animal, joint, channel) in enumerate(
        zip(individuals, header["bodyparts"], header["coords"], strict=False)
    ):
        if channel.lower() in _CHANNELS:
            own = columns.setdefault(animal, {}).setdefault(joint, {})
            if own.setdefault(channel.lower(), i) != i:
                raise ValueError(
                    f"two columns are {joint} {channel}; animals need a row headed `individuals`"
                )
    if len(columns) > 1:
        columns.pop(_SCENE, None)
    joints = list(next(iter(columns.values()), {}))
    used = {channel for animal in columns.values() for joint in animal.values() for channel in joint}
    channels = [channel for channel in _CHANNELS if channel in used]
    try:
        order = [
            animal[joint][channel] for animal in columns.values() for joint in joints for channel in channels
        ]
    except KeyError as error:
        raise ValueError(f"not every individual and body part has a column for {error}") from None
    if not {"x", "y"} <= used:
        raise ValueError("the `coords` row names no x and y")
    poses = table.numbers(order).reshape(-1, len(joints), len(channels))
    scored = "likelihood" in used

    row_of = np.repeat(np.arange(len(table)), len(columns))
    rows = Rows(row_of, ids=list(columns) * len(table))
    # Analysed videos have the frame's number first, and analysed folders of images the image's name.
    names = table.cells(min(order) - 1) if min(order) else []
    if names and all(name.isdecimal() for name in names):
        rows.numbers = table.numbers([min(order) - 1])[row_of, 0]
    elif names:
        rows.stamps = [names[row] for row in row_of]
    refuse_several_videos(None, rows)
    return RawClip(trust_unrated(poses) if scored else poses, scored, joints, rows=rows)
