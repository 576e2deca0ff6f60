"""Any people, written as each estimator writes them, come back as they were."""

import json
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from astm_fast.data import Clip, as_clip, list_clips, read_clip, save_clip
from astm_fast.data.clip import HOW_TO_CONVERT
from astm_fast.layouts import LAYOUTS
from tests.data.samples import COCO, pixels, table, walkers, write

quick = settings(derandomize=True, max_examples=12, deadline=None)


def scene(people, frames, seed):
    """People (M, T, 17, 3) far apart, of whom some are out of view in the middle frames."""
    random = np.random.default_rng(seed)
    points = pixels(people, seed=seed)[:, None] + np.float32([[[t, t, 0]] for t in range(frames)])
    points[..., 1] += 1000 * np.float32(
        [0, 0, 0, 0, 0, 1, 1, 2, 2, 3, 3, 3, 3, 5, 5, 7, 7]
    )  # from head to foot
    points[..., 0] += 20000 * np.arange(people)[:, None, None]
    points[:, 4:-1][random.random((people, frames - 5)) < 0.3] = np.nan
    return points


def by_frame(points):
    """Each frame's (id, pose) pairs, in an order that changes."""
    for t in range(points.shape[1]):
        seen = [(m + 1, pose) for m, pose in enumerate(points[:, t]) if not np.isnan(pose).all()]
        yield seen[:: -1 if t % 2 else 1]


def alphapose(folder, points):
    entries = [
        {"image_id": f"{t}.jpg", "category_id": 1, "keypoints": pose.ravel().tolist(), "idx": [0.0]}
        for t, people in enumerate(by_frame(points))
        for _, pose in people
    ]
    return write(folder / "a.json", sorted(entries, key=lambda it: it["image_id"]))


def alphapose_cmu(folder, points):
    frames = {
        f"{t}.jpg": {"version": "AlphaPose", "bodies": [{"joints": it.ravel().tolist()} for _, it in people]}
        for t, people in enumerate(by_frame(points))
    }
    return write(folder / "a.json", frames)


def mmpose_demo(folder, points):
    def instance(pose):
        return {"keypoints": pose[:, :2].tolist(), "keypoint_scores": pose[:, 2].tolist(), "bbox": [[0] * 4]}

    frames = [
        {"frame_id": t + 1, "instances": [instance(pose) for _, pose in people]}
        for t, people in enumerate(by_frame(points))
    ]
    meta = {"dataset_name": "coco", "keypoint_id2name": dict(enumerate(COCO))}
    return write(folder / "a.json", {"meta_info": meta, "instance_info": frames})


def ultralytics_json(folder, points):
    for t, people in enumerate(by_frame(points)):
        channels = [(i, dict(zip(("x", "y", "visible"), it.T.tolist(), strict=True))) for i, it in people]
        write(folder / f"frame_{t}.json", [{"box": {}, "track_id": i, "keypoints": it} for i, it in channels])
    return folder


def ultralytics_txt(folder, points):
    for t, people in enumerate(by_frame(points), 1):
        lines = [" ".join(map(str, [0, 0.5, 0.5, 0.2, 0.2, *pose.ravel(), 0.9, i])) for i, pose in people]
        if lines:
            write(folder / f"take_2_{t}.txt", "\n".join(lines))
    return folder


def openpose_images(folder, points):
    for t, people in enumerate(by_frame(points)):
        listed = [{"person_id": [-1], "pose_keypoints_2d": pose.ravel().tolist()} for _, pose in people]
        write(folder / f"img{5 * t}_keypoints.json", {"version": 1.3, "people": listed})
    return folder


def posenet(folder, points):
    def joints(pose):
        named = zip(COCO, pose.tolist(), strict=True)
        return [{"part": name, "score": c, "position": {"x": x, "y": y}} for name, (x, y, c) in named]

    frames = [[{"score": 0.9, "keypoints": joints(it)} for _, it in people] for people in by_frame(points)]
    return write(folder / "a.json", frames)


