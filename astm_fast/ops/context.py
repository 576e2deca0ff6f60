"""What the layers of one forward call share, and the checks on the way in."""

from collections.abc import Callable, Hashable
from numbers import Integral
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from astm_fast.backends import choose_backend, fall_back, load_backend, with_products_in
from astm_fast.kernels.interface import Weight
from astm_fast.ops.weights import Arrangement, arranged, as_dense

T = TypeVar("T")


class Context(NamedTuple):
    """One forward call.

    Attributes:
        backend: the name of the back end.
        dtype: that of the activations between kernels.
        bodies: `(B,)`, each body's weight; 0 skips it (see `kernels/interface.py`).
        constants: what is derived from parameters, for as long as those cannot change.
        weights: the parameters that are already cast, by their `id`.
        absent: `(clips, people)`, which slots hold nobody. It comes with `bodies`.
    """

    backend: str
    dtype: torch.dtype
    bodies: Tensor | None = None
    constants: dict[Hashable, Any] | None = None
    weights: dict[int, Weight] | None = None
    absent: Tensor | None = None

    @property
    def fused(self) -> bool:
        return self.backend != "reference"

    def take(self, x: Tensor) -> Tensor:
        """`x` as the kernels need it."""
        return as_dense(x, self.dtype) if self.fused else x

    def remember(self, key: Hashable, make: Callable[[], T]) -> T:
        if self.constants is None or torch.compiler.is_compiling():  # a block may be compiled on its own
            return make()
        if key not in self.constants:
            self.constants.setdefault(key, make())  # of threads that race, the first one wins
        return self.constants[key]

    def lasts(self, tensor: Tensor) -> bool:
        """Whether later calls will see this very tensor: it is a parameter, or one of the constants."""
        constants = list((self.constants or {}).values())
        return isinstance(tensor, torch.nn.Parameter) or any(tensor is kept for kept in constants)

    def weight(self, parameter: Tensor, arrange: Arrangement) -> Weight:
        """The parameter's values for the kernels."""
        if self.weights is not None and not torch.compiler.is_compiling() and id(parameter) in self.weights:
            return self.weights[id(parameter)]

        def make() -> Weight:
            value = arranged(parameter, arrange, self.dtype)
            if self.constants is None or torch.compiler.is_compiling():
                return Weight(value)
            taps = arrange(parameter.shape)[1]  # those of a branch, where the parameter holds several
            return Weight(value, load_backend(self.backend).pack(value, taps if taps > 1 else None))

        if not isinstance(parameter, torch.nn.Parameter):
            return make()  # a parametrisation gives a new tensor on every call
        return self.remember(parameter, make)

    def filled_in(self, per_body: Tensor) -> Tensor:
        """A `(bodies, ...)` tensor where each skipped body has the values of the one computed for it."""
        if self.absent is None:
            return per_body
        by_slot = self.present_only(per_body).unflatten(0, self.absent.shape)
        absent = self.absent.view(*self.absent.shape, *[1] * (per_body.dim() - 1))
        computed = torch.where(absent, by_slot, 0).sum(0, dtype=by_slot.dtype)
        return torch.where(absent, computed, by_slot).flatten(0, 1)

    def present_only(self, per_body: Tensor) -> Tensor:
        """A `(bodies, ...)` tensor with 0 where a skipped body may have left anything; its gradient too."""
        if self.bodies is None:
            return per_body
        return torch.where(self.bodies.view(-1, *[1] * (per_body.dim() - 1)) > 0, per_body, 0)

    def runs_kernels(self, op: str, why_not: str | None) -> bool:
        """Whether the op takes its kernels. With a reason not to, it warns, or raises on a named back end."""
        if self.fused and why_not is not None:
            return fall_back(op, why_not)
        return self.fused

    def on_reference(self, function: Callable[..., Tensor], *per_body: Tensor) -> Tensor:
        """`function(*per_body)` in plain PyTorch, between kernels: it sees every body, skipped ones too."""
        out = function(*[self.filled_in(tensor) for tensor in per_body])
        return self.take(self.present_only(out))


def autocasting(device: torch.device) -> bool:
    return device.type != "meta" and torch.is_autocast_enabled(device.type)


def start_context(x: Tensor, parameter: Tensor) -> Context:
    """Check that `x` and a layer's parameter go together, and choose the back end and the precision."""
    if x.device != parameter.device:
        raise ValueError(f"expected the input on {parameter.device}, with the parameters, not on {x.device}")
    cast = autocasting(x.device) and torch.float64 not in (x.dtype, parameter.dtype)
    if not x.is_floating_point() or (x.dtype != parameter.dtype and not cast):
        raise TypeError(f"expected a {parameter.dtype} input, like the parameters, not {x.dtype}")
    products = torch.get_autocast_dtype(x.device.type) if cast else parameter.dtype
    dtype = products if x.is_cuda else parameter.dtype  # the CPU kernels round only a product's operands
    return Context(with_products_in(choose_backend(x.device, dtype), products), dtype)


def check_shapes(**tensors: tuple[Tensor, str]) -> dict[str, int]:
    """Check tensors against patterns such as "B T V C", where a word is a number or one size throughout."""
    sizes: dict[str, int] = {}
    first = next(iter(tensors.values()))[0]
    for name, (tensor, pattern) in tensors.items():
        if not isinstance(tensor, Tensor) or not tensor.is_floating_point():
            kind = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
            raise TypeError(f"expected {name} to be a floating-point tensor, not {kind}")
        if tensor.device != first.device:
            raise ValueError(f"expected {name} on {first.device}, not on {tensor.device}")
        axes = pattern.split()
        known = [int(axis) if axis.isdigit() else sizes.get(axis) for axis in axes]
        if tensor.dim() != len(axes) or any(
            (size == 0 and axis != "B") if expected is None else size != expected
            for axis, expected, size in zip(axes, known, tensor.shape, strict=True)
        ):
            wanted = ", ".join(axis if n is None else str(n) for axis, n in zip(axes, known, strict=True))
            raise ValueError(
                f"expected {name} of shape ({wanted}), with no empty axis, not {tuple(tensor.shape)}"
            )
        sizes.update(zip(axes, tensor.shape, strict=True))
    return sizes


def checked_step(name: str, frames: int) -> int:
    """A stride or a dilation, as a plain `int`."""
    if not isinstance(frames, (int, Integral)) or not 1 <= frames < 2**15:
        raise ValueError(f"expected a {name} of 1 to {2**15 - 1} frames, not {frames!r}")
    return int(frames)


def check_norm(name: str, module: Any) -> None:
    if module is not None and not isinstance(module, torch.nn.Module):
        raise TypeError(f"expected {name} to be an nn.Module, not {type(module).__name__}")


def refuse_double_backward() -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(
            "the fused kernels have no second derivative; "
            'run the forward pass under astm_fast.use_backend("reference") to use create_graph=True'
        )
