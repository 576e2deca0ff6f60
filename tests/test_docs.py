"""Runs the Python code of the README and of each page, from top to bottom, in an empty folder."""

import json
import re
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml
from typer.testing import CliRunner

from astm_fast import Recognizer
from astm_fast.cli import app
from astm_fast.inference.export import export
from astm_fast.layouts import get_layout
from astm_fast.models import registry
from astm_fast.training import load_checkpoint
from tests.training.tiny import clips, train, write_folder

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
# The commands of these pages are steps of their example, and run too.
TUTORIALS = ("extending.md", "your-data.md")
# tests/kernels/test_gpu_page.py runs this one on a GPU.
NEEDS_A_GPU = "gpu.md"


def blocks(page, *languages):
    found = re.findall(
        r"^```(\w*)\n(.*?)^```", PAGES[page].read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE
    )
    return [(language, code) for language, code in found if language in languages]


def command(line):
    result = CliRunner().invoke(app, shlex.split(line.removeprefix("astm-fast")), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def run_page(page, **names):
    """A block that begins with a file's name as a comment is saved as that file. Returns the page's names."""
    for language, code in blocks(page, "python", "sh"):
        if language == "sh":
            for line in code.splitlines() if page in TUTORIALS else ():
                command(line)
        elif file := re.match(r"# (\w+\.py)\n", code):
            Path(file[1]).write_text(code, encoding="utf-8")
        else:
            exec(compile(code, page, "exec"), names)
    return names


@pytest.fixture(autouse=True)
def _empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(registry, "_registry", dict(registry._registry))
    yield
    sys.modules.pop("my_models", None)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    return train(folder / "run", write_folder(folder / "data"), widths=(8, 8, 8), streams="joint")


@pytest.fixture
def demo(trained):
    """What the pages take for granted: a run, and a clip."""
    for name in ("run", "runs/demo"):
        shutil.copytree(trained, name)
    np.save("clip.npy", clips()[0].points[0])


OWN_TESTS = (*TUTORIALS, NEEDS_A_GPU, "training.md", "prediction.md", "export.md", "runtime.md")


@pytest.mark.parametrize("page", [it for it in PAGES if it not in OWN_TESTS and blocks(it, "python")])
def test_the_code_runs(page, demo):
    run_page(page)


def test_training(monkeypatch):
    monkeypatch.setitem(registry.get_model_spec("astmnet").presets, "shallow", {"widths": (8,)})
    write_folder(Path("my_folder"), clips().subset(clips().labels < 2))
    assert run_page("training.md")["run"].history()[-1]["epoch"] == 20


def test_prediction(demo):
    camera = [(pose, [7]) for pose in np.concatenate([clips()[0].points[0]] * 2)]
    assert run_page("prediction.md", camera=camera)["stream"].frames == len(camera)


def test_runtime(demo, capsys):
    command("export run --out model.astm")
    run_page("runtime.md")
    assert capsys.readouterr().out.strip() == Recognizer.load("run").predict("clip.npy").label


def test_export(tmp_path):
    pytest.importorskip("onnxruntime")
    recognizer = Recognizer.load(train(tmp_path / "run", widths=(8,), streams="joint", repair="off"))
    for file in ("model.onnx", "model.pt2"):
        export(recognizer, file)
    names = run_page("export.md")
    expected = recognizer.predict(names["points"][0]).probabilities
    np.testing.assert_allclose(names["probabilities"][0].detach(), expected, atol=1e-3)
    assert names["classes"] == recognizer.classes


def test_your_data_ends_with_a_trained_model(capsys):
    run_page("your-data.md")
    assert capsys.readouterr().out.split()[-1] == "wave"
    assert json.loads(command("evaluate run --json"))["top1"] > 0.8


def test_extending_trains_models_of_ones_own():
    names = run_page("extending.md")
    assert (names["prediction"].label, names["prediction"].known) == (names["clip"].label, True)
    attention = load_checkpoint("runs/attentive").members[0].model.blocks[2]
    assert (type(attention).__name__, attention.heads) == ("JointAttention", 2)
    assert load_checkpoint("runs/narrow").members[0].config["width"] == 16
    assert names["run"].scores()["test"]["top1"] > 0.5
    assert load_checkpoint("runs/own").members[0].architecture == "gru"
    assert export(Recognizer.load("runs/attentive"), "attentive.pt2", frames=9) < 1e-4


def test_the_example_layouts_describe_one_tree():
    examples = blocks("your-data.md", "yaml") + blocks("layouts.md", "yaml")
    assert [get_layout(yaml.safe_load(code)).parents for _, code in examples] == [(0, 0, 1, 1, 0, 0)] * 2
