"""Bodies through a list of modules: fused and skipping where they are closed, as tensors everywhere else."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from astm_fast.backends.recording import noted
from astm_fast.models.bodies import skipping
from astm_fast.nn import Block
from astm_fast.nn.layer import is_closed, product_parameters, treats_bodies_alike
from astm_fast.ops.activate import Value, materialize
from astm_fast.ops.context import Context
from astm_fast.ops.weights import cast_together

# The bodies `(B, T, V, C)` after a chain, with the context that says which of them are still skipped.
Output = tuple[Tensor, Context]
Chain = Callable[[Any, Tensor, Context], Output]


def through(modules: Any, x: Tensor, context: Context) -> Output:
    closed = [context.fused and is_closed(module) for module in modules]
    if context.backend == "triton" and context.constants is None and not torch.compiler.is_compiling():
        parameters = [
            pair
            for module, own in zip(modules, closed, strict=True)
            if own
            for pair in product_parameters(module)
        ]
        context = context._replace(weights=cast_together(context.backend, parameters, context.dtype))

    value: Value = x
    sizes = None  # the joints and channels that a closed block has left in `value`
    for module, own in zip(modules, closed, strict=True):
        if not own:
            value, context = _through_open(module, materialize(value, context), context)
            sizes = None
            continue
        first: Any = module._modules["spatial"] if isinstance(module, Block) else module
        if first is module or sizes != (first.joints, first.in_channels):
            value = materialize(value, context)
            first._check(value)
            value = context.take(value)
        value = module._compute(value, context)
        sizes = None if first is module else (first.joints, first.out_channels)
    return materialize(value, context), context


def _through_open(module: nn.Module, x: Tensor, context: Context) -> Output:
    """The module sees every body. Skipping goes on after it where that changes no result."""
    y = module(context.filled_in(x).contiguous())
    if not isinstance(y, Tensor) or y.dim() != 4 or y.shape[0] != x.shape[0]:
        got = f"shape {tuple(y.shape)}" if isinstance(y, Tensor) else f"a {type(y).__name__}"
        raise ValueError(
            f"a module among the blocks must return a tensor ({len(x)}, frames, joints, channels), "
            f"but {type(module).__name__} returned {got}"
        )
    if context.absent is None:
        return y, context
    if treats_bodies_alike(module):
        return context.present_only(y), context
    if torch.is_grad_enabled():  # bodies may leave it with equal values, and yet with different derivatives
        return y, skipping(context, None)
    still_equal = (y == context.filled_in(y)).all()
    return y, skipping(context, context.absent & still_equal)


def side_by_side(outputs: Sequence[Output]) -> Output:
    """Several chains' channels, joined. Bodies stay skipped if all chains skip the same ones."""
    context = outputs[0][1]
    if all(other.absent is context.absent for _, other in outputs):
        parts = tuple(x for x, _ in outputs)
        return noted(context.backend, "concatenate", torch.cat(parts, 3), parts=parts), context
    return torch.cat([own.filled_in(x) for x, own in outputs], 3), skipping(context, None)
