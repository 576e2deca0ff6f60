import hashlib
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from astm_fast.data import Clip, ClipStore, NobodyError, load_clips, open_dataset, prepare
from astm_fast.data.pipeline import repaired_store
from astm_fast.data.pipeline.augmentation import Augmentation
from astm_fast.data.pipeline.batches import Batcher
from astm_fast.data.pipeline.options import REPAIRS
from astm_fast.data.pipeline.preprocessing import Preprocessing, repair_clip
from astm_fast.data.pipeline.repair import repair
from astm_fast.data.pipeline.repaired_store import repaired
from astm_fast.data.synthetic import synthetic_clips
from astm_fast.training.recipes import RECIPES
from tests.data.feature_paths import KINECT, random_clip

NAN = np.nan
POSE = np.random.default_rng(0).uniform(1, 2, (20, 3))
mended = pytest.mark.parametrize("kind", ["full", "gaps"])


def gliding(frames=20, pace=0.01):
    """One person, (1, T, 20, 3), whose joints each move evenly, at a speed of their own."""
    return (POSE * (1 + pace * np.arange(frames)[:, None, None]))[None].astype(np.float32)


def mend(points, kind="full", slots=1, **options):
    scored = points.shape[-1] == 4
    preprocessing = Preprocessing(num_person=slots, scored=scored, repair=kind, **options)
    return repair_clip(Clip(points, KINECT, scored), KINECT, preprocessing)


def padded(points, before, after, **how):
    return np.pad(points, [(0, 0), (before, after), (0, 0), (0, 0)], **how)


def with_confidence(points, confidence):
    return np.concatenate([points, np.broadcast_to(confidence, points.shape[:3])[..., None]], -1)


@mended
@pytest.mark.parametrize("value", [NAN, 0, -1, 0.5])
def test_padding_at_either_end_is_dropped(kind, value):
    points = random_clip(2, 15, missing=0.1).points
    found = mend(padded(points, 7, 280, constant_values=value), kind, 2)
    assert_array_equal(found.points, mend(points, kind, 2).points)


def test_padding_with_copies_of_the_end_frames_is_dropped():
    points = random_clip(1, 15, missing=0.1).points
    both = padded(padded(points, 15, 9, mode="edge"), 2, 3, constant_values=NAN)
    assert_array_equal(mend(both).points, mend(points).points)
    assert_array_equal(mend(points[:, :1].repeat(9, 1)).points, points[:, :1])


@mended
def test_each_joint_is_interpolated_over_its_own_gaps(kind):
    points = gliding()
    points[:, 4::3][:, :-2] = points[:, 5:13, 7] = points[:, 3, 2] = NAN
    assert_allclose(mend(points, kind).points, mend(gliding(), kind).points, atol=1e-6)


def test_a_joint_that_is_lost_for_good_stays_with_the_body():
    walk = (POSE + np.arange(30)[:, None, None] * [0.5, 0, 0])[None].astype(np.float32)
    points = walk.copy()
    points[:, 10:, 13:16] = points[:, :25, 19] = points[:, :, 3] = walk[:, :, 3] = NAN
    assert_allclose(mend(points, "gaps").points, walk, atol=1e-5)


@pytest.mark.parametrize("as_array", [np.asarray, torch.from_numpy])
def test_a_long_pause_is_closed_up_and_a_short_one_is_filled(as_array):
    clips = [np.insert(gliding(), [8] * pause, NAN, axis=1) for pause in (301, 300)]
    batch = np.stack([padded(it, 0, 321 - it.shape[1], constant_values=NAN) for it in clips])
    found = repair(as_array(batch), KINECT, Preprocessing(num_person=1))
    assert found.frames.tolist() == [20, 320]
    assert_allclose(found.points[0, :, :20], mend(gliding()).points)


@mended
def test_a_lost_hand_follows_its_arm(kind):
    points = gliding()
    points[:, :, 4:8, 1] += 0.5 * np.sin(np.arange(20) / 3)[:, None]
    gappy = points.copy()
    gappy[:, 2:12, 7] = NAN
    assert_allclose(mend(gappy, kind).points, mend(points, kind).points, atol=1e-5)


