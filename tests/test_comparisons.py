"""The comparison commands, at sizes too small to mean anything: they check outputs and record every row."""

from types import SimpleNamespace

import pytest
import torch

from benchmarks import contenders, cpu_comparison, cpu_details, cpu_report, gpu_comparison, race
from benchmarks.results import read_rows
from benchmarks.workloads import Case


@pytest.fixture(autouse=True)
def tiny_cases(monkeypatch):
    parse = Case.parse
    monkeypatch.setattr(Case, "parse", lambda *a, **k: parse(*a, **k).but(widths=(8, 16), frames=4))


@pytest.fixture
def faulty_contenders(monkeypatch):
    """The frozen model is wrong, and channels-last raises."""

    def freeze(model, dtype):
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


def test_in_float32_a_flipped_relu_is_no_wrong_result():
    """In the suite's rehearsal, rounding in channels-last flips 16 ReLUs of 8 million, with these errors."""
    options = gpu_comparison.parse_options(["--device=cpu", "--dtype=float32"])
    bench = gpu_comparison.Bench(Case.parse("train-2"), options)
    logits, gradients = bench.expected

    def is_right(logit_error, gradient_error):
        return bench.is_right(
            contenders.Outputs(logits * (1 + logit_error), gradients * (1 + gradient_error))
        )

    assert is_right(2.8e-6, 2.7e-3)
    assert not (is_right(2.7e-3, 0) or is_right(0, 0.1) or is_right(0, torch.nan))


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
    monkeypatch.setattr(cpu_comparison, "PEERS", ("eager", "channels-last"))
    monkeypatch.setattr(cpu_comparison, "multiplier_peak", lambda threads, bfloat16: 100.0)
    monkeypatch.setattr(cpu_comparison, "has_bfloat16", lambda: False)
    options = ["--rounds=2", "--turn=0", f"--output={tmp_path}", "--models=ctrgcn"]
    assert cpu_comparison.main([*options, "--cases=infer-1"]) == 1
    for _ in range(2):  # a part replaces its own rows, and no others
        assert cpu_comparison.main([*options, "--cases=train-16"]) == 1
    rows = read_rows(tmp_path / "peers.csv")
    assert len(rows) == 8
    assert {(row["contender"], row["status"]) for row in rows} == set(STATUSES.items())
    assert all(bool(row["ms"]) == (row["status"] == "ok") for row in rows)
    assert (
        "Not timed: `ours-frozen` on CTR-GCN `infer-1`, CTR-GCN `infer-1-ntu` (wrong)"
        in (tmp_path / "peers.md").read_text()
    )
    assert (tmp_path / "chart.png").stat().st_size > 0


def report_of(*timings):
    """The table's last line and the chart's bars, with these beside a run in float32."""
    setting = {"model": "agcn", "part": "infer-16", "case": "infer-16", "gflops": "300", "peak_gflops": "600"}
    usual = ("eager", "float32", "40"), ("onnxruntime", "float32", "20"), ("ours-frozen", "float32", "10")
    rows = [
        setting | {"contender": name, "precision": precision, "ms": ms}
        for name, precision, ms in (*usual, *timings)
    ]
    parts = cpu_report.parts_of([*rows, rows[2] | {"case": "infer-16-ntu", "ms": "5"}])
    bars = cpu_report.chart(parts).axes[0].patches
    return list(cpu_report.table(parts))[-1], [bar.get_width() for bar in bars]


def test_bfloat16_meets_the_fastest_peer_of_any_precision():
    line, bars = report_of(("compile-bf16", "any", "25"), ("ours-frozen-bf16", "any", "8"))
    assert line == (
        "| AGCN | 10.0 | 20.0 ONNX Runtime | **2.00x** | 4.00x "
        "| 8.00 | 20.0 ONNX Runtime | **2.50x** |  | 50%, 50% |"
    )
    assert bars == [20, 10, 20, 8]


def test_without_a_time_in_bfloat16_only_float32_is_reported():
    line, bars = report_of(("openvino-default", "any", "25"), ("ours-frozen-bf16", "any", ""))
    assert line == "| AGCN | 10.0 | 20.0 ONNX Runtime | **2.00x** | 4.00x | 50% |"
    assert bars == [20, 10]


def test_one_disturbed_turn_does_not_rule_a_peer_out(monkeypatch):
    seconds = {"steady": iter([2] * 5), "disturbed": iter([9, 1, 1, 1, 1]), "slow": iter([9] * 5)}

    def scripted(runs, rounds, turn):
        return {entry: [next(seconds[entry.name]) for _ in range(rounds)] for entry in runs}

    monkeypatch.setattr(race, "interleaved", scripted)
    contender = SimpleNamespace(first_outputs=lambda: contenders.Outputs(torch.ones(4)))
    entries = [race.Entry(name, Case.parse("infer-1"), lambda: contender) for name in seconds]
    rows = {row["contender"]: (row["ms"], row["calls"]) for row in race.race(entries, rounds=5, turn=0)}
    assert (rows["disturbed"], rows["slow"]) == ((1000, 5), (9000, 2))


def test_a_narrow_float_may_err_three_times_as_much_as_the_first():
    case, exact, judge = Case.parse("infer-1"), torch.ones(4), race.Judge()

    def is_right(precision, error):
        return judge.verdict(race.Entry("", case, None, precision), contenders.Outputs(exact + error))[0]

    assert is_right("float32", 0) and is_right("any", 0.01) and is_right("any", 0.025)
    assert not (is_right("any", 0.04) or is_right("any", torch.nan) or is_right("float32", 0.01))


def test_cpu_details(tmp_path):
    options = ["--sections=features", "--rounds=1", "--turn=0", f"--output={tmp_path}"]
    assert cpu_details.main(options) == 0
    assert "| shape | case | eager | ours | gain |" in (tmp_path / "details.md").read_text()