def deeplabcut(folder, points):
    columns = [
        ("net", f"m{m}", j, c) for m in range(len(points)) for j in COCO for c in ("x", "y", "likelihood")
    ]
    levels = zip(("scorer", "individuals", "bodyparts", "coords"), *columns, strict=True)
    rows = [[t, *poses.ravel()] for t, poses in enumerate(points.swapaxes(0, 1))]
    return write(folder / "a.csv", table(next(levels), [*levels, *rows]).replace("nan", ""))


SLEAP = ["track", "frame_idx", "instance.score", *(f"{j}.{c}" for j in COCO for c in ("x", "y", "score"))]


def sleap_rows(points):
    return [
        [f"t{i}", t, 1, *it.ravel().tolist()] for t, seen in enumerate(by_frame(points)) for i, it in seen
    ]


def sleap(folder, points):
    return write(folder / "a.csv", table(SLEAP, sleap_rows(points)))


def pandas_records(folder, points):
    return write(folder / "a.json", [dict(zip(SLEAP, row, strict=True)) for row in sleap_rows(points)])


@pytest.mark.parametrize(
    "writer",
    [
        *(alphapose, alphapose_cmu, mmpose_demo, ultralytics_json, ultralytics_txt, openpose_images),
        *(posenet, deeplabcut, sleap, pandas_records),
    ],
)
@quick
@given(st.integers(1, 3), st.integers(5, 14), st.integers(0, 99))
def test_people_come_back(tmp_path_factory, writer, people, frames, seed):
    points = scene(people, frames, seed)
    path = writer(tmp_path_factory.mktemp("clip"), points)
    clip = read_clip(path)
    assert (clip.layout.name, clip.scored) == ("coco17", True)
    assert_array_equal(clip.points[np.argsort(clip.points[:, 0, 0, 0])], points)
    assert list_clips(path if path.is_dir() else path.parent) == [path]


@pytest.mark.parametrize(
    ("key", "kind"),
    [
        *(("frame", kind) for kind in (int, float, str)),
        *(("Frame", int), ("frame_num", int), ("frameIndex", int), ("stimulus_frame", int)),
        *(("timestamp", float), ("elapsed_ms", int), ("image_id", str)),
    ],
)
@pytest.mark.parametrize("person", ["track_id", "player_id", "id", "unrelated"])
def test_rows_of_one_frame_are_people_however_the_keys_are_spelt(tmp_path, key, kind, person):
    points = walkers()
    rows = [(kind(t), m, points[m, t]) for t in range(12) for m in (0, 1)]
    lines = [json.dumps({key: t, person: m, "keypoints": pose.tolist()}) for t, m, pose in rows]
    header = [key, person, *(f"{axis}{joint}" for joint in range(17) for axis in "xy")]
    text = table(header, ([t, m, *pose.ravel()] for t, m, pose in rows))
    for path in (write(tmp_path / "a.jsonl", "\n".join(lines)), write(tmp_path / "a.csv", text)):
        assert_array_equal(read_clip(path).points, points)


def test_people_who_take_turns_are_not_read_as_one(tmp_path):
    entries = [{"bild": t, "keypoints": pose.tolist()} for t in range(12) for pose in walkers()[:, t]]
    with pytest.raises(ValueError, match="take turns among 2 people"):
        read_clip(write(tmp_path / "a.json", entries))


def test_ids_keep_people_apart_who_pass_each_other(tmp_path):
    pose, xs = pixels(1)[0, :, :2], np.float32(range(0, 400, 20))
    points = np.stack([pose + np.stack([it, 0 * it + m], 1)[:, None] for m, it in enumerate([xs, xs[::-1]])])
    frames = [
        {"id": t, "people": [{"id": 7 + m, "keypoints": it.tolist()} for m, it in enumerate(points[:, t])]}
        for t in range(20)
    ]
    clip = read_clip(write(tmp_path / "a.json", frames))
    assert_array_equal(clip.points, points)
    assert clip.person_ids.tolist() == [["7"] * 20, ["8"] * 20]


