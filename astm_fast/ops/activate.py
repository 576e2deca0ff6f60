"""Norm, shortcut and ReLU, put off until a neighbouring kernel can apply them in passing."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from astm_fast.backends import primitives
from astm_fast.backends.interface import Activation
from astm_fast.ops.context import Context, refuse_double_backward


class Pending(NamedTuple):
    """`affine(raw)`, or with `relu`, `relu(affine(raw) + residual_affine(residual))`. Use it once only.

    `recipe` is an input and a 1x1 weight that give the shortcut's raw values again, so that they need not be
    kept for the backward pass.
    """

    raw: Tensor
    affine: Tensor | None
    residual: Tensor | None = None
    residual_affine: Tensor | None = None
    relu: bool = False
    recipe: tuple[Tensor, Tensor] | None = None


class Deferred(NamedTuple):
    """In inference, a kernel that waits to learn which activation to apply as it stores its result."""

    launch: Callable[[Activation], Tensor]
    affine: Tensor


Value = Tensor | Pending | Deferred


class Activate(torch.autograd.Function):
    """Returns its result once for each use, so that backward adds their gradients as it loads them."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        affine: Tensor,
        residual: Tensor | None,
        residual_affine: Tensor | None,
        relu: bool,
        uses: int,
        context: Context,
    ) -> tuple[Tensor, ...]:
        ctx.relu, ctx.backend = relu, context.backend
        if uses > 1:
            ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, context.bodies, affine, residual, residual_affine)
        out = primitives.activate(
            context.backend, x, Activation(affine, residual, residual_affine), relu, context.bodies
        )
        return out, *(out.view_as(out) for _ in range(uses - 1))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        x, bodies, *activation = ctx.saved_tensors
        terms = [grad.contiguous() for grad in grads if grad is not None] or [torch.zeros_like(x)]
        dx, sums, residual_sums = primitives.activate_backward(
            ctx.backend, terms, x, Activation(*activation), ctx.relu, bodies
        )
        return dx, sums, residual_gradient(dx, activation[1]), residual_sums, None, None, None


def residual_gradient(dx: Tensor | None, residual: Tensor | None) -> Tensor | None:
    """A residual shares the gradient of the value that it is added to. Compiled code may not alias it."""
    if dx is None or residual is None:
        return None
    return dx.clone() if torch.compiler.is_compiling() else dx


def materialize(value: Value, context: Context) -> Tensor:
    """The value as a tensor."""
    if isinstance(value, Tensor):
        return value
    if isinstance(value, Deferred):
        value = Pending(value.launch(Activation()), value.affine)
    if not torch.is_grad_enabled():
        return primitives.activate(
            context.backend, value.raw, Activation(*value[1:4]), value.relu, context.bodies
        )
    return Activate.apply(*value[:5], 1, context)[0]


def add_relu(main: Value, shortcut: Value | None, context: Context) -> Value:
    """`relu(main + shortcut)`, where `main` has just left a norm."""
    if isinstance(main, Tensor):
        return torch.relu(main if shortcut is None else main + materialize(shortcut, context))
    residual, residual_affine, recipe = None, None, None
    if isinstance(shortcut, Pending):
        residual, residual_affine, recipe = shortcut.raw, shortcut.affine, shortcut.recipe
    elif shortcut is not None:
        residual = context.take(materialize(shortcut, context))
    if isinstance(main, Deferred):
        return main.launch(Activation(main.affine, residual, residual_affine))
    return Pending(main.raw, main.affine, residual, residual_affine, True, recipe)


def fork(value: Value, uses: int, context: Context) -> Sequence[Tensor]:
    """The value as a tensor for each of its uses."""
    if isinstance(value, Pending) and torch.is_grad_enabled() and not torch.compiler.is_compiling():
        return Activate.apply(*value[:5], uses, context)
    return (materialize(value, context),) * uses
