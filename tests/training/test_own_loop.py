"""Weights from elsewhere: `make_run`, and `init` with a checkpoint of an original."""

import numpy as np
import pytest
import torch
from torch import nn

import astm_fast
from astm_fast import Recognizer, create_model
from astm_fast.data import open_dataset
from astm_fast.evaluation import compare
from astm_fast.models import registry
from astm_fast.report.setup import describe_setup
from astm_fast.training import evaluate, load_checkpoint, make_run
from astm_fast.training.originals import load_init
from tests.models.test_originals import CASES, NAMES, original_state
from tests.training.tiny import few_clips, write_people


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    folder = write_people(tmp_path_factory.mktemp("data"))
    return open_dataset(
        folder, "train", frames=8, streams="joint+bone", layout="kinect20", group=r"p\d", seed=1
    )


def ours(**changes):
    torch.manual_seed(0)
    arguments = {"num_class": 3, "num_person": 1, "in_channels": 6, "graph": "kinect20", "widths": (8,)}
    return create_model("ctrgcn", **arguments | changes)


def assert_answers_as(run, model, dataset):
    recognizer = Recognizer.load(run)
    expected = (model.eval()(dataset[0][0][None]) / recognizer.checkpoint.temperature).softmax(1)[0]
    got = recognizer.predict(dataset.store[dataset.indices[0]]).probabilities
    np.testing.assert_allclose(got, expected.detach(), atol=1e-4)


def test_a_model_becomes_a_run(dataset, tmp_path):
    model = ours()
    run = make_run(model, dataset, tmp_path)
    assert model.training and list(run.splits()["train"]) == dataset.ids
    assert evaluate(run) == run.scores()["test"] and evaluate(run)["clips"] == 6
    assert_answers_as(run, model, dataset)
    assert load_checkpoint(run).posture is not None
    with pytest.raises(ValueError, match="already holds a run"):
        make_run(model, dataset, tmp_path)
    classes, model = ["other", *dataset.classes[::-1]], ours(num_class=4)
    make_run(model, dataset, tmp_path, classes=classes, overwrite=True)
    assert Recognizer.load(run).classes == classes and evaluate(run) == run.scores()["test"]
    assert_answers_as(run, model, dataset)


def test_such_runs_state_their_seeds_and_no_settings_of_a_training_that_never_was(dataset, tmp_path):
    runs = [make_run(ours(), dataset, tmp_path / str(seed), seed=seed) for seed in (3, 4)]
    assert compare(tmp_path)["rows"][0]["seeds"] == [3, 4]
    setup = describe_setup(runs[0])
    shown = {key for key, _, _ in setup["main"] + setup["rest"]}
    assert {"frames", "streams", "seed"} <= shown and not {"learning_rate", "optimizer", "loss"} & shown


def test_a_model_of_ones_own(dataset, tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_registry", dict(registry._registry))

    @astm_fast.register_model
    def flat(num_class, in_channels, frames, num_point, slope=0.0):
        width = in_channels * frames * num_point
        return nn.Sequential(nn.Flatten(), nn.LeakyReLU(slope), nn.Linear(width, num_class))

    model = flat(3, 6, 8, 20, slope=0.5)
    with pytest.raises(ValueError, match="Sequential is not a registered model"):
        make_run(model, dataset, tmp_path)
    with pytest.raises(ValueError, match="another model when it is built again"):
        make_run(model, dataset, tmp_path, name="flat")
    assert_answers_as(
        make_run(model, dataset, tmp_path, name="flat", model_args={"slope": 0.5}), model, dataset
    )
    assert compare(tmp_path)["rows"][0]["flops"] == 2 * 960 * 3


def test_what_does_not_fit_is_refused(dataset, tmp_path):
    changed = ours()
    changed.blocks.append(nn.Linear(8, 8))
    cases = {
        "does not take this data set's clips": (ours(in_channels=3), dataset),
        "name the model's own": (ours(num_class=5), dataset),
        "another model when it is built again": (changed, dataset),
        "the clips that trained the model": (ours(), open_dataset(few_clips(), "test")),
    }
    for message, arguments in cases.items():
        with pytest.raises(ValueError, match=message):
            make_run(*arguments, tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("name", CASES)
def test_the_published_sizes_are_read_from_the_weights(name, tmp_path):
    torch.save(
        {key: torch.zeros(1).expand(shape) for key, shape in CASES[name]["keys"].items()}, tmp_path / "a"
    )
    checkpoint = load_init(str(tmp_path / "a"))
    (member,) = checkpoint.members
    assert (checkpoint.layout.name, member.architecture) == ("ntu25", name)
    assert member.config["widths"] == create_model(name).config["widths"]


@pytest.mark.parametrize("name", NAMES)
def test_fine_tuning_starts_from_an_originals_weights(name, tmp_path):
    original, state = original_state(name)
    torch.save(state, tmp_path / "weights.pt")
    settings = {"streams": "bone", "frames": 8, "epochs": 1, "learning_rate": 1e-9, "device": "cpu"}
    run = astm_fast.train(few_clips(), tmp_path / "run", init=tmp_path / "weights.pt", quiet=True, **settings)
    (member,) = load_checkpoint(run).members
    for ours, theirs in zip(
        member.model.blocks[-1].temporal.parameters(), original.blocks[-1].temporal.parameters(), strict=True
    ):
        torch.testing.assert_close(ours, theirs.float())


def test_another_checkpoint_is_refused(tmp_path):
    torch.save(nn.Linear(2, 2).state_dict(), tmp_path / "a.pt")
    with pytest.raises(ValueError, match=r"a\.pt is neither a run nor a checkpoint of the original"):
        astm_fast.train(few_clips(), tmp_path / "run", init=tmp_path / "a.pt")
