"""Lets a plain model on a CPU keep what it derives from its parameters, without ever using stale values.

Version counters miss writes through `.data`, NumPy or a fused optimiser, so each call compares the bytes
themselves. That takes a fraction of the time of deriving everything again.
"""

import operator
from collections.abc import Hashable
from typing import Any

from torch import Tensor, nn

from astm_fast.backends import cpu

_TABLES = operator.attrgetter("_modules", "_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks")


def is_stock_class(kind: type) -> bool:
    return kind.__module__.startswith(("astm_fast.", "torch.nn.modules."))


def _is_plain(tensor: Tensor) -> bool:
    """Whether its values are the bytes at its address. A quantised subclass has them elsewhere."""
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.is_cpu
        and tensor.is_contiguous()
        and (tensor.data_ptr() != 0 or tensor.numel() == 0)
    )


class Snapshot:
    """A model's modules, attributes and tensors at one moment, and the `constants` that hold while they do.

    Of a class of the user's, which may count its calls, only the mode and a norm's `eps` are attributes.
    """

    def __init__(self, model: nn.Module) -> None:
        # Neither the model nor its attributes' table is kept, so that it is freed without a collection.
        _, *self._others = modules = list(model.modules())
        self._custom = [module for module in self._others if not is_stock_class(type(module))]
        self._tables = [table for module in modules for table in _TABLES(module)]
        self._tables += [vars(module) for module in self._others if is_stock_class(type(module))]
        self._items = [part for table in self._tables for item in dict.items(table) for part in item]
        self._objects = self._objects_of(model)
        self._tensors = [*model.parameters(), *model.buffers()]
        self._blocks = self._blocks_now()
        self._same_bytes = cpu.watch_memory(self._blocks)
        self.constants: dict[Hashable, Any] = {}

    @staticmethod
    def sees_all_of(model: nn.Module) -> bool:
        """Whether every change of the model's tensors would show."""
        attributes = (value for module in model.modules() for value in vars(module).values())
        return (
            cpu.active_isa() is not None
            and not any(isinstance(value, Tensor) for value in attributes)
            and all(map(_is_plain, (*model.parameters(), *model.buffers())))
        )

    def is_current(self, model: nn.Module) -> bool:
        objects = self._objects_of(model)
        return (
            len(objects) == len(self._objects)
            and all(map(operator.is_, objects, self._objects))
            and cpu.same_items(self._tables, self._items)
            and self._blocks_now() == self._blocks
            and self._same_bytes()
        )

    def _blocks_now(self) -> list[tuple[int, int]]:
        return [(tensor.data_ptr(), tensor.nbytes) for tensor in self._tensors if tensor.is_contiguous()]

    def _objects_of(self, model: nn.Module) -> list[Any]:
        own = vars(model) | {"_snapshot": None} if is_stock_class(type(model)) else {"": model.training}
        return [
            *(type(model), *own.values(), *_TABLES(model)),
            *map(type, self._others),
            *(vars(module).get(name) for module in self._custom for name in ("training", "eps")),
        ]
