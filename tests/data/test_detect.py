"""What files leave open is decided once for a data set, kept, and used again."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from astm_fast.data import as_clip, load_clips, prepare, read_clip
from astm_fast.data.synthetic import synthetic_clips
from tests.data.samples import HUMAN36M, metres, pixels, pose_frames, table, wide_csv, write


def data_set(root, make, suffix="npy", count=4):
    for i in range(count):
        write(root / "ab"[i % 2] / f"take{i}.{suffix}", make(i))
    return root


@pytest.fixture(scope="module")
def bodies():
    return [clip.points[0, :10] for clip in synthetic_clips(train=1, test=0) if clip.points.shape[1] >= 10]


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.integers(0, 5), st.sampled_from([2, 3]), st.integers(1, 3), st.booleans(), st.booleans())
def test_people_first_and_channels_first_are_told_apart(
    tmp_path_factory, bodies, seed, dims, people, absent, models_order
):
    points = np.stack([bodies[(seed + m) % len(bodies)][..., :dims] + m for m in range(people)])
    points = np.nan_to_num(points)
    if absent and people > 1:
        points[-1] = 0
    given = points.transpose(3, 1, 2, 0) if models_order else points
    try:
        clip = read_clip(write(tmp_path_factory.mktemp("axes") / "a.npy", given), scored=False)
    except ValueError as error:
        assert "could be (people, frames" in str(error) and not absent
    else:
        assert_array_equal(np.nan_to_num(clip.points), points)


def test_in_memory_people_come_first():
    points = np.stack([metres(seed=seed)[..., :2] for seed in range(3)])
    assert_array_equal(as_clip(points).points, points)


def test_one_clip_settles_the_axes_of_all(tmp_path):
    clips = [np.stack([metres(seed=i), metres(seed=9 + i) * (i > 0)]) for i in range(4)]
    store = load_clips(data_set(tmp_path, lambda i: clips[i].transpose(3, 1, 2, 0)))
    assert (store.dims, store.people.tolist()) == (3, [1, 2, 2, 2])
    with pytest.raises(ValueError, match="could be"):
        read_clip(tmp_path / "b/take1.npy")
    assert_array_equal(read_clip(tmp_path / "b/take1.npy", reading=store.origin["reading"]).points, clips[1])


def test_a_clip_whose_depth_looks_like_a_confidence_follows_its_data_set(tmp_path):
    doubtful = pixels() / np.float32([2000, 2000, 1])
    store = load_clips(data_set(tmp_path, lambda i: doubtful - np.float32([0, 0, i])))
    assert read_clip(tmp_path / "a/take0.npy").scored
    assert not store.scored
    assert not as_clip(doubtful, reading=store.origin["reading"]).scored
    assert as_clip(pixels(), reading=store.origin["reading"]).scored


def test_the_users_word_holds_in_prediction_too(tmp_path):
    store = load_clips(data_set(tmp_path, lambda i: pixels(seed=i)), scored=False)
    assert as_clip(pixels(), reading=store.origin["reading"]).dims == 3


def test_a_doubt_about_a_data_set_is_raised_once(tmp_path):
    with pytest.raises(ValueError, match=r"data: its third channel could be z or a confidence"):
        load_clips(data_set(tmp_path / "data", lambda i: pixels(seed=i) + np.float32([0, 0, 2.5])))


@pytest.mark.parametrize("frames", [1, 20])
def test_depth_that_was_scaled_like_x_and_y_is_no_confidence(frames):
    points = np.random.default_rng(0).random((frames, 33, 3)) ** [1, 1, 0.2]
    points = (points - points.min(1, keepdims=True)) / np.ptp(points, axis=1, keepdims=True)
    assert np.median(points[..., 2]) > 0.6 and not as_clip(points).scored
    assert as_clip(points * [0.9, 0.9, 1]).scored


def test_metres_beside_pixels_could_be_a_score():
    with pytest.raises(ValueError, match="z or a confidence"):
        as_clip(pixels() + np.float32([0, 0, 2.5]))


@pytest.mark.parametrize("scored", [None, False])
def test_hands_without_a_visibility_are_kept(tmp_path, scored):
    points = np.random.default_rng(0).uniform(0.2, 0.8, (6, 75, 4))
    points[:, 33:, 3] = 0
    store = load_clips(data_set(tmp_path, lambda i: points + i / 100 * (points > 0)), scored=scored)
    assert (store.dims, store.scored) == (3, scored is None)
    assert np.isfinite(store.points).all()


@pytest.mark.parametrize("noise", [0, 4, 10])
def test_human36m_is_never_taken_for_coco(noise):
    points = 2.0 * HUMAN36M + 300 + np.random.default_rng(0).normal(0, noise, (40, 17, 2))
    assert as_clip(points).layout is None


def test_a_body_with_21_joints_is_no_hand(bodies):
    assert as_clip(bodies[0][:, [*range(20), 19]]).layout is None


def test_parts_in_another_order_get_no_layout():
    random = np.random.default_rng(0)
    body = random.uniform(0.1, 0.9, (5, 33, 3))
    body[:, 15, :2], body[:, 16, :2] = 0.8, 0.2
    left, right = (body[:, [wrist]] + random.normal(0, 0.01, (5, 21, 3)) for wrist in (15, 16))

    def layout(*parts):
        return as_clip(np.concatenate(parts, axis=1).reshape(5, -1), scored=False).layout

    assert layout(body, left, right).name == "holistic75"
    assert layout(left, right, body) is layout(body, right, left) is None


@pytest.mark.parametrize("hands", [0, 2])
def test_a_face_mesh_before_the_body_gets_no_layout(hands):
    random = np.random.default_rng(0)
    body = random.uniform(0.1, 0.9, (5, 33, 3))
    face = body[:, :1] + random.normal(0, 0.02, (5, 468, 3))
    rest = [body[:, [wrist]] + random.normal(0, 0.01, (5, 21, 3)) for wrist in (15, 16)][:hands]
    assert as_clip(np.concatenate([body, face, *rest], axis=1), scored=False).layout is not None
    assert as_clip(np.concatenate([face, body, *rest], axis=1), scored=False).layout is None


def test_flat_rows_must_hold_joint_after_joint():
    assert_array_equal(as_clip(pixels().reshape(6, -1)).points[0], pixels())
    with pytest.raises(ValueError, match="every x, then every y"):
        as_clip(pixels().swapaxes(1, 2).reshape(6, -1))
    with pytest.raises(ValueError, match="first column holds whole numbers"):
        as_clip(np.c_[np.arange(6), np.ones(6), pixels()[..., :2].reshape(6, -1)])


def test_joint_numbers_count_alike_in_every_file(tmp_path):
    def lacking(i):
        frames = pose_frames(pixels(seed=i))
        for frame in frames:
            frame["keypoints"] = [it | {"id": j} for j, it in enumerate(frame["keypoints"])][i : 17 - i]
        return frames

    store = load_clips(data_set(tmp_path, lacking, "json"))
    assert store.layout.name == "coco17"
    assert_array_equal(store[store.ids.index("b/take1")].points[0, :, 1:16], pixels(seed=1)[:, 1:16])


def test_named_joints_get_a_tree_and_prediction_finds_it(tmp_path):
    names = ["snout", "withers", "rump", "tail"]
    chain = np.float32([[100, 100, 1], [120, 110, 1], [160, 110, 1], [190, 100, 1]])
    store = load_clips(data_set(tmp_path, lambda i: wide_csv(chain + pixels(6, 4, i) / 999, names), "csv"))
    bones = {frozenset(pair) for pair in enumerate(store.layout.parents) if len(set(pair)) > 1}
    assert bones == {frozenset((joint, joint + 1)) for joint in range(3)}
    assert read_clip(tmp_path / "a/take0.csv", reading=store.origin["reading"]).layout == store.layout


def test_a_face_mesh_is_left_out_unless_it_is_asked_for(tmp_path):
    data = data_set(tmp_path / "data", lambda i: np.random.default_rng(i).uniform(0.1, 0.9, (3, 1662)))
    store = prepare(data, tmp_path / "store")
    assert (store.layout.name, store.origin["reading"]["left_out"][:4]) == ("holistic75", "face")
    assert load_clips(data, joints="hands").layout.name == "hands42"
    whole = load_clips(data, joints="all")
    assert load_clips(data, default_layout=whole.layout).layout.name == "holistic543"
    with pytest.raises(ValueError, match="prepare it again with --joints hands"):
        load_clips(tmp_path / "store", joints="hands")
    with pytest.raises(ValueError, match="did you mean 'hands'"):
        load_clips(data, joints="hand")


def test_folders_of_frames_are_clips_and_single_frames_are_not(tmp_path):
    for i in range(4):
        for t, pose in enumerate(pixels(11, seed=i)):
            write(tmp_path / "frames" / "ab"[i % 2] / str(i) / f"{t}.npy", pose)
    store = load_clips(tmp_path / "frames")
    assert (store.classes, store.frames.tolist()) == (["a", "b"], [11] * 4)
    assert_array_equal(store[0].points[0], pixels(11))
    with pytest.raises(ValueError, match=r"0.npy: it holds a single frame"):
        as_clip(tmp_path / "frames/a/0/0.npy")
    with pytest.raises(ValueError, match="one frame each"):
        load_clips(data_set(tmp_path / "stills", lambda i: pixels(1, seed=i)))


def test_text_files_are_clips_only_if_they_hold_numbers(tmp_path):
    data = data_set(tmp_path, lambda i: table(range(51), pixels(seed=i).reshape(6, -1)), "txt")
    write(data / "a/README.txt", "Recorded on 3 May")
    assert len(load_clips(data)) == 4


@pytest.mark.parametrize(
    "pair",
    [("Train_Set", "Test_Set"), ("train_data", "eval_data"), ("train", "holdout"), ("train80", "test20")],
)
def test_splits_with_unlike_names_are_no_classes(tmp_path, pair):
    for seed, split in enumerate(pair):
        data_set(tmp_path / split, lambda i, seed=seed: metres(seed=10 * seed + i))
    store = load_clips(tmp_path)
    assert store.classes == ["a", "b"]
    assert {store.ids[i].split("/")[0] for i in store.splits["test"]} == {pair[1]}


def test_folders_that_could_be_splits_or_classes_are_refused(tmp_path):
    for split in ("train_data", "other_data"):
        data_set(tmp_path / split, lambda i: metres(seed=i))
    with pytest.raises(ValueError, match="could be splits or classes"):
        load_clips(tmp_path)
