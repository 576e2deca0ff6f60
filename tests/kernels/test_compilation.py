"""The kernels as a GPU's compiler sees them."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from astm_fast.kernels.tiles import table, tile_key

pytest.importorskip("triton")


def test_every_kernel_compiles_fits_and_uses_tensor_cores():
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "benchmarks.gpu_compile", "--quick"]
    done = subprocess.run(
        command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert all(f"sm_{target}" in done.stdout for target in (80, 89, 90))
    assert "_graph_aggregate" in done.stdout


def test_tiles_come_from_the_table_whatever_the_batch_or_length():
    shapes = [(bodies, frames, 25, 64) for bodies in (1, 2, 33, 4096) for frames in (1, 13, 64, 300)]
    keys = {
        tile_key("aggregate", torch.empty(shape, dtype=torch.bfloat16, device="meta"), 64) for shape in shapes
    }
    assert keys == {"aggregate 64 few", "aggregate 64 many"} <= table().keys()
