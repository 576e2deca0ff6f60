"""The primitives as PyTorch's compiler sees them, and each one's reference against its CPU kernel."""

import copy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from astm_fast import ops
from astm_fast.backends import cpu, plain
from astm_fast.backends.primitive import PRIMITIVES
from astm_fast.kernels.interface import map_tensors
from astm_fast.layouts import get_layout
from astm_fast.ops.batch_norm import SharedSums
from astm_fast.ops.context import Context
from astm_fast.ops.high_order_features import HighOrderFeatures, joint_table
from benchmarks.workloads import relative_error
from tests.conftest import Kernels
from tests.ops.harness import SKIPPING, Case
from tests.ops.test_fusion import Chain, bodies, outcome
from tests.ops.test_temporal_branches import check_branches
from tests.ops.test_temporal_conv import check_conv

CPU = Context("cpu", torch.float32)
OPERATORS = [known.name for known in PRIMITIVES.values() if known.compiled]


class Spy(TorchDispatchMode):
    """Keeps the last operator that was called, and its arguments."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.seen = operator, args
        return operator(*args, **kwargs or {})


def features():
    tables = [joint_table(get_layout("coco17"), people, torch.device("cpu")) for people in (1, 2)]
    return HighOrderFeatures(torch.randn(2, 3, 4, 17, 2), *tables, (1, 2), 6, False)


@pytest.fixture(scope="module")
def calls():
    """One call of each primitive, by name."""
    found, eager = [features(), SharedSums(torch.ones(5, 4), "world")], cpu.run
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cpu, "run", lambda call: found.append(map_tensors(call, torch.clone)) or eager(call))
        outcome(Chain(), bodies(), CPU)
        with torch.no_grad():
            Chain().eval()(bodies(), CPU)
    return {PRIMITIVES[type(call).__name__].name: call for call in reversed(found)}


@pytest.mark.parametrize("name", OPERATORS)
def test_opcheck(name, calls, monkeypatch):
    monkeypatch.setattr("astm_fast.backends.sync.reduce_sums", lambda sums, group: None)
    call = map_tensors(calls[name], torch.Tensor.detach)
    with Spy() as spy:
        PRIMITIVES[type(call).__name__].compiled("cpu", call)
    assert spy.seen[0] is getattr(torch.ops.astm_fast, name).default
    assert set(torch.library.opcheck(*spy.seen).values()) == {"SUCCESS"}


def test_inductor_keeps_the_cpu_kernels_and_their_results(monkeypatch):
    # Probing the instruction sets and precompiling their headers would take most of this test's time.
    monkeypatch.setattr("torch._inductor.config.cpp.vec_isa_ok", False)
    monkeypatch.setattr("torch._inductor.config.cpp_cache_precompile_headers", False)

    def step(model, points):
        streams = ops.high_order_features(points, layout, "joint+bone+joint_motion+pose")
        return model(streams[..., 0].permute(0, 2, 3, 1).contiguous(), CPU)

    model, layout, points = Chain(), get_layout([0, 0, 1, 2, 3]), torch.randn(4, 2, 6, 5, 1)
    found = []
    for function in (step, torch.compile(step, fullgraph=True)):
        own = copy.deepcopy(model)
        with torch.profiler.profile() as profile:
            out = function(own, points)
            grads = torch.autograd.grad(out.sin().sum(), list(own.parameters()))
        found.append([out, torch.cat([grad.flatten() for grad in grads]), *own.buffers()])
    ran = {event.key for event in profile.key_averages()}
    assert ran >= {f"astm_fast::{name}" for name in OPERATORS if name not in ("norm_affine", "shared_sums")}
    for expected, got in zip(*found, strict=True):
        assert relative_error(got, expected) < 1e-5


def test_the_references_that_check_a_gpu_know_dilations_and_widths(monkeypatch):
    monkeypatch.setattr(cpu, "fill", plain.fill)
    case = Case(Kernels("cpu", "cpu", torch.float32, 1), 0, SKIPPING)
    check_conv(case, 9, 3, 5, 8, 3, 2, 3, dilation=2)
    check_branches(case, 9, 3, (3, (1, 2, 4), 3, (5, 3, 4, 2, 6)), 2, 2)
    check_branches(case, 9, 3, (5, (2,), 1, (5, 0, 0)), 1, 2)