HEADER = [f"{axis}{joint}" for joint in range(17) for axis in "xy"]
WALK = walkers()[0]


def test_images_are_in_the_order_of_their_numbers(tmp_path):
    rows = sorted([f"frame_{t}.jpg", *pose.ravel()] for t, pose in enumerate(WALK))
    assert_array_equal(read_clip(write(tmp_path / "a.csv", table(["frame", *HEADER], rows))).points[0], WALK)


def test_a_constant_frame_count_numbers_nothing(tmp_path):
    rows = [[t / 25, 12, *pose.ravel()] for t, pose in enumerate(WALK)]
    clip = read_clip(write(tmp_path / "a.csv", table(["time", "frame_count", *HEADER], rows)))
    assert (clip.points.shape[:2], clip.fps, clip.frame_numbers) == ((1, 12), 25, None)


def test_a_comma_that_could_mark_thousands_is_refused_with_semicolons_too(tmp_path):
    with pytest.raises(ValueError, match="decimals or thousands"):
        read_clip(write(tmp_path / "a.csv", "x1;y1;x2;y2\n1,457;907;1,457;907\n"))


@pytest.mark.parametrize(
    "numbers",
    [np.arange(0, 60, 5).clip(1), (np.arange(12) * 10 / 3).round().astype(int)],
    ids=["1 5", "0 3 7"],
)
def test_frames_keep_their_numbers(tmp_path, numbers):
    rows = [[number, *pose.ravel()] for number, pose in zip(numbers, WALK, strict=True)]
    clip = read_clip(write(tmp_path / "a.csv", table(["frame", *HEADER], rows)))
    assert_array_equal(clip.points[0, clip.frame_index(numbers)], WALK)
    assert_array_equal(clip.frame_number(clip.frame_index(numbers)), numbers)


@pytest.mark.parametrize(
    ("key", "stamp", "start"),
    [
        ("time", lambda s: 2 + s, 2),
        ("timestamp", lambda s: round(1000 * s), 0),
        ("Time (ms)", lambda s: round(1000 * s), 0),
        ("timestamp", lambda s: 10**15 + round(10**7 * s), 0),
        ("timestamp", lambda s: f"2024-05-01T10:00:{s:06.3f}", 0),
    ],
)
def test_times_are_in_seconds(tmp_path, key, stamp, start):
    rows = [[stamp(t / 20), *pose.ravel()] for t, pose in enumerate(WALK) if t != 6]
    clip = read_clip(write(tmp_path / "a.csv", table([key, *HEADER], rows)))
    assert clip.fps == pytest.approx(20, abs=0.01)
    assert_allclose(clip.times, start + np.arange(12) / 20, atol=1e-4)


def test_a_stated_rate_counts_the_videos_frames(tmp_path):
    frames = [{"frame": 30 + 3 * t, "keypoints": pose.tolist()} for t, pose in enumerate(WALK)]
    path = write(tmp_path / "a.json", {"metadata": {"fps": 30}, "frames": frames})
    assert (read_clip(path).fps, read_clip(path).seconds(0), read_clip(path, fps=60).fps) == (10, 1, 20)


def test_numbered_columns_are_those_joints(tmp_path):
    numbers, points = [0, *range(11, 25), 31, 32], pixels()[..., :2]
    text = table([f"{axis}{j}" for j in numbers for axis in "xy"], points.reshape(6, -1))
    clip = read_clip(write(tmp_path / "a.csv", text))
    assert clip.layout.name == "mediapipe33"
    assert_array_equal(clip.points[0][:, numbers], points)


