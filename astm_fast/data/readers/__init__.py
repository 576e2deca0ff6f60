"""A reader for each format. Each returns a `RawClip` of what its file states, and guesses nothing."""

from collections.abc import Callable
from pathlib import Path

from astm_fast.data.clip import HOW_TO_CONVERT
from astm_fast.data.limits import check_file
from astm_fast.data.readers import arrays, csv_files, frame_folders, json_files, ntu, text_files
from astm_fast.data.readers.raw_clip import RawClip

READERS: dict[str, Callable[[Path], RawClip]] = {
    ".npy": arrays.read_npy,
    ".npz": arrays.read_npz,
    ".csv": csv_files.read_csv,
    ".tsv": csv_files.read_csv,
    ".txt": text_files.read_text,
    ".json": json_files.read_json,
    ".jsonl": json_files.read_json_lines,
    ".skeleton": ntu.read_skeleton,
}
_EXPORTS = {
    ".h5": "DeepLabCut writes a CSV file with save_as_csv=True, and SLEAP with Export Analysis CSV",
    ".slp": "SLEAP writes a CSV file with Export Analysis CSV",
    ".pkl": "a pickle is read only as a whole data set, in PYSKL's form",
    ".xlsx": "save the sheet as CSV",
    ".xls": "save the sheet as CSV",
    ".parquet": "pandas turns it into a CSV file with read_parquet and to_csv",
}


def read_raw(path: Path) -> RawClip:
    """Read a file, a folder with a file for each frame, or `folder/video` where videos share a folder."""
    return _read_file(path) if path.is_file() else frame_folders.read_frames(path, READERS, _read_file)


def unread_format(suffix: str) -> str:
    """What to do about a file whose name ends so."""
    advice = f"; {_EXPORTS[suffix.lower()]}" if suffix.lower() in _EXPORTS else ""
    return f"clips are {', '.join(READERS)} files, or folders of frames{advice}.{HOW_TO_CONVERT}"


def _read_file(path: Path) -> RawClip:
    if path.suffix.lower() not in READERS:
        raise ValueError(f"not a clip: {unread_format(path.suffix)}")
    check_file(path)
    return READERS[path.suffix.lower()](path)
