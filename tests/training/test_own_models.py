"""A user's model, loss and optimiser, through every command."""

import json
import re
import runpy
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from typer.testing import CliRunner

import astm_fast
from astm_fast import Recognizer
from astm_fast.cli import app
from astm_fast.data.preprocessing import preprocess
from astm_fast.inference.export import export
from astm_fast.layouts import get_layout
from astm_fast.models import registry
from astm_fast.report import write_report
from astm_fast.training import Evaluator, load_checkpoint
from astm_fast.training.config import merged, parse_assignments, resolve_settings
from tests.training.test_resume import after_steps, interrupt
from tests.training.tiny import assert_same_weights, clips, curves, train, write_folder

OWN_MODELS = Path(__file__).with_name("own_models.py")
PLAIN = {"model": "Plain", "widths": None, "streams": "joint+bone"}


@pytest.fixture(autouse=True)
def _own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_registry", dict(registry._registry))


@pytest.fixture
def registered():
    runpy.run_path(str(OWN_MODELS))


def model_input(checkpoint, clip):
    return preprocess([clip], checkpoint.layout, checkpoint.preprocessing, checkpoint.members[0].streams)


@pytest.mark.parametrize(
    ("settings", "embedding"),
    [
        (PLAIN | {"preset": "wide"}, lambda model, x: model.features(x)),
        ({"model": "no_linear", "model_args": {"width": 5}, "widths": None}, lambda model, x: model(x)),
        ({"model": "tempered", "recipe": "paper1"}, lambda model, x: model.embed(model.widen(x))),
    ],
    ids=["plain", "no_linear", "tempered"],
)
def test_a_model_trains_scores_predicts_and_exports(settings, embedding, registered, tmp_path):
    run = train(tmp_path / "run", **settings)
    checkpoint, recognizer = load_checkpoint(run), Recognizer.load(run)
    evaluator = Evaluator(run, clips(), device="cpu")
    scores, clip = evaluator.scores(), clips()[evaluator.indices[0]]
    assert scores.summary() == run.scores()["test"]

    model, x = checkpoint.members[0].model.requires_grad_(False), model_input(checkpoint, clip)
    logits = model(x)[0] / checkpoint.temperature
    prediction = recognizer.predict(clip)
    np.testing.assert_allclose(scores.logits[0], logits, atol=1e-4)
    np.testing.assert_allclose(prediction.probabilities, logits.softmax(0), atol=1e-5)
    np.testing.assert_allclose(recognizer.embed(clip), embedding(model, x)[0], atol=1e-4)
    prototypes = checkpoint.members[0].prototypes
    likeness = prototypes.likeness(prototypes.cosines(embedding(model, x).numpy()))
    familiarity = checkpoint.likeness.familiarity(likeness)
    assert prediction.familiarity == pytest.approx(familiarity[0], abs=1e-3)
    assert not recognizer.predict(clip.points * np.float32([1, -1, 1])).known
    assert bool(recognizer.graphs(clip)) == (settings["model"] == "tempered")
    if settings["model"] == "tempered":
        expected = model.graphs(model.widen(x))
        torch.testing.assert_close(
            [it.fused for it in recognizer.graphs(clip)], [it.fused[0, 0] for it in expected]
        )
        assert re.search("Block [123] of 4", write_report(run, clips()).read_text(encoding="utf-8"))
    if settings["model"] == "Plain":
        assert (model.fixed_norm.running_var == 1).all()
        assert model.out.in_features == 12
        assert export(recognizer, tmp_path / "model.pt2", frames=9) < 1e-4
        assert "Learned graphs" not in write_report(run, clips()).read_text(encoding="utf-8")


def test_commands_need_the_module_and_say_so(tmp_path, monkeypatch):
    def run(command):
        registry._registry.pop("Plain", None)  # as in a new process
        sys.modules.pop("lab", None)
        return CliRunner().invoke(app, command.split(), catch_exceptions=False)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    shutil.copy(OWN_MODELS, "lab.py")
    write_folder(tmp_path / "data")
    training = "train data --model Plain --epochs 1 --set model_args.width=6 --set model_args.dropout=1e-1"
    assert run(f"{training} --no-report --import lab").exit_code == 0
    member = load_checkpoint("run").members[0]
    assert (member.config["width"], member.config["dropout"]) == (6, 0.1)

    for command in (
        f"{training} --out other",
        "train --resume",
        "evaluate run",
        "predict run data",
        "export run --out model.pt2",
        "report run",
    ):
        refused = run(command)
        assert refused.exit_code == 1
        assert "unknown model 'Plain'" in refused.output and "--import MODULE" in refused.output
        assert "lab" not in sys.modules
    assert json.loads(run("evaluate run --json --import lab.py").stdout)["clips"] > 0
    assert len(json.loads(run("predict run data --json --import lab").stdout)) == len(clips())
    assert "No module named 'labs'" in run("report run --import labs").output
    Path("json.py").touch()
    assert "already called json" in run("report run --import json.py").output


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": "no_linear"}, r"needs width; give it with --set model_args\.width"),
        (PLAIN | {"model_args": {"wdith": 3}}, "wdith does not apply to Plain"),
        (PLAIN | {"model_args": {"num_class": 3}}, "cannot set num_class"),
        (PLAIN | {"model_args": {"width": nn.ReLU}}, "a checkpoint cannot hold"),
        (PLAIN | {"preset": "small"}, "no preset 'small'"),
        ({"model": "faulty", "model_args": {"fault": "shape"}}, r"logits \(3, 8\), not into \(3, 9\)"),
        ({"model": "faulty", "model_args": {"fault": "unsaved"}}, "could not be saved"),
        ({"depth": 2, "model_args": {"depth": 3}}, "both as a setting and in model_args"),
        ({"loss": nn.Linear(2, 2)}, "neither trained nor saved"),
        ({"loss": F.cross_entropy, "label_smoothing": 0.1}, "label_smoothing does not apply"),
        ({"optimizer": torch.optim.Adam}, "a function of the model"),
        ({"optimizer": lambda model: None, "learning_rate": 0.1}, "learning_rate does not apply"),
        ({"optimizer": "custom"}, "pass it in Python"),
    ],
)
def test_a_mistake_is_refused_before_training(settings, message, registered, tmp_path):
    with pytest.raises(ValueError, match=message):
        train(tmp_path / "run", **{"widths": None} | settings)
    assert not (tmp_path / "run").exists()


