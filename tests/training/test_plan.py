"""What a run chooses for itself."""

import math
import re

import numpy as np
import pytest
import torch

import astm_fast
from astm_fast.backends import cpu, cpu_bf16
from astm_fast.data import Clip
from astm_fast.data.store import ClipStore
from astm_fast.layouts import get_layout
from astm_fast.training import TrainingStep
from astm_fast.training.clips import ClipExperiment
from astm_fast.training.config import resolve_settings
from astm_fast.training.ensembles import member_streams
from astm_fast.training.plan import Plan, decide_validation
from tests.data.feature_paths import random_clip
from tests.training.tiny import assert_same_weights, clips


def plan_for(settings, store, count=1, device="cpu"):
    return ClipExperiment.make_plan(Plan(settings), store, np.zeros(count, int), torch.device(device))[0]


def planned(count, device="cpu", length=40, **given):
    store = ClipStore.from_clips([random_clip(1, length)])
    settings = resolve_settings({"mirror": 0} | given)
    return plan_for(settings, store, count, device)


def size(settings):
    return settings.preset, settings.frames, settings.batch_size


def test_more_clips_take_more_steps_and_fewer_epochs():
    counts = [16, 70, 1000, 4000]
    epochs = [planned(count).settings.epochs for count in counts]
    steps = [passes * math.ceil(count / 16) for passes, count in zip(epochs, counts, strict=True)]
    assert epochs == sorted(epochs, reverse=True) and steps == sorted(steps)
    assert steps[0] >= 125 and planned(1000, "cuda").settings.epochs == epochs[2] == 35
    assert [planned(40_000, device).settings.epochs for device in ("cpu", "cuda")] == [30, 60]


@pytest.mark.parametrize(
    ("name", "expected"), [("kinect20", (0.5, 0.1)), ("hand21", (0.5, 0.1)), ("holistic75", (0.1, 0))]
)
def test_fingers_beside_a_body_get_little_noise(name, expected):
    layout = get_layout(name)
    points = np.random.default_rng(0).random((1, 9, layout.num_joints, 3), np.float32)
    store = ClipStore.from_clips([Clip(points, layout)])
    chosen = plan_for(resolve_settings({"mirror": 0}), store).settings
    assert (chosen.noise, chosen.hide_joints) == expected
    given = plan_for(resolve_settings({"mirror": 0, "noise": 0.3}), store).settings
    assert given.noise == 0.3


def test_the_best_recipe_trains_small_data_longer_and_large_data_in_an_ensemble():
    assert planned(100, recipe="best").settings.epochs == 3 * planned(100).settings.epochs
    assert len(member_streams(planned(40_000, recipe="best").settings)) == 3


def test_only_the_default_model_takes_bfloat16_on_a_cpu_that_has_it(monkeypatch, tmp_path):
    monkeypatch.setattr(cpu, "has_bfloat16", lambda: True)
    monkeypatch.setattr(cpu_bf16, "_CPU_INFO", tmp_path / "cpuinfo")
    (tmp_path / "cpuinfo").write_text("vendor_id : AuthenticAMD")
    assert planned(100).settings.precision == "bf16"
    assert planned(100, precision="fp32").settings.precision == "fp32"
    for given in ({"preset": "paper"}, {"model": "ctrgcn"}, {"recipe": "paper1"}, {"device": "cuda"}):
        assert planned(100, **given).settings.precision == "auto"
    (tmp_path / "cpuinfo").write_text("vendor_id : GenuineIntel")
    assert planned(100, precision="bf16").settings.precision == "bf16"
    assert planned(100).settings.precision == "auto"


def test_only_large_data_on_a_gpu_gets_a_deep_model():
    assert size(planned(1000).settings) == size(planned(1000, "cuda").settings) == ("quick", 16, 16)
    assert size(planned(1000, length=120).settings) == ("quick", 32, 16)
    assert size(planned(40_000).settings) == ("shallow", 32, 16)
    assert size(planned(40_000, "cuda").settings) == ("light", 64, 64)
    assert size(planned(40_000, "cuda", model="agcn").settings) == ("paper", 64, 64)


