"""The models without a graph, and the head that keeps the joints."""

import copy

import numpy as np
import pytest
import torch

from astm_fast import use_backend
from astm_fast.engines.native import NativeModel
from astm_fast.engines.recorder import record_model
from astm_fast.models import network
from astm_fast.models.frame_head import add_frame_head
from astm_fast.models.joint_head import JointHead
from astm_fast.models.pose_rocket import RandomFilters
from astm_fast.ops.context import Context
from tests.models import tiny


def test_the_joint_head_tells_where_and_when():
    head, bodies = JointHead(width=4, joints=3, num_class=2), torch.zeros(1, 5, 3, 4)
    bodies[0, 4, 1] = 3
    expected = torch.zeros(2, 3, 4)
    expected[1, 1] = 1  # the second half has the steps 2 to 4
    torch.testing.assert_close(head.pool(bodies), expected.view(1, -1))


def test_most_filters_are_minirockets():
    torch.manual_seed(0)
    taps = RandomFilters(channels=6, features=400).taps
    of_change = taps[:, taps.sum(0) == 0]
    assert ((of_change == 2).sum(0) == 3).all() and ((of_change == -1).sum(0) == 6).all()
    assert 60 <= of_change.shape[1] <= 90 and set(taps.sum(0).tolist()) == {0, 9}


def test_the_filters_see_rhythm():
    torch.manual_seed(0)
    filters, time = RandomFilters(channels=2, features=400).eval(), torch.arange(256.0).view(1, -1, 1, 1)
    slow, quick = (torch.sin(pace * time).expand(1, -1, 1, 2) for pace in (0.2, 1.5))
    later = torch.sin(1.5 * time + 2).expand(1, -1, 1, 2)
    other_pace, other_phase = ((filters(x) - filters(quick)).abs().mean() for x in (slow, later))
    assert other_pace > 3 * other_phase


@pytest.mark.parametrize(
    ("name", "options"), [("pose-tcn", {}), ("pose-rocket", {}), ("astmnet", {"pooling": "joints"})]
)
def test_the_kernels_give_the_gradients_of_the_reference(name, options, on_kernels, monkeypatch):
    monkeypatch.setattr(torch.nn.functional, "dropout", lambda x, *_: x)
    model = tiny.tiny_model(name, **options)
    x = tiny.tiny_clips(model)
    with use_backend("reference"):
        expected = tiny.outcome(copy.deepcopy(model), x)
    torch.testing.assert_close(tiny.outcome(model, x), expected, rtol=1e-3, atol=1e-3)


def test_the_filters_keep_their_precision_where_a_gpu_has_bfloat16(monkeypatch):
    model = tiny.tiny_model("pose-rocket")
    x = tiny.tiny_clips(model)
    expected = model.embed(x)
    monkeypatch.setattr(network, "start_context", lambda *_: Context("triton", torch.bfloat16))
    torch.testing.assert_close(model.embed(x), expected)


def test_a_recorded_filter_must_read_a_channel_that_exists():
    program, weights = record_model(tiny.tiny_model("pose-rocket"), 5)
    sources = program["networks"][0]["blocks"]["steps"][0]["inputs"]["sources"]
    with pytest.raises(ValueError, match="a channel that its input lacks"):
        NativeModel(program, weights | {sources: np.full_like(weights[sources], 1000)})


def test_random_filters_give_no_class_for_each_frame():
    with pytest.raises(ValueError, match="one class for a whole clip"):
        add_frame_head(tiny.tiny_model("pose-rocket"), 9)
