"""Naming a format, and adding one."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from typer.testing import CliRunner

from astm_fast.cli import app
from astm_fast.data import (
    Clip,
    as_clip,
    list_clips,
    load_clips,
    prepare,
    read_clip,
    register_reader,
    save_clip,
)
from astm_fast.data.readers import REGISTERED

CASES = Path(__file__).with_name("cases")
MOVENET = np.load(CASES / "movenet_raw.npy")
POINTS = MOVENET.reshape(-1, 17, 3)[..., [1, 0, 2]]


@pytest.fixture(autouse=True)
def _forget_readers():
    yield
    REGISTERED.clear()


def data_set(folder, suffix, write):
    for i in range(6):
        (folder / "ab"[i % 2]).mkdir(parents=True, exist_ok=True)
        write(folder / "ab"[i % 2] / f"take{i}{suffix}", i)
    return folder


def read_lab(path):
    return Clip(np.loadtxt(path).reshape(1, -1, 17, 3), "coco17", scored=True, fps=50)


def write_lab(path, i):
    np.savetxt(path, POINTS.reshape(6, -1) + i, header="lab")


@pytest.mark.parametrize("shape", [(-1, 17, 3), (-1, 1, 17, 3), (-1, 1, 1, 17, 3)])
def test_movenet_in_any_stacking(tmp_path, shape):
    np.save(tmp_path / "a.npy", MOVENET.reshape(shape))
    assert_allclose(read_clip(tmp_path / "a.npy", format="MoveNet").points[0], POINTS)


def test_movenet_in_memory_and_in_a_file_a_frame(tmp_path):
    assert_allclose(as_clip(list(MOVENET)).points[0], POINTS)
    with pytest.raises(ValueError, match="--format movenet"):
        as_clip(np.concatenate([*MOVENET, *MOVENET]))
    for t, frame in enumerate(MOVENET):
        np.save(tmp_path / f"{t}.npy", frame)
    assert list_clips(tmp_path, "movenet") == [tmp_path]
    assert_allclose(read_clip(tmp_path, format="movenet").points[0], POINTS)


def test_a_named_format_is_kept_for_files_with_such_names(tmp_path):
    data = data_set(tmp_path / "data", ".npy", lambda path, i: np.save(path, MOVENET[:, 0, 0] + i))
    assert_allclose(load_clips(data, scored=True)[0].points[0], MOVENET[:, 0, 0])
    store = load_clips(data, format="movenet")
    reading = store.origin["reading"]
    save_clip(tmp_path / "a.npz", store[0])
    for path in (data / "a/take0.npy", tmp_path / "a.npz"):
        assert_allclose(read_clip(path, reading=reading).points[0], POINTS)
    assert_allclose(as_clip(POINTS, reading=reading).points[0], POINTS)
    assert_allclose(
        read_clip(data / "a/take0.npy", format="npy", reading=reading).points[0], MOVENET[:, 0, 0]
    )


def test_a_format_reads_files_of_any_name(tmp_path):
    data = data_set(tmp_path / "data", ".dat", lambda path, _: shutil.copy(CASES / "opencap.trc", path))
    with pytest.raises(ValueError, match=r"only files such as a/take0.dat.*--format"):
        load_clips(data)
    with pytest.raises(ValueError, match="there is no format 'tcr', only npy"):
        load_clips(data, format="tcr")
    assert len(load_clips(data, format="trc")) == 6
    with pytest.raises(ValueError, match="a format is for files"):
        as_clip(POINTS, format="movenet")


def test_a_take_that_was_saved_in_two_formats_is_one_clip(tmp_path):
    for name in ("a.h5", "a.csv", "b.h5", "c.c3d", "c.trc", "b_meta.pickle"):
        (tmp_path / name).touch()
    assert [path.name for path in list_clips(tmp_path)] == ["a.csv", "b.h5", "c.trc"]
    assert [path.name for path in list_clips(tmp_path, "h5")] == ["a.h5", "b.h5"]


def test_a_takes_annotations_are_no_copy_of_it(tmp_path):
    (tmp_path / "a.tsv").write_text("file\tstart\tend\tlabel\na\t0\t3\twave\n")
    (tmp_path / "a.c3d").touch()
    assert list_clips(tmp_path) == [tmp_path / "a.c3d"]


def test_a_registered_reader_serves_in_workers(tmp_path):
    register_reader("lab", read_lab, "LAB")
    store = prepare(data_set(tmp_path / "data", ".lab", write_lab), tmp_path / "store", workers=2)
    assert (len(store), store.layout.name, store[0].fps) == (6, "coco17", 50)
    assert_allclose(store[0].points[0], POINTS)


def test_a_registered_reader_takes_only_the_files_that_it_recognises(tmp_path):
    register_reader("lab", read_lab, ".csv", recognise=lambda path: path.read_text().startswith("# lab"))
    write_lab(tmp_path / "a.csv", 0)
    assert_allclose(read_clip(tmp_path / "a.csv").points[0], POINTS)
    assert read_clip(CASES / "deeplabcut.csv").joints
    with pytest.raises(ValueError, match="built-in"):
        register_reader("CSV", read_lab, ".csv")


def test_import_registers_a_reader_and_a_change_to_it_renews_the_cache(tmp_path, monkeypatch):
    data = data_set(tmp_path / "data", ".lab", write_lab)
    monkeypatch.syspath_prepend(tmp_path)
    for frames in (6, 4):
        module = tmp_path / f"first_{frames}_frames.py"
        module.write_text(
            "import numpy as np\nfrom astm_fast.data import register_reader\n"
            f"register_reader('lab', lambda path: np.loadtxt(path).reshape(-1, 17, 3)[:{frames}], '.lab')"
        )
        flags = ["--format", "lab", "--layout", "coco17", "--scored", "--import", str(module), "--json"]
        result = CliRunner().invoke(app, ["inspect", str(data), *flags])
        assert result.exit_code == 0, result.output
        assert set(json.loads(result.stdout)["frames"].values()) == {frames}


@pytest.mark.parametrize("command", ["predict", "count"])
def test_the_commands_take_a_format(tmp_path, command):
    fixtures = Path(__file__).parents[2] / "runtime/fixtures"
    run = [str(fixtures / "clips.astm")] if command == "predict" else []

    def invoke(name, *flags):
        path = shutil.copyfile(fixtures / "recording.npy", tmp_path / name)
        result = CliRunner().invoke(app, [command, *run, str(path), *flags])
        return result.exit_code, result.stdout.replace(name, "")

    assert invoke("a.dat")[0] == 1
    assert invoke("a.dat", "--format", "npy") == (0, invoke("a.npy")[1])