def test_small_data_gets_three_models_unless_a_model_is_named():
    def members(count, **given):
        return len(member_streams(planned(count, **given).settings))

    assert [members(100), members(100, epochs=5), members(100, model="agcn")] == [3, 3, 3]
    assert [members(40_000), members(100, preset="small"), members(100, recipe="paper1")] == [1, 1, 1]
    assert [members(100, ensemble=2), members(100, streams="joint"), members(100, model="mb-agcn")] == [
        2,
        1,
        1,
    ]


def test_only_the_default_model_gets_companions():
    def chosen(count=100, **given):
        settings = planned(count, **given).settings
        return settings.preset, settings.companion_models(), settings.epochs

    assert chosen() == ("quick", ["pose-tcn", "pose-rocket"], 110)
    assert chosen(recipe="best") == ("shallow", ["pose-tcn", "pose-rocket"], 330)
    assert chosen(companions="none") == chosen(preset="quick") == ("quick", [], 110)
    for given in ({"model": "ctrgcn"}, {"streams": "joint"}, {"preset": "shallow"}, {"batch_size": 1}):
        assert chosen(**given) == ("shallow", [], 110)
    assert chosen(40_000) == ("shallow", [], 30) and chosen(recipe="paper1") == ("paper", [], 80)


def test_a_chosen_size_that_is_not_the_papers_is_remarked_on():
    assert "3 blocks up to 192 wide, not 10 up to 256" in planned(100, model="ctrgcn").size_remark()
    assert planned(40_000, "cuda", model="ctrgcn").size_remark() is None
    for given in ({"preset": "small"}, {"widths": [8]}, {"recipe": "paper1"}):
        assert planned(100, model="ctrgcn", **given).size_remark() is None
    assert planned(100, model="pose-tcn").size_remark() is None


def test_what_is_given_stands_and_is_not_announced():
    assert [planned(100, preset=name).settings.frames for name in ("small", "light", "paper")] == [32, 64, 64]
    plan = planned(100, widths=[8], streams="bone", frames=5, epochs=3, batch_size=7)
    settings, choices = plan.settings, tuple(plan.choices)
    assert (*size(settings), settings.epochs, choices) == (None, 5, 7, 3, ())
    plan = planned(100, recipe="paper1")
    settings, choices = plan.settings, tuple(plan.choices)
    assert (*size(settings), settings.epochs, choices) == ("paper", 64, 32, 80, ("frames 64",))


@pytest.mark.parametrize(
    ("given", "count", "tests_on_val", "share"),
    [
        ({}, 1000, False, 0),
        ({}, 40_000, False, 0.05),
        ({}, 40_000, True, 0),
        ({"validation": 0.2}, 100, True, 0.2),
        ({"fusion_weights": "fitted"}, 100, False, 0.1),
    ],
)
def test_only_large_data_spares_clips_for_validation(given, count, tests_on_val, share):
    plan = Plan(resolve_settings(given))
    decide_validation(plan, count, tests_on_val)
    assert plan.settings.validation == share and plan.asked.validation == given.get("validation")


def test_a_run_prints_and_stores_its_choices_and_resumes_with_them(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("astm_fast.training.clips._CLIPS_SEEN", 52 * math.sqrt(32))
    options = {"widths": [8], "device": "cpu"}
    whole = astm_fast.train(clips(), tmp_path / "whole", **options)
    output = capsys.readouterr().out
    assert "32 train, 0 val" in output
    assert (
        "Chosen for these clips: one stack of streams, frames 16, batch_size 16, epochs 52, mirror" in output
    )
    assert re.search(r"\d+ steps to go, in about \d+ s\n", output)
    assert len(re.findall(r"epoch +\d+/52 ", output)) == 26 and len(whole.history()) == 52
    settings = whole.settings()
    assert (settings.epochs, settings.frames, settings.validation) == (52, 16, 0)
    assert {"epochs", "frames"} <= set(whole.record()["decided"]) and "widths" not in whole.record()[
        "decided"
    ]

    take_step = TrainingStep.__call__

    def stop_midway(step):
        if step.counter == 51:
            raise KeyboardInterrupt
        take_step(step)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(TrainingStep, "__call__", stop_midway)
        astm_fast.train(clips(), tmp_path / "broken", quiet=True, **options)
    monkeypatch.setattr("astm_fast.training.clips._CLIPS_SEEN", 1)  # as if a later release chose otherwise
    assert_same_weights(astm_fast.train(clips(), tmp_path / "broken", resume=True, quiet=True), whole)
