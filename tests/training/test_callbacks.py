import numpy as np
import pytest

import astm_fast
from astm_fast import Recognizer
from tests.training.tiny import assert_same_weights, clips, train


def test_each_epochs_figures_arrive_and_change_nothing(ensemble, tmp_path):
    epochs = []
    run = train(tmp_path, streams="joint,bone_motion", callbacks=[epochs.append, lambda epoch: "logged"])
    assert [{"member": e.member, "epoch": e.epoch} | e.metrics for e in epochs] == run.history()
    assert [(e.step, e.epochs, e.fold) for e in epochs] == [(step, 2, None) for step in (1, 2, 3, 4)]
    assert_same_weights(run, ensemble)


def test_true_ends_the_run_as_it_stands(tmp_path):
    told = []
    callbacks = [lambda epoch: np.int64(epoch.epoch) == 3, told.append]
    run = train(tmp_path, streams="joint,bone", epochs=60, fusion_weights=(0, 1), callbacks=callbacks)
    assert len(run.history()) == len(told) == 3 and list(run.scores()["test"]["members"]) == ["joint"]
    assert Recognizer.load(run).checkpoint.progress is None
    assert len(astm_fast.train(clips(), run, resume=True, quiet=True).history()) == 3


def test_an_exception_leaves_the_run_to_be_resumed(ensemble, tmp_path):
    with pytest.raises(ZeroDivisionError):
        train(tmp_path, streams="joint,bone_motion", callbacks=[lambda epoch: 1 / (epoch.step - 3)])
    epochs = []
    astm_fast.train(clips(), tmp_path, resume=True, quiet=True, callbacks=[epochs.append])
    assert [epoch.step for epoch in epochs] == [4]
    assert_same_weights(tmp_path, ensemble)


@pytest.mark.parametrize("callbacks", [print, ["print"]])
def test_anything_but_a_list_of_functions_is_refused(callbacks, tmp_path):
    with pytest.raises(ValueError, match="a list of functions"):
        train(tmp_path, callbacks=callbacks)
