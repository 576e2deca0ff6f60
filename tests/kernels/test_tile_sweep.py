"""The sweep's bookkeeping, with a made-up compiler and made-up times in place of a GPU."""

import json

import pytest

from astm_fast.kernels.tiles import Tile, table
from benchmarks import gpu_calls, gpu_tiles


def compiled(job):
    """Tiles with 128 columns have a fault."""
    tile = gpu_tiles._jobs[job[0]][1]
    return str(tile), ["spills"] * (tile.columns == 128)


def test_a_sweep_that_is_cut_off_keeps_the_fastest_sound_tiles_so_far(tmp_path, monkeypatch):
    offered, own_table = {}, dict(table())

    def sweep(key, tiles, calls, timer):
        if len(offered) == 2:
            raise TimeoutError
        offered[key] = tiles
        return {tile: -place for place, tile in enumerate(tiles)}

    monkeypatch.setattr(gpu_tiles, "_jobs", [])
    monkeypatch.setattr(gpu_tiles, "_compile", compiled)
    monkeypatch.setattr(gpu_tiles, "_sweep", sweep)
    monkeypatch.setattr(gpu_tiles, "CORES", 1)
    monkeypatch.setattr(gpu_tiles, "Timer", object)
    monkeypatch.setattr(gpu_tiles, "capability", lambda: 90)
    monkeypatch.setattr(gpu_tiles, "table", lambda: own_table)
    monkeypatch.setattr(gpu_tiles, "record", lambda workload, _: gpu_calls.record(workload, "meta"))
    monkeypatch.setattr("astm_fast.kernels.launch.capability", lambda _: 90)
    with pytest.raises(TimeoutError):
        gpu_tiles.main([f"--output={tmp_path / 'tiles.json'}", "--workloads=clips", "--keys=^aggregate"])

    for key, tiles in offered.items():
        assert set(tiles) == {
            tile for tile in (table()[key], *gpu_tiles.candidates(key)) if tile.columns != 128
        }
    written = {key: Tile(*tile) for key, tile in json.loads((tmp_path / "tiles.json").read_text()).items()}
    assert written == table() | {key: tiles[-1] for key, tiles in offered.items()} != table()
