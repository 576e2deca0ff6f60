"""Values whose norm is still to be applied, norms that are not plain, and ops that fall back alone."""

import sys

import pytest
import torch
import torch.autograd.forward_ad as forward_ad
from torch import nn
from torch.nn.utils import prune

from astm_fast import ops, use_backend
from astm_fast.ops.activate import add_relu, fork, materialize
from astm_fast.ops.adaptive_graph import fuse_graph, motion_similarity
from astm_fast.ops.batch_norm import is_plain_norm
from astm_fast.ops.channel_graph import channel_graph_norm, make_topology
from astm_fast.ops.context import Context
from astm_fast.ops.graph_aggregate import aggregate_norm
from astm_fast.ops.temporal_branches import branches_norm
from astm_fast.ops.temporal_conv import conv_norm
from benchmarks.workloads import relative_error

WIDTH, JOINTS = 8, 5


class Clamped(nn.BatchNorm1d):
    def forward(self, x):
        return super().forward(x).tanh()


def hooked(channels):
    norm = nn.BatchNorm1d(channels)
    norm.register_forward_hook(lambda _, args, out: out.sin())
    return norm


NORMS = {
    "subclass": Clamped,
    "hooked": hooked,
    "pruned": lambda channels: prune.l1_unstructured(nn.BatchNorm1d(channels), "weight", 0.5),
    "no gamma": lambda channels: nn.BatchNorm1d(channels, affine=False),
    "layer norm": nn.LayerNorm,
    "identity": nn.Identity,
}


class Chain(nn.Module):
    """Every op once, each with a norm."""

    def __init__(self, norm=nn.BatchNorm1d):
        super().__init__()
        torch.manual_seed(0)
        shapes = {"reduce": (2, 4, WIDTH), "theta": (2, 6, 4), "phi": (2, 6, 4), "base": (2, JOINTS, JOINTS)}
        shapes |= {"alpha": (2,), "mix": (2, WIDTH, WIDTH), "bias": (WIDTH,), "taps": (WIDTH, WIDTH, 3)}
        shapes |= {"split": (WIDTH, WIDTH), "branches": (2, 2, 2, 5), "shortcut": (WIDTH, WIDTH)}
        shapes |= {"joint_bias": (1, JOINTS, WIDTH), "embedding": (2, 2, 3, WIDTH), "expand": (2, WIDTH, 3)}
        shapes |= {"embedding_bias": (2, 2, 3), "graph_bias": (2, WIDTH), "value_bias": (2, WIDTH)}
        shapes |= {"values": (2, WIDTH, WIDTH)}
        for name, shape in shapes.items():
            setattr(self, name, nn.Parameter(torch.randn(shape) / 2))
        self.norms = nn.ModuleList(norm(width) for width in (WIDTH, WIDTH, 6, WIDTH, WIDTH, WIDTH))
        for parameter in self.norms.parameters():
            parameter.data.uniform_(0.5, 1.5)

    def forward(self, x, context):
        similarity = motion_similarity(self.theta, self.phi)
        graph = fuse_graph(x, self.reduce, similarity, self.base, self.alpha, 2, context)
        y = aggregate_norm(x, graph, self.mix, self.bias, self.norms[0], context, self.joint_bias)
        y = materialize(add_relu(y, x, context), context)
        biases = self.embedding_bias, self.graph_bias, self.value_bias
        topology = make_topology(self.base, self.expand, *biases, context)
        y = channel_graph_norm(y, self.embedding, self.values, topology, self.norms[5], context)
        y = add_relu(y, x, context)
        y = add_relu(conv_norm(y, self.taps, self.bias, self.norms[1], 1, context), None, context)
        y = branches_norm(y, self.split, self.norms[2], self.branches, self.norms[3], 1, context)
        shortcut = conv_norm(x, self.shortcut, None, self.norms[4], 1, context, shortcut=True)
        with_own_relu = add_relu(shortcut, None, context)
        return materialize(add_relu(y, with_own_relu, context), context)


def outcome(model, x, context):
    """The output, all gradients as one vector, and the running statistics."""
    out = context.filled_in(model(x, context))
    if not torch.is_grad_enabled():
        return [out]
    grads = torch.autograd.grad(out.sin().sum(), list(model.parameters()))
    statistics = [buffer for name, buffer in model.named_buffers() if "running" in name]
    return [out, torch.cat([grad.flatten() for grad in grads]), *statistics]


