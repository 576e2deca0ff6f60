"""The arguments of each forward kernel in `csrc/cpu/kernels.h`, with every shape checked against the others.

A function takes a guard, a `call` with the fields of the primitive of that name in `astm_fast.ops`, and the
outputs. Where a kernel ends with room for its result's moments, that argument is null. The functions that end
in `_inputs` give what the backward kernel takes too: the batch, the other inputs, and the result's shape.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from astm_fast.bindings.guard import NORM_ROWS, Guard, Shape, Struct, padded, padded_joints

# The most that the temporal branches take, as in csrc/cpu/kernels.h.
MAX_CONVOLUTIONS, MAX_POOL = 8, 9

Arguments = tuple[Any, ...]
Inputs = tuple[Struct, Arguments, Struct]


def check_taps(taps: int) -> None:
    if taps % 2 == 0:
        raise ValueError(f"a convolution needs an odd number of taps, not {taps}")


def strided_shape(shape: Sequence[int], stride: int, channels: int) -> tuple[int, int, int, int]:
    """The shape of a result that has every `stride`-th frame of an input of this shape."""
    return shape[0], (shape[1] + stride - 1) // stride, shape[2], channels


def _checked_step(name: str, frames: int) -> int:
    """A stride or a dilation."""
    if not 1 <= operator.index(frames) < 2**31:
        raise ValueError(f"{name} must be at least 1 and below 2**31, not {frames}")
    return frames


def _graph_shape(shape: Shape, subsets: int, graph: Any) -> Struct:
    """The shape that a padded graph with this one's segments must have, for activations of this `shape`."""
    if len(graph.shape) != 5 or not 1 <= graph.shape[2] <= shape[1]:
        raise ValueError(f"expected graphs for 1 to {shape[1]} segments, not of shape {tuple(graph.shape)}")
    side = padded_joints(shape[2])
    return shape[0], subsets, graph.shape[2], side, side


def _into(guard: Guard, call: Any, out: Any, batch: Struct, inputs: Arguments, result: Struct) -> Arguments:
    """The arguments of a kernel that applies the activation `call.after` as it stores `out`."""
    return batch, *inputs, guard.activation_struct(call.after, result), guard.given("out", out, result), 0


def activate(guard: Guard, call: Any, out: Any) -> Arguments:
    shape = call.x.shape
    return (
        guard.batch_struct(shape, call.bodies),
        shape[3],
        guard.given("x", call.x, shape),
        guard.activation_struct(call.activation, shape, required=True),
        bool(call.relu),
        guard.given("out", out, shape),
    )


def frame_mean(guard: Guard, call: Any, out: Any) -> Arguments:
    shape = call.x.shape
    return (
        guard.batch_struct(shape, call.bodies),
        shape[3],
        guard.given("x", call.x, shape),
        guard.given("out", out, (shape[0], 1, *shape[2:])),
    )


def squeeze_excite(guard: Guard, call: Any, out: Any) -> Arguments:
    shape, (squeeze, squeeze_bias, excite, excite_bias) = call.x.shape, call.gate
    batch, channels, hidden = guard.batch_struct(shape, call.bodies), shape[3], squeeze.shape[0]
    gate = (
        guard.given("squeeze", squeeze, (hidden, channels)),
        guard.optional("squeeze_bias", squeeze_bias, (hidden,)),
        guard.given("excite", excite, (channels, hidden)),
        guard.optional("excite_bias", excite_bias, (channels,)),
        hidden,
    )
    affine = guard.optional("affine", call.affine, (NORM_ROWS, channels))
    return batch, channels, guard.given("x", call.x, shape), affine, gate, guard.given("out", out, shape)


def temporal_conv(guard: Guard, call: Any, out: Any) -> Arguments:
    return _into(guard, call, out, *temporal_conv_inputs(guard, call, *call.weight))


def temporal_conv_inputs(guard: Guard, call: Any, weight: Any, packed: Any) -> Inputs:
    shape = call.x.shape
    batch = guard.batch_struct(shape, call.bodies)
    inputs = (
        guard.given("x", call.x, shape),
        guard.activation_struct(call.before, shape),
        guard.weight_struct(weight, packed, shape[3]),
        _checked_step("stride", call.stride),
        _checked_step("dilation", call.dilation),
    )
    taps, c_out, _ = weight.shape
    check_taps(taps)
    return batch, inputs, strided_shape(shape, call.stride, c_out)


def temporal_branches(guard: Guard, call: Any, out: Any) -> Arguments:
    return _into(guard, call, out, *temporal_branches_inputs(guard, call, *call.weight))


