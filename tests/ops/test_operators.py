"""The primitives as PyTorch's compiler sees them, and each one's reference against its CPU kernel."""

import copy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from astm_fast.backends import cpu, plain
from astm_fast.backends.primitive import PRIMITIVES, run
from astm_fast.kernels.interface import map_tensors
from astm_fast.ops.batch_norm import SharedSums
from astm_fast.ops.context import Context
from benchmarks.workloads import relative_error
from tests.conftest import Kernels
from tests.ops.harness import SKIPPING, Case
from tests.ops.test_fusion import Chain, bodies, outcome
from tests.ops.test_temporal_branches import check_branches
from tests.ops.test_temporal_conv import check_conv

CPU = Context("cpu", torch.float32)
OPERATORS = [known.name for known in PRIMITIVES.values() if known.compiled]


class Spy(TorchDispatchMode):
    """Keeps the first call of each of our operators."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "astm_fast":
            self.calls.setdefault(operator._opname, (operator, map_tensors(args, torch.clone)))
        return operator(*args, **kwargs or {})


@pytest.fixture(scope="module")
def calls():
    with pytest.MonkeyPatch.context() as patch, Spy() as spy:
        patch.setattr(torch.compiler, "is_compiling", lambda: True)
        patch.setattr("astm_fast.backends.sync.reduce_sums", lambda sums, group: None)
        outcome(Chain(), bodies(), CPU)
        with torch.no_grad():
            Chain().eval()(bodies(), CPU)
        run("cpu", SharedSums(torch.ones(5, 4), "world"))
    return spy.calls


@pytest.mark.parametrize("name", OPERATORS)
def test_opcheck(name, calls, monkeypatch):
    monkeypatch.setattr("astm_fast.backends.sync.reduce_sums", lambda sums, group: None)
    operator, args = calls[name]
    results = torch.library.opcheck(operator, map_tensors(args, torch.Tensor.detach))
    assert set(results.values()) == {"SUCCESS"}


def test_inductor_keeps_the_cpu_kernels_and_their_results():
    model, x = Chain(), bodies()
    expected = outcome(copy.deepcopy(model), x, CPU)
    model.compile(fullgraph=True)
    with torch.profiler.profile() as profile:
        got = outcome(model, x, CPU)
    ran = {event.key for event in profile.key_averages()}
    assert ran >= {f"astm_fast::{name}" for name in OPERATORS if name not in ("norm_affine", "shared_sums")}
    for a, b in zip(got, expected, strict=True):
        assert relative_error(a, b) < 1e-5


def test_the_references_that_check_a_gpu_know_dilations_and_widths(monkeypatch):
    monkeypatch.setattr(cpu, "fill", plain.fill)
    case = Case(Kernels("cpu", "cpu", torch.float32, 1), 0, SKIPPING)
    check_conv(case, 9, 3, 5, 8, 3, 2, 3, dilation=2)
    check_branches(case, 9, 3, (3, (1, 2, 4), 3, (5, 3, 4, 2, 6)), 2, 2)
    check_branches(case, 9, 3, (5, (2,), 1, (5, 0, 0)), 1, 2)
