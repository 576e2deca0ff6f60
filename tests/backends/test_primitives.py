"""Every primitive of every back end against the float64 oracle, into NaN-filled outputs with guard bands."""

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from astm_fast.backends import oracle, primitives
from astm_fast.backends.interface import Activation, Gradient, Norm, Similarity, Weight
from astm_fast.backends.registry import load_backend
from tests.backends.harness import Case

pytestmark = pytest.mark.usefixtures("guard_bands")
SKIPPING = (1, 0, 3)


def check_input_gradient(case, got, expected, x, activation):
    case.close(got[0], expected)
    for sums, raw, affine in zip(got[1:], (x, activation.residual), activation[::2], strict=True):
        assert (sums is None) == (affine is None)
        if affine is not None:
            case.close_sums(sums, expected, raw.detach(), affine)


def check_forward(case, primitive, head, weight, middle, expected, after_parts):
    """With statistics, and then with a packed weight and an activation on the way out."""
    norm = case.norm(expected.shape[3])
    out, affine = case.run(primitive, *head, Weight(weight), *middle, Activation(), norm, case.bodies)
    case.close(out, expected)
    case.close_norm(affine, expected, norm)
    after = case.activation(expected, after_parts)
    packed = load_backend(case.kernels.name).pack(weight.detach().to(case.kernels.device, case.kernels.dtype))
    out, _ = case.run(primitive, *head, Weight(weight, packed), *middle, after, Norm(), case.bodies)
    case.close(out, oracle.before_relu(expected, *after).relu())


