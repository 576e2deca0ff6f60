import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import softmax

from astm_fast.data.synthetic import synthetic_clips
from astm_fast.familiarity import KNOWN, Posture, Prototypes
from astm_fast.inference import Recognizer
from astm_fast.layouts import get_layout
from astm_fast.training import Evaluator, calibrate, load_checkpoint, save_checkpoint
from astm_fast.training.calibration import _draws, expected_temperature, fit_temperature
from tests.training.test_resume import after_steps, interrupt
from tests.training.tiny import clips, train

LAYOUT = get_layout("kinect20")


def test_the_temperature_of_many_held_out_clips_is_recovered():
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 2, (4000, 5))
    labels = np.array([rng.choice(5, p=row) for row in softmax(logits / 2, axis=1)])
    assert fit_temperature(logits, labels, 0.8) == pytest.approx(2, rel=0.07)


def test_a_few_clips_that_are_all_right_do_not_make_the_model_certain():
    assert 0.55 < fit_temperature(3 * np.eye(4)[np.arange(20) % 4], np.arange(20) % 4, 0.8) < 0.8
    assert fit_temperature(np.zeros((0, 4)), np.zeros(0, int), 0.8) == 0.8


def test_a_run_without_validation_clips_is_calibrated_in_prediction_and_evaluation(tmp_path):
    run = train(tmp_path, validation=0, label_smoothing=0.1)
    checkpoint, scores = load_checkpoint(run), Evaluator(run, clips(), device="cpu").scores()
    assert checkpoint.temperature == expected_temperature(0.1, 4) != 1
    raw = np.average(list(scores.members.values()), axis=0, weights=scores.weights)
    expected = softmax(raw / checkpoint.temperature, axis=1)
    predictions = Recognizer(checkpoint).predict_batch(clips()[i] for i in clips().splits["test"])
    np.testing.assert_allclose([it.probabilities for it in predictions], expected, atol=1e-5)
    np.testing.assert_allclose(softmax(scores.logits, axis=1), expected, atol=1e-6)


def test_calibrating_a_finished_run_repeats_what_training_did(ensemble, tmp_path):
    run = shutil.copytree(ensemble, tmp_path / "run")
    checkpoint = load_checkpoint(run)
    bare = [replace(member, prototypes=None) for member in checkpoint.members]
    save_checkpoint(replace(checkpoint, members=bare, temperature=1.0, posture=None), run)
    calibrate(run, clips(), device="cpu")
    assert (run / "model.safetensors").read_bytes() == ensemble.checkpoint.read_bytes()


def test_only_a_finished_run_with_its_own_clips_is_calibrated(ensemble, tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="lacks clips that the run learnt from"):
        calibrate(ensemble, clips().subset(np.arange(48) > 0))
    with pytest.raises(ValueError, match="not a run's folder"):
        calibrate(tmp_path)
    after_steps(monkeypatch, 4, interrupt)
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, epochs=3)
    with pytest.raises(ValueError, match="has not finished"):
        calibrate(tmp_path, clips())


def test_the_work_is_bounded_and_leaves_no_class_out():
    labels = np.repeat([0, 1, 2], [100_000, 500, 1])
    rounds = _draws(np.arange(len(labels)), labels)
    assert np.bincount(labels[np.concatenate(rounds)]).tolist() == [682, 500, 8]


def test_familiarity_goes_by_how_clips_vary_within_a_class():
    rng = np.random.default_rng(0)
    labels, spread = np.arange(900) % 3, np.array([0.1] * 15 + [3])
    prototypes = Prototypes.fit(2 * np.eye(16)[labels] + spread * rng.normal(size=(900, 16)), labels)
    usual, unusual = (2 * np.eye(16)[[0]] + 4 * np.eye(16)[[axis]] for axis in (15, 14))
    assert prototypes.familiarity(usual)[0] > 0.8
    assert prototypes.familiarity(unusual)[0] < KNOWN


def test_identical_embeddings_give_finite_prototypes():
    prototypes = Prototypes.fit(np.ones((4, 8)), np.arange(4) % 2)
    assert np.isfinite(prototypes.familiarity(np.ones((1, 8)))).all()


@pytest.fixture(scope="module")
def bodies():
    return [clip.points[0] for clip in clips()]