def test_a_jump_does_not_spread_into_a_gap_over_which_the_joint_moves_far():
    points = gliding(pace=0.001)
    points[:, 14:, 7, 0] += 3
    points[:, 8:14, 7] = NAN
    jumpy = points.copy()
    jumpy[:, 7, 7, 0] += 2
    assert_allclose(mend(jumpy).points[:, 9:], mend(points).points[:, 9:], atol=0.01)


def test_a_peak_between_two_gaps_is_no_jump():
    points = gliding()
    points[:, :, 7, 0] += 0.05 * (8 - abs(np.arange(20) - 8))
    gappy = points.copy()
    gappy[:, [5, 6, 7, 9, 10, 11], 7] = NAN
    assert_allclose(mend(gappy).points, mend(points).points, atol=1e-5)


@pytest.mark.parametrize("frame", [0, 1, 9, 19])
def test_a_jump_of_one_frame_is_removed_even_beside_a_gap(frame):
    points = gliding()
    points[:, 10:13] = NAN
    points[:, frame, 6] += 50
    assert np.abs(mend(points).points - gliding()).max() < 0.09  # four frames' movement


@pytest.mark.parametrize("fps", [10, 15, 30])
def test_a_jab_and_a_tremor_are_no_jumps(fps):
    for phase in np.arange(10) / 10:
        t, points = (np.arange(30) - 15 + phase) / fps, gliding(30, pace=0.001)
        points[0, :, 7, 0] += 1.2 * np.cos(np.pi * t / 0.3) ** 2 * (abs(t) < 0.15)  # over two bones
        points[0, :, 11, 0] += 0.1 * np.sin(2 * np.pi * 5 * t)
        assert_array_equal(mend(points).points, points)


def test_a_step_and_a_clip_of_a_few_key_frames_are_no_jumps():
    points = gliding()
    points[:, 10:] += 5
    assert_array_equal(mend(points).points[:, 1:-1], points[:, 1:-1])
    key_frames = random_clip(1, 4).points
    assert_array_equal(mend(key_frames).points, key_frames)


@mended
@pytest.mark.parametrize("mark", [-1, -999, 9999])
def test_a_sentinel_is_a_gap(kind, mark):
    points = gliding()
    points[:, 5:9, 6] = mark
    assert_allclose(mend(points, kind).points, mend(gliding(), kind).points, atol=1e-6)


@pytest.mark.parametrize("scale", [1, 2, 100, 255])
def test_a_very_low_confidence_is_a_gap_on_any_scale(scale):
    points = with_confidence(gliding(), 0.9 * scale)
    points[:, 5:12, 14] = 7, 7.5, 8, 0.01 * scale
    points[:, :, 2, 3] = 0.45 * scale
    expected = with_confidence(mend(gliding()).points, np.where(np.arange(20) == 2, 0.5, 1))
    assert_allclose(mend(points).points, expected, atol=1e-6)


@mended
@pytest.mark.parametrize("missing", [np.s_[:, 4:], np.s_[:, :, 4:]], ids=["few frames", "few joints"])
def test_a_fragment_takes_no_slot(kind, missing):
    fragment = 30 * random_clip(1, 20).points
    fragment[missing] = NAN
    people = np.concatenate([gliding(), gliding(pace=0.02) + 3])
    found = mend(np.concatenate([fragment, people]), kind, 3)
    assert_array_equal(found.points, mend(people, kind, 3).points)
    assert mend(np.concatenate([fragment, people]), kind).left_out == (1,)


@mended
def test_an_actor_is_no_fragment_however_long_a_bystander_stays(kind):
    bystander, actor = gliding(200, pace=1e-5) + 3, padded(gliding(), 10, 170, constant_values=NAN)
    found = mend(np.concatenate([bystander, actor]), kind, slots=2)
    assert_array_equal(found.points[1, 10:30], gliding()[0])


