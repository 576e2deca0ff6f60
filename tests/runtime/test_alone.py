"""Tests that need only the runtime and pytest. `.ci/check-installs` runs them in an install of it.

fixtures/ holds two small exports, a synthetic recording, and what their checkpoints said about it in PyTorch.
For a new export version, export tests/training/version4*.safetensors again.
"""

import json
import os
import platform
import shutil
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import yaml
from typer.testing import CliRunner

from astm_fast import Recognizer
from astm_fast.bindings import extensions
from astm_fast.cli import app
from astm_fast.engines import exported as engine
from astm_fast.engines.native import processor
from astm_fast.runs import Framing, exported
from astm_fast.runs.storage import METADATA_KEY
from tests.runtime.answers import CLIP_FRAMES, TOLERANCE, answers, assert_same_answers

FIXTURES = Path(__file__).with_name("fixtures")
CLIPS, RECORDING = FIXTURES / "clips.astm", np.load(FIXTURES / "recording.npy")

# Where the runtime stands alone, missing kernels are a failure.
pytestmark = pytest.mark.skipif(
    bool(extensions.why_not("_cpu")) and not os.environ.get("RUNTIME_ALONE"), reason="needs the C++ kernels"
)


def expected(kind):
    return json.loads((FIXTURES / f"{kind}.json").read_text(encoding="utf-8"))


def predict(*arguments, **options):
    result = CliRunner().invoke(app, ["predict", *map(str, arguments)], catch_exceptions=False, **options)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.fixture(autouse=True)
