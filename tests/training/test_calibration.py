import shutil
from dataclasses import replace

import numpy as np
import pytest
from scipy.special import softmax

from astm_fast.inference import Recognizer
from astm_fast.training import Evaluator, calibrate, load_checkpoint, save_checkpoint
from astm_fast.training.calibration import _draws, expected_temperature, fit_temperature
from tests.training.test_resume import after_steps, interrupt
from tests.training.tiny import clips, train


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
    assert np.bincount(labels[np.concatenate(rounds)]).tolist() == [341, 341, 8]
