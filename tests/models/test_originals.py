"""Checkpoints of the original AGCN, CTR-GCN and ST-GCN++, and the logits that the authors' classes give."""

import argparse
import copy
import json
import math
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch

from astm_fast import create_model, use_backend
from astm_fast.models import CTRGCN, freeze
from benchmarks.baseline import baseline_of
from benchmarks.workloads import relative_error
from tests.models import tiny

# For each model: the original's keys and shapes, and its logits in float64 with the tensors of `made_up`.
CASES = json.loads(Path(__file__).with_name("original_cases.json").read_text())
NAMES = ["agcn", "ctrgcn", "stgcnpp"]


def made_up(name, shape):
    noise = torch.from_numpy(np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape))
    kind = name.rpartition(".")[2]
    if kind == "input":
        noise[1, ..., 1] = 0
        return noise
    if kind in ("A", "PA"):
        return noise / shape[-1]
    if kind == "weight" and len(shape) > 1:
        return noise / math.prod(shape[1:]) ** 0.5
    return 1 + 0.1 * noise.abs() if kind in ("weight", "running_var") else 0.1 * noise


@pytest.mark.parametrize("name", CASES)
def test_the_authors_logits(name):
    case = CASES[name]
    model = create_model(name).double()
    model.load_original({key: made_up(key, shape) for key, shape in case["keys"].items()})
    assert sum(parameter.numel() for parameter in model.parameters()) == case["parameters"]
    x = made_up("input", case["input"])
    for mode in ("eval", "train"):
        expected = torch.tensor(case[f"{mode}_logits"], dtype=torch.float64)
        model.train(mode == "train")
        with torch.no_grad():
            assert relative_error(tiny.baseline(name, model)(x), expected) < 1e-9
            with use_backend("cpu"):
                assert relative_error(copy.deepcopy(model).float()(x.float()), expected) < 1e-3
            with use_backend("reference"):
                assert relative_error(model(x), expected) < 1e-9


def original_state(name, **options):
    """A tiny model, and its weights under the original's names, which the baseline has."""
    model = tiny.tiny_model(name, **options).eval()
    state = tiny.baseline(name, model).state_dict()
    if name == "stgcnpp":
        state = {f"{'cls_head' if 'fc_cls' in key else 'backbone'}.{key}": it for key, it in state.items()}
    return model, state


def assert_same_weights(got, expected):
    torch.testing.assert_close(got.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("form", ["mapping", "wrapped", "file", "old file"])
def test_every_weight_arrives(name, form, tmp_path):
    expected, source = original_state(name)
    if form != "mapping":
        source = {"meta": {"epoch": 16}, "state_dict": {f"module.{key}": it for key, it in source.items()}}
    if form.endswith("file"):
        torch.save(source, tmp_path / "best.pth", _use_new_zipfile_serialization=form == "file")
        source = str(tmp_path / "best.pth")
    assert_same_weights(tiny.tiny_model(name, seed=1).load_original(source), expected)


@pytest.mark.parametrize("name", NAMES)
def test_the_head_can_be_left_out(name):
    expected, state = original_state(name)
    model = tiny.tiny_model(name, seed=1, num_class=3)
    with pytest.raises(ValueError, match="head=False"):
        model.load_original(state)
    expected.head = copy.deepcopy(model.head)
    assert_same_weights(model.load_original(state, head=False), expected)


def test_mmaction2s_name_for_the_head():
    expected, state = original_state("stgcnpp")
    state = {key.replace("cls_head.fc_cls.", "cls_head.fc."): it for key, it in state.items()}
    assert_same_weights(tiny.tiny_model("stgcnpp", seed=1).load_original(state), expected)
    model = tiny.tiny_model("stgcnpp", seed=1, num_class=3)
    with pytest.raises(ValueError, match=r"'cls_head.fc.weight' has shape.*head=False"):
        model.load_original(state)
    expected.head = copy.deepcopy(model.head)
    assert_same_weights(model.load_original(state, head=False), expected)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("strict", [True, False])
def test_load_state_dict_takes_the_originals_names(name, strict):
    expected, state = original_state(name)
    model = tiny.tiny_model(name, seed=1)
    assert model.load_state_dict(state, strict=strict) == ([], [])
    assert_same_weights(model, expected)


def test_the_originals_script_can_ignore_the_head():
    """It drops those entries, and if loading then fails, lays the rest over the model's own state."""
    expected, state = original_state("ctrgcn", depths=(1, 2, 3))
    state = {key: it for key, it in state.items() if "fc" not in key}
    model, other = (tiny.tiny_model("ctrgcn", seed=seed, num_class=3) for seed in (1, 2))
    with pytest.raises(RuntimeError, match=r'Missing key.*"head.weight", "head.bias"'):
        model.load_state_dict(state)
    model.load_state_dict(other.state_dict() | state)
    expected.head = other.head
    assert_same_weights(model, expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.pop("l2.gcn1.convs.1.conv2.bias"), "no 'l2.gcn1.convs.1.conv2.bias'"),
        (lambda state: state.update({"l4.gcn1.PA": torch.zeros(1)}), "lacks, such as 'l4.gcn1.PA'"),
        (
            lambda state: state.update({"fc.weight": state["fc.weight"].T}),
            r"'fc.weight' has shape \(20, 11\)",
        ),
        (lambda state: state.update({"epoch": 3}), "'epoch' is not a tensor"),
    ],
)
def test_another_model_is_refused_and_nothing_changes(change, message):
    model, (_, state) = tiny.tiny_model("ctrgcn", seed=1), original_state("ctrgcn", depths=(1, 1, 1))
    change(state)
    with pytest.raises(ValueError, match=message):
        model.load_original(state)
    assert_same_weights(model, tiny.tiny_model("ctrgcn", seed=1))


