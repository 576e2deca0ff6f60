"""A convolution over frames and the norm after it. With one tap it is the 1x1 convolution."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from astm_fast.backends import cpu, plain
from astm_fast.backends.cpu_guard import guard
from astm_fast.backends.primitive import (
    Backend,
    empty_floats,
    empty_input_gradient,
    empty_like,
    primitive,
    run,
)
from astm_fast.bindings import forward
from astm_fast.bindings.forward import check_taps, strided_shape
from astm_fast.kernels.interface import Activation, Gradient, InputGradient, Norm, Weight
from astm_fast.ops.activate import Deferred, Pending, Value, add_relu, materialize, residual_gradient
from astm_fast.ops.batch_norm import (
    BatchNorm,
    NormBackward,
    affine_after,
    call_norm,
    constant_affine,
    describe,
    fusable,
    is_constant,
    norm_reference,
)
from astm_fast.ops.context import Context, check_norm, check_shapes, checked_step, start_context
from astm_fast.ops.weights import by_tap, taps_last


def temporal_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    norm: nn.Module | None = None,
    *,
    stride: int = 1,
    dilation: int = 1,
    relu: bool = False,
) -> Tensor:
    """`relu(norm(conv(x) + bias))`: a convolution over each joint's frames, padded with zeros at both ends.

    Args:
        x: `(B, T, V, C_in)`.
        weight: `(C_out, C_in, taps)` with an odd number of taps, or `(C_out, C_in)` for a 1x1 convolution.
        bias: `(C_out,)`.
        norm: a module for rows `(B * T_out * V, C_out)`. The kernels apply an `nn.BatchNorm1d` themselves.
        stride: the frames from one output to the next.
        dilation: the frames from one tap to the next.
        relu: whether a ReLU comes last.

    Returns:
        `(B, T_out, V, C_out)`, with `T_out = ceil(T / stride)`.

    Example:
        >>> x, weight = torch.randn(2, 30, 17, 8), torch.randn(16, 8, 5)
        >>> plain = torch.conv2d(x.movedim(3, 1), weight[..., None], stride=(2, 1), padding=(2, 0))
        >>> torch.allclose(temporal_conv(x, weight, stride=2), plain.movedim(1, 3), atol=1e-3)
        True
    """
    pointwise = isinstance(weight, Tensor) and weight.dim() == 2
    sizes = check_shapes(
        x=(x, "B T V C_in"), weight=(weight, "C_out C_in" if pointwise else "C_out C_in taps")
    )
    check_taps(sizes.get("taps", 1))
    if bias is not None:
        check_shapes(x=(x, "B T V C_in"), bias=(bias, str(sizes["C_out"])))
    check_norm("norm", norm)
    stride, dilation = checked_step("stride", stride), checked_step("dilation", dilation)
    context = start_context(x, weight)
    out = conv_norm(context.take(x), weight, bias, norm, stride, context, dilation=dilation)
    if relu:
        out = add_relu(out, None, context)
    return materialize(out, context)


def temporal_conv_reference(x: Tensor, weight: Tensor, stride: int = 1, dilation: int = 1) -> Tensor:
    """`weight` is `(C_out, C_in, taps)`, or `(C_out, C_in)` for one tap."""
    if weight.dim() == 2:
        return F.linear(x[:, ::stride], weight)
    padding = weight.shape[2] // 2 * dilation
    out = F.conv2d(x.permute(0, 3, 1, 2), weight[..., None], None, (stride, 1), (padding, 0), (dilation, 1))
    return out.permute(0, 2, 3, 1)


def conv_norm(
    x: Value,
    weight: Tensor,
    bias: Tensor | None,
    norm: nn.Module | None,
    stride: int,
    context: Context,
    shortcut: bool = False,
    dilation: int = 1,
) -> Value:
    """`norm(conv(x) + bias)`. The 1x1 product of a `shortcut` may be redone in backward, to save memory."""
    if not context.fused:
        out = temporal_conv_reference(materialize(x, context), weight, stride, dilation)
        return norm_reference(out, bias, norm)
    fused_norm = fusable(norm, weight.shape[0])
    if fused_norm is None:
        out, _ = fused_conv(x, weight, None, None, context, stride, dilation)
        return call_norm(out, bias, norm, context)
    if is_constant(fused_norm) and not shortcut and context.backend != "triton":
        raw, before, _ = _unfinished(x, context)
        call = TemporalConv(
            raw, before, context.weight(weight, by_tap), stride, dilation, Norm(), context.bodies
        )

        def launch(after: Activation) -> Tensor:
            return run(context.backend, call._replace(after=after))[0]

        channels = weight.shape[0]
        return Deferred(
            launch,
            constant_affine(fused_norm, bias, channels, context),
            strided_shape(raw.shape, stride, channels),
        )
    recipe = None
    cheap = shortcut and stride == 1 and weight.dim() == 2
    if cheap and isinstance(x, Tensor) and torch.is_grad_enabled() and worth_recomputing(x):
        recipe = x.detach(), context.weight(weight, by_tap).value
    out, affine = fused_conv(x, weight, bias, fused_norm, context, stride, dilation, keep=recipe is None)
    return Pending(out, Activation(affine), recipe=recipe)


def _unfinished(x: Value, context: Context) -> tuple[Tensor, Activation, tuple[Tensor, Tensor] | None]:
    """What the kernel loads, the activation that it applies meanwhile, and the shortcut's recipe."""
    if isinstance(x, Pending) and x.relu:
        x.consume()
        return x.raw, x.activation, x.recipe
    return materialize(x, context), Activation(), None


