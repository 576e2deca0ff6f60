"""The shipped tile table. Nothing is tuned at run time; `python -m benchmarks.gpu_tiles` retunes it.

No tile has been timed on a GPU. The entries are judgements that pass the compiler's checks.
"""

import functools
import json
import os
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

# Below this many elements in a kernel's activation, large tiles would leave most of a GPU idle.
# A judgement: it makes 128 tiles of 128 x 64, about one for each multiprocessor of an H100.
FEW_ELEMENTS = 2**20


class Tile(NamedTuple):
    """A program's `rows` x `columns` of the result, and the `depth` of one step of its products.

    Kernels that sum over all rows are cut into about `programs` programs. A thread of a kernel with a
    tensor-core product may use up to `registers` registers.
    """

    rows: int = 64
    columns: int = 64
    depth: int = 32
    warps: int = 4
    stages: int = 2
    programs: int = 256
    registers: int = 255


@functools.cache
def table() -> dict[str, Tile]:
    """The shipped table, or the one that `ASTM_FAST_TILES` names."""
    path = Path(os.environ.get("ASTM_FAST_TILES") or Path(__file__).with_suffix(".json"))
    entries = json.loads(path.read_text(encoding="utf-8"))
    return {key: Tile(*values) for key, values in entries.items()}


def tile_key(kernel: str, x: Tensor, width: int) -> str:
    """Such as "graph_aggregate 128 many": the kernel, its class of widths, and how much work there is."""
    if x.dtype == torch.float32:
        return f"{kernel} float32"
    if x.shape[3] % 8:
        return f"{kernel} unaligned"  # such rows load element by element, which takes more registers
    amount = "few" if x.numel() // x.shape[3] * max(width, 64) < FEW_ELEMENTS else "many"
    return f"{kernel} {64 if width <= 64 else 128 if width <= 128 else 256} {amount}"


def tile_for(kernel: str, x: Tensor, width: int) -> Tile:
    return table().get(tile_key(kernel, x, width), Tile())
