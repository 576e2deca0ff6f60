"""What every launcher needs: memory, and a launch on the right device with the right precision."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from triton import knobs  # an ImportError before Triton 3.4, which sends a GPU to the reference

from astm_fast.backends.interface import allows_tf32
from astm_fast.kernels.tiles import Tile

INTERPRETED = bool(knobs.runtime.interpret)


def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=device)


def scratch(like: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    return empty(shape, dtype or like.dtype, like.device)


def cdiv(count: int, size: int) -> int:
    return -(-count // size)


def fit(size: int, limit: int = 2**30, least: int = 16) -> int:
    """The smallest tile side that covers `size`, up to `limit`. A product needs sides of at least 16."""
    return max(min(1 << (size - 1).bit_length(), limit), least)


def count_rows(x: Tensor) -> int:
    """Bodies times frames times joints. Kernels count rows in 32 bits, and elements in 64."""
    rows = x.shape[0] * x.shape[1] * x.shape[2]
    if rows >= 2**31 - 2**20:
        raise ValueError(f"expected fewer than 2**31 bodies x frames x joints, not {tuple(x.shape[:3])}")
    return rows


def precision(x: Tensor) -> str:
    """How products are taken. "tf32", Triton's default, has no effect on 16-bit operands."""
    return "ieee" if x.dtype == torch.float32 and not allows_tf32() else "tf32"


@functools.cache
def overlaps_launches(device: torch.device) -> bool:
    """From sm_90 on, a kernel can be set up while the one before it still runs."""
    return not INTERPRETED and torch.cuda.get_device_capability(device) >= (9, 0)


def launch(
    kernel: Any, programs: int, tile: Tile, device: torch.device, *args: Any, **constants: Any
) -> None:
    """Run `programs` programs on the device's current stream. All are on grid axis 0, which has room."""
    if not programs:
        return
    overlap = overlaps_launches(device)
    # Left to itself, ptxas may spill a tensor-core kernel's values to reach a round number of registers.
    registers = 255 if constants.get("PRECISION") == "tf32" else None
    elsewhere = device.type == "cuda" and device.index != torch.cuda.current_device()
    with torch.cuda.device(device) if elsewhere else contextlib.nullcontext():
        kernel[(programs,)](
            *args,
            **constants,
            OVERLAP=overlap,
            launch_pdl=overlap,
            enable_fp_fusion=True,
            maxnreg=registers,
            num_warps=tile.warps,
            num_stages=tile.stages,
        )
