"""The CPU back end with bfloat16 products. Its tensors, sums and statistics are float32, as in `cpu`.

The precision is part of the back end's name, so it reaches whatever keeps that name: the backward pass,
compiled code and a frozen model's constants. No thread has any state for it.
"""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from astm_fast.backends import cpu

why_not = cpu.why_not


def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    return cpu.empty(shape, dtype, device)


def pack(weight: Tensor) -> Tensor:
    return cpu.pack(weight, torch.bfloat16)


def fill(call: Any, *outputs: Any) -> Tensor | None:
    return call.on_cpu(cpu.bfloat16_kernels(), *outputs)


def run(call: Any) -> Any:
    return call.run(sys.modules[__name__])