def test_a_second_set_of_coordinates_is_no_set_of_joints(tmp_path):
    points = pixels()
    rows = [[t, j, *joint[:2], -1.5, -2.5, joint[2]] for t in range(6) for j, joint in enumerate(points[t])]
    long = table(["frame", "landmark_id", "x", "y", "world_x", "world_y", "visibility"], rows)
    assert_array_equal(read_clip(write(tmp_path / "a.csv", long)).points[0], points)


PARTS = {"pose": slice(33), "left_hand": slice(33, 54), "right_hand": slice(54, 75)}


def holistic():
    """(T, 75, 4), where the hands have a confidence of 1, and one is lost for a while."""
    points = np.random.default_rng(0).uniform(0.1, 0.9, (4, 75, 4)).round(3).astype(np.float32)
    points[:, 33:, 3], points[1:3, 33:54] = 1, np.nan
    return points


def holistic_json(points):
    def landmarks(part, joints):
        keys = ["x", "y", "z", "visibility"][: 4 if part == "pose" else 3]
        return (
            None if np.isnan(joints).all() else [dict(zip(keys, it, strict=False)) for it in joints.tolist()]
        )

    return [{f"{it}_landmarks": landmarks(it, pose[own]) for it, own in PARTS.items()} for pose in points]


def holistic_wide(points):
    columns = {
        f"{part}_{channel}{j}": joint[c]
        for part, own in reversed(PARTS.items())
        for j, joint in enumerate(points[:, own].transpose(1, 2, 0))
        for c, channel in enumerate("xyzv" if part == "pose" else "xyz")
    }
    return table(columns, zip(*columns.values(), strict=True))


def holistic_long(points):
    rows = [
        [t, part, j, *joint[:3], joint[3] if part == "pose" else 0]
        for t, pose in enumerate(points)
        for part, own in PARTS.items()
        for j, joint in enumerate(pose[own])
    ]
    return table(["frame", "type", "landmark_index", "x", "y", "z", "visibility"], rows)


@pytest.mark.parametrize(
    ("name", "writer"), [("a.json", holistic_json), ("a.csv", holistic_wide), ("a.csv", holistic_long)]
)
def test_holistic_parts_take_their_places(tmp_path, name, writer):
    clip = read_clip(write(tmp_path / name, writer(holistic())))
    assert clip.layout.name == "holistic75"
    assert_array_equal(clip.points[0], holistic())


@pytest.mark.parametrize("form", ["tasks", "objects"])
def test_hands_go_by_their_handedness(tmp_path, form):
    points, frames = holistic()[:, 33:, :3], []
    for pose in points:
        hands = {"Right": pose[21:], "Left": pose[:21]}
        hands = {side: hand.tolist() for side, hand in hands.items() if not np.isnan(hand).all()}
        sides = [[{"category_name": side, "display_name": side}] for side in hands]
        listed = {"hands": [{"label": side, "landmarks": hand} for side, hand in hands.items()]}
        frames.append(
            {"hand_landmarks": [*hands.values()], "handedness": sides} if form == "tasks" else listed
        )
    clip = read_clip(write(tmp_path / "a.json", frames))
    assert clip.layout.name == "hands42"
    assert_array_equal(clip.points[0], points)


def test_openpose_with_face_and_hands(tmp_path):
    points = pixels(3, 137)
    keys = [f"{part}_keypoints_2d" for part in ("pose", "face", "hand_left", "hand_right")]
    for t, pose in enumerate(points):
        person = {
            key: it.ravel().tolist() for key, it in zip(keys, np.split(pose, [25, 95, 116]), strict=True)
        }
        write(tmp_path / f"a_{t:012}_keypoints.json", {"people": [person]})
    clip = read_clip(tmp_path)
    assert clip.layout.name == "openpose137"
    assert_array_equal(clip.points[0], points)


