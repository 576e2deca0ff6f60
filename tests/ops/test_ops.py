"""The public ops: their references, their kernels, and the faults that kernel libraries are prone to."""

import copy

import pytest
import torch
from torch import nn

from astm_fast import ops, use_backend
from benchmarks.workloads import randomise, relative_error
from tests.ops.harness import TOLERANCE

OPS = ("adaptive_graph", "graph_aggregate", "temporal_branches", "temporal_conv")


def arguments(op, bodies=2, frames=5, joints=6, width=8, device="cpu", dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)

    def tensor(*shape):
        values = torch.randn(shape, generator=generator).bfloat16() / 2  # exact in every dtype
        return values.to(device, dtype).requires_grad_()

    x = tensor(bodies, frames, joints, width)
    if op == "adaptive_graph":
        return [
            x,
            tensor(3, 4, width),
            tensor(3, 12, 4),
            tensor(3, 12, 4),
            tensor(3, joints, joints),
            tensor(3),
            2,
        ]
    if op == "graph_aggregate":
        return [x, tensor(bodies, 3, min(2, frames), joints, joints), tensor(3, 12, width)]
    if op == "temporal_conv":
        return [x, tensor(12, width, 3), tensor(12)]
    norm = randomise(nn.Sequential(nn.BatchNorm1d(width // 4 * 3)))[0].bfloat16().to(device, dtype)
    return [x, tensor(width, width), norm, tensor(2, width // 4, width // 4, 5), 2]


def leaves(args):
    return [
        t for a in args for t in ([a] if torch.is_tensor(a) else a.parameters() if hasattr(a, "bias") else [])
    ]


def results(op, args, arrange=lambda grad: grad):
    out = getattr(ops, op)(*args)
    grad = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).bfloat16().to(out)
    return [out, *torch.autograd.grad(out, leaves(args), arrange(grad))]


def reference_results(op, arrange=lambda grad: grad, **sizes):
    with use_backend("reference"):
        return results(op, arguments(op, **sizes), arrange)


def assert_close(got, expected, tolerance):
    for a, b in zip(got, expected, strict=True):
        assert a.shape == b.shape
        assert relative_error(a, b) <= tolerance


@pytest.mark.parametrize("op", OPS)
def test_references_pass_gradcheck(op):
    args = arguments(op, joints=3, width=4)
    with use_backend("reference"):
        assert torch.autograd.gradcheck(lambda *_: getattr(ops, op)(*args), leaves(args), fast_mode=True)


@pytest.mark.parametrize("op", OPS)
def test_strided_inputs_and_expanded_gradients(op, kernels, guard_bands):
    def expanded(grad):
        return grad[:1].expand_as(grad)

    args = arguments(op, device=kernels.device, dtype=kernels.dtype)
    args = [a.detach().mT.contiguous().mT.requires_grad_() if getattr(a, "ndim", 0) > 1 else a for a in args]
    before = [tensor.detach().clone() for tensor in leaves(args)]
    assert_close(results(op, args, expanded), reference_results(op, expanded), 10 * TOLERANCE[kernels.dtype])
    assert all(torch.equal(*pair) for pair in zip(leaves(args), before, strict=True))


@pytest.mark.parametrize("op", OPS)
def test_nan_reaches_the_same_body_and_no_other(op, kernels):
    args = arguments(op, device=kernels.device, dtype=kernels.dtype)
    args[0].data[1, 2, 3] = torch.nan
    if op == "temporal_branches":
        args[2].eval()
    out = getattr(ops, op)(*args)
    with use_backend("reference"):
        expected = getattr(ops, op)(*args).isnan()
    assert expected.any()
    assert out[expected].isnan().all()
    assert out[0].isfinite().all()


def test_variance_survives_a_large_mean(kernels):
    x, _, norm, weight, _ = arguments(
        "temporal_branches", 3, 20, 7, device=kernels.device, dtype=kernels.dtype
    )
    x = x.detach() + {torch.float32: 1000, torch.float16: 100, torch.bfloat16: 10}[kernels.dtype]
    norm.float().momentum = 1.0
    ops.temporal_branches(x, torch.eye(8).to(x), norm, weight)
    assert relative_error(norm.running_var, x.double().flatten(0, 2).var(0)[:6]) < 1e-3


@pytest.mark.parametrize("op", OPS)
def test_a_second_derivative_is_refused(op, kernels):
    args = arguments(op, 1, 2, 3, 4, kernels.device, kernels.dtype)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(getattr(ops, op)(*args).sum(), args[0], create_graph=True)


@pytest.mark.parametrize("op", OPS)
def test_an_empty_batch(op, kernels):
    out, *grads = results(op, arguments(op, bodies=0, device=kernels.device, dtype=kernels.dtype))
    assert len(out) == 0
    assert not any(grad.any() for grad in grads)


@pytest.mark.parametrize("op", OPS)
def test_wrong_arguments_say_what_was_expected(op):
    x, *rest = arguments(op, dtype=torch.float32)
    function = getattr(ops, op)
    with pytest.raises(ValueError, match=r"expected x of shape \(B, T, V, C"):
        function(x[0], *rest)
    with pytest.raises(ValueError, match=r"expected \w+ of shape"):
        function(x[..., :4], *rest)
    with pytest.raises(ValueError, match="no empty axis"):
        function(x[:, :0], *rest)
    with pytest.raises(TypeError, match=r"expected a torch\.float32 input"):
        function(x.double(), *rest)
    with pytest.raises(TypeError, match="floating-point"):
        function(x.long(), *rest)
    with pytest.raises(ValueError, match="on meta, not on cpu"):
        function(x.to("meta"), *rest)


@pytest.mark.gpu
@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize(
    "sizes",
    [
        pytest.param(
            {"bodies": 70_000, "frames": 2, "joints": 5, "width": 8}, id="more-bodies-than-grid-axis-1"
        ),
        pytest.param({"bodies": 21_000, "frames": 64, "joints": 25, "width": 64}, id="past-2**31-elements"),
    ],
)
def test_the_last_body_of_a_huge_batch_is_right(op, sizes):
    bodies = sizes["bodies"]
    if torch.cuda.mem_get_info()[0] < 24 * bodies * sizes["frames"] * sizes["joints"] * sizes["width"]:
        pytest.skip("needs more GPU memory")
    small = arguments(op, **sizes | {"bodies": 1}, device="cuda", dtype=torch.bfloat16)
    if op == "temporal_branches":
        small[2].eval()
    per_body = 2 if op == "graph_aggregate" else 1
    large = [a.detach().repeat_interleave(bodies, 0).requires_grad_() for a in small[:per_body]] + small[
        per_body:
    ]
    found = []
    with use_backend("triton"):
        for args in (large, small):
            out = getattr(ops, op)(*args)
            grad = torch.zeros_like(out)
            grad[-1] = torch.linspace(-1, 1, grad[-1].numel(), device="cuda").view_as(grad[-1]).mul(99).sin()
            grads = torch.autograd.grad(out, leaves(args), grad)
            found.append([out[-1:].clone(), *(g[-1:].clone() for g in grads[:per_body]), *grads[per_body:]])
            del out, grad, grads
    del large, args
    torch.cuda.empty_cache()
    assert_close(*found, 0.02)


@pytest.mark.gpu
@pytest.mark.parametrize("op", OPS)
def test_a_cuda_graph_holds_every_launch(op):
    """A launch on another stream than the current one would be left out of the graph."""
    args = arguments(op, device="cuda", dtype=torch.float32)
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()

    def step():
        out = getattr(ops, op)(*args)
        return [out.detach(), *torch.autograd.grad(out, leaves(args), out.detach().sin())]

    with use_backend("triton"), torch.cuda.stream(stream):
        step()
        with torch.cuda.graph(graph, stream=stream):
            captured = step()
        args[0].data.mul_(-1.5)
        graph.replay()
        assert all(torch.equal(*pair) for pair in zip(captured, step(), strict=True))


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("op", OPS)
def test_a_gpu_that_is_not_the_current_one(op):
    with use_backend("triton"):
        assert_close(
            results(op, arguments(op, device="cuda:1", dtype=torch.float32)), reference_results(op), 1e-5
        )


@pytest.mark.gpu
def test_float32_follows_the_tf32_flag(monkeypatch):
    args = arguments("graph_aggregate", width=64, device="cuda", dtype=torch.float32)
    args[0].data.mul_(1.2345)
    with use_backend("reference"):
        exact = ops.graph_aggregate(*(copy.deepcopy(a).double() for a in args))
    errors = []
    for allowed in (False, True):
        monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", allowed)
        with use_backend("triton"):
            errors.append(relative_error(ops.graph_aggregate(*args), exact))
    assert errors[0] < 1e-6 < 1e-5 < errors[1] < 3e-3