def test_a_model_that_cannot_be_traced_gets_advice(registered, tmp_path):
    run = train(tmp_path, model="faulty", model_args={"fault": "untraceable"}, widths=None, repair="off")
    with pytest.raises(ValueError, match=r"x\.shape\[0\] for len\(x\)"):
        export(Recognizer.load(run), tmp_path / "model.pt2", frames=4)


def test_a_trained_model_keeps_the_defaults_that_it_was_built_with(registered, tmp_path):
    run = train(tmp_path, model="tempered", epochs=1)
    registry.get_model_spec("tempered").constructor.__defaults__ = (7.0, (8,))
    astm_fast.register_model(registry.get_model_spec("tempered").constructor)
    assert load_checkpoint(run).members[0].model.scale == 3.0


def test_model_arguments_merge_one_by_one():
    from_file = {"depth": 2, "model_args": {"Heads": 2, "eps": 0.1}}
    flags = parse_assignments(["model_args.Heads=4", "model-args={depth: 5, taps: [3, 5]}"])
    assert merged(from_file, flags) == {"model_args": {"Heads": 4, "eps": 0.1, "depth": 5, "taps": [3, 5]}}


def test_code_of_ones_own_is_captured_only_on_request(registered):
    assert resolve_settings({}).cuda_graph
    assert not resolve_settings({"model": "Plain"}).cuda_graph
    assert not resolve_settings({"loss": "custom"}).cuda_graph
    assert resolve_settings({"model": "Plain", "cuda_graph": True}).cuda_graph


def test_fine_tuning_finds_the_head_of_a_plain_model(registered, tmp_path):
    first = train(tmp_path / "first", **PLAIN, model_args={"width": 6})
    store = replace(clips(1), classes=[f"other {name}" for name in clips(1).classes])
    still = {"epochs": 1, "learning_rate": 1e-12, "device": "cpu", "quiet": True}
    tuned = astm_fast.train(store, tmp_path / "tuned", init=first, model_args={"dropout": 0.5}, **still)
    old, new = (load_checkpoint(run).members[0].model for run in (first, tuned))
    torch.testing.assert_close(new.mix.weight, old.mix.weight)
    assert new.dropout.p == 0.5 and not torch.allclose(new.out.weight, old.out.weight, atol=1e-4)


def test_fine_tuning_on_another_skeleton_of_as_many_joints_keeps_the_new_graph(registered, tmp_path, capsys):
    first = train(tmp_path / "first", **PLAIN, epochs=1)
    chain = replace(clips(), layout=get_layout([0, *range(19)]))
    tuned = astm_fast.train(chain, tmp_path / "tuned", init=first, epochs=1, device="cpu")
    assert "; new: adjacency, mix, tied\n" in capsys.readouterr().out
    np.testing.assert_allclose(
        load_checkpoint(tuned).members[0].model.adjacency, chain.layout.adjacency().sum(0)
    )


def test_an_optimizer_that_needs_a_closure_is_refused(tmp_path):
    with pytest.raises(ValueError, match="LBFGS needs a closure"):
        train(tmp_path, optimizer=lambda model: torch.optim.LBFGS(model.parameters()))


def test_an_own_loss_and_optimizer_that_equal_ours_train_alike(tmp_path):
    ours = train(tmp_path / "ours")
    own = train(
        tmp_path / "own",
        loss=nn.CrossEntropyLoss(label_smoothing=0.1),
        optimizer=lambda model: torch.optim.SGD(
            model.parameters(), 0.05, 0.9, weight_decay=5e-4, nesterov=True
        ),
    )
    states = [load_checkpoint(run).members[0].model.state_dict() for run in (ours, own)]
    torch.testing.assert_close(*states, rtol=1e-3, atol=1e-4)
    for key in ("learning_rate", "train_loss"):
        assert [row[key] for row in own.history()] == pytest.approx(
            [row[key] for row in ours.history()], 1e-4
        )


def test_all_of_ones_own_resumes_to_the_same_bytes(registered, tmp_path, monkeypatch):
    def optimizer(model):
        groups = [{"params": model.out.parameters(), "lr": 0.01}, {"params": model.mix.parameters()}]
        return torch.optim.NAdam(groups, lr=0.003)

    own = {"loss": F.multi_margin_loss, "optimizer": optimizer}
    settings = PLAIN | own | {"streams": "joint,bone", "checkpoint_minutes": 0}
    unbroken = train(tmp_path / "unbroken", **settings)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        after_steps(patch, 4, interrupt)
        train(tmp_path / "run", **settings)

    def resume(**parts):
        return astm_fast.train(clips(), tmp_path / "run", resume=True, quiet=True, **parts)

    with pytest.raises(ValueError, match="this run's optimizer is your own"):
        resume(loss=own["loss"])
    with pytest.raises(ValueError, match="began with the optimizer NAdam"):
        resume(loss=own["loss"], optimizer=lambda model: torch.optim.Adam(model.parameters()))
    assert curves(resume(**own)) == curves(unbroken)
    assert_same_weights(tmp_path / "run", unbroken)
