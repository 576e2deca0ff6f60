from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from astm_fast.layouts import get_layout
from astm_fast.runs.familiarity import KNOWN, REASONS, Likeness, Posture
from astm_fast.runs.prototypes import Prototypes
from tests.training.tiny import clips

LAYOUT = get_layout("kinect20")


def likeness(embeddings, labels, of=None):
    prototypes = Prototypes.fit(embeddings, labels).scaled_by(embeddings, labels, labels)
    return prototypes.likeness(prototypes.cosines(embeddings if of is None else of))


@pytest.mark.parametrize("width", [16, 500])
def test_likeness_goes_by_how_clips_vary_within_a_class(width):
    rng, axes = np.random.default_rng(0), np.eye(width)
    labels, spread = np.arange(900) % 3, 0.1 + 3 * axes[15]
    embeddings = 2 * axes[labels] + spread * rng.normal(size=(900, width))
    usual, unusual = likeness(embeddings, labels, 2 * axes[0] + 4 * axes[[15, 14]])
    assert usual > 0.8 and unusual < 0.65


def test_identical_embeddings_give_a_finite_likeness():
    assert np.isfinite(likeness(np.ones((4, 8)), np.arange(4) % 2)).all()


@pytest.mark.parametrize("spread", [0, 0.02, 0.2])
def test_held_out_clips_are_known_and_typically_have_a_familiarity_of_1(spread):
    held_out = np.random.default_rng(0).normal(0.8, spread, 1000)
    familiarity = Likeness.fit(held_out, held_out + 0.2).familiarity(np.append(held_out, [0.4, 0]))
    assert np.median(familiarity[:-2]) == pytest.approx(1, abs=1e-3)
    assert (familiarity[:-2] >= KNOWN).mean() > 0.92 and 0 == familiarity[-1] < familiarity[-2] < KNOWN


@pytest.fixture(scope="module")
def bodies():
    return [clip.points[0] for clip in clips()]


@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 47), st.floats(0, 6.3), st.booleans(), st.integers(1, 40))
def test_a_body_is_unknown_only_upside_down_from_any_side_and_with_or_without_legs(
    bodies, i, angle, legs, frames
):
    posture = replace(Posture.fit(bodies, clips().labels, LAYOUT, 1), least_movement=0)
    turn = np.array([[np.cos(angle), 0, np.sin(angle)], [0, 1, 0], [-np.sin(angle), 0, np.cos(angle)]])
    body = 1000 * clips(1)[i].points[0, :frames] @ turn
    body[:, ~np.array(LAYOUT.upper)] += 0 if legs else np.nan
    assert posture.reason(body, LAYOUT) is None
    assert posture.reason(body * [1, -1, 1], LAYOUT) == "upside down"
    assert posture.reason(np.random.default_rng(i).normal(size=(30, 20, 3)), LAYOUT) == "not a body"


def test_raised_arms_without_legs_are_no_headstand(bodies):
    posture, body = Posture.fit(bodies, clips().labels, LAYOUT, 1), bodies[6].copy()
    arms = [j for j, name in enumerate(LAYOUT.joints) if name.endswith(("elbow", "wrist", "hand"))]
    body[:, arms, 1] = 2 * body[:, [LAYOUT.neck[0]], 1] - body[:, arms, 1]
    body[:, ~np.array(LAYOUT.upper)] = np.nan
    assert posture.reason(body, LAYOUT) is None


def test_one_rare_class_of_handstands_makes_them_usual(bodies):
    handstand = bodies[7] * [1, -1, 1]
    posture = Posture.fit([*bodies, handstand], np.append(clips().labels, 8), LAYOUT, 1)
    assert posture.reason(handstand, LAYOUT) is None


def test_another_vertical_is_unknown_unless_a_class_ends_lying_down(bodies):
    standing = bodies[6]
    lying = standing[..., [0, 2, 1]]
    assert Posture.fit(bodies, clips().labels, LAYOUT, 1).reason(lying, LAYOUT) == "lying"
    fall = np.concatenate([standing, lying[:20]])
    assert Posture.fit([*bodies, fall], np.append(clips().labels, 8), LAYOUT, 1).reason(lying, LAYOUT) is None


def test_a_motionless_person_is_unknown_unless_a_class_is_a_held_pose(bodies):
    moving = [body + np.linspace(0, 1, len(body))[:, None, None] * [1, 0, 0] for body in bodies]
    frozen = bodies[6][:1].repeat(200, 0)
    idle = frozen + np.random.default_rng(0).normal(0, 0.01, frozen.shape)
    actions = Posture.fit(moving, clips().labels, LAYOUT, 1)
    with_a_pose = Posture.fit([*moving, idle], np.append(clips().labels, 8), LAYOUT, 1)
    for body in (frozen, idle):
        assert (actions.reason(body, LAYOUT), with_a_pose.reason(body, LAYOUT)) == ("motionless", None)
    assert {actions.reason(body, LAYOUT) for body in moving} == {None}


