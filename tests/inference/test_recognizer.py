from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch

import astm_fast
from astm_fast.checkpoint import save_checkpoint
from astm_fast.data import Clip, ClipStore, NobodyError
from astm_fast.evaluation.scores import score_clips
from astm_fast.inference import Recognizer
from astm_fast.layouts import LAYOUTS
from tests.inference import tiny
from tests.inference.tiny import CLASSES, assert_differs, assert_same, body, recognizer


@pytest.mark.parametrize("crops", [1, 3])
@pytest.mark.parametrize("model", astm_fast.list_models())
def test_predictions_equal_evaluation(model, crops):
    checkpoint = tiny.checkpoint([model], num_person=2, smoothing=True)
    clips = [
        Clip(
            np.stack([body(frames, seed=i, pace=0.02), body(frames, seed=9)][: 1 + i % 2]), checkpoint.layout
        )
        for i, frames in enumerate([1, 5, 20, 47])
    ]
    store = ClipStore.from_clips([replace(clip, name=str(i), label="wave") for i, clip in enumerate(clips)])
    scores = score_clips(checkpoint, store, np.arange(4), np.zeros(0), torch.device("cpu"), crops=crops)
    recognizer = Recognizer(checkpoint)
    batch = recognizer.predict_batch([clip.points for clip in clips], crops=crops)
    for clip, got, expected in zip(clips, batch, torch.from_numpy(scores.logits).softmax(1), strict=True):
        np.testing.assert_allclose(got.probabilities, expected, atol=1e-5)
        assert_same(recognizer.predict(clip, crops=crops), got)


def test_every_kind_of_source_gives_one_answer(tmp_path):
    save_checkpoint(tiny.checkpoint(), tmp_path / "run")
    recognizer, points = astm_fast.Recognizer.load(tmp_path / "run"), body()
    np.save(tmp_path / "clip.npy", points)
    expected = recognizer.predict(points)
    sources = [points[None], points.tolist(), torch.from_numpy(points), np.asfortranarray(points, np.float64)]
    sources += [tmp_path / "clip.npy", str(tmp_path / "clip.npy"), Clip(points[None]), 1000 * points + 70]
    for source in sources:
        assert_same(recognizer.predict(source), expected, 1e-4)
    assert_differs(recognizer.predict(body(seed=1)), expected)
    assert (recognizer.classes, recognizer.layout) == (CLASSES, LAYOUTS["kinect20"])


def test_label_and_top(one_slot):
    prediction = one_slot.predict(body())
    ranked = sorted(zip(CLASSES, prediction.probabilities.tolist(), strict=True), key=lambda pair: -pair[1])
    assert prediction.top(2) == ranked[:2]
    assert prediction.top(99) == ranked
    assert (prediction.label, prediction.confidence) == ranked[0]
    assert prediction.probabilities.sum() == pytest.approx(1)
    with pytest.raises(ValueError, match="k must be"):
        prediction.top(-1)


def test_zeros_are_missing_and_the_input_is_untouched(one_slot):
    zeros, gaps = body(), body()
    zeros[3:9, 5], gaps[3:9, 5] = 0, np.nan
    assert_same(one_slot.predict(zeros), one_slot.predict(gaps))
    assert (zeros[3:9, 5] == 0).all()


def test_the_embedding_is_what_the_heads_read():
    recognizer = tiny.recognizer(streams="joint,bone_motion")
    halves = torch.from_numpy(recognizer.embed(body())).chunk(2)
    run = recognizer.checkpoint
    logits = run.fuse([member.model.head(half) for member, half in zip(run.members, halves, strict=True)])
    np.testing.assert_allclose(logits.softmax(0), recognizer.predict(body()).probabilities, atol=1e-6)


def test_embed_takes_a_list_of_clips_and_a_list_of_frames(one_slot):
    clips = [body(seed=seed)[: 10 + seed] for seed in range(one_slot.engine.batch_size + 1)]
    rows = one_slot.embed(clips)
    np.testing.assert_allclose(rows, [one_slot.embed(clip) for clip in clips], atol=1e-5)
    for one_clip in (list(clips[0]), clips[0].tolist()):
        np.testing.assert_allclose(one_slot.embed(one_clip), rows[0], atol=1e-5)
    with pytest.raises(ValueError, match="clip 1"):
        one_slot.embed([clips[0], clips[0][:, :3]])
    with pytest.raises(ValueError, match="empty"):
        one_slot.embed([])


def test_graphs_are_the_main_persons(two_slots):
    still, lively = body(pace=0.01), body(seed=1)
    blocks = two_slots.graphs(np.stack([still, lively]))
    assert [tuple(block.adaptive.shape) for block in blocks] == [(3, 4, 20, 20)] * 2
    torch.testing.assert_close(blocks[1].fused, two_slots.graphs(lively)[1].fused)


def test_it_is_a_frozen_copy():
    checkpoint = tiny.checkpoint()
    recognizer = Recognizer(checkpoint)
    before = recognizer.predict(body())
    with torch.no_grad():
        checkpoint.members[0].model.head.weight.neg_()
    assert_same(recognizer.predict(body()), before, 0)


