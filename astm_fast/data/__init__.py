"""Clips: reading them, storing them and splitting them. Of the names here, only `open_dataset` imports torch.

`readers` state what a file holds, `detect` settles what it leaves open, and `reading` makes a `Clip` of both.
`loading` makes a `ClipStore` from a data set, and `pipeline` model input from either.
"""

import importlib
from typing import TYPE_CHECKING, Any

from astm_fast.data.clip import Clip, NobodyError
from astm_fast.data.loading.load import load_clips, prepare
from astm_fast.data.loading.options import ReadOptions
from astm_fast.data.loading.sources import list_clips
from astm_fast.data.readers.keypoint_file import save_clip
from astm_fast.data.reading import as_clip, read_clip
from astm_fast.data.store import ClipStore

if TYPE_CHECKING:
    from astm_fast.data.dataset import open_dataset

__all__ = [
    "Clip",
    "ClipStore",
    "NobodyError",
    "ReadOptions",
    "as_clip",
    "list_clips",
    "load_clips",
    "open_dataset",
    "prepare",
    "read_clip",
    "save_clip",
]


def __getattr__(name: str) -> Any:
    if name != "open_dataset":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.dataset").open_dataset
