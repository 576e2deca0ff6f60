"""Scoring a run on uncut recordings."""

import json
from dataclasses import replace

import numpy as np
import pytest

from astm_fast.checkpoint import save_checkpoint
from astm_fast.data import Clip, ClipStore
from astm_fast.evaluation.selection import _named_sources
from astm_fast.inference import Recognizer
from astm_fast.report import write_report
from astm_fast.training import Evaluator, evaluate
from tests.cli.test_inference_commands import run_command
from tests.inference.tiny import CLASSES, checkpoint, frame_checkpoint, recording, sure
from tests.training.tiny import SMALL_WINDOWS, clips, recordings, train, write_folder


def write_recordings(folder, actions):
    """Two recordings. `actions` gives the (start, end, label) of each one's points."""
    folder.mkdir()
    rows = ["file,start_frame,end_frame,label"]
    for seed in (0, 4):
        np.save(folder / f"{seed}.npy", recording(seed))
        rows += [f"{seed}.npy,{start},{end},{label}" for start, end, label in actions(recording(seed))]
    (folder / "annotations.csv").write_text("\n".join(rows), encoding="utf-8")
    return folder


@pytest.mark.parametrize("make", [frame_checkpoint, lambda: sure(checkpoint())])
def test_a_runs_own_timelines_score_full_marks(make, tmp_path):
    run = save_checkpoint(make(), tmp_path / "run")
    model = Recognizer.load(run)
    data = write_recordings(
        tmp_path / "data", lambda x: [(it.start, it.end, it.label) for it in model.timeline(x)]
    )
    scores = json.loads(run_command("evaluate", run, data, "--split", "all", "--json").stdout)
    assert (scores["recordings"], scores["frame_accuracy"]) == (2, 1)
    assert scores["f1"] == scores["map"] == {"0.1": 1, "0.25": 1, "0.5": 1}
    assert "100.0% of the frames" in run_command("evaluate", run, data, "--split", "all").stdout
    assert evaluate(run, data, split="all", fps=30)["frame_accuracy"] < 1
    assert evaluate(run, data, split="all", precision="bf16")["frame_accuracy"] > 0.8


def test_what_cannot_be_scored_is_refused(tmp_path):
    run = save_checkpoint(frame_checkpoint(), tmp_path / "run")
    data = write_recordings(tmp_path / "data", lambda _: [(0, 9, "juggle")])
    with pytest.raises(ValueError, match="does not know, such as 'juggle'"):
        evaluate(run, data, split="all")
    with pytest.raises(ValueError, match="for cut clips"):
        evaluate(run, data, split="all", corrupt="rnd")
    with pytest.raises(ValueError, match="has no annotations"):
        evaluate(run, write_folder(tmp_path / "clips"), split="all")


def run_on_cuts(out, cuts):
    """`cuts` has, for some of the `recordings`: a name for its clips, and the frames added to their ends."""
    store = recordings()
    cut = [
        Clip(1000 * store.excerpt(i, start, end + more), store.layout, name=f"{name}_{start}", label=label)
        for i, (name, more) in cuts.items()
        for start, end, label in store.annotations[i].actions
    ]
    data = ClipStore.from_clips([*cut, clips()[0]], splits={"train": range(len(cut)), "test": [len(cut)]})
    return train(out, data, streams="joint", epochs=1, validation=0)


@pytest.mark.parametrize("split_by", ["data", "random"])
def test_recordings_that_training_clips_were_cut_from_are_not_scored(split_by, tmp_path):
    named = [replace(it, file=f"day {i}") for i, it in enumerate(recordings().annotations)]
    store = replace(recordings(), annotations=named, splits={"test": np.arange(4)}, split_by=split_by)
    run = run_on_cuts(tmp_path, {0: ("a", 0), 1: ("b", 1), 3: ("day_3", 5)})
    with pytest.warns(UserWarning, match="cut from 3 of the 4 test recordings"):
        assert Evaluator(run, store).indices.tolist() == [2]
    assert len(Evaluator(run, store, "all").indices) == 4


def test_a_run_keeps_its_named_annotations_for_its_own_recordings(tmp_path, monkeypatch):
    for i, folder in enumerate(["data/train", "data/train", "data/val", "data/test"]):
        (tmp_path / folder).mkdir(parents=True, exist_ok=True)
        np.save(tmp_path / folder / f"{i}.npy", recordings()[i].points[0])
    rows = [(i, *action) for i in range(4) for action in recordings().annotations[i].actions]
    lines = ["file,start_frame,end_frame,label", *(",".join(map(str, row)) for row in rows)]
    (tmp_path / "coded.csv").write_text("\n".join(lines))
    with monkeypatch.context() as patch:
        patch.chdir(tmp_path)
        run = train(tmp_path / "run", "data", annotations="coded.csv", epochs=1, **SMALL_WINDOWS)
    assert evaluate(run)["actions"] == len(recordings().annotations[3].actions)

    (tmp_path / "other").mkdir()
    np.save(tmp_path / "other/3.npy", recordings()[3].points[0])
    (tmp_path / "other/annotations.csv").write_text(f"{lines[0]}\n{lines[-1]}")
    assert Evaluator(run, tmp_path / "other", "all").summary()["actions"] == 1


def test_a_run_that_starts_from_clips_of_its_test_recordings_gets_no_test_score(tmp_path):
    source = run_on_cuts(tmp_path / "clips", {0: ("a", 0), 3: ("b", 0)})
    data = tmp_path / "data"
    rows = ["file,start_frame,end_frame,label"]
    for i, folder in enumerate(["train", "train", "val", "test"]):
        (data / folder).mkdir(parents=True, exist_ok=True)
        np.save(data / folder / f"{i}.npy", recordings()[i].points[0])
        rows += [f"{i},{start},{end},{label}" for start, end, label in recordings().annotations[i].actions]
    (data / "annotations.csv").write_text("\n".join(rows))
    settings = SMALL_WINDOWS | {"streams": "joint", "epochs": 1, "init": source}
    with pytest.warns(UserWarning, match="cut from 1 of the 1 test recordings"):
        run = train(tmp_path / "tuned", data, **settings)
    assert list(run.scores()) == ["val"]
    with pytest.raises(ValueError, match="cut from each of its test recordings"):
        evaluate(run)
    assert "Scores on validation recordings" in write_report(run).read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("clip", "files", "sources"),
    [
        ("train/wave/S01-E01 (3)", ["test/s01_e01", "test/s01_e02"], ["test/s01_e01"]),
        ("monday/wave/1", ["monday", "tuesday"], ["monday"]),
        ("wave/take_10_2", ["take", "take_1", "take_10"], ["take_10"]),
        ("train/wave/take_1", ["train/take_1", "test/take_1"], ["train/take_1"]),
        ("train/wave/wave_1", ["1", "wave", "wave_1", "train"], []),
    ],
)
def test_a_clip_is_named_after_its_recording(clip, files, sources):
    assert (
        _named_sources(files, {"train": {clip: ["wave", "0"]}, "test": {"tuesday_1": ["wave", "0"]}})
        == sources
    )


def test_classes_without_a_true_action_are_named_in_the_score(tmp_path):
    run = save_checkpoint(frame_checkpoint(), tmp_path / "run")
    data = write_recordings(tmp_path / "data", lambda _: [(0, 9, CLASSES[0])])
    assert evaluate(run, data, split="all")["untested"] == CLASSES[1:-1]
