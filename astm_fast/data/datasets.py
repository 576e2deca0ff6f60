"""The data that a run is given: a path, clips in memory, or the built-in synthetic clips."""

import os

from astm_fast.data.loading.conversion import ProgressCallback
from astm_fast.data.loading.load import load_clips
from astm_fast.data.loading.options import ReadOptions
from astm_fast.data.store import ClipStore
from astm_fast.data.synthetic import synthetic_clips

# In place of a path, this names the built-in synthetic clips.
SYNTHETIC = ":synthetic:"
Data = str | os.PathLike[str] | ClipStore


def open_data(data: Data, options: ReadOptions, progress: ProgressCallback | None = None) -> ClipStore:
    if str(data) == SYNTHETIC:
        return synthetic_clips()
    return load_clips(data, options, progress=progress)


def data_path(data: Data) -> str | None:
    """What a run records to find its data again, from any folder. Clips in memory have none."""
    path = data.path if isinstance(data, ClipStore) else data
    if path is None:
        return None
    return SYNTHETIC if str(path) == SYNTHETIC else os.path.abspath(os.path.expanduser(path))
