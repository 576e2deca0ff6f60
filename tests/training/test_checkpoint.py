import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from astm_fast import Recognizer, create_model
from astm_fast.data.clip import Clip
from astm_fast.data.pipeline.model_input import preprocess
from astm_fast.data.pipeline.preprocessing import Preprocessing
from astm_fast.layouts import get_layout
from astm_fast.runs import Framing
from astm_fast.training import Checkpoint, Member, load_checkpoint, save_checkpoint
from tests.runtime.answers import answers, assert_same_answers

# Written by format version 1, with random parameters. Never write it again: it stands for users' files.
VERSION_1 = Path(__file__).with_name("version1.safetensors")
VERSION_1_LOGITS = [
    [0.767, 2.0561, 2.5513],
    [0.4058, 0.6784, 0.6445],
    [-0.2263, -0.8106, -0.9012],
    [-0.8633, -0.4133, -0.4058],
    [-0.1342, 0.3689, 0.4837],
]
# Trained on synthetic clips and written by format version 2. Never write this one again either.
VERSION_2 = Path(__file__).with_name("version2.safetensors")
# Format version 3, with a class for each frame, trained on synthetic recordings. Nor this one.
VERSION_3 = Path(__file__).with_name("version3.safetensors")
# Format version 4, nor these: small default members with examples to reject and an added class, and a run on
# recordings with phases. The runtime's fixtures are their exports, and hold their answers.
VERSION_4 = {"clips": "version4.safetensors", "recordings": "version4_frames.safetensors"}


@pytest.mark.parametrize("kind", VERSION_4)
def test_a_version_4_checkpoint_opens_whole_and_answers_as_it_did(kind, tmp_path):
    original, fixtures = (
        Path(__file__).with_name(VERSION_4[kind]),
        Path(__file__).parents[1] / "runtime/fixtures",
    )
    expected = json.loads((fixtures / f"{kind}.json").read_text(encoding="utf-8"))
    for path in (original, save_checkpoint(load_checkpoint(original), tmp_path)):
        assert_same_answers(answers(Recognizer.load(path), np.load(fixtures / "recording.npy")), expected)


def test_a_version_3_checkpoint_opens_whole_and_predicts_as_it_did(tmp_path):
    points = np.sin(np.arange(48 * 60, dtype=np.float32) ** 1.5 / 900).reshape(1, 48, 20, 3)
    expected = torch.tensor([[-0.3386, 0.4386, -1.2584], [1.3907, 3.9485, 0.1919]])
    for path in (VERSION_3, save_checkpoint(load_checkpoint(VERSION_3), tmp_path)):
        checkpoint = load_checkpoint(path)
        assert (checkpoint.framing, checkpoint.frame_rate) == (Framing(48, 26, 15, 9, 0.6), 30)
        assert (len(checkpoint.task.actions), checkpoint.reading) == (8, {"estimator": "puppet"})
        x = preprocess(
            [Clip(points, checkpoint.layout)], checkpoint.layout, checkpoint.preprocessing, "joint+pose"
        )
        logits = checkpoint.members[0].model(x)
        torch.testing.assert_close(logits[0, [0, 8]][:, [0, 5, 11]], expected, rtol=1e-3, atol=2e-3)


@pytest.mark.parametrize("path", [VERSION_1, VERSION_2])
def test_earlier_versions_open_as_runs_on_cut_clips(path):
    checkpoint = load_checkpoint(path)
    assert (checkpoint.task.actions, checkpoint.frame_rate) == (checkpoint.classes, None)
    assert checkpoint.reading == {} and checkpoint.preprocessing.trim


def test_a_version_2_checkpoint_opens_whole_and_predicts_as_it_did(tmp_path):
    checkpoint = load_checkpoint(VERSION_2)
    assert (checkpoint.typical_frames, checkpoint.long_frames, checkpoint.temperature) == (59, 79, 0.734)
    assert (checkpoint.preprocessing.repair, checkpoint.posture.up) == ("full", 1)
    frame, axis = np.arange(12)[:, None, None], np.arange(3)
    sway = np.sin(frame / 3 + np.arange(20)[:, None] + axis) / 20
    spread = np.array([0, 0, 0, 0, 1, 1, 1, 1, -1, -1, -1, -1, 1, 1, 1, 1, -1, -1, -1, -1]) / 3
    points = 3 + sway + np.stack([spread, checkpoint.posture.heights, 0 * spread], -1)
    for path in (VERSION_2, save_checkpoint(checkpoint, tmp_path)):
        prediction = Recognizer.load(path).predict(points)
        assert prediction.top(2) == [
            (label, pytest.approx(p, abs=1e-3)) for label, p in [("wave", 0.3521), ("clap", 0.2632)]
        ]
        assert prediction.familiarity == pytest.approx(0.6804, abs=1e-3)
        assert Recognizer.load(path).predict(points * [1, -1, 1]).oddity == "upside down"


def test_a_version_1_checkpoint_is_not_calibrated_and_knows_every_clip():
    recognizer = Recognizer.load(VERSION_1)
    prediction = recognizer.predict(np.sin(np.arange(1, 109) ** 1.5 / 50).reshape(9, 4, 3))
    assert prediction.known and recognizer.checkpoint.temperature == 1


