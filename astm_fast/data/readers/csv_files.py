"""CSV files: wide, with a row for each pose, and long, with a row for each joint. SLEAP's are either."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from astm_fast.data.classes import class_key
from astm_fast.data.clip import NobodyError
from astm_fast.data.limits import MAX_JOINTS, MAX_VALUES, check_count
from astm_fast.data.readers import deeplabcut, mediapipe, simba
from astm_fast.data.readers.csv_header import Header, find_header
from astm_fast.data.readers.csv_table import Opener, Table
from astm_fast.data.readers.errors import naming
from astm_fast.data.readers.frame_folders import refuse_several_videos
from astm_fast.data.readers.keys import JOINT_NUMBER, as_id, is_usual, stated_time_unit
from astm_fast.data.readers.raw_clip import RawClip, Rows, drop_absent, scatter_joints, trust_unrated
from astm_fast.layouts import joint_key

# The header is looked for in this many lines; a judgement. Qualisys writes 11 above it.
_TITLE_LINES = 50


def _any_header(lines: Sequence[str]) -> Header:
    return deeplabcut.find_header(lines) or simba.find_header(lines) or find_header(lines)


def read_csv(path: Path, header_in: Callable[[Sequence[str]], Header] = _any_header) -> RawClip:
    """A table. `header_in` finds the meaning of its columns in its first lines."""
    return _read_table(partial(open, path, encoding="utf-8-sig", newline=""), header_in)


def read_records(records: list[dict[str, Any]]) -> RawClip:
    """A table as pandas writes it in JSON, with an object for each row."""
    text = io.StringIO(newline="")
    writer = csv.DictWriter(text, list(dict.fromkeys(key for record in records for key in record)))
    writer.writeheader()
    writer.writerows(records)
    with naming("as a table"):
        return _read_table(partial(io.StringIO, text.getvalue(), newline=""), _any_header)


def _read_table(open_file: Opener, header_in: Callable[[Sequence[str]], Header]) -> RawClip:
    with open_file() as file:
        header = header_in(list(islice(file, _TITLE_LINES)))
    table = Table(open_file, header)
    raw = _read_points(table)
    rows = _read_rows(table)
    refuse_several_videos(table.text("video"), rows)
    if "joint" in header.roles:
        raw = _gather_joints(table, raw, rows)
    elif header.people:
        raw.rows = rows.take(np.repeat(rows.entries, len(header.people)).tolist())
        raw.rows.ids = list(header.people) * len(table)
    else:
        raw.rows = rows
    labels = Counter(filter(None, rows.labels or ()))
    raw.label = labels.most_common(1)[0][0] if len(set(map(class_key, labels))) == 1 else None
    rates = table.numbers([header.roles["fps"]]) if "fps" in header.roles else np.zeros(1)
    raw.source_fps = float(rates.max()) if rates.max() > 0 and not np.ptp(rates) else None
    return raw


def _read_points(table: Table) -> RawClip:
    """A pose for each row, without the channels whose columns are empty."""
    header = table.header
    check_count(len(header.coordinates) / max(len(header.people), 1), MAX_JOINTS, "joints")
    values = table.numbers(header.coordinates)
    if header.scored is None:
        return RawClip(values[:, 0])
    if header.presence:
        drop_absent(values, table.numbers(header.presence), header.scored)
    values = values.reshape(len(table) * max(len(header.people), 1), -1, values.shape[-1])
    scored = header.scored
    if scored and np.isnan(values[..., -1]).all():
        values, scored = values[..., :-1], False
    if values.shape[-1] - scored == 3 and np.isnan(values[..., 2]).all():
        values = np.delete(values, 2, axis=-1)
    values = trust_unrated(values) if scored else values
    raw = RawClip(values, scored, header.joints, joint_numbers=header.joint_numbers)
    return _on_mediapipe_layout(raw) if header.has_parts else raw


def _on_mediapipe_layout(raw: RawClip) -> RawClip:
    names = list(raw.joints or ())
    layout = mediapipe.smallest_layout(names)
    points = scatter_joints(raw.points, [layout.joints.index(name) for name in names], layout.num_joints)
    return replace(raw, points=points, joints=layout.joints, layout=layout, partial=True)


def _read_rows(table: Table) -> Rows:
    roles, names = table.header.roles, table.header.names
    rows = Rows(np.arange(len(table)), labels=table.text("label"), lines=table.lines)
    if "time" in roles:
        rows.stamps = table.cells(roles["time"])
        rows.time_unit = stated_time_unit(table.header.full_names[roles["time"]], rows.stamps[0])
    if cells := table.text("frame"):
        if all(re.search("[a-df-z]", cell, re.IGNORECASE) for cell in cells):  # the names of images
            rows.stamps, rows.time_unit = cells, None
        else:
            rows.numbers = table.numbers([roles["frame"]])[:, 0]
            if not np.isfinite(rows.numbers).all():
                raise table.fault(int(np.isfinite(rows.numbers).argmin()), "the frame number is missing")
    if cells := table.text("person"):
        id_of = {cell: as_id(cell) for cell in set(cells)}
        rows.ids = [id_of[cell] for cell in cells]
    several = len(set(rows.ids or ()) - {""}) > 1
    if several and not is_usual("person", names[roles["person"]]):
        # A column such as `id` or `subject_id` may as well number clips that follow each other.
        several = False
        numbers = np.zeros(1) if rows.numbers is None else rows.numbers
        if np.count_nonzero(np.diff(numbers)) >= len(set(numbers.tolist())):
            rows.ids = None
    if (several or "joint" in roles) and rows.numbers is None and rows.stamps is None:
        raise ValueError("no Frame column says which rows belong together; give that column the name `frame`")
    return rows


def _gather_joints(table: Table, raw: RawClip, rows: Rows) -> RawClip:
    """A long file's rows as poses."""
    values, cells = raw.points[:, 0], table.text("joint") or []
    has_place = (~np.isnan(values[:, 0])).tolist()
    used = [row for row, cell in enumerate(cells) if cell or has_place[row]]
    if not used:
        raise NobodyError
    parts = _parts(table, used)
    joints = _joints(table, cells, used, parts)
    ids = _owners(table, rows, used, bool(parts)) or [""] * len(cells)
    varies = rows.numbers is not None and (np.ptp(rows.numbers) > 0 or not rows.stamps)
    frames: Any = rows.numbers.tolist() if rows.numbers is not None and varies else rows.stamps

    first_rows: dict[tuple[Any, str], int] = {}
    for row, key in enumerate(zip(frames, ids, strict=True)):
        first_rows.setdefault(key, row)
    pose_of = {key: i for i, key in enumerate(first_rows)}
    distinct = list(dict.fromkeys(joints))
    numbered = isinstance(distinct[0], int)
    index_of = {joint: i for i, joint in enumerate(sorted(distinct) if numbered else distinct)}
    check_count(len(index_of), MAX_JOINTS, "joints")
    check_count(len(pose_of) * len(index_of) * values.shape[-1], MAX_VALUES, "values in one clip")
    row_at = np.full((len(pose_of), len(index_of)), -1)
    for row, joint in zip(used, joints, strict=True):
        place = pose_of[frames[row], ids[row]], index_of[joint]
        if row_at[place] >= 0:
            hint = "" if len(set(ids)) > 1 else "; several people need a `person` column"
            raise table.fault(row, f"repeats the frame and joint of line {table.lines[row_at[place]]}{hint}")
        row_at[place] = row
    poses = np.where(row_at[..., None] >= 0, values[row_at], np.nan)
    gathered = replace(rows, ids=ids, lines=None, merged=True).take(list(first_rows.values()))
    raw = RawClip(poses, raw.scored, rows=gathered, partial=True)
    if numbered:
        return replace(raw, joint_numbers=list(index_of))
    raw.joints = list(index_of)
    return _on_mediapipe_layout(raw) if parts else raw


