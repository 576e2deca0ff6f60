"""What is particular to the CPU back end: threads, tiles, the guard on its pointers, and its memory pool.

These tests use no guard bands, so that ASan also sees a read just past the end of a small tensor.
"""

import multiprocessing
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from astm_fast.backends import cpu
from astm_fast.backends.primitive import run
from astm_fast.kernels.interface import MEAN, RSTD, Activation, Gradient, Norm, Weight
from astm_fast.ops.activate import ActivateBackward
from astm_fast.ops.adaptive_graph import AdaptiveGraph, AdaptiveGraphBackward, Similarity
from astm_fast.ops.batch_norm import NormAffine
from astm_fast.ops.graph_aggregate import GraphAggregate, GraphAggregateBackward
from astm_fast.ops.temporal_branches import TemporalBranches, TemporalBranchesBackward
from astm_fast.ops.temporal_conv import TemporalConv, TemporalConvBackward
from tests.ops import oracle
from tests.ops.harness import Case
from tests.ops.test_adaptive_graph import check_graph
from tests.ops.test_graph_aggregate import check_aggregate
from tests.ops.test_temporal_branches import check_branches, tmgm
from tests.ops.test_temporal_conv import check_conv

MB = 1 << 20


@pytest.fixture
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


def identity(channels):
    return torch.tensor([1.0, 0, 0, 1, 0])[:, None].repeat(1, channels)


def convolve(x, weight, norm=None, stride=1):
    return run("cpu", TemporalConv(x, Activation(), weight, stride, 1, norm or Norm(), None))


