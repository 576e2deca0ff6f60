"""The `speed` stream keeps what resizing loses: a clip's duration, and the rhythm of a long one."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from astm_fast.data import Clip, ClipStore
from astm_fast.data.pipeline.augmentation import NO_AUGMENTATION
from astm_fast.data.pipeline.batches import Batcher
from astm_fast.data.pipeline.preprocessing import Preprocessing
from astm_fast.data.pipeline.windows import WindowBatcher
from astm_fast.layouts import get_layout
from tests.data.feature_paths import on_each_path

# Two bones of a quarter, so the model's unit is that of the points.
CHAIN = get_layout([0, 0, 1])
POSE = np.array([[1, 1], [1, 1.25], [1, 1.5]])
AT_30 = Preprocessing(8, dims=2, frame_rate=30)


def moving(path, seconds, fps=30, stated=True):
    """A body that is `path(t)` to the right at time t."""
    offsets = path(np.arange(round(seconds * fps) + 1) / fps)[:, None, None] * [1, 0]
    return Clip((POSE + offsets)[None].astype(np.float32), CHAIN, fps=fps if stated else None)


def speeds(clips, preprocessing=AT_30, augmentation=None, device="cpu"):
    """(N, T) of the first joint, in units a second."""
    batcher = Batcher(ClipStore.from_clips(clips), preprocessing, "speed", augmentation, device=device)
    return batcher(torch.arange(len(clips)))[:, 0, :, 0, 0].expm1().cpu().numpy()


@on_each_path
def test_the_same_path_is_quicker_in_a_shorter_clip(device):
    clips = [moving(lambda t, seconds=seconds: t / seconds, seconds) for seconds in (0.1, 1, 4)]
    np.testing.assert_allclose(speeds(clips, device=device).T, [[10, 1, 0.25]] * 8, rtol=1e-3)


@on_each_path
def test_a_long_clip_keeps_its_rhythm(device):
    waves = [moving(lambda t, hertz=hertz: 0.1 * np.sin(2 * np.pi * hertz * t), 30) for hertz in (1, 2.5)]
    np.testing.assert_allclose(speeds(waves, device=device).T, [[0.4, 1]] * 8, rtol=0.1)


@pytest.mark.parametrize("fps", [15, 25, 60, 240])
def test_another_stated_rate_gives_the_same_speeds(fps):
    own, other = speeds([moving(lambda t: np.sin(2 * t), 3, rate) for rate in (30, fps)])
    np.testing.assert_allclose(other, own, atol=0.15)


def test_jitter_counts_no_more_at_a_higher_rate():
    rng = np.random.default_rng(0)
    still = [moving(lambda t: rng.normal(0, 0.005, len(t)), 20, fps) for fps in (15, 120)]
    slow, quick = speeds(still).mean(axis=1)
    assert quick == pytest.approx(slow, rel=0.15)


def test_without_both_rates_a_clip_has_that_of_the_training_clips():
    at_10, at_60 = replace(AT_30, frame_rate=10), replace(AT_30, frame_rate=None)
    assert speeds([moving(lambda t: t, 2, 10, stated=False)], at_10) == pytest.approx(1, rel=1e-3)
    stated, bare = speeds([moving(lambda t: t, 2, 60, stated) for stated in (True, False)], at_60)
    np.testing.assert_array_equal(stated, bare)


@pytest.mark.parametrize("repair", ["full", "off"])
def test_dropped_frames_change_no_speed(repair):
    clip = moving(lambda t: t, 4)
    clip.points[:, 3:-1:4] = np.nan
    assert speeds([clip], replace(AT_30, repair=repair)) == pytest.approx(1, rel=1e-3)


@on_each_path
def test_cropping_and_warping_leave_the_speed_as_it_is(device):
    in_time = replace(NO_AUGMENTATION, min_crop=0.3, warp=0.8)
    assert speeds([moving(lambda t: t, 2)] * 20, AT_30, in_time, device) == pytest.approx(1, rel=1e-3)


def test_windows_of_recordings_have_each_ones_own_rate():
    recordings = [moving(lambda t: t, 4, fps) for fps in (15, 60)]
    store = ClipStore.from_clips(recordings, actions=[[(0, 9, "walk")]] * 2)
    batcher = WindowBatcher(store, np.arange(2), 30, 30, replace(AT_30, trim=False), "speed")
    found = batcher(torch.arange(len(batcher.labels)))[:, 0, :, 0, 0].expm1().amax(1)
    assert found.numpy() == pytest.approx(1, rel=1e-3)
