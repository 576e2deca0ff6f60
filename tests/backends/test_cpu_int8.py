"""Products with weights in eight bits: each kernel, with and without a dot product, and frozen models."""

import contextlib
import copy
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from astm_fast import use_backend
from astm_fast.backends import cpu, cpu_int8
from astm_fast.backends.primitive import run
from astm_fast.bindings import int8
from astm_fast.devices import choose_device
from astm_fast.kernels.interface import Activation, Norm, Weight
from astm_fast.models import PRESETS, freeze
from astm_fast.ops.graph_aggregate import GraphAggregate, with_padding
from astm_fast.ops.temporal_branches import TemporalBranches
from astm_fast.ops.temporal_conv import TemporalConv
from benchmarks.workloads import calibrate, relative_error
from tests.models import tiny
from tests.ops.harness import any_shape

pytestmark = pytest.mark.usefixtures("nan_outputs")
SEEDS = st.integers(0, 2**16)


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def in_bytes(call, summed=None):
    """The call's result. Its float weight is NaN, so no other product can pass for that of bytes."""
    value = call.weight.value
    weight = Weight(torch.full_like(value, torch.nan), cpu_int8.pack(value, summed))
    return run("cpu_int8", call._replace(weight=weight))[0]


def check(make, summed=None):
    """`make(bodies)` is a call on those of three bodies. Only its own body decides a result's bits."""
    call = make(slice(None))
    with threads(1):
        got = in_bytes(call, summed)
    assert relative_error(got, call.reference()[0]) < 0.05
    with cpu.without_dot_product(), threads(2):
        assert torch.equal(in_bytes(make(slice(1, 2)), summed), got[1:2])


def convolution(x, weight, stride=1, dilation=1, before=Activation()):  # noqa: B008
    return TemporalConv(x, before, Weight(weight), stride, dilation, Norm(), None)


def bodies_of_unlike_sizes(*shape):
    return torch.randn(3, *shape) * torch.tensor([100, 1, 0.01]).view(3, 1, 1, 1)


@any_shape
@given(
    SEEDS,
    st.tuples(st.integers(1, 24), st.integers(1, 40), st.integers(8, 70), st.integers(8, 90)),
    st.sampled_from([1, 3, 5, 9, 15]),
    st.sampled_from([(1, 1), (1, 1), (2, 1), (3, 2)]),
    st.booleans(),
)
def test_convolution(cpu_kernels, seed, sizes, taps, steps, activated):
    torch.manual_seed(seed)
    frames, joints, c_in, c_out = sizes
    x, weight = bodies_of_unlike_sizes(frames, joints, c_in), torch.randn(taps, c_out, c_in)
    before = Activation(torch.randn(5, c_in)) if activated else Activation()
    check(lambda bodies: convolution(x[bodies], weight, *steps, before))


@pytest.mark.parametrize("frames", [1, 2, 7, 40])
@pytest.mark.parametrize(("taps", "c_in"), [(9, 33), (15, 32), (9, 450), (1, 1400)])
def test_winograds_scheme_and_deep_products(cpu_kernels, frames, taps, c_in):
    torch.manual_seed(frames)
    x, weight = bodies_of_unlike_sizes(frames, 13, c_in), torch.randn(taps, 35, c_in)
    check(lambda bodies: convolution(x[bodies], weight))


@any_shape
@given(SEEDS, st.tuples(st.integers(2, 24), st.integers(1, 40), st.integers(8, 70)), st.integers(1, 4))
def test_graph_convolution(cpu_kernels, seed, sizes, subsets):
    torch.manual_seed(seed)
    _, joints, c_in = sizes
    x, graph = bodies_of_unlike_sizes(*sizes), with_padding(torch.randn(3, subsets, 2, joints, joints))
    weight, after = Weight(torch.randn(subsets, 21, c_in)), Activation(torch.randn(5, 21))
    check(lambda bodies: GraphAggregate(x[bodies], graph[bodies], weight, after, Norm(), None))


