"""What becomes of a clip that is like nothing taught: in predictions, timelines, streams and commands."""

import csv
import io
import json
import warnings
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from astm_fast.inference import Recognizer
from astm_fast.inference.export import Pipeline
from astm_fast.runs.spec import under
from astm_fast.training import load_checkpoint, save_checkpoint
from tests.cli.test_inference_commands import run_command
from tests.inference import tiny
from tests.training.test_checkpoint import VERSION_2
from tests.training.tiny import SMALL_WINDOWS, clips, recordings, train

UPRIGHT = clips()[6].points[0, :40]
FLIPPED = UPRIGHT * np.float32([1, -1, 1])


@pytest.fixture(scope="module")
def recognizer():
    return Recognizer.load(VERSION_2)


def test_an_unknown_clip_keeps_its_likeliest_class(recognizer):
    upright, flipped = recognizer.predict_batch([UPRIGHT, FLIPPED])
    assert (upright.known, upright.oddity) == (True, None)
    assert (flipped.known, flipped.oddity, flipped.familiarity) == (False, "upside down", 0)
    assert flipped.label == recognizer.classes[flipped.probabilities.argmax()]
    assert "known=False" in repr(flipped) and "known" not in repr(upright)


def test_a_checkpoint_with_fewer_members_still_tells(tmp_path):
    checkpoint = load_checkpoint(VERSION_2)
    checkpoint.members = checkpoint.members[1:]
    alone = Recognizer.load(save_checkpoint(checkpoint, tmp_path))
    stored = under(load_file(VERSION_2), "prototypes.1.")
    whitened = (alone.embed(UPRIGHT) - stored["centre"]) @ stored["whitening"]
    expected = (stored["directions"] @ whitened).max() / np.linalg.norm(whitened)
    assert alone.predict(UPRIGHT).familiarity == pytest.approx(expected, abs=1e-5)


def test_exported_probabilities_are_the_calibrated_ones(recognizer):
    exported = Pipeline(recognizer)(torch.from_numpy(UPRIGHT)[None, None])[0].numpy()
    raw = Recognizer(replace(recognizer.checkpoint, temperature=1.0)).predict(UPRIGHT)
    np.testing.assert_allclose(exported, recognizer.predict(UPRIGHT).probabilities, atol=1e-4)
    assert np.abs(exported - raw.probabilities).max() > 0.01


def test_a_timeline_has_no_label_there(recognizer):
    segments = recognizer.timeline(np.concatenate([UPRIGHT, FLIPPED, FLIPPED, UPRIGHT]), 20, 4)
    labelled = {t for it in segments for t in range(it.start, it.end)}
    assert {*range(20), *range(140, 160)} <= labelled and labelled.isdisjoint(range(60, 100))


def test_a_stream_gives_no_answer_there_unless_it_is_asked_to(recognizer):
    frames = np.concatenate([UPRIGHT, FLIPPED, UPRIGHT])
    plain, asked = recognizer.stream(20, 4), recognizer.stream(20, 4, unknown=True)
    answers = [(plain.push(pose, [7]), asked.push(pose, [7])) for pose in frames]
    assert [(list(answers[t][0]), answers[t][1][7].known) for t in (39, 79, 119)] == [
        ([7], True),
        ([], False),
        ([7], True),
    ]


def streamed(recognizer, points, **options):
    stream = recognizer.stream(**options)
    return [prediction for pose in points for prediction in stream.push(pose).values()]


