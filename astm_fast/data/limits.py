"""What a data file may claim. Readers check these before they allocate."""

import math
from collections.abc import Sequence
from pathlib import Path

from astm_fast.layouts import MAX_JOINTS

MAX_PEOPLE = 256
MAX_FRAMES = 1_000_000
MAX_CLIPS = 10_000_000
MAX_VALUES = 2**28
MAX_FILE_BYTES = 2**30
MAX_PICKLE_BYTES = 2**34


def check_count(count: float, limit: int, what: str) -> None:
    if count > limit:
        raise ValueError(f"claims {count:,.0f} {what}; the limit is {limit:,}")


def check_shape(shape: Sequence[int]) -> None:
    """Check the (people, frames, joints, channels) of one clip."""
    people, frames, joints, _ = shape
    check_count(frames, MAX_FRAMES, "frames")
    check_count(joints, MAX_JOINTS, "joints")
    check_count(people, MAX_PEOPLE, "people")
    check_count(math.prod(shape), MAX_VALUES, "values in one clip")


def check_file(path: Path, limit: int = MAX_FILE_BYTES) -> None:
    size = path.stat().st_size
    if not size:
        raise ValueError("the file is empty")
    if size > limit:
        raise ValueError(f"the file has {size:,} bytes; the limit is {limit:,}")
