import json

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from astm_fast.data import list_clips, read_clip
from tests.data.samples import metres, pixels, pose_frames, walkers, write


@pytest.mark.parametrize(
    ("points", "keys", "layout"),
    [
        (pixels(), ("x", "y", "score"), "coco17"),
        (pixels(joints=33)[..., [0, 1, 1, 2]] / 2000, ("x", "y", "z", "visibility"), "mediapipe33"),
    ],
)
@pytest.mark.parametrize("suffix", ["json", "jsonl"])
def test_pose_json(tmp_path, points, keys, layout, suffix):
    frames, expected = pose_frames(points, keys), points.copy()
    frames[0]["keypoints"], frames[3]["keypoints"][2][keys[-1]] = [], 0
    expected[0] = expected[3, 2] = np.nan
    content = frames if suffix == "json" else "\n".join(map(json.dumps, frames))
    clip = read_clip(write(tmp_path / f"a.{suffix}", content))
    assert (clip.layout.name, clip.scored) == (layout, True)
    assert_array_equal(clip.points[0], expected)


def openpose(folder, video, frames):
    for t, poses in enumerate(frames):
        people = [{"person_id": [-1], "pose_keypoints_2d": pose.ravel().tolist()} for pose in poses]
        write(folder / f"{video}_{t:012}_keypoints.json", {"version": 1.3, "people": people})


def test_openpose_people_keep_their_slots(tmp_path):
    people = np.stack([pixels(joints=25, seed=m) + np.float32([3000 * m, 0, 0]) for m in range(3)])
    people[1, 1, :9] = 0
    order = [(0, 1), (1, 0), (), (1,), (2, 1, 0), (0, 2, 1)]
    openpose(tmp_path, "video", [people[list(seen), t] for t, seen in enumerate(order)])
    write(tmp_path / ".DS_Store", "x")
    expected = np.where(people == 0, np.nan, people)
    for t, seen in enumerate(order):
        expected[[m for m in range(3) if m not in seen], t] = np.nan
    clip = read_clip(tmp_path)
    assert clip.layout.name == "body25"
    assert_array_equal(clip.points, expected)


def test_openpose_videos_may_share_a_folder(tmp_path):
    for seed, video in enumerate(["a", "a_b"]):
        openpose(tmp_path, video, pixels(joints=18, seed=seed)[:, None])
    clips = [read_clip(path) for path in sorted(list_clips(tmp_path))]
    assert [clip.layout.name for clip in clips] == ["openpose18"] * 2
    assert_array_equal(clips[1].points[0], pixels(joints=18, seed=1))
    write(tmp_path / "a_000000000002_keypoints.json", '{"people": [')
    with pytest.raises(ValueError, match=r"a_000000000002_keypoints.json: line 1"):
        read_clip(tmp_path / "a")


@pytest.mark.parametrize(("label", "expected"), [("juggling", "juggling"), ("", None)])
def test_kinetics(tmp_path, label, expected):
    points = pixels(joints=18) / np.float32([2000, 2000, 1])
    bodies = [[{"pose": pose[:, :2].ravel().tolist(), "score": pose[:, 2].tolist()}] for pose in points]
    data = [{"frame_index": t + 1, "skeleton": bodies[t] if t != 2 else []} for t in range(1, 6)]
    clip = read_clip(write(tmp_path / "a.json", {"data": data, "label": label, "label_index": 3}))
    points[[0, 2]] = np.nan
    assert (clip.layout.name, clip.scored, clip.label) == ("openpose18", True, expected)
    assert_array_equal(clip.points[0], points)


@pytest.mark.parametrize("label", [7, 7.0, "7"])
def test_nw_ucla_goes_by_its_label(tmp_path, label):
    content = {"file_name": "a08_s01_e00_v01", "skeletons": metres(1).tolist(), "label": label}
    clip = read_clip(write(tmp_path / "a08_s01_e00_v01.json", content))
    assert (clip.layout.name, clip.label) == ("kinect20", "put on")
    assert_array_equal(clip.points[0], metres(1))


def test_smarthome(tmp_path):
    person = {"pose2d": [1] * 26, "pose3d": [*range(1, 14), *range(101, 114), *range(201, 214)]}
    clip = read_clip(write(tmp_path / "Cook.Cut_p03_r00_v02_c03_pose3d.json", {"frames": [[], [person]]}))
    assert (clip.layout.name, clip.label, clip.dims) == ("smarthome15", "Cook.Cut", 3)
    assert np.isnan(clip.points[0, 0]).all()
    joints = dict(zip(clip.layout.joints, clip.points[0, 1], strict=True))
    for name, x in {
        "right_ankle": 1,
        "left_wrist": 8,
        "head": 13,
        "shoulder_centre": 11.5,
        "hip_centre": 5.5,
    }.items():
        assert_allclose(joints[name], [x, x + 100, x + 200])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('[\n{"keypoints": [}', "line 2, column 16: not JSON"),
        ({"name": "settings"}, "not a known JSON form"),
        ([{"keypoints": []}], "nobody"),
        ([*pose_frames(pixels(2)), *pose_frames(pixels(1, 16))], "frame 2: 16 joints .* frame 0 has 17"),
        ([{"keypoints": [{"x": 1}]}], "frame 0: joint 0 has no `y`"),
        ([{"keypoints": [{"x": "left", "y": 2}]}], "frame 0: .*numbers"),
        ([{"keypoints": [{"x": 1, "y": 2, "id": it}]} for it in (0, "nose")], "others name them"),
        ({"people": [{"pose_keypoints_2d": [1, 2, 3, 4]}]}, "4 numbers"),
        ({"data": [{"frame_index": 10**12, "skeleton": []}]}, "frames; the limit"),
        ({"skeletons": [[[1, 2, 3]], [[1, 2]]]}, "equal length"),
        ("[" * 100_000, "damaged"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_files(tmp_path, content, message):
    with pytest.raises(ValueError, match=f"a.json: .*{message}"):
        read_clip(write(tmp_path / "a.json", content))


def test_entries_that_share_a_frame_number_are_people(tmp_path):
    points = walkers()
    points[:, 3] = np.nan
    entries = [
        {"frame": 10 + 2 * t, "keypoints": points[m, t].tolist()} for m in (0, 1) for t in range(12) if t != 3
    ]
    clip = read_clip(write(tmp_path / "a.json", entries))
    assert clip.frame_numbers.tolist() == list(range(10, 34, 2))
    assert_array_equal(clip.points, points)


def test_lists_with_people_outermost_are_refused(tmp_path):
    with pytest.raises(ValueError, match="12 people in 2 frames; in JSON, the outer list holds the frames"):
        read_clip(write(tmp_path / "a.json", walkers().tolist()))


def test_keypoints_as_a_list_for_each_channel(tmp_path):
    frames = [
        [{"keypoints": dict(zip(("x", "y", "visible"), it.T.tolist(), strict=True))}] for it in pixels()
    ]
    clip = read_clip(write(tmp_path / "a.json", frames))
    assert clip.scored
    assert_array_equal(clip.points[0], pixels())
