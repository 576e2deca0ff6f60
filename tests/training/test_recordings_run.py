from dataclasses import replace

import numpy as np
import pytest
import torch

import astm_fast
from astm_fast.data import Clip, ClipStore
from astm_fast.data.actions import BACKGROUND
from astm_fast.data.pipeline.preprocessing import Preprocessing
from astm_fast.data.pipeline.windows import WindowBatcher
from astm_fast.data.synthetic import synthetic_recordings
from astm_fast.runs import Framing
from astm_fast.training import load_checkpoint
from astm_fast.training.plan import Plan
from astm_fast.training.recordings import RecordingExperiment, choose_framing
from astm_fast.training.sampling import BatchLoader
from astm_fast.training.settings import Settings
from astm_fast.training.trainer import Trainer
from tests.training.tiny import SMALL_WINDOWS, assert_same_weights, clips, curves, recordings, train, weights


def test_a_run_learns_each_frames_class(tmp_path):
    plain = dict.fromkeys(["shear", "stretch", "noise", "hide_legs", "hide_joints", "yaw"], 0)
    settings = {"widths": (16, 16), "frames": 16, "window": 64, "epochs": 6, "validation": 0.2} | plain
    run = astm_fast.train(synthetic_recordings(train=5, test=1), tmp_path, quiet=True, **settings)
    checkpoint = load_checkpoint(run)
    assert (checkpoint.framing.window, checkpoint.frame_rate) == (64, 30)
    assert checkpoint.classes[-1] == BACKGROUND and 40 <= checkpoint.typical_frames < 80
    assert {name: len(listed) for name, listed in run.splits().items()} == {"train": 4, "val": 1, "test": 1}
    assert run.history()[-1]["val_top1"] > 0.7  # the background alone is 0.4
    assert run.scores()["test"]["f1"]["0.5"] > 0.6


def test_a_resumed_run_ends_as_an_unbroken_one_and_notices_new_annotations(tmp_path, monkeypatch):
    whole = train(tmp_path / "whole", recordings(), **SMALL_WINDOWS)
    save = Trainer._save

    def save_and_stop(self):
        save(self)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "_save", save_and_stop)
        train(tmp_path / "broken", recordings(), **SMALL_WINDOWS)
    edited = [replace(it, actions=it.actions[1:]) for it in recordings().annotations]
    with pytest.raises(ValueError, match="has changed since"):
        astm_fast.train(replace(recordings(), annotations=edited), tmp_path / "broken", resume=True)
    resumed = astm_fast.train(recordings(), tmp_path / "broken", resume=True, quiet=True)
    assert_same_weights(whole, resumed)
    assert curves(whole) == curves(resumed)


def test_a_clip_model_gives_all_but_its_head_to_a_frame_model(tmp_path, capsys):
    source = train(tmp_path / "clips", streams="joint", epochs=1)
    tuned = astm_fast.train(recordings(), tmp_path / "tuned", init=source, epochs=1, learning_rate=1e-9)
    assert "new: the head\n" in capsys.readouterr().out
    key = "members.0.blocks.1.temporal.weight"
    torch.testing.assert_close(weights(tuned)[key], weights(source)[key])
    preprocessing = load_checkpoint(tuned).preprocessing
    assert (preprocessing.frames, preprocessing.crop, preprocessing.trim) == (32, 1, False)


def test_long_pauses_take_at_most_half_of_an_epoch():
    store = recordings()
    store = replace(store, annotations=[replace(it, actions=it.actions[:1]) for it in store.annotations])
    preprocessing = Preprocessing(frames=4, trim=False)
    batcher = WindowBatcher(store, np.arange(3), 40, None, preprocessing, "joint")
    loader = BatchLoader(batcher, np.arange(len(batcher.idle)), 1, False, seed=0)
    first, second = (loader._draw(epoch).flatten().numpy() for epoch in (0, 1))
    assert batcher.idle.mean() > 0.8 and batcher.idle[first].mean() == 0.5
    assert set(np.flatnonzero(~batcher.idle)) < set(first) != set(second)


@pytest.mark.parametrize("model", ["stgcn", "agcn", "mb-agcn", "ctrgcn"])
def test_other_models_take_a_frame_head_too(model, tmp_path):
    store = recordings().subset(np.array([True, False, False, True]))
    run = train(tmp_path, store, model=model, epochs=1, validation=0, mirror=0, widths=(16, 32))
    member = load_checkpoint(run).members[0]
    assert member.model(torch.ones(1, member.model.in_channels, 6, 20, 1)).shape == (1, 9, 6)
    assert run.scores()["test"]["actions"] == 8


def test_the_window_and_the_rules_spare_a_rare_brief_class_and_quick_repeats():
    walks = [(start, start + 100, "walk") for start in range(0, 2000, 104)]
    points = np.tile(recordings()[0].points, (1, 4, 1, 1))
    store = ClipStore.from_clips(
        [Clip(points, recordings().layout)], actions=[[*walks, (2200, 2208, "fall")]]
    )
    plan, _ = RecordingExperiment.make_plan(Plan(Settings(mirror=0, epochs=1)), store, np.arange(1), "cpu")
    assert plan.settings.window == 80
    assert choose_framing(store, np.arange(1), 80) == Framing(80, 4, 2, 3, 0.6)


def test_settings_for_the_other_kind_of_data_are_refused(tmp_path):
    with pytest.raises(ValueError, match="window is for uncut recordings"):
        train(tmp_path, clips(), window=30)
    with pytest.raises(ValueError, match="cannot be fitted on uncut recordings"):
        train(tmp_path, recordings(), fusion_weights="fitted")