@mended
@pytest.mark.parametrize("joints", [20, 9], ids=["a whole actor", "half of one"])
def test_a_passer_by_never_replaces_the_actor(kind, joints):
    actor, passer_by = gliding(60, pace=0.001), padded(gliding(pace=0.1), 10, 30, constant_values=NAN)
    actor[:, 1:-1:6] = actor[:, :, joints:] = NAN
    scene = np.concatenate([passer_by + 3, actor])
    assert mend(scene, kind).left_out == (0,)
    assert mend(scene, kind, repair_version=1).left_out == (1,)
    assert_array_equal(ClipStore.from_clips([Clip(scene, KINECT)])[0].points, scene[::-1])


def test_a_store_ranks_by_movement_and_keeps_the_digests_that_runs_know():
    still, absent, moving = gliding(pace=0) + 900, gliding() * NAN, gliding()
    scene = with_confidence(np.concatenate([still, absent, moving]), 1)
    scene[0, 7, :, 3] = 99
    assert_array_equal(
        ClipStore.from_clips([Clip(scene, KINECT, True)])[0].points, scene[[2, 0]].astype("f4")
    )

    by_travel = np.concatenate([padded(gliding(pace=0.1), 0, 40, constant_values=NAN), gliding(60, 0.001)])
    digest = hashlib.sha256(str(by_travel.shape).encode() + by_travel.tobytes()).digest()
    assert ClipStore.from_clips([Clip(by_travel, KINECT)]).digests[0] == int.from_bytes(digest[:8], "little")


@mended
def test_a_jittering_part_of_a_body_comes_after_whole_ones(kind):
    ghost = 30 * random_clip(1, 40).points
    ghost[:, 14:] = ghost[:, :, 7:] = NAN
    assert mend(np.concatenate([ghost, gliding(40)]), kind).left_out == (0,)


def test_a_gesture_outranks_jitter_but_format_1_keeps_its_order():
    bystander, actor = gliding(60, pace=0) + 3 + 0.02 * random_clip(1, 60).points, gliding(60, pace=0)
    actor[0, :, 5:8, 1] += np.linspace(0, 0.5, 60)[:, None]
    people = np.concatenate([bystander, actor])
    assert [mend(people, kind).left_out for kind in REPAIRS] == [(0,), (0,), (1,)]
    assert mend(people, "gaps", repair_version=1).left_out == (1,)


@pytest.mark.parametrize("scale", [1, 10, 100, 255])
def test_a_stray_confidence_wipes_out_nothing_and_a_poor_one_is_a_gap(scale):
    points = with_confidence(gliding(), 0.8 * scale)
    points[:, 3, 3, 3] = 99 * scale
    points[:, :, 12:, 3] = 0.15 * scale
    expected = with_confidence(mend(gliding()).points, 1)
    expected[:, :, 12:] = NAN
    assert_allclose(mend(points).points, expected, atol=1e-6)


def test_a_clip_that_is_doubtful_throughout_shows_nobody():
    doubtful = with_confidence(gliding(), 0.01)
    with pytest.raises(NobodyError, match="no joint has a confidence of"):
        mend(doubtful)
    with pytest.raises(NobodyError, match="training clips"):
        Preprocessing.for_store(ClipStore.from_clips([Clip(doubtful, KINECT, True)]), np.arange(1))


@pytest.mark.parametrize("frames", [7, 100, 297])
@pytest.mark.parametrize("wait", [0, 1])
def test_padding_by_looping_is_dropped(frames, wait):
    points = padded(random_clip(2, frames, missing=0.1).points, wait, 0, mode="edge")
    points[1] *= 0.1
    looped = padded(padded(points, 0, 300 - frames, mode="wrap"), 2, 3, constant_values=NAN)
    looped[1, 2 + points.shape[1] :] += 1  # as in 2s-AGCN's files, only the first person repeats
    expected = mend(points, slots=2).points
    assert_array_equal(mend(looped, slots=2).points, expected)
    traced = repair(torch.from_numpy(looped)[None], KINECT, Preprocessing(num_person=2))
    assert_allclose(traced.points[0, :, : traced.frames[0]], expected, atol=1e-5)


