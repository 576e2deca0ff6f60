"""Scoring a run on uncut recordings."""

import json

import numpy as np
import pytest

from astm_fast.checkpoint import save_checkpoint
from astm_fast.inference import Recognizer
from astm_fast.training import evaluate
from tests.cli.test_inference_commands import run_command
from tests.inference.tiny import checkpoint, frame_checkpoint, recording, sure
from tests.training.tiny import write_folder


def write_recordings(folder, actions):
    """Two recordings. `actions` gives the (start, end, label) of each one's points."""
    folder.mkdir()
    rows = ["file,start,end,label"]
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
