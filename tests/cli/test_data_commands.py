import json
import os

import numpy as np
import pytest
from typer.testing import CliRunner

from astm_fast.cli import app
from astm_fast.data.synthetic import synthetic_clips
from tests.data.readers.test_cases import FOLDER as CASES
from tests.data.samples import class_folders, metres, write


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def test_prepare_then_inspect(tmp_path):
    points = metres(10)
    points[:2] = points[:, 7] = np.nan
    write(tmp_path / "data/train/[b]sit/a.npy", np.stack([metres(10), metres(10) + 1]))
    for name in ("train/wave/b.npy", "test/wave/c.npy"):
        write(tmp_path / "data" / name, points)
    write(tmp_path / "data/README.md", "Notes")
    assert (
        "3 clips (2 train, 1 test)" in run("prepare", tmp_path / "data", "--out", tmp_path / "store").output
    )

    summary = json.loads(run("inspect", tmp_path / "store", "--json").stdout)
    assert summary["classes"] == {"[b]sit": {"train": 1, "test": 0}, "wave": {"train": 1, "test": 1}}
    assert (summary["layout"], summary["people"], summary["strays"]) == (
        "kinect20",
        {"1": 2, "2": 1},
        ["README.md"],
    )
    assert summary["empty_frames"] == pytest.approx(4 / 30)
    assert summary["missing_by_joint"]["left_hand"] == pytest.approx(16 / 36)
    assert (summary["duplicates"], summary["test_duplicates"]) == (
        [["test/wave/c", "train/wave/b"]],
        ["test/wave/c"],
    )

    text = run("inspect", tmp_path / "data").output
    assert all(part in text for part in ("[b]sit", "left_hand 44%", "1 test clips are identical"))


def test_inspect_finds_the_vertical_and_doubts_a_drawn_split(tmp_path):
    for i, label in enumerate("ab"):
        write(tmp_path / label / "clip.npy", synthetic_clips(train=1, test=0)[6 + i].points[..., [0, 2, 1]])
    text = run("inspect", tmp_path).output
    assert "Vertical    z" in text and "does not speak for new people" in text


def test_a_bad_file_is_one_line_and_a_failure(tmp_path):
    path = write(class_folders(tmp_path) / "sit/a.csv", "x1,y1,x2,y2\n1,2,3,four\n")
    result = run("inspect", tmp_path)
    assert (result.exit_code, result.output) == (
        1,
        f"Error: {path}: line 2: y2 is 'four', which is not a number\n",
    )
    assert f"Left out:\n  {path}" in run("inspect", tmp_path, "--skip-bad").output


def test_inspect_shows_how_one_file_is_read():
    text = run("inspect", CASES / "deeplabcut_two_animals.csv").output
    assert all(part in text for part in ("2 (id m1, id m2)", "a tree derived from the data", "Tree:\n"))
    summary = json.loads(run("inspect", CASES / "holistic_frames_1662", "--json").stdout)
    assert (summary["frames"], summary["layout"]) == (3, "holistic75")
    assert summary["reading"]["left out"].startswith("face")
    assert "ntu25 or body25" in run("inspect", CASES / "kinect2_long_orientation.csv").output


def test_inspect_counts_the_actions_of_recordings(tmp_path):
    for name in "ab":
        write(tmp_path / f"{name}.npy", metres(60, seed=ord(name)))
    write(tmp_path / "annotations.csv", "file,start,end,label\na,0,20,sit\na,30,50,wave\nb,5,55,sit\n")
    assert "Recordings  2, with 3 actions in 2 classes" in run("inspect", tmp_path / "annotations.csv").output


def test_any_class_name_can_be_printed(tmp_path):
    class_folders(tmp_path, classes=("挥手", os.fsdecode(b"caf\xe9")), clips=2)
    result = CliRunner(charset="cp1252").invoke(app, ["inspect", str(tmp_path)])
    assert result.exit_code == 0
    assert "\\u6325\\u624b" in result.output
