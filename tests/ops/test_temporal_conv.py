"""The convolution on every back end against the float64 oracle, into NaN-filled outputs."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from astm_fast import ops
from astm_fast.backends import load_backend
from astm_fast.kernels.interface import Activation, Gradient, Norm, Weight
from astm_fast.ops.temporal_conv import TemporalConv, TemporalConvBackward
from benchmarks.workloads import randomise
from tests.ops import oracle
from tests.ops.harness import (
    BODIES,
    SKIPPING,
    Case,
    any_shape,
    assert_like_float64,
    check_input_gradient,
)

pytestmark = pytest.mark.usefixtures("guard_bands")


def check_conv(case, frames, joints, c_in, c_out, taps, stride, parts, dilation=1):
    x = case.rows(frames, joints, c_in)
    weight = case.values(taps, c_out, c_in, scale=(taps * c_in) ** -0.5).requires_grad_()
    before = case.activation(x, parts)
    summed = (oracle.before_relu(x, *before) if parts else x.clone()).requires_grad_()
    expected = oracle.temporal_conv(summed.relu() if parts else summed, weight, stride, dilation)
    norm = case.norm(c_out - c_out // 4)
    out, affine = case.run(TemporalConv, x, before, Weight(weight), stride, dilation, norm, case.bodies)
    case.close(out, expected)
    case.close_norm(affine, expected, norm)
    if case.kernels.name != "triton":  # which packs nothing, and takes no `after`
        packed = Weight(weight, load_backend(case.kernels.name).pack(weight.detach().float()))
        after = case.activation(expected, parts)
        out, _ = case.run(TemporalConv, x, before, packed, stride, dilation, Norm(), case.bodies, after)
        case.close(out, oracle.before_relu(expected, *after).relu() if parts else expected)

    grad = case.gradient(expected, normed=parts > 0 or stride > 1)
    dsummed, dweight = case.gradients(expected, grad, summed, weight)
    *dx, got = case.run(
        TemporalConvBackward, grad, x, before, weight, stride, dilation, case.bodies, True, True
    )
    check_input_gradient(case, dx, dsummed, x, before)
    case.close(got, dweight)


@pytest.mark.parametrize(
    ("weights", "shape"),
    [
        (None, (5, 7, 3, 12, 1, 1, 0)),
        (SKIPPING, (7, 25, 64, 64, 1, 1, 2)),
        (SKIPPING, (5, 17, 20, 40, 1, 2, 0)),
        (None, (3, 5, 144, 272, 1, 1, 3)),
        (SKIPPING, (11, 6, 20, 20, 9, 2, 3)),
        (None, (1, 33, 8, 8, 3, 1, 1)),
        (SKIPPING, (12, 5, 32, 40, 3, 1, 2, 4)),
        (None, (9, 4, 6, 10, 5, 2, 0, 2)),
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
        check_conv(Case(cpu_kernels, stride, SKIPPING), frames, 3, c_in, c_in + 1, taps, stride, 2)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(
    "shape",
    [(1, 5, 32, 32, 9, 1, 0), (2, 3, 35, 44, 3, 1, 1), (7, 17, 32, 48, 15, 1, 2), (45, 25, 64, 36, 9, 1, 3)],
)
def test_long_convolutions_in_pairs_of_frames(cpu_kernels, shape, threads, monkeypatch):
    monkeypatch.setattr("torch.get_num_threads", lambda: threads)
    check_conv(Case(cpu_kernels, 7, SKIPPING), *shape)


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize(
    ("threads", "frames", "joints", "c_in", "c_out", "parts"),
    [(1, 6, 3, 32, 32, 0), (3, 13, 5, 35, 44, 1), (2, 47, 25, 32, 49, 3), (3, 16, 2, 170, 32, 2)],
)
def test_nine_taps_in_two_phases(
    cpu_kernels, threads, frames, joints, c_in, c_out, parts, stride, monkeypatch
):
    """A packed weight takes that way, also where the clip ends within a run of eight frames."""
    monkeypatch.setattr("torch.get_num_threads", lambda: threads)
    check_conv(Case(cpu_kernels, 7, SKIPPING), frames, joints, c_in, c_out, 9, stride, parts)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize(
    ("frames", "joints", "c_in", "c_out", "parts"),
    [(23, 25, 256, 256, 3), (31, 17, 96, 288, 2), (40, 13, 544, 480, 1)],
)
def test_wide_products_in_strassens_blocks(
    cpu_kernels, frames, joints, c_in, c_out, parts, threads, monkeypatch
):
    """Each thread has enough rows for the scheme, and the last tiles' rows are no multiple of four."""
    monkeypatch.setattr("torch.get_num_threads", lambda: threads)
    case = Case(cpu_kernels, 8, SKIPPING)
    check_conv(case, frames, joints, c_in, c_out, 1, 1, parts)


