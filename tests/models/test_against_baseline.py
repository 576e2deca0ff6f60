"""Every model and ablation against its plain-PyTorch version, and both against a worked case."""

import copy
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

from astm_fast import use_backend
from astm_fast.models import ASTMNet, freeze
from tests.models import tiny

WORKED_CASE = Path(__file__).parents[3] / "shared" / "data" / "astmnet_case.safetensors"

VARIANTS = [
    ("astmnet", {}),
    *(("astmnet", {"graph_parts": parts}) for parts in ("AB", "AC", "BC", "A", "C")),
    ("astmnet", {"graph_fusion": "summed"}),
    ("astmnet", {"graph_fusion": "summed", "graph_parts": "AB"}),
    ("astmnet", {"reduction": 1, "segments": 1}),
    ("astmnet", {"segments": 9}),
    ("astmnet", {"depth": 4, "widths": (4,)}),
    ("astmnet", {"asgm_blocks": 1}),
    ("astmnet", {"temporal": "plain"}),
    ("astmnet", {"num_person": 1, "in_channels": 2}),
    ("astmnet", {"num_person": 3, "in_channels": 8, "widths": (8, 4)}),
    ("stgcn", {}),
    ("agcn", {}),
    ("agcn", {"temporal_kernel": 1}),
    ("ctrgcn", {}),
    ("ctrgcn", {"adaptive": False, "widths": (40, 4), "num_person": 1}),
    ("stgcnpp", {}),
    ("stgcnpp", {"widths": (16, 12), "num_person": 3, "in_channels": 2}),
    ("ems-agcn", {"widths": (4, 8)}),
    ("ems-agcn", {"widths": (8,), "streams": ["bone", "joint_motion"], "weights": [0.3, 2], "scored": True}),
    ("mb-agcn", {"widths": (8, 16, 16)}),
    ("mb-agcn", {"widths": (8, 8, 32), "fusion": "adaptive", "streams": ["motion9", "bone9"]}),
    ("mb-agcn", {"widths": (16, 8), "fusion": "concat_se", "in_channels": 2}),
    ("mb-agcn", {"widths": (8, 16), "channel_attention": False, "temporal_kernel": 3, "scored": True}),
]


def with_missing_joints(x):
    x[0, :, 2, 3, 0] = x[2, :, :, 5, 0] = torch.nan
    return x


def check(name, model, x):
    """In float64 on the reference path, and in float32 on the kernels."""
    plain = tiny.baseline(name, model)
    exact, doubled = tiny.exact_outcome(name, model, x), copy.deepcopy(model).double()
    with use_backend("cpu"):
        got = tiny.as_baseline(tiny.outcome(model, x), plain)
    tiny.assert_as_accurate(got, tiny.outcome(plain, x), exact)
    with use_backend("reference"):
        tiny.assert_close(tiny.as_baseline(tiny.outcome(doubled, x.double()), plain), exact, 1e-9)


@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
@pytest.mark.parametrize(("name", "options"), VARIANTS, ids=str)
def test_logits_gradients_and_statistics(name, options, training, guard_bands):
    model = tiny.tiny_model(name, **options).train(training)
    prepare = with_missing_joints if name.endswith("-agcn") else lambda x: x
    check(name, model, tiny.smooth_clips(name, model, prepare))


@pytest.mark.parametrize(("name", "options"), VARIANTS, ids=str)
def test_inference(name, options, on_kernels, guard_bands):
    model = tiny.tiny_model(name, **options).eval()
    x = tiny.tiny_clips(model)
    with torch.no_grad():
        expected = tiny.baseline(name, model).double()(x.double()).float()
        torch.testing.assert_close(model(x), expected, rtol=1e-4, atol=1e-4)
        torch.testing.assert_close(freeze(model)(x), expected, rtol=1e-4, atol=1e-4)


@settings(max_examples=15, derandomize=True, deadline=None, database=None)
@given(
    name=st.sampled_from(["astmnet", "agcn"]),
    frames=st.integers(1, 12),
    joints=st.sampled_from([1, 2, 9, 17, 33, 64]),
    widths=st.lists(st.sampled_from([4, 12, 20]), min_size=1, max_size=2),
)
def test_any_shape(name, frames, joints, widths):
    model = tiny.tiny_model(name, graph=[joint // 2 for joint in range(joints)], widths=widths)
    x = tiny.smooth_clips(name, model, frames=min(frames, 130 // joints), absent=[(1, 1)])
    plain, exact = tiny.baseline(name, model), tiny.exact_outcome(name, model, x)
    with use_backend("cpu"):
        tiny.assert_close(tiny.as_baseline(tiny.outcome(model, x), plain), exact, 1e-3)


@pytest.fixture
def worked_case():
    """A float64 model, its input, its logits in eval mode, and what a training step should leave."""
    if not WORKED_CASE.exists():
        pytest.skip("the worked case is not distributed with the project")
    case = load_file(WORKED_CASE)

    def group(prefix):
        return {key.removeprefix(prefix): value for key, value in case.items() if key.startswith(prefix)}

    model = ASTMNet(5, graph="kinect20", num_person=2, widths=(16, 16, 32)).double()
    model.load_state_dict(group("state/"))
    logits = {"eval": case["eval_logits"], "train": case["train_logits"]}
    expected = {"logits": logits, "gradients": group("grad/"), "statistics": group("after/")}

    def run(model):
        x = case["input"].to(model.head.weight.dtype)
        with torch.no_grad():
            logits = {"eval": model.eval()(x)}
        result = tiny.outcome(model.train(), x, labels=case["labels"])
        statistics = {key: value for key, value in result["statistics"].items() if "running" in key}
        return result | {"logits": logits | {"train": result["logits"]["logits"]}, "statistics": statistics}

    return model, run, expected


def test_worked_case_in_float64(worked_case):
    model, run, expected = worked_case
    plain = tiny.baseline("astmnet", model)
    tiny.assert_close(run(plain), tiny.as_baseline(expected, plain), 1e-9)
    with use_backend("reference"):
        tiny.assert_close(run(model), expected, 1e-9)


def test_worked_case_on_the_kernels(worked_case, cpu_kernels):
    model, run, expected = worked_case
    plain = tiny.baseline("astmnet", model.float())
    tiny.assert_as_accurate(
        tiny.as_baseline(run(model), plain), run(plain), tiny.as_baseline(expected, plain)
    )
