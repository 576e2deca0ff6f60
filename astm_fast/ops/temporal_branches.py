"""The temporal branches of TMGM, CTR-GCN and ST-GCN++: convolutions, a max-pool and a 1x1 branch."""

from collections.abc import Sequence
from numbers import Integral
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
from astm_fast.bindings.forward import MAX_CONVOLUTIONS, MAX_POOL, check_taps, strided_shape
from astm_fast.kernels.interface import Activation, Gradient, InputGradient, Norm, Weight
from astm_fast.ops.activate import Deferred, Pending, Value, materialize
from astm_fast.ops.batch_norm import (
    NormBackward,
    affine_after,
    call_norm,
    constant_affine,
    describe,
    fusable,
    identity_affine,
    is_constant,
    norm_reference,
)
from astm_fast.ops.context import Context, check_norm, check_shapes, checked_step, start_context
from astm_fast.ops.temporal_conv import fused_conv, temporal_conv_reference
from astm_fast.ops.weights import by_tap, taps_last

Weights = Tensor | Sequence[Tensor]


class Branches(NamedTuple):
    """Each convolution's dilation, the pool's frames, and the widths of all branches, in their order."""

    dilations: tuple[int, ...]
    pool: int
    widths: tuple[int, ...]


def temporal_branches(
    x: Tensor,
    reduce: Tensor,
    reduce_norm: nn.Module,
    weight: Weights,
    stride: int = 1,
    *,
    dilations: Sequence[int] = (1, 3),
    pool: int = 5,
    widths: Sequence[int] | None = None,
    reduce_bias: Tensor | None = None,
    bias: Tensor | None = None,
    norm: nn.Module | None = None,
) -> Tensor:
    """Dilated convolutions, a max-pool and a 1x1 branch side by side. The defaults are TMGM's.

    A 1x1 product gives each branch its channels. All but the last branch, R channels together, then pass
    `reduce_norm` and a ReLU. The last one only takes the stride.

    Args:
        x: `(B, T, V, C_in)`.
        reduce: `(C, C_in)`, the 1x1 products of all branches.
        reduce_norm: a module for rows `(B * T * V, R)`. The kernels apply an `nn.BatchNorm1d` themselves.
        weight: `(n, W, W, taps)` for n convolutions of width W: branch, out, in, tap. Or a list with a
            `(W, W, taps)` for each, which may differ in width and in taps. Taps are odd.
        stride: the frames from one output to the next.
        dilations: one for each convolution.
        pool: the frames of the pool's window, an odd number.
        widths: those of the n convolutions, the pool and the 1x1 branch; the last two may be 0. By default
            the convolutions have their weights', and the other two share the rest equally.
        reduce_bias: `(R,)`, added before `reduce_norm`.
        bias: `(C,)`, added to the branches' results.
        norm: a module like `reduce_norm`, for all C channels, which comes last.

    Returns:
        `(B, ceil(T / stride), V, C)`.

    Example:
        >>> x, reduce, weight = torch.randn(2, 30, 17, 8), torch.randn(16, 8), torch.randn(2, 4, 4, 5)
        >>> temporal_branches(x, reduce, torch.nn.BatchNorm1d(12), weight, stride=2).shape
        torch.Size([2, 15, 17, 16])
    """
    channels = check_shapes(x=(x, "B T V C_in"), reduce=(reduce, "C C_in"))["C"]
    if isinstance(weight, Tensor):
        check_shapes(x=(x, "B T V C_in"), weight=(weight, "n W W taps"))
    else:
        for one in weight:
            check_shapes(x=(x, "B T V C_in"), weight=(one, "W W taps"))
    stride = checked_step("stride", stride)
    branches = describe_branches(channels, weight, dilations, pool, widths)
    if reduce_bias is not None:
        check_shapes(x=(x, "B T V C_in"), reduce_bias=(reduce_bias, str(channels - branches.widths[-1])))
    if bias is not None:
        check_shapes(x=(x, "B T V C_in"), bias=(bias, str(channels)))
    check_norm("reduce_norm", reduce_norm)
    check_norm("norm", norm)
    context = start_context(x, reduce)
    out = branches_norm(
        context.take(x), reduce, reduce_norm, weight, norm, stride, context, branches, reduce_bias, bias
    )
    return materialize(out, context)


