"""Every kernel, forward and backward, against the float64 reference, on a small input."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from astm_fast.backends.comparison import Result, compare
from astm_fast.kernels.interface import allows_tf32
from astm_fast.ops.activate import Value, add_relu, fork, materialize
from astm_fast.ops.adaptive_graph import Similarity, fuse_graph, motion_similarity
from astm_fast.ops.channel_graph import channel_graph_norm, make_topology
from astm_fast.ops.context import Context
from astm_fast.ops.graph_aggregate import aggregate_norm, pad_graph
from astm_fast.ops.temporal_branches import branches_norm, describe_branches
from astm_fast.ops.temporal_conv import conv_norm

_BODIES, _FRAMES, _JOINTS, _WIDTH, _SUBSETS = 4, 13, 25, 64, 3


class _Inputs:
    """Tensors and norms from a private generator, the same for every device and precision."""

    def __init__(self, device: torch.device, dtype: torch.dtype, training: bool) -> None:
        self.device, self.dtype, self.training = device, dtype, training
        self.generator = torch.Generator().manual_seed(0)
        self.leaves: list[Tensor] = []
        self.statistics: list[Tensor] = []

    def noise(self, *shape: int, scale: float = 1.0) -> Tensor:
        values = torch.randn(shape, generator=self.generator, dtype=torch.float32, device="cpu") * scale
        return values.bfloat16().to(self.device, self.dtype)  # exact in every precision

    def tensor(self, *shape: int, scale: float = 1.0) -> Tensor:
        self.leaves.append(self.noise(*shape, scale=scale).requires_grad_())
        return self.leaves[-1]

    def norm(self, channels: int = _WIDTH) -> nn.BatchNorm1d:
        norm = nn.BatchNorm1d(channels, device=self.device, dtype=self.dtype).train(self.training)
        gamma, beta, mean, var = self.noise(4, channels, scale=0.25)
        norm.load_state_dict(
            norm.state_dict()
            | {"weight": 1 + gamma, "bias": beta, "running_mean": mean, "running_var": 1 + var.abs()}
        )
        self.leaves += norm.parameters()
        self.statistics += [buffer for buffer in norm.buffers() if buffer.is_floating_point()]
        return norm


def _graph(
    x: Tensor, make: _Inputs, context: Context, embedding: Tensor, similarity: Similarity, segments: int
) -> Value:
    base, alpha = make.tensor(_SUBSETS, _JOINTS, _JOINTS, scale=0.05), make.tensor(_SUBSETS)
    return fuse_graph(x, embedding, similarity, base, alpha, segments, context)[..., :_JOINTS, :_JOINTS]


def _motion_graph(x: Tensor, make: _Inputs, context: Context) -> Value:
    theta, phi = (make.tensor(_SUBSETS, _WIDTH, 8, scale=0.3) for _ in range(2))
    return _graph(
        x, make, context, make.tensor(_SUBSETS, 8, _WIDTH, scale=0.1), motion_similarity(theta, phi), 4
    )


def _agcn_graph(x: Tensor, make: _Inputs, context: Context) -> Value:
    similarity = Similarity(0.5, bias=make.tensor(2, _SUBSETS, 16))
    return _graph(x, make, context, make.tensor(2, _SUBSETS, 16, _WIDTH, scale=0.1), similarity, 1)


def _aggregate(x: Tensor, make: _Inputs, context: Context) -> Value:
    normed = conv_norm(x, make.tensor(_WIDTH, _WIDTH, scale=0.1), None, make.norm(), 1, context)
    x, shortcut = fork(normed, 2, context)
    graph = pad_graph(make.tensor(_BODIES, _SUBSETS, 4, _JOINTS, _JOINTS, scale=0.2), context)
    weight = make.tensor(_SUBSETS, _WIDTH, _WIDTH, scale=0.1)
    return add_relu(aggregate_norm(x, graph, weight, None, make.norm(), context), shortcut, context)


def _joint_bias(x: Tensor, make: _Inputs, context: Context) -> Value:
    graph = pad_graph(make.tensor(_BODIES, _SUBSETS, 1, _JOINTS, _JOINTS, scale=0.2), context)
    weight, joint_bias = make.tensor(_SUBSETS, _WIDTH, _WIDTH, scale=0.1), make.tensor(1, _JOINTS, _WIDTH)
    return aggregate_norm(x, graph, weight, None, make.norm(), context, joint_bias)


def _channel_graph(x: Tensor, make: _Inputs, context: Context) -> Value:
    base, expand = (
        make.tensor(_SUBSETS, _JOINTS, _JOINTS, scale=0.2),
        make.tensor(_SUBSETS, _WIDTH, 8, scale=0.1),
    )
    biases = [make.tensor(*shape, scale=0.2) for shape in ((2, _SUBSETS, 8), *[(_SUBSETS, _WIDTH)] * 2)]
    embedding = make.tensor(2, _SUBSETS, 8, _WIDTH, scale=0.3)
    weight = make.tensor(_SUBSETS, _WIDTH, _WIDTH, scale=0.1)
    topology = make_topology(base, expand, biases[0], biases[1], biases[2], context)
    return add_relu(channel_graph_norm(x, embedding, weight, topology, make.norm(), context), x, context)


def _branches(x: Tensor, make: _Inputs, context: Context) -> Value:
    q = _WIDTH // 4
    x_in = add_relu(
        conv_norm(x, make.tensor(_WIDTH, _WIDTH, scale=0.1), None, make.norm(), 1, context), x, context
    )
    reduce, weight = make.tensor(_WIDTH, _WIDTH, scale=0.1), make.tensor(2, q, q, 5, scale=0.1)
    return branches_norm(x_in, reduce, make.norm(3 * q), weight, make.norm(), 2, context)


def _uneven_branches(x: Tensor, make: _Inputs, context: Context) -> Value:
    reduce = make.tensor(_WIDTH, _WIDTH, scale=0.1)
    weights = [make.tensor(width, width, 3, scale=0.1) for width in (14, 10, 10, 10)]
    branches = describe_branches(_WIDTH, weights, dilations=(1, 2, 3, 4), pool=3)
    return branches_norm(x, reduce, make.norm(_WIDTH - 10), weights, make.norm(), 1, context, branches)


def _conv(x: Tensor, make: _Inputs, context: Context) -> Value:
    return conv_norm(x, make.tensor(_WIDTH, _WIDTH, 9, scale=0.05), None, make.norm(), 2, context)


_Op = Callable[[Tensor, _Inputs, Context], Value]
_OPS: dict[str, _Op] = {
    "adaptive_graph": _motion_graph,
    "adaptive_graph (AGCN)": _agcn_graph,
    "channel_graph": _channel_graph,
    "graph_aggregate": _aggregate,
    "graph_aggregate (bias)": _joint_bias,
    "temporal_branches": _branches,
    "temporal_branches (six)": _uneven_branches,
    "temporal_conv": _conv,
}


def _outcome(op: _Op, backend: str, device: torch.device, dtype: torch.dtype) -> dict[str, list[Tensor]]:
    """What an op gives in training and in inference. Parameters are at least float32, as under autocast."""
    found: dict[str, list[Tensor]] = {}
    for training in (True, False):
        make = _Inputs(device, torch.promote_types(dtype, torch.float32), training)
        context = Context(backend, torch.float32 if backend == "cpu_bf16" else dtype)
        x = make.tensor(_BODIES, _FRAMES, _JOINTS, _WIDTH)
        with (
            torch.set_grad_enabled(training),
            torch.autocast(device.type, dtype, enabled=dtype.itemsize == 2),
        ):
            out = materialize(op(x.to(context.dtype), make, context), context)
        if training:
            grads = torch.autograd.grad(out, make.leaves, make.noise(*out.shape).to(out.dtype))
            found |= {"forward": [out, *make.statistics], "backward": list(grads)}
        else:
            found["inference"] = [out]
    return found


def check_kernels(backend: str, device: torch.device, dtype: torch.dtype) -> Iterator[Result]:
    tf32 = device.type == "cuda" and dtype == torch.float32 and allows_tf32()
    eps = torch.finfo(torch.float16 if tf32 else dtype).eps
    for name, op in _OPS.items():
        exact = _outcome(op, "reference", torch.device("cpu"), torch.float64)
        got, pytorch = (_outcome(op, path, device, dtype) for path in (backend, "reference"))
        for part, expected in exact.items():
            yield compare(name, part, got[part], pytorch[part], expected, eps)