@settings(max_examples=30, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 47), st.floats(0, 6.3), st.booleans(), st.integers(1, 40))
def test_a_body_is_odd_only_upside_down_from_any_side_and_with_or_without_legs(
    bodies, i, angle, legs, frames
):
    posture = replace(Posture.fit(bodies, clips().labels, LAYOUT, 1), least_movement=0)
    turn = np.array([[np.cos(angle), 0, np.sin(angle)], [0, 1, 0], [-np.sin(angle), 0, np.cos(angle)]])
    body = 1000 * clips(1)[i].points[0, :frames] @ turn
    body[:, ~np.array(LAYOUT.upper)] += 0 if legs else np.nan
    assert posture.oddity(body, LAYOUT) is None
    assert posture.oddity(body * [1, -1, 1], LAYOUT) == "upside down"
    assert posture.oddity(np.random.default_rng(i).normal(size=(30, 20, 3)), LAYOUT) == "not a body"


def test_raised_arms_without_legs_are_no_headstand(bodies):
    posture, body = Posture.fit(bodies, clips().labels, LAYOUT, 1), bodies[6].copy()
    arms = [j for j, name in enumerate(LAYOUT.joints) if name.endswith(("elbow", "wrist", "hand"))]
    body[:, arms, 1] = 2 * body[:, [LAYOUT.neck[0]], 1] - body[:, arms, 1]
    body[:, ~np.array(LAYOUT.upper)] = np.nan
    assert posture.oddity(body, LAYOUT) is None


def test_one_rare_class_of_handstands_makes_them_usual(bodies):
    handstand = bodies[7] * [1, -1, 1]
    posture = Posture.fit([*bodies, handstand], np.append(clips().labels, 8), LAYOUT, 1)
    assert posture.oddity(handstand, LAYOUT) is None


def test_another_vertical_is_odd_unless_a_class_ends_lying_down(bodies):
    standing = bodies[6]
    lying = standing[..., [0, 2, 1]]
    assert Posture.fit(bodies, clips().labels, LAYOUT, 1).oddity(lying, LAYOUT) == "lying"
    fall = np.concatenate([standing, lying[:20]])
    assert Posture.fit([*bodies, fall], np.append(clips().labels, 8), LAYOUT, 1).oddity(lying, LAYOUT) is None


def test_a_motionless_person_is_odd_unless_a_class_is_a_held_pose(bodies):
    moving = [body + np.linspace(0, 1, len(body))[:, None, None] * [1, 0, 0] for body in bodies]
    frozen = bodies[6][:1].repeat(200, 0)
    idle = frozen + np.random.default_rng(0).normal(0, 0.01, frozen.shape)
    actions = Posture.fit(moving, clips().labels, LAYOUT, 1)
    with_a_pose = Posture.fit([*moving, idle], np.append(clips().labels, 8), LAYOUT, 1)
    for body in (frozen, idle):
        assert (actions.oddity(body, LAYOUT), with_a_pose.oddity(body, LAYOUT)) == ("motionless", None)
    assert {actions.oddity(body, LAYOUT) for body in moving} == {None}


def test_a_trained_run_knows_new_clips_of_its_classes_and_not_others(tmp_path):
    store = synthetic_clips(train=12, test=8)
    taught = store.subset(store.labels < 6)
    options = {"widths": (16, 32), "frames": 8, "epochs": 30, "optimizer": "adamw", "learning_rate": 0.01}
    with torch.random.fork_rng():
        recognizer = Recognizer.load(train(tmp_path, taught, validation=0, **options))
    test = store.splits["test"]
    predictions = recognizer.predict_batch(store[i] for i in test)
    known, familiarity = np.array([(it.known, it.familiarity) for it in predictions]).T
    new = store.labels[test] >= 6
    assert known[~new].mean() >= 0.9
    assert (familiarity[~new, None] > familiarity[new]).mean() > 0.8
    flipped = recognizer.predict_batch(store[i].points * [1, -1, 1] for i in test)
    assert not any(it.known for it in flipped)


def test_a_loose_class_is_as_familiar_as_a_tight_one():
    rng, labels = np.random.default_rng(0), np.arange(900) % 3
    embeddings = 4 * np.eye(24)[labels] + rng.normal(size=(900, 24)) * np.array([0.2, 0.5, 1.0])[labels, None]
    familiarity = Prototypes.fit(embeddings, labels).familiarity(embeddings)
    assert [np.median(familiarity[labels == i]) for i in range(3)] == pytest.approx([1, 1, 1], abs=0.02)
