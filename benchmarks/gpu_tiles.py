"""Time candidate tiles on this GPU, and write the fastest as a tile table for `kernels/tiles.json`.

    python -m benchmarks.gpu_tiles --output tiles.json [--keys REGEX] [--workloads train infer ...]

An entry is timed on all the calls of a real step that use it, in a CUDA graph, after its results have been
compared with the present entry's. Candidates with any fault that `gpu_compile` knows
are left out. Later entries compile on every core while earlier ones are timed, and the table is written after
each entry, so a sweep that is cut off keeps what it has found.
"""

import argparse
import contextlib
import functools
import itertools
import json
import multiprocessing
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from astm_fast.kernels.interface import tensors_of
from astm_fast.kernels.tiles import Tile, table
from benchmarks.gpu_calls import WORKLOADS, Call, Timer, compile_calls, record
from benchmarks.gpu_compile import CORES, capability, distinct, faults

_jobs: list[tuple[str, Tile, list[Call], torch.dtype]] = []


def _tiles(
    shapes: list[tuple[int, int, int]], depths: Any, stages: Any, programs: Any = (256,)
) -> list[Tile]:
    return [
        Tile(rows, columns, depth, warps, stage, count)
        for (rows, columns, warps), depth, stage, count in itertools.product(shapes, depths, stages, programs)
    ]


