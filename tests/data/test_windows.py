import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import torch

from astm_fast.data import Clip, ClipStore, load_clips
from astm_fast.data.actions import Action, frame_classes, frame_labels
from astm_fast.data.pipeline.augmentation import NO_AUGMENTATION
from astm_fast.data.pipeline.model_input import preprocess
from astm_fast.data.pipeline.preprocessing import Preprocessing, repair_clip
from astm_fast.data.pipeline.windows import WindowBatcher
from astm_fast.data.synthetic import synthetic_recordings
from astm_fast.layouts import get_layout

LAYOUT = get_layout([0, 0, 1, 1])
PREPROCESSING = Preprocessing(frames=12, crop=1, trim=False, repair="gaps")
ACTIONS = [(0, 9, "a"), (40, 70, "b"), (50, 55, "a"), (190, 200, "b")]


def telltale(actions, frames, fps=None):
    """Joint 3's confidence, which no augmentation changes, spells out each frame's class."""
    points = np.random.default_rng(0).random((1, frames, 4, 3), np.float32) + 1
    points[..., 2] = 1
    points[0, :, 3, 2] = 0.5 + frame_classes([Action(*it) for it in actions], frames, "ab") / 5
    return Clip(points, LAYOUT, scored=True, fps=fps)


def test_the_shorter_of_two_actions_gets_their_common_frames():
    actions = [Action(3, 5, "b"), Action(1, 7, "a")]
    for order in (actions, actions[::-1]):
        assert frame_classes(order, 8, "ab").tolist() == [2, 0, 0, 1, 1, 0, 0, 2]


def test_phases_are_thirds_but_an_edge_lasts_at_most_half_a_window():
    actions = [Action(1, 4, "a"), Action(4, 10, "a"), Action(11, 20, "b")]
    assert "".join(map(str, frame_labels(actions, 21, "ab", window=4))) == "601200112263344444556"


@pytest.mark.parametrize("augmentation", [None, replace(NO_AUGMENTATION, min_crop=0.5, warp=0.8)])
def test_each_frame_keeps_its_class_through_crops_and_warps(augmentation):
    actions = [ACTIONS, [(2, 6, "b")]]
    store = ClipStore.from_clips([telltale(ACTIONS, 200), telltale(actions[1], 7)], actions=actions)
    scored = replace(PREPROCESSING, dims=2, scored=True)
    batcher = WindowBatcher(store, np.arange(2), 20, None, scored, "joint", augmentation)
    x, labels = batcher.labelled(torch.arange(len(batcher.labels)), torch.tensor([1, 2]))
    confidence = x[:, 2, :, 3, 0]
    told = (confidence - 0.5) * 5
    whole = (confidence > 0) & ((told - told.round()).abs() < 1e-3) & (told.round() != 1)
    assert whole.float().mean() > 0.5 and (labels[whole] == told[whole].round()).all()
    # Between two frames, the nearer one decides.
    assert ((labels - told)[confidence > 0].abs() <= 1.001).all()
    assert set(labels.unique().tolist()) == {0, 1, 2}
    assert (labels[batcher.idle] == 2).all() and 0 < batcher.idle.sum() < len(labels)


def test_a_training_window_is_what_prediction_makes_of_the_same_frames():
    store = synthetic_recordings(train=1, test=0)
    batcher = WindowBatcher(store, np.arange(1), 32, None, PREPROCESSING, "joint+motion9")
    items = [0, 3, 17, 40, len(batcher.labels) - 1]
    raw = [Clip(store.excerpt(0, 4 * i - 16, 4 * i + 16), store.layout) for i in items]
    expected = preprocess(raw, store.layout, PREPROCESSING, "joint+motion9")
    torch.testing.assert_close(batcher(torch.tensor(items)), expected)


def test_a_window_lasts_as_long_at_another_frame_rate():
    actions = [[(40, 60, "a")], [(80, 120, "a")]]
    clips = [telltale(actions[0], 100, fps=15), telltale(actions[1], 200, fps=30)]
    store = ClipStore.from_clips(clips, actions=actions)
    scored = replace(PREPROCESSING, dims=2, scored=True, frames=40)
    for recording in (0, 1):
        batcher = WindowBatcher(store, np.array([recording]), 40, 15, scored, "joint")
        _, labels = batcher.labelled(torch.arange(len(batcher.labels)))
        assert (labels == 0).sum(1).max() == pytest.approx(20, abs=1)


def test_a_long_recording_is_repaired_and_batched_without_being_held_in_memory(tmp_path):
    points = np.random.default_rng(0).random((120_000, 4, 3), np.float32) + 1
    np.save(tmp_path / "long.npy", points)
    (tmp_path / "annotations.csv").write_text("file,start,end,label\nlong,119000,119900,a")
    store = load_clips(tmp_path, layout=LAYOUT, scored=False)
    tracemalloc.start()
    batcher = WindowBatcher(store, np.arange(1), 400, None, PREPROCESSING, "joint")
    _, labels = batcher.labelled(torch.tensor([0, len(batcher.labels) - 10]))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < points.nbytes / 2 and labels.tolist() == [[1] * 12, [0] * 12]


def test_without_trim_the_repair_fills_gaps_and_moves_no_frame():
    points = synthetic_recordings(train=1, test=0).excerpt(0, -5, 30)
    points[:, 12] = np.nan
    points[:, 28:] = points[:, 27:28]
    layout = get_layout("kinect20")
    repaired = repair_clip(Clip(points, layout), layout, replace(PREPROCESSING, repair="full")).points
    assert np.isnan(repaired[0, :, 0, 0]).tolist() == [True] * 5 + [False] * 30
