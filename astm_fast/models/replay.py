"""A frozen model on a CPU: from the second call with a shape on, its blocks run as one recorded program."""

from collections.abc import Hashable

import torch
from torch import Tensor, nn

from astm_fast.backends import cpu, recording
from astm_fast.models.chain import Output, through
from astm_fast.nn.layer import is_closed
from astm_fast.ops.context import Context

_KEPT_SHAPES = 64


def replayed(blocks: nn.ModuleList, x: Tensor, context: Context) -> Output:
    """`through(blocks, x, context)`, for a context with lasting constants that skips no body."""
    if not (len(x) and context.remember((blocks, "closed"), lambda: all(map(is_closed, blocks)))):
        return through(blocks, x, context)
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
        program = programs[key] = recording.record(lambda x: through(blocks, x, recorder)[0], part)
    if program is not None and program.is_valid():
        return program(x), context
    output = through(blocks, x, context)
    if key not in seen and len(seen) >= _KEPT_SHAPES:
        seen.clear()
        programs.clear()
    seen.add(key)
    return output
