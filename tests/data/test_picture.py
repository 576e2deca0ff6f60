import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from astm_fast.data import Clip, ClipStore
from astm_fast.data.pipeline.model_input import preprocess, preprocess_reference
from astm_fast.data.pipeline.preprocessing import Preprocessing, repair_clip
from astm_fast.data.synthetic import synthetic_clips
from astm_fast.layouts import get_layout

COCO = get_layout("coco17")
LANDSCAPE, PORTRAIT, SQUARE, PIXELS = (1920, 1080), (1080, 1920), (1080, 1080), (1, 1)
# The left eye, ear, shoulder, elbow, wrist, hip, knee and ankle, in metres from the nose.
LEFT = [[3, -3], [7, 0], [20, 20], [24, 50], [25, 78], [12, 75], [13, 120], [13, 160]] / np.float32(100)
STANDING = np.vstack([[0, 0], np.stack([LEFT, LEFT * [-1, 1]], 1).reshape(-1, 2)])


def filmed(degrees, picture, seed=0):
    """Someone who leans sideways, in pixels that are divided by `picture`."""
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    body = STANDING + np.random.default_rng(seed).normal(0, 0.005, (4, 17, 2))
    pixels = 300 * body @ [[cos, sin], [-sin, cos]] + [600, 300]
    return Clip((pixels / picture).astype(np.float32)[None], COCO)


def fitted(picture, leans=(0, 5, 10, 70, 80, 90)):
    store = ClipStore.from_clips([filmed(lean, picture, seed) for seed, lean in enumerate(leans)])
    return Preprocessing.for_store(store, np.arange(len(store)), frames=8)


@pytest.mark.parametrize("picture", [LANDSCAPE, PORTRAIT, SQUARE, PIXELS])
@pytest.mark.parametrize("leans", [(0, 5, 10, 15), (0, 5, 80, 90)], ids=["upright", "also lying"])
def test_a_pose_is_not_taken_for_the_pictures_shape(picture, leans):
    preprocessing = fitted(picture, leans)
    for lean in (0, 20, 40, 60, 90):
        clip = filmed(lean, picture, seed=9)
        assert_array_equal(repair_clip(clip, COCO, preprocessing).points, clip.points)


@pytest.mark.parametrize("trained_on", [LANDSCAPE, PIXELS])
@pytest.mark.parametrize("lean", [0, 20, 90])
@pytest.mark.parametrize("legs", [True, False])
def test_a_portrait_clip_becomes_what_the_training_camera_would_have_seen(trained_on, lean, legs):
    preprocessing = fitted(trained_on)
    clips = [filmed(lean, trained_on), filmed(lean, PORTRAIT)]
    for clip in clips:
        clip.points[:, :, 13:] += 0 if legs else np.nan
    own, portrait = preprocess(clips, COCO, preprocessing, "bone")
    torch.testing.assert_close(portrait, own, atol=1e-4, rtol=0)
    traced = preprocess_reference(torch.from_numpy(clips[1].points)[None], COCO, preprocessing, "bone")
    torch.testing.assert_close(traced[0], own, atol=1e-4, rtol=0)


@pytest.mark.parametrize("picture", [LANDSCAPE, PORTRAIT, (1440, 1080), (1080, 1440), SQUARE])
@pytest.mark.parametrize("lean", [0, 90])
def test_fractions_and_pixels_serve_each_others_runs(picture, lean):
    for trained_on, given in ((PIXELS, picture), (picture, PIXELS)):
        clips = [filmed(lean, trained_on), filmed(lean, given)]
        torch.testing.assert_close(*preprocess(clips, COCO, fitted(trained_on), "bone"), atol=1e-4, rtol=0)


def test_training_clips_from_two_pictures_take_the_commoner_one():
    store = ClipStore.from_clips([filmed(3 * i, LANDSCAPE if i % 3 else PORTRAIT, i) for i in range(9)])
    found = repair_clip(store[3], COCO, Preprocessing.for_store(store, np.arange(9)))
    x, y = np.ptp(found.points[0, 0], axis=0) / np.ptp(filmed(9, LANDSCAPE, 3).points[0, 0], axis=0)
    assert x == pytest.approx(y)


def test_pixels_and_metres_are_not_stretched():
    squashed = filmed(0, (1, 2))
    assert_array_equal(repair_clip(squashed, COCO, fitted(PIXELS)).points, squashed.points)
    centred = replace(squashed, points=squashed.points / 300 - 2)
    for store in (ClipStore.from_clips([centred]), synthetic_clips(train=1, test=0)):
        assert Preprocessing.for_store(store, np.arange(1)).bone_lengths is None


def test_the_picture_is_stored_and_bones_given_by_width_and_height_are_read():
    preprocessing = fitted(LANDSCAPE)
    assert preprocessing.aspect == 9 / 16
    assert Preprocessing.from_dict(json.loads(json.dumps(preprocessing.to_dict()))) == preprocessing
    stored = Preprocessing.from_dict({"repair": "full", "proportions": [[3] * 17, [4] * 17]})
    assert_allclose(stored.bone_lengths, [5] * 17 + [0])