@pytest.mark.parametrize("frames", [[0, 1, 2, 3, 2, 1, 0], [0, 1, 2, 0, 1, 2, 3]])
def test_a_return_to_the_first_pose_is_no_loop(frames):
    assert mend(gliding()[:, frames]).points.shape[1] == 7


def test_fragments_earn_no_slot_in_training():
    fragment = gliding() + 3
    fragment[:, 2:] = NAN
    store = ClipStore.from_clips([Clip(np.concatenate([gliding(), fragment]), KINECT)] * 5)
    assert Preprocessing.for_store(store, np.arange(5)).num_person == 1


def test_neither_gaps_nor_jumps_decide_who_is_the_main_person():
    actor, bystander = gliding(pace=0.02), gliding(pace=0.002) + 3
    actor[:, 1::2] = NAN
    bystander[:, 7] += 9
    assert mend(np.concatenate([bystander, actor])).left_out == (0,)


def test_someone_who_comes_late_is_absent_until_then():
    late = gliding(pace=0.001)
    late[:, :8] = NAN
    found = mend(np.concatenate([gliding(), late]), slots=2).points
    assert np.isnan(found[1]).all(axis=(1, 2)).tolist() == [True] * 8 + [False] * 12


def test_gaps_leaves_a_clean_clip_alone_and_the_papers_recipes_a_gappy_one():
    clean, gappy = random_clip(1, 12, scored=True).points, random_clip(1, 12, missing=0.3).points
    assert_array_equal(mend(clean, "gaps").points, clean)
    for name in ("paper1", "paper2"):
        assert_array_equal(mend(gappy, RECIPES[name]["repair"]).points, gappy)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    preprocessing=st.builds(
        Preprocessing,
        num_person=st.integers(1, 3),
        dims=st.integers(2, 3),
        scored=st.booleans(),
        repair=st.sampled_from(REPAIRS),
        repair_version=st.integers(1, 2),
    ),
    people=st.integers(1, 4),
    lengths=st.lists(st.integers(1, 25), min_size=1, max_size=3),
    missing=st.sampled_from([0, 0.1, 0.7, 0.97]),
)
def test_a_padded_batch_of_tensors_equals_its_clips_in_numpy(preprocessing, people, lengths, missing):
    kind = {"dims": preprocessing.dims, "scored": preprocessing.scored, "missing": missing}
    clips = [random_clip(people, frames, seed=i, **kind).points for i, frames in enumerate(lengths)]
    batch = np.stack([padded(clip, 2, 25 - clip.shape[1], constant_values=NAN) for clip in clips])
    found = repair(torch.from_numpy(batch), KINECT, preprocessing)
    for i, clip in enumerate(clips):
        expected = repair(clip[None], KINECT, preprocessing)
        frames = expected.points.shape[2]
        assert (found.frames[i], found.people[i]) == (frames, expected.people[0])
        assert_allclose(found.points[i, :, :frames], expected.points[0], atol=1e-5)
        assert found.points[i, :, frames:].isnan().all()


@pytest.mark.parametrize(("corruption", "share"), [("rnd", 0.1), ("cfo", 0.1), ("ni", 0.6)])
def test_a_corruption_hits_the_raw_clip_and_is_then_repaired(corruption, share):
    store, errors = synthetic_clips(train=1, test=0), {}
    for kind in ("full", "off"):
        arguments = store, Preprocessing(32, repair=kind), "bone"
        clean, hit = (Batcher(*arguments, corruption=it)(torch.arange(8)) for it in (None, corruption))
        errors[kind] = (hit - clean).square().mean()
    assert 0 < errors["full"] < share * errors["off"]


