"""What fine-tuning takes over."""

import numpy as np
import pytest
import torch

import astm_fast
from astm_fast.checkpoint import Checkpoint, load_checkpoint
from astm_fast.data.pipeline.preprocessing import Preprocessing
from astm_fast.data.synthetic import synthetic_clips
from astm_fast.layouts import get_layout
from astm_fast.training.ensembles import build_members
from astm_fast.training.finetuning import start_from
from astm_fast.training.settings import Settings
from benchmarks.workloads import randomise


def untrained(model, layout):
    preprocessing = Preprocessing(frames=8, num_person=2)
    members = build_members(Settings(model=model, streams="joint", widths=(8,)), layout, preprocessing, 2)
    return Checkpoint(layout, preprocessing, ["a", "b"], 8, members)


@pytest.mark.parametrize("model", ["astmnet", "stgcn", "agcn", "ctrgcn", "stgcnpp"])
def test_the_same_skeleton_in_another_order_gives_the_same_model(model):
    old = get_layout("kinect20")
    order = np.random.default_rng(0).permutation(20)
    place = np.argsort(order)
    parents = [int(place[old.parents[joint]]) for joint in order]
    new = get_layout(
        old.to_dict() | {"name": "shuffled", "joints": [old.joints[j] for j in order], "parents": parents}
    )
    source, target = untrained(model, old), untrained(model, new)
    randomise(source.members[0].model)
    assert start_from(source, target, "run") == set()
    x = torch.randn(2, 3, 8, 20, 2)
    expected = source.members[0].model.eval()(x)
    torch.testing.assert_close(
        target.members[0].model.eval()(x[:, :, :, order]), expected, atol=1e-4, rtol=1e-4
    )


def test_joints_go_by_name_and_the_others_are_named_as_new():
    old, new = get_layout("ntu25"), get_layout("body25")
    source, target = untrained("astmnet", old), untrained("astmnet", new)
    randomise(source.members[0].model)
    (fresh,) = start_from(source, target, "run")
    assert "nose" in fresh and "wrist" not in fresh
    before, after = (run.members[0].model.input_norm.weight.view(2, 25, 3) for run in (source, target))
    assert torch.equal(after[:, new.joints.index("left_wrist")], before[:, old.joints.index("left_wrist")])
    assert (after[:, new.joints.index("nose")] == 1).all()


@pytest.mark.parametrize("model", ["stgcnpp", "ctrgcn"])
@pytest.mark.parametrize(("old", "new"), [("ntu25", "body25"), ("mediapipe33", "coco17")])
def test_a_graph_keeps_its_own_bones_and_gains_what_the_other_learnt(model, old, new):
    source, target = (untrained(model, get_layout(name)) for name in (old, new))
    before, after = (
        next(tensor for key, tensor in run.members[0].model.state_dict().items() if "learned_graph" in key)
        for run in (source, target)
    )
    expected = after.clone()
    for graph, run in ((before, source), (expected, target)):
        graph[:, run.layout.joints.index("left_wrist"), run.layout.joints.index("right_knee")] += 0.5
    start_from(source, target, "run")
    torch.testing.assert_close(after, expected)


def test_unnamed_joints_of_another_tree_start_afresh():
    source, target = (untrained("stgcnpp", get_layout(parents)) for parents in ([0, 0, 1, 2], [0, 0, 0, 0]))
    assert start_from(source, target, "run") == {"the input norm", "the learned graphs"}


def test_ctrgcns_own_arguments_are_inherited(tmp_path):
    clips = synthetic_clips(train=2, test=1)
    quick = {"epochs": 1, "ensemble": 1, "device": "cpu", "quiet": True}
    model_args = {"adaptive": False, "depths": [2]}
    astm_fast.train(
        clips, tmp_path / "a", model="ctrgcn", widths=(8,), frames=8, model_args=model_args, **quick
    )
    astm_fast.train(clips, tmp_path / "b", init=tmp_path / "a", **quick)
    config = load_checkpoint(tmp_path / "b").members[0].config
    assert {key: config[key] for key in model_args} == model_args
