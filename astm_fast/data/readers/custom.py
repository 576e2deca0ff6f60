"""Formats from outside the package."""

import hashlib
import inspect
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from astm_fast.data.clip import Clip
from astm_fast.data.readers import BUILT_IN, REGISTERED, Format
from astm_fast.data.readers.arrays import as_numbers, from_array
from astm_fast.data.readers.raw_clip import RawClip
from astm_fast.layouts import get_layout

_FACTS = ("frame_numbers", "times", "fps", "person_ids", "frame_labels", "picture", "estimator")


def register_reader(
    name: str,
    read: Callable[[Path], Any],
    suffixes: str | Sequence[str],
    *,
    recognise: Callable[[Path], bool] | None = None,
) -> None:
    """Add a format of your own, for every function that reads files. `--import` gives it to the commands.

    Args:
        name: what `--format` and `format=` call it. Registering a name again replaces its reader.
        read: takes a file's path, and returns points (T, V, C) or (M, T, V, C), or a `Clip`, which can also
            state the joints' names, the rate and the label. For a bad file it raises a `ValueError`.
        suffixes: how its files' names end, such as ".dat". It is tried before the built-in formats.
        recognise: takes a file's path, and says whether the file is of this format. Without it, all files
            with such a name are.

    Raises:
        ValueError: the name is that of a built-in format, or a suffix is none.

    Example:
        >>> from astm_fast.data import read_clip
        >>> np.savetxt("squats.lab", np.load("squats.npy").reshape(-1, 34))
        >>> register_reader("lab", lambda path: np.loadtxt(path).reshape(-1, 17, 2), ".lab")
        >>> read_clip("squats.lab").points.shape
        (1, 220, 17, 2)
    """
    if name.lower() in BUILT_IN:
        raise ValueError(f"{name!r} is a built-in format; choose another name")
    given = [suffixes] if isinstance(suffixes, str) else suffixes
    endings = tuple("." + suffix.lower().removeprefix(".") for suffix in given)
    if not endings or any(Path("clip" + ending).suffix != ending for ending in endings):
        raise ValueError(f'suffixes should be the last parts of names, such as ".dat", not {suffixes!r}')
    REGISTERED[name.lower()] = Format(partial(_read, read), endings, recognise, version=_version(read))


def _read(read: Callable[[Path], Any], path: Path) -> RawClip:
    clip = read(path)
    if not isinstance(clip, Clip):
        return from_array(clip)
    points, layout = as_numbers(clip.points, "the points"), clip.layout and get_layout(clip.layout)
    points = points[None] if points.ndim == 3 else points
    joints = layout.joints if layout and layout.named else clip.joints
    count = layout.num_joints if layout else len(joints or ())
    if points.ndim != 4 or count not in (0, points.shape[2]):
        raise ValueError(f"its reader gave points {np.shape(clip.points)}, and not (M, T, {count or 'V'}, C)")
    facts = {key: getattr(clip, key) for key in _FACTS}
    return RawClip(points, clip.scored, joints, clip.label, layout=layout, facts=facts)


def _version(read: Callable[[Path], Any]) -> str:
    """A digest of the reader's module, so that a change to it renews cached stores. Without one, always."""
    with suppress(OSError, TypeError):
        if not isinstance(read, partial):
            source = inspect.getsource(inspect.getmodule(read) or read)
            return hashlib.sha256(f"{getattr(read, '__qualname__', '')} {source}".encode()).hexdigest()
    return uuid.uuid4().hex