@any_shape
@given(SEEDS, st.integers(1, 24), st.integers(1, 30), st.integers(8, 35), st.integers(1, 2))
def test_branches(cpu_kernels, seed, frames, joints, side, stride):
    torch.manual_seed(seed)
    widths = side, side - 3, 2, 1
    z, affine = bodies_of_unlike_sizes(frames, joints, sum(widths)), torch.randn(5, sum(widths))
    affine[:2, -1] = torch.tensor([1, 0])
    weight = torch.randn(10, side, side)
    weight[5:, -3:], weight[5:, :, -3:] = 0, 0
    rest = Weight(weight), (1, 3), 3, widths, stride, Activation(), Norm(), None
    check(lambda bodies: TemporalBranches(z[bodies], affine, *rest), summed=5)


@pytest.mark.parametrize("dot", [contextlib.nullcontext, cpu.without_dot_product])
def test_the_largest_products_are_exact(cpu_kernels, dot):
    """Each four weights that add up in 16 bits are at their bound, and so is each byte."""
    fours = [[126, 0, 0, 0], [32, 32, 31, 31], [-32, -31, -32, -31], [126, -63, 0, -63], [0, 0, -126, 126]]
    weight = torch.tensor(fours).view(5, 2, 1, 2).repeat(4, 10, 2, 1).view(1, 20, 80).float()
    x = torch.randint(2, (1, 3, 5, 80), generator=torch.Generator().manual_seed(0)) * 254.0
    x[0, 0] = 254
    with dot():
        torch.testing.assert_close(in_bytes(convolution(x, weight)), x @ weight[0].T, rtol=1e-6, atol=0)


@any_shape
@given(SEEDS, st.integers(1, 40), st.sampled_from([1, 3]), st.floats(-3, 3))
def test_no_sum_of_weights_can_saturate(seed, c_in, summed, mean):
    weight = np.random.default_rng(seed).normal(mean, 1, (3, 5, c_in)).astype(np.float32)
    quantised = int8.quantise(weight, summed)
    for first in (channel for channel in range(c_in) if channel % 8 in (0, 2)):
        four = quantised.values[
            ..., [c for c in (first, first + 1, first + 4, first + 5) if c < c_in]
        ].astype(int)
        assert 255 * max(four.clip(min=0).sum(2).max(), -four.clip(max=0).sum(2).min()) < 2**15
        assert 128 * np.abs(four).sum(2).max() < 2**15  # Arm's bytes are signed
    assert (np.abs(quantised.floats() - weight) <= 0.5001 * quantised.slice_scales()[..., None]).all()


def test_a_stored_matrix_does_not_drift_when_it_is_saved_again():
    matrices = np.random.default_rng(0).normal(size=(2, 30, 200)).astype(np.float32)
    first = again = int8.quantise_rows(matrices)
    for _ in range(20):
        again = int8.quantise_rows(again.floats())
    np.testing.assert_array_equal(again.values, first.values)
    np.testing.assert_allclose(again.floats(), matrices, rtol=0, atol=np.abs(matrices).max() / 250)


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("taps", [1, 9])
@pytest.mark.parametrize("bad", [torch.nan, -torch.nan, torch.inf, -torch.inf])
def test_what_is_not_finite_shows_and_stays_in_its_joint_or_channel(cpu_kernels, taps, bad):
    torch.manual_seed(0)
    x, weight = torch.randn(2, 6, 4, 37), torch.randn(taps, 32, 37)
    x[0, 2, 1, 36], weight[0, 5, 3] = bad, bad
    finite = in_bytes(convolution(x, weight)).isfinite()
    assert not finite[0, 2, 1].any() and not finite[..., 5].all()
    finite[0, :, 1] = finite[..., 5] = True
    assert finite.all()


