"""Cross-validation: what each model sees, what is scored, and what a stop or a second run may do."""

import csv
import io
import json
import os
import pickle
import shutil
from dataclasses import replace

import numpy as np
import pytest

import astm_fast
from astm_fast import Recognizer
from astm_fast.data.synthetic import synthetic_recordings
from astm_fast.evaluation.rows import score_rows
from astm_fast.training import Evaluator, Run, compare, evaluate
from astm_fast.training.folds import FoldJob
from tests.cli.test_training_commands import cli
from tests.training.tiny import FOLDED, SMALL_WINDOWS, clips, few_clips, train, write_people


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_people(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="module")
def folded(data, tmp_path_factory):
    return train(tmp_path_factory.mktemp("folded"), data, **FOLDED)


def files(folder):
    found = (path for path in folder.rglob("*") if path.is_file() and "tensorboard" not in path.parts)
    return {str(path.relative_to(folder)): path.read_bytes() for path in found}


def test_every_clip_is_tested_once_by_a_model_that_has_not_seen_its_person(folded):
    everything = set(folded.splits()["train"])
    assert len(everything) == 18 and not folded.splits()["test"]
    tested = []
    for fold in folded.folds():
        listed = fold.run.splits()
        assert set(listed["train"]) == everything - set(listed["test"]) == everything - set(fold.clips)
        assert {clip.split("/")[1][:2] for clip in listed["test"]} == {fold.name}
        tested += listed["test"]
    assert sorted(tested) == sorted(everything)


def test_the_pooled_score_is_that_of_the_folds_own_answers(folded, data):
    scores, own = Evaluator(folded).scores(), [fold.run.scores()["test"] for fold in folded.folds()]
    for fold in folded.folds():
        predictions = Recognizer.load(fold.run).predict_batch(data / f"{clip}.npy" for clip in fold.clips)
        rows = [scores.ids.index(clip) for clip in fold.clips]
        np.testing.assert_allclose(
            scores.probabilities[rows], [p.probabilities for p in predictions], atol=1e-4
        )
    summary, top1 = folded.scores()["folds"], [fold["top1"] for fold in own]
    assert summary == evaluate(folded) == evaluate(folded, data) == evaluate(folded, split="folds")
    assert (summary["clips"], summary["duplicates"]) == (18, 0)
    assert summary["top1"] == pytest.approx(np.mean(top1))
    assert summary["spread"]["sd"] == pytest.approx(np.std(top1, ddof=1))
    assert [fold["name"] for fold in summary["folds"]] == ["p0", "p1", "p2"]
    assert [fold["top1"] for fold in summary["folds"]] == top1
    assert evaluate(folded.folds()[1].run) == own[1]


def test_the_final_model_is_scored_only_on_new_clips_or_with_a_word(folded, data, tmp_path):
    assert "not by the final model" in cli("evaluate", folded).stdout
    assert (
        "18 of these clips are copies of a training clip" in cli("evaluate", folded, "--split", "all").stdout
    )
    more = shutil.copytree(data, tmp_path / "more")
    np.save(more / clips(1)[0].label / "p7_0.npy", clips(1)[0].points[0])
    evaluator = Evaluator(folded, more)
    assert (evaluator.split, evaluator.scores().ids) == ("test", [f"{clips(1)[0].label}/p7_0"])


def test_a_row_for_each_clip(folded):
    rows = list(csv.DictReader(io.StringIO(cli("evaluate", folded, "--csv").stdout)))
    assert {row["clip"]: row["fold"] for row in rows} == {c: f.name for f in folded.folds() for c in f.clips}
    assert all(row["label"] == row["clip"].split("/")[0] for row in rows)
    assert all((row["right"] == "True") == (row["label"] == row["predicted"]) for row in rows)
    assert np.mean([row["right"] == "True" for row in rows]) == folded.scores()["folds"]["top1"]


def test_the_datas_own_test_clips_stay_aside_unless_pooled(tmp_path, capsys):
    store, settings = few_clips(), FOLDED | {"folds": 2, "group": None, "layout": None}
    run = astm_fast.train(store, tmp_path / "a", widths=(8,), frames=4, **settings)
    assert "own 6 test clips stay aside" in capsys.readouterr().out
    assert (run.scores()["folds"]["clips"], run.scores()["test"]["clips"]) == (12, 6)
    assert evaluate(run, store) == run.scores()["test"]
    seen = {clip for fold in run.folds() for split in fold.run.splits().values() for clip in split}
    assert seen == set(run.splits()["train"])
    pooled = train(tmp_path / "b", store, pool_splits=True, **settings)
    assert list(pooled.scores()) == ["folds"] and evaluate(pooled, store)["clips"] == 18


def test_no_fold_tests_a_person_whom_the_starting_weights_have_seen(data, tmp_path, capsys):
    some = few_clips().subset(np.isin(np.arange(18), [0, 1]))  # two of the six clips of p0
    start = train(tmp_path / "start", replace(some, splits={"train": np.arange(2)}), validation=0)
    run = astm_fast.train(data, tmp_path / "tuned", init=start, **FOLDED)
    assert "6 clips are in no fold" in capsys.readouterr().out
    assert {fold.name: len(fold.run.splits()["train"]) for fold in run.folds()} == {"p1": 12, "p2": 12}
    assert (evaluate(run)["clips"], evaluate(run)["duplicates"], len(run.splits()["train"])) == (12, 0, 18)


