"""bfloat16 products on the CPU: each kernel, the error beside PyTorch's, and who gets which precision.

Most tests run twice: with the portable instruction, and with the processor's if it has one.
"""

import copy
import pickle
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from astm_fast import ops, use_backend
from astm_fast.backends import cpu, cpu_bf16, with_products_in
from astm_fast.backends.primitive import run
from astm_fast.kernels.interface import Activation, Norm, Weight
from astm_fast.models import PRESETS, freeze
from astm_fast.nn import Block
from astm_fast.ops.temporal_conv import TemporalConv
from benchmarks.workloads import calibrate, randomise, relative_error
from tests.conftest import Kernels
from tests.models import tiny
from tests.models.test_compilers import compiled
from tests.ops.harness import BODIES, SKIPPING, Case, any_shape
from tests.ops.test_adaptive_graph import check_graph
from tests.ops.test_channel_graph import check_channel_graph
from tests.ops.test_graph_aggregate import check_aggregate
from tests.ops.test_temporal_branches import check_branches, tmgm
from tests.ops.test_temporal_conv import check_conv

BF16 = torch.bfloat16


@pytest.fixture(params=["baseline", "avx512"])
def bf16_kernels(request):
    if request.param not in cpu.supported_isas():
        pytest.skip(f"this machine cannot run {request.param}")
    with cpu.use_isa(request.param), use_backend("cpu_bf16"):
        if request.param != "baseline" and not cpu.has_bfloat16():
            pytest.skip("this processor has no AVX512-BF16")
        yield Kernels("cpu_bf16", "cpu", torch.float32, 2)


@pytest.fixture
def bf16_processor(monkeypatch):
    """The choice that a processor with the instruction gets. Any other then runs the portable one."""
    monkeypatch.setattr(cpu, "has_bfloat16", lambda: True)
    with use_backend("cpu"):
        yield


class RoundedCase(Case):
    """Tensors are float32, but results have the error of rounded operands."""

    def _for_kernels(self, tensor):
        return tensor if tensor.dtype == BF16 else super()._for_kernels(tensor)  # a packed weight

    def close(self, got, expected, slack=1):
        super().close(got, expected, 800 * slack)


def product(x, weight, backend="cpu_bf16"):
    return run(backend, TemporalConv(x, Activation(), weight, 1, 1, Norm(), None))[0]


