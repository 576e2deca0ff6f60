"""The streams' names and channels, and the tables from which the feature kernel computes them."""

from collections.abc import Sequence

from astm_fast.layouts import Layout
from astm_fast.layouts.parts import NUM_TIPS, tips

# In the order of `Stream` in csrc/high_order_features.h. A stream has `per_axis * dims + lengths` channels.
STREAMS = {
    "joint": (1, 0),
    "bone": (1, 0),
    "joint_motion": (1, 0),
    "bone_motion": (1, 0),
    "joint9": (3, 0),
    "motion9": (3, 0),
    "bone9": (2, 3),
    "bone6": (1, 3),
    "pose": (1, 0),
    "reach": (0, 1 + NUM_TIPS),
    "speed": (0, 1),
    "partner": (0, 4),
}
# Frames whose rate nobody states are taken to have this one, as in the kernel.
USUAL_FPS = 30
MAX_STREAMS = 16  # the kernel takes them in 64 bits, four each

# The rows of `joint_columns`, as in `Relative` in csrc/high_order_features.h. A landmark takes two.
PARENT, MIRROR, CENTRE, PART, NECK, HIP, TIPS = 0, 1, 2, 4, 6, 8, 10
TABLE_ROWS = TIPS + NUM_TIPS

Streams = str | Sequence[str]


def parse_streams(streams: Streams) -> tuple[str, ...]:
    """The names in "joint+bone" or ["joint", "bone"]."""
    joined = streams if isinstance(streams, str) else "+".join(streams)
    names = tuple(name.strip().lower() for name in joined.split("+"))
    for name in names:
        if name not in STREAMS:
            raise ValueError(f"unknown stream {name!r}; join any of {', '.join(STREAMS)} with '+'")
    if len(names) > MAX_STREAMS:
        raise ValueError(f"at most {MAX_STREAMS} streams can be stacked, not {len(names)}")
    return names


def stream_channels(streams: Streams, dims: int = 3, scored: bool = False) -> int:
    """The channels that `streams` take. With `scored`, each stream ends with the confidence."""
    return sum(STREAMS[name][0] * dims + STREAMS[name][1] + scored for name in parse_streams(streams))


def encode_streams(streams: Streams, dims: int, scored: bool) -> tuple[tuple[int, ...], int]:
    """The streams' numbers, from 1, and their channels."""
    numbers = tuple(list(STREAMS).index(name) + 1 for name in parse_streams(streams))
    return numbers, stream_channels(streams, dims, scored)


def joint_columns(layout: Layout, people: int) -> list[list[int]]:
    """For each column `joint * people + person`, the columns of its relatives: (TABLE_ROWS, V * people)."""
    mirror = list(range(layout.num_joints))
    for left, right in layout.pairs:
        mirror[left], mirror[right] = right, left
    shared = (*layout.neck, *layout.hip, *tips(layout))
    rows = [
        (parent, mirrored, *layout.centre, *(layout.neck if upper else layout.hip), *shared)
        for parent, mirrored, upper in zip(layout.parents, mirror, layout.upper, strict=True)
    ]
    return [[row[i] * people + person for row in rows for person in range(people)] for i in range(TABLE_ROWS)]