def test_a_version_1_checkpoint_opens_whole_and_predicts_as_it_did():
    checkpoint = load_checkpoint(VERSION_1)
    assert (checkpoint.classes, checkpoint.typical_frames) == (["sit", "wave", "走る"], 9)
    assert checkpoint.layout.parents == (0, 0, 1, 1)
    assert checkpoint.preprocessing == Preprocessing(
        6, 1, 3, False, True, 0.95, 0.85, "gaps", repair_version=1
    )
    assert [(m.architecture, m.name, m.weight) for m in checkpoint.members] == [
        ("astmnet", "joint+joint_motion", 0.6),
        ("stgcn", "bone", 0.4),
        ("agcn", "motion9", 0.3),
        ("mb-agcn", "joint9+bone6", 1.0),
    ]
    clip = Clip(np.sin(np.arange(108, dtype=np.float32) ** 1.5 / 50).reshape(1, 9, 4, 3), checkpoint.layout)
    logits = [
        member.model(preprocess([clip], checkpoint.layout, checkpoint.preprocessing, member.streams))
        for member in checkpoint.members
    ]
    found = torch.cat([*logits, checkpoint.fuse(logits)])
    torch.testing.assert_close(found, torch.tensor(VERSION_1_LOGITS), rtol=1e-3, atol=1e-3)


def test_a_graph_that_is_no_layout_is_stored_as_an_array(tmp_path):
    adjacency = np.random.default_rng(0).random((3, 4, 4))
    model = create_model("astmnet", num_class=2, num_person=1, graph=adjacency, widths=(8,)).eval()
    saved = Checkpoint(
        get_layout([0, 0, 1, 1]), Preprocessing(), ["a", "b"], 9, [Member("joint", "joint", model=model)]
    )
    loaded = load_checkpoint(save_checkpoint(saved, tmp_path / "run")).members[0].model
    np.testing.assert_array_equal(loaded.adjacency, adjacency)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


def edited(tmp_path, edit):
    with safe_open(VERSION_1, "pt") as file:
        description = json.loads(file.metadata()["astm_fast"])
    edit(description, description["members"][0]["config"])
    save_file(load_file(VERSION_1), tmp_path / "edited.safetensors", {"astm_fast": json.dumps(description)})
    return tmp_path / "edited.safetensors"


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda whole, _: whole.update(format_version=99), "format version is 99; upgrade"),
        (lambda whole, _: whole.pop("classes"), "lacks 'classes'"),
        (lambda whole, _: whole.update(members=[]), "no member"),
        (lambda whole, _: whole["classes"].pop(), "2 class names"),
        (lambda _, config: config.update(widths=[8, 4]), "size mismatch"),
        (lambda _, config: config.update(widths=[40_000] * 9), "larger model than it holds"),
        (lambda _, config: config.update(num_class=10**9), "3 class names do not fit"),
        (lambda _, config: config.update(num_person=10**9), "larger model than it holds"),
        (lambda whole, _: whole["preprocessing"].update(repair_version=99), "version 99; upgrade"),
    ],
)
def test_a_wrong_description_is_refused(edit, message, tmp_path):
    with pytest.raises(ValueError, match=rf"edited\.safetensors: .*{message}"):
        load_checkpoint(edited(tmp_path, edit))


def test_a_class_named_in_the_file_is_never_imported(tmp_path):
    path = edited(tmp_path, lambda _, config: config.update(graph="no_such_module.Graph"))
    assert load_checkpoint(path).members[0].model.layout.parents == (0, 0, 1, 1)


@pytest.mark.parametrize(("version", "message"), [(1, "holds only zeros"), (2, "checksum")])
def test_a_copy_whose_end_is_zeros_is_refused(version, message, tmp_path):
    whole = VERSION_1 if version == 1 else save_checkpoint(load_checkpoint(VERSION_1), tmp_path)
    content = whole.read_bytes()
    (tmp_path / "copy").write_bytes(content[: len(content) * 3 // 4].ljust(len(content), b"\0"))
    with pytest.raises(ValueError, match=f"copy: cannot open .*{message}.*damaged"):
        load_checkpoint(tmp_path / "copy")


def test_one_changed_bit_is_noticed(tmp_path):
    path = save_checkpoint(load_checkpoint(VERSION_1), tmp_path)
    content = bytearray(path.read_bytes())
    content[-4] ^= 1
    path.write_bytes(content)
    with pytest.raises(ValueError, match="checksum"):
        load_checkpoint(path)


def test_other_files_are_refused(tmp_path):
    (tmp_path / "cut").write_bytes(VERSION_1.read_bytes()[:-100])
    torch.save({"weight": torch.ones(1)}, tmp_path / "pickle")
    save_file({"weight": torch.ones(1)}, tmp_path / "bare")
    for name in ("cut", "pickle", "bare"):
        with pytest.raises(ValueError, match=f"{name}: cannot open this checkpoint"):
            load_checkpoint(tmp_path / name)
