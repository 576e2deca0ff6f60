import csv
import errno
import io
import json
import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

from astm_fast.checkpoint import save_checkpoint
from astm_fast.cli import app
from astm_fast.inference import Recognizer
from tests.inference.tiny import body, checkpoint, frame_checkpoint, phase_checkpoint, recording, sure
from tests.training.tiny import train, write_folder


def run_command(*arguments, code=0, **options):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False, **options)
    assert result.exit_code == code, result.output
    return result


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return save_checkpoint(checkpoint(), tmp_path_factory.mktemp("run")).parent


@pytest.fixture(autouse=True)
def _clips(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ASTM_FAST_CACHE", str(tmp_path / "cache"))
    (tmp_path / "clips" / "deeper").mkdir(parents=True)
    (tmp_path / "clips" / "README.md").write_text("Not a clip.")
    np.save("clips/a.npy", body())
    np.save("clips/deeper/b.npy", np.stack([body(30, pace=0.01), body(30, seed=1)]))


def test_predict_as_json_and_text(run):
    rows = json.loads(run_command("predict", run, "clips", "--json", "--crops", 2, "--top", 2).stdout)
    assert [(row["file"], row["left_out"]) for row in rows] == [
        ("clips/a.npy", []),
        ("clips/deeper/b.npy", [0]),
    ]
    expected = Recognizer.load(run).predict(body(), crops=2)
    assert rows[0]["label"] == expected.label
    assert {it["label"]: it["probability"] for it in rows[0]["top"]} == pytest.approx(
        dict(expected.top(2)), 1e-4
    )
    first, second = run_command("predict", run, "clips", "--crops", 2).stdout.splitlines()
    assert first.startswith(f"clips/a.npy: {expected.label} {expected.confidence:.1%}, ")
    assert second.endswith("(no slot for person 0)")


def test_csv_holds_no_formula(run):
    np.save("=cmd.npy", body())
    (row,) = csv.DictReader(io.StringIO(run_command("predict", run, "=cmd.npy", "--csv", "--top", 9).stdout))
    assert row["file"] == "'=cmd.npy"
    assert {row[key] for key in row if key.startswith("label")} == {"<b>", "'=1+1", "$x$", "走る", "wave"}
    assert sum(float(row[key]) for key in row if key.startswith("confidence")) == pytest.approx(1, abs=1e-5)


def test_bad_files_are_all_listed_and_stop_no_other(run, tmp_path):
    np.save("clips/0 empty.npy", 0 * body())
    np.save("clips/coco.npy", body(joints=17))
    (tmp_path / "nothing").mkdir()
    result = run_command("predict", run, "clips", "gone.csv", "nothing", "--json", code=1)
    assert len(json.loads(result.stdout)) == 2
    for fault in (
        "4 bad files",
        "0 empty.npy: nobody",
        "coco.npy: cannot map",
        "gone.csv: No such",
        "no clips",
    ):
        assert fault in result.stderr


def test_timeline():
    run = save_checkpoint(sure(checkpoint()), "run")
    arguments = ("predict", run, "clips/deeper/b.npy", "--timeline", "--window", 8, "--fps", 20)
    expected = Recognizer.load(run).timeline("clips/deeper/b.npy", 8, fps=20)
    rows = json.loads(run_command(*arguments, "--json").stdout)
    assert rows == [{"file": "clips/deeper/b.npy"} | vars(segment) for segment in expected]
    assert run_command(*arguments, "--csv").stdout.splitlines()[0] == ",".join(rows[0])
    when = f"frames 0 to {expected[0].end} (0.00 to {expected[0].end / 20:.2f} s)"
    assert run_command(*arguments).stdout.startswith(f"clips/deeper/b.npy: person 0, {when}: ")


def test_a_summary_counts_and_times_each_class():
    run = save_checkpoint(phase_checkpoint(), "run")
    np.save("long.npy", recording())
    recognizer = Recognizer.load(run)
    arguments, found = (
        ("predict", run, "long.npy", "--timeline", "--summary"),
        recognizer.timeline("long.npy"),
    )
    rows = json.loads(run_command(*arguments, "--json").stdout)
    assert [row["label"] for row in rows] == recognizer.classes and len(found) > 1
    for row, line in zip(rows, run_command(*arguments).stdout.splitlines(), strict=True):
        lengths = [action.end - action.start for action in found if action.label == row["label"]]
        assert (row["file"], row["count"], row["frames"]) == ("long.npy", len(lengths), sum(lengths))
        assert row["seconds"] == pytest.approx(sum(lengths) / 10)
        assert line.endswith(f", {sum(lengths)} frames ({row['seconds']:.2f} s)" if lengths else ": 0 times")
    header, _, formula, *_ = run_command(*arguments, "--csv").stdout.splitlines()
    assert header == "file,label,count,frames,seconds" and formula.startswith("long.npy,'=1+1,")

    run = save_checkpoint(replace(phase_checkpoint(), frame_rate=None), "untimed")
    np.save("too_short.npy", recording()[:1])
    result = run_command("predict", run, "long.npy", "too_short.npy", "--summary", "--json")
    assert {row["seconds"] for row in json.loads(result.stdout)} == {None}
    assert result.stderr == "too_short.npy: no action was found\n"


def test_a_summary_says_if_its_run_merges_repetitions():
    np.save("long.npy", recording())
    result = run_command(
        "predict", save_checkpoint(frame_checkpoint(), "run"), "long.npy", "--summary", "--json"
    )
    assert json.loads(result.stdout) and "repetitions that touch as one action" in result.stderr


def test_a_run_of_recordings_gives_a_timeline_unasked():
    run = save_checkpoint(frame_checkpoint(), "run")
    np.save("long.npy", recording())
    rows = json.loads(run_command("predict", run, "long.npy", "--json").stdout)
    assert rows and rows == json.loads(run_command("predict", run, "long.npy", "--json", "--timeline").stdout)


@pytest.mark.parametrize(("last_line", "code"), [("", 0), ("oops", 1)])
def test_events_alone_and_all_of_them_however_the_input_ends(last_line, code):
    run = save_checkpoint(frame_checkpoint(), "run")
    stream, expected = Recognizer.load(run).stream(), []
    for pose in recording():
        stream.push(pose, [7])
        expected += stream.events
    expected += stream.close()
    lines = [json.dumps({"id": 7, "keypoints": pose}) for pose in recording().tolist()]
    result = run_command("predict", run, "-", "--events", input="\n".join([*lines, last_line]), code=code)
    assert expected and list(map(json.loads, result.stdout.splitlines())) == list(map(vars, expected))


def test_each_line_is_answered_before_the_next_is_sent(run):
    command = [sys.executable, "-m", "astm_fast", "predict", str(run), "-", "--window", "4"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, cwd=__file__.rpartition("tests")[0], text=True, **pipes) as process:
        answers = []
        for pose in body(4).tolist():
            print(json.dumps({"id": "Ann", "keypoints": pose}), file=process.stdin, flush=True)
            answers.append(json.loads(process.stdout.readline()))
        _, errors = process.communicate("oops\n")
    assert answers[:3] == [{"frame": frame, "people": [], "events": []} for frame in range(3)]
    (person,), expected = answers[3]["people"], Recognizer.load(run).predict(body(4))
    assert (person["id"], person["label"]) == ("Ann", expected.label)
    assert person["confidence"] == pytest.approx(expected.confidence, 1e-4)
    assert process.returncode == 1
    assert "Error: standard input: line 5: not JSON" in errors


@pytest.mark.parametrize(
    "options",
    [
        ["--json", "--csv"],
        ["-"],
        ["--window", 5],
        ["--timeline", "--crops", 2],
        ["--layout", "what"],
        ["--events"],
        ["--fps", 0],
        ["--precision", "int4"],
    ],
)
def test_options_that_cannot_apply_are_refused(run, options):
    assert run_command("predict", run, "clips", *options, code=1).stdout == ""


def test_export():
    run = save_checkpoint(checkpoint(["stgcn"], "joint", shallow=["stgcn"]), "run")
    result = run_command("export", run, "--out", "out/m.pt2", "--frames", 5, "--people", 2)
    assert "points (batch, 2, 5, 20, channels) -> probabilities (batch, 5)" in result.stdout


def test_report(tmp_path):
    train("run", write_folder(tmp_path / "data"))
    run_command("report", "run")
    assert "Confusion matrix" in (tmp_path / "run" / "report.html").read_text(encoding="utf-8")
    assert "not a run's folder" in run_command("report", "clips", code=1).stderr


def test_show():
    assert "layout kinect20" in run_command("show", "clips/a.npy").stdout
    with Image.open("a.gif") as gif:
        assert gif.n_frames == 20
    assert "exists already" in run_command("show", "clips/a.npy", code=1).stderr
    assert "must end in .gif" in run_command("show", "clips/a.npy", "--out", "clips/a.npy", code=1).stderr
    np.save("wide.npy", body(joints=25))
    assert "wide.npy: 25 joints could be ntu25 or body25" in run_command("show", "wide.npy", code=1).stderr
    assert "layout body25" in run_command("show", "wide.npy", "--layout", "body25").stdout


def test_a_full_disk_does_not_cost_the_old_gif(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    (tmp_path / "a.gif").write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    assert "a.gif" in run_command("show", "clips/a.npy", "--out", "a.gif", code=1).stderr
    assert (tmp_path / "a.gif").read_text() == "old"


def test_show_and_predict_take_the_skeleton_that_training_would(run, tmp_path):
    (tmp_path / "clips" / "layout.yaml").write_text(f"name: star\nparents: {[0] * 20}")
    assert "cannot map layout star" in run_command("predict", run, "clips/a.npy", code=1).stderr
    assert "layout star" in run_command("show", "clips/deeper/b.npy").stdout
    assert "layout kinect20" in run_command("show", "clips/a.npy", "--layout", "kinect20").stdout


def test_a_command_that_succeeds_exits_with_nothing_on_stderr(run, tmp_path):
    np.save(tmp_path / "clip.npy", body(8))
    command = [sys.executable, "-m", "astm_fast", "predict", str(run), str(tmp_path / "clip.npy")]
    result = subprocess.run(command, cwd=__file__.rpartition("tests")[0], text=True, capture_output=True)
    assert (result.returncode, result.stderr) == (0, "")


def test_predict_takes_the_shape_of_the_picture(tmp_path):
    run, fractions = save_checkpoint(checkpoint(dims=2), tmp_path), body(channels=2) / 6
    np.save("fractions.npy", fractions)
    np.save("pixels.npy", fractions * [500, 2000])
    found = run_command("predict", run, "fractions.npy", "pixels.npy", "--picture", "500x2000", "--json")
    stated, in_pixels = (row["confidence"] for row in json.loads(found.stdout))
    assert stated == pytest.approx(in_pixels, 1e-4)
    assert (
        "such as 1920x1080" in run_command("predict", run, "pixels.npy", "--picture", "wide", code=1).output
    )