def test_recordings(tmp_path):
    store = synthetic_recordings(train=3, test=1)
    store = replace(store, splits={"train": np.arange(len(store))})
    run = train(tmp_path, store, **SMALL_WINDOWS | {"folds": 2, "epochs": 1, "validation": 0})
    summary, own = run.scores()["folds"], [fold.run.scores()["test"] for fold in run.folds()]
    assert (summary["recordings"], summary["found"]) == (4, sum(fold["found"] for fold in own))
    assert summary["interval"][0] <= summary["f1"]["0.5"] <= summary["interval"][1]
    assert [fold["f1"] for fold in summary["folds"]] == [fold["f1"]["0.5"] for fold in own]
    rows, (row,) = score_rows(Evaluator(run, store)), compare(run, data=store)["rows"]
    assert len(rows) == 4 and sum(row["actions"] for row in rows) == summary["actions"]
    assert (row["score"], *row["interval"]) == pytest.approx((summary["f1"]["0.5"], *summary["interval"]))


@pytest.mark.parametrize(
    "file", ["folds.json", "folds/1/splits.json", "folds/2/scores.json", "model.safetensors", "scores.json"]
)
def test_it_resumes_to_the_same_bytes(file, folded, data, tmp_path, monkeypatch):
    def die_at_the_file(source, target, real=os.replace):
        if target == tmp_path / file:
            raise KeyboardInterrupt
        real(source, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "replace", die_at_the_file)
        train(tmp_path, data, **FOLDED)
    if file == "folds/2/scores.json":
        with pytest.raises(ValueError, match="already holds a run"):
            train(tmp_path, data, **FOLDED)
        with pytest.raises(ValueError, match="started with folds 'group' and cannot resume with 2"):
            astm_fast.train(data, tmp_path, resume=True, folds=2)
        with pytest.raises(ValueError, match="still training its folds"):
            evaluate(tmp_path)
    resumed = train(tmp_path, data, resume=True, **FOLDED)
    for ours, theirs in [
        (resumed, folded),
        *((a.run, b.run) for a, b in zip(resumed.folds(), folded.folds(), strict=False)),
    ]:
        assert (ours.checkpoint.read_bytes(), ours.scores()) == (
            theirs.checkpoint.read_bytes(),
            theirs.scores(),
        )


def test_a_fold_is_a_job_of_its_own(folded, data, tmp_path, monkeypatch):
    jobs, real = [], FoldJob.train

    def only_collect(job, relay):
        jobs.append(pickle.dumps(job))
        raise KeyboardInterrupt

    monkeypatch.setattr(FoldJob, "train", only_collect)
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, data, **FOLDED)
    before = files(tmp_path)
    real(pickle.loads(jobs[0]))
    assert {name: own for name, own in files(tmp_path).items() if not name.startswith("folds/1/")} == before
    assert files(tmp_path / "folds/1")["model.safetensors"] == folded.folds()[0].run.checkpoint.read_bytes()


def test_overwriting_keeps_the_old_folds_until_the_end_and_other_files_for_good(folded, data, tmp_path):
    out = shutil.copytree(folded, tmp_path / "run")
    (out / "folds/3/notes.txt").write_text("mine")
    before, settings = files(out), FOLDED | {"folds": 2}
    with pytest.raises(ZeroDivisionError):
        train(out, data, overwrite=True, callbacks=[lambda epoch: 1 / (epoch.fold == "1")], **settings)
    assert before.items() <= files(out).items()
    assert len(astm_fast.train(out=out, resume=True, quiet=True).folds()) == len(evaluate(out)["folds"]) == 2
    assert list(files(out / "folds/3")) == ["notes.txt"]
    assert not train(out, data, overwrite=True, **settings | {"folds": None}).folds()
    assert [name for name in files(out) if name.startswith("folds")] == ["folds/3/notes.txt"]


def test_folds_made_by_hand_are_not_replaced(folded, data, tmp_path):
    shutil.copytree(folded.folds()[0].run, tmp_path / "folds/2")
    before = files(tmp_path / "folds")
    with pytest.raises(ValueError, match="stands where this run's folds would go"):
        train(tmp_path, data, overwrite=True, **FOLDED)
    assert files(tmp_path / "folds") == before and not Run(tmp_path).exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"folds": 1}, "2 or more, or group"),
        ({"folds": "subject"}, "a whole number or group"),
        ({"folds": 4}, "finds only 3"),
        ({"group": "^[^/]+"}, "each class lies in a single fold"),
        ({"folds": None, "pool_splits": True}, "needs --folds"),
        ({"init": True}, "3 of the 3 have trained the run that --init names"),
    ],
)
def test_what_cannot_be_cross_validated_is_refused_at_once(changes, message, folded, data, tmp_path):
    with pytest.raises(ValueError, match=message):
        train(tmp_path / "run", data, **FOLDED | changes | ({"init": folded} if "init" in changes else {}))
    assert not (tmp_path / "run").exists()


def test_the_command(data, tmp_path):
    flags = "--folds 2 --epochs 1 --layout kinect20 --set widths=8 --set frames=4 --no-report"
    output = cli("train", data, "--out", tmp_path, *flags.split()).stdout
    assert "Fold 2 of 2: top-1" in output and "Top-1 over 2 folds" in output
    assert json.loads(cli("evaluate", tmp_path, "--json").stdout) == Run(tmp_path).scores()["folds"]