def check_conv(case, frames, joints, c_in, c_out, taps, stride, parts):
    x = case.rows(frames, joints, c_in)
    weight = case.values(taps, c_out, c_in, scale=(taps * c_in) ** -0.5).requires_grad_()
    before = case.activation(x, parts)
    summed = (oracle.before_relu(x, *before) if parts else x.clone()).requires_grad_()
    expected = oracle.temporal_conv(summed.relu() if parts else summed, weight, stride)
    norm = case.norm(c_out - c_out // 4)
    out, affine = case.run(primitives.temporal_conv, x, before, Weight(weight), stride, norm, case.bodies)
    case.close(out, expected)
    case.close_norm(affine, expected, norm)

    grad = case.gradient(expected, normed=parts > 0 or stride > 1)
    dsummed, dweight = case.gradients(expected, grad, summed, weight)
    *dx, got = case.run(
        primitives.temporal_conv_backward, grad, x, before, weight, stride, case.bodies, True, True
    )
    check_input_gradient(case, dx, dsummed, x, before)
    case.close(got, dweight)


def check_branches(case, frames, joints, channels, stride, parts):
    z, affine = case.rows(frames, joints, channels), case.affine(channels, channels // 4 * 3)
    z[:, 1:3] = z[:, 1:2]  # a tie for the pool
    weight = case.values(10, channels // 4, channels // 4, scale=channels**-0.5).requires_grad_()
    normed = oracle.before_relu(z, affine).requires_grad_()
    expected = oracle.temporal_branches(normed, weight, stride)
    check_forward(case, primitives.temporal_branches, (z, affine), weight, (stride,), expected, parts)

    grad = case.gradient(expected, normed=parts > 1)
    dnormed, dweight = case.gradients(expected, grad, normed, weight)
    dz, sums, got = case.run(
        primitives.temporal_branches_backward, grad, z, affine, weight, stride, case.bodies, True
    )
    check_input_gradient(case, (dz, sums, None), dnormed, z, Activation(affine))
    case.close(got, dweight)


def check_aggregate(case, frames, joints, c_in, c_out, subsets, segments, parts):
    x = case.rows(frames, joints, c_in).requires_grad_()
    shape = len(x), subsets, min(segments, frames), joints, joints
    graph = case.rounded(oracle.pad(case.floats(*shape) * joints**-0.5)).requires_grad_()
    weight = case.values(subsets, c_out, c_in, scale=c_in**-0.5).requires_grad_()
    expected = oracle.graph_aggregate(x, graph, weight)
    check_forward(case, primitives.graph_aggregate, (x, graph), weight, (), expected, parts)

    grad = case.gradient(expected, normed=parts > 1)
    got = case.run(primitives.graph_aggregate_backward, grad, x, graph, weight, case.bodies, True)
    for pair in zip(got, case.gradients(expected, grad, x, graph, weight), strict=True):
        case.close(*pair)


def check_graph(case, frames, joints, depth, subsets, segments, motion):
    e = case.rows(frames, joints, subsets * depth * (1 if motion else 2)).requires_grad_()
    parameter = case.floats(*((subsets, depth, depth) if motion else (2, subsets, depth))).requires_grad_()
    similarity = Similarity(1 / depth, parameter) if motion else Similarity(depth**-0.5, None, parameter)
    base, alpha = case.floats(subsets, joints, joints).requires_grad_(), case.floats(subsets).requires_grad_()
    graph, attention = oracle.adaptive_graph(e, similarity, base, alpha, segments)
    got = case.run(primitives.adaptive_graph, e, similarity, base, alpha, segments, case.bodies)
    case.close(got[0], graph)
    case.close(got[1], attention)

    dgraph = case.rounded(oracle.pad(case.floats(*graph.shape[:3], joints, joints)))
    saved = case.rounded(attention)
    got = case.run(primitives.adaptive_graph_backward, dgraph, e, similarity, alpha, saved, case.bodies)
    for pair in zip(got, case.gradients(graph, dgraph, e, parameter, base, alpha), strict=True):
        case.close(*pair, slack=4)


@pytest.mark.parametrize(
    ("weights", "shape"),
    [
        (None, (5, 7, 3, 12, 1, 1, 0)),
        (SKIPPING, (7, 25, 64, 64, 1, 1, 2)),
        (SKIPPING, (5, 17, 20, 40, 1, 2, 0)),
        (None, (3, 5, 144, 272, 1, 1, 3)),
        (SKIPPING, (11, 6, 20, 20, 9, 2, 3)),
        (None, (1, 33, 8, 8, 3, 1, 1)),
    ],
)
def test_temporal_conv(kernels, weights, shape):
    check_conv(Case(kernels, 0, weights), *shape)


def test_every_cut_of_a_row_into_vectors(cpu_kernels):
    for width in range(1, 84):
        check_conv(Case(cpu_kernels, width, None), 2, 7, 84 - width, width, 3 - width % 2 * 2, 1, 1)


@pytest.mark.parametrize("stride", [1, 2, 3, 4, 6, 7])
def test_taps_at_any_stride(cpu_kernels, stride):
    """Some frames have no reader. A pass takes one, several or all of the taps, or part of one."""
    for frames, c_in, taps in ((2, 5, 7), (19, 70, 5), (23, 330, 5)):
        case = Case(cpu_kernels, stride, SKIPPING)
        check_conv(case, frames, 3, c_in, c_in + 1, taps, stride, 2)
        check_branches(case, frames, 3, 4 * min(c_in, 90), stride, 2)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(
    "shape",
    [(1, 5, 32, 32, 9, 1, 0), (2, 3, 35, 44, 3, 1, 1), (7, 17, 32, 48, 15, 1, 2), (45, 25, 64, 36, 9, 1, 3)],
)
def test_long_convolutions_in_pairs_of_frames(cpu_kernels, shape, threads, monkeypatch):
    monkeypatch.setattr("torch.get_num_threads", lambda: threads)
    check_conv(Case(cpu_kernels, 7, SKIPPING), *shape)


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
    check_conv(case, frames, joints, c_in, c_out, 1, 1, subsets)
    check_aggregate(case, frames, joints, c_in, c_out, subsets, 4, subsets)


@pytest.mark.parametrize("packed", [False, True])
def test_pruned_channels_of_a_wide_weight_stay_zero(cpu_kernels, packed, monkeypatch):
    monkeypatch.setattr("torch.get_num_threads", lambda: 1)
    case = Case(cpu_kernels, 9, None)
    x, rows, columns = case.rows(12, 25, 512), case.values(1, 512, 512), case.values(1, 512, 512)
    rows[:, 3], columns[:, :, 5] = 0, 0
    weight = Weight(rows, load_backend("cpu").pack(rows.float()) if packed else None)
    out, _ = case.run(primitives.temporal_conv, x, Activation(), weight, 1, Norm(), None)
    dx, *_ = case.run(
        primitives.temporal_conv_backward, Gradient(x), x, Activation(), columns, 1, None, True, False
    )
    assert not out[..., 3].any() and not dx[..., 5].any()
    case.close(out, oracle.temporal_conv(x, rows, 1))


@pytest.mark.parametrize(
    ("weights", "shape"),
    [
        (None, (1, 5, 4, 1, 1)),
        (SKIPPING, (13, 17, 64, 1, 2)),
        (SKIPPING, (9, 7, 40, 2, 3)),
        (None, (4, 3, 288, 2, 2)),
    ],
)
def test_temporal_branches(kernels, weights, shape):
    check_branches(Case(kernels, 1, weights), *shape)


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


@pytest.mark.parametrize(
    ("channels", "parts", "relu", "uses"),
    [(12, 1, False, 1), (3, 1, True, 2), (64, 2, True, 4), (300, 3, True, 3)],
)
def test_activate(kernels, channels, parts, relu, uses):
    case = Case(kernels, 4, SKIPPING)
    x, *terms = (case.rows(5, 7, channels) for _ in range(1 + uses))
    grad = sum(terms)
    activation = case.activation(x, parts)
    summed = oracle.before_relu(x, *activation)
    case.close(
        case.run(primitives.activate, x, activation, relu, case.bodies), summed.relu() if relu else summed
    )
    got = case.run(primitives.activate_backward, terms, x, activation, relu, case.bodies)
    check_input_gradient(case, got, grad * (summed > 0) if relu else grad, x, activation)


def test_running_affine(kernels):
    case = Case(kernels, 6, None)
    norm = case.norm(15, training=False)
    case.close_norm(case.run(primitives.running_affine, norm, 20), case.rows(1, 1, 20), norm)


@settings(
    deadline=None, derandomize=True, database=None, max_examples=20, suppress_health_check=list(HealthCheck)
)
@given(
    frames=st.integers(1, 20),
    joints=st.integers(4, 64),
    c_in=st.integers(1, 70),
    quarter=st.integers(1, 26),
    segments=st.integers(1, 6),
    stride=st.integers(1, 2),
    parts=st.integers(1, 3),
    taps=st.sampled_from([1, 1, 3, 9]),
    weights=st.sampled_from([None, SKIPPING, (0, 2)]),
)
def test_any_shape(cpu_kernels, frames, joints, c_in, quarter, segments, stride, parts, taps, weights):
    case = Case(cpu_kernels, frames, weights)
    check_conv(case, frames, joints, c_in, 4 * quarter, taps, stride, parts - 1)
    check_branches(case, frames, joints, 4 * quarter, stride, parts)
    check_aggregate(case, frames, joints, c_in, 4 * quarter, parts, segments, parts)
    check_graph(case, frames, joints, quarter, parts, segments, stride == 1)
