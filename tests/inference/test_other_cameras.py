"""A run answers alike for another estimator, another picture and another frame rate, however it is run."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from astm_fast.data import Clip, ClipStore
from astm_fast.data.preprocessing import Preprocessing, preprocess
from astm_fast.export import Pipeline, export
from astm_fast.inference import Recognizer
from astm_fast.layouts import get_layout
from astm_fast.training.recipes import RECIPES
from tests.inference import tiny
from tests.inference.tiny import assert_differs, assert_same, body
from tests.training.tiny import train

MEDIAPIPE = get_layout("mediapipe33")
# No camera has this shape, so no guess finds it.
PICTURE = (2000, 700)


def landmarks(seed=0, frames=20):
    """MediaPipe's x, y, z and visibility, (T, 33, 4)."""
    points = body(frames, 33, 4, seed, scored=True)
    points[..., :3] = (points[..., :3] - [0, 0, 3]) / 6
    return points


def fitted(points, **settings):
    store = ClipStore.from_clips([Clip(points[None], MEDIAPIPE, scored=True)])
    return Preprocessing.for_store(store, np.arange(1), **settings)


@pytest.fixture(scope="module")
def in_pixels():
    run = tiny.checkpoint(layout="mediapipe33", dims=2, streams="joint+speed", frame_rate=10.0)
    bones = fitted(1000 * landmarks()).bone_lengths
    return Recognizer(replace(tiny.sure(run), preprocessing=replace(run.preprocessing, bone_lengths=bones)))


def test_a_new_run_takes_no_confidence_and_no_guessed_depth():
    assert (fitted(landmarks()).dims, fitted(landmarks()).scored) == (2, False)
    assert fitted(landmarks(), dims=3).dims == 3
    assert fitted(landmarks() - np.float32([0.5, 0.5, 0, 0])).dims == 3, "metres from the hips"
    for name in ("paper1", "paper2"):
        assert fitted(landmarks(), repair=RECIPES[name]["repair"]).channels == 4


def test_a_confidence_only_says_what_is_missing():
    doubtful, sure = landmarks(), landmarks()
    doubtful[:, 15, 3] = 0.1
    sure[..., 3], sure[:, 15] = 0.99, np.nan
    clips = [Clip(points[None], MEDIAPIPE, scored=True) for points in (doubtful, sure)]
    one, other = preprocess(clips, MEDIAPIPE, fitted(doubtful), "joint")
    assert torch.equal(one, other)
    assert not one[:, :, 15].any()


@pytest.mark.parametrize("told", [{}, {"scored": True}])
def test_a_run_on_mediapipes_json_takes_the_pixels_of_a_video(tmp_path, told):
    clips = [Clip(landmarks(i)[None], MEDIAPIPE, True, label="ab"[i % 2]) for i in range(12)]
    run = train(tmp_path / "run", ClipStore.from_clips(clips), picture=(16, 9), validation=0, **told)
    recognizer, points = Recognizer.load(run), landmarks()
    from_video = Clip(points[None, ..., [0, 1, 3]] * np.float32([1920, 1080, 1]), MEDIAPIPE, scored=True)
    for source in (from_video, points[..., :3], points[..., :2]):
        assert_same(recognizer.predict(source), recognizer.predict(points))
    portrait = points[..., :2] * np.float32([1920 / 1080, 1080 / 1920])
    assert_same(recognizer.predict(portrait, picture=(9, 16)), recognizer.predict(points))


def test_a_stated_picture_is_believed_in_clips_timelines_and_streams(in_pixels):
    fractions = np.concatenate([landmarks(seed, 15) for seed in range(3)])[..., :2]
    pixels = fractions * np.float32(PICTURE)
    for points, picture in ((fractions, PICTURE), (fractions, (20, 7)), (pixels, PICTURE)):
        assert_same(in_pixels.predict(points, picture=picture), in_pixels.predict(pixels), 1e-3)
    assert in_pixels.timeline(fractions, picture=PICTURE) == in_pixels.timeline(pixels) != []
    stated, plain = in_pixels.stream(unknown=True, picture=PICTURE), in_pixels.stream(unknown=True)
    answers = [(stated.push(a), plain.push(b)) for a, b in zip(fractions, pixels, strict=True)]
    assert_same(answers[-1][0][0], answers[-1][1][0])


@pytest.mark.parametrize("mark", [-1, 9999])
def test_a_picture_does_not_make_a_place_of_a_missing_joints_mark(in_pixels, mark):
    lost, marked = landmarks()[None, ..., :2], landmarks()[None, ..., :2]
    lost[:, 5:12, 15], marked[:, 5:12, 15] = np.nan, mark
    found, expected = (in_pixels.predict(Clip(own, MEDIAPIPE), picture=PICTURE) for own in (marked, lost))
    assert_same(found, expected)


@pytest.mark.parametrize("picture", [(0, 9), (16,), "16x9", 1.5, (np.nan, 1)])
def test_a_picture_is_a_width_and_a_height(in_pixels, picture):
    with pytest.raises(ValueError, match="a width and a height"):
        in_pixels.predict(landmarks(), picture=picture)


def test_points_in_space_have_no_picture(one_slot):
    with pytest.raises(ValueError, match="cannot use a picture"):
        one_slot.predict(body(), picture=PICTURE)


@pytest.mark.parametrize("channels", [[0, 1], [0, 1, 2], [0, 1, 3], [0, 1, 2, 3]])
def test_the_graph_takes_a_picture_a_rate_and_any_of_mediapipes_channels(in_pixels, channels):
    points = landmarks()
    points[4:9, 15, 3] = 0.05
    points = points[..., channels]
    found = Pipeline(in_pixels, fps=25, picture=PICTURE)(torch.from_numpy(points)[None, None])[0]
    expected = in_pixels.predict(points, scored=channels[-1] == 3, fps=25, picture=PICTURE)
    np.testing.assert_allclose(found, expected.probabilities, atol=1e-3)


def test_the_rate_reaches_the_model_in_clips_streams_and_exports(tmp_path):
    recognizer = tiny.recognizer(streams="speed+partner", num_person=2, frame_rate=30.0)
    scene = np.stack([body(12), body(12, seed=1) + 0.5])
    quick = recognizer.predict(scene, fps=5)
    assert_same(recognizer.predict(scene), recognizer.predict(scene, fps=30))
    assert_differs(recognizer.predict(scene), quick)
    stream = recognizer.stream(12, unknown=True, fps=5)
    assert_same([stream.push(frame) for frame in scene.swapaxes(0, 1)][-1][0].raw, quick)
    export(recognizer, tmp_path / "model.astm")
    assert_same(Recognizer.load(tmp_path / "model.astm").predict(scene, fps=5), quick)
    with pytest.raises(ValueError, match="give them to `predict`"):
        export(recognizer, tmp_path / "model.astm", fps=5)
