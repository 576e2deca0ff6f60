"""What the runtime holds, and that those files alone give the full package's answers."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from astm_fast import Recognizer
from astm_fast.bindings import extensions
from astm_fast.export import export
from runtime import contents
from tests.inference import tiny
from tests.runtime.answers import answers, assert_same_answers

ROOT = Path(__file__).parents[2]
FULL_PACKAGE_ONLY = ["torch", "triton", "scipy", "matplotlib", "PIL", "filelock", "jinja2", "onnx"]
needs_kernels = pytest.mark.skipif(bool(extensions.why_not("_cpu")), reason="needs the C++ kernels")


@pytest.fixture(scope="module")
def in_runtime(tmp_path_factory):
    """Runs Python on a copy of the runtime's files, where the full package's libraries cannot be imported."""
    folder = tmp_path_factory.mktemp("runtime")
    for file in map(contents.source_file, contents.modules()):
        copy = folder / file.relative_to(contents.ROOT)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, copy)
    for tests in ("tests/runtime", "tests/data/readers"):
        shutil.copytree(ROOT / tests, folder / tests)
    # An editable install has a finder, which would supply the modules that the copy lacks.
    (folder / "sitecustomize.py").write_text(
        f"import sys\nsys.modules.update(dict.fromkeys({FULL_PACKAGE_ONLY}))\n"
        "sys.meta_path[:] = [finder for finder in sys.meta_path if 'editable' not in repr(finder)]\n"
    )
    kernels = Path(extensions.load("_cpu").__file__).parent if extensions.load("_cpu") else ""
    variables = {"PYTHONPATH": str(folder), "ASTM_FAST_EXTENSIONS": str(kernels), "RUNTIME_ALONE": "1"}
    variables |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "OMP_NUM_THREADS": "1"}

    def run(*arguments):
        command = [sys.executable, *map(str, arguments)]
        done = subprocess.run(command, cwd=folder, env=os.environ | variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


def test_it_holds_nothing_of_training():
    folders = {module.split(".")[1] for module in contents.modules() - {"astm_fast"}}
    assert not folders & {"backends", "checkpoint", "kernels", "models", "nn", "ops", "report", "training"}


@pytest.mark.parametrize("command", ["predict", "count", "add_class", "pose"])
def test_it_has_the_commands_that_use_a_run(command):
    assert contents.why_left_out(f"astm_fast.cli.{command}") is None
    assert f"astm_fast.cli.{command}" in contents.modules()


@pytest.mark.parametrize(
    ("source", "chain"),
    [
        ("def late():\n    import scipy.optimize", "astm_fast.inference imports scipy.optimize"),
        ("from astm_fast.data import open_dataset", "imports astm_fast.data.dataset imports torch"),
        ("LATE = 'astm_fast.devices:choose_device'", "imports astm_fast.devices imports torch"),
        ("from astm_fast import data", "imports astm_fast.data.dataset imports torch"),
    ],
)
def test_an_import_that_it_would_lack_stops_the_build(source, chain, monkeypatch):
    parsed, added = contents._parsed, contents.ast.parse(source)
    monkeypatch.setattr(
        contents, "_parsed", lambda name: added if name == "astm_fast.inference" else parsed(name)
    )
    with pytest.raises(contents.LacksLibrary, match=chain):
        contents.modules()


def test_every_module_imports_there(in_runtime):
    script = "import importlib, sys; print(len([importlib.import_module(name) for name in sys.argv[1:]]))"
    assert int(in_runtime("-c", script, *contents.modules())) == len(contents.modules())


@needs_kernels
def test_a_first_answer_waits_for_no_module_that_it_does_not_need(in_runtime):
    script = """
import sys, numpy, astm_fast
recognizer = astm_fast.Recognizer.load("tests/runtime/fixtures/clips.astm")
recognizer.predict(numpy.load("tests/runtime/fixtures/recording.npy")[:40])
print(*sys.modules)
"""
    ours = ["cli", "data.store", "data.loading", "data.readers.csv_files", "video.estimation"]
    unneeded = {"yaml", "typer", "rich", *(f"astm_fast.{name}" for name in ours)}
    assert not unneeded & set(in_runtime("-c", script).split())


@needs_kernels
def test_its_own_tests_and_the_readers_cases_pass_there(in_runtime):
    files = "tests/runtime/test_alone.py", "tests/data/readers/test_cases.py"
    assert "passed" in in_runtime("-m", "pytest", "-q", "--import-mode=importlib", *files)


@needs_kernels
@pytest.mark.parametrize(
    "make",
    [lambda: tiny.sure(tiny.checkpoint(num_person=2)), tiny.frame_checkpoint],
    ids=["clips", "recordings"],
)
def test_a_new_export_answers_there_as_its_checkpoint_does_here(make, in_runtime, tmp_path):
    recognizer, recording = Recognizer(make()), tiny.recording()
    export(recognizer, tmp_path / "model.astm")
    np.save(tmp_path / "recording.npy", recording)
    found = in_runtime("-m", "tests.runtime.answers", tmp_path / "model.astm", tmp_path / "recording.npy")
    assert_same_answers(json.loads(found), answers(recognizer, recording))


@needs_kernels
def test_a_model_of_ones_own_is_refused_by_name(tmp_path):
    run = tiny.checkpoint()
    model = run.members[0].model
    model.__class__ = type("MyOwnNet", (type(model),), {"__module__": __name__})
    with pytest.raises(ValueError, match="cannot export MyOwnNet"):
        export(Recognizer(run), tmp_path / "model.astm")
    assert not list(tmp_path.iterdir())


def test_a_real_checkpoint_under_an_exports_name_is_refused(tmp_path):
    shutil.copy(ROOT / "tests/training/version3.safetensors", tmp_path / "model.astm")
    with pytest.raises(ValueError, match="a checkpoint under another name"):
        Recognizer.load(tmp_path / "model.astm")