def candidates(key: str) -> list[Tile]:
    role, size, *amount = key.split()
    few, exact = amount == ["few"], not amount
    width = 64 if exact else int(size)
    if role.startswith(("motion", "pairs")):
        tiles = _tiles(
            [(64, n, w) for n in (16, 32, 64, 128) for w in (1, 2, 4) if n <= 32 * w], [32], [1, 2]
        )
        return [tile._replace(registers=registers) for tile in tiles for registers in (128, 255)]
    if role.startswith("channels"):
        shapes = itertools.product((128, 256, 512), (16, 32, 64), (4, 8))
        return _tiles([(r, n, w) for r, n, w in shapes if 512 * w <= r * n <= 4096 * w], [32], [1, 2])
    if role == "mix":
        shapes = (
            [(64, 16, 4), (64, 16, 8), (64, 32, 8)]
            if exact
            else [(64, n, w) for n in (32, 64) for w in (4, 8)]
        )
        return _tiles(shapes, [32], [2, 3], [256, 512, 1024])
    if role.endswith("_weight"):
        shapes = [(64, 64, 4), (128, 64, 4), (128, 128, 8), (64, 128, 4), (256, 64, 8)][: 2 if exact else 5]
        return _tiles(shapes, [16, 32] if exact else [64, 128], [3], [132, 264, 528])
    if role.startswith("branches"):
        columns = {16, 32} if few or exact else {width // 4, max(width // 8, 16)}
        shapes = [
            (r, n, w)
            for n in columns
            for r, w in ((64, 4), (128, 4), (128, 8), (256, 4))
            if r * n <= 2048 * w
        ]
        return _tiles(shapes, [16, 32] if exact else [64], [1, 2, 3])
    shapes = [(64, 64, 4), (128, 64, 4), (128, 64, 8)]
    if few or exact:
        shapes = [(32, 32, 4), (32, 64, 4), (64, 32, 4), (64, 64, 4)]
    elif width > 64 or role == "aggregate_input":
        shapes += [(64, 128, 4), (128, 128, 8), (64, 256, 8), (128, 256, 8), (64, 256, 4)][
            : 2 if width == 128 else 5
        ]
    depths = [16, 32] if exact else [64, 128, 256] if few else [32, 64]
    return _tiles(shapes, sorted({min(depth, width) for depth in depths}), [2, 3])


@contextlib.contextmanager
def trying(key: str, tile: Tile) -> Iterator[None]:
    saved = table().get(key, Tile())
    table()[key] = tile
    try:
        yield
    finally:
        table()[key] = saved


def _compile(job: tuple[int, int]) -> tuple[str, list[str]]:
    """What identifies the candidate's launches, and its faults."""
    (key, tile, calls, dtype), target = _jobs[job[0]], job[1]
    with trying(key, tile):
        try:
            kernels = compile_calls(calls, target)
        except Exception as error:  # whatever the compiler refuses is no candidate
            return "", [repr(error)[:200]]
    identity = str((tile.programs, [kernel.hash for kernel in kernels]))
    return identity, [fault for kernel in kernels for fault in faults(kernel, dtype)]


def _tensors(calls: list[Call]) -> list[Tensor]:
    """The calls' activations, graphs and weights; running statistics move with every call."""
    return [tensor for tensor in tensors_of([call.args for call in calls]) if tensor.dim() > 1]


@torch.no_grad()
def _sweep(key: str, tiles: list[Tile], calls: list[Call], timer: Timer) -> dict[Tile, float]:
    samples, times = distinct(calls), {}
    for call in samples:
        call.runner()()
    expected = [tensor.float().clone() for tensor in _tensors(samples)]
    for tile in tiles:
        with trying(key, tile):
            for call in samples:
                for output in tensors_of(call.args[1:]):  # or a tile that writes too little would pass
                    output.fill_(torch.nan)
                call.runner()()
            pairs = zip(_tensors(samples), expected, strict=True)
            right = torch.stack([(got - want).norm() <= 0.03 * want.norm() for got, want in pairs]).all()
            if right:
                times[tile] = timer.microseconds([call.runner() for call in calls])
            else:
                print(f"WRONG: {key} {tuple(tile)}", flush=True)
    for call in samples:
        call.runner()()
    return times


def _by_key(calls: list[Call]) -> dict[str, list[Call]]:
    """Those with the most data come first, in case the sweep is cut off."""
    groups = {key: [call for call in calls if key in call.keys] for call in calls for key in call.keys}
    return dict(sorted(groups.items(), key=lambda item: -sum(tensor.nbytes for tensor in _tensors(item[1]))))


def _write_table(path: Path) -> None:
    rows = (f"  {json.dumps(key)}: {list(tile)}" for key, tile in sorted(table().items()))
    path.write_text("{\n" + ",\n".join(rows) + "\n}\n", encoding="utf-8")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--keys", default="", help="a regular expression for the entries to sweep")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    options, start = parser.parse_args(arguments), time.monotonic()
    owners: dict[str, str] = {}
    for name in options.workloads:
        for key, calls in _by_key(record(WORKLOADS[name], "meta")).items():
            if re.search(options.keys, key) and owners.setdefault(key, name) == name:
                tiles = [table().get(key, Tile()), *candidates(key)]
                _jobs.extend((key, tile, distinct(calls), WORKLOADS[name].dtype) for tile in tiles)

    # The workers are forked before this process touches CUDA, and give way to it while it times.
    with multiprocessing.get_context("fork").Pool(CORES, os.nice, (10,)) as workers:
        target, timer = capability(), Timer()
        compiled = workers.imap(_compile, [(index, target) for index in range(len(_jobs))], 2)
        calls_by_key = functools.lru_cache(1)(lambda name: _by_key(record(WORKLOADS[name], "cuda")))
        for key, jobs in itertools.groupby(_jobs, key=lambda job: job[0]):
            usable: dict[str, Tile] = {}
            for (_, tile, _, _), (identity, found) in zip(jobs, compiled, strict=False):
                if not found:
                    usable.setdefault(identity, tile)
            calls = calls_by_key(owners[key])[key]
            if times := _sweep(key, list(usable.values()), calls, timer):
                ranked = sorted(times, key=times.__getitem__)
                table()[key] = ranked[0]
                _write_table(options.output)
                print(
                    f"{time.monotonic() - start:.0f} s: {key}, {len(calls)} calls, us:",
                    *(f"{tuple(tile)} {times[tile]:.1f};" for tile in ranked),
                    flush=True,
                )


if __name__ == "__main__":
    main()
