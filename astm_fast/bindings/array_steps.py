"""Steps that no kernel takes. The layers leave them to PyTorch, and a recorded program to NumPy."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from astm_fast.bindings.guard import Guard, padded_joints

_LAYER_NORM_EPS = 1e-5  # PyTorch's default


class ArrayStep(NamedTuple):
    """`check(guard, call, out)` raises unless the shapes fit, and `run(call, out)` fills `out`.

    In `run`, the arrays that lie in the workspace have one more axis in front, for its copies.
    """

    check: Callable[[Guard, Any, Any], None]
    run: Callable[[Any, np.ndarray], None]


def _check_concatenate(guard: Guard, call: Any, out: Any) -> None:
    for part in call.parts:
        guard.given("part", part, (*out.shape[:3], part.shape[3]))
    guard.given("out", out, (*out.shape[:3], sum(part.shape[3] for part in call.parts)))


def _concatenate(call: Any, out: np.ndarray) -> None:
    """The channels of the `parts`, side by side."""
    parts = [np.broadcast_to(part, (*out.shape[:-1], part.shape[-1])) for part in call.parts]
    np.concatenate(parts, -1, out=out)


def _check_summed_graph(guard: Guard, call: Any, out: Any) -> None:
    subsets, joints, _ = call.base.shape
    bodies, side = out.shape[0], padded_joints(joints)
    guard.given("base", call.base, (subsets, joints, joints))
    guard.given("alpha", call.alpha, (subsets,))
    guard.given("adaptive", call.adaptive, (bodies, subsets, call.adaptive.shape[2], side, side))
    guard.given("out", out, (bodies, subsets, 1, side, side))


def _summed_graph(call: Any, out: np.ndarray) -> None:
    """`base + alpha * (the sum of the segments' adaptive graphs)`, normalised over the source joint."""
    joints = call.base.shape[-1]
    graph = call.base + call.alpha[:, None, None] * call.adaptive[..., :joints, :joints].sum(-3)
    centred = graph - graph.mean(-2, keepdims=True)
    out.fill(0)
    out[..., 0, :joints, :joints] = centred / np.sqrt(centred.var(-2, keepdims=True) + _LAYER_NORM_EPS)


def _check_halves(guard: Guard, call: Any, out: Any) -> None:
    bodies, _, joints, channels = call.x.shape
    guard.given("x", call.x, call.x.shape)
    guard.given("out", out, (bodies, 2 * joints, 1, channels))


def _halves(call: Any, out: np.ndarray) -> None:
    """Each joint's mean over the first half of the frames, and then over the second: `JointHead.pool`."""
    half = (call.x.shape[-3] + 1) // 2
    means = [frames.mean(-3) for frames in (call.x[..., :half, :, :], call.x[..., -half:, :, :])]
    out[..., 0, :] = np.concatenate(means, -2)


def _check_linear(guard: Guard, call: Any, out: Any) -> None:
    classes, rows, channels = call.matrix.shape
    guard.given("x", call.x, (out.shape[0], rows, 1, channels))
    guard.given("bias", call.bias, (classes,))
    guard.given("out", out, (out.shape[0], 1, 1, classes))


def _linear(call: Any, out: np.ndarray) -> None:
    """A linear map of all that a body has. Not a matrix product, whose threads would compete with ours."""
    out[..., 0, :] = np.einsum("...rvc,krc->...vk", call.x, call.matrix) + call.bias


def _check_poses_and_changes(guard: Guard, call: Any, out: Any) -> None:
    bodies, frames, joints, channels = call.x.shape
    guard.given("x", call.x, call.x.shape)
    guard.given("out", out, (bodies, frames, 1, 2 * joints * channels))
    float(call.scale)


def _poses_and_changes(call: Any, out: np.ndarray) -> None:
    """The input of `PoseTCN`'s blocks."""
    poses = call.x.reshape(*call.x.shape[:-2], 1, -1)
    changes = np.tanh(call.scale * (poses - poses.mean(-3, keepdims=True)))
    out[...] = np.concatenate([poses, changes], -1)


def _check_random_filters(guard: Guard, call: Any, out: Any) -> None:
    bodies, _, joints, channels = call.x.shape
    thresholds, count = call.thresholds.shape
    guard.given("x", call.x, call.x.shape)
    for name, rows in (
        ("sources", len(call.sources)),
        ("signs", len(call.sources)),
        ("taps", len(call.taps)),
    ):
        guard.given(name, getattr(call, name), (rows, count))
    guard.given("out", out, (bodies, 1, 1, thresholds * count))
    if not ((call.sources >= 0) & (call.sources < joints * channels)).all():
        raise ValueError("a filter reads a channel that its input lacks")


def _random_filters(call: Any, out: np.ndarray) -> None:
    """`RandomFilters`, with its tensors as `folded` gives them."""
    channels = call.x.reshape(*call.x.shape[:-2], -1)
    series = (channels.take(call.sources.astype(np.intp), -1) * call.signs).sum(-2)
    frames, taps = series.shape[-2], len(call.taps)
    padded = series.take(np.arange(frames + taps - 1) - taps // 2, -2, mode="clip")
    filtered = sum(padded[..., tap : tap + frames, :] * call.taps[tap] for tap in range(taps))
    above = [(filtered - threshold).clip(-1, 1).mean(-2) for threshold in call.thresholds]
    out[..., 0, 0, :] = np.concatenate(above, -1)


ARRAY_STEPS = {
    "concatenate": ArrayStep(_check_concatenate, _concatenate),
    "halves": ArrayStep(_check_halves, _halves),
    "linear": ArrayStep(_check_linear, _linear),
    "poses_and_changes": ArrayStep(_check_poses_and_changes, _poses_and_changes),
    "random_filters": ArrayStep(_check_random_filters, _random_filters),
    "summed_graph": ArrayStep(_check_summed_graph, _summed_graph),
}
