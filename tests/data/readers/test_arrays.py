import io
import subprocess
import sys

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

from astm_fast.data import Clip, NobodyError, as_clip, read_clip
from astm_fast.layouts import LAYOUTS
from tests.data.readers.test_cases import FOLDER as CASES
from tests.data.samples import HUMAN36M, metres, pixels, write


@pytest.mark.parametrize(
    "convert", [np.asarray, np.asfortranarray, lambda x: x.astype(">f8"), lambda x: x[None]]
)
def test_npy_in_any_order_and_type(tmp_path, convert):
    clip = read_clip(write(tmp_path / "a.npy", convert(metres())))
    assert (clip.name, clip.layout.name, clip.dims, clip.points.dtype) == ("a", "kinect20", 3, np.float32)
    assert_array_equal(clip.points, metres()[None])


def test_npz_with_confidences_apart(tmp_path):
    points = pixels()
    np.savez_compressed(tmp_path / "a.npz", xy=points[..., :2], scores=points[..., 2], fps=30)
    clip = read_clip(tmp_path / "a.npz")
    assert clip.scored
    assert_array_equal(clip.points[0], points)


@pytest.mark.parametrize(
    ("points", "options", "dims", "scored"),
    [
        (pixels(), {}, 2, True),
        (pixels(joints=7), {}, 2, True),
        (pixels() / (2000, 2000, 1), {}, 2, True),
        (pixels() / (2000, 2000, 1), {"scored": False}, 3, False),
        (pixels() / (2000, 2000, 1), {"default_layout": "coco17", "default_scored": False}, 3, False),
        (pixels(), {"default_layout": "coco17", "default_scored": False}, 2, True),
        (pixels(joints=20) / (2000, 2000, 1), {}, 3, False),
        (pixels() * (1, 1, 100), {"scored": True}, 2, True),
        (pixels() * (1, 1, 100), {}, 2, True),
        (pixels() * (1, 1, 255), {"default_layout": "coco17", "default_scored": True}, 2, True),
        (np.dstack([pixels()[..., :2], np.ceil(2 * pixels()[..., 2])]), {}, 2, True),
        (pixels() * (1, 1, 5), {}, 2, True),
        (np.random.default_rng(0).random((20, 17, 3)), {}, 3, False),
        (pixels(joints=20) * (1, 1, 100), {}, 3, False),
        (metres(joints=17) * (100, 100, 20), {}, 3, False),
        (pixels() * (1, 1, 0), {}, 3, False),
        (metres(joints=17), {}, 3, False),
        (metres() * 1000, {}, 3, False),
        (pixels()[..., :2], {"scored": True}, 2, False),
        (pixels()[..., [0, 1, 1, 2]], {}, 3, True),
    ],
)
def test_what_the_last_channel_is(points, options, dims, scored):
    clip = as_clip(points, **options)
    assert (clip.dims, clip.scored) == (dims, scored)


@pytest.mark.parametrize("mark", [(-1, -1, -1), (-1, -1, 0), (-1, -1, 1), (5, 7, -1), (9999, 9999, 9999)])
def test_a_sentinel_is_missing_and_does_not_turn_a_confidence_into_depth(mark):
    points, expected = pixels(), pixels()
    points[3, 5], expected[3, 5] = mark, np.nan
    clip = as_clip(points)
    assert clip.scored
    assert_array_equal(clip.points[0], expected)


def test_in_3d_a_sentinel_fills_every_coordinate():
    points = metres()
    points[1, 2], points[2, 3], points[3, 4] = -1, (-1, -1, 3), -1.5
    assert np.argwhere(np.isnan(as_clip(points).points[0, ..., 0])).tolist() == [[1, 2]]


@pytest.mark.parametrize("top", [1, 90])
def test_3d_points_scaled_like_confidences_are_known_by_their_bones(top):
    layout, random = LAYOUTS["coco17"], np.random.default_rng(0)
    bones = random.normal(size=(20, 17, 3))
    points = bones / np.linalg.norm(bones, axis=-1, keepdims=True)
    for joint, parent in enumerate(layout.parents[1:], 1):
        points[:, joint] += points[:, parent]
    assert not as_clip(top * (points - points.min()) / np.ptp(points), layout).scored


@pytest.mark.parametrize("scale", [1, 100])
def test_a_very_low_confidence_is_missing_for_a_model_that_takes_none(scale):
    points, expected = pixels(), pixels()[..., :2]
    points[..., 2] = points[..., 2].clip(min=0.2)
    points[2, 15, 2], expected[2, 15] = 0.01, np.nan
    clip = as_clip(points * np.float32([1, 1, scale]))
    assert_array_equal(clip.to_form(clip.layout, 2, False).points[0], expected)


def test_marks_become_nan_in_a_copy():
    points = pixels()
    points[0, 1, :2], points[1, 2, 2], points[2, 3, 0], points[3], points[4, 5, 0] = 0, 0, np.nan, 0, 0
    given, expected = points.copy(), points.copy()
    expected[0, 1] = expected[1, 2] = expected[2, 3] = expected[3] = np.nan
    for source in (points, torch.from_numpy(points).requires_grad_(), points.tolist()):
        assert_array_equal(as_clip(source).points[0], expected)
    assert_array_equal(points, given)


