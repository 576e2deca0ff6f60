"""Absent people are computed once, which changes no result."""

import copy

import pytest
import torch

from astm_fast.models import freeze, network
from astm_fast.models.bodies import body_weights, find_absent
from tests.models import tiny

pytestmark = pytest.mark.usefixtures("on_kernels", "guard_bands")

PATTERNS = {
    "nobody": [],
    "one": [(2, 1)],
    "a whole slot": [(clip, 1) for clip in range(4)],
    "both slots": [(0, 0), (0, 1), (2, 0), (3, 1), (1, 1)],
}


def test_weights_count_each_slots_absent_people_once():
    x = tiny.tiny_clips(tiny.tiny_model(), absent=PATTERNS["both slots"])
    assert body_weights(find_absent(x)).view(4, 2).tolist() == [[2, 3], [1, 0], [0, 1], [1, 0]]


@pytest.mark.parametrize("absent", PATTERNS.values(), ids=PATTERNS)
@pytest.mark.parametrize("name", ["astmnet", "mb-agcn"])
def test_skipping_changes_no_logit_gradient_or_statistic(name, absent, monkeypatch):
    model = tiny.tiny_model(name)
    x, dense = tiny.smooth_clips(name, model, absent=absent), copy.deepcopy(model)
    skipped = tiny.outcome(model, x)
    monkeypatch.setattr(network, "find_absent", lambda x: find_absent(x) & False)
    tiny.assert_close(skipped, tiny.outcome(dense, x))


def test_skipped_bodies_are_really_left_out():
    model, outputs = tiny.tiny_model(), []
    compute = model.blocks[1]._compute
    model.blocks[1]._compute = lambda *args: outputs.append(compute(*args)) or outputs[-1]
    model(tiny.tiny_clips(model, absent=PATTERNS["a whole slot"]))
    unwritten = outputs[0].raw.isnan().flatten(1).all(1)
    assert unwritten.tolist() == [False, False, False, True, False, True, False, True]


@pytest.mark.parametrize("absent", PATTERNS.values(), ids=PATTERNS)
@pytest.mark.parametrize("prepare", [lambda model: model, freeze], ids=["plain", "frozen"])
def test_inference_in_groups_and_at_several_lengths(prepare, absent, monkeypatch):
    monkeypatch.setattr(network, "_CACHED_ROWS", 150)
    model = tiny.tiny_model().eval()
    plain, model = tiny.baseline("astmnet", model), prepare(model)
    for frames in (7, 3, 7):
        x = tiny.tiny_clips(model, frames=frames, absent=absent)
        with torch.no_grad():
            torch.testing.assert_close(model(x), plain(x), rtol=1e-4, atol=1e-4)


def test_a_person_with_one_value_is_present():
    model = tiny.tiny_model().eval()
    x = tiny.tiny_clips(model)
    x[3, 2, 6, 6, 1] = 5.0
    torch.testing.assert_close(model(x), tiny.baseline("astmnet", model)(x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("name", ["astmnet", "mb-agcn"])
def test_a_step_repeats_bit_for_bit(name, threads):
    usual = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        models = [tiny.tiny_model(name, graph="ntu25", widths=(16, 32)) for _ in range(3)]
        first, *others = (tiny.outcome(model, tiny.tiny_clips(model, frames=24)) for model in models)
    finally:
        torch.set_num_threads(usual)
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)
