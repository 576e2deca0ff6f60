"""Classes that are added without training, and the class "unknown": in Python, in files and in commands."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

from astm_fast.data import ClipStore
from astm_fast.data.synthetic import synthetic_clips
from astm_fast.evaluation import evaluate
from astm_fast.export import Pipeline, export
from astm_fast.inference import Recognizer
from astm_fast.training import calibrate, load_checkpoint
from tests.cli.test_inference_commands import run_command
from tests.inference import tiny
from tests.training.test_checkpoint import VERSION_2
from tests.training.tiny import train, write_folder

STORE = synthetic_clips(train=12, test=8)
NEW, NEXT = STORE.classes[6:]
QUICK = {"widths": (16, 32), "frames": 8, "epochs": 30, "optimizer": "adamw", "learning_rate": 0.01}


def clips_of(name, split="test"):
    return [STORE[i] for i in STORE.splits[split] if STORE[i].label == name]


def share_right(recognizer, *names):
    clips = [clip for name in names for clip in clips_of(name)]
    said = [p.label if p.known else None for p in recognizer.predict_batch(clips)]
    return np.mean([label == clip.label for label, clip in zip(said, clips, strict=True)])


def assert_same_answers(got, expected):
    assert got.classes == expected.classes
    for clip in (clips_of(name)[0] for name in STORE.classes):
        tiny.assert_same(got.predict(clip), expected.predict(clip), 1e-3)
        assert got.predict(clip).familiarity == pytest.approx(expected.predict(clip).familiarity, abs=1e-3)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train(tmp_path_factory.mktemp("run"), STORE.subset(STORE.labels < 6), validation=0, **QUICK)


@pytest.fixture(scope="module")
def six(run):
    return Recognizer.load(run)


@pytest.fixture(scope="module")
def seven(six):
    return six.with_class(NEW, clips_of(NEW, "train")[:3])


def test_a_run_knows_new_clips_of_its_classes_and_rejects_some_of_others(six):
    known = np.array([p.known for p in six.predict_batch(STORE[i] for i in STORE.splits["test"])])
    untaught = STORE.labels[STORE.splits["test"]] >= 6
    assert known[~untaught].mean() >= 0.9 and known[untaught].mean() <= 0.75
    assert not any(p.known for p in six.predict_batch(clip.points * [1, -1, 1] for clip in clips_of(NEW)))


def test_classes_are_added_in_turn_and_the_old_ones_keep_their_answers(six, seven):
    eight = seven.with_class(NEXT, clips_of(NEXT, "train")[:3])
    assert (six.classes, seven.classes, eight.classes) == (
        STORE.classes[:6],
        STORE.classes[:7],
        STORE.classes,
    )
    assert share_right(eight, NEW, NEXT) >= 0.8
    assert share_right(eight, *six.classes) >= share_right(six, *six.classes) - 0.05
    before, after = (r.predict(STORE[0]).probabilities[:6] for r in (six, eight))
    np.testing.assert_allclose(after / after.sum(), before, atol=1e-5)
    assert NEW in {action.label for action in seven.timeline(clips_of(NEW)[0])}


def test_an_added_class_makes_its_posture_known(six):
    lying = [clip.points[..., [1, 0, 2]] for clip in clips_of(NEW)]
    assert six.predict(lying[3]).oddity == "lying"
    prediction = six.with_class("on the floor", lying[:3]).predict(lying[3])
    assert (prediction.label, prediction.known) == ("on the floor", True)


def test_files_and_both_engines_give_the_same_answers(six, seven, tmp_path):
    assert_same_answers(Recognizer.load(seven.save(tmp_path / "seven")), seven)
    for name, recognizer in {"six": six, "seven": seven}.items():
        export(recognizer, tmp_path / f"{name}.astm")
    assert_same_answers(Recognizer.load(tmp_path / "seven.astm"), seven)
    native = Recognizer.load(tmp_path / "six.astm").with_class(NEW, clips_of(NEW, "train")[:3])
    assert_same_answers(Recognizer.load(native.save(tmp_path / "again.astm")), seven)


def test_added_examples_are_rejected_also_by_the_graph(seven):
    rejecting = seven.with_class("Unknown", clips_of(STORE.classes[0], "train")[:3])
    rejecting = rejecting.with_class("unknown", clips_of(NEXT, "train")[:3])
    assert rejecting.classes == seven.classes
    assert not any(p.known for p in rejecting.predict_batch(clips_of(NEXT)))
    for clip in (clips_of(name)[0] for name in STORE.classes[5:]):
        probabilities, familiarity, _ = Pipeline(rejecting, True)(torch.from_numpy(clip.points)[None])
        expected = rejecting.predict(clip.points)
        np.testing.assert_allclose(probabilities[0], expected.probabilities, atol=1e-3)
        assert familiarity.item() == pytest.approx(expected.familiarity, abs=1e-3)


def test_an_old_checkpoint_takes_a_class_and_keeps_one_named_unknown():
    old = load_checkpoint(VERSION_2)
    named = Recognizer(replace(old, classes=["unknown", *old.classes[1:]]))
    assert named.with_class("new", clips_of(NEW)).classes == ["unknown", *old.classes[1:], "new"]


def test_what_cannot_be_added_is_refused(six, of_frames, one_slot, tmp_path):
    clips = clips_of(NEW)
    for recognizer, name, sources, message in [
        (six, six.classes[0].upper(), clips, "already has the class"),
        (six, " ", clips, "needs a name"),
        (six, NEW, [], "at least one clip"),
        (six, NEW, [clips[0], np.zeros((9, 20, 3))], "clip 1.*nobody"),
        (of_frames, NEW, clips, "a class for each frame"),
        (one_slot, NEW, clips, "calibrated"),
    ]:
        with pytest.raises(ValueError, match=message):
            recognizer.with_class(name, sources)
    with pytest.raises(ValueError, match="export"):
        six.save(tmp_path / "model.astm")


def test_the_command_leaves_its_source_alone_and_its_run_can_be_scored(run, seven, tmp_path):
    source, out = shutil.copytree(run, tmp_path / "source"), tmp_path / "out"
    data = write_folder(tmp_path / "data", STORE.subset(STORE.labels < 7))
    command = "add-class", source, NEW, *sorted((data / NEW).iterdir())[:3]
    assert "--out" in run_command(*command, code=1).stderr
    for taken in (source, source / "model.safetensors"):
        assert "already exists" in run_command(*command, "--out", taken, code=1).stderr
    assert "gone.npy" in run_command(*command, "gone.npy", "--out", out, code=1).stderr
    run_command(*command, "--out", out)
    run_command(*command, "--out", tmp_path / "out.astm")
    assert (source / "model.safetensors").read_bytes() == run.checkpoint.read_bytes()
    assert_same_answers(Recognizer.load(tmp_path / "out.astm"), Recognizer.load(out))

    scores = json.loads(run_command("evaluate", out, data, "--json").stdout)
    assert scores["clips"] == 6 * 8 + 17 and scores["per_class"][NEW]["recall"] >= 0.8
    with pytest.raises(ValueError, match="has added classes"):
        calibrate(out)
    run_command(*command, "--overwrite")
    assert Recognizer.load(source).classes == seven.classes


def test_the_command_replaces_a_run_as_a_whole_and_nobody_elses_files(run, tmp_path):
    data = write_folder(tmp_path / "data", STORE.subset(STORE.labels == 6))
    clips, own = sorted((data / NEW).iterdir())[:3], tmp_path / "project"
    own.mkdir()
    for name in ("settings.yaml", "scores.json"):
        (own / name).write_text("mine")
    refused = run_command("add-class", run, NEW, *clips, "--out", own, "--overwrite", code=1)
    assert "not a run's" in refused.stderr
    run_command("add-class", run, NEW, *clips, "--out", own / "model.safetensors")
    run_command("add-class", own, NEXT, *clips, "--overwrite")
    assert Recognizer.load(own).classes[-2:] == [NEW, NEXT]
    others = {path.name: path.read_text() for path in own.iterdir() if path.name != "model.safetensors"}
    assert others == {"settings.yaml": "mine", "scores.json": "mine"}

    folder = shutil.copytree(run, tmp_path / "folder")
    (folder / "report.html").write_text("of the model before")
    run_command("add-class", folder / "model.safetensors", NEW, *clips, "--overwrite")
    assert [path.name for path in folder.glob("*.[ch]*")] == ["metrics.csv"]
    run_command("add-class", own, "third", *clips, "--out", folder, "--overwrite")
    assert [path.name for path in folder.glob("[!.]*.*")] == ["model.safetensors"]


def test_a_class_named_unknown_is_learnt_as_what_to_reject(tmp_path):
    names = [*STORE.classes[:2], "UNKNOWN", *STORE.classes[3:]]
    store = replace(STORE, classes=names).subset(STORE.labels < 5)
    run = train(tmp_path, store, **QUICK)
    recognizer, scores = Recognizer.load(run), run.scores()["test"]
    assert recognizer.classes == list(scores["per_class"]) == names[:2] + names[3:5]
    assert not any(p.known for p in recognizer.predict_batch(clips_of(STORE.classes[2])))
    assert (scores["clips"], scores["unknown_examples"]) == (32, {"clips": 8, "rejected": 1})
    assert scores["top1_known"] == share_right(recognizer, *recognizer.classes) >= 0.8


def test_evaluation_counts_unknown_clips_as_prediction_does(run, six, tmp_path):
    store = replace(STORE, classes=[*STORE.classes[:7], "unknown"]).subset(STORE.labels != 6)
    taught = [clip for name in six.classes for clip in clips_of(name)]
    scores = evaluate(run, store, device="cpu", min_familiarity=0.95)
    known = [p.known for p in six.predict_batch(taught, min_familiarity=0.95)]
    assert (
        0 < scores["unknown"] == pytest.approx(1 - np.mean(known)) and scores["top1_known"] < scores["top1"]
    )
    assert (scores["clips"], scores["unknown_examples"]["clips"]) == (48, 8)
    only = write_folder(tmp_path, store.subset(np.array([clip.label == "unknown" for clip in store])))
    assert "Of 20 clips of the class unknown" in run_command("evaluate", run, only).stdout


@pytest.mark.parametrize("count", [1, 2])
def test_very_few_clips_give_a_limit_that_knows_them(count, tmp_path):
    taught = np.concatenate([np.flatnonzero(STORE.labels == label)[:count] for label in range(3)])
    store = replace(
        STORE.subset(np.isin(np.arange(len(STORE)), taught)), splits={"train": np.arange(3 * count)}
    )
    recognizer = Recognizer.load(train(tmp_path, store, validation=0, **QUICK))
    assert all(p.known for p in recognizer.predict_batch(store))


def test_a_view_that_few_training_clips_show_is_known_also_mirrored(tmp_path):
    lying = [[0, -1, 0], [1, 0, 0], [0, 0, 1]]
    clips = [clip for name in STORE.classes[:2] for clip in clips_of(name, "train") + clips_of(name)]
    clips = [
        clip if i % 10 else replace(clip, points=clip.points @ np.float32(lying))
        for i, clip in enumerate(clips)
    ]
    store = ClipStore.from_clips(clips, splits={"train": range(39), "test": [39]})
    recognizer = Recognizer.load(train(tmp_path, store, validation=0, mirror=0.5, **QUICK))
    sides = np.arange(STORE.layout.num_joints)
    for left, right in STORE.layout.pairs:
        sides[[left, right]] = right, left
    mirrored = [clip.points[:, :, sides] * [-1, 1, 1] for clip in clips]
    assert np.mean([p.known for p in recognizer.predict_batch([*clips, *mirrored])]) >= 0.97
    assert all(p.known for p in recognizer.predict_batch([*clips[::10], *mirrored[::10]]))
