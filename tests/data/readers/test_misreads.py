"""Forms that public projects' files have, and that are easily taken for something else."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from astm_fast.data import as_clip, load_clips, read_clip
from astm_fast.data.synthetic import synthetic_clips
from astm_fast.layouts import LAYOUTS
from tests.data.samples import COCO, long_csv, pixels, pose_frames, table, walkers, wide_csv, write

WALK = walkers()
XY = [f"{joint}_{axis}" for joint in COCO for axis in "xy"]


def turned(body, degrees):
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    return body @ np.float32([[cos, sin], [-sin, cos]])


@pytest.mark.parametrize("degrees", [0, 30, 135])
def test_two_people_in_2d_are_read_in_either_order_when_one_leans(tmp_path, degrees):
    first, second = (clip.points[0, :8, :, :2] for clip in list(synthetic_clips(train=1, test=0))[:2])
    points = np.nan_to_num(np.stack([first, turned(second, degrees)])) + 5
    for given in (points, points.transpose(3, 1, 2, 0)):
        assert_array_equal(read_clip(write(tmp_path / "a.npy", given)).points, points)


def test_two_people_who_fit_both_orders_are_refused(tmp_path):
    along = np.random.default_rng(0).uniform(1, 2, (6, 17))
    points = along[None, ..., None] + np.float32([[0, 1], [2, 4]])[:, None, None]
    with pytest.raises(ValueError, match=r"\(2, 6, 17, 2\) could be"):
        read_clip(write(tmp_path / "a.npy", points))


def people_csv(path, order):
    rows = [
        [t, rank, *WALK[person, t].ravel()]
        for t, people in enumerate(order)
        for rank, person in people.items()
    ]
    return write(path, table(["frame_id", "person_id", *XY], rows))


@pytest.mark.parametrize("first", [0, 1])
def test_ids_that_only_count_a_frames_people_do_not_swap_them(tmp_path, first):
    order = [dict(enumerate((1, 0) if t % 3 == 2 else (0, 1), first)) for t in range(12)]
    clip = read_clip(people_csv(tmp_path / "a.csv", order))
    assert_allclose(clip.points, WALK)
    assert clip.person_ids is None


def test_ids_that_stay_with_their_people_are_kept(tmp_path):
    clip = read_clip(people_csv(tmp_path / "a.csv", [{0: 0, 1: 1}] * 12))
    assert_allclose(clip.person("1").points[0], WALK[1])


def test_people_may_share_a_row(tmp_path):
    header = [f"inst{person}.{joint}.{axis}" for person in (0, 1) for joint in COCO for axis in "xy"]
    points = WALK.copy()
    points[1, 3:5] = np.nan
    rows = [[t + 7, "video.mp4", *points[:, t].ravel()] for t in range(12)]
    clip = read_clip(write(tmp_path / "a.csv", table(["frame_idx", "video_path", *header], rows)))
    assert_allclose(clip.points, points)
    assert (clip.layout.name, clip.frame_number(0)) == ("coco17", 7)


@pytest.mark.parametrize("joint", ["landmark", "landmark_name"])
def test_an_id_beside_a_joints_name_is_the_joints_or_the_persons_as_its_values_show(tmp_path, joint):
    def read(people, id_of):
        rows = [[t, id_of(m, j), COCO[j], *WALK[m, t, j]] for t, m, j in np.ndindex(12, people, 17)]
        return read_clip(write(tmp_path / "a.csv", table(["iter", "id", joint, "x", "y"], rows))).points

    assert_allclose(read(1, lambda m, j: j), WALK[:1])
    assert_allclose(read(2, lambda m, j: m + 5), WALK)


@pytest.mark.parametrize("labels", [range(17), range(1, 18), [name.upper() for name in COCO]])
def test_a_joint_may_start_with_its_number_or_its_name(tmp_path, labels):
    frames = [[[label, *it] for label, it in zip(labels, pose, strict=True)] for pose in WALK[0].tolist()]
    assert_allclose(read_clip(write(tmp_path / "a.json", frames)).points, WALK[:1])


def test_an_array_whose_first_channel_counts_the_joints_is_refused(tmp_path):
    points = np.insert(WALK[0], 0, np.arange(17), axis=-1)
    points[3] = 0
    with pytest.raises(ValueError, match="first channel counts the joints"):
        read_clip(write(tmp_path / "a.npy", points))


def test_bones_beside_the_joints_are_no_joints(tmp_path):
    def ml5(pose):
        joints = [{"part": it, "position": {"x": x, "y": y}} for it, (x, y) in zip(COCO, pose, strict=True)]
        return [{"pose": {"score": 0.5, "keypoints": joints}, "skeleton": [joints[5:7], joints[11:13]]}]

    def with_edges(pose):
        return {"skeleton": [[5, 6], [11, 12], [5, 11]], "keypoints": pose}

    for form in (ml5, with_edges):
        frames = list(map(form, WALK[0].tolist()))
        assert_allclose(read_clip(write(tmp_path / "a.json", frames)).points, WALK[:1])


POSETRACK = ["nose", "head_bottom", "head_top", *COCO[3:]]


@pytest.mark.parametrize(("names", "layout"), [(COCO, "coco17"), (POSETRACK, "derived17")])
def test_cocos_categories_name_the_joints(tmp_path, names, layout):
    poses = [{"image_id": t, "keypoints": it.ravel().tolist()} for t, it in enumerate(pixels())]
    write(tmp_path / "walk/a.json", {"categories": [{"id": 1, "keypoints": names}], "annotations": poses})
    store = load_clips(tmp_path)
    assert (store.layout.name, store.layout.joints) == (layout, tuple(names))
    assert_allclose(store[0].points[0], pixels())


def test_an_animal_with_a_nose_and_17_joints_is_no_person_but_short_names_are(tmp_path):
    animal = [*COCO[:5], "neck", "back", *(f"tail_{it}" for it in "abcdefghij")]
    assert read_clip(write(tmp_path / "a.csv", wide_csv(pixels(), animal))).layout is None
    short = ["nose", *(name[0] + name.split("_")[1][:3] for name in COCO[1:])]
    assert read_clip(write(tmp_path / "a.csv", wide_csv(pixels(), short))).layout == LAYOUTS["coco17"]


def test_deeplabcuts_training_pictures_are_no_clip(tmp_path):
    header = "scorer,,,me,me,me,me\nbodyparts,,,snout,snout,tail,tail\ncoords,,,x,y,x,y\n"
    rows = "".join(f"labeled-data,day1,img{n:05}.png,1,2,3,4\n" for n in (144, 838, 2172))
    with pytest.raises(ValueError, match="labelled to train DeepLabCut"):
        read_clip(write(tmp_path / "CollectedData_me.csv", header + rows))


def test_a_list_in_a_cell_is_named_as_the_cause(tmp_path):
    rows = [[f'"{joint}"' for joint in pose] for pose in WALK[0].tolist()]
    with pytest.raises(ValueError, match=r"line 2: 0 is '\[.*each number needs a column of its own"):
        read_clip(write(tmp_path / "a.csv", table(range(17), rows)))


@pytest.mark.parametrize("scored", [False, True])
def test_human36m_with_z_up_is_not_taken_for_coco(tmp_path, scored):
    """As MMPose's lifters write it. Seen from above, the legs are short and the hips askew."""
    legs = [(0, 0, 0.9), (-0.14, 0.05, 0.9), (-0.15, 0.1, 0.45), (-0.15, 0.1, 0)]
    legs += [(0.14, 0.05, 0.9), (0.15, 0.1, 0.45), (0.15, 0.1, 0)]
    pose = [*legs, *((0.05 * joint - 0.2, -0.1, 1.4) for joint in range(10))]
    person = {"keypoints": pose} | ({"keypoint_scores": [1.0] * 17} if scored else {})
    clip = read_clip(write(tmp_path / "a.json", [{"frame_id": t, "instances": [person]} for t in range(4)]))
    assert (clip.layout, clip.dims) == (None, 3)


