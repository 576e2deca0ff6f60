"""The inference kernel of squeeze-and-excitation against its formula in float64."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from astm_fast import use_backend
from astm_fast.backends.primitive import run
from astm_fast.models import freeze
from astm_fast.nn import Block
from astm_fast.ops.squeeze_excite import Gate, SqueezeExcite
from tests.models import tiny
from tests.ops import oracle
from tests.ops.harness import BODIES, Case, any_shape


@pytest.mark.usefixtures("guard_bands")
@any_shape
@given(BODIES, st.integers(1, 9), st.integers(1, 9), st.integers(1, 70), st.integers(1, 5), st.booleans())
def test_squeeze_excite(cpu_kernels, weights, frames, joints, channels, hidden, full):
    case = Case(cpu_kernels, channels, weights)
    x, affine = case.rows(frames, joints, channels), case.affine(channels) if full else None
    biases = (case.floats(hidden), case.floats(channels)) if full else (None, None)
    gate = Gate(case.floats(hidden, channels), biases[0], case.floats(channels, hidden), biases[1])
    value = oracle.before_relu(x, affine, None, None) if full else x
    squeezed = F.linear(value.mean((1, 2), keepdim=True), *gate[:2]).relu()
    expected = value * F.linear(squeezed, *gate[2:]).sigmoid()
    case.close(case.run(SqueezeExcite, x, affine, gate, case.bodies), expected)


def test_the_guard_refuses_a_gate_of_another_width():
    gate = Gate(torch.ones(2, 8), None, torch.ones(6, 2), None)
    with pytest.raises(ValueError, match="excite must have shape"):
        run("cpu", SqueezeExcite(torch.ones(1, 2, 3, 8), None, gate, None))


def test_blocks_with_channel_attention_are_replayed(monkeypatch):
    frozen = freeze(tiny.tiny_model("mb-agcn"))
    x = tiny.tiny_clips(frozen)
    with use_backend("reference"):
        expected = frozen(x)
    with use_backend("cpu"):
        frozen(x), frozen(x)
        monkeypatch.setattr(Block, "_compute", None)
        torch.testing.assert_close(frozen(x), expected, atol=1e-4, rtol=1e-4)
