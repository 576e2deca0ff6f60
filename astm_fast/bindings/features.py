"""The arguments of the feature kernel, `csrc/high_order_features.h`, on a CPU and on a GPU."""

from collections.abc import Callable
from typing import Any

from astm_fast.bindings.guard import Shape, Struct
from astm_fast.bindings.streams import TABLE_ROWS

# The kernel's scratch holds the points and four kinds of offset, with two more frames at each end.
_SCRATCH_GROUPS, _MARGIN = 5, 2
WINDOW_FIELDS = 8
NO_VARIATION: Struct = (0,) * 6

# From a tensor's name, the tensor or None, and the dtype and shape that it must have, to its address.
Address = Callable[[str, Any, str, Shape], int]


def scratch_shape(teams: int, channels: int, out_shape: Shape) -> Struct:
    """The scratch memory of `teams` threads or CUDA blocks, for raw points of so many `channels`."""
    _, _, frames, joints, people = out_shape
    plane = (frames + 2 * _MARGIN) * joints * people
    if plane >= 2**31:
        raise ValueError(f"one clip of {frames} frames, {joints} joints and {people} people is too large")
    return teams, _SCRATCH_GROUPS * channels, plane


def arguments(
    address: Address,
    call: Any,
    channels: int,
    scratch: Any,
    out: Any,
    windows: Any = None,
    variation: Struct = NO_VARIATION,
) -> tuple[Any, ...]:
    """The kernel's arguments up to `smoothing`. `call` has the fields of `ops.HighOrderFeatures`.

    Its points are `(N, C, T, V, M)`; or with `windows`, which must lie within them, `(rows, V, C)`.
    """
    clips, _, frames, joints, people = out.shape
    teams = len(scratch)
    whole = clips, channels, frames, joints, people
    points_shape = whole if windows is None else (len(call.points), joints, channels)
    pointers = (
        address("points", call.points, "float32", points_shape),
        address("windows", windows, "int64", (clips, WINDOW_FIELDS)),
        address("the joint table", call.by_joint, "int32", (TABLE_ROWS, joints)),
        address("the column table", call.by_column, "int32", (TABLE_ROWS, joints * people)),
        address("scratch", scratch, "float32", scratch_shape(teams, channels, out.shape)),
        address("out", out, "float32", (clips, call.out_channels, frames, joints, people)),
    )
    sizes = channels, frames, joints, people, channels - call.scored, call.out_channels, teams, WINDOW_FIELDS
    codes = sum(number << 4 * index for index, number in enumerate(call.streams))  # four bits each
    return pointers, variation, clips, sizes, codes