def assert_like_the_reference(norm, x, context, training=True):
    with torch.set_grad_enabled(training):
        got = outcome(Chain(norm).train(training), x, context)
        expected = outcome(
            Chain(norm).double().train(training), x.double(), Context("reference", torch.float64)
        )
    for a, b in zip(got, expected, strict=True):
        assert relative_error(a, b) < 1e-4


def bodies(count=4):
    return torch.randn(count, 6, JOINTS, WIDTH, generator=torch.Generator().manual_seed(1))


@pytest.mark.parametrize("training", [True, False])
def test_a_shortcut_keeps_its_own_relu(training):
    assert_like_the_reference(nn.BatchNorm1d, bodies(), Context("cpu", torch.float32), training)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("norm", NORMS)
def test_any_module_may_take_a_norms_place(norm, training):
    assert not is_plain_norm(NORMS[norm](4))
    assert_like_the_reference(NORMS[norm], bodies(), Context("cpu", torch.float32), training)


def test_which_norms_are_plain():
    parametrised = nn.utils.parametrize.register_parametrization(nn.BatchNorm1d(4), "weight", nn.Softplus())
    assert all(map(is_plain_norm, [nn.BatchNorm1d(4), nn.SyncBatchNorm(4), parametrised]))
    patched = nn.BatchNorm1d(4)
    patched.forward = torch.tanh
    assert not is_plain_norm(patched)


def test_a_norm_of_another_width_is_refused():
    with pytest.raises(ValueError, match="expected a norm of 8 channels"):
        conv_norm(bodies(), torch.eye(WIDTH), None, nn.BatchNorm1d(4), 1, Context("cpu", torch.float32))


USES = {
    "materialize": materialize,
    "fork": lambda value, context: fork(value, 2, context),
    "main": lambda value, context: add_relu(value, None, context),
    "shortcut": lambda value, context: add_relu(unfinished(context), value, context),
    "convolution": lambda value, context: conv_norm(value, torch.eye(WIDTH), None, None, 1, context),
}


def unfinished(context, training=True):
    norm, graph = nn.BatchNorm1d(WIDTH).train(training), torch.ones(4, 1, 1, 8, 8)
    return aggregate_norm(bodies(), graph, torch.eye(WIDTH)[None], None, norm, context)


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("state", ["normed", "activated", "inference"])
def test_a_second_use_is_refused(use, state):
    context = Context("cpu", torch.float32)
    with torch.set_grad_enabled(state != "inference"):
        value = unfinished(context, training=state != "inference")
        if state == "activated":
            value = add_relu(value, None, context)
        USES[use](value, context)
        with pytest.raises(RuntimeError, match="used twice"):
            USES[use](value, context)


@pytest.mark.filterwarnings("ignore:astm_fast runs")
@pytest.mark.parametrize("op", ["adaptive_graph", "graph_aggregate", "channel_graph"])
def test_an_op_falls_back_alone_among_skipped_bodies(op, monkeypatch, guard_bands):
    monkeypatch.setattr(sys.modules[f"astm_fast.ops.{op}"], "why_not", lambda *_: "it says so")
    x, absent = bodies(6), torch.tensor([[False, True], [False, True], [False, True]])
    x[1::2] = x[1]
    context = Context("cpu", torch.float32, torch.tensor([1.0, 3, 1, 0, 1, 0]), absent=absent)
    assert_like_the_reference(nn.BatchNorm1d, x, context)
    with use_backend("cpu"), pytest.raises(ValueError, match=f"cannot run {op} on this input: it says so"):
        Chain()(x, context)


def test_forward_mode_and_transforms_take_the_reference():
    x, graph, weight = bodies(), torch.randn(4, 2, 1, JOINTS, JOINTS), torch.randn(2, 3, WIDTH)
    tangent = torch.randn_like(weight)
    expected = ops.graph_aggregate(x, graph, tangent)
    with torch.no_grad(), forward_ad.dual_level():
        out = ops.graph_aggregate(x, graph, forward_ad.make_dual(weight, tangent))
        assert relative_error(forward_ad.unpack_dual(out).tangent, expected) < 1e-5
    mapped = torch.vmap(lambda weight: ops.graph_aggregate(x, graph, weight))(torch.stack([weight, tangent]))
    assert relative_error(mapped[1], expected) < 1e-5
