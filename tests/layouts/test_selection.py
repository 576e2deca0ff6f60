import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from astm_fast.layouts import LAYOUTS, can_map, is_mediapipe, left_out, parts, select_joints


@pytest.mark.parametrize(
    ("name", "joints", "expected", "count", "lost"),
    [
        ("holistic543", None, "holistic75", 75, "face (468 joints) of holistic543"),
        ("holistic501", None, "mediapipe33", 33, "face (468 joints) of holistic501"),
        ("openpose137", "hands, body", "openpose67", 67, "face (70 joints) of openpose137"),
        ("wholebody133", None, "wholebody133[body+hands]", 65, "face (68 joints) of wholebody133"),
        ("wholebody133", "all", "wholebody133", 133, ""),
        ("wholebody133", "coco17", "coco17", 17, "hands (42 joints) and face (68 joints) and 6 other"),
        ("holistic75", "hands", "hands42", 42, "body (33 joints) of holistic75"),
        ("hands42", "right_hand", "hands42[right_hand]", 21, "21 joints of hands42"),
        ("coco17", "LWrist,left_elbow,nose", "coco17[3 joints]", 3, "14 joints of coco17"),
        ("coco17", None, "coco17", 17, ""),
        ("hand21", "hands", "hand21", 21, ""),
    ],
)
def test_parts(name, joints, expected, count, lost):
    selected = select_joints(LAYOUTS[name], joints)
    assert (selected.name, selected.num_joints) == (expected, count)
    assert left_out(LAYOUTS[name], selected).startswith(lost) and bool(lost) == (selected != LAYOUTS[name])
    assert select_joints(selected, joints) == selected


def test_an_upper_body_keeps_its_sides_and_has_no_legs():
    layout = select_joints(LAYOUTS["holistic543"], "upper_body,hands")
    assert layout.num_joints == 23 + 42 and is_mediapipe(layout)
    assert len(layout.pairs) == 11 + 21 and parts.legs(layout) == []
    assert layout.hip == layout.neck == (11, 12)


def test_a_body_with_one_hand_is_not_mirrored():
    assert select_joints(LAYOUTS["openpose67"], "body,left_hand").pairs == ()


def test_a_face_alone_stays():
    face = select_joints(LAYOUTS["wholebody133"], "face")
    assert select_joints(face) == face and len(face.pairs) == 29 and face.hip == (30, 30)


@pytest.mark.parametrize(
    ("joints", "message"),
    [
        ("bodies", "its parts are body, upper_body"),
        ("hands", "no part or joint 'hands'"),
        ("nose", "one joint"),
    ],
)
def test_a_wrong_part_is_named(joints, message):
    with pytest.raises(ValueError, match=message):
        select_joints(LAYOUTS["coco17"], joints)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.sets(st.sampled_from(LAYOUTS["openpose67"].joints), min_size=2))
def test_any_joints_keep_their_ancestors(names):
    whole = LAYOUTS["openpose67"]
    layout = select_joints(whole, ",".join(names))
    assert set(layout.joints) == names and can_map(whole, layout) and len(parts.tips(layout)) == 5
    for name, parent in zip(layout.joints, layout.parents, strict=True):
        if (before := whole.joints[whole.parents[whole.joints.index(name)]]) in names:
            assert layout.joints[parent] == before
