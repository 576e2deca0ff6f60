"""Each public op on the CPU kernels and on its reference, forward and backward."""

import functools

import pytest
import torch

from astm_fast import nn, ops, use_backend
from astm_fast.layouts import get_layout
from benchmarks import baseline
from benchmarks.workloads import Case, randomise, relative_error

BODIES, LAYOUT = 4, get_layout("ntu25")
STREAMS = ["joint9", "bone9", "motion9"]


def adaptive_graph(x):
    layer = randomise(nn.ASGM(x.shape[3], x.shape[3], LAYOUT.adjacency()))
    tensors = x, layer.reduce, layer.theta, layer.phi, layer.learned_graph, layer.alpha
    return functools.partial(ops.adaptive_graph, *tensors), tensors


def graph_aggregate(x):
    layer = randomise(nn.ASGM(x.shape[3], x.shape[3], LAYOUT.adjacency()))
    tensors = x, torch.rand(BODIES, 3, 4, x.shape[2], x.shape[2], requires_grad=True), layer.weight
    return functools.partial(ops.graph_aggregate, *tensors), tensors


def temporal_branches(x):
    layer = randomise(nn.TMGM(x.shape[3]))
    op = functools.partial(ops.temporal_branches, x, layer.reduce, layer.reduce_norm, layer.weight)
    return op, (x, layer.reduce, layer.weight, *layer.reduce_norm.parameters())


def prepared(op, inputs, direction):
    """A function that runs one direction of `op` alone, and returns its tensors."""
    if direction == "forward":
        return torch.no_grad()(lambda: [op()])
    out = op()
    grad = torch.randn(out.shape, generator=torch.Generator().manual_seed(1))
    return lambda: torch.autograd.grad(out, inputs, grad, retain_graph=True)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize(("frames", "width"), [(64, 64), (16, 256), (300, 64), (75, 256)])
@pytest.mark.parametrize("make", [adaptive_graph, graph_aggregate, temporal_branches])
def test_op(benchmark, make, frames, width, direction, backend):
    """The shapes are those of ASTM-Net's first and last blocks, for clips of 64 and 300 frames."""
    benchmark.group = f"{make.__name__} {direction}, {frames} frames, width {width}"
    torch.manual_seed(0)
    op, inputs = make(torch.randn(BODIES, frames, LAYOUT.num_joints, width, requires_grad=True))
    with use_backend("reference"):
        expected = prepared(op, inputs, direction)()
    with use_backend(backend):
        run = prepared(op, inputs, direction)
        errors = [relative_error(*pair) for pair in zip(run(), expected, strict=True)]
        assert max(errors) < (1e-5 if direction == "forward" else 5e-3)  # rounding flips a few ReLUs
        benchmark(run)


@pytest.mark.parametrize(
    "function", [baseline.high_order_features, ops.high_order_features], ids=["eager", "ours"]
)
@pytest.mark.parametrize("frames", [64, 300])
def test_high_order_features(benchmark, frames, function):
    benchmark.group = f"high_order_features, {frames} frames"
    x, _ = Case(False, 32, frames=frames).clips()
    expected = baseline.high_order_features(x.double(), LAYOUT, STREAMS)
    with use_backend("cpu"):
        assert relative_error(function(x, LAYOUT, STREAMS), expected) < 1e-5
        benchmark(function, x, LAYOUT, STREAMS)