def test_a_joint_that_the_points_are_centred_on_is_not_missing():
    points = metres()
    points -= points[:, :1]
    points[:, 7] = points[2] = 0
    missing = np.isnan(as_clip(points).points[0, ..., 0])
    assert_array_equal(missing, (np.arange(6) == 2)[:, None] | (np.arange(20) == 7))


def test_layout_by_joint_count():
    assert as_clip(metres(joints=25)).layout is None
    with pytest.raises(ValueError, match="ntu25 or body25; say which with --layout"):
        as_clip(metres(joints=25)).require_layout()
    assert as_clip(metres(joints=25), default_layout="body25").layout.name == "body25"
    assert as_clip(metres(), default_layout="body25").layout.name == "kinect20"
    assert as_clip(Clip(metres(joints=25)[None]), "ntu25").layout.name == "ntu25"
    with pytest.raises(ValueError, match="20 joints, but layout ntu25 has 25"):
        as_clip(metres(), "ntu25")


def test_joint_counts_that_other_skeletons_share_need_a_layout():
    human36m = np.c_[HUMAN36M / 100, np.full(17, 3)] + metres(joints=17) / 20
    for points, name in ((metres(joints=15), "smarthome15"), (human36m, "coco17")):
        with pytest.raises(ValueError, match=f"could be {name} or .* say which with --layout"):
            as_clip(points).require_layout()
        assert as_clip(points, name).layout == as_clip(points, default_layout=name).layout == LAYOUTS[name]
    assert as_clip(metres(joints=17)).layout == as_clip(pixels()).layout == LAYOUTS["coco17"]


def test_a_third_channel_that_could_be_either_is_asked_about():
    points, parents = pixels(joints=3) / (2000, 2000, 4) + (0, 0, 0.7), [0, 0, 1]
    with pytest.raises(ValueError, match="z or a confidence; say which with --no-scored or --scored"):
        as_clip(points, parents)
    assert as_clip(points, parents, scored=True).dims == 2
    assert as_clip(points, parents, scored=False).dims == 3
    assert as_clip(points, default_layout=parents, default_scored=True).dims == 2


def test_frames_before_people_are_refused_in_memory_too():
    with pytest.raises(ValueError, match="would be 40 people"):
        as_clip(metres(40)[:, None].repeat(2, axis=1))


def test_a_clip_moves_to_another_layout_by_names():
    points = metres(joints=25)
    clip = as_clip(points, "ntu25")
    assert_array_equal(clip.to_layout("kinect20").points[0], points[:, [0, 1, 20, *range(3, 20)]])
    with pytest.raises(ValueError, match=r"ntu25 .* to coco17 .*nose"):
        clip.to_layout("coco17")
    with pytest.raises(ValueError, match=r"kinect20 .*ntu25 or body25"):
        as_clip(points).to_layout("kinect20")


def claiming(*shape):
    file = io.BytesIO()
    np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
    return file.getvalue() + bytes(64)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"hello", "not an array"),
        (claiming(10, 20, 3), "cut short"),
        (claiming(10**12, 20, 3), "1,000,000,000,000 frames; the limit"),
        (claiming(5, 10**6, 3), "joints; the limit"),
        (claiming(300, 400, 20, 3), "people; the limit"),
        (claiming(100, 900_000, 1000, 3), "values in one clip; the limit"),
        (np.array([metres(), None], object), "pickled"),
        (np.full((4, 20, 3), "a"), "not numbers"),
        (metres(joints=19).reshape(6, 57), "rows of 57 numbers"),
        (metres().transpose(2, 0, 1), "last axis has 20"),
        (metres(40)[:, None].repeat(2, axis=1), "40 people"),
        (
            np.where(np.arange(6)[:, None, None] == 4, 1e300, metres().astype(float)),
            "frame 4, joint 0 is infinite",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arrays(tmp_path, content, message):
    with pytest.raises(ValueError, match=f"a.npy: .*{message}"):
        read_clip(write(tmp_path / "a.npy", content))


@pytest.mark.parametrize("points", [metres() * 0, metres() * np.nan, metres(0)])
def test_nobody(points):
    with pytest.raises(NobodyError):
        as_clip(points)


def test_paths_that_are_no_clip(tmp_path):
    with pytest.raises(ValueError, match=r"gone.npy: No such file"):
        read_clip(tmp_path / "gone.npy")
    with pytest.raises(ValueError, match=r"a.mp4: not a clip"):
        read_clip(write(tmp_path / "a.mp4", "video"))
    with (tmp_path / "huge.json").open("wb") as file:
        file.truncate(2**30 + 1)
    with pytest.raises(ValueError, match=r"huge.json: .* bytes; the limit"):
        read_clip(tmp_path / "huge.json")


def test_reading_a_clip_loads_no_heavy_package_and_nothing_of_data_sets():
    code = """
import sys
from astm_fast.data import read_clip
for name in ("score_above_one.npy", "deeplabcut_two_animals.csv", "alphapose_results.json"):
    read_clip(f"{sys.argv[1]}/{name}")
heavy = {"torch", "scipy", "yaml", "filelock", "rich", "astm_fast.data.store", "astm_fast.data.loading"}
assert not heavy & sys.modules.keys(), heavy & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", code, str(CASES)], check=True)
