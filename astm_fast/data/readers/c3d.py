"""C3D files, which every optical motion-capture system writes. ezc3d decodes them."""

import math
import re
import struct
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import numpy as np

from astm_fast.data.clip import check_points_shape
from astm_fast.data.limits import MAX_VALUES, check_count
from astm_fast.data.readers.extra import require
from astm_fast.data.readers.markers import group_markers
from astm_fast.data.readers.raw_clip import RawClip

_BLOCK_BYTES, _SIGNATURE = 512, 0x50
# The format's own limits.
_MOST_PARAMETER_BYTES, _MOST_AXES = 255 * _BLOCK_BYTES, 7
_MOST_HEADER_FRAMES = 0xFFFF
# By the file's processor (Intel, DEC, MIPS): the order of bytes, and the byte with the sign of the scale.
_PROCESSORS = {84: ("<", 15), 85: ("<", 13), 86: (">", 12)}
# These parameters list the points that are a model's results, and no places.
_OTHER_QUANTITIES = re.compile(r"(ANGLES|FORCES|MOMENTS|POWERS|REACTIONS|SCALARS)\d*")


def read_c3d(path: Path) -> RawClip:
    held = _check_header(path)
    ezc3d = require("ezc3d", "C3D files")
    try:
        content = ezc3d.c3d(str(path))
    except (OSError, RuntimeError, ValueError, LookupError, MemoryError) as error:
        raise ValueError(f"the file is damaged ({error})") from None
    places = content["data"]["points"][:3].T  # (frames, points, 3), with NaN where a residual is negative
    # Rotations are stored after the frames, so with them the file's size tells nothing.
    if held > max(len(places), _MOST_HEADER_FRAMES) and not content["data"]["rotations"].size:
        raise ValueError(
            f"it holds {held:,} frames or more, of which only {len(places):,} can be read; "
            f"export it as TRC, or in parts of up to {_MOST_HEADER_FRAMES:,} frames"
        )
    markers = group_markers(_marker_labels(content["parameters"]["POINT"])[: places.shape[1]])
    indices = np.array(markers.indices)
    check_points_shape((len(indices), len(places), len(markers.names), 3))
    points = np.where(indices[..., None] >= 0, places[:, indices], np.nan).swapaxes(0, 1)

    header = content["header"]["points"]
    elapsed = header["first_frame"] + np.arange(len(places))  # ezc3d counts from 0, and the file from 1
    facts: dict[str, Any] = {"frame_numbers": elapsed + 1}
    if 0 < (rate := round(float(header["frame_rate"]), 3)) < np.inf:
        facts |= {"fps": rate, "times": elapsed / rate}
    if len(indices) > 1:
        facts["person_ids"] = np.array(markers.subjects, object)[:, None].repeat(len(places), axis=1)
    return RawClip(points, False, markers.names, partial=True, markers=True, facts=facts)


def _check_header(path: Path) -> int:
    """ezc3d believes the header, so see first that the file holds what it claims.

    Returns how many frames it holds before its last block, which may be padding.
    """
    with path.open("rb") as file:
        header = file.read(_BLOCK_BYTES)
        file.seek(max(header[0] - 1, 0) * _BLOCK_BYTES)
        parameters = file.read(_MOST_PARAMETER_BYTES)
    processor = int.from_bytes(parameters[3:4], "little")
    if len(header) < _BLOCK_BYTES or header[1] != _SIGNATURE or processor not in _PROCESSORS:
        raise ValueError("not a C3D file: it does not start as one")
    order, sign = _PROCESSORS[processor]
    points, analog, first, last, data_block = struct.unpack_from(f"{order}4H6xH", header, 2)
    value_bytes = 4 if header[sign] & 0x80 else 2  # a negative scale means floats
    held = (path.stat().st_size - (data_block - 1) * _BLOCK_BYTES) // value_bytes
    check_count(held, MAX_VALUES, "values in one clip")
    frames = last - first + 1
    if held < max(frames, 0) * (4 * points + analog):
        raise ValueError(f"it claims {frames:,} frames of {points} points, but is cut short")
    try:
        _check_parameters(parameters, order)
    except struct.error:
        raise ValueError("its parameters are damaged or cut short") from None
    return int(held - _BLOCK_BYTES // value_bytes) // max(4 * points + analog, 1)


def _check_parameters(section: bytes, order: str) -> None:
    """Each record says where the next starts. ezc3d crashes on one that does not end before that."""
    start = 4
    while length := abs(struct.unpack_from("b", section, start)[0]):
        link = start + 2 + length
        group, step = struct.unpack_from(f"{order}b{length}xH", section, start + 1)
        end, possible = link + 2, True
        if group > 0:  # a parameter's value; otherwise the record only names a group
            kind, axes = struct.unpack_from("bB", section, end)
            shape = struct.unpack_from(f"{axes}B", section, end + 2)
            possible = axes <= _MOST_AXES and math.prod(filter(None, shape)) <= len(section)
            end += 2 + axes + abs(kind) * math.prod(shape)
        limit = min(link + step, len(section)) if step else len(section)
        if not possible or end >= limit or end + section[end] >= limit:  # a description comes last
            raise ValueError(f"its parameter {section[start + 2 : link][:40].decode('latin1')!r} is damaged")
        if not step:
            return
        start = link + step


def _marker_labels(parameters: Any) -> list[str]:
    """Each point's label, or "" if it is no marker. After 255, the labels go on in LABELS2 and so on."""
    keys = takewhile(parameters.__contains__, (f"LABELS{n if n > 1 else ''}" for n in count(1)))
    labels = [str(label) for key in keys for label in parameters[key]["value"]]
    others = {
        str(label)
        for key in filter(_OTHER_QUANTITIES.fullmatch, parameters)
        for label in parameters[key]["value"]
    }
    return ["" if {label, label.rpartition(":")[2]} & others else label for label in labels]
