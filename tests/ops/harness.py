"""Random inputs for a primitive, and its comparison with the oracle."""

import copy

import torch
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from astm_fast.backends import load_backend
from astm_fast.backends.primitive import run
from astm_fast.kernels.interface import Activation, Gradient, Norm, Weight, map_tensors, tensors_of
from benchmarks.workloads import relative_error
from tests.ops import oracle

# The relative error that rounding alone explains, as a norm over the whole tensor.
TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}
SKIPPING = (1, 0, 3)
BODIES = st.sampled_from([None, SKIPPING, (0, 2)])
any_shape = settings(
    deadline=None, derandomize=True, database=None, max_examples=20, suppress_health_check=list(HealthCheck)
)


def norm_affine(out, weights, norm):
    """The affine and the new running statistics, with each body repeated as often as it counts."""
    bias = 0 if norm.bias is None else norm.bias
    rows = out.repeat_interleave(weights.long(), 0).flatten(0, 2)[:, : len(norm.gamma)]
    running = norm.running_mean, norm.running_var
    mean, var = norm.running_mean - bias, norm.running_var
    if norm.training:
        mean, var = rows.mean(0), rows.var(0, correction=0)
        running = running[0].lerp(mean + bias, norm.momentum), running[1].lerp(rows.var(0), norm.momentum)
    inv_count = torch.full_like(mean, 1 / len(rows) if norm.training else 0)
    return oracle.affine(mean, var, inv_count, norm, out.shape[-1]), *running


class Case:
    """Inputs are float64, for the oracle; `run` hands them to the kernels with skipped bodies as NaN."""

    def __init__(self, kernels, seed, weights):
        self.kernels, self.generator = kernels, torch.Generator().manual_seed(seed)
        self.skipping = weights is not None
        self.weights = torch.tensor(weights or (1, 1), dtype=torch.float64)
        self.present = self.weights > 0
        self.bodies = self.weights if self.skipping else None

    def floats(self, *shape):
        return torch.randn(shape, generator=self.generator).double()

    def values(self, *shape, scale=1.0):
        """A tensor that travels in the kernels' dtype: an activation, a graph or a weight."""
        return self.rounded(self.floats(*shape) * scale)

    def rounded(self, tensor):
        tensor = tensor.detach().to(self.kernels.dtype).double()
        tensor.narrow_type = True
        return tensor

    def rows(self, frames, joints, channels):
        return self.values(len(self.weights), frames, joints, channels)

    def affine(self, channels, covered=None):
        affine = self.floats(5, channels)
        affine[4] = 2**-7
        if covered is not None:
            affine[:, covered:] = torch.tensor([1.0, 0, 0, 1, 0])[:, None]
        return affine

    def activation(self, like, parts):
        """An `Activation` with its first `parts` fields."""
        fields = self.affine(like.shape[3]), self.rows(*like.shape[1:]), self.affine(like.shape[3])
        return Activation(*fields[:parts])

    def gradient(self, like, normed):
        fields = self.rows(*like.shape[1:]), self.rows(*like.shape[1:]), self.floats(5, like.shape[3])
        return Gradient(*fields[: 3 if normed else 1])

    def norm(self, channels, training=True):
        gamma, beta, bias, mean, var = self.floats(5, channels)
        return Norm(gamma, beta, bias, mean, var.abs() + 0.5, torch.tensor(3), 0.25, 1e-3, training)

    def _for_kernels(self, tensor):
        dtype = self.kernels.dtype if hasattr(tensor, "narrow_type") else torch.float32
        out = (
            tensor.detach().to(dtype if tensor.is_floating_point() else tensor.dtype, copy=True).contiguous()
        )
        if out.dim() >= 4:
            out[~self.present] = torch.nan
        return out.to(self.kernels.device)

    def run(self, primitive, *args):
        """The primitive's results, after checking that they repeat bit for bit and no input has changed."""
        outputs = []
        for _ in range(self.kernels.repeats):
            self.args, fresh = map_tensors(args, self._for_kernels), map_tensors(args, self._for_kernels)
            outputs.append(map_tensors(run(self.kernels.name, primitive(*self.args)), torch.Tensor.cpu))
            unchanged = [(a, b) for a, b in zip(self.args, fresh, strict=True) if not isinstance(a, Norm)]
            self.identical(*zip(*unchanged, strict=True))
        self.identical(outputs[0], outputs[-1])
        return outputs[0]

    def identical(self, first, second):
        torch.testing.assert_close(tensors_of(first), tensors_of(second), rtol=0, atol=0, equal_nan=True)

    def close(self, got, expected, slack=1):
        assert got.shape == expected.shape
        if got.dim() == 5:
            assert not got[~self.present].any()
        if got.dim() >= 4:
            got, expected = got[self.present], expected[self.present]
        error, size = (got.double() - expected).norm(), expected.norm() + 0.1 * expected.numel() ** 0.5
        assert error <= slack * TOLERANCE[self.kernels.dtype] * size

    def close_norm(self, affine, out, norm):
        """Check an affine and the running statistics of the last run."""
        expected, mean, var = norm_affine(out.detach(), self.weights, norm)
        used = next(arg for arg in self.args if isinstance(arg, Norm))
        for got, row in zip(
            [*affine, used.running_mean, used.running_var], [*expected, mean, var], strict=True
        ):
            self.close(got.cpu(), row, slack=4)
        assert used.steps == 3 + norm.training

    def close_sums(self, sums, grad, raw, affine):
        expected = oracle.norm_sums(grad[self.present], raw[self.present], affine)
        self.close(sums[:2], expected[:2], slack=4)
        self.close(sums[2:], expected[2:], slack=4)

    def gradients(self, out, grad, *inputs):
        """The oracle's gradients, from the bodies that are present."""
        full = oracle.gradient(*grad, self.weights) if isinstance(grad, Gradient) else grad
        return torch.autograd.grad(out[self.present], inputs, full[self.present])


