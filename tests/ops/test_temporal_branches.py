"""The branches on every back end against the float64 oracle, into NaN-filled outputs."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from astm_fast import ops, use_backend
from astm_fast.kernels.interface import Activation
from astm_fast.ops.temporal_branches import TemporalBranches, TemporalBranchesBackward
from benchmarks.workloads import randomise, relative_error
from tests.ops import oracle
from tests.ops.harness import (
    BODIES,
    SKIPPING,
    Case,
    any_shape,
    assert_like_float64,
    check_forward,
    check_input_gradient,
)

pytestmark = pytest.mark.usefixtures("guard_bands")


def tmgm(channels):
    """The taps, dilations, pool and widths of ASTM-Net's branches."""
    return 5, (1, 3), 5, (channels // 4,) * 4


def check_branches(case, frames, joints, branches, stride, parts):
    taps, dilations, pool, widths = branches
    channels, side = sum(widths), max(widths[:-2])
    z, affine = case.rows(frames, joints, channels), case.affine(channels, channels - widths[-1])
    z[:, 1:3] = z[:, 1:2]  # a tie for the pool
    weight = case.values(len(dilations) * taps, side, side, scale=(taps * side) ** -0.5).requires_grad_()
    normed, geometry = oracle.before_relu(z, affine).requires_grad_(), (dilations, pool, widths, stride)
    expected = oracle.temporal_branches(normed, weight, *geometry)
    check_forward(case, TemporalBranches, (z, affine), weight, geometry, expected, parts)

    grad = case.gradient(expected, normed=parts > 1)
    dnormed, dweight = case.gradients(expected, grad, normed, weight)
    dz, sums, got = case.run(TemporalBranchesBackward, grad, z, affine, weight, *geometry, case.bodies, True)
    check_input_gradient(case, (dz, sums, None), dnormed, z, Activation(affine))
    case.close(got, dweight)


@pytest.mark.parametrize(
    ("weights", "shape"),
    [
        (None, (1, 5, tmgm(4), 1, 1)),
        (SKIPPING, (13, 17, tmgm(64), 1, 2)),
        (SKIPPING, (9, 7, tmgm(40), 2, 3)),
        (None, (4, 3, tmgm(288), 2, 2)),
        pytest.param(SKIPPING, (9, 3, (5, (1, 2), 3, (8, 8, 8, 8)), 2, 2), id="CTR-GCN"),
        pytest.param(SKIPPING, (10, 3, (3, (1, 2, 3, 4), 3, (14, 10, 10, 10, 10, 10)), 2, 3), id="ST-GCN++"),
        pytest.param(None, (11, 2, (1, (5,), 9, (3, 70, 0)), 3, 2), id="a wide pool"),
        pytest.param(None, (5, 2, (7, (2, 1, 9), 1, (2, 37, 5, 0, 41)), 1, 1), id="no pool"),
    ],
)
def test_temporal_branches(kernels, weights, shape):
    check_branches(Case(kernels, 1, weights), *shape)


@pytest.mark.parametrize("stride", [1, 2, 3, 4, 6, 7])
def test_any_stride(cpu_kernels, stride):
    for frames, channels in ((2, 20), (19, 280), (23, 360)):
        check_branches(Case(cpu_kernels, stride, SKIPPING), frames, 3, tmgm(channels), stride, 2)


@any_shape
@given(
    frames=st.integers(1, 20),
    joints=st.integers(4, 64),
    taps=st.sampled_from([1, 3, 5, 9]),
    convolutions=st.lists(st.tuples(st.integers(1, 7), st.integers(1, 40)), min_size=1, max_size=8),
    pool=st.sampled_from([1, 3, 5, 7, 9]),
    others=st.tuples(st.integers(0, 40), st.integers(0, 40)),
    stride=st.integers(1, 3),
    parts=st.integers(1, 3),
    weights=BODIES,
)
def test_any_shape(cpu_kernels, frames, joints, taps, convolutions, pool, others, stride, parts, weights):
    dilations, widths = zip(*convolutions, strict=True)
    branches = taps, dilations, pool, widths + others
    check_branches(Case(cpu_kernels, frames, weights), frames, joints, branches, stride, parts)


class Layers(nn.Module):
    """The branches as CTR-GCN and ST-GCN++ write them: PyTorch's layers, each convolution with a bias."""

    def __init__(self, widths, taps, dilations, pool):
        super().__init__()
        self.widths, self.dilations, self.pool = widths, dilations, pool
        self.reduce = nn.Linear(5, sum(widths))
        self.reduce_norm, self.norm = nn.BatchNorm1d(sum(widths[:-1])), nn.BatchNorm1d(sum(widths))
        self.convs = nn.ModuleList(
            nn.Conv1d(width, width, size, stride=2, padding=size // 2 * dilation, dilation=dilation)
            for width, size, dilation in zip(widths[:-2], taps, dilations, strict=True)
        )

    def forward(self, x):
        sequences = self.reduce(x).permute(0, 2, 3, 1).flatten(0, 1)
        normed, last = sequences.split([sum(self.widths[:-1]), self.widths[-1]], 1)
        *inputs, to_pool = self.reduce_norm(normed).relu().split(self.widths[:-1], 1)
        results = [conv(z) for conv, z in zip(self.convs, inputs, strict=True)]
        results += nn.functional.max_pool1d(to_pool, self.pool, 2, self.pool // 2), last[..., ::2]
        return self.norm(torch.cat(results, 1)).unflatten(0, (len(x), -1)).permute(0, 3, 1, 2)

    def on_the_op(self, x):
        reduce_bias, last_bias = self.reduce.bias.split([sum(self.widths[:-1]), self.widths[-1]])
        bias = torch.cat([*(conv.bias for conv in self.convs), x.new_zeros(self.widths[-2]), last_bias])
        options = {"dilations": self.dilations, "pool": self.pool, "widths": self.widths}
        options |= {"reduce_bias": reduce_bias, "bias": bias, "norm": self.norm}
        weights = [conv.weight for conv in self.convs]
        return ops.temporal_branches(x, self.reduce.weight, self.reduce_norm, weights, 2, **options)


@pytest.mark.parametrize("training", [True, False])
def test_the_public_op_equals_pytorchs_layers(kernels, training):
    layers = randomise(Layers((6, 4, 3, 2, 5), (3, 5, 3), (1, 2, 4), 3)).train(training)
    assert_like_float64(kernels, layers, (2, 9, 3, 5), Layers.on_the_op, Layers.forward)


@pytest.mark.filterwarnings("ignore:astm_fast runs temporal_branches on the slower")
def test_a_pool_beyond_the_kernels_takes_the_reference():
    layers, x = randomise(Layers((4, 3, 2), (3,), (2,), 11)), torch.randn(2, 14, 3, 5)
    assert relative_error(layers.on_the_op(x), layers(x)) < 1e-5
    with use_backend("cpu"), pytest.raises(ValueError, match="a pool of up to 9 frames, not 11"):
        layers.on_the_op(x)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dilations": (1,)}, "a dilation for each of 2 convolutions"),
        ({"dilations": (1, 0)}, "a dilation of 1 to"),
        ({"pool": 4}, "an odd number of frames"),
        ({"widths": (2, 2, 2, 3)}, "8 channels in all"),
        ({"widths": (3, 1, 2, 2)}, r"widths of the convolutions, \(2, 2\)"),
        ({"widths": (2, 2, 1, 3)}, "a norm of 5 channels"),
        ({"reduce_bias": torch.ones(8)}, r"reduce_bias of shape \(6\)"),
    ],
)
def test_wrong_arguments_say_what_was_expected(options, message):
    x, weight = torch.ones(2, 4, 3, 8), torch.ones(2, 2, 2, 3)
    with pytest.raises(ValueError, match=message):
        ops.temporal_branches(x, torch.eye(8), nn.BatchNorm1d(6), weight, **options)


def test_numpy_integers_serve_as_sizes():
    args = torch.randn(2, 6, 3, 8), torch.randn(8, 8), nn.BatchNorm1d(6), torch.randn(2, 2, 2, 3)
    options = {"dilations": np.array([1, 2]), "pool": np.int64(3), "widths": np.full(4, 2)}
    expected = ops.temporal_branches(*args, 2, dilations=(1, 2), pool=3)
    assert torch.equal(ops.temporal_branches(*args, np.int64(2), **options), expected)