def _owners(table: Table, rows: Rows, used: list[int], has_parts: bool) -> Sequence[str] | None:
    """Whose joint each row of a long file is, if a column says so."""
    ids, cells = rows.ids, table.text("joint") or []
    name = table.header.names[table.header.roles["person"]] if ids else ""
    if ids and not is_usual("person", name):
        # An `id` that never comes with two joints numbers the joints, or the rows.
        pairs = {(ids[row], cells[row]) for row in used}
        ids = None if len(pairs) == len({person for person, _ in pairs}) > 1 else ids
    if has_parts:
        return None if "hand" in name.lower() else ids
    return ids if any(ids or ()) else table.text("part")  # such as `hand`, numbered 0 and 1


def _parts(table: Table, used: list[int]) -> list[str] | None:
    """MediaPipe's part of each used row, if a column such as `hand` or `type` names it."""
    cells = table.text("part")
    if not cells:
        return None
    part_of = {cell: mediapipe.part_of(cell) or "" for cell in {cells[row] for row in used}}
    if not set(part_of.values()) - {"", "pose"}:
        return None
    if (row := next((row for row in used if not part_of[cells[row]]), None)) is not None:
        raise table.fault(row, f"{cells[row][:40]!r} is none of pose, face, left and right")
    return [part_of[cells[row]] for row in used]


def _joints(table: Table, cells: list[str], used: list[int], parts: list[str] | None) -> list[Any]:
    """The number or the name of each used row's joint."""
    matches = {cell: JOINT_NUMBER.fullmatch(cell) for cell in {cells[row] for row in used}}
    numbers = {cell: int(match[1]) for cell, match in matches.items() if match}
    unclear = (row for row in used if cells[row] not in numbers and (numbers or not cells[row]))
    if (row := next(unclear, None)) is not None:
        raise table.fault(row, f"cannot tell which joint {cells[row][:40]!r} is")
    if not parts:
        return [numbers[cells[row]] if numbers else joint_key(cells[row]) for row in used]
    pairs = [(part, cells[row]) for part, row in zip(parts, used, strict=True)]
    name_of = {(part, cell): mediapipe.joint_name(part, numbers.get(cell, cell)) for part, cell in set(pairs)}
    return [name_of[pair] for pair in pairs]
