"""Forms that public projects' files have, and that are easily taken for something else."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from astm_fast.data import load_clips, read_clip
from astm_fast.data.synthetic import synthetic_clips
from astm_fast.layouts import LAYOUTS
from tests.data.samples import COCO, pixels, table, walkers, wide_csv, write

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
