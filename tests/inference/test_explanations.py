from dataclasses import replace

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import astm_fast
from astm_fast import Recognizer
from astm_fast.data import Clip, ClipStore, NobodyError
from astm_fast.data.synthetic import _move
from astm_fast.inference import Segment
from astm_fast.inference.hiding import MOST_GROUPS, joint_groups, without_joints, without_moment
from astm_fast.layouts import get_layout
from tests.inference import tiny

KINECT, FRAMES = get_layout("kinect20"), 40
# The joint that bends, the frame around which it does, and the joints that this moves.
DIFFERENCES = {
    "arm": ("left_elbow", 12, {"left_wrist", "left_hand"}),
    "leg": ("right_knee", 28, {"right_ankle", "right_foot"}),
}


def performance(rng, *differences):
    """Everybody waves the right arm throughout, which is the largest movement and tells nothing."""
    t = np.arange(FRAMES)
    pose = {"right_shoulder": (0, 1.5), "right_elbow": (0, 1.2 + np.sin(t / 3 + rng.uniform(0, 6)))}
    for joint, middle, _ in map(DIFFERENCES.get, differences):
        pose[joint] = 1.4 * np.cos(np.pi * ((t - middle) / 10).clip(-0.5, 0.5)) ** 2, 0
    return _move(pose, t / 30, rng, 0.0 * t, planted=False)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    rng = np.random.default_rng(0)
    classes = {"plain": (), "arm": ("arm",), "leg": ("leg",), "both": ("arm", "leg")}
    clips = [
        Clip(performance(rng, *own)[None], KINECT, label=label)
        for label, own in classes.items()
        for _ in range(12)
    ]
    settings = {
        "model": "pose-tcn",
        "widths": (48, 48),
        "epochs": 60,
        "mirror": 0,
        "yaw": 0.3,
        "precision": "fp32",
    }
    out = tmp_path_factory.mktemp("explained")
    return Recognizer.load(
        astm_fast.train(
            ClipStore.from_clips(clips, splits={"train": range(48)}),
            out,
            quiet=True,
            device="cpu",
            **settings,
        )
    )


def assert_names(why, difference, first_frame=0):
    _, middle, moved = DIFFERENCES[difference]
    assert {name for name, _ in why.top(2)} == moved
    assert abs(why.peak - first_frame - middle) <= 4


@pytest.mark.parametrize("seed", [1, 2, 3])
@pytest.mark.parametrize("difference", DIFFERENCES)
def test_it_names_the_limb_and_the_moment_in_which_classes_differ(trained, difference, seed):
    why = trained.explain(performance(np.random.default_rng(seed), difference), "plain")
    assert (why.label, why.against) == (difference, "plain")
    assert_names(why, difference)


@pytest.mark.parametrize(("against", "difference"), [("arm", "leg"), ("leg", "arm")])
def test_the_other_class_decides_what_counts(trained, against, difference):
    assert_names(trained.explain(performance(np.random.default_rng(1), "arm", "leg"), against), difference)


def test_a_limb_with_gaps_is_named_all_the_same(trained):
    points = performance(np.random.default_rng(1), "arm")
    points[1::4, 6:8] = np.nan
    assert_names(trained.explain(points, "plain"), "arm")


def test_an_action_is_explained_in_its_place_in_the_recording(trained):
    rng = np.random.default_rng(1)
    bystander = np.concatenate([performance(rng, "arm") for _ in range(2)]) + np.float32([3, 0, 0])
    points = np.stack([bystander, np.concatenate([performance(rng, "arm"), performance(rng, "leg")])])
    clip = Clip(points, KINECT, frame_numbers=100 + 2 * np.arange(80))
    why = trained.explain(clip, "plain", action=Segment(180, 260, "leg", person=1))
    assert_names(why, "leg", first_frame=40)
    assert not why.frames[:40].any() and not why.joints_by_person[0].any()
    assert why.frame_numbers[why.peak] == 100 + 2 * why.peak


def test_the_numbers_are_losses_of_the_lead_that_predict_gives(one_slot):
    points = tiny.body()
    why, ((label, _), (runner_up, _)) = one_slot.explain(points), one_slot.predict(points).top(2)

    def lead(points):
        probabilities = dict(one_slot.predict(points).top())
        return np.log(probabilities[label] / probabilities[runner_up])

    assert (why.label, why.against) == (label, runner_up)
    assert why.lead == pytest.approx(lead(points), abs=1e-4)
    points[:, 7] = np.nan
    assert why.joints[7] == pytest.approx(why.lead - lead(points), abs=1e-4)
    assert abs(why.joints[7]) > 1e-3
    assert one_slot.explain(points).joints[7] == 0
    reverse = one_slot.explain(tiny.body(), label, label=runner_up)
    assert_allclose(reverse.frames, -why.frames, atol=1e-5)


EMPTY = np.full((1, 20, 3), np.nan, np.float32)
PADDINGS = {
    "empty": lambda x: ([EMPTY.repeat(7, 0), x, 0 * x], np.r_[7:27]),
    "copies": lambda x: ([x[:1].repeat(5, 0), x, x[-1:].repeat(30, 0)], np.r_[5:25]),
    "loops": lambda x: ([x, x, x], np.r_[:20]),
    "pause": lambda x: ([EMPTY, x[:8], EMPTY.repeat(400, 0), x[8:]], np.r_[1:9, 409:421]),
}