def test_a_dataset_repairs_unless_told_not_to():
    points = gliding()
    points[:, 5:15] = NAN
    store = ClipStore.from_clips([Clip(points, KINECT)])
    assert open_dataset(store, frames=3)[0][0][:, 1].all()
    assert not open_dataset(store, frames=3, repair="off")[0][0][:, 1].any()


def _write_clips(folder, clips):
    for i, points in enumerate(clips):
        (folder / "ab"[i % 2]).mkdir(parents=True, exist_ok=True)
        np.save(folder / "ab"[i % 2] / f"{i}.npy", points)
    return folder


def test_a_large_store_is_repaired_once_into_a_mapped_file(tmp_path, monkeypatch):
    monkeypatch.setenv("ASTM_FAST_CACHE", str(tmp_path / "cache"))
    clips = [padded(random_clip(1 + i % 2, 9 + i, missing=0.2, seed=i).points, 0, i) for i in range(6)]
    prepare(_write_clips(tmp_path / "clips", clips), tmp_path / "store")
    preprocessing = Preprocessing(num_person=2)
    expected = repaired(load_clips(tmp_path / "store"), preprocessing)
    assert sorted(expected.frames) == list(range(9, 15))

    monkeypatch.setattr(repaired_store, "MAX_IN_MEMORY", 0)
    first = repaired(load_clips(tmp_path / "store"), preprocessing)
    assert np.isnan(
        repaired(load_clips(tmp_path / "store"), replace(preprocessing, repair="off")).points
    ).any()
    monkeypatch.setattr(repaired_store, "repair", None)
    second = repaired(load_clips(tmp_path / "store"), replace(preprocessing, frames=7))
    for found in (first, second):
        assert isinstance(found.points, np.memmap)
        assert_array_equal(found.points, expected.points)
        assert_array_equal(found.offsets, expected.offsets)

    shutil.rmtree(tmp_path / "store")
    load_clips(tmp_path / "clips")
    assert not list((tmp_path / "cache").glob("repaired-*"))


@pytest.mark.parametrize(
    ("axes", "up"),
    [
        ([0, 1, 2], 1),
        ([0, 2, 1], 2),
    ],
)
def test_up_comes_from_the_data_and_training_turns_about_it(axes, up):
    clips = synthetic_clips(train=1, test=0)
    store = ClipStore.from_clips([replace(clips[6], points=-clips[6].points[..., axes])] * 100)
    turns = Augmentation(shear=0, noise=0, hide_legs=0, hide_joints=0)
    data = open_dataset(store, frames=2, augment=turns)
    assert data.preprocessing.up == up
    x = torch.stack([x for x, _ in data.__getitems__(list(range(100)))])[:, :, 0, :, 0]
    spines = x[..., KINECT.neck[0]] - x[..., KINECT.hip[0]]
    assert (spines[:, up].abs() / spines.norm(dim=1)).acos().mean() < 0.4


@pytest.mark.parametrize("axes", [[1, 0], [1, 0, 2]], ids=["in a picture", "in space"])
def test_bodies_that_lie_along_x_do_not_make_it_the_vertical(axes):
    lying = synthetic_clips(train=1, test=0)[6].points[..., axes]
    assert Preprocessing.for_store(ClipStore.from_clips([Clip(lying, KINECT)]), np.arange(1)).up == 1


@pytest.mark.parametrize("name", ["mine", "kinect20"])
@pytest.mark.parametrize(("stated", "up"), [("x", 0), ("y", 1), (None, 2)])
def test_a_layout_file_that_states_up_is_believed_even_if_it_equals_ours(tmp_path, name, stated, up):
    along_z = synthetic_clips(train=1, test=0)[6].points[..., [0, 2, 1]]
    (file := tmp_path / "layout.json").write_text(json.dumps(KINECT.to_dict() | {"name": name, "up": stated}))
    folder = _write_clips(tmp_path / "clips", [along_z + i for i in range(4)])
    for store in (
        load_clips(folder, layout=file),
        ClipStore.from_clips([Clip(along_z, KINECT)], layout=file),
    ):
        assert Preprocessing.for_store(store, np.arange(1)).up == up