def test_rows_without_a_header_may_be_quoted_and_start_with_a_gap(tmp_path):
    points = WALK[:1].copy()
    points[0, 0, 2] = np.nan
    rows = (",".join(f'"{it}"' for it in pose.ravel()).replace("nan", "") for pose in points[0])
    assert_allclose(read_clip(write(tmp_path / "a.csv", "\n".join(rows))).points, points)


@pytest.mark.parametrize(
    "other", ["{}_rot{}", "{}_rot_{}", "{}_r{}", "{}_v{}", "{}Angle{}", "{}_euler_{}", "vel_{}_{}"]
)
def test_rotations_and_velocities_are_no_joints(tmp_path, other):
    header = [
        *XY,
        *(other.format(joint, f"_{axis}" if "A" in other else axis) for joint in COCO for axis in "xy"),
    ]
    rows = [[*pose.ravel(), *np.arange(1, 35)] for pose in WALK[0]]
    assert_array_equal(read_clip(write(tmp_path / "a.csv", table(header, rows))).points, WALK[:1])


def test_a_right_side_is_no_rotation(tmp_path):
    header = [joint + axis for joint in ("hip_", "hip_l", "hip_r") for axis in "xy"]
    points = pixels(joints=3)[..., :2]
    assert_array_equal(
        read_clip(write(tmp_path / "a.csv", table(header, points.reshape(6, -1)))).points[0], points
    )


