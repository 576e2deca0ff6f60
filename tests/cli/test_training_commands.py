import json
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from astm_fast.cli import app
from astm_fast.training import Run, TrainingStep, load_checkpoint
from tests.training.tiny import write_folder


def cli(*arguments, status=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A folder with `data` and `tiny.yaml`."""
    folder = tmp_path_factory.mktemp("project")
    write_folder(folder / "data")
    (folder / "tiny.yaml").write_text("widths: [8]\nframes: 4\nepochs: 9\nlayout: kinect20\nskip_bad: true\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ASTM_FAST_CACHE", str(folder / "cache"))
        yield folder


def train(project, out, *flags, status=0):
    common = ["--config", project / "tiny.yaml", "--epochs", 1, "--device", "cpu", "--no-report"]
    return cli("train", project / "data", "--out", out, *common, *flags, status=status)


def test_train_then_evaluate(project, tmp_path):
    output = train(project, tmp_path, "--streams", "joint,bone", "--set", "segments=2", "--lr", "0.01").stdout
    settings = Run(tmp_path).settings()
    assert (settings.epochs, settings.frames, settings.segments, settings.learning_rate) == (1, 4, 2, 0.01)
    assert settings.skip_bad  # a flag that is left out does not undo the file
    parameters = sum(it.numel() for it in load_checkpoint(tmp_path).members[0].model.parameters())
    assert f"astmnet on joint: {parameters:,} parameters" in output and "GFLOPs" in output

    summary = json.loads(cli("evaluate", tmp_path, "--json", "--device", "cpu").stdout)
    assert summary == Run(tmp_path).scores()["test"]
    assert all(0 <= summary[key] <= 1 for key in ("top1", "top5", "mean_class"))
    table = cli("evaluate", tmp_path, project / "data", "--corrupt", "NI", "--split", "all").stdout
    assert [line.split()[0] for line in table.splitlines()[:5]] == [
        "all,",
        "joint",
        "bone",
        "fused",
        "without",
    ]


def test_compare(project, tmp_path):
    for side, parts in (("a", "ABC"), ("b", "AB")):
        for seed in (0, 1):
            train(project, tmp_path / side / str(seed), "--seed", seed, "--set", f"graph_parts={parts}")
    result = json.loads(cli("compare", tmp_path / "a", tmp_path / "b", "--json").stdout)
    assert result["low"] <= result["difference"] <= result["high"]
    assert (
        f"{100 * result['difference']:+.2f} points" in cli("compare", tmp_path / "a", tmp_path / "b").stdout
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--set", "segmnts=2"], "did you mean 'segments'?"),
        (["--set", "segments"], "expected KEY=VALUE"),
        (["--config", "absent.yaml"], "absent.yaml"),
        (["--lr", "1e30"], "at step"),
    ],
)
def test_bad_input_is_one_line(flags, message, project, tmp_path):
    (line,) = train(project, tmp_path, "--epochs", 3, *flags, status=1).stderr.splitlines()
    assert line.startswith("Error: ") and message in line


def test_ctrl_c_says_how_to_go_on(project, tmp_path, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(TrainingStep, "__call__", interrupt)
        hint = train(project, tmp_path, status=130).stderr
    assert "epoch 1/1" in cli(*hint.partition("astm-fast ")[2].split(), "--no-report").stdout


def test_demo_calls_its_clips_synthetic_and_writes_the_report(tmp_path):
    output = cli("demo", "--out", tmp_path, "--epochs", 1).stdout
    assert "synthetic" in output and "Found in a seventh, which has 8 actions" in output
    assert (tmp_path / "report.html").stat().st_size > 10_000
    assert json.loads(cli("evaluate", tmp_path, "--json").stdout) == Run(tmp_path).scores()["test"]


def test_demo_does_not_replace_a_real_run(project, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train(project, "runs/demo")
    assert "already holds a run" in cli("demo", status=1).stderr


def test_help_loads_no_heavy_library():
    code = "import sys, astm_fast.cli; print({'torch', 'numpy', 'matplotlib'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_a_checkpoint_without_its_folder_is_scored_on_the_synthetic_clips(tmp_path):
    tiny = ["--set", "widths=8", "--set", "frames=4", "--epochs", 1, "--device", "cpu", "--no-report"]
    cli("train", ":synthetic:", "--out", tmp_path / "run", *tiny)
    run = Run(tmp_path / "run")
    alone = run.checkpoint.rename(tmp_path / "alone.safetensors")
    summary = json.loads(cli("evaluate", alone, ":synthetic:", "--json", "--device", "cpu").stdout)
    assert summary == run.scores()["test"]
