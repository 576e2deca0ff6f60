"""Small files with invented numbers, in the forms that pose estimators write."""

import json
from itertools import permutations
from pathlib import Path

import numpy as np
import pytest

from astm_fast.data import read_clip

FOLDER = Path(__file__).with_name("cases")
CASES = json.loads((FOLDER / "expected.json").read_text())
# These say too little about their numbers to be read.
REFUSED = {
    "frames_first_animals.npy": "12 people in 2 frames",
    "hands_no_header.csv": "rows of 43 numbers",
    "kinect2_no_header.csv": "rows of 101 numbers",
    "yolov7_rows.json": "rows of 58 numbers",
}
# These have to be saved in another way.
UNREADABLE = {
    "long_with_clip_column.csv": "2 videos or clips, such as '0001' and '0002'",
    "several_videos_by_image_name.csv": "3 videos or clips",
    "vicon_nexus.csv": "Vicon's text exports are not read; export C3D",
    "vicon_devices_first.csv": "Vicon's text exports are not read; export C3D",
    "optitrack_motive.csv": "Motive's CSV exports are not read; export C3D",
    "sleap.slp": "SLEAP's project files are not read; use its Export Analysis HDF5",
    "xsens.mvnx": "MVNX files are not read; export BVH or C3D",
}
LAYOUTS = {
    "alphapose_halpe26.json": "halpe26",
    "hand_visibility_zero.json": "hand21",
    "hands_long.csv": "hands42",
    "holistic_flat_258.npy": "holistic75",
    "holistic_frames_1662": "holistic543",
    "holistic_pose_face.csv": "holistic501",
    "kinect2_with_orientation.csv": "ntu25",
    "mmpose_wholebody133.json": "wholebody133",
    "movenet_raw.npy": "coco17",
    "openpose_hands": "openpose67",
    "posenet.json": "coco17",
}


@pytest.mark.parametrize("name", sorted(CASES.keys() - REFUSED - UNREADABLE.keys()))
def test_read(name):
    if module := {".c3d": "ezc3d", ".h5": "h5py"}.get(Path(name).suffix):
        pytest.importorskip(module)
    clip, case = read_clip(FOLDER / name), CASES[name]
    assert clip.points.shape[:3] == (case["people"], case["frames"], case["joints"])
    assert (clip.dims, clip.scored) == (case["dims"], case["scored"])
    assert name not in LAYOUTS or clip.layout.name == LAYOUTS[name]
    assert "fps" not in case or clip.fps == pytest.approx(case["fps"], rel=1e-3)

    def holds(check, people):
        point = people[check["person"]][check["frame"], check["joint"]]
        expected = np.nan if check["value"] is None else check["value"]
        return np.allclose(point, expected, atol=1e-3, equal_nan=True)

    assert any(all(holds(it, people) for it in case["checks"]) for people in permutations(clip.points))


@pytest.mark.parametrize("name", REFUSED)
def test_refused_with_the_cause_and_a_way_out(name):
    with pytest.raises(ValueError, match=f"(?s){name}: .*{REFUSED[name]}.*save_clip"):
        read_clip(FOLDER / name)


@pytest.mark.parametrize("name", UNREADABLE)
def test_refused_with_the_cause(name):
    with pytest.raises(ValueError, match=f"{name}: .*{UNREADABLE[name]}"):
        read_clip(FOLDER / name)


def test_each_row_keeps_its_label():
    clip = read_clip(FOLDER / "labels_by_row.csv")
    assert (clip.label, clip.frame_labels.tolist()) == (None, [["down", "down", "up", "up", "down", "down"]])
