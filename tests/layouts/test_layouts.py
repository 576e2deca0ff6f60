import json

import numpy as np
import pytest

from astm_fast.layouts import LAYOUTS, Layout, get_layout, joint_key, parts


@pytest.mark.parametrize("name", LAYOUTS)
def test_built_in_layouts_are_symmetric_trees(name):
    layout = get_layout(name)
    assert name.endswith(str(layout.num_joints))
    assert sum(i == parent for i, parent in enumerate(layout.parents)) == (2 if name == "hands42" else 1)
    mirror = dict(layout.pairs) | {right: left for left, right in layout.pairs}
    sided = {i for i, joint in enumerate(layout.joints) if "left" in joint or "right" in joint}
    assert not mirror if layout.num_joints > 500 else sided <= set(mirror)
    assert len(mirror) == 2 * len(layout.pairs)
    for left, right in layout.pairs:
        assert mirror.get(layout.parents[left], layout.parents[left]) == layout.parents[right]
    lower_words = ("hip", "spine", "knee", "ankle", "foot", "toe", "heel")
    if not name.startswith("hand"):
        assert layout.upper == tuple(not any(word in it for word in lower_words) for it in layout.joints)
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
        ("parents: [0, 1, 2, 3, 4, 5]", "6 roots, but would be one tree if joints counted from 1"),
        ("1 1 2 2 4", "counted from 1"),
        ("parents: [-1, 1, 1, 3]", "counted from 1"),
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


def test_several_roots_are_allowed_when_they_are_meant():
    assert get_layout([-1, -1, 1]).parents == (0, 1, 1)
    assert get_layout([0, 0, 2, 2]).parents == (0, 0, 2, 2)
    stored = Layout.from_dict({"parents": [0, 1, 2]})
    assert get_layout(stored.to_dict()) == stored


@pytest.mark.parametrize(
    ("name", "joints"),
    [
        ("hand21", {0: "wrist", 4: "thumb_tip", 5: "index_finger_mcp", 20: "pinky_tip"}),
        ("halpe26", {16: "right_ankle", 17: "head", 19: "hip_centre", 21: "right_big_toe", 24: "left_heel"}),
        ("wholebody133", {19: "left_heel", 23: "face_0", 91: "left_hand_wrist", 112: "right_hand_wrist"}),
        ("openpose137", {25: "face_0", 95: "left_hand_wrist", 116: "right_hand_wrist"}),
        ("holistic543", {33: "face_0", 501: "left_hand_wrist", 542: "right_hand_pinky_tip"}),
    ],
)
def test_the_estimators_order(name, joints):
    assert {i: LAYOUTS[name].joints[i] for i in joints} == joints


def test_a_face_mirrors_corner_to_corner():
    pairs = {(left - 23, right - 23) for left, right in LAYOUTS["wholebody133"].pairs if 23 <= left < 91}
    assert len(pairs) == 29 and {(16, 0), (26, 17), (45, 36), (46, 41), (54, 48), (55, 59), (65, 67)} <= pairs


@pytest.mark.parametrize("name", ["hand21", "hands42"])
def test_fingers_are_not_hidden_as_legs_or_a_face(name):
    assert parts.legs(LAYOUTS[name]) == parts.face(LAYOUTS[name]) == []


@pytest.mark.parametrize("name", ["halpe26", "wholebody133", "openpose67", "holistic75"])
def test_legs_and_tips_of_a_body_with_more_joints(name):
    layout = LAYOUTS[name]
    lower = [joint for joint, upper in enumerate(layout.upper) if not upper]
    assert parts.legs(layout) == lower
    sides = [layout.joints[tip].split("_")[0] for tip in parts.tips(layout)]
    assert sorted(sides[:2]) == sorted(sides[2:4]) == ["left", "right"] and sides[4] == "nose"