def temporal_branches_inputs(guard: Guard, call: Any, weight: Any, packed: Any) -> Inputs:
    shape, dilations = call.z.shape, call.dilations
    pool, widths = operator.index(call.pool), tuple(map(operator.index, call.widths))
    batch, count = guard.batch_struct(shape, call.bodies), len(dilations)
    if not 1 <= count <= MAX_CONVOLUTIONS or pool not in range(1, MAX_POOL + 1, 2):
        raise ValueError(f"the kernels cannot take {count} convolutions with a pool of {pool} frames")
    if len(widths) != count + 2 or min(widths) < 0 or 0 in widths[:count] or sum(widths) != shape[3]:
        raise ValueError(f"expected {count + 2} widths that add up to {shape[3]} channels, not {widths}")
    side, taps = max(widths[:count]), weight.shape[0] // count
    guard.given("weight", weight, (count * taps, side, side))
    check_taps(taps)
    steps = [_checked_step("dilation", dilation) for dilation in dilations]
    inputs = (
        guard.given("z", call.z, shape),
        guard.given("affine", call.affine, (NORM_ROWS, shape[3])),
        guard.weight_struct(weight, packed, side),
        (count, pool, *padded(steps, MAX_CONVOLUTIONS), *padded(widths, MAX_CONVOLUTIONS + 2)),
        _checked_step("stride", call.stride),
    )
    return batch, inputs, strided_shape(shape, call.stride, shape[3])


def graph_aggregate(guard: Guard, call: Any, out: Any) -> Arguments:
    batch, inputs, result = graph_aggregate_inputs(guard, call, *call.weight)
    joint_bias = guard.optional("joint_bias", call.joint_bias, (1, *result[2:]))
    return _into(guard, call, out, batch, (*inputs, joint_bias), result)


def graph_aggregate_inputs(guard: Guard, call: Any, weight: Any, packed: Any) -> Inputs:
    shape = call.x.shape
    batch, struct = guard.batch_struct(shape, call.bodies), guard.weight_struct(weight, packed, shape[3])
    subsets, c_out, _ = weight.shape
    graphs = _graph_shape(shape, subsets, call.graph)
    inputs = guard.given("x", call.x, shape), guard.given("graph", call.graph, graphs), graphs[2], struct
    return batch, inputs, (*shape[:3], c_out)


def adaptive_graph(guard: Guard, call: Any, graph: Any, attention: Any) -> Arguments:
    batch, inputs, graphs = adaptive_graph_inputs(guard, call, graph)
    subsets, joints = graphs[1], call.e.shape[2]
    return (
        batch,
        *inputs,
        guard.given("base", call.base, (subsets, joints, joints)),
        guard.given("alpha", call.alpha, (subsets,)),
        guard.given("graph", graph, graphs),
        guard.given("attention", attention, graphs),
    )


def adaptive_graph_inputs(guard: Guard, call: Any, graph: Any) -> Inputs:
    shape, subsets = call.e.shape, math.prod(call.alpha.shape)
    batch, graphs = guard.batch_struct(shape, call.bodies), _graph_shape(shape, subsets, graph)
    channels, groups = shape[3], subsets * (2 if call.metric is None else 1)
    if not 0 < groups <= channels or channels % groups:
        raise ValueError(f"embeddings need a multiple of {groups} channels, not {channels}")
    depth = channels // groups
    if call.metric is None:
        metric, bias = 0, guard.given("bias", call.bias, (2, subsets, depth))
    else:
        metric, bias = guard.given("metric", call.metric, (subsets, depth, depth)), 0
    similarity = metric, bias, subsets, depth, graphs[2]
    return batch, (guard.given("e", call.e, shape), similarity, float(call.scale)), graphs


def channel_graph(guard: Guard, call: Any, out: Any) -> Arguments:
    return _into(guard, call, out, *channel_graph_inputs(guard, call))


def channel_graph_inputs(guard: Guard, call: Any) -> Inputs:
    batch = guard.batch_struct(call.z.shape, call.bodies)
    if len(call.expand.shape) != 3 or 0 in call.expand.shape:
        raise ValueError(f"expand must have shape (K, C, r), not {tuple(call.expand.shape)}")
    bodies, frames, joints, _ = call.z.shape
    subsets, channels, depth = call.expand.shape
    topology = (
        guard.given("base", call.base, (subsets, joints, joints)),
        guard.given("expand", call.expand, call.expand.shape),
        guard.given("embedding_bias", call.embedding_bias, (2 * subsets * depth,)),
        guard.given("graph_bias", call.graph_bias, (subsets * channels,)),
        guard.given("value_bias", call.value_bias, (subsets * channels,)),
        *call.expand.shape,
    )
    z = guard.given("z", call.z, (bodies, frames, joints, subsets * channels))
    e = guard.given("e", call.e, (bodies, 1, joints, 2 * subsets * depth))
    return batch, (z, e, topology), (bodies, frames, joints, channels)


# The kernels that a recorded program may call, by name.
KERNELS: dict[str, Callable[..., Arguments]] = {
    "activate": activate,
    "adaptive_graph": adaptive_graph,
    "channel_graph": channel_graph,
    "frame_mean": frame_mean,
    "graph_aggregate": graph_aggregate,
    "squeeze_excite": squeeze_excite,
    "temporal_branches": temporal_branches,
    "temporal_conv": temporal_conv,
}
