"""The four temporal branches of TMGM."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from astm_fast.backends import primitives
from astm_fast.backends.interface import BRANCH_DILATIONS, BRANCH_TAPS, Activation, Norm, Weight
from astm_fast.ops.activate import Deferred, Pending, Value, materialize
from astm_fast.ops.batch_norm import (
    NormBackward,
    batch_norm_reference,
    call_norm,
    constant_affine,
    describe,
    fusable,
    identity_affine,
    is_constant,
    norm_reference,
)
from astm_fast.ops.context import Context, check_shapes, start_context
from astm_fast.ops.temporal_conv import fused_conv, temporal_conv_reference
from astm_fast.ops.weights import by_tap, taps_last


def temporal_branches(
    x: Tensor, reduce: Tensor, reduce_norm: nn.Module, weight: Tensor, stride: int = 1
) -> Tensor:
    """Two dilated convolutions, a max-pool and a 1x1 branch side by side: `(B, ceil(T / stride), V, C)`.

    `x` is `(B, T, V, C)` and `reduce` `(C, C)`, the 1x1 products of all four branches. `reduce_norm` is an
    `nn.BatchNorm1d(3 * C // 4)`, and follows its own training mode. `weight` is `(2, C / 4, C / 4, 5)`:
    branch, out, in, tap.
    """
    channels = check_shapes(x=(x, "B T V C"), reduce=(reduce, "C C"))["C"]
    if channels % 4 or stride < 1:
        raise ValueError(
            f"expected a multiple of 4 channels and a stride of 1 or more, not {channels} and {stride}"
        )
    if not isinstance(reduce_norm, nn.Module):
        raise TypeError(f"expected reduce_norm to be an nn.Module, not {type(reduce_norm).__name__}")
    q = channels // 4
    check_shapes(
        x=(x, "B T V C"),
        weight=(weight, f"2 {q} {q} {BRANCH_TAPS}"),
    )
    context = start_context(x, reduce, x.shape[2])
    return materialize(
        branches_norm(context.take(x), reduce, reduce_norm, weight, None, stride, context), context
    )


def temporal_branches_reference(
    x: Tensor, reduce: Tensor, reduce_norm: nn.Module, weight: Tensor, stride: int = 1
) -> Tensor:
    q = x.shape[3] // 4
    z, plain = F.linear(x, reduce).split([3 * q, q], -1)
    a, b, c = batch_norm_reference(z, reduce_norm).relu().split(q, -1)
    near = temporal_conv_reference(a, weight[0], stride, BRANCH_DILATIONS[0])
    far = temporal_conv_reference(b, weight[1], stride, BRANCH_DILATIONS[1])
    pooled = F.max_pool2d(c.permute(0, 3, 1, 2), (BRANCH_TAPS, 1), (stride, 1), (BRANCH_TAPS // 2, 0))
    return torch.cat([near, far, pooled.permute(0, 2, 3, 1), plain[:, ::stride]], -1)


class TemporalBranches(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        z: Tensor,
        affine: Tensor,
        parameter: Tensor,
        gain: Tensor | None,
        bias: Tensor | None,
        norm_state: tuple[Any, ...],
        weight: Weight,
        stride: int,
        context: Context,
    ) -> tuple[Tensor, Tensor | None]:
        norm = Norm(gain, bias, None, *norm_state)
        out, out_affine = primitives.temporal_branches(
            context.backend, z, affine, weight, stride, Activation(), norm, context.bodies
        )
        ctx.backend, ctx.stride, ctx.norm_backward = (
            context.backend,
            stride,
            NormBackward(norm, context.backend),
        )
        ctx.shape = parameter.shape
        ctx.save_for_backward(z, affine, weight.value, None if gain is None else out, context.bodies)
        return out, out_affine

    @staticmethod
    def backward(ctx: Any, grad: Tensor, sums: Tensor | None) -> tuple[Tensor | None, ...]:
        z, affine, weight, out, bodies = ctx.saved_tensors
        gradient, dnorm = ctx.norm_backward(grad, out, sums)
        dz, dsums, dweight = primitives.temporal_branches_backward(
            ctx.backend, gradient, z, affine, weight, ctx.stride, bodies, ctx.needs_input_grad[2]
        )
        return dz, dsums, taps_last(dweight, ctx.shape), *dnorm[:2], *(None,) * 4


def _reduced(x: Value, reduce: Tensor, reduce_norm: nn.Module, context: Context) -> tuple[Tensor, Tensor]:
    """The branches' 1x1 products, and the affine that stands for their norm."""
    covered = reduce.shape[0] // 4 * 3
    z, affine = fused_conv(x, reduce, None, fusable(reduce_norm, covered), 1, context)
    if affine is not None:
        return z, affine
    normed = call_norm(z[..., :covered], None, reduce_norm, context)
    return torch.cat([normed, z[..., covered:]], 3), identity_affine(z)


def branches_norm(
    x: Value,
    reduce: Tensor,
    reduce_norm: nn.Module,
    weight: Tensor,
    norm: nn.Module | None,
    stride: int,
    context: Context,
) -> Value:
    """The branches and, if there is one, the norm after them."""
    if not context.fused:
        out = temporal_branches_reference(materialize(x, context), reduce, reduce_norm, weight, stride)
        return norm_reference(out, None, norm)
    z, affine = _reduced(x, reduce, reduce_norm, context)
    bodies, frames, joints, channels = z.shape
    values, plain = context.weight(weight, by_tap), fusable(norm, channels)
    if plain is not None and is_constant(plain):

        def launch(after: Activation) -> Tensor:
            return primitives.temporal_branches(
                context.backend, z, affine, values, stride, after, Norm(), context.bodies
            )[0]

        shape = bodies, (frames + stride - 1) // stride, joints, channels
        return Deferred(launch, constant_affine(plain, None, channels, context), shape)
    spec = describe(plain)
    out, out_affine = TemporalBranches.apply(z, affine, weight, *spec[:2], spec[3:], values, stride, context)
    return call_norm(out, None, norm, context) if plain is None else Pending(out, Activation(out_affine))
