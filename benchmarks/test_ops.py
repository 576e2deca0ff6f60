"""Each public op on the CPU kernels and on its reference."""

import pytest

from astm_fast import ops, use_backend
from astm_fast.layouts import get_layout
from benchmarks import baseline
from benchmarks.single_ops import OpStep, op_cases
from benchmarks.workloads import Case, relative_error

LAYOUT = get_layout("ntu25")
STREAMS = ["joint9", "bone9", "motion9"]


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("case", op_cases(), ids=lambda case: f"{case.shape}, {case.name}")
def test_op(benchmark, case, backend):
    benchmark.group = f"{case.shape}, {case.name}"
    step = OpStep(case, backend)
    errors = step.first_outputs().errors(OpStep(case, "reference").first_outputs())
    assert errors[0] < 1e-5 and errors[-1] < 5e-3  # rounding flips a few ReLUs
    benchmark(step)


@pytest.mark.parametrize(
    "function", [baseline.high_order_features, ops.high_order_features], ids=["eager", "ours"]
)
@pytest.mark.parametrize("frames", [64, 300])
def test_high_order_features(benchmark, frames, function):
    benchmark.group = f"high_order_features, {frames} frames"
    x, _ = Case(False, 32, frames=frames).clips()
    expected = baseline.high_order_features(x.double(), LAYOUT, STREAMS)
    with use_backend("cpu"):
        assert relative_error(function(x, LAYOUT, STREAMS), expected) < 1e-5
        benchmark(function, x, LAYOUT, STREAMS)
