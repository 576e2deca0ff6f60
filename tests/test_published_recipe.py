"""The script that trains CTR-GCN by its authors' recipe, with a tiny model on a few generated clips."""

import json
import sys

import numpy as np
import pytest
import torch

from astm_fast.data import Clip, ClipStore
from astm_fast.models import CTRGCN
from benchmarks import ctrgcn_nw_ucla as recipe


@pytest.fixture
def store():
    """Four training clips and four test clips, of which the first duplicates a training clip."""
    points = np.random.default_rng(0).normal(size=(8, 1, 9, 20, 3)).astype(np.float32)
    points[4] = points[0]
    clips = [Clip(one, recipe.LAYOUT, label="ab"[i % 2]) for i, one in enumerate(points)]
    return ClipStore.from_clips(clips, splits={"train": range(4), "test": range(4, 8)})


@pytest.fixture
def run(store, monkeypatch, tmp_path):
    for name, value in {"EPOCHS": 3, "BATCH_SIZE": 4, "FRAMES": 8}.items():
        monkeypatch.setattr(recipe, name, value)
    monkeypatch.setattr(recipe, "load_clips", lambda path: store)
    monkeypatch.setattr(
        recipe, "new_model", lambda n: CTRGCN(num_class=n, num_person=1, graph=recipe.LAYOUT, widths=(8, 16))
    )

    def run(name, *flags):
        folders = ["--work", str(tmp_path / name), "--results", str(tmp_path / name)]
        monkeypatch.setattr(
            sys, "argv", ["", "data", "--streams", "bone", "--device", "cpu", *folders, *flags]
        )
        recipe.main()
        return json.loads((tmp_path / name / "bone.json").read_text())

    return run


def test_an_interrupted_stream_ends_as_an_unbroken_one(run, monkeypatch, capsys):
    unbroken, write = run("unbroken"), recipe.write_atomically

    def write_and_stop(path, content):
        write(path, content)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(recipe, "write_atomically", write_and_stop)
        run("interrupted")
    with pytest.raises(SystemExit, match=r"bone\.pt began with \{'seed': 0"):
        run("interrupted", "--seed", "1")
    capsys.readouterr()
    resumed = run("interrupted")
    assert capsys.readouterr().out.startswith("bone, epoch 2:")
    assert resumed["top1"] == unbroken["top1"]
    np.testing.assert_allclose(resumed["last"], unbroken["last"], atol=0.011)  # kept to two decimals


def test_the_rate_warms_up_and_drops_and_the_first_best_epoch_is_kept(run, monkeypatch):
    for name, value in {"EPOCHS": 4, "WARMUP_EPOCHS": 2, "DROP_EPOCH": 3}.items():
        monkeypatch.setattr(recipe, name, value)
    rates, logits, write = [], [], recipe.write_atomically

    def write_and_read(path, content):
        write(path, content)
        if path.suffix == ".pt":
            saved = torch.load(path, weights_only=True)
            rates.append(saved["optimizer"]["param_groups"][0]["lr"])
            logits.append(saved["result"]["last"])

    monkeypatch.setattr(recipe, "write_atomically", write_and_read)
    result = run("scheduled")
    assert rates == pytest.approx([0.05, 0.1, 0.1, 0.01])
    assert result["best"] == logits[np.argmax(result["top1"])]
    assert result["last"] == logits[-1]


def test_the_table_weighs_the_streams_and_leaves_duplicates_out(store):
    right = np.eye(2)[store.labels[4:]]
    only_the_duplicate = np.concatenate([right[:1], 1 - right[1:]])
    results = {
        "joint": {"best": right, "last": only_the_duplicate, "cpu_seconds": 60},
        "bone_motion": {"best": 1.4 * (1 - right), "last": 1.6 * right, "cpu_seconds": 120},
    }
    assert recipe.table(store, results).splitlines()[2:] == [
        "| joint | 100.0 | 100.0 | 25.0 | 0.0 | 1 |",
        "| bone_motion | 0.0 | 0.0 | 100.0 | 100.0 | 2 |",
        "| joint + bone_motion | 100.0 | 100.0 | 100.0 | 100.0 | 3 |",
    ]


def test_the_streams_are_differences_of_points_that_span_minus_one_to_one():
    points = np.random.default_rng(0).normal(3, 2, (recipe.FRAMES, 20, 3))
    joint, bone, joint_motion, bone_motion = (
        recipe.model_input([points], stream, None)[0, ..., 0].permute(1, 2, 0).numpy()
        for stream in recipe.STREAMS
    )
    expected = 2 * (points - points.min((0, 1))) / np.ptp(points, axis=(0, 1)) - 1
    np.testing.assert_allclose(joint, expected, atol=1e-6)
    np.testing.assert_allclose(bone[:, 7], joint[:, 7] - joint[:, 6], atol=1e-6)  # a hand, from its wrist
    for still, motion in [(joint, joint_motion), (bone, bone_motion)]:
        np.testing.assert_allclose(motion[:-1], still[1:] - still[:-1], atol=1e-6)
        assert not motion[-1].any()