def test_the_limit_can_be_set_everywhere(recognizer, tmp_path):
    familiarity, sure = recognizer.predict(UPRIGHT).familiarity, Recognizer(tiny.sure(recognizer.checkpoint))
    known = [recognizer.predict(UPRIGHT, min_familiarity=familiarity + step).known for step in (-0.01, 0.01)]
    assert known == [True, False]
    for points, limit, found in [(UPRIGHT, None, True), (UPRIGHT, 9, False), (FLIPPED, 0, True)]:
        assert bool(sure.timeline(points, 20, min_familiarity=limit)) == found
        assert bool(streamed(sure, points, window=20, min_familiarity=limit)) == found
    for bad in (-1, np.nan, "0.5"):
        with pytest.raises(ValueError, match="min_familiarity must be"):
            recognizer.predict(UPRIGHT, min_familiarity=bad)
    np.save(tmp_path / "a.npy", UPRIGHT)
    command = "predict", VERSION_2, "--min-familiarity", 9
    assert "unknown;" in run_command(*command, tmp_path / "a.npy").stdout
    assert not run_command(*command, tmp_path / "a.npy", "--timeline", "--window", 20).stdout
    live = run_command(*command, "-", "--window", 40, input="\n".join(map(json.dumps, UPRIGHT.tolist())))
    assert json.loads(live.stdout.splitlines()[-1])["people"][0]["label"] == "unknown"


@pytest.mark.filterwarnings("ignore:.*one label may not do")
def test_a_run_of_recordings_finds_nothing_in_what_is_no_upright_body(tmp_path):
    checkpoint = load_checkpoint(train(tmp_path, recordings(), **SMALL_WINDOWS, epochs=1))
    for member in checkpoint.members:
        member.model.head.classifier.bias.data[0] += 20  # it sees the first action in anything
    eager, points = Recognizer(checkpoint), recordings()[0].points[0, :200]
    assert eager.timeline(points) and streamed(eager, points) and eager.predict(points).known
    assert not (eager.timeline(points, min_familiarity=2) or streamed(eager, points, min_familiarity=2))
    noise = np.random.default_rng(0).normal(size=points.shape).astype(np.float32)
    for odd, oddity in [(noise, "not a body"), (points * np.float32([1, -1, 1]), "upside down")]:
        assert not (eager.timeline(odd) or streamed(eager, odd) or eager.predict(odd).known)
        assert eager.predict(odd).oddity == oddity and eager.timeline(odd, min_familiarity=0)
        window = torch.from_numpy(odd[: checkpoint.framing.window])[None, None]
        assert not Pipeline(eager, True)(window)[1].any()


def test_commands_print_unknown(recognizer, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("a.npy", UPRIGHT)
    np.save("b.npy", FLIPPED)
    label, likeliest = (recognizer.predict(it).label for it in (UPRIGHT, FLIPPED))
    command = ("predict", VERSION_2, "a.npy", "b.npy")
    lines = run_command(*command).stdout.splitlines()
    assert lines[0].startswith(f"a.npy: {label} ")
    assert lines[1].startswith(f"b.npy: unknown (upside down); the likeliest: {likeliest} ")
    rows = json.loads(run_command(*command, "--json").stdout)
    assert [(it["label"], it["known"], it["top"][0]["label"]) for it in rows] == [
        (label, True, label),
        ("unknown", False, likeliest),
    ]
    _, row = csv.DictReader(io.StringIO(run_command(*command, "--csv").stdout))
    assert (row["label"], row["known"], row["likeliest"]) == ("unknown", "False", likeliest)
    timeline = run_command(*command, "--timeline")
    assert "b.npy" not in timeline.stdout and "b.npy: no action was found" in timeline.stderr
    live = run_command(
        "predict", VERSION_2, "-", "--window", 40, input="\n".join(map(json.dumps, FLIPPED.tolist()))
    )
    (person,) = json.loads(live.stdout.splitlines()[-1])["people"]
    assert (person["label"], person["known"]) == ("unknown", False)


def test_a_long_recording_points_to_the_timeline_and_a_padded_clip_does_not(recognizer, tmp_path):
    np.save(tmp_path / "long.npy", np.concatenate([UPRIGHT + take / 100 for take in range(10)]))
    with pytest.warns(UserWarning, match="400 frames.*--timeline"):
        recognizer.predict(tmp_path / "long.npy")
    assert "--timeline" in run_command("predict", VERSION_2, tmp_path / "long.npy").stderr
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert recognizer.predict(np.pad(UPRIGHT, [(0, 360), (0, 0), (0, 0)])).frames == 40
        recognizer.timeline(tmp_path / "long.npy")
        Recognizer(replace(recognizer.checkpoint, long_frames=300)).predict(tmp_path / "long.npy")
