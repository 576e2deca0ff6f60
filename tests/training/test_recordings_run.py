from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch

import astm_fast
from astm_fast.data import Clip, ClipStore
from astm_fast.data.actions import BACKGROUND
from astm_fast.data.pipeline.preprocessing import Preprocessing
from astm_fast.data.pipeline.windows import WindowBatcher
from astm_fast.data.synthetic import synthetic_recordings
from astm_fast.layouts import get_layout
from astm_fast.runs import Framing
from astm_fast.training import load_checkpoint
from astm_fast.training.plan import Plan
from astm_fast.training.recordings import FrameLoss, PhaseLoss, RecordingExperiment, choose_framing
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
    assert run.history()[-1]["val_top1"] > 0.6  # the background alone is 0.4
    assert run.scores()["test"]["f1"]["0.5"] > 0.6


def test_repetitions_that_touch_are_counted(tmp_path):
    rng, takes, actions = np.random.default_rng(0), [], []
    for _ in range(4):
        lengths = rng.integers(20, 31, 8)
        edges = np.cumsum([30, *lengths])
        depth = np.concatenate([np.zeros(30), *(np.hanning(length) for length in lengths), np.zeros(30)])
        points = recordings()[0].points[:, :1] + rng.normal(0, 0.002, (1, len(depth), 20, 3))
        points[0, :, :12, 1] -= 0.4 * depth[:, None]
        takes.append(Clip(points.astype(np.float32), recordings().layout, fps=30))
        actions.append([(int(start), int(end), "squat") for start, end in pairwise(edges)])
    store = ClipStore.from_clips(takes, actions=actions, splits={"train": range(3), "test": [3]})
    settings = {"widths": (16, 16), "frames": 24, "epochs": 10, "mirror": 0}
    scores = astm_fast.train(store, tmp_path, quiet=True, **settings).scores()["test"]
    assert (scores["found"], scores["f1"]["0.5"], scores["count_error"]) == (8, 1, 0)

    counter = astm_fast.RepetitionCounter(run=tmp_path)
    live = [one for pose in takes[3].points[0] for one in counter.push(pose)] + counter.close()
    for found in (astm_fast.find_repetitions(takes[3], run=tmp_path), live):
        assert [one.label for one in found] == ["squat"] * 8


def test_a_run_that_leaves_out_the_depth_of_its_recordings_is_scored(tmp_path):
    points = np.random.default_rng(0).uniform(1, 2, (2, 1, 60, 33, 3)).astype(np.float32)
    takes = [Clip(take, get_layout("mediapipe33")) for take in points]
    store = ClipStore.from_clips(takes, actions=[[(20, 40, "a")]] * 2, splits={"train": [0], "test": [1]})
    run = train(tmp_path, store, epochs=1, dims=2, **SMALL_WINDOWS | {"validation": 0})
    assert run.scores()["test"]["actions"] == 1


def test_a_loss_of_ones_own_sees_classes_and_the_phases_are_learnt_beside_it(tmp_path):
    seen = set()

    def loss(logits, labels):
        assert logits.shape[1:] == (9, 12) and labels.shape[1:] == (12,)
        seen.update(labels.unique().tolist())
        return torch.nn.functional.cross_entropy(logits, labels)

    train(tmp_path, recordings(), loss=loss, epochs=1, **SMALL_WINDOWS)
    assert seen == set(range(9))
    logits, labels = torch.randn(2, 7, 5), torch.randint(7, (2, 5))
    cross_entropy = torch.nn.functional.cross_entropy
    torch.testing.assert_close(PhaseLoss(cross_entropy)(logits, labels), cross_entropy(logits, labels))


def test_a_brief_stretch_weighs_more_than_its_frames():
    labels, logits = torch.tensor([[0] * 14 + [1] * 2]), torch.zeros(1, 2, 16, requires_grad=True)
    (gradient,) = torch.autograd.grad(FrameLoss(1, 1.0, 0.0, evening=1)(logits, labels), logits)
    assert (gradient[0, 1, -1] / gradient[0, 0, 0]).item() == pytest.approx(15 / 3)


@pytest.mark.parametrize("phases", [3, 1])
def test_a_resumed_run_ends_as_an_unbroken_one_and_notices_new_annotations(tmp_path, monkeypatch, phases):
    """A run that began before there were phases goes on without them. One that starts from it has them."""

    def begin(name):
        with monkeypatch.context() as patch:
            if phases == 1:
                patch.setattr(RecordingExperiment, "phases", False)
                patch.setattr(
                    "astm_fast.training.recordings.choose_framing", lambda *given: Framing(given[-1])
                )
            return train(tmp_path / name, recordings(), **SMALL_WINDOWS)

    whole = begin("whole")
    save = Trainer._save

    def save_and_stop(self):
        save(self)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "_save", save_and_stop)
        begin("broken")
    edited = [replace(it, actions=it.actions[1:]) for it in recordings().annotations]
    with pytest.raises(ValueError, match="has changed since"):
        astm_fast.train(replace(recordings(), annotations=edited), tmp_path / "broken", resume=True)
    resumed = astm_fast.train(recordings(), tmp_path / "broken", resume=True, quiet=True)
    assert_same_weights(whole, resumed)
    assert curves(whole) == curves(resumed) and load_checkpoint(resumed).framing.phases == phases

    tuned = astm_fast.train(recordings(), tmp_path / "tuned", init=whole, epochs=1, learning_rate=1e-9)
    kept = "members.0.head.classifier.weight" if phases == 3 else "members.0.head.reduce.weight"
    torch.testing.assert_close(weights(tuned)[kept], weights(whole)[kept])
    assert load_checkpoint(tuned).framing.phases == 3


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
    assert member.model(torch.ones(1, member.model.in_channels, 6, 20, 1)).shape == (1, 25, 6)
    assert run.scores()["test"]["actions"] == 8


def test_the_window_and_the_rules_spare_a_rare_brief_class_and_quick_repeats():
    walks = [(start, start + 100, "walk") for start in range(0, 2000, 104)]
    points = np.tile(recordings()[0].points, (1, 4, 1, 1))
    store = ClipStore.from_clips(
        [Clip(points, recordings().layout)], actions=[[*walks, (2200, 2208, "fall")]]
    )
    plan, _ = RecordingExperiment.make_plan(Plan(Settings(mirror=0, epochs=1)), store, np.arange(1), "cpu")
    assert plan.settings.window == 80
    assert choose_framing(store, np.arange(1), 80) == Framing(80, 4, 2, 1, 0.4, (8, 100), 0.25)


def test_settings_for_the_other_kind_of_data_are_refused(tmp_path):
    with pytest.raises(ValueError, match="window is for uncut recordings"):
        train(tmp_path, clips(), window=30)
    with pytest.raises(ValueError, match="cannot be fitted on uncut recordings"):
        train(tmp_path, recordings(), fusion_weights="fitted")
