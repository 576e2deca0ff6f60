"""Each public op alone, with random parameters. A case's `model` is the op, and its batch counts bodies."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from astm_fast import nn, ops, use_backend
from benchmarks.contenders import Outputs
from benchmarks.workloads import Case, randomise

Call = tuple[Callable[[], Tensor], Sequence[Tensor]]  # the op on its arguments, and those with a gradient


def adaptive_graph(x: Tensor, case: Case) -> Call:
    layer = randomise(nn.ASGM(x.shape[3], x.shape[3], case.layout.adjacency()))
    tensors = x, layer.reduce, layer.theta, layer.phi, layer.learned_graph, layer.alpha
    return functools.partial(ops.adaptive_graph, *tensors), tensors


def channel_graph(x: Tensor, case: Case) -> Call:
    layer = randomise(nn.ChannelGraphConv(x.shape[3], x.shape[3], case.layout.adjacency()))
    assert layer.learned_graph is not None
    tensors = x, layer.embedding, layer.expand, layer.learned_graph, layer.weight
    return functools.partial(ops.channel_graph, *tensors), tensors


def graph_aggregate(x: Tensor, case: Case) -> Call:
    layer = randomise(nn.ASGM(x.shape[3], x.shape[3], case.layout.adjacency()))
    graph = torch.rand(len(x), 3, min(4, case.frames), case.joints, case.joints, requires_grad=True)
    tensors = x, graph, layer.weight
    return functools.partial(ops.graph_aggregate, *tensors), tensors


def temporal_branches(x: Tensor, case: Case) -> Call:
    layer = randomise(nn.TMGM(x.shape[3])).train(case.training)
    op = functools.partial(ops.temporal_branches, x, layer.reduce, layer.reduce_norm, layer.weight)
    return op, (x, layer.reduce, layer.weight, *layer.reduce_norm.parameters())


OPS = {make.__name__: make for make in (adaptive_graph, channel_graph, graph_aggregate, temporal_branches)}
# Bodies, frames, joints and width: ASTM-Net's first and last blocks, and shapes that were not tuned on.
SHAPES = [(8, 64, 25, 64), (8, 16, 25, 256), (1, 13, 50, 96), (2, 300, 17, 48), (256, 13, 20, 48)]


def op_cases() -> list[Case]:
    return [
        Case(training, bodies, model=name, frames=frames, joints=joints, widths=(width,))
        for name in OPS
        for bodies, frames, joints, width in SHAPES
        for training in (False, True)
    ]


class OpStep:
    """The op's forward pass and, in a training case, its backward pass."""

    def __init__(self, case: Case, backend: str) -> None:
        assert case.widths
        torch.manual_seed(0)
        x = torch.randn(case.batch, case.frames, case.joints, *case.widths, requires_grad=True)
        self.op, self.inputs = OPS[case.model](x, case)
        self.backend, self.training, self.grad = backend, case.training, torch.randn(self.op().shape)

    def __call__(self) -> Sequence[Tensor]:
        with use_backend(self.backend), torch.set_grad_enabled(self.training):
            out = self.op()
        return out, *(torch.autograd.grad(out, self.inputs, self.grad) if self.training else ())

    def first_outputs(self) -> Outputs:
        out, *grads = self()
        return Outputs(out, torch.cat([grad.flatten() for grad in grads]) if grads else None)
