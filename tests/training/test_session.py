"""`train` from end to end: what it writes, what it refuses, and fine-tuning."""

import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import astm_fast
from astm_fast.data.clip import Clip
from astm_fast.data.pipeline.batches import Batcher
from astm_fast.data.store import ClipStore
from astm_fast.data.synthetic import synthetic_clips
from astm_fast.training import Member, Run, load_checkpoint
from astm_fast.training.ensembles import fit_weights
from tests.training.tiny import TINY, assert_same_weights, clips, train, weights


def test_it_learns(tmp_path):
    settings = {"epochs": 40, "frames": 12, "optimizer": "adamw", "learning_rate": 0.02, "yaw": 0.3}
    run = train(tmp_path, synthetic_clips(train=8, test=4), **settings)
    assert run.history()[-1]["train_loss"] < 0.8 * run.history()[0]["train_loss"]
    assert run.scores()["test"]["top1"] > 0.5  # chance is one in eight


def test_a_short_run_has_the_statistics_of_its_data(ensemble):
    checkpoint = load_checkpoint(ensemble)
    x = Batcher(clips(), checkpoint.preprocessing, "bone_motion")(torch.arange(32))
    norm = checkpoint.members[1].model.input_norm
    assert norm.momentum == 0.1
    assert norm.running_var.mean().item() == pytest.approx(x.var((0, 2)).mean().item(), rel=0.5)


def test_a_run_describes_itself(ensemble):
    checkpoint = load_checkpoint(ensemble)
    assert [(m.name, m.weight) for m in checkpoint.members] == [("joint", 0.6), ("bone_motion", 0.4)]
    assert (checkpoint.classes, checkpoint.layout) == (clips().classes, clips().layout)
    assert checkpoint.progress is None and 40 <= checkpoint.typical_frames < 80
    assert ensemble.settings().widths == (8, 16)
    assert ensemble.record()["versions"]["astm-fast"] == astm_fast.__version__
    splits = ensemble.splits()
    assert [len(splits[name]) for name in ("train", "val", "test")] == [24, 8, 16]
    assert len({clip for split in splits.values() for clip in split}) == 48

    history = ensemble.history()
    assert [(row["member"], row["epoch"]) for row in history[1:3]] == [("joint", 2), ("bone_motion", 1)]
    assert history[1]["val_top1"] == ensemble.scores()["val"]["members"]["joint"]["top1"]
    plotted = EventAccumulator(str(ensemble.tensorboard / "joint")).Reload().Scalars("loss/val")
    assert [event.value for event in plotted] == pytest.approx([row["val_loss"] for row in history[:2]])


def test_a_member_is_the_same_alone_and_the_saved_settings_repeat_it(ensemble, tmp_path):
    config = ensemble.path / "settings.yaml"
    before = torch.get_rng_state()
    alone = astm_fast.train(clips(), tmp_path, config=config, streams="bone_motion", quiet=True)
    assert torch.equal(torch.get_rng_state(), before)
    ours, theirs = load_checkpoint(alone).members[0], load_checkpoint(ensemble).members[1]
    torch.testing.assert_close(ours.model.state_dict(), theirs.model.state_dict(), rtol=0, atol=0)


def test_an_ensemble_repeats_each_entry_with_other_weights_and_fine_tunes_member_by_member(tmp_path):
    run = train(tmp_path / "first", streams="joint,bone_motion", ensemble=2, epochs=1)
    members = load_checkpoint(run).members
    assert [(m.name, m.streams, m.weight) for m in members] == [
        ("joint", "joint", 0.6),
        ("bone_motion", "bone_motion", 0.4),
        ("joint#2", "joint", 0.6),
        ("bone_motion#2", "bone_motion", 0.4),
    ]
    assert not torch.equal(members[0].model.head.weight, members[2].model.head.weight)
    tuned = train(tmp_path / "tuned", init=run, epochs=1, learning_rate=1e-12)
    for new, old in zip(load_checkpoint(tuned).members, members, strict=True):
        torch.testing.assert_close(new.model.head.weight, old.model.head.weight)


def test_weights_that_overflow_are_never_saved(tmp_path):
    with pytest.raises(FloatingPointError, match="lower learning_rate"):
        train(tmp_path, learning_rate=1e9, epochs=4, batch_size=24)
    assert not Run(tmp_path).checkpoint.exists()


