"""Inference on a CPU: from the second call with a shape on, blocks run as one recorded program."""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor, nn

from astm_fast.backends import cpu, recording
from astm_fast.models.snapshot import is_stock_class
from astm_fast.ops.context import Context

_KEPT_SHAPES = 64


def is_stock(model: nn.Module) -> bool:
    """Whether all of the model's code is this library's or PyTorch's, so that it has no hidden state."""
    return all(
        is_stock_class(type(module))
        and not any(callable(value) for value in vars(module).values())
        and (module is model or not (module._forward_hooks or module._forward_pre_hooks))
        for module in model.modules()
    )


def replayed(
    function: Callable[[Tensor, Context], Tensor], blocks: nn.Module, x: Tensor, context: Context
) -> Tensor:
    """`function(x, run)`, which runs `blocks` with the constants of `context`."""
    programs: dict[Hashable, recording.Program | None] = context.remember((blocks, "programs"), dict)
    seen: set[Hashable] = context.remember((blocks, "shapes"), set)
    threads = torch.get_num_threads()
    key = x.shape, threads, cpu.active_isa()
    program = programs.get(key)
    # The first call derives the constants, which a program must only read.
    if key in seen and (key not in programs or (program is not None and not program.is_valid())):
        # With bodies of their own, threads need not wait for each other after every kernel.
        part = x if len(x) % threads else x[: len(x) // threads]
        recorder = context._replace(backend=recording.NAME)
        program = programs[key] = recording.record(lambda x: function(x, recorder), part)
    if program is not None and program.is_valid():
        return program(x)
    out = function(x, context)
    if key not in seen and len(seen) >= _KEPT_SHAPES:
        seen.clear()
        programs.clear()
    seen.add(key)
    return out
