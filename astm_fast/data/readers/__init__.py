"""A reader for each format. Each returns a `RawClip` of what its file states, and guesses nothing."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import NamedTuple

from astm_fast.data.clip import HOW_TO_CONVERT
from astm_fast.data.limits import check_file
from astm_fast.data.readers import frame_folders
from astm_fast.data.readers.raw_clip import RawClip
from astm_fast.data.readers.refused import REFUSED_SUFFIXES, REFUSED_TABLES


class Format(NamedTuple):
    """A kind of file that holds one clip.

    Attributes:
        read: its reader, or "module:function", so that a prediction imports only the reader of its own file.
        suffixes: how its files' names end.
        recognise: tells its files from the others with such a name.
        listed: its files are looked for in a folder, also when the format is not named.
        twins: suffixes under which its tools save the same clip once more. That copy is the one to read.
        version: changes with the code of a reader from outside the package.
    """

    read: str | Callable[[Path], RawClip]
    suffixes: tuple[str, ...]
    recognise: Callable[[Path], bool] | None = None
    listed: bool = True
    twins: tuple[str, ...] = ()
    version: str = ""


# Of the formats that fit a file, the first reads it.
BUILT_IN = {
    "npy": Format("astm_fast.data.readers.arrays:read_npy", (".npy",)),
    "npz": Format("astm_fast.data.readers.arrays:read_npz", (".npz",)),
    "csv": Format("astm_fast.data.readers.csv_files:read_csv", (".csv", ".tsv")),
    "txt": Format("astm_fast.data.readers.text_files:read_text", (".txt",)),
    "json": Format("astm_fast.data.readers.json_files:read_json", (".json",)),
    "jsonl": Format("astm_fast.data.readers.json_files:read_json_lines", (".jsonl",)),
    "ntu": Format("astm_fast.data.readers.ntu:read_skeleton", (".skeleton",)),
    "trc": Format("astm_fast.data.readers.trc:read_trc", (".trc",)),
    "bvh": Format("astm_fast.data.readers.bvh:read_bvh", (".bvh",)),
    "c3d": Format("astm_fast.data.readers.c3d:read_c3d", (".c3d",), twins=(".trc", ".tsv")),
    "h5": Format("astm_fast.data.readers.hdf5:read_hdf5", (".h5", ".hdf5"), twins=(".csv",)),
    "movenet": Format("astm_fast.data.readers.arrays:read_movenet", (".npy",)),
    # In a folder, a pickle is usually a whole data set, or an estimator's notes.
    "mmaction2": Format("astm_fast.data.readers.archives:read_annotation", (".pkl", ".pickle"), listed=False),
}
# Those of `register_reader`, which come first. Workers are forked or are threads, so they see them too.
REGISTERED: dict[str, Format] = {}
# A table's first lines are looked for in this many bytes, which hold the names of some hundred markers.
_HEAD_BYTES = 1 << 15


def read_raw(path: Path, format: str | None = None, usual: str | None = None) -> RawClip:
    """Read a file, a folder with a file for each frame, or `folder/video` where videos share a folder.

    Args:
        format: the files' format, whatever their names.
        usual: the format that was named for a run's data. It reads the files whose names allow it.
    """
    read = partial(_read_file, format=format, usual=usual)
    return read(path) if path.is_file() else frame_folders.read_frames(path, clip_suffixes(format), read)


def get_format(name: str) -> Format:
    formats = _formats()
    if name.lower() not in formats:
        raise ValueError(
            f"there is no format {name!r}, only {', '.join(formats)}; --import loads a reader of your own"
        )
    return formats[name.lower()]


def clip_suffixes(format: str | None = None) -> tuple[str, ...]:
    """How the names of the clips in a folder end, in lower case."""
    kinds = [get_format(format)] if format else [kind for kind in _formats().values() if kind.listed]
    return tuple(dict.fromkeys(suffix for kind in kinds for suffix in kind.suffixes))


def formats_for(suffix: str) -> list[Format]:
    return [kind for kind in _formats().values() if suffix.lower() in kind.suffixes]


def unread_format(suffix: str) -> str:
    """What to do about a file whose name ends so."""
    return REFUSED_SUFFIXES.get(suffix.lower()) or (
        f"clips are {', '.join(clip_suffixes())} files, or folders of frames; "
        f"--format names the format of files that end otherwise.{HOW_TO_CONVERT}"
    )


def _formats() -> dict[str, Format]:
    return REGISTERED | BUILT_IN


def _read_file(path: Path, format: str | None, usual: str | None) -> RawClip:
    suffix = path.suffix.lower()
    # An `.npz` file, such as holds a video's poses, needs no reader from outside the package.
    if usual and not format and (usual in _formats() or suffix != ".npz"):
        format = usual if suffix in get_format(usual).suffixes or not formats_for(suffix) else None
    if not format and not formats_for(suffix):
        raise ValueError(f"not a clip: {unread_format(suffix)}")
    check_file(path)
    read = (get_format(format) if format else _detect(path)).read
    return (resolve_name(read) if isinstance(read, str) else read)(path)


def _detect(path: Path) -> Format:
    fitting = (kind for kind in formats_for(path.suffix) if not kind.recognise or kind.recognise(path))
    if (found := next(fitting, None)) is None:
        raise ValueError(f"no reader of {path.suffix} files recognises it; --format names one")
    if found in (BUILT_IN["csv"], BUILT_IN["txt"]):
        with path.open("rb") as file:
            head = file.read(_HEAD_BYTES).decode("utf-8-sig", "replace").lstrip()
        if re.match('(?i)"?PathFileType', head):
            return BUILT_IN["trc"]
        for sign, advice in REFUSED_TABLES.items():
            if re.match(sign, head):
                raise ValueError(advice)
    return found
