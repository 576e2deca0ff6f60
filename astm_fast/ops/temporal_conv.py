"""A convolution over frames and the norm after it. With one tap it is the 1x1 convolution."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from astm_fast.backends import primitives
from astm_fast.backends.interface import Activation, Norm, Weight
from astm_fast.ops.activate import Pending, Value, materialize, residual_gradient
from astm_fast.ops.batch_norm import (
    BatchNorm,
    NormBackward,
    batch_norm_reference,
    constant_affine,
    describe,
    is_constant,
)
from astm_fast.ops.context import Context
from astm_fast.ops.weights import by_tap, taps_last


def temporal_conv_reference(x: Tensor, weight: Tensor, stride: int = 1, dilation: int = 1) -> Tensor:
    """`weight` is `(C_out, C_in, taps)`, or `(C_out, C_in)` for one tap."""
    if weight.dim() == 2:
        return F.linear(x[:, ::stride], weight)
    padding = weight.shape[2] // 2 * dilation
    out = F.conv2d(x.permute(0, 3, 1, 2), weight[..., None], None, (stride, 1), (padding, 0), (dilation, 1))
    return out.permute(0, 2, 3, 1)


def project(backend: str, x: Tensor, weight: Weight, bodies: Tensor | None, stride: int = 1) -> Tensor:
    """The bare product, outside autograd."""
    return primitives.temporal_conv(backend, x, Activation(), weight, stride, Norm(), bodies)[0]


def worth_recomputing(x: Tensor) -> bool:
    """Whether a 1x1 product of `x` is better made again than kept: on a GPU, memory is the scarcer."""
    return not x.is_cpu


class TemporalConv(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        affine: Tensor | None,
        residual: Tensor | None,
        residual_affine: Tensor | None,
        parameter: Tensor,
        gain: Tensor,
        bias: Tensor,
        offset: Tensor | None,
        norm_state: tuple[Any, ...],
        weight: Weight,
        stride: int,
        recipe: tuple[Tensor, Tensor] | None,
        keep: bool,
        context: Context,
    ) -> tuple[Tensor, Tensor | None]:
        norm, before = Norm(gain, bias, offset, *norm_state), Activation(affine, residual, residual_affine)
        out, out_affine = primitives.temporal_conv(
            context.backend, x, before, weight, stride, norm, context.bodies
        )
        ctx.backend, ctx.stride, ctx.norm_backward = (
            context.backend,
            stride,
            NormBackward(norm, context.backend),
        )
        ctx.shape = parameter.shape
        shortcut = (residual, None) if recipe is None else recipe
        ctx.save_for_backward(
            x, affine, *shortcut, residual_affine, weight.value, out if keep else None, context.bodies
        )
        return out, out_affine

    @staticmethod
    def backward(ctx: Any, grad: Tensor, sums: Tensor) -> tuple[Tensor | None, ...]:
        x, affine, residual, shortcut_weight, residual_affine, weight, out, bodies = ctx.saved_tensors
        if shortcut_weight is not None:
            residual = project(ctx.backend, residual, Weight(shortcut_weight), bodies)
        if out is None:
            out = project(ctx.backend, x, Weight(weight), bodies, ctx.stride)
        gradient, dnorm = ctx.norm_backward(grad, out, sums)
        before, needs = Activation(affine, residual, residual_affine), ctx.needs_input_grad
        dx, dsums, residual_sums, dweight = primitives.temporal_conv_backward(
            ctx.backend, gradient, x, before, weight, ctx.stride, bodies, needs[0], needs[4]
        )
        dweight = taps_last(dweight, ctx.shape)
        return dx, dsums, residual_gradient(dx, residual), residual_sums, dweight, *dnorm, *(None,) * 6


def fused_conv_norm(
    x: Value,
    weight: Tensor,
    offset: Tensor | None,
    norm: BatchNorm,
    stride: int,
    context: Context,
    keep: bool = True,
) -> Pending:
    """`conv_norm` on the kernels. A norm narrower than the result leaves the other channels as they are."""
    source = x if isinstance(x, Pending) and x.relu else Pending(materialize(x, context), None)
    values = context.weight(weight, by_tap)
    if is_constant(norm):
        before = Activation(*source[1:4])
        out, _ = primitives.temporal_conv(
            context.backend, source.raw, before, values, stride, Norm(), context.bodies
        )
        return Pending(out, constant_affine(norm, offset, weight.shape[0], context))
    spec = describe(norm, offset)
    out, affine = TemporalConv.apply(
        *source[:4], weight, *spec[:3], spec[3:], values, stride, source.recipe, keep, context
    )
    return Pending(out, affine, recipe=None if keep else (source.raw.detach(), values.value))


def conv_norm(
    x: Value,
    weight: Tensor,
    bias: Tensor | None,
    norm: BatchNorm,
    stride: int,
    context: Context,
    shortcut: bool = False,
) -> Value:
    """`norm(conv(x) + bias)`. `shortcut` promises one tap and a plain input, which are cheap to redo."""
    if context.fused:
        redo = shortcut and stride == 1 and worth_recomputing(weight)
        return fused_conv_norm(x, weight, bias, norm, stride, context, keep=not redo)
    out = temporal_conv_reference(materialize(x, context), weight, stride)
    return batch_norm_reference(out if bias is None else out + bias.to(out.dtype), norm)