def test_batches_made_outside_the_step_train_the_same(ensemble, tmp_path, monkeypatch):
    """That is how clips that do not fit on a GPU reach it."""
    monkeypatch.setattr(Batcher, "resident", property(lambda _: False, lambda *_: None), raising=False)
    assert_same_weights(train(tmp_path, streams="joint,bone_motion"), ensemble)


def test_test_clips_have_no_effect_on_the_weights(tmp_path):
    store = clips()
    points = store.points.copy()
    points[store.offsets[store.splits["test"][0]] :] *= -2
    options = {"streams": "joint,bone", "fusion_weights": "fitted", "epochs": 1}
    a, b = train(tmp_path / "a", **options), train(tmp_path / "b", replace(store, points=points), **options)
    assert a.checkpoint.read_bytes() == b.checkpoint.read_bytes()
    assert sum(member.weight for member in load_checkpoint(a).members) == pytest.approx(1)


def test_fitted_weights_favour_the_member_that_is_right():
    rng = np.random.default_rng(0)
    labels = rng.integers(4, size=200)
    good, noise = 2 * np.eye(4)[labels] + rng.normal(size=(200, 4)), 2 * rng.normal(size=(200, 4))
    members = fit_weights([Member(name, name, model=None) for name in "ab"], [noise, good], labels)
    assert 0 < members[0].weight < 0.15 < 0.85 < members[1].weight


@pytest.mark.parametrize("model", astm_fast.list_models())
def test_every_model_trains_on_scored_2d_clips_with_a_second_person(model, tmp_path):
    def flat(clip, i):
        points = np.concatenate([clip.points[..., :2], np.ones_like(clip.points[..., :1])], -1)
        points[0, ::7, 3] = np.nan
        return Clip(
            np.concatenate([points, points + 1][: 1 + i % 2]), clip.layout, True, clip.name, clip.label
        )

    store = ClipStore.from_clips([flat(clips()[i], i) for i in range(48)], splits=clips().splits)
    run = train(tmp_path, store, model=model, epochs=1, recipe="paper2", rnd=0.5, balanced=True)
    checkpoint = load_checkpoint(run)
    names = {"ems-agcn": ["joint9", "bone9", "motion9"], "mb-agcn": ["joint9+bone6"]}
    assert [member.name for member in checkpoint.members] == names.get(model, ["joint+joint_motion"])
    assert (checkpoint.preprocessing.num_person, checkpoint.preprocessing.smoothing) == (2, True)
    assert astm_fast.training.evaluate(run, store, device="cpu") == run.scores()["test"]


def test_ablations_reach_the_model(tmp_path):
    options = {"reduction": 2, "segments": 2, "graph_parts": "AC", "graph_fusion": "summed"}
    options |= {"asgm_blocks": 2, "temporal": "plain", "drop_out": 0.2}
    run = train(tmp_path, depth=3, epochs=1, validation=0, **options)
    assert load_checkpoint(run).members[0].model.config.items() >= (options | {"widths": [8, 16, 32]}).items()
    assert run.history()[0]["val_loss"] is None


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": "agcn", "segments": 2}, "segments does not apply to agcn"),
        ({"model": "mb-agcn", "streams": "joint,bone"}, "two streams joined by"),
        ({"streams": "joint,Joint"}, "twice"),
        ({"streams": "joints"}, "unknown stream 'joints'"),
        ({"streams": "joint,bone", "fusion_weights": [1]}, "must be 2 numbers"),
        ({"fusion_weights": "fitted", "validation": 0}, "there are none"),
        ({"device": "tpu"}, "unknown device"),
        ({"init": "nowhere"}, "no checkpoint here"),
    ],
)
def test_a_refused_run_leaves_nothing_behind_and_replaces_nothing(settings, message, ensemble, tmp_path):
    before = ensemble.checkpoint.read_bytes()
    for out in (tmp_path / "new", ensemble):
        with pytest.raises(ValueError, match=message):
            train(out, overwrite=True, **settings)
    assert not (tmp_path / "new").exists()
    assert ensemble.checkpoint.read_bytes() == before


