"""The comparison commands, at sizes too small to mean anything: they check outputs and record every row."""

import pytest
import torch

from benchmarks import contenders, cpu_comparison, gpu_comparison
from benchmarks.results import read_rows
from benchmarks.workloads import Case


@pytest.fixture(autouse=True)
def tiny_cases(monkeypatch):
    parse = Case.parse
    monkeypatch.setattr(Case, "parse", lambda *a, **k: parse(*a, **k).but(widths=(8, 16), frames=4))


@pytest.fixture
def faulty_contenders(monkeypatch):
    """The frozen model is wrong, and channels-last raises."""

    def freeze(model):
        return torch.nn.Sequential(model, torch.nn.Softmax(1))

    def to(self, *args, **kwargs):
        if "memory_format" in kwargs:
            raise RuntimeError("no such format")
        return torch.nn.Module.to(self, *args, **kwargs)

    monkeypatch.setattr(contenders, "freeze", freeze)
    monkeypatch.setattr(contenders.Baseline, "to", to)


STATUSES = {
    "eager": "ok",
    "channels-last": "failed: RuntimeError: no such format",
    "ours": "ok",
    "ours-frozen": "wrong",
}


def test_gpu_comparison(tmp_path, faulty_contenders):
    options = ["--device=cpu", "--dtype=float32", "--seconds=0", "--rehearsal=skip", "--cases=infer-2"]
    assert gpu_comparison.main([*options, f"--output={tmp_path / 'gpu.csv'}", "--contenders", *STATUSES]) == 1
    assert {row["contender"]: row["status"] for row in read_rows(tmp_path / "gpu.csv")} == STATUSES


def test_no_speed_up_is_given_unless_every_peer_has_a_time():
    times = {"ours": 2.0, "eager": 10.0, "channels-last": 9.0, "compile": 8.0, "compile-channels-last": 6.0}
    rows = [{"contender": name, "cuda_graph": False, "ms": ms, "status": "ok"} for name, ms in times.items()]
    assert gpu_comparison.speed_ups(rows) == [
        "ours is 3.00x the fastest peer, compile-channels-last",
        "ours is 5.00x eager",
    ]
    cut_off = {"contender": "compile", "cuda_graph": True, "status": "failed: its rehearsal did not finish"}
    for incomplete, name in ((rows[:-1], "compile-channels-last"), ([*rows, cut_off], "compile + graph")):
        (line,) = gpu_comparison.speed_ups(incomplete)
        assert line.startswith("no speed-up") and line.endswith(name)


def test_cpu_comparison(tmp_path, faulty_contenders, monkeypatch):
    monkeypatch.setattr(cpu_comparison, "INFERENCE_PEERS", ("eager", "channels-last"))
    monkeypatch.setattr(cpu_comparison, "fma_peak", lambda threads: 100.0)
    assert (
        cpu_comparison.main(["--sections=inference", "--rounds=1", "--turn=0", f"--output={tmp_path}"]) == 1
    )
    rows = read_rows(tmp_path / "inference.csv")
    assert {(row["contender"], row["status"]) for row in rows} == set(STATUSES.items())
    assert all(bool(row["ms"]) == (row["status"] == "ok") for row in rows)
    assert "| infer-16-ntu |" in (tmp_path / "README.md").read_text()
    assert (tmp_path / "chart.png").stat().st_size > 0
