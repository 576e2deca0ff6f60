"""Runs each page's Python code from top to bottom among the guides' sample files, and tries its commands."""

import json
import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path
from unittest import mock

import pytest
import typer.main
import yaml
from typer.testing import CliRunner

from astm_fast import Recognizer
from astm_fast.cli import app
from astm_fast.data.readers import custom
from astm_fast.inference.export import export
from astm_fast.layouts import get_layout
from astm_fast.models import registry
from astm_fast.training import clips, load_checkpoint
from tests.training.tiny import SMALL_WINDOWS, train

ROOT = Path(__file__).parents[1]
PAGES = {"README": ROOT / "README.md"} | {
    f"{path.parent.name}/{path.stem}": path for path in sorted(ROOT.glob("docs/*/*.md"))
}
# The commands of these pages are steps of their example, and run too. The others' are only parsed.
TUTORIALS = ("start/first-model", "how-to/own-model")
# tests/kernels/test_gpu_page.py runs this one on a GPU.
NEEDS_A_GPU = "inside/gpu"
OWN_TESTS = (*TUTORIALS, NEEDS_A_GPU, "how-to/count", "how-to/ship", "reference/export")


def blocks(page, *languages):
    found = re.findall(
        r"^```(\w*)\n(.*?)^```", PAGES[page].read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE
    )
    return [(language, code) for language, code in found if language in languages]


def commands_in(code):
    return re.findall(r"(?<!/)\bastm[-_]fast (\w.*)", code)


def command(line):
    result = CliRunner().invoke(app, shlex.split(line, comments=True), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def run_page(page):
    """A block that begins with a file's name as a comment is saved as that file. Returns the page's names."""
    names = {}
    for language, code in blocks(page, "python", "sh"):
        if language == "sh":
            for line in commands_in(code) if page in TUTORIALS else ():
                command(line)
        elif file := re.match(r"# (\w+\.py)\n", code):
            Path(file[1]).write_text(code, encoding="utf-8")
        else:
            exec(compile(code, page, "exec"), names)
    return names


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    """What the pages take for granted: the sample files, and a run of each kind."""
    folder = tmp_path_factory.mktemp("samples")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        runpy.run_path(ROOT / "docs" / "sample_data.py", run_name="__main__")
    train(folder / "run", folder / "clips", widths=(8, 8, 8), streams="joint")
    train(folder / "timeline-run", folder / "recordings", **SMALL_WINDOWS)
    return folder


@pytest.fixture
def samples(prepared, tmp_path, monkeypatch):
    shutil.copytree(prepared, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(registry, "_registry", dict(registry._registry))
    with mock.patch.dict(custom.REGISTERED):
        yield
    sys.modules.pop("my_models", None)


@pytest.mark.parametrize("page", [page for page in PAGES if page not in OWN_TESTS and blocks(page, "python")])
def test_the_code_runs(page, samples):
    run_page(page)


def test_every_command_has_the_options_that_the_pages_give_it():
    group = typer.main.get_command(app)
    lines = [line for page in PAGES for _, code in blocks(page, "sh") for line in commands_in(code)]
    lines += re.findall(r"`astm-fast (.*?)`", PAGES["README"].read_text(encoding="utf-8"))
    assert len(lines) > 50
    for line in lines:
        name, *arguments = shlex.split(line.replace("$seed", "0"), comments=True)
        group.get_command(None, name).make_context(name, arguments)  # parses them, and runs nothing


def test_the_first_model_is_a_good_one(samples, monkeypatch, capsys):
    shutil.rmtree("run")
    monkeypatch.setattr(clips, "_CLIPS_SEEN", 80)  # a short run
    run_page("start/first-model")
    assert capsys.readouterr().out.split()[-2] == "wave"
    assert json.loads(command("evaluate run --json"))["top1"] > 0.8


def test_the_counts_are_those_that_the_page_shows(samples):
    names = run_page("how-to/count")
    assert command("count squats.csv") == blocks("how-to/count", "text")[0][1]
    assert len(names["repetitions"]) == names["repetition"].count == 4


def test_both_shipped_files_give_the_runs_answer(samples, capsys):
    pytest.importorskip("onnxruntime")
    recognizer = Recognizer.load(train("plain", "clips", widths=(8,), streams="joint", repair="off"))
    for file in ("model.astm", "model.onnx", "model.pt2"):
        export(recognizer, file)
    expected, names = recognizer.predict("new.csv"), run_page("how-to/ship")
    assert expected.label in capsys.readouterr().out.splitlines()
    assert names["probabilities"][0] == pytest.approx(expected.probabilities, abs=1e-3)
    assert names["classes"] == recognizer.classes
    assert json.loads(run_page("reference/export")["metadata"]["classes"]) == recognizer.classes


def test_a_model_of_ones_own_trains(samples):
    run_page("how-to/own-model")
    recognizer = Recognizer.load("runs/attentive")
    assert recognizer.predict("new.csv").label == "wave"
    attention = load_checkpoint("runs/attentive").members[0].model.blocks[2]
    assert (type(attention).__name__, attention.heads) == ("JointAttention", 2)
    assert export(recognizer, "attentive.pt2", frames=9) < 1e-4


def test_the_example_layouts_describe_one_tree():
    examples = blocks("how-to/keypoint-files", "yaml") + blocks("reference/layouts", "yaml")
    assert [get_layout(yaml.safe_load(code)).parents for _, code in examples] == [(0, 0, 1, 1, 0, 0)] * 2


def test_the_readme_and_the_site_list_every_page():
    for index in ("README.md", "zensical.toml"):
        text = (ROOT / index).read_text(encoding="utf-8")
        assert [page for page in PAGES if f"docs/{page}.md" not in text] == ["README"]


def test_every_file_that_a_page_links_to_exists():
    """`make docs` checks the links to pages, anchors and images, but not those to other files."""
    links = [
        path.parent / target
        for path in PAGES.values()
        for target in re.findall(r"\]\((?!http)([^)#]+)", path.read_text(encoding="utf-8"))
    ]
    assert ROOT / "LICENSE" in links
    assert [link for link in links if not link.exists()] == []