@pytest.mark.parametrize(
    ("axis", "score"),
    [
        ("{a}{j}_coord", "v{j}"),
        ("lm_{j}_{a}", "visibility_{j}"),
        ("{a}_{n}", "{n}_conf"),
        ("{n}Pos_{a}", "{n}_score"),
    ],
)
def test_a_confidence_may_be_named_unlike_its_coordinates(tmp_path, axis, score):
    names = [(axis, "x"), (axis, "y"), (score, "")]
    header = [form.format(a=a, j=j, n=name) for j, name in enumerate(COCO) for form, a in names]
    clip = read_clip(write(tmp_path / "a.csv", table(header, pixels().reshape(6, -1))))
    assert_array_equal(clip.points[0], pixels())


def test_numbered_markers_are_places_only_in_a_layout_that_is_given(tmp_path):
    names, points = ["Marker 0", "Marker 2", "Marker 16"], pixels(joints=3)
    path = write(tmp_path / "a.csv", wide_csv(points, names))
    assert (read_clip(path).joints, read_clip(path).layout) == (tuple(names), None)
    for clip in (read_clip(path, "coco17"), read_clip(path, reading={"first_joint": 0, "joints": 17})):
        assert_array_equal(clip.points[0][:, [0, 2, 16]], points)


@pytest.mark.parametrize(
    ("key", "name", "several"),
    [
        ("image_name", "take{video}_{frame}.jpg", True),
        ("image_id", "{word}/{running:04}.png", True),
        ("filename", "{word}.mp4", True),
        ("video_id", "{video}", True),
        ("sequence", "{running}", False),
        ("image_name", "img_10_00_0{video}_{running:03}.jpg", False),
        ("timestamp", "Mon 6 May 10:00:0{video}.{frame}", False),
    ],
)
def test_several_videos_are_no_clip(tmp_path, key, name, several):
    names = [
        name.format(video=t // 6, word=["sit", "run"][t // 6], frame=t % 6, running=t) for t in range(12)
    ]
    rows = list(zip(names, WALK[0], strict=True))
    text = table([key, *XY], ([name, *pose.ravel()] for name, pose in rows))
    entries = [{key: name, "keypoints": pose.tolist()} for name, pose in rows]
    for path in (write(tmp_path / "a.csv", text), write(tmp_path / "a.json", entries)):
        if several:
            with pytest.raises(ValueError, match="it holds 2 videos or clips"):
                read_clip(path)
        else:
            assert_array_equal(read_clip(path).points[0, :6], WALK[0, :6])


@pytest.mark.parametrize("extras", [[], [0.9], [1], [7], [0.9, 1], [0.9, 7]])
@pytest.mark.parametrize(("joints", "channels"), [(17, 2), (17, 3), (12, 2), (12, 3), (11, 3), (21, 2)])
def test_ultralytics_lines_may_end_with_a_confidence_and_an_id(tmp_path, joints, channels, extras):
    random = np.random.default_rng(0)
    points = random.uniform((0.2, 0.3, 0.1), (0.4, 0.9, 0.99), (3, joints, 3))[..., :channels].round(4)
    for t, pose in enumerate(points):
        write(tmp_path / f"a_{t}.txt", " ".join(map(str, [0, 0.3, 0.6, 0.2, 0.6, *pose.ravel(), *extras])))
    clip = read_clip(tmp_path)
    assert_allclose(clip.points[0], points, atol=1e-6)
    assert clip.person_id(0) == (str(extras[-1]) if extras and extras[-1] >= 1 else None)


def with_presence(tmp_path, form, points):
    """MediaPipe's x, y, z, visibility and presence (T, V, 5) in a file."""
    keys = ("x", "y", "z", "visibility", "presence")
    if form == "npz":
        np.savez(tmp_path / "a.npz", points=points[..., :4], presence=points[..., 4])
        return tmp_path / "a.npz"
    contents = {
        "wide.csv": wide_csv(points, [f"L{j}" for j in range(points.shape[1])], keys),
        "long.csv": long_csv(points, keys),
        "objects.json": pose_frames(points, keys),
        "lists.json": [
            {
                "landmarks": pose[:, :3].tolist(),
                "visibility": pose[:, 3].tolist(),
                "presence": pose[:, 4].tolist(),
            }
            for pose in points
        ],
    }
    return write(tmp_path / form, contents[form])


@pytest.mark.parametrize("form", ["wide.csv", "long.csv", "objects.json", "lists.json", "npz"])
def test_a_joint_outside_the_picture_is_missing(tmp_path, form):
    points = np.random.default_rng(0).uniform(0.6, 0.9, (4, 75, 5)).round(3)
    points[:, 33:, 3:], points[1, 27, 4], points[:, 28, 4] = 0, 0.3, 0
    outside = np.zeros((4, 75), bool)
    outside[1, 27] = outside[:, 28] = True
    assert_array_equal(np.isnan(read_clip(with_presence(tmp_path, form, points)).points[0, ..., 0]), outside)
    points[..., 4] = 0  # as MediaPipe's older interface leaves it
    assert not np.isnan(read_clip(with_presence(tmp_path, form, points)).points).any()


@pytest.mark.parametrize("channels", [2, 3])
@pytest.mark.parametrize("seed", range(3))
def test_an_x_that_alone_is_nan_does_not_turn_the_axes(channels, seed):
    rng = np.random.default_rng(seed)
    points = rng.normal(size=(2, 20, 20, channels))
    # With three channels, also where both people lose the same joints.
    lost = np.broadcast_to(rng.random((1 if seed and channels == 3 else 2, 20, 20)) < 0.1, (2, 20, 20))
    points[lost, 0] = np.nan
    clip = as_clip(points)
    assert clip.points.shape == points.shape
    assert np.isnan(clip.points).sum() == lost.sum() * channels


@pytest.mark.parametrize("prefix", ["d", "dd"])
def test_a_joints_differences_are_no_further_joint(tmp_path, prefix):
    header = [f"{joint}_{kind}{axis}" for joint in ("hip", "knee") for kind in ("", prefix) for axis in "xy"]
    clip = read_clip(write(tmp_path / "a.csv", table(header, [range(1, 9), range(2, 10)])))
    assert clip.joints == ("hip", "knee")
    assert_allclose(clip.points[0, 0], [[1, 2], [5, 6]])
