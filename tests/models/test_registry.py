"""Registering a model. tests/training/test_own_models.py trains, scores and exports some."""

import sys

import pytest
from torch import nn

from astm_fast import create_model, list_models, register_model
from astm_fast.layouts import get_layout
from astm_fast.models import registry
from astm_fast.models.registry import DataShape, as_stored, get_model_spec

DATA = DataShape(get_layout("coco17"), num_class=5, num_person=2, frames=9, dims=2, scored=True)


@pytest.fixture(autouse=True)
def _own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_registry", dict(registry._registry))


def test_a_function_or_a_class_is_registered_and_stays_itself():
    @register_model
    def linear(num_class):
        return nn.Linear(2, num_class)

    assert register_model(name="wide", presets={"big": {"in_features": 9}})(nn.Linear) is nn.Linear
    assert list_models()[-2:] == ["linear", "wide"]
    assert create_model("linear", num_class=3).out_features == linear(3).out_features
    assert create_model("wide", "big", out_features=1).in_features == 9
    assert create_model("wide", "big", in_features=4, out_features=1).in_features == 4
    with pytest.raises(ValueError, match="linear has no preset 'big'"):
        create_model("linear", "big")


@pytest.mark.parametrize(
    ("constructor", "expected"),
    [
        (lambda num_class, num_point, frames: None, {"num_class": 5, "num_point": 17, "frames": 9}),
        (lambda **kwargs: None, {"num_class": 5, "num_person": 2, "in_channels": 3, "graph": DATA.layout}),
    ],
)
def test_a_constructor_gets_what_it_asks_for(constructor, expected):
    register_model(name="mine")(constructor)
    assert get_model_spec("mine").data_arguments(DATA, "joint") == expected


def test_defaults_are_stored_if_they_are_plain_data():
    register_model(name="mine")(lambda graph, width=8, heads=2, activation=nn.ReLU: None)
    stored = get_model_spec("mine").stored_arguments(None, {"graph": DATA.layout, "heads": 4})
    assert stored == {"width": 8, "heads": 4}


@pytest.mark.parametrize("value", [nn.ReLU, {1: 2}, [{3}]])
def test_an_argument_that_json_would_change_is_refused(value):
    with pytest.raises(ValueError, match=r"argument odd .* cannot hold"):
        as_stored({"odd": value})


def test_lists_become_tuples_where_the_defaults_have_them():
    @register_model
    def mine(taps=((1, 2),), sizes={"a": (1,)}, names=["x"], other=None):  # noqa: B006
        return nn.ParameterDict({"got": [taps, sizes, names, other]})

    given = {"taps": [[3], [4, 5]], "sizes": {"a": [2], "b": [3]}, "names": ["y"], "other": [1]}
    assert create_model("mine", **given)["got"] == [((3,), (4, 5)), {"a": (2,), "b": [3]}, ["y"], [1]]


def test_names_are_not_taken_over_unnoticed(recwarn):
    with pytest.raises(ValueError, match="built-in"):
        register_model(name="astmnet")(nn.Linear)
    for _ in range(2):
        register_model(name="mine")(nn.Linear)
    assert not recwarn
    with pytest.warns(UserWarning, match="replaces"):
        register_model(name="mine")(nn.GRU)
    with pytest.raises(TypeError, match="name="):
        register_model("mine")


def test_an_installed_package_registers_through_an_entry_point(tmp_path, monkeypatch, request):
    (tmp_path / "lab_models.py").write_text(
        "import astm_fast, torch\nastm_fast.register_model(name='lab')(torch.nn.Identity)\n"
    )
    package = tmp_path / "lab-1.0.dist-info"
    package.mkdir()
    (package / "METADATA").write_text("Name: lab\nVersion: 1.0\n")
    (package / "entry_points.txt").write_text("[astm_fast.models]\nbroken = lab_gone\nlab = lab_models\n")
    monkeypatch.syspath_prepend(tmp_path)
    registry._import_entry_points.cache_clear()
    request.addfinalizer(lambda: sys.modules.pop("lab_models", None))

    get_model_spec("astmnet")
    assert "lab_models" not in sys.modules
    with pytest.warns(UserWarning, match="cannot import the models of lab_gone"):
        assert isinstance(create_model("lab"), nn.Identity)
