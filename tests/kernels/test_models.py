"""Whole models on the Triton kernels, against their float64 baselines."""

import copy
import sys

import pytest
import torch

from astm_fast import use_backend
from astm_fast.models import freeze
from benchmarks.workloads import Case, relative_error
from tests.models import tiny

pytestmark = pytest.mark.usefixtures("guard_bands")

VARIANTS = [
    ("astmnet", {"widths": (8, 8, 20)}),
    ("agcn", {"widths": (8, 12), "temporal_kernel": 3}),
    ("ctrgcn", {"widths": (8,)}),
    pytest.param("ctrgcn", {"widths": (8, 16)}, marks=pytest.mark.gpu),
    pytest.param("stgcnpp", {"widths": (12, 24)}, marks=pytest.mark.gpu),
    pytest.param("stgcn", {"widths": (8, 12)}, marks=pytest.mark.gpu),
    pytest.param("mb-agcn", {"widths": (8, 16), "fusion": "adaptive"}, marks=pytest.mark.gpu),
    pytest.param("astmnet", {"widths": (8, 12), "graph_fusion": "summed"}, marks=pytest.mark.gpu),
]


def on_cpu(outcome):
    return {group: {key: value.cpu() for key, value in tensors.items()} for group, tensors in outcome.items()}


@pytest.mark.parametrize(("name", "options"), VARIANTS, ids=str)
def test_a_step_and_inference_equal_the_baseline(name, options, triton_kernels, monkeypatch):
    monkeypatch.setattr(
        sys.modules["astm_fast.ops.temporal_conv"], "worth_recomputing", lambda x: True
    )  # as on a GPU
    model = tiny.tiny_model(name, **options)
    x = tiny.smooth_clips(name, model, clips=3, frames=5, absent=((0, 1), (2, 1)))
    plain, exact = tiny.baseline(name, model), tiny.exact_outcome(name, model, x)
    got = tiny.outcome(model.to(triton_kernels.device), x.to(triton_kernels.device))
    tiny.assert_close(tiny.as_baseline(on_cpu(got), plain), exact, 2e-5)

    expected = tiny.baseline(name, copy.deepcopy(model).cpu()).double().eval()(x.double())
    assert relative_error(freeze(model)(x.to(triton_kernels.device)), expected) < 1e-5


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    "case",
    [
        Case(True, 24, 0.5, widths=(64, 64, 128, 128, 256, 256)),
        Case(True, 24, 0.5, "agcn", widths=(64, 128, 256)),
        Case(True, 24, 0.5, "ctrgcn", widths=(64, 128, 256)),
        Case(True, 24, 0.5, "stgcnpp", widths=(64, 128, 256)),
        Case(True, 5, 0.5, frames=13, joints=17, dims=2, widths=(48, 96)),
        Case(True, 7, 0.5, frames=100, joints=50, widths=(64, 128, 256)),
        Case(False, 1, widths=(64, 64, 128, 128, 256, 256)),
        Case(False, 24, 0.5, widths=(64, 64, 128, 128, 256, 256)),
    ],
    ids=lambda case: f"{case.name} {case.shape}",
)
def test_under_autocast_the_error_is_within_three_times_pytorchs(case, dtype):
    """At sizes that reach the tuned entries of the tile table."""
    model, plain = (module.cuda() for module in case.models())
    x = case.clips()[0].cuda()

    def results(module, x, cast):
        def forward(x):
            with torch.autocast("cuda", dtype, enabled=cast):
                return module(x)

        if not case.training:
            with torch.no_grad():
                return {"logits": {"logits": forward(x).cpu()}}
        # A loss scale, as float16 training has, keeps gradients in range.
        return on_cpu(tiny.outcome(module, x, lambda x: ScaleGradient.apply(forward(x).float())))

    exact = results(copy.deepcopy(plain).double(), x.double(), False)
    pytorch = results(plain, x, True)
    with use_backend("triton"):
        got = results(model, x, True)
    got = tiny.as_baseline(got, plain) if case.training else got
    assert all(parameter.dtype == torch.float32 for parameter in model.parameters())
    for group, tensors in exact.items():
        assert tiny.distance(got[group], tensors) <= 3 * tiny.distance(pytorch[group], tensors), group


class ScaleGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * 1024


@pytest.mark.gpu
def test_compiled_model_equals_the_eager_one(triton_kernels):
    model = tiny.tiny_model(widths=(8, 8, 20)).cuda()
    x, twin = tiny.tiny_clips(model).cuda(), copy.deepcopy(model)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        got = tiny.outcome(model, x, torch.compile(model, fullgraph=True, backend="aot_eager"))
    assert any("astm_fast::graph_aggregate_backward" in event.name for event in profile.events())
    tiny.assert_close(on_cpu(got), on_cpu(tiny.outcome(twin, x)))


@pytest.mark.gpu
def test_a_bfloat16_model_trains_without_autocast():
    model = tiny.tiny_model(widths=(8, 8, 20)).bfloat16().cuda()
    x = tiny.tiny_clips(model).bfloat16().cuda()
    with use_backend("reference"):
        exact = on_cpu(tiny.outcome(copy.deepcopy(model).double(), x.double()))
        pytorch = tiny.outcome(copy.deepcopy(model), x)
    with use_backend("triton"):
        got = tiny.outcome(model, x)
    for group, tensors in exact.items():
        assert tiny.distance(got[group], tensors) <= 3 * tiny.distance(pytorch[group], tensors), group
