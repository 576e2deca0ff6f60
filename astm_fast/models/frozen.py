"""`freeze`: the one place where inference keeps anything between calls."""

import copy
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from astm_fast.backends import cpu, with_products_in
from astm_fast.models.bodies import find_absent
from astm_fast.models.chain import Chain, through
from astm_fast.models.network import Network, Pool
from astm_fast.models.replay import replayed
from astm_fast.nn.layer import Layer, any_parameter
from astm_fast.ops.context import Context, autocasting
from astm_fast.ops.hooks import has_global_hooks

M = TypeVar("M", bound=nn.Module)

# The clip lengths for which the feature of an absent person is kept: a judgement, to bound the memory.
_KEPT_LENGTHS = 64


def freeze(model: M, dtype: torch.dtype | None = None) -> M:
    """A copy of any module for inference, with the same methods and keys, that threads may share.

    Each of our models in it derives its norms and packed weights once. On a CPU it also keeps the feature of
    an absent person, and its kernel calls as a recorded program. Change the copy's weights through
    `load_state_dict` or `.to()` only, and its modules not at all.

    Args:
        model: any module. It is left as it is.
        dtype: the precision in which our models multiply; parameters, inputs and results keep theirs.
            `torch.bfloat16` is as under autocast, and a CPU without AVX512-BF16 stays in float32.
            `torch.int8` needs no calibration data. It is for a CPU: on a GPU, under `torch.compile` and for
            an input that needs a gradient, the model stays in float32.

    Raises:
        ValueError: for any other `dtype`, and for `torch.int8` if the module holds none of our models.

    Example:
        >>> model = freeze(astm_fast.create_model("astmnet", "small", num_class=10), dtype=torch.int8)
        >>> model(torch.randn(1, 3, 64, 25, 2)).shape
        torch.Size([1, 10])
    """
    if dtype not in (None, torch.float32, torch.bfloat16, torch.int8):
        raise ValueError(f"dtype must be torch.float32, torch.bfloat16 or torch.int8, not {dtype!r}")
    if dtype == torch.int8 and not any(isinstance(part, Network) for part in model.modules()):
        raise ValueError(f"int8 needs one of our models, and {type(model).__name__} holds none")
    frozen = copy_module(model).eval().requires_grad_(False)
    for network in frozen.modules():
        if isinstance(network, Network) and not isinstance(network, Frozen):
            network.__class__ = _frozen_class(own_class(network))
            kept = network.__dict__["_kept"] = _Kept()
            for module in network.modules():
                module.register_load_state_dict_post_hook(kept)
        if isinstance(network, Frozen) and dtype is not None:
            network._products_dtype = dtype
            # A hook or a module of the user's calls layers one by one, and only kept weights are in bytes.
            join = functools.partial(network._kept.joined, dtype) if dtype == torch.int8 else None
            for layer in network.modules():
                if isinstance(layer, Layer):
                    layer._join_model = join
    return frozen


def own_class(module: nn.Module) -> type:
    """The class that the module had before any `freeze`."""
    return type(module).__bases__[1] if isinstance(module, Frozen) else type(module)


def copy_module(module: M) -> M:
    """`deepcopy` refuses a tensor with a history, such as the weight that pruning leaves on a module."""
    attributes = (value for part in module.modules() for value in vars(part).values())
    derived = [value for value in attributes if isinstance(value, Tensor) and value.grad_fn]
    return copy.deepcopy(module, {id(value): value.detach() for value in derived})


class _Kept(dict[Hashable, dict[Hashable, Any]]):
    """The constants for each back end and precision. Loading weights empties it, and its copies are empty."""

    def __call__(self, module: nn.Module, incompatible_keys: Any) -> None:
        self.clear()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Kept, ()

    def joined(self, products: torch.dtype, context: Context, x: Tensor) -> Context:
        """The context for products in that precision, with these constants wherever they hold."""
        context = context._replace(backend=with_products_in(context.backend, products))
        if torch.is_grad_enabled() or torch.compiler.is_compiling() or not context.fused:
            return context
        key = context.backend, context.dtype
        if x.is_cuda and torch.cuda.is_current_stream_capturing():
            return context._replace(constants=self.get(key))  # what a capture makes has no values yet
        return context._replace(constants=self.setdefault(key, {}))