def check_input_gradient(case, got, expected, x, activation):
    case.close(got[0], expected)
    for sums, raw, affine in zip(got[1:], (x, activation.residual), activation[::2], strict=True):
        assert (sums is None) == (affine is None)
        if affine is not None:
            case.close_sums(sums, expected, raw.detach(), affine)


def check_forward(case, primitive, head, weight, middle, expected, after_parts):
    """With statistics, and then with a packed weight and an activation on the way out."""
    norm = case.norm(expected.shape[3])
    out, affine = case.run(primitive, *head, Weight(weight), *middle, Activation(), norm, case.bodies)
    case.close(out, expected)
    case.close_norm(affine, expected, norm)
    after = case.activation(expected, after_parts)
    packed = load_backend(case.kernels.name).pack(weight.detach().to(case.kernels.device, case.kernels.dtype))
    out, _ = case.run(primitive, *head, Weight(weight, packed), *middle, after, Norm(), case.bodies)
    case.close(out, oracle.before_relu(expected, *after).relu())


def assert_like_float64(kernels, module, shape, ours, theirs):
    """`ours(module, x)` on the kernels against `theirs(module, x)` in float64."""
    module = module.to(kernels.dtype)
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(kernels.dtype)

    def outcome(function, device, dtype):
        own, leaf = copy.deepcopy(module).to(device, dtype), x.to(device, dtype, copy=True).requires_grad_()
        out = function(own, leaf)
        grad = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(kernels.dtype)
        dx, *grads = torch.autograd.grad(out, [leaf, *own.parameters()], grad.to(out))
        statistics = [buffer for buffer in own.buffers() if buffer.is_floating_point()]
        with torch.no_grad():
            inferred = function(own.eval(), leaf)
        return out, inferred, dx, torch.cat([grad.flatten() for grad in grads]), *statistics

    got, expected = outcome(ours, kernels.device, kernels.dtype), outcome(theirs, "cpu", torch.float64)
    for a, b in zip(got, expected, strict=True):
        assert a.shape == b.shape
        assert relative_error(a, b) <= 10 * TOLERANCE[kernels.dtype]
