from dataclasses import replace

import numpy as np
import pytest

from astm_fast.data.clip import Clip
from astm_fast.data.pipeline.preprocessing import Preprocessing
from astm_fast.data.pipeline.sides import why_not_mirror
from astm_fast.data.store import ClipStore
from astm_fast.data.synthetic import synthetic_clips
from astm_fast.layouts import get_layout
from tests.data.feature_paths import KINECT

LEFT_HAND, HEAD = 7, 3


def mirrored(points):
    order = np.arange(KINECT.num_joints)
    for left, right in KINECT.pairs:
        order[[left, right]] = right, left
    return points[:, :, order] * np.float32([-1, 1, 1])


def gestures(sides, count=12, reach=0.5, joint=LEFT_HAND):
    """`sides` gives each class the height of its gesture, and the share of its clips that is mirrored."""
    rng = np.random.default_rng(0)
    pose = synthetic_clips(train=1, test=0)[0].points[:, :1]
    pose = pose - pose[:, :, :1]
    body = ((pose + mirrored(pose)) / 2).repeat(10, 1)
    clips = []
    for name, (height, share) in sides.items():
        for i in range(count):
            points = body + rng.normal(0, 0.01, body.shape).astype("f4")
            points[0, :, joint, :2] += np.linspace(0, 1, 10)[:, None] * [reach, height]
            clips.append(Clip(mirrored(points) if i < share * count else points, KINECT, label=name))
    return ClipStore.from_clips(clips)


def reason(store):
    return why_not_mirror(store, np.arange(len(store)), Preprocessing())


def test_clips_that_go_either_way_are_mirrored():
    assert reason(gestures({"high": (0.8, 0.5), "low": (0.2, 0.5)})) is None


def test_one_handed_data_that_faces_the_camera_is_not():
    assert "keep to one side" in reason(gestures({"high": (0.8, 0), "low": (0.2, 0)}))


@pytest.mark.parametrize("axes", [[2, 1], [2, 1, 0]], ids=["in a picture", "in space"])
def test_clips_that_all_face_to_one_side_are_mirrored(axes):
    store = gestures({"high": (0.8, 0), "low": (0.2, 0)})
    store = replace(store, points=store.points[..., axes])
    assert why_not_mirror(store, np.arange(len(store)), Preprocessing(dims=len(axes))) is None


def test_a_limp_on_either_side_is_found_wherever_its_clips_begin():
    walks = synthetic_clips(train=24, test=0)
    leg = [KINECT.joints.index(f"left_{joint}") for joint in ("knee", "ankle", "foot")]
    clips = []
    for i, walk in enumerate(
        walks[i].points for i in np.flatnonzero(walks.labels == walks.classes.index("walk"))
    ):
        swing = walk[:, :, leg] - walk[:, :, :1]
        walk[:, :, leg] -= (swing - swing.mean(1, keepdims=True)) / 2
        clips.append(Clip(mirrored(walk) if i % 2 else walk, KINECT, label="ab"[i % 2]))
    assert reason(ClipStore.from_clips(clips)) == "'a' looks like 'b' in a mirror"


@pytest.mark.parametrize(("joint", "reach"), [(LEFT_HAND, 0.5), (HEAD, 0.05)], ids=["an arm", "a glance"])
def test_two_mirror_images_are_found_among_many_classes_that_go_either_way(joint, reach):
    others = {f"other{i}": (0.1 * i, 0.5) for i in range(1, 11)}
    store = gestures(others | {"a": (0, 0), "b": (0, 1)}, reach=reach, joint=joint)
    assert reason(store) == "'a' looks like 'b' in a mirror"


@pytest.mark.parametrize("name", ["swipe_left", "SwipeRight", "circle (clockwise)", "kick L"])
def test_a_name_that_says_a_side_is_believed(name):
    assert "names a side" in reason(gestures({name: (0.8, 0.5), "bright": (0.2, 0.5)}))


def test_too_little_is_known():
    assert "one clip a class" in reason(gestures({"high": (0.8, 0), "low": (0.2, 1)}, count=1))
    unnamed = replace(gestures({"high": (0.8, 0.5), "low": (0.2, 0.5)}), layout=get_layout(KINECT.parents))
    assert "no left and right" in reason(unnamed)