class Frozen(Network):
    """What `freeze` adds to a model's own class."""

    _kept: _Kept
    _products_dtype = torch.float32

    def _per_person(self, x: Tensor, pool: Pool) -> Tensor:
        with torch.set_grad_enabled(torch.is_grad_enabled() and getattr(x, "requires_grad", False)):
            if self._products_dtype != torch.bfloat16 or not getattr(x, "is_cuda", False):
                return super()._per_person(x, pool)
            with torch.autocast("cuda", self._products_dtype, cache_enabled=False):
                features = super()._per_person(x, pool)
            return features.to(any_parameter(self, x).dtype)

    def _start(self, x: Tensor) -> Context:
        return self._kept.joined(self._products_dtype, super()._start(x), x)

    def _keeps_bodies_apart(self, context: Context) -> bool:
        find_out = functools.partial(super()._keeps_bodies_apart, context)
        return not self._is_hooked(context) and context.remember("apart", find_out)

    def _chain(self, context: Context) -> Chain:
        lasting = context.backend in ("cpu", "cpu_bf16", "cpu_int8") and context.constants is not None
        return replayed if lasting and not self._is_hooked(context) else through

    def _is_hooked(self, context: Context) -> bool:
        """Hooks are the one change of its modules that a frozen model follows."""
        return any(context.remember("hooks", self._hook_tables)) or has_global_hooks()

    def _hook_tables(self) -> list[dict[int, Any]]:
        inner = [part for chain in self._chains() for part in chain.modules()] + self._input_norms()
        return [table for part in inner for table in (part._forward_hooks, part._forward_pre_hooks)]

    def _in_groups(self, x: Tensor, inputs: Sequence[Tensor], context: Context, pool: Pool) -> Tensor:
        chain = self._chain(context)
        absent = find_absent(x) if self.num_person > 1 else None
        if absent is None or not absent.any():
            return self._pooled_in_groups(inputs, context, None, pool, chain).unflatten(
                0, (len(x), self.num_person)
            )

        features: dict[Hashable, Tensor] = context.remember("absent person", dict)
        precision = torch.get_autocast_dtype("cpu") if autocasting(x.device) else None
        key = x.shape[2], pool, precision, torch.get_num_threads(), cpu.active_isa()
        if (nobody := features.get(key)) is None:
            if len(features) >= _KEPT_LENGTHS:
                features.clear()
            empty_clip = self._to_bodies(torch.zeros_like(x[:1]))
            nobody = features[key] = self._pooled(empty_clip, context, pool, chain)
        present = self._pooled_in_groups(inputs, context, ~absent.flatten(), pool, chain)
        is_absent = absent.view(*absent.shape, *[1] * (nobody.dim() - 1))
        return torch.where(is_absent, nobody, present.unflatten(0, absent.shape))

    def train(self, mode: bool = True) -> "Frozen":
        """It stays in eval mode, so that it can be the backbone or the teacher of a model that trains."""
        return super().train(False)

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> "Frozen":
        self._kept.clear()
        return super()._apply(fn, *args, **kwargs)

    def _replicate_for_data_parallel(self) -> "Frozen":
        replica = super()._replicate_for_data_parallel()
        replica._kept = _Kept()
        return replica

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _new_frozen, (own_class(self),), self.__getstate__()


@functools.cache
def _frozen_class(model_class: type) -> type[Frozen]:
    return type(f"Frozen{model_class.__name__}", (Frozen, model_class), {})


def _new_frozen(model_class: type) -> Frozen:
    return object.__new__(_frozen_class(model_class))
