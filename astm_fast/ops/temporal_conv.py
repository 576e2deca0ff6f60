"""A convolution over frames and the norm after it. With one tap it is the 1x1 convolution."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from astm_fast.backends import primitives
from astm_fast.backends.interface import Activation, Norm, Weight
from astm_fast.ops.activate import Pending, Value, materialize, residual_gradient
from astm_fast.ops.batch_norm import (
    BatchNorm,
    NormBackward,
    call_norm,
    constant_affine,
    describe,
    fusable,
    is_constant,
    norm_reference,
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
        gain: Tensor | None,
        bias: Tensor | None,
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
            x,
            affine,
            *shortcut,
            residual_affine,
            weight.value,
            out if keep and gain is not None else None,
            context.bodies,
        )
        return out, out_affine

    @staticmethod
    def backward(ctx: Any, grad: Tensor, sums: Tensor | None) -> tuple[Tensor | None, ...]:
        x, affine, residual, shortcut_weight, residual_affine, weight, out, bodies = ctx.saved_tensors
        if shortcut_weight is not None:
            residual = project(ctx.backend, residual, Weight(shortcut_weight), bodies)
        if out is None and sums is not None:
            out = project(ctx.backend, x, Weight(weight), bodies, ctx.stride)
        gradient, dnorm = ctx.norm_backward(grad, out, sums)
        before, needs = Activation(affine, residual, residual_affine), ctx.needs_input_grad
        dx, dsums, residual_sums, dweight = primitives.temporal_conv_backward(
            ctx.backend, gradient, x, before, weight, ctx.stride, bodies, needs[0], needs[4]
        )
        dweight = taps_last(dweight, ctx.shape)
        return dx, dsums, residual_gradient(dx, residual), residual_sums, dweight, *dnorm, *(None,) * 6


def fused_conv(
    x: Value,
    weight: Tensor,
    bias: Tensor | None,
    norm: BatchNorm | None,
    stride: int,
    context: Context,
    keep: bool = True,
) -> tuple[Tensor, Tensor | None]:
    """The convolution on the kernels, and the affine that stands for `bias` and the norm, if there is a norm.

    A norm narrower than the result leaves the other channels as they are.
    """
    if isinstance(x, Pending) and x.relu:
        x.consume()
        raw, before, recipe = x.raw, x.activation, x.recipe
    else:
        raw, before, recipe = materialize(x, context), Activation(), None
    values = context.weight(weight, by_tap)
    if is_constant(norm):
        out, _ = primitives.temporal_conv(
            context.backend, raw, before, values, stride, Norm(), context.bodies
        )
        return out, None if norm is None else constant_affine(norm, bias, weight.shape[0], context)
    spec = describe(norm, bias)
    return TemporalConv.apply(
        raw, *before, weight, *spec[:3], spec[3:], values, stride, recipe, keep, context
    )


def conv_norm(
    x: Value,
    weight: Tensor,
    bias: Tensor | None,
    norm: nn.Module | None,
    stride: int,
    context: Context,
    shortcut: bool = False,
) -> Value:
    """`norm(conv(x) + bias)`. The 1x1 product of a `shortcut` may be redone in backward, to save memory."""
    if not context.fused:
        return norm_reference(temporal_conv_reference(materialize(x, context), weight, stride), bias, norm)
    plain = fusable(norm, weight.shape[0])
    if plain is None:
        out, _ = fused_conv(x, weight, None, None, stride, context)
        return call_norm(out, bias, norm, context)
    recipe = None
    cheap = shortcut and stride == 1 and weight.dim() == 2
    if cheap and isinstance(x, Tensor) and torch.is_grad_enabled() and worth_recomputing(x):
        recipe = x.detach(), context.weight(weight, by_tap).value
    out, affine = fused_conv(x, weight, bias, plain, stride, context, keep=recipe is None)
    return Pending(out, Activation(affine), recipe=recipe)
