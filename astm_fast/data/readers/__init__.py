"""One reader a format. `read_clip` and `as_clip` choose among them."""

import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from astm_fast.data.clip import Clip, Hints, Recording
from astm_fast.data.limits import check_file
from astm_fast.data.readers import arrays, csv_files, json_files, ntu
from astm_fast.data.readers.errors import naming
from astm_fast.layouts import LayoutLike

READERS: dict[str, Callable[[Path, Hints], Recording]] = {
    ".npy": arrays.read_npy,
    ".npz": arrays.read_npz,
    ".csv": csv_files.read_csv,
    ".tsv": csv_files.read_csv,
    ".json": json_files.read_json,
    ".jsonl": json_files.read_json_lines,
    ".skeleton": ntu.read_skeleton,
}


def read_clip(
    path: str | os.PathLike[str],
    layout: LayoutLike | None = None,
    *,
    scored: bool | None = None,
    default_layout: LayoutLike | None = None,
    default_scored: bool | None = None,
) -> Clip:
    """Read one clip from a file, or from a folder of OpenPose's frames.

    `layout` says what the file's joints are. Without it, the format or the joints' names decide, then
    `default_layout` if it fits, then the number of joints; if none does, the clip's layout is None.
    `scored` says whether the third of three channels is a confidence, where the file does not. Without it
    the values decide, and where they could be either, `default_scored` does.
    """
    path = Path(path)
    hints = Hints.of(layout, scored, default_layout, default_scored)
    with naming(path):
        if path.is_file():
            if path.suffix.lower() not in READERS:
                raise ValueError(f"not a clip: clips are {', '.join(READERS)} files, or OpenPose folders")
            check_file(path)
            return READERS[path.suffix.lower()](path, hints).to_clip(path.stem, hints)
        return json_files.read_openpose(path).to_clip(path.name, hints)


def as_clip(
    source: Any,
    layout: LayoutLike | None = None,
    *,
    scored: bool | None = None,
    default_layout: LayoutLike | None = None,
    default_scored: bool | None = None,
) -> Clip:
    """A clip from a path, a `Clip`, or points (T, V, C) or (M, T, V, C), with the options of `read_clip`.

    The points are copied, and zeros, sentinels and zero confidences become NaN. A `Clip` is taken as it
    is, and only gains a layout if it has none.
    """
    if isinstance(source, str | os.PathLike):
        return read_clip(
            source, layout, scored=scored, default_layout=default_layout, default_scored=default_scored
        )
    hints = Hints.of(layout, scored, default_layout, default_scored)
    if not isinstance(source, Clip):
        return Recording(arrays.as_points(source)).to_clip("", hints)
    if source.layout is not None:
        return source
    recording = Recording(arrays.as_points(source.points), source.scored)
    laid_out = recording.to_clip(source.name, hints)
    return replace(source, points=laid_out.points, layout=laid_out.layout, scored=laid_out.scored)