@pytest.mark.parametrize("padding", PADDINGS)
def test_frames_are_those_of_the_source(one_slot, padding):
    parts, real = PADDINGS[padding](tiny.body())
    points = np.concatenate(parts)
    expected = np.zeros(len(points))
    expected[real] = one_slot.explain(tiny.body()).frames
    why = one_slot.explain(points)
    assert why.explained.tolist() == real.tolist()
    assert_allclose(why.frames, expected, atol=1e-5)


def test_people_keep_the_order_of_the_source(two_slots):
    people = np.stack([tiny.body(seed=seed, pace=pace) for seed, pace in enumerate([0.2, 0.1, 0.01])])
    people[:2, :3] = np.nan  # only the one who is left out is there from the start
    people[2, 10:] = np.nan
    why, turned = two_slots.explain(people), two_slots.explain(people[::-1])
    assert why.joints_by_person.any(1).tolist() == [True, True, False]
    assert why.explained.tolist() == list(range(3, 20))
    assert_allclose(turned.joints_by_person, why.joints_by_person[::-1], atol=1e-5)
    assert_allclose(why.joints, why.joints_by_person[:2].max(0))


def test_a_model_of_ones_own_is_explained_by_what_it_reads():
    class ReadsOneJoint(torch.nn.Module):
        def forward(self, x):
            return x[:, 0, :, 11, 0].abs().mean(1, keepdim=True) * torch.arange(5.0)

    run = tiny.checkpoint(streams="pose")
    points = tiny.body()
    points[:, 11, 0] += 2
    why = Recognizer(replace(run, members=[replace(run.members[0], model=ReadsOneJoint())])).explain(points)
    assert why.joints[11] == pytest.approx(why.lead)
    assert np.abs(np.delete(why.joints, 11)).max() < why.lead / 4


@pytest.mark.filterwarnings("ignore:the clip has 60 frames")
@pytest.mark.parametrize("kind", ["of_frames", "of_phases"])
def test_a_run_on_recordings_explains_each_action_that_it_finds(kind, request):
    points, of_frames = tiny.recording(), request.getfixturevalue(kind)
    actions = of_frames.timeline(points)
    assert actions
    for action in actions:
        why = of_frames.explain(points, action=action)
        assert why.label == action.label != why.against
        assert why.explained.tolist() == list(range(action.start, action.end))
        assert not np.delete(why.frames, why.explained).any()
    why = of_frames.explain(points, action=max(actions, key=lambda action: action.end - action.start))
    assert why.joints.any() and why.frames.any()
    assert why.lead > 0 or kind == "of_phases"  # there, the phases' order and the lengths have a say too
    (label, first), (other, second) = of_frames.predict(points).top(2)
    assert of_frames.explain(points, other).lead == pytest.approx(np.log(first / second), abs=0.05)
    assert of_frames.explain(points, "(background)").label == label


@pytest.mark.parametrize("frames", [1, 2, 5])
def test_a_clip_of_few_frames(either, frames):
    why = either.explain(tiny.body(frames))
    assert why.frames.shape == (frames,) and np.isfinite([*why.frames, *why.joints]).all()


def test_what_cannot_be_explained_is_refused(either):
    points = tiny.body(40)
    points[20:] = np.nan
    with pytest.raises(ValueError, match=r"no class 'fly', only <b>, =1\+1"):
        either.explain(points, "fly")
    with pytest.raises(ValueError, match="takes another to compare with"):
        either.explain(points, "<b>", label="<b>")
    for action in (Segment(50, 60, "<b>"), Segment(0, 10, "<b>", person=1)):
        with pytest.raises(ValueError, match="does not have the frames or the person"):
            either.explain(points, action=action)
    with pytest.raises(NobodyError):
        either.explain(points, action=Segment(34, 40, "<b>"))


def test_a_large_skeleton_is_hidden_in_groups_of_close_joints():
    layout, rng = get_layout("wholebody133"), np.random.default_rng(0)
    body = rng.normal(size=(5, 133, 2))
    body[:, 23:91] = body[:, :1] + rng.normal(0, 1e-3, (5, 68, 2))  # the face lies at the nose
    body[:, 132] = np.nan
    groups = joint_groups(body, layout)
    assert len(groups) == MOST_GROUPS
    assert sorted(np.concatenate(groups)) == list(range(132))
    assert set(groups[0]) >= {0, *range(23, 91)}


def test_a_landmark_stays_and_follows_its_neighbours():
    points = tiny.body()[None]
    hidden = without_joints(points, 0, np.array([0, 7]), KINECT, 3)
    offsets = hidden[0, :, 0] - points[0][:, [1, 12, 16]].mean(1)
    assert np.ptp(offsets, axis=0).max() < 1e-5 and np.isnan(hidden[0, :, 7]).all()
    assert_allclose(hidden[0, :, 0].mean(0), points[0, :, 0].mean(0), atol=1e-5)


@pytest.mark.parametrize(("middle", "gone"), [(2, [2]), (6, [5, 6]), (9, [8, 9])])
def test_a_moment_is_cut_out_of_the_action_alone(middle, gone):
    left = without_moment(np.arange(12)[None], range(2, 10), middle)
    assert sorted({*range(12)} - {*left[0]}) == gone