def _one_thread(monkeypatch):
    """On a busy machine, threads wait long for one another."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


@pytest.mark.parametrize("kind", ["clips", "recordings"])
def test_an_export_gives_the_answers_of_its_checkpoint(kind):
    assert_same_answers(answers(Recognizer.load(FIXTURES / f"{kind}.astm"), RECORDING), expected(kind))


@pytest.mark.parametrize("kind", ["clips", "recordings"])
def test_int8_is_near_float32_and_is_the_same_when_stored(kind, tmp_path):
    clip, floats = RECORDING[:CLIP_FRAMES], Recognizer.load(FIXTURES / f"{kind}.astm")
    quantised = Recognizer.load(FIXTURES / f"{kind}.astm", precision="int8")
    stored = Recognizer.load(quantised.save(tmp_path / "small.astm"))
    error = np.linalg.norm(quantised.embed(clip) - floats.embed(clip)) / np.linalg.norm(floats.embed(clip))
    assert 1e-4 < error < 0.02
    assert np.array_equal(stored.embed(clip), quantised.embed(clip))
    found, right = stored.predict(clip), floats.predict(clip)
    assert found.probabilities == pytest.approx(right.probabilities, abs=0.02)
    assert found.familiarity == pytest.approx(right.familiarity, abs=0.02)


def test_int8_gives_the_same_bits_without_the_dot_product():
    recognizer = Recognizer.load(CLIPS, precision="int8")
    use_dot = getattr(extensions.load("_cpu"), f"{processor.kernels().__name__.split('.')[-1]}_dot", None)
    if use_dot is None:
        pytest.skip("this processor has none")
    with_dot = recognizer.embed(RECORDING)
    use_dot(False)
    try:
        assert np.array_equal(recognizer.embed(RECORDING), with_dot)
    finally:
        use_dot(True)


def test_scales_that_do_not_fit_their_weight_are_refused(refusal):
    run = exported.load_export(CLIPS).in_int8()
    weights = run.recordings[0].weights
    name = next(name for name, weight in weights.items() if isinstance(weight, tuple))
    weights[name] = weights[name]._replace(scales=weights[name].scales[:, 1:])
    assert "cannot have scales" in refusal(exported.encode_export(run, run.recordings))


def test_two_threads_give_the_same_answer(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    found = Recognizer.load(CLIPS).predict(RECORDING[:CLIP_FRAMES]).probabilities
    assert found == pytest.approx(expected("clips")["predict"]["whole"]["probabilities"], abs=TOLERANCE)


@pytest.mark.skipif(platform.machine() not in ("aarch64", "arm64"), reason="needs an Arm processor")
def test_arm_runs_the_neon_kernels():
    assert processor.kernels().__name__.endswith(".neon")


def test_the_command_reads_a_folder_of_files_with_a_layout_file(tmp_path):
    layout, clip = Recognizer.load(CLIPS).layout, RECORDING[:CLIP_FRAMES]
    (folder := tmp_path / "clips").mkdir()
    (tmp_path / "layout.yaml").write_text(yaml.safe_dump(json.loads(json.dumps(layout.to_dict()))))
    np.save(folder / "a.npy", clip)
    (folder / "b.json").write_text(json.dumps(clip.tolist()))
    header = ",".join(f"{joint}_{axis}" for joint in layout.joints for axis in "xyz")
    np.savetxt(folder / "c.csv", clip.reshape(len(clip), -1), delimiter=",", header=header, comments="")

    rows = json.loads(predict(CLIPS, folder, "--layout", tmp_path / "layout.yaml", "--json"))
    whole = expected("clips")["predict"]["whole"]
    assert [row["confidence"] for row in rows] == pytest.approx(
        [max(whole["probabilities"])] * 3, abs=TOLERANCE
    )


def test_the_command_finds_actions_in_a_file_and_in_a_stream():
    run = FIXTURES / "recordings.astm"
    labels = [segment.label for segment in Recognizer.load(run).timeline(RECORDING)]
    assert [row["label"] for row in json.loads(predict(run, FIXTURES / "recording.npy", "--json"))] == labels
    lines = predict(run, "-", "--events", input="\n".join(map(json.dumps, RECORDING.tolist()))).splitlines()
    assert {json.loads(line)["kind"] for line in lines} == {"started", "ended"}


@pytest.mark.parametrize("kind", ["clips", "recordings"])
def test_an_export_explains_its_answer(kind):
    recognizer, clip = Recognizer.load(FIXTURES / f"{kind}.astm"), RECORDING[:CLIP_FRAMES].copy()
    (label, first), (other, second) = recognizer.predict(clip).top(2)
    why = recognizer.explain(clip, other)
    assert (why.label, why.lead) == (label, pytest.approx(np.log(first / second), abs=1e-3))
    clip[:, 7] = np.nan
    hidden = dict(recognizer.predict(clip).top(len(recognizer.classes)))
    assert why.joints[7] == pytest.approx(why.lead - np.log(hidden[label] / hidden[other]), abs=1e-3)


def test_the_command_counts_and_labels_repetitions(tmp_path):
    way_out = 1 - np.abs(np.arange(4 * 40) % 40 / 20 - 1)
    points = RECORDING[:1].repeat(len(way_out), axis=0)
    points[:, :8, 1] += 0.3 * way_out[:, None]
    np.save(tmp_path / "set.npy", points)
    lines = "\n".join(map(json.dumps, points.tolist()))
    for source, parse in [
        (tmp_path / "set.npy", json.loads),
        ("-", lambda out: map(json.loads, out.splitlines())),
    ]:
        arguments = ["count", str(source), "--json", "--run", str(CLIPS)]
        rows = list(parse(CliRunner().invoke(app, arguments, input=lines, catch_exceptions=False).stdout))
        assert [row["count"] for row in rows] == [1, 2, 3, 4]
        assert {row["label"] for row in rows} <= {"unknown", *Recognizer.load(CLIPS).classes}


@pytest.fixture
def refusal(tmp_path, monkeypatch):
    """Gives the error for a file with this content. No model may be built from it, so no kernel runs."""
    monkeypatch.setattr(engine, "NativeModel", lambda *_: pytest.fail("the file was accepted"))

    def message(content):
        (tmp_path / "model.astm").write_bytes(content)
        with pytest.raises(ValueError, match=r"model\.astm: cannot open this export") as error:
            Recognizer.load(tmp_path / "model.astm")
        return str(error.value)

    return message


def test_a_truncated_or_lengthened_file_is_refused(refusal):
    content = CLIPS.read_bytes()
    for length in (*range(10), *range(10, len(content), len(content) // 40), len(content) - 1):
        assert "damaged" in refusal(content[:length])
    assert "damaged" in refusal(content + b"\0")


def test_a_flipped_bit_is_refused_anywhere(refusal):
    content, rng = CLIPS.read_bytes(), np.random.default_rng(0)
    # The header's length, the description, the table of arrays, and the arrays.
    end = 8 + int.from_bytes(content[:8], "little")
    edges = [0, 8, content.index(b'"data_offsets"'), end - 8, end, len(content)]
    for start, stop in pairwise(edges):
        for bit in rng.choice(range(8 * start, 8 * stop), 64, replace=False):
            flipped = bytearray(content)
            flipped[bit // 8] ^= 1 << bit % 8
            refusal(flipped)


def test_another_export_version_says_to_export_again(refusal, monkeypatch):
    monkeypatch.setattr(exported, "EXPORT_VERSION", exported.EXPORT_VERSION + 1)
    assert "export it again" in refusal(CLIPS.read_bytes())


@pytest.mark.parametrize(
    "change",
    [
        {"framing": Framing(window=1_000_000)},
        {"typical_frames": 10**9, "framing": None},
        {"reading": {"unrated": 3}},
    ],
)
def test_a_description_that_cannot_be_used_is_refused_in_spite_of_its_checksum(refusal, change):
    run = exported.load_export(CLIPS.with_name("recordings.astm"))
    refusal(exported.encode_export(replace(run, **change), run.recordings))


def test_a_file_with_no_description_is_refused(refusal):
    assert "no astm-fast description" in refusal(safetensors.numpy.save({"weight": np.zeros(3)}))


def test_a_renamed_checkpoint_is_refused(refusal):
    checkpoint = safetensors.numpy.save({"weight": np.zeros(3)}, {METADATA_KEY: '{"version": 3}'})
    assert "a checkpoint under another name" in refusal(checkpoint)


@pytest.mark.skipif(not os.environ.get("RUNTIME_ALONE"), reason="needs the runtime without the full package")
def test_what_needs_the_full_package_says_so(tmp_path):
    shutil.copy(CLIPS, tmp_path / "model.safetensors")
    for checkpoint in (tmp_path, tmp_path / "model.safetensors"):
        with pytest.raises(ValueError, match=r"`astm-fast export RUN --out model\.astm`"):
            Recognizer.load(checkpoint)
    with pytest.raises(ValueError, match="no checkpoint here"):
        Recognizer.load(tmp_path / "mistyped")
    with pytest.raises(ImportError, match=r"astm_fast\.train needs the full package"):
        from astm_fast import train  # noqa: F401

    result = CliRunner().invoke(app, ["train", "data"])
    assert result.exit_code == 1 and "`astm-fast train` needs the full package" in result.output
    result = CliRunner().invoke(app, ["predict", str(CLIPS), "clip.npy", "--explain", "why.gif"])
    assert result.exit_code == 1 and "--explain needs the full package" in result.output
    listed = CliRunner().invoke(app, ["--help"]).output.partition("Commands:")[2]
    assert "\n  predict " in listed and "\n  train " not in listed
