"""Clips: reading them, storing them and splitting them. None of this imports torch.

`preprocessing`, `augmentation`, `corruptions` and `batches` turn clips into model input.
"""

from typing import TYPE_CHECKING, Any

from astm_fast.data.clip import Clip, NobodyError
from astm_fast.data.loading import load_clips, prepare
from astm_fast.data.readers import as_clip, read_clip
from astm_fast.data.sources import list_clips
from astm_fast.data.store import ClipStore

if TYPE_CHECKING:
    from astm_fast.data.dataset import open_dataset

__all__ = [
    "Clip",
    "ClipStore",
    "NobodyError",
    "as_clip",
    "list_clips",
    "load_clips",
    "open_dataset",
    "prepare",
    "read_clip",
]


def __getattr__(name: str) -> Any:
    if name != "open_dataset":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from astm_fast.data import dataset

    return dataset.open_dataset
