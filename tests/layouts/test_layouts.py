import json

import numpy as np
import pytest

from astm_fast.layouts import LAYOUTS, Layout, get_layout, joint_key


@pytest.mark.parametrize("name", LAYOUTS)
def test_built_in_layouts_are_symmetric_trees(name):
    layout = get_layout(name)
    assert name.endswith(str(layout.num_joints))
    assert sum(i == parent for i, parent in enumerate(layout.parents)) == 1
    mirror = dict(layout.pairs) | {right: left for left, right in layout.pairs}
    assert len(mirror) == sum("left" in joint or "right" in joint for joint in layout.joints)
    for left, right in layout.pairs:
        assert mirror.get(layout.parents[left], layout.parents[left]) == layout.parents[right]
    lower_words = ("hip", "spine", "knee", "ankle", "foot", "toe", "heel")
    assert layout.upper == tuple(not any(word in joint for word in lower_words) for joint in layout.joints)
    assert Layout.from_dict(json.loads(json.dumps(layout.to_dict()))) == layout


@pytest.mark.parametrize(
    ("name", "centre", "neck", "hip", "hands"),
    [
        ("ntu25", (1, 1), (20, 20), (0, 0), (6, 7, 10, 11, 21, 22, 23, 24)),
        ("kinect20", (1, 1), (2, 2), (0, 0), (6, 7, 10, 11)),
        ("coco17", (11, 12), (5, 6), (11, 12), (9, 10)),
        ("openpose18", (11, 8), (1, 1), (11, 8), (4, 7)),
        ("body25", (8, 8), (1, 1), (8, 8), (4, 7)),
        ("mediapipe33", (23, 24), (11, 12), (23, 24), tuple(range(15, 23))),
        ("smarthome15", (14, 14), (13, 13), (14, 14), (5, 6)),
    ],
)
def test_landmarks(name, centre, neck, hip, hands):
    layout = get_layout(name)
    assert (layout.centre, layout.neck, layout.hip, layout.hands) == (centre, neck, hip, hands)


def test_adjacency_scales_columns():
    graph = get_layout([0, 0, 0]).adjacency()
    np.testing.assert_array_equal(graph[0], np.eye(3))
    np.testing.assert_array_equal(graph[1], [[0, 1, 1], [0, 0, 0], [0, 0, 0]])
    np.testing.assert_array_equal(graph[2], [[0, 0, 0], [0.5, 0, 0], [0.5, 0, 0]])


@pytest.mark.parametrize(
    "text",
    ["parents: [1, -1, 1]", '{\n\t"parents": [1, 1, 1]\n}', "1 1 1\n", "1\r\n-1\r\n1\r\n", "\ufeff[1, 1, 1]"],
)
def test_a_file_needs_only_parents(tmp_path, text):
    (tmp_path / "parents").write_text(text, encoding="utf-8")
    layout = get_layout(tmp_path / "parents")
    assert layout.parents == (1, 1, 1)
    assert layout.centre == layout.neck == layout.hip == (1, 1)
    assert layout.up is None and not layout.named


def test_a_description_may_use_names():
    layout = get_layout(
        {
            "joints": ["Pelvis", "Chest", "HandLeft", "HandRight"],
            "parents": [-1, "Pelvis", "Chest", "Chest"],
            "neck": "Chest",
            "center": ["Pelvis", 1],
            "up": "Z",
        }
    )
    assert (layout.parents, layout.centre, layout.neck, layout.hip) == ((0, 0, 1, 1), (0, 1), (1, 1), (0, 0))
    assert (layout.pairs, layout.hands, layout.up) == (((2, 3),), (2, 3), 2)
    assert layout.upper == (False, True, True, True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("parents: [1, 2, 0]", "cycle"),
        ("parents: [0, 3, 1]", "index from 0 to 2"),
        ("parent: [0]", "did you mean 'parents'"),
        ("parents: [0, 0]\njoints: [a]", "1 names"),
        ("parents: [0, 0]\njoints: [LHip, left_hip]", "twice"),
        ("parents: [0]\nup: w", "x, y or z"),
        ("parents: [0", "line 1"),
        ("parents: !!python/name:os.getcwd", "constructor"),
        ("", "needs `parents`"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(tmp_path, text, message):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(ValueError, match=f"mine.yaml: .*{message}"):
        get_layout(tmp_path / "mine.yaml")


def test_unknown_name_lists_the_layouts():
    with pytest.raises(ValueError, match="ntu25, kinect20"):
        get_layout("ntu")


@pytest.mark.parametrize("name", ["WristLeft", "LWrist", "left wrist", "LEFT_WRIST", "wrist_l"])
def test_spellings_of_a_joint(name):
    assert joint_key(name) == "left_wrist"


def test_mapping_by_name():
    coco, kinect = get_layout("coco17"), get_layout("kinect20")
    expected = [0, 2, 5, 7, 8, 11, 12, 13, 14, 15, 16, 23, 24, 25, 26, 27, 28]
    assert coco.indices_in(get_layout("mediapipe33")) == expected
    assert kinect.indices_in(get_layout("ntu25")) == [0, 1, 20, *range(3, 20)]
    with pytest.raises(ValueError, match=r"coco17 .* to kinect20 .*hip_centre"):
        kinect.indices_in(coco)
    with pytest.raises(ValueError, match="no joint names"):
        get_layout([0, 0]).indices_in(get_layout([0, 0, 1]))