@pytest.mark.usefixtures("nan_outputs")
@pytest.mark.parametrize(
    ("threads", "weights", "frames", "joints", "channels", "stride"),
    [
        (16, (1, 0, 3), 5, 7, 20, 2),  # some threads have no frame
        (5, (0, 2), 13, 6, 36, 1),  # several threads share a segment
        (1, (0, 2), 37, 33, 68, 1),  # several tiles a body
        (3, (2, 1), 26, 70, 12, 3),
        (2, (1,), 2, 3, 300, 1),  # a product in several passes
    ],
    indirect=["threads"],
)
def test_any_cut_into_parts_and_tiles(cpu_kernels, threads, weights, frames, joints, channels, stride):
    case = Case(cpu_kernels, 0, weights)
    check_conv(case, frames, joints, channels - 1, 14, 9, stride, 3)
    check_conv(case, frames, joints, channels - 2, 13, 1, stride, 0)
    check_branches(case, frames, joints, tmgm(channels), stride, 2)
    check_aggregate(case, frames, joints, channels - 3, 24, 2, 3, 2)
    check_graph(case, frames, joints, channels // 2, 2, 2, True)
    check_graph(case, frames, joints, channels // 2, 1, 1, False)


@pytest.mark.parametrize("threads", [2], indirect=True)
def test_python_threads_get_the_results_of_one(threads):
    generator = torch.Generator().manual_seed(0)
    weight = Weight(torch.randn(3, 64, 64, generator=generator))
    inputs = [torch.randn(2, frames, 25, 64, generator=generator) for frames in (3, 16, 24, 40)]
    expected = [convolve(x, weight)[0] for x in inputs]
    with ThreadPoolExecutor(4) as executor:
        got = list(executor.map(lambda x: convolve(x, weight)[0], inputs * 5))
    assert all(torch.equal(a, b) for a, b in zip(got, expected * 5, strict=True))


@pytest.mark.usefixtures("nan_outputs")
@pytest.mark.parametrize("bodies", [torch.zeros(0), torch.zeros(2)], ids=["none", "all-skipped"])
def test_no_bodies(cpu_kernels, bodies):
    x, graph = torch.full((len(bodies), 3, 5, 8), torch.nan), torch.full((len(bodies), 2, 1, 8, 8), torch.nan)
    norm = Norm(torch.ones(8), torch.ones(8), None, torch.ones(8), torch.ones(8), training=True)
    weight, alpha, similarity = torch.ones(2, 8, 8), torch.ones(2), Similarity(1.0, torch.ones(2, 4, 4))
    out, affine = run("cpu", GraphAggregate(x, graph, Weight(weight), Activation(), norm, bodies))
    assert out.shape == x.shape
    assert affine.isfinite().all()
    assert (norm.running_mean == 1).all() and (norm.running_var == 1).all()
    grad, before = Gradient(x), Activation(affine)
    _, sums, _, dweight = run(
        "cpu", TemporalConvBackward(grad, x, before, weight[:1], 1, 1, bodies, True, True)
    )
    zeros = [
        sums[:2],
        dweight,
        run(
            "cpu",
            TemporalBranchesBackward(grad, x, affine, torch.ones(10, 2, 2), *tmgm(8)[1:], 1, bodies, True),
        )[2],
        *run("cpu", GraphAggregateBackward(grad, x, graph, weight, bodies, True))[1:],
        *run("cpu", AdaptiveGraph(x, *similarity, torch.ones(2, 5, 5), alpha, 1, bodies)),
        *run("cpu", AdaptiveGraphBackward(graph, x, *similarity, alpha, graph, bodies))[1:],
    ]
    assert not any(tensor.any() for tensor in zeros)


def test_gradients_that_nobody_needs_change_no_other(cpu_kernels):
    torch.manual_seed(0)
    x, grad, weight = torch.randn(2, 4, 5, 8), Gradient(torch.randn(2, 4, 5, 8)), torch.randn(3, 8, 8)

    def conv(*needs):
        return run("cpu", TemporalConvBackward(grad, x, Activation(), weight, 1, 1, None, *needs))

    assert torch.equal(conv(True, False)[0], conv(True, True)[0])
    assert torch.equal(conv(False, True)[3], conv(True, True)[3])
    for primitive, args in [
        (GraphAggregateBackward, (torch.randn(2, 3, 2, 8, 8), weight)),
        (TemporalBranchesBackward, (torch.randn(5, 8), torch.randn(10, 2, 2), *tmgm(8)[1:], 1)),
    ]:
        without, full = (run("cpu", primitive(grad, x, *args, None, needs)) for needs in (False, True))
        assert without[2] is None
        assert torch.equal(without[0], full[0]) and torch.equal(without[1], full[1])


@pytest.mark.parametrize("frame", range(5))
def test_relu_and_max_pass_nan_on(cpu_kernels, frame):
    z, weight = torch.ones(1, 9, 1, 116), torch.ones(10, 29, 29)  # 29 = 16 + 8 + 4 + 1: every vector width
    z[:, frame] = torch.nan
    after = Activation(identity(116))
    out, _ = run(
        "cpu", TemporalBranches(z, identity(116), Weight(weight), *tmgm(116)[1:], 1, after, Norm(), None)
    )
    torch.testing.assert_close(out, oracle.temporal_branches(z, weight, *tmgm(116)[1:], 1), equal_nan=True)


@pytest.mark.parametrize("threads", [1, 3], indirect=True)
def test_variance_survives_a_large_mean(cpu_kernels, threads):
    x = torch.randn(4, 40, 25, 8, generator=torch.Generator().manual_seed(0)) + 1e5
    norm = Norm(torch.ones(8), torch.zeros(8), eps=0.0, training=True)
    _, affine = convolve(x, Weight(torch.eye(8)[None]), norm)
    var, mean = torch.var_mean(x.double(), (0, 1, 2), correction=0)
    torch.testing.assert_close(affine[MEAN].double(), mean, rtol=2e-7, atol=0)
    torch.testing.assert_close(affine[RSTD].double(), var.rsqrt(), rtol=1e-4, atol=0)


@pytest.mark.parametrize(("motion", "scale"), [(1e-4, 1e8), (1.0, 1.0), (1e4, 1.0), (1e30, 1e4)])
def test_tanh_and_softmax_over_their_range(cpu_kernels, motion, scale):
    e = torch.randn(1, 2, 29, 1, generator=torch.Generator().manual_seed(0)) * motion
    args = torch.zeros(1, 29, 29), torch.ones(1), 1
    _, got = run("cpu", AdaptiveGraph(e, scale, torch.ones(1, 1, 1), None, *args, None))
    _, expected = oracle.adaptive_graph(e.double(), Similarity(scale, torch.ones(1, 1, 1).double()), *args)
    torch.testing.assert_close(got.double(), expected, rtol=2e-5, atol=1e-20)


def test_a_packed_weight_serves_every_instruction_set(cpu_kernels):
    x, weight = torch.randn(1, 3, 5, 7), torch.randn(3, 50, 7)
    with cpu.use_isa("baseline"):
        packed = cpu.pack(weight)
    assert cpu.active_isa() in cpu.supported_isas()
    assert torch.equal(
        convolve(x, Weight(torch.zeros_like(weight), packed))[0], convolve(x, Weight(weight))[0]
    )


def test_the_fastest_instruction_set_is_the_default_and_others_are_refused():
    with pytest.raises(ValueError, match="expected one of baseline"), cpu.use_isa("mmx"):
        pass
    assert cpu.active_isa() == cpu.supported_isas()[-1]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": torch.ones(2, 4, 5, 8).double()}, TypeError, "x must be torch.float32"),
        ({"x": torch.ones(2, 4, 5, 8, device="meta")}, ValueError, "x must be on cpu"),
        ({"x": torch.ones(2, 4, 5, 1).expand(2, 4, 5, 8)}, ValueError, "x must be contiguous"),
        ({"x": torch.ones(4, 5, 8)}, ValueError, "bodies, frames, joints, channels"),
        ({"weight": Weight(torch.ones(3, 8, 7))}, ValueError, r"\(taps, C_out, 8\)"),
        ({"weight": Weight(torch.ones(2, 8, 8))}, ValueError, "odd number of taps"),
        ({"weight": Weight(torch.ones(3, 8, 8), torch.ones(3, 8, 8))}, ValueError, "packed weight must have"),
        ({"before": Activation(torch.ones(5, 7))}, ValueError, "affine must have shape"),
        ({"before": Activation(None, torch.ones(2, 4, 5, 8))}, ValueError, "affine is required"),
        (
            {"before": Activation(torch.ones(5, 8), None, torch.ones(5, 8))},
            ValueError,
            "residual is required",
        ),
        ({"stride": 0}, ValueError, "stride must be at least 1"),
        ({"stride": 2**62}, ValueError, "stride must be"),
        ({"dilation": 0}, ValueError, "dilation must be at least 1"),
        ({"bodies": torch.ones(1)}, ValueError, "bodies must have shape"),
        ({"out": torch.ones(2, 3, 5, 8)}, ValueError, "out must have shape"),
    ],
)
def test_guard_refuses_what_would_crash_a_convolution(change, error, message):
    x = torch.ones(2, 4, 5, 8)
    args = {
        "x": x,
        "before": Activation(),
        "weight": Weight(torch.ones(3, 8, 8)),
        "stride": 1,
        "dilation": 1,
        "norm": Norm(),
        "bodies": None,
    }
    with pytest.raises(error, match=message):
        cpu.fill(
            TemporalConv(**{name: change.get(name, value) for name, value in args.items()}),
            change.get("out", x.clone()),
        )