@pytest.mark.parametrize("packed", [False, True])
def test_pruned_channels_of_a_wide_weight_stay_zero(cpu_kernels, packed, monkeypatch):
    monkeypatch.setattr("torch.get_num_threads", lambda: 1)
    case = Case(cpu_kernels, 9, None)
    x, rows, columns = case.rows(12, 25, 512), case.values(1, 512, 512), case.values(1, 512, 512)
    rows[:, 3], columns[:, :, 5] = 0, 0
    weight = Weight(rows, load_backend("cpu").pack(rows.float()) if packed else None)
    out, _ = case.run(TemporalConv, x, Activation(), weight, 1, 1, Norm(), None)
    dx, *_ = case.run(TemporalConvBackward, Gradient(x), x, Activation(), columns, 1, 1, None, True, False)
    assert not out[..., 3].any() and not dx[..., 5].any()
    case.close(out, oracle.temporal_conv(x, rows, 1))


@any_shape
@given(
    frames=st.integers(1, 20),
    joints=st.integers(4, 64),
    widths=st.tuples(st.integers(1, 70), st.integers(1, 104)),
    taps=st.sampled_from([1, 1, 3, 5, 9]),
    stride=st.integers(1, 4),
    parts=st.integers(0, 3),
    dilation=st.sampled_from([1, 1, 2, 3, 4, 6, 25]),
    weights=BODIES,
)
def test_any_shape(cpu_kernels, frames, joints, widths, taps, stride, parts, dilation, weights):
    check_conv(Case(cpu_kernels, frames, weights), frames, joints, *widths, taps, stride, parts, dilation)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(("normed", "relu"), [(True, True), (True, False), (False, True)])
def test_the_public_op_equals_pytorchs_layers(kernels, normed, relu, training):
    conv = nn.Conv2d(6, 10, (3, 1), stride=(2, 1), padding=(2, 0), dilation=(2, 1))
    layers = randomise(nn.Sequential(conv, nn.BatchNorm1d(10) if normed else nn.Identity())).train(training)

    def ours(layers, x):
        conv, norm = layers[0], layers[1] if normed else None
        return ops.temporal_conv(x, conv.weight[..., 0], conv.bias, norm, stride=2, dilation=2, relu=relu)

    def theirs(layers, x):
        y = layers[0](x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        y = layers[1](y.flatten(0, 2)).view(y.shape)
        return y.relu() if relu else y

    assert_like_float64(kernels, layers, (2, 7, 3, 6), ours, theirs)


def test_wrong_arguments_say_what_was_expected():
    x, weight = torch.ones(2, 4, 3, 6), torch.ones(8, 6, 3)
    with pytest.raises(ValueError, match="odd number of taps"):
        ops.temporal_conv(x, weight[..., :2])
    with pytest.raises(ValueError, match=r"expected bias of shape \(8\)"):
        ops.temporal_conv(x, weight, torch.ones(6))
    with pytest.raises(ValueError, match="expected a dilation of 1 to"):
        ops.temporal_conv(x, weight, dilation=0)
    with pytest.raises(TypeError, match=r"expected norm to be an nn\.Module"):
        ops.temporal_conv(x, weight, norm=torch.ones(8))