def test_a_loose_class_is_as_familiar_as_a_tight_one():
    rng, labels = np.random.default_rng(0), np.arange(900) % 3
    embeddings = 4 * np.eye(24)[labels] + rng.normal(size=(900, 24)) * np.array([0.2, 0.5, 1.0])[labels, None]
    familiarity = likeness(embeddings, labels)
    assert [np.median(familiarity[labels == i]) for i in range(3)] == pytest.approx([1, 1, 1], abs=0.02)


def test_a_posture_that_a_minority_of_a_class_has_is_taught_and_a_stray_clip_is_not(bodies):
    many, flipped = bodies * 5, bodies[6] * [1, -1, 1]
    labels = np.zeros(len(many), int)
    for count, reason in ((1, "upside down"), (len(many) // 30, None)):
        posture = Posture.fit([flipped] * count + many[count:], labels, LAYOUT, 1)
        assert posture.reason(flipped, LAYOUT) == reason


def test_a_skeleton_without_a_trunk_can_be_upside_down():
    chain, rng = get_layout({"parents": [0, 0, 1, 2, 3]}), np.random.default_rng(0)
    bodies = list(np.arange(5)[:, None] * [0, -1] + rng.normal(0, 0.05, (6, 10, 5, 2)))
    posture = Posture.fit(bodies, np.zeros(6), chain, 1)
    assert [posture.reason(body, chain) for body in (bodies[0], -bodies[0])] == [None, "upside down"]
    assert Posture.fit(bodies, np.zeros(6), chain, None).reason(-bodies[0], chain) is None


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
def test_a_padded_batch_of_arrays_or_tensors_is_judged_as_its_clips_are(bodies, convert):
    posture = replace(Posture.fit(bodies, clips().labels, LAYOUT, 1), least_movement=0.05)
    rng, body = np.random.default_rng(0), bodies[6]
    late = np.concatenate([np.nan * body[:20], body * [1, -1, 1]])
    cases = [body, late, body[..., [0, 2, 1]], rng.normal(size=(9, 20, 3)), body[:1]]
    assert [posture.reason(case, LAYOUT) for case in cases] == list(REASONS)
    batch = np.full((len(cases), 200, 20, 3), np.nan, np.float32)
    for row, case in zip(batch, cases, strict=True):
        row[: len(case)] = case
    frames = np.array([len(case) for case in cases])
    assert posture.reasons(convert(batch), convert(frames), LAYOUT).tolist() == list(range(len(REASONS)))


def test_tensors_are_as_familiar_as_arrays():
    embeddings = np.random.default_rng(0).normal(size=(60, 8)).astype(np.float32)
    found = likeness(embeddings, np.arange(60) % 3, torch.from_numpy(embeddings))
    np.testing.assert_allclose(found, likeness(embeddings, np.arange(60) % 3), atol=1e-5)


def _turned(body, degrees):
    """About the z axis, by an angle for each frame."""
    cos, sin = (function(np.radians(degrees))[:, None] for function in (np.cos, np.sin))
    x, y, z = np.moveaxis(body[: len(degrees)], 2, 0)
    return np.stack([cos * x - sin * y, sin * x + cos * y, z], 2).astype(np.float32)


@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
@pytest.mark.parametrize(
    ("limits", "degrees", "reason"),
    [
        ({"most_tilt": 50.0}, [0] * 2 + [170] * 12 + [0] * 2, "upside down"),
        ({"most_tilt": 50.0, "least_uprightness": -1.4}, [0] * 2 + [170] * 12 + [0] * 2, "upside down"),
        ({"most_tilt": 50.0}, [70] * 15 + [0], "lying"),
        ({"most_tilt": 50.0}, [70] * 14 + [0, 70], None),
        ({}, [130] + [0] * 14 + [130], None),
        ({}, [130] * 16, "upside down"),
    ],
)
def test_the_limits_of_earlier_formats_give_the_answers_of_their_time(
    bodies, convert, limits, degrees, reason
):
    heights = Posture.fit(bodies, clips().labels, LAYOUT, 1).heights
    stored = {"up": 1, "heights": heights, "most_scatter": 0.8, "least_uprightness": -0.1, **limits}
    posture, body = Posture.from_dict(stored, LAYOUT), _turned(bodies[6][:1].repeat(16, 0), degrees)
    assert REASONS[posture.reasons(convert(body[None]), convert(np.array([16])), LAYOUT)[0]] == reason
    assert Posture.from_dict(posture.to_dict(), LAYOUT) == posture
    with pytest.raises(ValueError, match="does not fit its layout"):
        Posture.from_dict(posture.to_dict(), get_layout("coco17"))