def test_the_checkpoint_decides_ctrgcns_depths(on_kernels):
    expected, state = original_state("ctrgcn", in_channels=12, depths=(1, 8, 3))
    model, x = freeze(tiny.tiny_model("ctrgcn", seed=1, in_channels=12)), tiny.tiny_clips(expected)
    model(x)
    torch.testing.assert_close(model.load_original(state)(x), expected(x))
    rebuilt = CTRGCN(graph=model.layout, **model.config)
    rebuilt.load_state_dict(model.state_dict())
    assert_same_weights(rebuilt, expected)


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_a_training_log_in_the_file_is_passed_over_and_runs_no_code(tmp_path):
    expected, state = original_state("stgcnpp")
    log = {"score": np.float64(0.9), "losses": np.ones(3), "options": argparse.Namespace(lr=0.1)}
    torch.save({"meta": log, "hook": Touches(tmp_path / "ran"), "state_dict": state}, tmp_path / "best.pth")
    assert_same_weights(tiny.tiny_model("stgcnpp", seed=1).load_original(tmp_path / "best.pth"), expected)
    assert not (tmp_path / "ran").exists()


def test_other_files_are_refused_by_name(tmp_path):
    model = tiny.tiny_model("agcn")
    torch.save(Touches(tmp_path / "ran"), tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    torch.save(torch.nn.Linear(2, 2), tmp_path / "module.pt")
    (tmp_path / "text.pt").write_text("weights")
    for name in ("old.pt", "module.pt", "text.pt", "missing.pt"):
        with pytest.raises((ValueError, FileNotFoundError), match=name):
            model.load_original(tmp_path / name)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", CASES)
def test_a_users_script_may_compile_the_model(name, on_kernels):
    model = tiny.tiny_model(name, widths=(8,))
    x, compiled = tiny.tiny_clips(model), copy.deepcopy(model)
    forward = torch.compile(compiled, backend="aot_eager", fullgraph=True)
    tiny.assert_close(tiny.outcome(compiled, x, forward), tiny.outcome(model, x))


def test_ctrgcn_draws_each_layer_with_a_variance_of_two_over_its_outputs():
    torch.manual_seed(0)
    model = CTRGCN(num_class=40, widths=(128, 256))
    theirs = baseline_of("ctrgcn", model.layout, model.config).load(model.state_dict())
    layers = [layer for layer in theirs.modules() if isinstance(layer, torch.nn.Conv2d | torch.nn.Linear)]
    large = [layer.weight for layer in layers if layer.weight.numel() > 1000]
    assert len(large) > 20
    for weight in large:
        assert weight.var().item() * weight[:, 0].numel() == pytest.approx(2, rel=0.2)
