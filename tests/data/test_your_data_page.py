"""Runs docs/your-data.md from top to bottom."""

import json
import re
import shlex
from pathlib import Path

import yaml
from typer.testing import CliRunner

from astm_fast.cli import app
from astm_fast.layouts import get_layout

DOCS = Path(__file__).parents[2] / "docs"


def blocks(page):
    return re.findall(r"```(\w+)\n(.*?)```", (DOCS / page).read_text(encoding="utf-8"), re.DOTALL)


def run(command):
    result = CliRunner().invoke(app, shlex.split(command.removeprefix("astm-fast")), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_the_page_ends_with_a_trained_model(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for language, code in blocks("your-data.md"):
        if language == "python":
            exec(code, {})
        elif language == "sh":
            for command in code.splitlines():
                run(command)
    assert capsys.readouterr().out.split()[-1] == "wave"
    assert json.loads(run("evaluate run --json"))["top1"] > 0.8


def test_the_example_layouts_describe_one_tree():
    examples = [
        code for language, code in blocks("your-data.md") + blocks("formats.md") if language == "yaml"
    ]
    assert [get_layout(yaml.safe_load(code)).parents for code in examples] == [(0, 0, 1, 1, 0, 0)] * 2
