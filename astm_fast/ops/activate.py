"""Norm, shortcut and ReLU, put off until a neighbouring kernel can apply them in passing."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from astm_fast.backends import plain
from astm_fast.backends.cpu_guard import guard
from astm_fast.backends.primitive import Backend, empty_input_gradient, empty_like, primitive, run
from astm_fast.bindings import forward
from astm_fast.bindings.guard import padded
from astm_fast.kernels.interface import Activation, InputGradient
from astm_fast.ops.context import Context, refuse_double_backward

_MAX_TERMS = 4  # the gradients that the backward kernel can add up


class _UsedOnce:
    """The consumer of an unfinished value answers for its norm's gradient, so there can be only one."""

    used = False

    def consume(self) -> None:
        if self.used:
            raise RuntimeError(
                "a value whose norm is still to be applied was used twice; "
                "pass it through materialize or fork first"
            )
        self.used = True


class Pending(_UsedOnce):
    """`affine(raw)`, or with `relu`, `relu(affine(raw) + residual_affine(residual))`.

    `recipe` is an input and a 1x1 weight that give the shortcut's raw values again, so that they need not be
    kept for the backward pass.
    """

    def __init__(
        self,
        raw: Tensor,
        activation: Activation,
        relu: bool = False,
        recipe: tuple[Tensor, Tensor] | None = None,
    ) -> None:
        self.raw, self.activation, self.relu, self.recipe = raw, activation, relu, recipe
        self.shape = raw.shape


class Deferred(_UsedOnce):
    """In inference, a kernel that waits to learn which activation to apply as it stores its result."""

    def __init__(self, launch: Callable[[Activation], Tensor], affine: Tensor, shape: Sequence[int]) -> None:
        self.launch, self.affine, self.shape = launch, affine, shape


Value = Tensor | Pending | Deferred


def materialize(value: Value, context: Context) -> Tensor:
    """The value as a tensor."""
    if isinstance(value, Tensor):
        return value
    value.consume()
    if isinstance(value, Deferred):
        value = Pending(value.launch(Activation()), Activation(value.affine))
    if not torch.is_grad_enabled():
        return run(context.backend, Activate(value.raw, value.activation, value.relu, context.bodies))
    return ActivateFunction.apply(value.raw, *value.activation, value.relu, 1, context)[0]


def _has_relu(value: Value) -> bool:
    return isinstance(value, Pending) and value.relu


def add_relu(main: Value, shortcut: Value | None, context: Context) -> Value:
    """`relu(main + shortcut)`. It costs no pass of its own if `main` has just left a norm."""
    broadcasts = shortcut is not None and tuple(shortcut.shape) != tuple(main.shape)
    if isinstance(main, Tensor) or _has_relu(main) or broadcasts:
        main = materialize(main, context)
        total = main if shortcut is None else main + materialize(shortcut, context)
        return context.take(torch.relu(total))
    main.consume()
    residual, residual_affine, recipe = None, None, None
    if isinstance(shortcut, Pending) and not shortcut.relu:
        shortcut.consume()
        residual, residual_affine, recipe = shortcut.raw, shortcut.activation.affine, shortcut.recipe
    elif shortcut is not None:
        residual = context.take(materialize(shortcut, context))
    if isinstance(main, Deferred):
        return main.launch(Activation(main.affine, residual, residual_affine))
    return Pending(main.raw, Activation(main.activation.affine, residual, residual_affine), True, recipe)


def fork(value: Value, uses: int, context: Context) -> Sequence[Tensor]:
    """The value as a tensor for each of its uses."""
    fused = torch.is_grad_enabled() and not torch.compiler.is_compiling() and uses <= _MAX_TERMS
    if isinstance(value, Pending) and fused:
        value.consume()
        return ActivateFunction.apply(value.raw, *value.activation, value.relu, uses, context)
    return (materialize(value, context),) * uses


def residual_gradient(dx: Tensor | None, residual: Tensor | None) -> Tensor | None:
    """A residual shares the gradient of the value that it is added to. Compiled code may not alias it."""
    if dx is None or residual is None:
        return None
    return dx.clone() if torch.compiler.is_compiling() else dx


class ActivateFunction(torch.autograd.Function):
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
        ctx.save_for_backward(x, affine, residual, residual_affine, context.bodies)
        activation = Activation(affine, residual, residual_affine)
        out = run(context.backend, Activate(x, activation, relu, context.bodies))
        return out, *(out.view_as(out) for _ in range(uses - 1))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        x, affine, residual, residual_affine, bodies = ctx.saved_tensors
        terms = [grad.contiguous() for grad in grads if grad is not None] or [torch.zeros_like(x)]
        activation = Activation(affine, residual, residual_affine)
        dx, sums, residual_sums = run(ctx.backend, ActivateBackward(terms, x, activation, ctx.relu, bodies))
        return dx, sums, residual_gradient(dx, residual), residual_sums, None, None, None


@primitive("activate", triton="activate")
class Activate(NamedTuple):
    """The activation on its own, with or without its ReLU. It always has an affine."""

    x: Tensor
    activation: Activation
    relu: bool
    bodies: Tensor | None

    def run(self, backend: Backend) -> Tensor:
        out = empty_like(backend, self.x)
        backend.fill(self, out)
        return out

    def reference(self) -> plain.Results:
        summed = plain.before_relu(self.x, self.activation)
        return [summed.relu() if self.relu else summed]

    def on_cpu(self, kernels: Any, out: Tensor) -> None:
        kernels.activate(*forward.activate(guard, self, out))


@primitive("activate_backward", triton="activate")
class ActivateBackward(NamedTuple):
    """The gradient is the sum of one to four `terms`, one for each use. Gives an `InputGradient`."""

    terms: list[Tensor]
    x: Tensor
    activation: Activation
    relu: bool
    bodies: Tensor | None

    def run(self, backend: Backend) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        dx = empty_input_gradient(backend, self.x, self.activation)
        backend.fill(self, dx)
        return dx

    def reference(self) -> plain.Results:
        grad = torch.stack(self.terms).sum(0)
        if self.relu:
            grad = grad * (plain.before_relu(self.x, self.activation) > 0)
        return plain.input_gradient(grad, self.x, self.activation)

    def on_cpu(self, kernels: Any, dx: InputGradient) -> None:
        if not 1 <= len(self.terms) <= _MAX_TERMS:
            raise ValueError(f"expected 1 to {_MAX_TERMS} terms, not {len(self.terms)}")
        shape = self.x.shape
        terms = [guard.given("grad", term, shape) for term in self.terms]
        kernels.activate_backward(
            guard.batch_struct(shape, self.bodies),
            shape[3],
            padded(terms, _MAX_TERMS),
            guard.given("x", self.x, shape),
            guard.activation_struct(self.activation, shape, required=True),
            self.relu,
            guard.input_gradient_struct(dx, self.activation, shape),
        )
