"""Random inputs for a primitive, and its comparison with the oracle."""

import torch

from astm_fast.backends import oracle
from astm_fast.backends.interface import Activation, Gradient, Norm, map_tensors, tensors_of

# The relative error that rounding alone explains, as a norm over the whole tensor.
TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}


def norm_affine(out, weights, norm):
    """The affine and the new running statistics, with each body repeated as often as it counts."""
    offset = 0 if norm.offset is None else norm.offset
    rows = out.repeat_interleave(weights.long(), 0).flatten(0, 2)[:, : len(norm.gain)]
    running = norm.running_mean, norm.running_var
    mean, var = norm.running_mean - offset, norm.running_var
    if norm.training:
        mean, var = rows.mean(0), rows.var(0, correction=0)
        running = running[0].lerp(mean + offset, norm.momentum), running[1].lerp(rows.var(0), norm.momentum)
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
        gain, bias, offset, mean, var = self.floats(5, channels)
        return Norm(gain, bias, offset, mean, var.abs() + 0.5, torch.tensor(3), 0.25, 1e-3, training)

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
            outputs.append(map_tensors(primitive(self.kernels.name, *self.args), torch.Tensor.cpu))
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
