"""The check of each binary on the first call that needs it, and what runs when it fails."""

import collections
import copy
import itertools
import warnings

import pytest
import torch

from astm_fast import use_backend
from astm_fast.backends import first_use, plain, selection
from astm_fast.backends import triton as backend
from astm_fast.backends.primitive import PRIMITIVES
from astm_fast.kernels import plans
from astm_fast.kernels.interface import INV_COUNT, RAW_TERM, Activation, Gradient, Norm, map_tensors
from astm_fast.models import freeze
from astm_fast.ops.activate import ActivateBackward
from astm_fast.ops.batch_norm import NormAffine
from astm_fast.ops.temporal_conv import TemporalConvBackward
from benchmarks.workloads import relative_error
from tests.models import tiny


@pytest.fixture(autouse=True)
def unproven(monkeypatch, triton_kernels):
    monkeypatch.setattr(backend, "needs_check", lambda device: True)
    monkeypatch.setattr(backend, "plans", {})
    monkeypatch.setattr(first_use, "_trusted", set())
    monkeypatch.setattr(first_use, "_attempts", collections.Counter())
    monkeypatch.setattr(first_use, "failures", {})
    monkeypatch.setattr(selection, "_warned", set())
    monkeypatch.setattr(plain, "_ELEMENTS_AT_ONCE", 1)  # a body at a time


@pytest.fixture
def checks(monkeypatch):
    names, check = [], first_use._check
    monkeypatch.setattr(
        first_use, "_check", lambda plan, args: names.append(type(args[0]).__name__) or check(plan, args)
    )
    return names


@pytest.fixture
def product(triton_kernels):
    """A 1x1 product's backward pass, and its weight's right gradient."""
    torch.manual_seed(0)
    x, grad = torch.randn(2, 3, 2, 5, 8, device=triton_kernels.device).clone().unbind()
    weight = torch.randn(1, 8, 8, device=triton_kernels.device)

    def run(scale=1.0):
        args = Gradient(scale * grad), x, Activation(), weight, 1, 1, None, True, True
        return backend.run(TemporalConvBackward(*args))[-1]

    return run, torch.einsum("btvo,btvi->oi", grad.double(), x.double())[None]


def after_each_plan(monkeypatch, change):
    run = plans.Plan.__call__

    def faulty(plan, tensors):
        result = run(plan, tensors)
        change(tensors[-1])
        return result

    monkeypatch.setattr(plans.Plan, "__call__", faulty)


def does_not_compile(*args):
    raise OSError("no C compiler")


def test_every_binary_of_a_step_is_checked_and_the_step_is_unchanged(triton_kernels, checks, monkeypatch):
    model = tiny.tiny_model(widths=(8,))
    x = tiny.smooth_clips("astmnet", model, clips=2, frames=3, absent=((0, 1), (1, 1)))
    baseline, exact = tiny.baseline("astmnet", model), tiny.exact_outcome("astmnet", model, x)
    loaded, load = set(), plans.Plan.load
    monkeypatch.setattr(plans.Plan, "load", lambda *args: loaded.update(found := load(*args)) or found)
    got = tiny.outcome(model.to(triton_kernels.device), x.to(triton_kernels.device))
    tiny.assert_close(tiny.as_baseline(got, baseline), exact, 2e-5)
    assert loaded == first_use._trusted
    unused = {"MergeMoments", "FrameMean", "ChannelGraph", "ChannelGraphBackward", "JointSums"}
    assert set(checks) == {kind for kind, known in PRIMITIVES.items() if known.triton} - unused


def test_a_binary_is_checked_once_it_has_had_values_that_could_show_a_fault(product, checks):
    run, expected = product
    assert not run(0.0).any() and run(torch.inf).isnan().any()
    assert not first_use._trusted
    for _ in range(3):
        assert relative_error(run(), expected) < 1e-5
    assert len(checks) == 3


FAULTS = {
    "off by": lambda out, calls: out[0, 0].neg_(),
    "off by nan": lambda out, calls: out[0, 0, :1].fill_(torch.nan),
    "two runs on the same input differ": lambda out, calls: out[0, 0].view(torch.int32).add_(next(calls)),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_kernel_never_gives_its_result(fault, product, triton_kernels, monkeypatch):
    run, expected = product
    calls = itertools.count()
    after_each_plan(monkeypatch, lambda out: FAULTS[fault](out, calls))
    with pytest.raises(RuntimeError, match=f"temporal_conv_backward failed .*{fault}"):
        run()
    with use_backend(None), pytest.warns(RuntimeWarning, match=fault):
        assert relative_error(run(), expected) < 1e-5
    assert fault in backend.why_not(expected.device, torch.float32)


@pytest.mark.parametrize("inv_count", [0, 1e-4])
def test_the_small_terms_of_a_norm_are_checked_on_their_own(inv_count, triton_kernels, monkeypatch):
    """They are rightly 0 with running statistics, and otherwise far smaller than the scale beside them."""
    x, grad = torch.randn(2, 2, 3, 5, 8, device=triton_kernels.device).unbind()
    affine = torch.ones(5, 8, device=triton_kernels.device)
    affine[INV_COUNT] = inv_count
    call = ActivateBackward([grad], x, Activation(affine), True, None)
    with monkeypatch.context() as faulty:
        after_each_plan(faulty, lambda sums: sums[RAW_TERM:].fill_(0 if inv_count else 1e-4))
        with pytest.raises(RuntimeError, match="activate_backward failed"):
            backend.run(call)
    backend.run(call)
    assert first_use._trusted


def test_a_wrong_count_in_an_affine_is_found(triton_kernels, monkeypatch):
    moments, ones = torch.full((4, 3, 8), 500.0), torch.ones(8)
    call = NormAffine(moments, Norm(ones, ones, training=True), 8)
    after_each_plan(monkeypatch, lambda affine: affine[INV_COUNT].zero_())
    with pytest.raises(RuntimeError, match="norm_affine failed"):
        backend.run(map_tensors(call, lambda tensor: tensor.to(triton_kernels.device)))


@pytest.mark.parametrize("name", ["astmnet", "agcn"])
def test_pytorch_takes_the_place_of_kernels_that_do_not_compile(name, triton_kernels, monkeypatch):
    monkeypatch.setattr(plans.Plan, "load", does_not_compile)
    monkeypatch.setattr(backend, "why_not", lambda *args: None)  # as with several processes
    monkeypatch.setattr(first_use, "requested_backend", lambda: None)
    model = tiny.tiny_model(name, widths=(8, 8, 20))
    x = tiny.smooth_clips(name, model, clips=3, frames=5, absent=((0, 1), (2, 1)))
    baseline, exact = tiny.baseline(name, model), tiny.exact_outcome(name, model, x)
    with warnings.catch_warnings(record=True) as caught, torch.backends.cudnn.flags(allow_tf32=False):
        warnings.simplefilter("always")
        got = tiny.outcome(model.to(triton_kernels.device), x.to(triton_kernels.device))
        with torch.inference_mode():
            logits = freeze(model)(x.to(triton_kernels.device))
    assert sum("no C compiler" in str(warning.message) for warning in caught) == 1
    tiny.assert_close(tiny.as_baseline(got, baseline), exact, 2e-5)
    expected = tiny.baseline(name, copy.deepcopy(model).cpu()).double().eval()(x.double())
    assert relative_error(logits, expected) < 1e-5
