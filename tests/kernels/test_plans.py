"""A plan is made once for a set of shapes, and must hold for every later call with them."""

import pytest
import torch

from astm_fast.backends import triton as backend
from astm_fast.backends.primitive import run
from astm_fast.kernels import tiles
from astm_fast.kernels.interface import Activation
from astm_fast.kernels.plans import describe
from astm_fast.ops import weights
from astm_fast.ops.activate import Activate
from tests.ops import oracle
from tests.ops.harness import SKIPPING, Case
from tests.ops.test_graph_aggregate import check_aggregate
from tests.ops.test_temporal_branches import check_branches, tmgm
from tests.ops.test_temporal_conv import check_conv

pytestmark = pytest.mark.usefixtures("guard_bands")


@pytest.fixture(autouse=True)
def no_plans(monkeypatch):
    monkeypatch.setattr(backend, "plans", {})


def test_a_kept_plan_reads_each_calls_own_tensors(triton_kernels):
    a, b, c = (torch.randn(2, 3, 5, 8, device=triton_kernels.device) for _ in range(3))
    affine = torch.randn(5, 8, device=triton_kernels.device)
    outs = [
        (run("triton", Activate(x, Activation(affine, residual), True, None)), x, residual)
        for x, residual in ((a, a), (b, c), (c, a))
    ]
    for out, x, residual in outs:
        torch.testing.assert_close(out, oracle.before_relu(x, affine, residual).relu())


def test_all_that_changes_a_binary_changes_the_key():
    x = torch.zeros(17)
    calls = [(x[:16], 1), (x[1:], 1), (x[:8], 1), (x[:16].half(), 1), (x[:16], 2), (x[:16], None)]
    keys = {describe(args)[0] for args in calls}
    torch.set_float32_matmul_precision("high")
    try:
        keys.add(describe(calls[0])[0])
    finally:
        torch.set_float32_matmul_precision("highest")
    assert len(keys) == len(calls) + 1
    assert describe((torch.ones(16), 1))[0] == describe(calls[0])[0]


def test_the_paths_of_a_large_batch(triton_kernels, monkeypatch):
    """A program writes its rows of a gradient and takes all columns; a weight's part has several bodies."""
    monkeypatch.setattr(tiles, "table", lambda: {})
    monkeypatch.setattr(tiles, "Tile", lambda tile=tiles.Tile: tile(32, 16, 16, programs=1))
    for seed in (0, 1):  # the second time through the kept plans
        case = Case(triton_kernels, seed, (1, 0, 0, 3))
        check_conv(case, 3, 11, 24, 20, 1, 1 + seed, 3)
        check_aggregate(case, 3, 11, 20, 8, 2, 2, 2)


@pytest.mark.parametrize("stride", [1, 2, 3])
def test_the_pool_across_the_spans_of_its_programs(triton_kernels, stride):
    check_branches(Case(triton_kernels, stride, SKIPPING), 19, 2, tmgm(8), stride, 2)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_weights_cast_together_equal_those_cast_alone(triton_kernels, dtype):
    shapes = {
        (2, 3, 5, 7): weights.one_matrix,
        (3, 40, 30): weights.by_subset,
        (6, 4): weights.by_tap,
        (12, 20, 9): weights.by_tap,
        (2, 6, 6, 5): weights.by_tap,
    }
    parameters = [(torch.randn(shape, device=triton_kernels.device), how) for shape, how in shapes.items()]
    cast = weights.cast_together("triton", parameters, dtype)
    assert len(cast) == (5 if dtype == torch.float16 else 2)
    for parameter, how in parameters[-len(cast) :]:
        assert torch.equal(cast[id(parameter)].value, weights.arranged(parameter, how, dtype))
        if how is weights.by_tap:
            assert torch.equal(
                weights.taps_last(cast[id(parameter)].value, parameter.shape), parameter.to(dtype)
            )
