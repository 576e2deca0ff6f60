"""The adaptive graphs on every back end against the float64 oracle, into NaN-filled outputs."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from astm_fast.ops.adaptive_graph import AdaptiveGraph, AdaptiveGraphBackward, Similarity
from tests.ops import oracle
from tests.ops.harness import (
    BODIES,
    SKIPPING,
    Case,
    any_shape,
)

pytestmark = pytest.mark.usefixtures("guard_bands")


def check_graph(case, frames, joints, depth, subsets, segments, motion):
    e = case.rows(frames, joints, subsets * depth * (1 if motion else 2)).requires_grad_()
    parameter = case.floats(*((subsets, depth, depth) if motion else (2, subsets, depth))).requires_grad_()
    similarity = Similarity(1 / depth, parameter) if motion else Similarity(depth**-0.5, None, parameter)
    base, alpha = case.floats(subsets, joints, joints).requires_grad_(), case.floats(subsets).requires_grad_()
    graph, attention = oracle.adaptive_graph(e, similarity, base, alpha, segments)
    got = case.run(AdaptiveGraph, e, *similarity, base, alpha, segments, case.bodies)
    case.close(got[0], graph)
    case.close(got[1], attention)

    dgraph = case.rounded(oracle.pad(case.floats(*graph.shape[:3], joints, joints)))
    saved = case.rounded(attention)
    got = case.run(AdaptiveGraphBackward, dgraph, e, *similarity, alpha, saved, case.bodies)
    for pair in zip(got, case.gradients(graph, dgraph, e, parameter, base, alpha), strict=True):
        case.close(*pair, slack=4)


@pytest.mark.parametrize(
    ("weights", "shape"),
    [
        (SKIPPING, (21, 25, 8, 3, 2, True)),
        (None, (1, 5, 4, 3, 4, True)),
        (SKIPPING, (7, 64, 6, 1, 4, True)),
        (None, (3, 7, 72, 2, 1, True)),
        (SKIPPING, (9, 17, 5, 3, 1, False)),
        (None, (4, 33, 64, 2, 2, False)),
    ],
)
def test_adaptive_graph(kernels, weights, shape):
    check_graph(Case(kernels, 3, weights), *shape)


@any_shape
@given(
    frames=st.integers(1, 20),
    joints=st.integers(4, 64),
    depth=st.integers(1, 26),
    subsets=st.integers(1, 3),
    segments=st.integers(1, 6),
    motion=st.booleans(),
    weights=BODIES,
)
def test_any_shape(cpu_kernels, frames, joints, depth, subsets, segments, motion, weights):
    check_graph(Case(cpu_kernels, frames, weights), frames, joints, depth, subsets, segments, motion)
