"""The CPU back end: the kernels of `csrc/cpu`, their instruction sets and their memory."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from astm_fast.backends.cpu_guard import CPU, guard
from astm_fast.bindings import extensions
from astm_fast.bindings.forward import Arguments
from astm_fast.bindings.guard import packed_floats
from astm_fast.kernels.interface import Norm

_native: Any = extensions.load("_cpu")
_isa: str = _native.isas[-1] if _native else ""
_kernels: Any = getattr(_native, _isa, None)


def supported_isas() -> tuple[str, ...]:
    """The instruction sets that are built and that this processor runs, slowest first."""
    return tuple(_native.isas) if _native else ()


def active_isa() -> str | None:
    """The instruction set in use, or `None` if the kernels are not built."""
    return _isa or None


def has_bfloat16() -> bool:
    """Whether the instruction set in use has bfloat16 products on this processor: that takes AVX512-BF16."""
    return _isa != "baseline" and hasattr(_native, f"{_isa}_bf16")


def float32_kernels() -> Any:
    """The kernels of the instruction set in use."""
    return _kernels


def bfloat16_kernels() -> Any:
    """The kernels with bfloat16 products. Without the instruction, they have a slow, portable one."""
    return getattr(_native, f"{_isa}_bf16", _native.baseline_bf16)


@contextlib.contextmanager
def use_isa(name: str) -> Iterator[None]:
    """Run the kernels of this instruction set, in all threads."""
    global _isa, _kernels
    if name not in supported_isas():
        raise ValueError(f"cannot run {name!r} kernels here: expected one of {', '.join(supported_isas())}")
    previous = _isa, _kernels
    _isa, _kernels = name, getattr(_native, name)
    try:
        yield
    finally:
        _isa, _kernels = previous


def has_dot_product() -> bool:
    """Whether the instruction set in use has a dot product of bytes on this processor, such as VNNI."""
    return hasattr(_native, f"{_isa}_dot")


@contextlib.contextmanager
def without_dot_product() -> Iterator[None]:
    """Multiply bytes as a processor without that instruction does, in all threads. Results stay the same."""
    switches = [getattr(_native, f"{isa}_dot") for isa in supported_isas() if hasattr(_native, f"{isa}_dot")]
    for switch in switches:
        switch(False)
    try:
        yield
    finally:
        for switch in switches:
            switch(True)


def why_not(device: torch.device, dtype: torch.dtype) -> str | None:
    if device.type != "cpu":
        return f"the CPU kernels cannot take tensors on {device.type}"
    if dtype != torch.float32:
        return f"the CPU kernels take float32, not {dtype}"
    return extensions.why_not("_cpu")


def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    if dtype is not torch.float32 or device != CPU or 0 in shape:
        return torch.empty(shape, dtype=dtype, device=device)
    return torch.from_dlpack(_native.allocate(shape))


def pool_usage() -> tuple[int, int]:
    """The bytes of the pool that tensors use, and the bytes that it holds in all."""
    return _native.pool_usage() if _native else (0, 0)


def release_memory() -> None:
    """Return the pool's idle memory to the system now, not in a few seconds."""
    if _native:
        _native.release_memory()


def fill_result(kernel: Callable[..., None], arguments: Arguments, out: Tensor, norm: Norm) -> Tensor | None:
    """Run a forward kernel whose last argument is for the moments of `out`. Gives them, if `norm` trains."""
    if not norm.training:
        kernel(*arguments)
        return None
    threads = arguments[0][-1]  # each has a part of its own
    moments = empty((threads, 3, out.shape[3]), torch.float32, CPU)
    kernel(*arguments[:-1], moments.data_ptr())
    return moments


def pack(weight: Tensor, summed: int | None = None, dtype: torch.dtype = torch.float32) -> Tensor:
    """The weight as the forward kernels with products in `dtype` like it best."""
    struct = guard.weight_struct(weight, None, weight.shape[-1])
    packed = empty((packed_floats(weight.shape, dtype is torch.bfloat16),), torch.float32, CPU)
    kernels = bfloat16_kernels() if dtype is torch.bfloat16 else _kernels
    kernels.pack(struct, torch.get_num_threads(), packed.data_ptr())
    return packed.view(dtype)


def fill(call: Any, *outputs: Any) -> Tensor | None:
    return call.on_cpu(_kernels, *outputs)


def run(call: Any) -> Any:
    return call.run(sys.modules[__name__])
