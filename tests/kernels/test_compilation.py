"""The kernels as a GPU's compiler sees them."""

import os
import re
import subprocess
import sys
from pathlib import Path

import torch

from astm_fast.kernels.tiles import table, tile_key
from benchmarks.gpu_compile import chains_products, may_race


def run_without_interpreter(module, *options):
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", module, *options]
    done = subprocess.run(
        command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_headline_step_keeps_its_launches_and_traffic():
    """This also takes a whole step through Triton's own launch path, up to the driver."""
    output = run_without_interpreter("benchmarks.gpu_costs", "--steps=1")
    launches, megabytes = map(int, re.search(r"^all +(\d+) +(\d+)$", output, re.MULTILINE).groups())
    assert 300 < launches <= 380 and 5000 < megabytes <= 10500


def test_the_patterns_that_triton_compiles_wrongly_are_recognised():
    product = "wgmma.mma_async.sync.aligned.m64n8k16.f32.bf16.bf16 {%r1,%r2,%r3,%r4}, "
    from_registers, from_shared = product + "{%r5,%r6,%r7,%r8}, %rd1, p;", product + "%rd2, %rd1, p;"
    ahead, waiting = "wgmma.wait_group.sync.aligned 1;", "wgmma.wait_group.sync.aligned 0;"
    one, two = (
        f"%4 = ttg.local_alloc : () -> !ttg.memdesc<{count}x128x32xbf16, #shared>" for count in (1, 2)
    )
    assert may_race(from_registers + ahead, two) and may_race(from_shared + ahead, one)
    assert not may_race(from_registers + waiting, one) and not may_race(from_shared + ahead, two)
    assert chains_products(
        "%4 = tt.dot %0, %1, %cst : f32\n%sum_5 = tt.dot %2, %3, %4, inputPrecision = tf32"
    )
    assert not chains_products("%4 = tt.dot %0, %1, %cst : f32\n%5 = tt.dot %2, %4, %total : f32")


def test_tiles_come_from_the_table_whatever_the_batch_or_length():
    shapes = [(bodies, frames, 25, 64) for bodies in (1, 2, 33, 4096) for frames in (1, 13, 64, 300)]
    keys = {
        tile_key("aggregate", torch.empty(shape, dtype=torch.bfloat16, device="meta"), 64) for shape in shapes
    }
    assert keys == {"aggregate 64 few", "aggregate 64 many"} <= table().keys()
