"""The CPU back end with bfloat16 products. Its tensors, sums and statistics are float32, as in `cpu`.

The precision is part of the back end's name, so it reaches whatever keeps that name: the backward pass,
compiled code and a frozen model's constants. No thread has any state for it.
"""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from astm_fast.backends import cpu

why_not = cpu.why_not

# Only Linux matters here: no Mac has AVX512-BF16, and Windows runs no kernels.
_CPU_INFO = Path("/proc/cpuinfo")


def is_faster_than_float32() -> bool:
    """Whether a default may choose bfloat16 products on this processor. A request gets them regardless.

    Only AMD's processors are known to gain. Intel's run the instruction, `vdpbf16ps`, at about half their
    float32 rate, by the account of the libxsmm library; we have not measured one.

    Example:
        model = freeze(model, dtype=torch.bfloat16 if is_faster_than_float32() else torch.float32)
    """
    return cpu.has_bfloat16() and _CPU_INFO.exists() and b"AuthenticAMD" in _CPU_INFO.read_bytes()


def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    return cpu.empty(shape, dtype, device)


def pack(weight: Tensor, summed: int | None = None) -> Tensor:
    return cpu.pack(weight, dtype=torch.bfloat16)


def fill(call: Any, *outputs: Any) -> Tensor | None:
    return call.on_cpu(cpu.bfloat16_kernels(), *outputs)


def run(call: Any) -> Any:
    return call.run(sys.modules[__name__])