def test_a_run_is_replaced_only_on_request_and_other_files_stay(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    first = weights(train(tmp_path, epochs=1, streams="bone"))
    with pytest.raises(ValueError, match="already holds a run"):
        train(tmp_path, seed=1)
    with pytest.raises(ValueError, match="cannot replace the one that it starts from"):
        train(tmp_path, init=tmp_path / "model.safetensors", overwrite=True)
    torch.testing.assert_close(weights(tmp_path), first, rtol=0, atol=0)
    run = train(tmp_path, epochs=1, streams="joint", overwrite=True)
    assert [path.name for path in run.tensorboard.iterdir()] == ["joint"]
    assert (tmp_path / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("name", ["settings.yaml", "run.json", "metrics.csv", "splits.json"])
@pytest.mark.parametrize("flags", [{}, {"resume": True}])
def test_someone_elses_file_is_not_taken_for_a_run(name, flags, tmp_path):
    (tmp_path / name).write_text('{"mine": 1}')
    with pytest.raises(ValueError, match=name):
        train(tmp_path, **flags)
    assert (tmp_path / name).read_text() == '{"mine": 1}'


def test_two_trainings_cannot_share_a_folder(tmp_path):
    with Run(tmp_path).locked(), pytest.raises(ValueError, match="another process"):
        train(tmp_path, overwrite=True)


def test_fine_tuning_on_new_classes_keeps_all_but_the_head(ensemble, tmp_path):
    store = clips(1).subset(clips(1).labels < 3)
    still = {"epochs": 1, "learning_rate": 1e-12, "device": "cpu", "quiet": True}
    tuned = astm_fast.train(store, tmp_path, init=ensemble, **still)
    assert load_checkpoint(tuned).preprocessing.frames == TINY["frames"]
    for new, old in zip(load_checkpoint(tuned).members, load_checkpoint(ensemble).members, strict=True):
        assert new.model.head.out_features == 3
        torch.testing.assert_close(list(new.model.blocks.parameters()), list(old.model.blocks.parameters()))


def test_fine_tuning_on_another_skeleton(ensemble, tmp_path, capsys):
    cut = [
        Clip(clip.points[:, :, :4], name=clip.name, label=clip.label)
        for clip in map(clips().__getitem__, range(48))
    ]
    store = ClipStore.from_clips(cut, layout=[1, 2, 2, 2], splits=clips().splits)
    astm_fast.train(store, tmp_path, init=ensemble, streams="joint", epochs=1, device="cpu")
    assert "new: the input norm, the learned graphs\n" in capsys.readouterr().out


@pytest.mark.parametrize(
    "change", [{"preset": "small"}, {"segments": 2}, {"model": "stgcn"}, {"streams": "bone"}]
)
def test_fine_tuning_cannot_change_the_network(change, ensemble, tmp_path):
    with pytest.raises(ValueError, match=r"fine-tuning cannot|no member on 'bone'"):
        astm_fast.train(clips(), tmp_path, init=ensemble, quiet=True, **change)


@pytest.mark.gpu
@pytest.mark.parametrize("resident", [True, False])
def test_on_a_gpu_the_graph_trains_as_eager_steps_do(resident, tmp_path, monkeypatch):
    if not resident:
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device=None: (0, 0))
    options = {"device": "cuda", "widths": (32, 64), "frames": 16, "recipe": "paper2", "epochs": 4}
    with astm_fast.use_backend("triton"):
        graph, eager = (
            train(tmp_path / str(flag), clips(2 + resident), cuda_graph=flag, ni=0.5, drop_out=0.1, **options)
            for flag in (True, False)
        )
    assert graph.record()["dtype"] == (
        "bfloat16" if torch.cuda.get_device_capability() >= (8, 0) else "float16"
    )
    assert_same_weights(graph, eager, rtol=1e-3, atol=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("backend", "precision"), [("triton", "auto"), ("triton", "fp32"), ("reference", "fp16")]
)
def test_it_learns_on_a_gpu(backend, precision, tmp_path):
    options = {"device": "cuda", "widths": (32, 64), "frames": 16, "epochs": 12, "precision": precision}
    with astm_fast.use_backend(backend):
        assert train(tmp_path, synthetic_clips(), **options).scores()["test"]["top1"] > 0.85


def test_without_tensorboard_a_run_trains_the_same(tmp_path, monkeypatch):
    usual = train(tmp_path / "with", epochs=1, streams="joint")
    for module in ("tensorboard", "torch.utils.tensorboard"):
        monkeypatch.setitem(sys.modules, module, None)
    run = train(tmp_path / "without", epochs=1, streams="joint")
    assert usual.tensorboard.is_dir() and not run.tensorboard.exists()
    torch.testing.assert_close(weights(run), weights(usual), rtol=0, atol=0)
