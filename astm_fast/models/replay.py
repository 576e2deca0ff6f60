"""A frozen model on a CPU: from the second call with a shape on, its blocks run as one recorded program."""

import itertools
from collections.abc import Hashable

import torch
from torch import Tensor, nn

from astm_fast.backends import cpu, recording
from astm_fast.backends.cpu_guard import guard
from astm_fast.bindings.forward import KERNELS
from astm_fast.bindings.program import Program
from astm_fast.models.chain import Output, through
from astm_fast.nn.layer import is_closed, treats_bodies_alike
from astm_fast.ops.context import Context

# The input shapes whose programs are kept. It only bounds the memory, and is a judgement.
_KEPT_SHAPES = 64


class _Replay:
    """A trace of blocks as a function of tensors."""

    def __init__(self, trace: recording.Trace, backend: str) -> None:
        self.program = Program(trace.inputs, trace.steps, trace.result, guard)
        self.kernels = cpu.bfloat16_kernels() if backend == "cpu_bf16" else cpu.float32_kernels()
        self.constants = trace.constants
        self.addresses = [tensor.data_ptr() for tensor in self.constants]

    def is_valid(self) -> bool:
        """Whether the constants are still where they were. `share_memory_`, for one, moves them."""
        return [tensor.data_ptr() for tensor in self.constants] == self.addresses

    def __call__(self, x: Tensor) -> Tensor:
        """`x` has the recorded shape, or a multiple of its bodies: then a thread takes each part.

        The result may be a strided view, which keeps the workspace alive.
        """
        program, (slot,) = self.program, self.program.inputs
        workspaces = cpu.empty((len(x) // slot.shape[0], program.size), x.dtype, x.device).numpy()
        torch.from_numpy(program.view(workspaces, slot)).copy_(x.view(-1, *slot.shape))
        program.run(workspaces, self.kernels, torch.get_num_threads())
        return torch.from_numpy(program.view(workspaces, program.result)).flatten(0, 1)


def replayed(modules: nn.ModuleList, x: Tensor, context: Context) -> Output:
    """`through`, for a context with lasting constants. Each run of closed blocks has its own programs."""
    if context.absent is not None or not len(x):
        return through(modules, x, context)
    for recordable, run in context.remember((modules, "runs"), lambda: _runs(modules)):
        x, context = _replayed_run(run, context.take(x), context) if recordable else through(run, x, context)
    return x, context


def _runs(modules: nn.ModuleList) -> list[tuple[bool, tuple[nn.Module, ...]]]:
    def recordable(module: nn.Module) -> bool:
        return is_closed(module) and treats_bodies_alike(module, apart=True)

    return [(kind, tuple(run)) for kind, run in itertools.groupby(modules, recordable)]


def _replayed_run(blocks: tuple[nn.Module, ...], x: Tensor, context: Context) -> Output:
    programs: dict[Hashable, _Replay | None] = context.remember((blocks, "programs"), dict)
    seen: set[Hashable] = context.remember((blocks, "shapes"), set)
    threads = torch.get_num_threads()
    key = x.shape, threads, cpu.active_isa()
    program = programs.get(key)
    if program is not None and not program.is_valid():
        programs.pop(key, None)
        program = None
    # The first call derives the constants, which a program must only read.
    if key in seen and key not in programs:
        # With bodies of their own, threads need not wait for each other after every kernel.
        part = x if len(x) % threads else x[: len(x) // threads]
        recorder = context._replace(backend=recording.NAME)
        trace = recording.trace(lambda x: through(blocks, x, recorder)[0], [part], context.backend)
        # A step in NumPy would round otherwise than PyTorch did in the first call.
        if trace is not None and all(step.kernel in KERNELS for step in trace.steps):
            program = _Replay(trace, context.backend)
        programs[key] = program
    if program is not None:
        return program(x), context
    output = through(blocks, x, context)
    if key not in seen and len(seen) >= _KEPT_SHAPES:
        seen.clear()
        programs.clear()
    seen.add(key)
    return output
