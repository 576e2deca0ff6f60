"""The channel-wise graph on every back end against the float64 oracle, into NaN-filled outputs."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from astm_fast import ops
from astm_fast.kernels.interface import Activation, Norm
from astm_fast.nn import ChannelGraphConv
from astm_fast.ops.channel_graph import ChannelGraph, ChannelGraphBackward, FrameMean
from benchmarks.workloads import randomise
from tests.ops import oracle
from tests.ops.harness import BODIES, SKIPPING, Case, any_shape, assert_like_float64

pytestmark = pytest.mark.usefixtures("guard_bands")


def check_channel_graph(case, frames, joints, channels, subsets, depth, parts):
    z = case.rows(frames, joints, subsets * channels).requires_grad_()
    e = case.rows(1, joints, 2 * subsets * depth).requires_grad_()
    case.close(case.run(FrameMean, z, case.bodies), z.mean(1, keepdim=True))

    topology = [
        case.floats(subsets, joints, joints) / 4,
        case.floats(subsets, channels, depth) / (4 * depth**0.5),
        case.floats(2 * subsets * depth),
        case.floats(subsets * channels) / 4,
        case.floats(subsets * channels),
    ]
    expected = oracle.channel_graph(z, e, *[tensor.requires_grad_() for tensor in topology])
    norm = case.norm(channels)
    out, affine = case.run(ChannelGraph, z, e, *topology, Activation(), norm, case.bodies)
    case.close(out, expected)
    case.close_norm(affine, expected, norm)
    after = case.activation(expected, parts)
    out, _ = case.run(ChannelGraph, z, e, *topology, after, Norm(), case.bodies)
    case.close(out, oracle.before_relu(expected, *after).relu())

    grad = case.gradient(expected, normed=parts > 1)
    got = case.run(ChannelGraphBackward, grad, z, e, *topology, case.bodies)
    for pair in zip(got, case.gradients(expected, grad, z, e, *topology), strict=True):
        case.close(*pair, slack=2)


@pytest.mark.parametrize(
    ("weights", "shape"),
    [
        (SKIPPING, (7, 25, 20, 3, 8, 3)),
        (None, (18, 17, 64, 3, 16, 2)),
        (SKIPPING, (1, 40, 8, 1, 1, 1)),
        (None, (3, 5, 136, 2, 33, 2)),
    ],
)
def test_channel_graph(kernels, weights, shape):
    if kernels.name == "triton" and not torch.cuda.is_available():
        pytest.skip("too slow for the interpreter")
    check_channel_graph(Case(kernels, 2, weights), *shape)


@pytest.mark.parametrize(
    ("weights", "shape"), [(SKIPPING, (9, 5, 36, 2, 3, 3)), (None, (1, 33, 3, 1, 17, 1))]
)
def test_several_tiles_along_each_axis(kernels, weights, shape):
    check_channel_graph(Case(kernels, 2, weights), *shape)


@pytest.mark.parametrize("threads", [3, 8])
def test_threads_share_a_body(cpu_kernels, threads, monkeypatch):
    monkeypatch.setattr("torch.get_num_threads", lambda: threads)
    check_channel_graph(Case(cpu_kernels, 3, SKIPPING), 3, 6, 72, 3, 4, 2)


@any_shape
@given(
    frames=st.integers(1, 36),
    joints=st.integers(2, 20),
    channels=st.integers(1, 90),
    depth=st.integers(1, 20),
    parts=st.integers(1, 3),
    weights=BODIES,
)
def test_any_shape(cpu_kernels, frames, joints, channels, depth, parts, weights):
    check_channel_graph(Case(cpu_kernels, frames, weights), frames, joints, channels, parts, depth, parts)


def test_the_public_op(kernels):
    def ours(layer, x):
        biases = {"embedding_bias": layer.embedding_bias, "graph_bias": layer.expand_bias, "bias": layer.bias}
        return ops.channel_graph(
            x, layer.embedding, layer.expand, layer.learned_graph, layer.weight, **biases
        )

    def theirs(layer, x):
        z, e = x @ layer.weight.flatten(0, 1).T, x.mean(1, keepdim=True) @ layer.embedding.flatten(0, 2).T
        biases = [bias.flatten() for bias in (layer.embedding_bias, layer.expand_bias, layer.bias)]
        return oracle.channel_graph(z, e, layer.learned_graph, layer.expand, *biases)

    layer = randomise(ChannelGraphConv(12, 12, torch.ones(3, 7, 7).numpy()))
    del layer.alpha, layer.norm
    assert_like_float64(kernels, layer, (2, 5, 7, 12), ours, theirs)


def test_biases_default_to_zero_and_shapes_are_checked():
    arguments = [
        torch.randn(shape) for shape in [(2, 3, 5, 4), (2, 2, 3, 4), (2, 6, 3), (2, 5, 5), (2, 6, 4)]
    ]
    zeros = {
        "embedding_bias": torch.zeros(2, 2, 3),
        "graph_bias": torch.zeros(2, 6),
        "bias": torch.zeros(2, 6),
    }
    assert torch.equal(ops.channel_graph(*arguments), ops.channel_graph(*arguments, **zeros))
    with pytest.raises(ValueError, match=r"graph_bias of shape \(2, 6\)"):
        ops.channel_graph(*arguments, graph_bias=torch.zeros(6, 2))
