"""A reader for each format. Each returns a `RawClip` of what its file states, and guesses nothing."""

from pathlib import Path
from pkgutil import resolve_name

from astm_fast.data.clip import HOW_TO_CONVERT
from astm_fast.data.limits import check_file
from astm_fast.data.readers import frame_folders
from astm_fast.data.readers.raw_clip import RawClip

# Each is imported on first use, so that a prediction waits only for the reader of its own file.
READERS = {
    ".npy": "astm_fast.data.readers.arrays:read_npy",
    ".npz": "astm_fast.data.readers.arrays:read_npz",
    ".csv": "astm_fast.data.readers.csv_files:read_csv",
    ".tsv": "astm_fast.data.readers.csv_files:read_csv",
    ".txt": "astm_fast.data.readers.text_files:read_text",
    ".json": "astm_fast.data.readers.json_files:read_json",
    ".jsonl": "astm_fast.data.readers.json_files:read_json_lines",
    ".skeleton": "astm_fast.data.readers.ntu:read_skeleton",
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
    return resolve_name(READERS[path.suffix.lower()])(path)