def test_a_saved_clip_keeps_everything(tmp_path):
    facts = {
        "frame_numbers": np.array([3, 4, 4, *range(6, 15)]),
        "times": 1 + np.arange(12) / 10,
        "person_ids": np.array([["7"] * 12, ["b"] * 11 + [""]], object),
        "frame_labels": np.array([["挥手"] * 12, [""] * 12], object),
    }
    own = {"label": "a", "fps": 10, "picture": (640, 480), "estimator": "mine"}
    points = np.concatenate([walkers(), np.full((2, 12, 17, 1), 0.9, np.float32)], axis=-1)
    save_clip(tmp_path / "a.npz", Clip(points, LAYOUTS["coco17"], scored=False, **facts, **own))
    clip = read_clip(tmp_path / "a.npz")
    assert (clip.layout.name, clip.dims, {key: getattr(clip, key) for key in own}) == ("coco17", 3, own)
    for key, values in (facts | {"points": points}).items():
        assert_array_equal(getattr(clip, key), values)


def test_a_pause_in_a_saved_clip_is_empty_frames(tmp_path):
    times = np.delete(np.arange(14), [5, 6]) / 10
    save_clip(tmp_path / "a.npz", Clip(walkers(), times=times, frame_numbers=np.arange(12)))
    clip = read_clip(tmp_path / "a.npz")
    assert clip.fps == pytest.approx(10)
    assert_array_equal(clip.points[:, clip.frame_index(np.arange(12))], walkers())
    assert np.isnan(clip.points[:, 5:7]).all()


def test_the_three_lines_make_a_clip(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = "\n".join(re.findall("(?m)^    (.*)", HOW_TO_CONVERT))
    exec(code, {"points": pixels()})
    assert_array_equal(as_clip("clip.npz").points[0], pixels())


def test_a_table_past_the_limit_is_refused_before_it_is_parsed(tmp_path, monkeypatch):
    monkeypatch.setattr("astm_fast.data.readers.csv_table.MAX_FRAMES", 11)
    rows = [[t, *["1 a"] * 34] for t in range(12)]
    with pytest.raises(ValueError, match="claims 12 frames; the limit is 11"):
        read_clip(write(tmp_path / "a.csv", table(["frame", *HEADER], rows)))


def test_clips_that_follow_each_other_in_a_table_are_no_crowd(tmp_path):
    rows = [[m, t, *pose.ravel()] for m, person in enumerate(walkers()) for t, pose in enumerate(person)]
    with pytest.raises(ValueError, match="line 14: repeats the frame of line 2"):
        read_clip(write(tmp_path / "a.csv", table(["id", "frame", *HEADER], rows)))
    clip = read_clip(write(tmp_path / "a.csv", table(["person", "frame", *HEADER], rows)))
    assert_array_equal(clip.points, walkers())


def test_frames_may_lie_under_any_key(tmp_path):
    frames, expected = WALK.tolist(), WALK.copy()
    frames[3], expected[3] = None, np.nan
    assert_array_equal(read_clip(write(tmp_path / "a.json", {"keypoints": frames})).points[0], expected)
    people = {"keypoints": walkers()[:, 0].tolist()}
    assert_array_equal(read_clip(write(tmp_path / "a.json", people)).points, walkers()[:, :1])


def test_named_landmarks_of_a_part_may_come_in_any_order(tmp_path):
    points, names = holistic()[:1, :, :3], LAYOUTS["mediapipe33"].joints
    frame = {
        "pose": dict(zip(names, points[0, :33].tolist(), strict=True)),
        "left_hand": points[0, 33:54].tolist(),
    }
    clip = read_clip(write(tmp_path / "a.json", json.dumps([frame], sort_keys=True)))
    assert_array_equal(clip.points[0, :, :54], points[:, :54])


def test_a_footer_is_no_frame(tmp_path):
    text = table(["time", *HEADER], ([t, *pose.ravel()] for t, pose in enumerate(WALK))) + "End of export\n"
    assert_array_equal(read_clip(write(tmp_path / "a.csv", text)).points[0], WALK)
