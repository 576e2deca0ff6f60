import numpy as np
import pytest

from astm_fast.layouts import LAYOUTS, can_map, get_layout, map_joints


def numbered(name):
    return np.arange(LAYOUTS[name].num_joints, dtype=np.float32)[:, None]


def test_joints_go_by_name():
    coco = map_joints(numbered("mediapipe33"), LAYOUTS["mediapipe33"], LAYOUTS["coco17"])
    assert coco[:, 0].tolist() == [0, 2, 5, 7, 8, 11, 12, 13, 14, 15, 16, 23, 24, 25, 26, 27, 28]
    kinect = map_joints(numbered("ntu25"), LAYOUTS["ntu25"], LAYOUTS["kinect20"])
    assert kinect[:, 0].tolist() == [0, 1, 20, *range(3, 20)]


def test_a_yolo_clip_feeds_an_openpose_model():
    points = np.random.default_rng(0).uniform(0.1, 1, (1, 3, 17, 3)).astype(np.float32)
    points[0, 2, 5] = np.nan
    mapped = map_joints(points, LAYOUTS["coco17"], LAYOUTS["openpose18"], scored=True)
    assert mapped.dtype == np.float32 and mapped.shape == (1, 3, 18, 3)
    np.testing.assert_array_equal(mapped[:, :, 2], points[:, :, 6])
    np.testing.assert_allclose(mapped[0, :2, 1, :2], points[0, :2, 5:7, :2].mean(1), rtol=1e-6)
    np.testing.assert_array_equal(mapped[0, :2, 1, 2], points[0, :2, 5:7, 2].min(1))
    assert np.isnan(mapped[0, 2, 1]).all()


def test_midpoints_of_midpoints():
    trunk = get_layout({"joints": "pelvis spine neck head", "parents": [0, 0, 1, 2]})
    mapped = map_joints(numbered("coco17"), LAYOUTS["coco17"], trunk)
    assert mapped[:, 0].tolist() == [11.5, 8.5, 5.5, 3.5]
    # body25 has a hip centre and a neck of its own.
    assert map_joints(numbered("body25"), LAYOUTS["body25"], trunk)[:3, 0].tolist() == [8, 5.75, 1]


def test_what_cannot_be_mapped_is_named():
    assert can_map(LAYOUTS["wholebody133"], LAYOUTS["openpose67"])
    assert not can_map(LAYOUTS["coco17"], LAYOUTS["body25"])
    with pytest.raises(ValueError, match=r"coco17 .* to kinect20 .*: coco17 has no left_hand, right_hand"):
        map_joints(numbered("coco17"), LAYOUTS["coco17"], LAYOUTS["kinect20"])
    with pytest.raises(ValueError, match="no joint names"):
        map_joints(np.zeros((3, 2)), get_layout([0, 0, 1]), get_layout([0, 0]))