def test_guard_refuses_what_would_crash_the_other_primitives():
    x, ones, plain = torch.ones(2, 4, 5, 6), torch.ones, (Activation(), Norm(), None)
    for branches, message in [
        (((1, 3), 5, (1, 1, 1, 1)), "add up to 6 channels"),
        (((1, 3), 5, (1, 1, 5, -1)), "add up to 6 channels"),
        (((1, 3), 5, (1, 2, 2, 1)), "weight must have shape"),
        (((1, 3), 11, (1, 1, 2, 2)), "a pool of 11 frames"),
        (((1, 0), 5, (1, 1, 2, 2)), "dilation must be"),
        (((), 5, (3, 3)), "0 convolutions"),
    ]:
        with pytest.raises(ValueError, match=message):
            run("cpu", TemporalBranches(x, ones(5, 6), Weight(ones(10, 1, 1)), *branches, 1, *plain))
    with pytest.raises(ValueError, match="1 to 4 segments"):
        run("cpu", GraphAggregate(x, ones(2, 3, 5, 8, 8), Weight(ones(3, 4, 6)), *plain))
    with pytest.raises(ValueError, match="graph must have shape"):
        run("cpu", GraphAggregate(x, ones(2, 3, 1, 5, 5), Weight(ones(3, 4, 6)), *plain))
    with pytest.raises(ValueError, match="metric must have shape"):
        run("cpu", AdaptiveGraph(x, 1.0, ones(3, 3, 3), None, ones(3, 5, 5), ones(3), 1, None))
    with pytest.raises(ValueError, match="running_mean is required"):
        run("cpu", NormAffine(None, Norm(ones(6), ones(6)), 6))
    with pytest.raises(ValueError, match="gamma must have shape"):
        run("cpu", NormAffine(None, Norm(ones(7), ones(7), None, ones(7), ones(7)), 6))
    with pytest.raises(ValueError, match="1 to 4 terms"):
        run("cpu", ActivateBackward([x] * 5, x, Activation(ones(5, 6)), True, None))


def pooled(size):
    return cpu.empty((size // 4,), torch.float32, torch.device("cpu"))


def idle_bytes():
    used, held = cpu.pool_usage()
    return held - used


def test_pool_reuses_a_block_once_its_last_view_is_gone():
    cpu.release_memory()
    first = pooled(MB)
    address, view = first.data_ptr(), first[5:].fill_(3)
    del first
    second = pooled(MB).fill_(4)
    assert (view == 3).all()
    del view
    assert pooled(MB).data_ptr() == address != second.data_ptr()


def test_pool_stays_near_its_peak_use_when_sizes_keep_changing():
    cpu.release_memory()
    others = cpu.pool_usage()[0]
    for size in range(8, 100, 4):
        pooled(size * MB)
        assert cpu.pool_usage()[1] <= (others + size * MB) * 9 / 8 + 33 * MB


def test_pool_gives_idle_memory_back():
    pooled(MB)
    assert idle_bytes() >= MB
    cpu.release_memory()
    assert idle_bytes() == 0
    pooled(MB)
    deadline = time.monotonic() + 60
    while idle_bytes() and time.monotonic() < deadline:
        time.sleep(0.1)
    assert idle_bytes() == 0


def test_pool_refuses_an_impossible_size():
    with pytest.raises(MemoryError):
        cpu.empty((1 << 40, 1 << 40), torch.float32, torch.device("cpu"))


def test_a_forked_worker_can_run_kernels():
    x, weight = torch.randn(2, 16, 25, 64), Weight(torch.randn(1, 64, 64))
    expected = convolve(x, weight)[0].clone()

    def work():
        torch.set_num_threads(1)  # as a DataLoader's workers do
        torch.testing.assert_close(convolve(x, weight)[0], expected)

    worker = multiprocessing.get_context("fork").Process(target=work, daemon=True)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # Python's, about forking a threaded process
        worker.start()
    worker.join(60)
    assert worker.exitcode == 0
