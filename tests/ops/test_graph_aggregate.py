"""The graph convolution on every back end against the float64 oracle, into NaN-filled outputs."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from astm_fast import ops
from astm_fast.kernels.interface import Activation, Weight
from astm_fast.ops.graph_aggregate import GraphAggregate, GraphAggregateBackward, why_not
from astm_fast.ops.joint_sums import JointSums
from tests.conftest import on_triton
from tests.ops import oracle
from tests.ops.harness import (
    BODIES,
    SKIPPING,
    Case,
    any_shape,
    check_forward,
)

pytestmark = pytest.mark.usefixtures("guard_bands")


def check_aggregate(case, frames, joints, c_in, c_out, subsets, segments, parts):
    x = case.rows(frames, joints, c_in).requires_grad_()
    shape = len(x), subsets, min(segments, frames), joints, joints
    graph = case.rounded(oracle.pad(case.floats(*shape) * joints**-0.5)).requires_grad_()
    weight = case.values(subsets, c_out, c_in, scale=c_in**-0.5).requires_grad_()
    expected = oracle.graph_aggregate(x, graph, weight)
    check_forward(case, GraphAggregate, (x, graph), weight, (), expected, parts)

    grad = case.gradient(expected, normed=parts > 1)
    got = case.run(GraphAggregateBackward, grad, x, graph, weight, case.bodies, True)
    for pair in zip(got, case.gradients(expected, grad, x, graph, weight), strict=True):
        case.close(*pair)


@pytest.mark.parametrize(
    ("weights", "shape"),
    [
        (SKIPPING, (7, 25, 3, 20, 3, 4, 3)),
        (None, (6, 17, 64, 64, 3, 1, 2)),
        (SKIPPING, (1, 64, 12, 8, 1, 4, 1)),
        (None, (3, 5, 144, 272, 2, 2, 2)),
    ],
)
def test_graph_aggregate(kernels, weights, shape):
    check_aggregate(Case(kernels, 2, weights), *shape)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(
    ("frames", "joints", "c_in", "c_out", "subsets"),
    [(23, 25, 256, 256, 3), (31, 17, 96, 288, 2), (40, 13, 544, 480, 1)],
)
def test_wide_products_in_strassens_blocks(
    cpu_kernels, frames, joints, c_in, c_out, subsets, threads, monkeypatch
):
    """Each thread has enough rows for the scheme, and the last tiles' rows are no multiple of four."""
    monkeypatch.setattr("torch.get_num_threads", lambda: threads)
    case = Case(cpu_kernels, 8, SKIPPING)
    check_aggregate(case, frames, joints, c_in, c_out, subsets, 4, subsets)


@any_shape
@given(
    frames=st.integers(1, 20),
    joints=st.integers(4, 64),
    widths=st.tuples(st.integers(1, 70), st.integers(1, 104)),
    segments=st.integers(1, 6),
    parts=st.integers(1, 3),
    weights=BODIES,
)
def test_any_shape(cpu_kernels, frames, joints, widths, segments, parts, weights):
    check_aggregate(Case(cpu_kernels, frames, weights), frames, joints, *widths, parts, segments, parts)


@pytest.mark.parametrize(("weights", "frames", "joints", "c_out"), [(SKIPPING, 9, 25, 20), (None, 2, 7, 130)])
def test_a_bias_for_each_joint(kernels, weights, frames, joints, c_out):
    if reason := why_not(kernels.name, joints):
        pytest.skip(reason)
    case = Case(kernels, 4, weights)
    x, weight = case.rows(frames, joints, 12), case.values(2, c_out, 12, scale=0.3)
    graph = case.rounded(oracle.pad(case.floats(len(x), 2, 1, joints, joints) * joints**-0.5))
    joint_bias, norm = case.floats(1, joints, c_out).requires_grad_(), case.norm(c_out)
    expected = oracle.graph_aggregate(x, graph, weight) + joint_bias
    out, affine = case.run(
        GraphAggregate, x, graph, Weight(weight), Activation(), norm, case.bodies, joint_bias
    )
    case.close(out, expected)
    case.close_norm(affine, expected, norm)
    for normed in (False, True):
        grad = case.gradient(expected, normed)
        sums = case.gradients(expected.detach() + joint_bias, grad, joint_bias)
        case.close(case.run(JointSums, grad, case.bodies), *sums)


def test_triton_refuses_more_than_64_joints_in_this_op_alone():
    x = torch.randn(1, 2, 65, 4, device="cuda" if torch.cuda.is_available() else "cpu")
    with on_triton("float32"):
        torch.testing.assert_close(ops.temporal_conv(x, torch.eye(4).to(x)), x)
        with pytest.raises(ValueError, match=r"cannot run graph_aggregate .* up to 64 joints"):
            ops.graph_aggregate(x, x.new_ones(1, 1, 1, 65, 65), x.new_ones(1, 4, 4))
