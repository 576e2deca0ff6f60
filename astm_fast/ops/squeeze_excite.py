"""Squeeze-and-excitation in inference on a CPU, as a kernel, so that the blocks around it can be replayed."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from astm_fast.backends.cpu_guard import guard
from astm_fast.backends.primitive import Backend, empty_like, run
from astm_fast.bindings import forward
from astm_fast.ops.activate import Pending, Value, materialize
from astm_fast.ops.context import Context


class Gate(NamedTuple):
    """The two linear layers: `(hidden, C)` and `(C, hidden)`, each with its bias if it has one."""

    squeeze: Tensor
    squeeze_bias: Tensor | None
    excite: Tensor
    excite_bias: Tensor | None


def has_kernel(context: Context) -> bool:
    """Constants last only in inference, and the kernel has no backward pass and no Triton side."""
    on_cpu = context.fused and context.backend != "triton"
    return on_cpu and context.constants is not None and not torch.compiler.is_compiling()


def squeeze_excite(x: Value, squeeze: nn.Linear, excite: nn.Linear, context: Context) -> Tensor:
    """`x * sigmoid(excite(relu(squeeze(mean of x over frames and joints))))`, if `has_kernel(context)`."""

    def make_gate() -> Gate:
        parameters: Any = squeeze.weight, squeeze.bias, excite.weight, excite.bias
        dense: Any = [None if one is None else one.detach().contiguous() for one in parameters]
        return Gate(*dense)

    if isinstance(x, Pending) and not x.relu:
        x.consume()
        raw, affine = x.raw, x.activation.affine
    else:
        raw, affine = materialize(x, context), None
    gate = context.remember((squeeze, excite), make_gate)
    return run(context.backend, SqueezeExcite(raw, affine, gate, context.bodies))


class SqueezeExcite(NamedTuple):
    """The gated `affine(x)`, in float32 throughout. Compiled code never calls it, so it is no operator."""

    x: Tensor
    affine: Tensor | None
    gate: Gate
    bodies: Tensor | None

    def run(self, backend: Backend) -> Tensor:
        out = empty_like(backend, self.x)
        backend.fill(self, out)
        return out

    def on_cpu(self, kernels: Any, out: Tensor) -> None:
        kernels.squeeze_excite(*forward.squeeze_excite(guard, self, out))
