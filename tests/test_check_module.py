import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from astm_fast.backends import requested_backend, selection
from astm_fast.nn import ASGM, TMGM, Block
from astm_fast.testing import check_module
from tests.models import tiny


class Faulty(nn.Module):
    """Differs between the kernels and the reference in one respect."""

    def __init__(self, fault):
        super().__init__()
        self.fault, self.gate = fault, nn.Parameter(torch.zeros(1))
        self.register_buffer("calls", torch.ones(()))

    def forward(self, x):
        y = self.gate * x
        if requested_backend() == "reference":
            return y
        self.calls += self.fault == "the buffer calls"
        wrong = {
            "the output in training": 1.01 * y,
            "the gradient of gate": y + (self.gate - self.gate.detach()) * x,
            "the output in eval mode": y if self.training else y * torch.nan,
            "the frozen output": y if self.gate.requires_grad else 2 * y,
            "with absent people": y + (x == 0),
        }
        return wrong.get(self.fault, y)


def test_a_sound_module_passes_and_is_left_as_it_was():
    block = Block(ASGM(8, 12, tiny.LAYOUT.adjacency()), TMGM(12, stride=2))
    prune.l1_unstructured(block.temporal.norm, "weight", 0.5)
    module, x = nn.Sequential(block, nn.Dropout()), torch.randn(3, 6, 7, 8)
    before, state = {key: value.clone() for key, value in module.state_dict().items()}, torch.get_rng_state()
    check_module(module, x)
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), state) and not x.requires_grad


@pytest.mark.parametrize(
    "fault",
    [
        "the output in training",
        "the gradient of gate",
        "the buffer calls",
        "the output in eval mode",
        "the frozen output",
        "with absent people",
    ],
)
def test_each_kind_of_fault_is_named_even_behind_a_weight_of_zero(fault):
    with pytest.raises(AssertionError, match=fault):
        check_module(Faulty(fault), torch.randn(1, 3, 4, 7, 2))


def test_lazy_modules_and_ops_that_fall_back_are_checked_too(monkeypatch):
    monkeypatch.setattr(selection, "_warned", set())
    with pytest.warns(RuntimeWarning, match="pool of up to 9"):
        check_module(nn.Sequential(TMGM(8, pool=11), nn.LazyLinear(3)), torch.randn(3, 6, 7, 8))
