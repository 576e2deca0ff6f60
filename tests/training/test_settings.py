import re
from pathlib import Path

import pytest

from astm_fast.data.pipeline.augmentation import Augmentation
from astm_fast.layouts import get_layout
from astm_fast.training.config import parse_assignments, read_config, resolve_settings
from astm_fast.training.recipes import RECIPES
from astm_fast.training.schedule import Schedule
from astm_fast.training.settings import Settings


def test_given_settings_go_on_top_of_the_recipe():
    settings = resolve_settings({"recipe": "paper1", "epochs": 8})
    assert (settings.epochs, settings.batch_size, settings.learning_rate) == (8, 32, 0.1)


@pytest.mark.parametrize("recipe", ["paper1", "paper2"])
def test_the_papers_recipes_have_none_of_our_additions(recipe):
    settings = resolve_settings({"recipe": recipe})
    assert (settings.preset, settings.streams, settings.optimizer) == ("paper", "joint+joint_motion", "sgd")
    used = {key: value for key, value in settings.part(Augmentation).items() if value}
    assert used == {"min_crop": 0.7, "rotation": 0.3, "yaw": 1.05, "scale": 0.1}
    assert settings.mirror == 0


def test_another_optimiser_brings_its_own_rate_unless_one_is_given():
    assert (
        resolve_settings({"optimizer": "AdamW", "recipe": "paper1"}).learning_rate == Settings.learning_rate
    )
    assert resolve_settings({"optimizer": "sgd", "recipe": "paper1"}).learning_rate == 0.1
    assert resolve_settings({"optimizer": "sgd"}).learning_rate == 0.05
    assert resolve_settings({"optimizer": "adamw", "learning_rate": 0.9}).learning_rate == 0.9


def test_yaml_and_flags_read_alike(tmp_path):
    path = tmp_path / "settings.yaml"
    path.write_text(
        "Learning-Rate: 1e-3\nwidths: [8, 16]\nstreams: [joint, bone]\nbalanced: yes\nprotocol: 1\n"
        "group: 's(\\d+)'\nfusion_weights: [1, 0.5]\ngraph_parts: ''\ndepth:\n",
        encoding="utf-8-sig",
    )
    flags = "learning_rate=0.001 widths=8,16 streams=joint,bone balanced=true protocol=1 group=s(\\d+)"
    expected = {"learning_rate": 0.001, "widths": (8, 16), "streams": "joint,bone", "balanced": True}
    expected |= {"protocol": "1", "group": r"s(\d+)", "fusion_weights": (1.0, 0.5), "graph_parts": ""}
    assert read_config(path) == expected
    assert parse_assignments([*flags.split(), "fusion_weights=[1,.5]", "graph_parts="]) == expected


@pytest.mark.parametrize("recipe", RECIPES)
def test_saved_settings_read_back(recipe, tmp_path):
    given = {"recipe": recipe, "widths": [8], "layout": get_layout([0, 0, 1]), "init": Path("ré")}
    settings = resolve_settings(given)
    (tmp_path / "settings.yaml").write_bytes(settings.to_yaml().encode())
    assert resolve_settings(read_config(tmp_path / "settings.yaml")) == settings
    assert Path(settings.init).is_absolute()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("epoch: 3", "unknown setting 'epoch'; did you mean 'epochs'"),
        ("lr: 0.1", "did you mean 'learning_rate'"),
        ("epochs: 2.5", "epochs must be a whole number, not 2.5"),
        ("epochs: true", "epochs must be a whole number"),
        ("learning_rate: .nan", "learning_rate must be a number"),
        ("schedule: linear", "schedule must be cosine or step"),
        ("widths: wide", "widths must be a list of whole numbers"),
        ("- epochs", "key: value"),
        ("epochs: [", "expected the node content"),
        ("epochs: !!python/name:len", "could not determine a constructor"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(text, message, tmp_path):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(ValueError, match=rf"bad\.yaml: .*{re.escape(message)}"):
        read_config(tmp_path / "bad.yaml")


@pytest.mark.parametrize(
    "given",
    [
        {"epochs": 0},
        {"ensemble": 0},
        {"seed": -1},
        {"validation": 10},
        {"warmup": 5},
        {"drops": [40, 60]},
        {"rotation": 30},
        {"recipe": "paper3"},
        {"weight_decay_growth": 2},
    ],
)
def test_values_out_of_range_are_refused(given):
    with pytest.raises(ValueError, match=next(iter(given))):
        resolve_settings(given)


def test_paper_1_warms_up_for_10_epochs_and_drops_at_40_and_60():
    schedule = Schedule(resolve_settings({"recipe": "paper1"}), steps_per_epoch=5)
    rates = [schedule.rate(step) for step in (0, 24, 49, 199, 200, 299, 300, 399)]
    assert schedule.steps == 400
    assert rates == pytest.approx([0.002, 0.05, 0.1, 0.1, 0.01, 0.01, 0.001, 0.001])
    assert schedule.weight_decay(79) == 4e-4


def test_paper_2_doubles_the_decay_at_each_drop():
    schedule = Schedule(resolve_settings({"recipe": "paper2"}), steps_per_epoch=1)
    epochs = (0, 24, 25, 34, 35, 39)
    assert [schedule.rate(epoch) for epoch in epochs] == pytest.approx([0.1, 0.1, 0.01, 0.01, 0.001, 0.001])
    assert [schedule.weight_decay(epoch) for epoch in epochs] == [1e-4, 1e-4, 2e-4, 2e-4, 4e-4, 4e-4]
    assert schedule.settings.smoothing


def test_the_cosine_falls_from_the_peak_to_almost_nothing():
    schedule = Schedule(Settings(epochs=10, warmup=0.2, learning_rate=1.0), steps_per_epoch=10)
    assert [schedule.rate(step) for step in (0, 19, 20, 60)] == pytest.approx([0.05, 1, 1, 0.5])
    assert 0 < schedule.rate(99) < 1e-3
