"""The CPU back end of a model that is frozen with `torch.int8`: the float32 kernels, on weights in bytes.

Only a packed weight differs, so whatever keeps none, such as compiled code or a backward pass, is float32.
"""

import torch
from torch import Tensor

from astm_fast.backends.cpu import empty, fill, run, why_not
from astm_fast.backends.cpu import pack as pack_floats
from astm_fast.bindings import int8

__all__ = ["empty", "fill", "pack", "run", "why_not"]


def pack(weight: Tensor, summed: int | None = None) -> Tensor:
    """`summed` are the slices that one product adds up, by default all."""
    if int8.stays_float(weight.shape):
        return pack_floats(weight)
    return torch.from_numpy(int8.pack(int8.quantise(weight.numpy(), summed or len(weight))))
