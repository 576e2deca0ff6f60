"""Every kernel, forward and backward, against the float64 reference, on a small input."""

import concurrent.futures
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor, nn

from astm_fast.backends.interface import Similarity, allows_tf32
from astm_fast.layouts import get_layout
from astm_fast.ops.activate import Value, add_relu, fork, materialize
from astm_fast.ops.adaptive_graph import fuse_graph, motion_similarity
from astm_fast.ops.context import Context
from astm_fast.ops.graph_aggregate import aggregate_norm, pad_graph
from astm_fast.ops.high_order_features import (
    STREAMS,
    high_order_features_reference,
    launch,
    native_module,
)
from astm_fast.ops.temporal_branches import branches_norm
from astm_fast.ops.temporal_conv import conv_norm

_BODIES, _FRAMES, _JOINTS, _WIDTH, _SUBSETS = 4, 13, 25, 64, 3
# In float32, the order of a sum and a GPU's approximate `exp` alone can cost several times PyTorch's error.
_LEAST_ALLOWANCE = 2e-5


class Result(NamedTuple):
    """Relative errors against float64: the kernels', and PyTorch's at the same precision."""

    op: str
    part: str
    error: float
    pytorch_error: float
    passed: bool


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
        gain, bias, mean, var = self.noise(4, channels, scale=0.25)
        norm.load_state_dict(
            norm.state_dict()
            | {"weight": 1 + gain, "bias": bias, "running_mean": mean, "running_var": 1 + var.abs()}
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


def _branches(x: Tensor, make: _Inputs, context: Context) -> Value:
    q = _WIDTH // 4
    x_in = add_relu(
        conv_norm(x, make.tensor(_WIDTH, _WIDTH, scale=0.1), None, make.norm(), 1, context), x, context
    )
    reduce, weight = make.tensor(_WIDTH, _WIDTH, scale=0.1), make.tensor(2, q, q, 5, scale=0.1)
    return branches_norm(x_in, reduce, make.norm(3 * q), weight, make.norm(), 2, context)


def _conv(x: Tensor, make: _Inputs, context: Context) -> Value:
    return conv_norm(x, make.tensor(_WIDTH, _WIDTH, 9, scale=0.05), None, make.norm(), 2, context)


_Op = Callable[[Tensor, _Inputs, Context], Value]
_OPS: dict[str, _Op] = {
    "adaptive_graph": _motion_graph,
    "adaptive_graph (AGCN)": _agcn_graph,
    "graph_aggregate": _aggregate,
    "temporal_branches": _branches,
    "temporal_conv": _conv,
}


def _outcome(op: _Op, backend: str, device: torch.device, dtype: torch.dtype) -> dict[str, list[Tensor]]:
    """What an op gives in training and in inference. Parameters are at least float32, as under autocast."""
    found: dict[str, list[Tensor]] = {}
    for training in (True, False):
        make = _Inputs(device, torch.promote_types(dtype, torch.float32), training)
        context = Context(backend, dtype)
        x = make.tensor(_BODIES, _FRAMES, _JOINTS, _WIDTH)
        with (
            torch.set_grad_enabled(training),
            torch.autocast(device.type, dtype, enabled=dtype.itemsize == 2),
        ):
            out = materialize(op(x.to(dtype), make, context), context)
        if training:
            grads = torch.autograd.grad(out, make.leaves, make.noise(*out.shape).to(out.dtype))
            found |= {"forward": [out, *make.statistics], "backward": list(grads)}
        else:
            found["inference"] = [out]
    return found


def compare(
    op: str, part: str, got: list[Tensor], pytorch: list[Tensor], exact: list[Tensor], eps: float
) -> Result:
    """A kernel passes with at most three times PyTorch's error, plus rounding, on its worst tensor."""

    def worst(tensors: list[Tensor]) -> float:
        pairs = zip(tensors, exact, strict=True)
        return torch.stack([(a.detach().cpu() - b).norm() / b.norm() for a, b in pairs]).max().item()

    error, pytorch_error = worst(got), worst(pytorch)
    return Result(op, part, error, pytorch_error, error <= 3 * pytorch_error + max(4 * eps, _LEAST_ALLOWANCE))


def check_kernels(backend: str, device: torch.device, dtype: torch.dtype) -> Iterator[Result]:
    tf32 = device.type == "cuda" and dtype == torch.float32 and allows_tf32()
    eps = torch.finfo(torch.float16 if tf32 else dtype).eps
    for name, op in _OPS.items():
        exact = _outcome(op, "reference", torch.device("cpu"), torch.float64)
        got, pytorch = (_outcome(op, path, device, dtype) for path in (backend, "reference"))
        for part, expected in exact.items():
            yield compare(name, part, got[part], pytorch[part], expected, eps)


def check_features(device: torch.device, module: ModuleType | None = None) -> Iterator[Result]:
    """The feature kernel on every stream, with a missing joint and an absent person, if it is built."""
    x, layout = (
        _Inputs(device, torch.float32, False).noise(_BODIES, 3, _FRAMES, _JOINTS, 2),
        get_layout("ntu25"),
    )
    x[0, :, 3, 7], x[1, ..., 1] = torch.nan, 0
    if module := module or native_module(x):
        got, streams = launch(module, x, x.shape, layout, list(STREAMS), False), list(STREAMS)
        pytorch, exact = (
            high_order_features_reference(points, layout, streams) for points in (x, x.cpu().double())
        )
        yield compare("high_order_features", "forward", [got], [pytorch], [exact], torch.finfo(x.dtype).eps)


def failure_of(check: Iterator[Result]) -> str | None:
    """Context a check up to its first failure, and describe that.

    The check has a thread of its own, free of the caller's grad mode, autocast, hooks and tracing.
    """

    def attempt() -> str | None:
        # The caller may be autograd's one thread for the device, which is then not free for our backward.
        with torch.autograd.set_multithreading_enabled(False):
            return next((f"{r.op} ({r.part}) is off by {r.error:.1e}" for r in check if not r.passed), None)

    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        try:
            return thread.submit(attempt).result()
        except Exception as error:  # whatever keeps a kernel from compiling or launching
            return f"{type(error).__name__}: {error}"
