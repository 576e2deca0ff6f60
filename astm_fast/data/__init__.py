"""Clips: reading them, storing them and splitting them. Of the names here, only `open_dataset` imports torch.

`readers` state what a file holds, `detect` settles what it leaves open, and `reading` makes a `Clip` of both.
`loading` makes a `ClipStore` from a data set, and `pipeline` model input from either.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from astm_fast.data.clip import Clip, NobodyError
    from astm_fast.data.dataset import open_dataset
    from astm_fast.data.loading.load import load_clips, prepare
    from astm_fast.data.loading.options import ReadOptions
    from astm_fast.data.loading.sources import list_clips
    from astm_fast.data.readers.custom import register_reader
    from astm_fast.data.readers.keypoint_file import save_clip
    from astm_fast.data.reading import as_clip, read_clip
    from astm_fast.data.store import ClipStore

# Names load on first use, so that reading one clip does not wait for the machinery of data sets.
_HOMES = {
    "clip": ("Clip", "NobodyError"),
    "dataset": ("open_dataset",),
    "loading.load": ("load_clips", "prepare"),
    "loading.options": ("ReadOptions",),
    "loading.sources": ("list_clips",),
    "readers.custom": ("register_reader",),
    "readers.keypoint_file": ("save_clip",),
    "reading": ("as_clip", "read_clip"),
    "store": ("ClipStore",),
}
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
    "register_reader",
    "save_clip",
]


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
