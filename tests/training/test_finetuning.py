"""What fine-tuning takes over from CTR-GCN and ST-GCN++."""

import astm_fast
from astm_fast import create_model
from astm_fast.checkpoint import Member, load_checkpoint
from astm_fast.data.synthetic import synthetic_clips
from astm_fast.layouts import get_layout
from astm_fast.training.finetuning import _skeleton_keys


def test_a_learned_graph_belongs_to_its_skeleton():
    chain, star = get_layout([0, 0, 1, 2]), get_layout([0, 0, 0, 0])
    for name, keys in [("stgcnpp", {"blocks.0.spatial.learned_graph"}), ("astmnet", set())]:
        arguments = {"graph": star, "widths": (8,)}
        member = Member(
            "joint", create_model(name, **arguments), "joint", architecture=name, arguments=arguments
        )
        assert _skeleton_keys(member, chain, star) == keys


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
