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


ARRAY_STEPS = {
    "concatenate": ArrayStep(_check_concatenate, _concatenate),
    "summed_graph": ArrayStep(_check_summed_graph, _summed_graph),
}