def fused_conv(
    x: Value,
    weight: Tensor,
    bias: Tensor | None,
    norm: BatchNorm | None,
    context: Context,
    stride: int = 1,
    dilation: int = 1,
    keep: bool = True,
) -> tuple[Tensor, Tensor | None]:
    """The convolution on the kernels, and the affine that stands for `bias` and the norm, if there is a norm.

    A norm narrower than the result leaves the other channels as they are. `keep` saves the result for the
    norm's backward pass, which otherwise computes it again.
    """
    raw, before, recipe = _unfinished(x, context)
    values = context.weight(weight, by_tap)
    if is_constant(norm):
        out, _ = run(
            context.backend, TemporalConv(raw, before, values, stride, dilation, Norm(), context.bodies)
        )
        return out, None if norm is None else constant_affine(norm, bias, weight.shape[0], context)
    after = describe(norm, bias)
    learned = weight, after.gamma, after.beta, after.bias
    return TemporalConvFunction.apply(
        raw, *before, *learned, after.state(), values, stride, dilation, recipe, keep, context
    )


def project(backend: str, x: Tensor, weight: Weight, bodies: Tensor | None) -> Tensor:
    """The bare 1x1 product, outside autograd."""
    return run(backend, TemporalConv(x, Activation(), weight, 1, 1, Norm(), bodies))[0]


def worth_recomputing(x: Tensor) -> bool:
    """Whether a 1x1 product of `x` is better made again than kept: on a GPU, memory is the scarcer."""
    return not x.is_cpu


class TemporalConvFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        affine: Tensor | None,
        residual: Tensor | None,
        residual_affine: Tensor | None,
        parameter: Tensor,
        gamma: Tensor | None,
        beta: Tensor | None,
        bias: Tensor | None,
        norm_state: tuple[Any, ...],
        weight: Weight,
        stride: int,
        dilation: int,
        recipe: tuple[Tensor, Tensor] | None,
        keep: bool,
        context: Context,
    ) -> tuple[Tensor, Tensor | None]:
        norm, before = Norm(gamma, beta, bias, *norm_state), Activation(affine, residual, residual_affine)
        call = TemporalConv(x, before, weight, stride, dilation, norm, context.bodies)
        out, out_affine = run(context.backend, call)
        ctx.backend, ctx.stride, ctx.dilation, ctx.shape = context.backend, stride, dilation, parameter.shape
        ctx.norm_backward = NormBackward(norm, context.backend)
        shortcut = (residual, None) if recipe is None else recipe
        kept = out if keep and gamma is not None else None
        ctx.save_for_backward(x, affine, *shortcut, residual_affine, weight.value, kept, context.bodies)
        return out, out_affine

    @staticmethod
    def backward(ctx: Any, grad: Tensor, sums: Tensor | None) -> tuple[Tensor | None, ...]:
        x, affine, residual, shortcut_weight, residual_affine, weight, out, bodies = ctx.saved_tensors
        if shortcut_weight is not None:
            residual = project(ctx.backend, residual, Weight(shortcut_weight), bodies)
        if out is None and sums is not None:
            out = project(ctx.backend, x, Weight(weight), bodies)
        gradient, dnorm = ctx.norm_backward(grad, out, sums)
        before = Activation(affine, residual, residual_affine)
        needs = ctx.needs_input_grad[0], ctx.needs_input_grad[4]
        call = TemporalConvBackward(gradient, x, before, weight, ctx.stride, ctx.dilation, bodies, *needs)
        dx, dsums, residual_sums, dweight = run(ctx.backend, call)
        dbefore = dsums, residual_gradient(dx, residual), residual_sums
        return dx, *dbefore, taps_last(dweight, ctx.shape), *dnorm, *(None,) * 7


@primitive("temporal_conv", triton="temporal_conv")
class TemporalConv(NamedTuple):
    """The convolution, zero-padded after `before`. Gives the result and, if there is a norm, its affine.

    Only the CPU kernel takes `after`.
    """

    x: Tensor
    before: Activation
    weight: Weight
    stride: int
    dilation: int
    norm: Norm
    bodies: Tensor | None
    after: Activation = Activation()

    def run(self, backend: Backend) -> tuple[Tensor, Tensor | None]:
        out = empty_like(
            backend, self.x, strided_shape(self.x.shape, self.stride, self.weight.value.shape[1])
        )
        moments = backend.fill(self, out)
        return out, affine_after(backend, out, moments, self.norm)

    def reference(self) -> plain.Results:
        x, weight = plain.activated(self.x, self.before), self.weight.value.permute(1, 2, 0)
        return [plain.activated(temporal_conv_reference(x, weight, self.stride, self.dilation), self.after)]

    def on_cpu(self, kernels: Any, out: Tensor) -> Tensor | None:
        return cpu.fill_result(kernels.temporal_conv, forward.temporal_conv(guard, self, out), out, self.norm)


@primitive("temporal_conv_backward", triton="temporal_conv")
class TemporalConvBackward(NamedTuple):
    """Gives the fields of an `InputGradient`, and the weight's gradient."""

    grad: Gradient
    x: Tensor
    before: Activation
    weight: Tensor
    stride: int
    dilation: int
    bodies: Tensor | None
    needs_dx: bool
    needs_dweight: bool

    def run(self, backend: Backend) -> tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None]:
        dx = InputGradient()
        if self.needs_dx or self.before.affine is not None:
            dx = empty_input_gradient(backend, self.x, self.before)
        dweight = empty_floats(backend, self.weight) if self.needs_dweight else None
        backend.fill(self, dx, dweight)
        return *dx, dweight

    def reference(self) -> plain.Results:
        def convolve(x: Tensor, weight: Tensor) -> Tensor:
            return temporal_conv_reference(x, weight.permute(1, 2, 0), self.stride, self.dilation)

        value, dy = plain.activated(self.x, self.before), plain.gradient_value(self.grad, self.bodies)
        dx, dweight = plain.gradients(convolve, dy, value, self.weight)
        if self.before.affine is not None:
            dx = dx * (value > 0)
        return *plain.input_gradient(dx, self.x, self.before), dweight

    def on_cpu(self, kernels: Any, dx: InputGradient, dweight: Tensor | None) -> None:
        batch, inputs, result = forward.temporal_conv_inputs(guard, self, self.weight, None)
        kernels.temporal_conv_backward(
            batch,
            guard.gradient_struct(self.grad, result),
            *inputs,
            guard.input_gradient_struct(dx, self.before, self.x.shape),
            guard.optional("dweight", dweight, self.weight.shape),
        )
