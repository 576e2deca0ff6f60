"""The run with no flags on small data: a quick ASTM-Net and its two companions."""

import numpy as np
import pytest
import torch

import astm_fast
from astm_fast.data.clip import Clip
from astm_fast.data.store import ClipStore
from astm_fast.data.synthetic import synthetic_clips
from astm_fast.export import export
from astm_fast.layouts import get_layout
from astm_fast.models.joint_head import JointHead
from astm_fast.training import load_checkpoint
from tests.training.test_resume import after_steps, assert_resumes_to, interrupt
from tests.training.tiny import SMALL_WINDOWS, clips, recordings

# Two steps an epoch.
SHORT = {"epochs": 6, "frames": 6, "device": "cpu", "quiet": True}
STILL = {"epochs": 1, "learning_rate": 1e-12, "device": "cpu"}


@pytest.fixture(scope="module")
def default(tmp_path_factory):
    return astm_fast.train(clips(), tmp_path_factory.mktemp("default"), **SHORT)


def models(run):
    return [member.model for member in load_checkpoint(run).members]


def test_every_member_learns(default):
    members = load_checkpoint(default).members
    assert [member.architecture for member in members] == ["astmnet", "pose-tcn", "pose-rocket"]
    assert len({member.streams for member in members}) == 1 and isinstance(members[0].model.head, JointHead)
    for member in members:
        losses = [row["train_loss"] for row in default.history() if row["member"] == member.name]
        assert losses[-1] < losses[0], member.name


@pytest.mark.parametrize("steps", [17, 29])
def test_it_resumes_within_each_companion(steps, default, tmp_path, monkeypatch):
    after_steps(monkeypatch, steps, interrupt)
    with pytest.raises(KeyboardInterrupt):
        astm_fast.train(clips(), tmp_path, **SHORT)
    assert_resumes_to(default, tmp_path)


def test_its_export_gives_its_answers(default, tmp_path):
    recognizer, points = astm_fast.Recognizer.load(default), [clips()[i].points for i in range(0, 48, 7)]
    export(recognizer, tmp_path / "m.astm")
    ours, theirs = (
        each.predict_batch(points) for each in (recognizer, astm_fast.Recognizer.load(tmp_path / "m.astm"))
    )
    np.testing.assert_allclose([p.probabilities for p in theirs], [p.probabilities for p in ours], atol=1e-4)


def test_in_int8_it_gives_nearly_its_answers_from_a_third_of_the_bytes(default, tmp_path):
    recognizer, points = astm_fast.Recognizer.load(default), [clips()[i].points for i in range(0, 48, 7)]
    export(recognizer, tmp_path / "m.astm")
    assert 0 < export(recognizer, tmp_path / "small.astm", precision="int8") < 0.05
    assert (tmp_path / "small.astm").stat().st_size < (tmp_path / "m.astm").stat().st_size / 3
    right = np.array([p.probabilities for p in recognizer.predict_batch(points)])
    for run, precision in (default, "int8"), (tmp_path / "small.astm", "fp32"):
        found = [
            p.probabilities for p in astm_fast.Recognizer.load(run, "cpu", precision).predict_batch(points)
        ]
        assert 0 < np.abs(found - right).max() < 0.05
    with pytest.raises(ValueError, match=r"int8 for an \.astm file"):
        export(recognizer, tmp_path / "m.onnx", precision="int8")


def test_fine_tuning_on_other_classes_keeps_all_but_the_heads(default, tmp_path):
    tuned = astm_fast.train(clips(1).subset(clips(1).labels < 3), tmp_path, init=default, quiet=True, **STILL)
    for new, old in zip(models(tuned), models(default), strict=True):
        torch.testing.assert_close(list(new.blocks.parameters()), list(old.blocks.parameters()))
    torch.testing.assert_close(models(tuned)[2].filters.sources, models(default)[2].filters.sources)
    assert models(tuned)[0].head.by_joint.shape[0] == 3


def test_fine_tuning_on_reordered_joints_moves_the_head_and_renews_the_companions(default, tmp_path, capsys):
    layout = clips().layout
    last = layout.num_joints - 1
    parents = [last - parent for parent in reversed(layout.parents)]
    turned = get_layout({"joints": list(reversed(layout.joints)), "parents": parents})
    every = map(clips().__getitem__, range(48))
    reordered = [Clip(clip.points[:, :, ::-1], turned, name=clip.name, label=clip.label) for clip in every]
    store = ClipStore.from_clips(reordered, splits=clips().splits)
    tuned = astm_fast.train(store, tmp_path, init=default, **STILL)
    assert "new: pose-rocket, pose-tcn\n" in capsys.readouterr().out
    torch.testing.assert_close(models(tuned)[0].head.by_joint, models(default)[0].head.by_joint.flip(2))


def test_fine_tuning_on_recordings_leaves_the_companions_out(default, tmp_path):
    options = STILL | {key: SMALL_WINDOWS[key] for key in ("frames", "batch_size", "mirror")}
    (tuned,) = models(astm_fast.train(recordings(), tmp_path, init=default, quiet=True, **options))
    torch.testing.assert_close(list(tuned.blocks.parameters()), list(models(default)[0].blocks.parameters()))


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:training goes on without a CUDA graph")
def test_each_member_learns_on_a_gpu_in_one_graph(tmp_path):
    run = astm_fast.train(synthetic_clips(), tmp_path, device="cuda", epochs=12, quiet=True)
    scores = [member["top1"] for member in run.scores()["test"]["members"].values()]
    assert len(scores) == 3 and min(scores) > 0.85