def describe_branches(
    channels: int,
    weight: Weights,
    dilations: Sequence[int] = (1, 3),
    pool: int = 5,
    widths: Sequence[int] | None = None,
) -> Branches:
    """Check that these arguments of `temporal_branches` go together, and fill in the widths."""
    shapes = (
        [weight.shape[1:]] * weight.shape[0] if isinstance(weight, Tensor) else [one.shape for one in weight]
    )
    if not shapes or len(shapes) != len(dilations):
        raise ValueError(
            f"expected a dilation for each of {len(shapes)} convolutions, not {tuple(dilations)}"
        )
    for shape in shapes:
        check_taps(shape[2])
    dilations = tuple(checked_step("dilation", dilation) for dilation in dilations)
    if not isinstance(pool, (int, Integral)) or pool < 1 or pool % 2 == 0:
        raise ValueError(f"expected a pool of an odd number of frames, not {pool!r}")
    convolutions = tuple(int(shape[0]) for shape in shapes)
    rest = int(channels) - sum(convolutions)
    widths = (*convolutions, rest // 2, rest // 2) if widths is None else tuple(widths)
    if widths[:-2] != convolutions or sum(widths) != channels or min(widths) < 0:
        raise ValueError(
            f"expected the widths of the convolutions, {convolutions}, and then two for the pool and the "
            f"1x1 branch, {channels} channels in all, not {widths}"
        )
    return Branches(dilations, int(pool), tuple(int(width) for width in widths))


def why_not(branches: Branches) -> str | None:
    """Why the kernels cannot take these branches, or `None` if they can."""
    if len(branches.dilations) > MAX_CONVOLUTIONS:
        return f"the kernels take up to {MAX_CONVOLUTIONS} convolutions, not {len(branches.dilations)}"
    if branches.pool > MAX_POOL:
        return f"the kernels take a pool of up to {MAX_POOL} frames, not {branches.pool}"
    return None


def branches_reference(
    normed: Tensor, last: Tensor, weight: Weights, branches: Branches, stride: int
) -> Tensor:
    """The branches after their 1x1 products. `normed` has the channels of all but the `last` branch."""
    *inputs, to_pool = normed.relu().split(list(branches.widths[:-1]), -1)
    results = [
        temporal_conv_reference(inputs[index], weight[index], stride, dilation)
        for index, dilation in enumerate(branches.dilations)
    ]
    if branches.widths[-2]:
        window, padding = (branches.pool, 1), (branches.pool // 2, 0)
        pooled = F.max_pool2d(to_pool.permute(0, 3, 1, 2), window, (stride, 1), padding)
        results.append(pooled.permute(0, 2, 3, 1))
    if branches.widths[-1]:
        results.append(last[:, ::stride])
    return torch.cat(results, -1)


def branches_norm(
    x: Value,
    reduce: Tensor,
    reduce_norm: nn.Module,
    weight: Weights,
    norm: nn.Module | None,
    stride: int,
    context: Context,
    branches: Branches | None = None,
    reduce_bias: Tensor | None = None,
    bias: Tensor | None = None,
) -> Value:
    """`temporal_branches` within a model. `branches` comes from `describe_branches`, and has its defaults."""
    channels = reduce.shape[0]
    if branches is None:
        branches = describe_branches(channels, weight)
    covered = channels - branches.widths[-1]
    if not context.runs_kernels("temporal_branches", why_not(branches)):

        def reference(x: Tensor) -> Tensor:
            z, last = F.linear(x, reduce).split([covered, channels - covered], -1)
            normed = norm_reference(z, reduce_bias, reduce_norm)
            return norm_reference(branches_reference(normed, last, weight, branches, stride), bias, norm)

        return context.on_reference(reference, materialize(x, context))

    z, affine = fused_conv(x, reduce, reduce_bias, fusable(reduce_norm, covered), context)
    if affine is None:
        normed = call_norm(z[..., :covered], reduce_bias, reduce_norm, context)
        z, affine = torch.cat([normed, z[..., covered:]], 3), identity_affine(channels, z.device)
    stacked, values = _stacked(weight, context)
    fused_norm = fusable(norm, channels)
    if fused_norm is not None and is_constant(fused_norm):

        def launch(after: Activation) -> Tensor:
            call = TemporalBranches(z, affine, values, *branches, stride, after, Norm(), context.bodies)
            return run(context.backend, call)[0]

        out_affine = constant_affine(fused_norm, bias, channels, context)
        return Deferred(launch, out_affine, strided_shape(z.shape, stride, channels))
    after = describe(fused_norm, bias)
    learned = stacked, after.gamma, after.beta, after.bias
    out, out_affine = TemporalBranchesFunction.apply(
        z, affine, *learned, after.state(), values, branches, stride, context
    )
    if fused_norm is None:
        return call_norm(out, bias, norm, context)
    return Pending(out, Activation(out_affine))


def _stacked(weight: Weights, context: Context) -> tuple[Tensor, Weight]:
    """The weights as one `(n, W, W, taps)`, with zeros around the smaller ones; and that for the kernels."""
    if isinstance(weight, Tensor):
        return weight, context.weight(weight, by_tap)

    def stack() -> tuple[Tensor, Weight]:
        side, taps = max(one.shape[0] for one in weight), max(one.shape[2] for one in weight)
        padded = []
        for one in weight:
            channels, frames = side - one.shape[0], (taps - one.shape[2]) // 2
            padded.append(F.pad(one, (frames, frames, 0, channels, 0, channels)))
        stacked = torch.stack(padded)
        return stacked, context.weight(stacked, by_tap)

    if all(isinstance(one, nn.Parameter) for one in weight):
        key: Any = "stacked", *weight
        return context.remember(key, stack)
    return stack()


class TemporalBranchesFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        z: Tensor,
        affine: Tensor,
        parameter: Tensor,
        gamma: Tensor | None,
        beta: Tensor | None,
        bias: Tensor | None,
        norm_state: tuple[Any, ...],
        weight: Weight,
        branches: Branches,
        stride: int,
        context: Context,
    ) -> tuple[Tensor, Tensor | None]:
        norm = Norm(gamma, beta, bias, *norm_state)
        call = TemporalBranches(z, affine, weight, *branches, stride, Activation(), norm, context.bodies)
        out, out_affine = run(context.backend, call)
        ctx.backend, ctx.branches, ctx.stride, ctx.shape = context.backend, branches, stride, parameter.shape
        ctx.norm_backward = NormBackward(norm, context.backend)
        ctx.save_for_backward(z, affine, weight.value, None if gamma is None else out, context.bodies)
        return out, out_affine

    @staticmethod
    def backward(ctx: Any, grad: Tensor, sums: Tensor | None) -> tuple[Tensor | None, ...]:
        z, affine, weight, out, bodies = ctx.saved_tensors
        gradient, dnorm = ctx.norm_backward(grad, out, sums)
        dilations, pool, widths = ctx.branches
        call = TemporalBranchesBackward(
            gradient, z, affine, weight, dilations, pool, widths, ctx.stride, bodies, ctx.needs_input_grad[2]
        )
        dz, dsums, dweight = run(ctx.backend, call)
        return dz, dsums, taps_last(dweight, ctx.shape), *dnorm, *(None,) * 5


@primitive("temporal_branches", triton="temporal_branches")
class TemporalBranches(NamedTuple):
    """The branches of `affine(z)`. Gives the result and, if there is a norm, its affine.

    `affine` is the identity for the last branch. `weight` is `(n * taps, W, W)`, branch by branch, and a
    narrower convolution has the first rows and columns of its slices.
    """

    z: Tensor
    affine: Tensor
    weight: Weight
    dilations: tuple[int, ...]
    pool: int
    widths: tuple[int, ...]
    stride: int
    after: Activation
    norm: Norm
    bodies: Tensor | None

    def run(self, backend: Backend) -> tuple[Tensor, Tensor | None]:
        out = empty_like(backend, self.z, strided_shape(self.z.shape, self.stride, self.z.shape[3]))
        moments = backend.fill(self, out)
        return out, affine_after(backend, out, moments, self.norm)

    def reference(self) -> plain.Results:
        normed = plain.before_relu(self.z, Activation(self.affine))
        return [plain.activated(_on_normed(self, normed, self.weight.value), self.after)]

    def on_cpu(self, kernels: Any, out: Tensor) -> Tensor | None:
        return cpu.fill_result(
            kernels.temporal_branches, forward.temporal_branches(guard, self, out), out, self.norm
        )


@primitive("temporal_branches_backward", triton="temporal_branches_backward")
class TemporalBranchesBackward(NamedTuple):
    """Gives the gradient of `affine(z)`, its sums, and the weight's gradient, whose padding is 0."""

    grad: Gradient
    z: Tensor
    affine: Tensor
    weight: Tensor
    dilations: tuple[int, ...]
    pool: int
    widths: tuple[int, ...]
    stride: int
    bodies: Tensor | None
    needs_dweight: bool

    def run(self, backend: Backend) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        dz = empty_input_gradient(backend, self.z, Activation(self.affine))
        dweight = empty_floats(backend, self.weight) if self.needs_dweight else None
        backend.fill(self, dz, dweight)
        return dz.grad, dz.sums, dweight

    def reference(self) -> plain.Results:
        before = Activation(self.affine)
        normed, du = plain.before_relu(self.z, before), plain.gradient_value(self.grad, self.bodies)
        dnormed, dweight = plain.gradients(lambda z, w: _on_normed(self, z, w), du, normed, self.weight)
        return *plain.input_gradient(dnormed, self.z, before), dweight

    def on_cpu(self, kernels: Any, dz: InputGradient, dweight: Tensor | None) -> None:
        batch, inputs, result = forward.temporal_branches_inputs(guard, self, self.weight, None)
        kernels.temporal_branches_backward(
            batch,
            guard.gradient_struct(self.grad, result),
            *inputs,
            guard.input_gradient_struct(dz, Activation(self.affine), self.z.shape),
            guard.optional("dweight", dweight, self.weight.shape),
        )


def _on_normed(call: TemporalBranches | TemporalBranchesBackward, normed: Tensor, weight: Tensor) -> Tensor:
    """`branches_reference` with the kernels' form of the weight."""
    pairs = zip(weight.chunk(len(call.dilations)), call.widths[:-2], strict=True)
    weights = [slices[:, :width, :width].permute(1, 2, 0) for slices, width in pairs]
    covered, last = normed.split([sum(call.widths[:-1]), call.widths[-1]], -1)
    return branches_reference(
        covered, last, weights, Branches(call.dilations, call.pool, call.widths), call.stride
    )
