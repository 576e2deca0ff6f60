"""Files, people, runs and the command."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from astm_fast import Recognizer, RepetitionCounter, find_repetitions
from astm_fast.bindings import extensions
from astm_fast.cli import app
from astm_fast.data.synthetic import synthetic_clips
from astm_fast.layouts import get_layout
from tests.repetitions.exercises import filmed, workout

EXPORT = Path(__file__).parents[1] / "runtime/fixtures/clips.astm"
POINTS, SPANS = workout(10, *[("squat", 30)] * 3, 20)
POINTS = filmed(POINTS)


def count(*arguments, status=0, **options):
    result = CliRunner().invoke(app, ["count", *map(str, arguments)], catch_exceptions=False, **options)
    assert result.exit_code == status, result.output
    return result.output if status else result.stdout


def pushed(frames, **options):
    counter = RepetitionCounter(**options)
    return [one for frame in frames for one in counter.push(frame)] + counter.close()


@pytest.fixture
def table(tmp_path):
    """It holds every second frame of a video at 50 frames a second, from frame 1000."""
    numbers = 1000 + 2 * np.arange(len(POINTS))
    header = ",".join(
        ["frame,seconds", *(f"{name}_{axis}" for name in get_layout("coco17").joints for axis in "xy")]
    )
    rows = np.column_stack([numbers, (numbers - 1000) / 50, POINTS.reshape(len(POINTS), -1)])
    np.savetxt(tmp_path / "set.csv", rows, "%g", ",", header=header, comments="")
    return tmp_path / "set.csv"


def test_frames_and_seconds_are_the_files_own(table):
    plain, found = find_repetitions(POINTS), find_repetitions(table)
    assert [(one.start_seconds, one.end_seconds) for one in plain] == [(None, None)] * 3
    assert [(one.start, one.end) for one in found] == [
        (1000 + 2 * one.start, 1000 + 2 * one.end) for one in plain
    ]
    assert [one.end_seconds for one in found] == pytest.approx([one.end / 25 for one in plain])


def test_the_command_prints_text_json_and_csv(table, tmp_path):
    ends = [one.end for one in find_repetitions(table)]
    title, *lines = count(table).splitlines()
    assert title == f"{table}: 3 repetitions"
    assert all(f" to {end} (" in line for end, line in zip(ends, lines, strict=True))
    assert [row["end"] for row in json.loads(count(table, "--json"))] == ends
    assert [int(row["end"]) for row in csv.DictReader(count(table, "--csv").splitlines())] == ends
    np.save(still := tmp_path / "still.npy", POINTS[-20:])
    assert count(still) == f"{still}: 0 repetitions\n"
    assert json.loads(count(still, "--json")) == []


def test_the_command_follows_json_lines_with_dropped_frames():
    frames = [
        {"frame": number, "keypoints": pose} for number, pose in enumerate(POINTS.tolist()) if number % 9 != 8
    ]
    rows = list(
        map(json.loads, count("-", "--fps", 20, input="\n".join(map(json.dumps, frames))).splitlines())
    )
    assert [row["count"] for row in rows] == [1, 2, 3]
    assert [row["end_seconds"] for row in rows] == pytest.approx([end / 20 for _, end in SPANS], abs=0.2)


def test_a_bystander_is_left_out_unless_asked_for(tmp_path):
    both = np.stack([filmed(workout(40, ("jack", 30), 50)[0]) + 400, POINTS])
    assert [one.person for one in find_repetitions(both)] == [1, 1, 1]
    assert [(one.person, one.count) for one in find_repetitions(both, everyone=True) if one.count < 2] == [
        (1, 1),
        (0, 1),
    ]
    np.save(tmp_path / "two.npy", both)
    assert "person 0: 1 repetition\n" in count(tmp_path / "two.npy", "--everyone")


def test_live_each_person_has_a_count_in_whatever_order_they_come():
    other, rng = filmed(workout(10, *[("jack", 45)] * 2, 20)[0]) + 400, np.random.default_rng(0)
    counter = RepetitionCounter()
    for frame, poses in enumerate(zip(POINTS, other, strict=True)):
        counter.push(rng.permutation(poses) if frame else poses)
    assert counter.counts == {0: 3, 1: 2}


def test_live_a_lone_person_keeps_their_count_across_a_cut():
    moved = POINTS + 2000 * (np.arange(len(POINTS)) > 55)[:, None, None]
    assert [(one.person, one.count) for one in pushed([None, *moved[:, 3:]])] == [(0, 1), (0, 2), (0, 3)]


def test_live_whoever_leaves_is_forgotten():
    counter = RepetitionCounter(fps=5)
    found = [one for pose in [*POINTS[:40:2], *POINTS[:4]] for one in counter.push(pose, ["ann"])]
    found += [one for _ in range(52) for one in counter.push(None)]
    assert ([one.person for one in found], counter.counts) == (["ann"], {})


def test_live_a_refused_frame_changes_nothing():
    counter = RepetitionCounter()
    counter.push(POINTS[0, 3:])
    with pytest.raises(ValueError, match="frame 1: expected 14 joints in 2D as before, not 12"):
        counter.push(POINTS[1, 5:])
    assert (counter.frames, counter.counts) == (1, {0: 0})


@pytest.mark.skipif(bool(extensions.why_not("_cpu")), reason="needs the C++ kernels")
def test_a_run_labels_the_frames_of_each_repetition():
    run, clips = Recognizer.load(EXPORT), synthetic_clips(train=1, test=1)
    points = np.concatenate(
        [next(clip for clip in clips if clip.label == name).points[0] for name in ("squat", "jumping jack")]
    )
    for found in (find_repetitions(points, run=EXPORT), pushed(points, run=run)):
        answers = [run.predict(points[one.start : one.end]) for one in found]
        assert len({answer.label for answer in answers}) > 1
        assert [one.label for one in found] == [
            answer.label if answer.known else "unknown" for answer in answers
        ]
        assert [one.confidence for one in found] == pytest.approx(
            [answer.confidence for answer in answers], abs=1e-4
        )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "give either a file or --camera"),
        (["-", "--csv"], "--csv is for a file"),
        (["two.npy", "--overlay", "out.mp4"], "--overlay draws on one video"),
        (["two.npy", "--fps", 0], "fps must be a number above 0"),
        (["two.npy"], "two.npy: counting needs at least 3 joints, not 2"),
        (["absent.csv"], "absent.csv"),
    ],
)
def test_bad_input_is_named(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("two.npy", POINTS[:, :2])
    assert message in count(*arguments, status=1)