def check_all(case, frames, joints, channels, stride):
    # NaN in the scratch memory shows if the spare half of an element is left as it was.
    product(torch.full((2, 16, 25, 300), torch.nan), Weight(torch.full((3, 64, 300), torch.nan)))
    check_conv(case, frames, joints, channels - 1, channels + 1, 9, stride, 3)
    check_conv(case, frames, joints, channels - 2, 13, 1, stride, 0)
    check_branches(case, frames, joints, tmgm(channels), stride, 2)
    check_aggregate(case, frames, joints, channels - 3, 24, 2, 3, 2)
    check_graph(case, frames, joints, channels // 4, 2, 2, True)
    check_graph(case, frames, joints, channels // 4, 1, 1, False)
    check_channel_graph(case, frames, joints, channels - 1, 2, 5, 2)


@pytest.mark.usefixtures("nan_outputs")
@pytest.mark.parametrize(
    ("threads", "weights", "frames", "joints", "channels", "stride"),
    [
        (5, SKIPPING, 13, 7, 36, 1),
        (1, (0, 2), 19, 25, 68, 1),
        (3, (2, 1), 9, 34, 12, 3),
        (2, (1,), 3, 3, 132, 2),
    ],
)
def test_every_kernel_in_parts_and_tiles(
    bf16_kernels, threads, weights, frames, joints, channels, stride, monkeypatch
):
    monkeypatch.setattr("torch.get_num_threads", lambda: threads)
    check_all(RoundedCase(bf16_kernels, 0, weights), frames, joints, channels, stride)


@pytest.mark.usefixtures("guard_bands")
@settings(any_shape, max_examples=8)
@given(BODIES, st.integers(2, 9), st.integers(2, 14), st.integers(2, 11), st.integers(1, 2))
def test_every_kernel_at_any_shape(bf16_kernels, weights, frames, joints, quarter, stride):
    check_all(RoundedCase(bf16_kernels, 1, weights), frames, joints, 4 * quarter, stride)


@pytest.mark.parametrize(("c_in", "c_out"), [(1, 1), (3, 64), (29, 45), (64, 16), (701, 83)])
def test_operands_are_rounded_to_nearest_and_sums_are_float32(bf16_kernels, c_in, c_out):
    torch.manual_seed(0)
    x, weight = torch.randn(2, 3, 7, c_in), torch.randn(1, c_out, c_in)
    expected = x.bfloat16().double() @ weight[0].bfloat16().double().T
    for packed in (None, cpu_bf16.pack(weight)):
        assert relative_error(product(x, Weight(weight, packed)), expected) < 1e-6


def test_ties_infinities_and_nan_round_as_in_pytorch(bf16_kernels):
    all_ones = torch.tensor(-1, dtype=torch.int32).view(torch.float32)  # a NaN that a carry would make 0
    for value in (1 + 2**-8, 1 + 3 * 2**-8, -1 - 2**-8, 3.4e38, -torch.inf, torch.nan, all_ones):
        for column in (0, 17, 25, 28):  # one for each width of vector
            x = torch.zeros(1, 1, 1, 29)
            x[..., column] = value
            got = product(x, Weight(torch.ones(1, 1, 29)))
            torch.testing.assert_close(got.sum(), x.bfloat16().float().sum(), rtol=0, atol=0, equal_nan=True)


def test_no_kernel_reads_a_weight_that_was_packed_for_the_other_precision(bf16_kernels):
    x, weight = torch.randn(1, 3, 5, 40), torch.randn(1, 50, 40)
    for backend, other in (("cpu", cpu_bf16), ("cpu_bf16", cpu)):
        got = product(x, Weight(weight, other.pack(weight)), backend)
        assert torch.equal(got, product(x, Weight(weight), backend))
    with pytest.raises(ValueError, match="packed weight must have shape"):
        product(x, Weight(weight, cpu_bf16.pack(weight)[2:]))


def norm(channels, like):
    return randomise(torch.nn.Sequential(torch.nn.BatchNorm1d(channels))).to(like.dtype)[0]


# Each op, and the shapes of its inputs. The wide ones have sizes at which float32 takes Strassen's scheme.
OPS = {
    "1x1": (ops.temporal_conv, (2, 8, 25, 64), (48, 64)),
    "wide 1x1": (ops.temporal_conv, (2, 11, 25, 256), (256, 256)),
    "9 taps": (ops.temporal_conv, (2, 16, 7, 32), (32, 32, 9)),
    "9 taps and a norm": (
        lambda x, w: ops.temporal_conv(x, w, None, norm(32, w)),
        (2, 16, 7, 32),
        (32, 32, 9),
    ),
    "aggregate": (ops.graph_aggregate, (2, 8, 25, 32), (2, 3, 2, 25, 25), (3, 48, 32)),
    "wide aggregate": (ops.graph_aggregate, (2, 11, 25, 192), (2, 3, 1, 25, 25), (3, 192, 192)),
    "branches": (
        lambda x, reduce, weight: ops.temporal_branches(x, reduce, norm(48, reduce), weight),
        *((4, 12, 25, 64), (64, 64), (2, 16, 16, 5)),
    ),
    "graph": (ops.adaptive_graph, (8, 12, 25, 32), (3, 8, 32), (3, 32, 8), (3, 32, 8), (3, 25, 25), (3,)),
    "channel graph": (ops.channel_graph, (4, 6, 25, 32), (2, 3, 8, 32), (3, 48, 8), (3, 25, 25), (3, 48, 32)),
}


@pytest.mark.parametrize("name", OPS)
def test_an_ops_error_is_at_most_pytorchs(bf16_kernels, name):
    """For the result and each gradient, against float64."""
    op, *shapes = OPS[name]
    torch.manual_seed(0)
    inputs = [torch.randn(shapes[0]), *(torch.randn(shape) * shape[-1] ** -0.5 for shape in shapes[1:])]

    def outcome(backend, dtype):
        leaves = [tensor.to(dtype, copy=True).requires_grad_() for tensor in inputs]
        with use_backend(backend), torch.autocast("cpu", BF16, enabled=dtype == torch.float32):
            out = op(*leaves).to(dtype)
        grad = torch.randn(out.shape, generator=torch.Generator().manual_seed(1))
        return out, *torch.autograd.grad(out, leaves, grad.to(dtype))

    exact = outcome("reference", torch.float64)
    got, pytorch = outcome("cpu_bf16", torch.float32), outcome("reference", torch.float32)
    for ours, theirs, expected in zip(got, pytorch, exact, strict=True):
        if expected.numel() > 3:  # alpha's three errors are too few to compare
            assert relative_error(ours, expected) <= max(relative_error(theirs, expected), 1e-6)
    assert relative_error(got[0], exact[0]) > 1e-5 and relative_error(got[1], exact[1]) > 1e-5


def model_errors(name, seed):
    """Ours and PyTorch's, in the logits and gradients of a training step and in frozen inference."""
    model = tiny.tiny_model(name, seed, widths=(32, 64, 64))
    x = tiny.tiny_clips(model, clips=6, frames=12, seed=seed)
    plain, autocast = tiny.baseline(name, model), torch.autocast("cpu", BF16)
    exact, pytorch = tiny.exact_outcome(name, model, x), tiny.outcome(plain, x, autocast(plain))
    got = tiny.as_baseline(tiny.outcome(model, x, autocast(model)), plain)
    errors = [
        [tiny.distance(one[group], exact[group]) for one in (got, pytorch)]
        for group in ("logits", "gradients")
    ]

    calibrate(model, x)
    plain = tiny.baseline(name, model.eval())
    with torch.no_grad():
        got, pytorch, exact = freeze(model, BF16)(x), autocast(plain)(x), plain.double()(x.double())
    return [*errors, [relative_error(got, exact), relative_error(pytorch, exact)]]


@pytest.mark.usefixtures("bf16_processor")
@pytest.mark.parametrize("name", [name for name in PRESETS if name != "ems-agcn"])
def test_a_models_error_is_at_most_its_baselines_under_autocast(name):
    """Over several seeds, because a gradient's error comes from the few ReLUs that rounding flips."""
    ours, pytorch = torch.tensor([model_errors(name, seed) for seed in range(4)]).mean(0).T
    assert (ours > 1e-4).all() and (ours <= pytorch).all(), ours / pytorch


@pytest.fixture
def model():
    return tiny.tiny_model("agcn", widths=(32, 32))


@pytest.fixture
def x(model):
    return tiny.tiny_clips(model)


def on(backend, function, *args):
    with use_backend(backend):
        return function(*args)


@pytest.mark.usefixtures("bf16_processor")
def test_backward_has_the_precision_of_its_forward_pass():
    torch.manual_seed(0)
    x, weight, grad = torch.randn(2, 4, 5, 16).requires_grad_(), torch.randn(8, 16), torch.randn(2, 4, 5, 8)
    with torch.autocast("cpu", BF16):
        rounded = ops.temporal_conv(x, weight)
    full = ops.temporal_conv(x, weight)
    with torch.autocast("cpu", BF16):
        (dfull,) = torch.autograd.grad(full, x, grad)
    (drounded,) = torch.autograd.grad(rounded, x, grad)
    torch.testing.assert_close(dfull, grad @ weight)
    torch.testing.assert_close(drounded, grad.bfloat16().float() @ weight.bfloat16().float())


@pytest.mark.usefixtures("bf16_processor")
def test_compiled_code_follows_autocast_and_freeze():
    model, code = tiny.tiny_model(widths=(8,)), []
    x, forward = tiny.tiny_clips(model), compiled(model, code)
    tiny.outcome(model, x, torch.autocast("cpu", BF16)(forward))
    tiny.outcome(model, x, forward)
    with torch.no_grad():
        compiled(freeze(model, BF16), code)(x)
    backends = [set(re.findall(r"\('(cpu\w*)'", graph)) for graph in code]  # forward and backward, in turn
    assert backends == [{"cpu_bf16"}, {"cpu_bf16"}, {"cpu"}, {"cpu"}, {"cpu_bf16"}]


@pytest.mark.usefixtures("bf16_processor")
@torch.no_grad()
def test_a_frozen_model_keeps_its_precision_through_replays_and_copies(model, x, monkeypatch):
    frozen, expected = freeze(model, dtype=BF16), on("cpu_bf16", freeze(model), x)
    assert expected.dtype == torch.float32 and not torch.equal(expected, freeze(model)(x))
    for other in (copy.deepcopy(frozen), pickle.loads(pickle.dumps(frozen)), freeze(frozen)):
        assert torch.equal(other(x), expected)
    assert torch.equal(freeze(frozen, torch.float32)(x), freeze(model)(x))
    assert torch.equal(frozen(x), expected) and torch.equal(frozen(x), expected)
    monkeypatch.setattr(Block, "_compute", None)
    assert torch.equal(frozen(x), expected)


@pytest.mark.usefixtures("bf16_processor")
def test_threads_share_a_frozen_model_each_in_its_own_precision(model, x):
    def embed(frozen, cast):
        with torch.autocast("cpu", BF16, enabled=cast):
            return frozen.embed(x)

    shared, expected = freeze(model), [embed(freeze(model), cast) for cast in (False, True)]
    with ThreadPoolExecutor(4) as executor:
        got = list(executor.map(embed, [shared] * 12, [False, True] * 6))
    assert not torch.equal(*expected)
    assert all(torch.equal(a, b) for a, b in zip(got, expected * 6, strict=True))


@torch.no_grad()
def test_other_processors_and_float16_stay_in_float32(model, x):
    with use_backend("cpu"):
        with torch.autocast("cpu", torch.float16):
            halved = freeze(model).embed(x)
        assert torch.equal(halved, freeze(model).embed(x))
        with cpu.use_isa("baseline"):
            assert not cpu.has_bfloat16()
            assert torch.equal(freeze(model, BF16)(x), freeze(model)(x))


@pytest.mark.parametrize(
    ("vendor", "faster"), [("AuthenticAMD", True), ("GenuineIntel", False), ("CentaurHauls", False)]
)
def test_only_amd_gets_bfloat16_unasked_but_a_request_works_anywhere(
    vendor, faster, bf16_processor, monkeypatch, tmp_path
):
    monkeypatch.setattr(cpu_bf16, "_CPU_INFO", tmp_path / "cpuinfo")
    assert not cpu_bf16.is_faster_than_float32()  # an unknown vendor
    (tmp_path / "cpuinfo").write_text(f"processor\t: 0\nvendor_id\t: {vendor}\n")
    assert cpu_bf16.is_faster_than_float32() == faster
    assert with_products_in("cpu", BF16) == "cpu_bf16"
    monkeypatch.setattr(cpu, "has_bfloat16", lambda: False)
    assert not cpu_bf16.is_faster_than_float32()


def test_freeze_refuses_other_precisions(model):
    with pytest.raises(ValueError, match=r"torch.bfloat16 or torch.int8, not torch.uint8"):
        freeze(model, torch.uint8)