def test_zeros_and_pruned_channels_give_zeros(cpu_kernels):
    x, weight = torch.randn(2, 6, 4, 32), torch.randn(9, 32, 32)
    x[0], weight[:, 7] = 0, 0
    out = in_bytes(convolution(x, weight))
    assert not out[0].any() and not out[..., 7].any() and out[1, ..., 8].all()


def test_each_branch_has_scales_of_its_own():
    model = tiny.tiny_model(widths=(32,))
    temporal = model.blocks[0].temporal
    temporal.weight.data[1] *= 1e-3
    calibrate(model, x := tiny.tiny_clips(model))
    temporal.norm.eps = 1e-12
    with use_backend("cpu"):
        assert relative_error(freeze(model, torch.int8).embed(x), freeze(model).embed(x)) < 0.02


@pytest.mark.parametrize("name", [name for name in PRESETS if name != "pose-rocket"])
def test_a_frozen_model_is_near_float32_in_any_batch(name):
    model = tiny.tiny_model(name, widths=(48, 48, 64))
    calibrate(model, x := tiny.tiny_clips(model, clips=6))
    with use_backend("cpu"):
        frozen = freeze(model, torch.int8)
        logits = frozen(x)
        assert 1e-4 < relative_error(logits, freeze(model)(x)) < 0.05
        assert torch.equal(frozen(x), logits) and torch.equal(copy.deepcopy(frozen)(x), logits)
        torch.testing.assert_close(torch.cat([frozen(clip[None]) for clip in x]), logits, rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", [name for name in PRESETS if name != "pose-rocket"])
def test_hooks_all_run_and_leave_the_layers_in_int8(name):
    model = tiny.tiny_model(name, widths=(48, 48, 64))
    calibrate(model, x := tiny.tiny_clips(model))
    calls = {torch.float32: [], torch.int8: []}
    with use_backend("cpu"):
        for dtype, seen in calls.items():
            frozen = freeze(model, dtype)
            for key, part in frozen.named_modules():
                part.register_forward_hook(lambda *_, key=key, seen=seen: seen.append(key))
            frozen(x)
            logits = frozen(x)
        assert calls[torch.int8] == calls[torch.float32]
        assert 1e-4 < relative_error(logits, freeze(model)(x)) < 0.05


def test_layers_within_other_modules_follow_their_models_weights_and_precision():
    first, second = (tiny.tiny_model(widths=(48, 64), seed=seed) for seed in (0, 1))
    for model in (first, second):
        calibrate(model, x := tiny.tiny_clips(model))
        for block in model.blocks:
            block.temporal = torch.nn.Sequential(block.temporal)
    with use_backend("cpu"):
        frozen, floats = freeze(first, torch.int8), freeze(second)(x)
        before = frozen(x)
        for twin in (copy.deepcopy(frozen), pickle.loads(pickle.dumps(frozen))):
            assert torch.equal(twin(x), before)
            twin.load_state_dict(second.state_dict())
            assert 1e-4 < relative_error(twin(x), floats) < 0.05
            assert torch.equal(freeze(twin, torch.float32)(x), floats)
        assert torch.equal(frozen(x), before)


def test_new_weights_are_quantised_anew_and_a_gradient_is_float32():
    first, second = (tiny.tiny_model(seed=seed).eval() for seed in (0, 1))
    x = tiny.tiny_clips(first)
    with use_backend("cpu"):
        frozen = freeze(first, torch.int8)
        frozen(x)
        frozen.load_state_dict(second.state_dict())
        assert torch.equal(frozen(x), freeze(second, torch.int8)(x))
        x.requires_grad_()
        torch.testing.assert_close(*(torch.autograd.grad(model(x).sum(), x) for model in (frozen, second)))


def test_int8_takes_the_cpu_and_one_of_our_networks(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert choose_device("auto", "int8").type == "cpu"
    with pytest.raises(ValueError, match="int8 runs on the CPU only"):
        choose_device("cuda", "int8")
    with pytest.raises(ValueError, match="Linear holds none"):
        freeze(torch.nn.Linear(3, 3), torch.int8)
