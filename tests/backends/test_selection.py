"""The choice of back end, and the commands that explain and check it."""

import os
import subprocess
import sys
import warnings

import pytest
import torch
from typer.testing import CliRunner

from astm_fast import use_backend
from astm_fast.backends import choose_backend, cpu, selection
from astm_fast.backends.comparison import failure_of
from astm_fast.cli import app
from astm_fast.ops.check import check_kernels
from astm_fast.ops.graph_aggregate import GraphAggregateBackward

CPU = torch.device("cpu")


def test_the_automatic_choice_takes_the_kernels():
    assert choose_backend(CPU, torch.float32) == "cpu"


def test_the_automatic_choice_falls_back_and_says_so_once(monkeypatch):
    monkeypatch.setattr(selection, "_warned", set())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [choose_backend(CPU, torch.float64) for _ in range(3)] == ["reference"] * 3
    assert len(caught) == 1
    assert "take float32, not torch.float64" in str(caught[0].message)


def test_a_named_back_end_raises_with_the_reason():
    with use_backend("cpu"), pytest.raises(ValueError, match="take float32"):
        choose_backend(CPU, torch.float64)
    with use_backend("triton"), pytest.raises(ValueError, match=r"not torch.float64|not installed"):
        choose_backend(CPU, torch.float64)
    with pytest.raises(ValueError, match="expected one of reference, cpu, triton"), use_backend("cuda"):
        pass


def test_use_backend_nests():
    with use_backend("reference"):
        with use_backend(None):
            assert choose_backend(CPU, torch.float32) == "cpu"
        assert choose_backend(CPU, torch.float32) == "reference"


def test_the_environment_names_a_back_end_and_the_compiler_stays_unloaded():
    code = (
        "import sys, astm_fast.models, astm_fast.backends as b;"
        "print(b.requested_backend(), 'torch._dynamo' in sys.modules)"
    )
    output = subprocess.check_output(
        [sys.executable, "-c", code], env=os.environ | {"ASTM_FAST_BACKEND": "CPU"}
    )
    assert output.split() == [b"cpu", b"False"]


def test_info_names_what_will_run():
    result = CliRunner().invoke(app, ["info"])
    assert f"cpu kernels ({cpu.active_isa()}," in result.output


def break_aggregate(monkeypatch):
    right = GraphAggregateBackward.on_cpu

    def wrong(*args):
        right(*args)
        args[-1][0] *= -1

    monkeypatch.setattr(GraphAggregateBackward, "on_cpu", wrong)


def test_check_passes_and_finds_a_wrong_kernel(monkeypatch):
    precisions = 2 if cpu.has_bfloat16() else 1
    result = CliRunner().invoke(app, ["check", "--device", "cpu"])
    assert result.exit_code == 0, result.output
    assert result.output.count(" ok\n") == 1 + 24 * precisions

    break_aggregate(monkeypatch)
    result = CliRunner().invoke(app, ["check", "--device", "cpu"])
    assert result.exit_code == 1
    assert [line[:36].split() for line in result.output.splitlines() if "FAILED" in line] == [
        ["graph_aggregate", "backward"],
        ["graph_aggregate", "(bias)", "backward"],
    ] * precisions


def test_a_check_leaves_the_callers_state_alone():
    state = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"):
        assert failure_of(check_kernels("cpu", CPU, torch.float32)) is None
    assert torch.equal(state, torch.get_rng_state())