def test_threads_share_one_recognizer(two_slots):
    clips = [body(10 + i, seed=i) for i in range(24)]
    fresh = Recognizer(two_slots.checkpoint)
    with ThreadPoolExecutor(6) as pool:
        for clip, got in zip(clips, list(pool.map(fresh.predict, clips)), strict=True):
            assert_same(got, two_slots.predict(clip))


def test_extra_people_are_left_out_by_motion_and_named(one_slot):
    lively = body(seed=2)
    with pytest.warns(UserWarning, match="person 0, 3 "):
        prediction = one_slot.predict(np.stack([body(pace=0.01), 0 * lively, lively, body(pace=0.02)]))
    assert prediction.left_out == (0, 3)
    assert_same(prediction, one_slot.predict(lively))


def test_ntu25_maps_to_kinect20(one_slot):
    points = body(joints=25)
    expected = one_slot.predict(points[:, [0, 1, 20, *range(3, 20)]])
    assert_same(one_slot.predict(points, layout="ntu25"), expected)
    assert_same(one_slot.predict(Clip(points[None], LAYOUTS["ntu25"])), expected)
    with pytest.raises(ValueError, match="ntu25 or body25"):
        one_slot.predict(points)


@pytest.mark.parametrize(("scored", "channels"), [(True, [0, 1, 3]), (False, [0, 1])])
def test_mediapipe33_maps_to_coco17(scored, channels):
    recognizer = tiny.recognizer(layout="coco17", dims=2, scored=scored)
    points = body(joints=33, channels=4, scored=True)
    coco = points[:, [0, 2, 5, 7, 8, 11, 12, 13, 14, 15, 16, 23, 24, 25, 26, 27, 28]]
    assert_same(recognizer.predict(points), recognizer.predict(coco[..., channels]))
    points[..., 3] = 1
    assert_same(recognizer.predict(points[..., :3]), recognizer.predict(points))


def test_a_doubtful_third_channel_is_read_as_in_training():
    points = body(joints=17, scored=True)
    for dims, scored in [(2, True), (2, False), (3, False), (3, True)]:
        clip = tiny.recognizer(layout="coco17", dims=dims, scored=scored).read(points)
        np.testing.assert_array_equal(clip.points[0, ..., :3], points[..., : dims + scored])


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (body(joints=17), "coco17 .* to kinect20"),
        (body(joints=7), "kinect20 .* 7 joints"),
        (body(channels=2), "2D points, but the model takes 3D"),
        (body(scored=True) * [300, 300, 1], "2D points, but the model takes 3D"),
        (body()[0], "expected .frames, joints, channels"),
        (body() * np.inf, "infinite"),
        (Clip(body(), LAYOUTS["kinect20"]), "expected points"),
        (Clip(body(joints=17)[None], LAYOUTS["ntu25"]), "fit its layout"),
        ("no such clip.npy", "no such clip.npy"),
    ],
)
def test_bad_input_is_refused(one_slot, source, message):
    with pytest.raises(ValueError, match=message):
        one_slot.predict(source)


def test_metric_3d_points_do_not_pass_as_a_picture():
    with pytest.raises(ValueError, match="3D points, but the model takes 2D"):
        tiny.recognizer(dims=2, scored=True).predict(body())


def test_nobody_is_an_error(one_slot):
    only_thumbs = np.zeros((1, 9, 25, 3), np.float32)
    only_thumbs[:, :, 22] = 1
    for source in (
        0 * body(),
        np.nan * body(),
        body()[:0],
        Clip(0 * body()[None], one_slot.layout),
        Clip(only_thumbs, LAYOUTS["ntu25"]),
    ):
        with pytest.raises(NobodyError):
            one_slot.predict(source)


def test_batches(one_slot):
    clips = np.stack([body(seed=seed) for seed in range(19)])
    assert_same(one_slot.predict_batch(clips)[18], one_slot.predict(clips[18]))
    assert one_slot.predict_batch([]) == []
    with pytest.raises(ValueError, match="clip 1: nobody"):
        one_slot.predict_batch([clips[0], 0 * clips[1]])
    with pytest.raises(TypeError, match="several sources"):
        one_slot.predict_batch("clip.npy")


@pytest.mark.gpu
def test_a_gpu_gives_the_cpus_answers(two_slots):
    on_gpu = Recognizer(two_slots.checkpoint, "cuda")
    assert_same(on_gpu.predict(body(), crops=2), two_slots.predict(body(), crops=2), 2e-3)
    np.testing.assert_allclose(on_gpu.embed(body()), two_slots.embed(body()), atol=2e-2, rtol=2e-2)


@pytest.mark.parametrize("top", [1.3, 10, 100])
@pytest.mark.parametrize("unit", [100, 0.2], ids=["pixels", "fractions"])
def test_a_2d_model_takes_confidences_on_any_scale(top, unit):
    model, points = recognizer(layout="coco17", dims=2), body(joints=17, scored=True)
    assert_same(model.predict(points * [unit, unit, top]), model.predict(points[..., :2]), 1e-4)
