"""What every launcher needs. It only describes its scratch memory and launches; `plans.py` runs them."""

import functools
import itertools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import knobs

from astm_fast.kernels.interface import allows_tf32
from astm_fast.kernels.tiles import Tile

INTERPRETED = bool(knobs.runtime.interpret)


class Launch(NamedTuple):
    """`programs` programs of a kernel. All are on grid axis 0, which has room."""

    kernel: Any
    programs: int
    tile: Tile
    args: tuple[Any, ...]
    constants: dict[str, Any]


_thread = threading.local()


def launches_of(launcher: Callable[..., Any], args: Sequence[Any]) -> tuple[list[Launch], Any]:
    """What the launcher launches for these arguments, in order, and what it returns."""
    _thread.launches = []
    try:
        return _thread.launches, launcher(*args)
    finally:
        del _thread.launches


def launch(kernel: Any, programs: int, tile: Tile, *args: Any, **constants: Any) -> None:
    """Tensors must be the launcher's own arguments or come from `scratch`, and not be views of them."""
    if programs:
        _thread.launches.append(Launch(kernel, programs, tile, args, constants))


def scratch(like: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    """A stand-in for memory that each run of the plan allocates."""
    return torch.empty(shape, dtype=dtype or like.dtype, device="meta")


def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty(size=shape, dtype=dtype, device=device)


def cdiv(count: int, size: int) -> int:
    return -(-count // size)


def fit(size: int, limit: int = 2**30, least: int = 16) -> int:
    """The smallest tile side that covers `size`, up to `limit`. A product needs sides of at least 16."""
    return max(min(1 << (size - 1).bit_length(), limit), least)


def starts(widths: Sequence[int]) -> tuple[int, ...]:
    """Where each of these widths begins when they lie side by side, and then where the last one ends."""
    return 0, *itertools.accumulate(widths)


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
def capability(device: torch.device) -> int:
    """The GPU's compute capability, such as 90, which kernels get as `SM`. It is 0 in the interpreter."""
    major, minor = (0, 0) if INTERPRETED else torch.cuda.get_device_capability(device)
    return 10 * major + minor
