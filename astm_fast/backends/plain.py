"""A primitive's reference in the place of its kernels, and what `kernels/interface.py` says, in PyTorch."""

import concurrent.futures
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from astm_fast.kernels.interface import (
    CONSTANT_TERM,
    GRAD_TERM,
    RAW_TERM,
    SCALE,
    SHIFT,
    Activation,
    Gradient,
    map_tensors,
    tensors_of,
)

Results = Sequence[Tensor | None]

# Bodies are taken a few at a time, so that a batch that fills the GPU can still be checked.
# The size is a judgement, and changes no result.
_ELEMENTS_AT_ONCE = 2**20


def before_relu(x: Tensor, activation: Activation) -> Tensor:
    affine, residual, residual_affine = activation
    if affine is not None:
        x = x * affine[SCALE] + affine[SHIFT]
    if residual is not None:
        x = x + before_relu(residual, Activation(residual_affine))
    return x


def activated(x: Tensor, activation: Activation) -> Tensor:
    return x if activation.affine is None else before_relu(x, activation).relu()


def gradient_value(grad: Gradient, bodies: Tensor | None) -> Tensor:
    if grad.sums is None or grad.raw is None:
        return grad.grad
    shared = grad.sums[RAW_TERM] * grad.raw + grad.sums[CONSTANT_TERM]
    if bodies is not None:
        shared = bodies.view(-1, 1, 1, 1) * shared
    return grad.sums[GRAD_TERM] * grad.grad + shared


def _norm_sums(grad: Tensor, raw: Tensor | None, affine: Tensor | None) -> Tensor | None:
    if raw is None or affine is None:
        return None
    scale, _, mean, rstd, inv_count = affine
    dgamma = (grad * (raw - mean)).sum((0, 1, 2)) * rstd
    dbeta = grad.sum((0, 1, 2))
    raw_term = -scale * rstd * dgamma * inv_count
    constant_term = -scale * dbeta * inv_count - raw_term * mean
    return torch.stack([dgamma, dbeta, scale, raw_term, constant_term])


def input_gradient(grad: Tensor, x: Tensor, activation: Activation) -> Results:
    """The fields of an `InputGradient`, from the gradient of the sum under the ReLU."""
    affine, residual, residual_affine = activation
    return grad, _norm_sums(grad, x, affine), _norm_sums(grad, residual, residual_affine)


def gradients(function: Callable[..., Tensor], grad: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
    """Autograd's gradients of the inputs, where `grad` is that of `function(*inputs)`."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    with torch.enable_grad():
        out = function(*leaves)
        return torch.autograd.grad(out, leaves, grad.to(out.dtype))


def merged_moments(parts: Tensor) -> Tensor:
    """All parts as one, `(1, 3, C)`, in float64."""
    count, mean, squares = parts.double().unbind(1)
    total = count.sum(0)
    centre = (count * mean).sum(0) / total.clamp(min=1)
    squares = (squares + count * (mean - centre) ** 2).sum(0)
    return torch.stack([total, centre, squares])[None]


def _moments(out: Tensor, bodies: Tensor) -> Tensor:
    """One part for each body."""
    mean = out.mean((1, 2))
    squares = (out - mean[:, None, None]).square().sum((1, 2))
    count = torch.full_like(mean, out.shape[1] * out.shape[2])
    return torch.stack([count * bodies[:, None], mean, squares * bodies[:, None]], 1)


def _by_bodies(call: Any, outputs: Results, exact: bool) -> Tensor | None:
    """Tensors of four or more axes have one entry a body. The other outputs are sums over the bodies."""
    like = max((tensor for tensor in tensors_of(call) if tensor.dim() == 4), key=Tensor.numel)
    dtype = torch.float64 if exact else torch.float32
    weights = like.new_ones(len(like), dtype=dtype) if call.bodies is None else call.bodies.to(dtype)
    measuring = "norm" in call._fields and call.norm.training
    size = max(_ELEMENTS_AT_ONCE // like.shape[1:].numel(), 1)
    moments = []

    for first in range(0, max(len(like), 1), size):
        some = slice(first, first + size)

        def present(per_body: Tensor, weights: Tensor = weights[some]) -> Tensor:
            return torch.where(weights.view(-1, *[1] * (per_body.dim() - 1)) > 0, per_body, 0)

        def take(tensor: Tensor, some: slice = some) -> Tensor:
            return (present(tensor[some]) if tensor.dim() >= 4 else tensor).to(dtype)

        with torch.autocast(like.device.type, like.dtype, enabled=like.dtype.itemsize == 2 and not exact):
            results = map_tensors(call, take)._replace(bodies=weights[some]).reference()
        for out, result in zip(outputs, results, strict=True):
            if out is None:
                continue
            if out.dim() >= 4:
                out[some] = present(result)
            elif first == 0:
                out.copy_(result)
            else:
                out += result
                if out.dim() == 2:  # of a norm's sums, this row is no sum
                    out[GRAD_TERM] = result[GRAD_TERM]
        if measuring:
            moments.append(_moments(present(results[0]).to(dtype), weights[some]))
    return torch.cat(moments).float() if measuring else None


def _fill(call: Any, outputs: Sequence[Any], exact: bool) -> Tensor | None:
    flat = [leaf for out in outputs for leaf in (out if isinstance(out, tuple | list) else [out])]
    if "bodies" in call._fields:
        return _by_bodies(call, flat, exact)
    for out, result in zip(flat, call.reference(), strict=True):
        out.copy_(result.reshape(out.shape))
    return None


def fill(call: Any, *outputs: Any, exact: bool = False) -> Tensor | None:
    """What a back end's `fill` does: in float64 if `exact`, and otherwise at the activations' precision.

    It runs in another thread, because the caller may be inside an operator or a backward pass, where
    autograd is switched off or busy.
    """
    device = tensors_of(call)[0].device
    stream = torch.cuda.current_stream(device) if device.type == "cuda" else None

    def work() -> Tensor | None:
        with torch.cuda.stream(stream), torch.no_grad(), torch.autograd.set_multithreading_enabled(False):
            return _fill(map_tensors(call, _writable), map_tensors(outputs, _writable), exact)

    return _worker(os.getpid()).submit(work).result()


@functools.cache
def _worker(process: int) -> concurrent.futures.ThreadPoolExecutor:
    """One thread for the life of the process, because cuDNN keeps its plans for each thread."""
    return concurrent.futures.ThreadPoolExecutor(1)


def _writable(tensor: Tensor) -> Tensor:
    """The same memory as a plain tensor. One from inference mode cannot be written outside it."""
    storage, offset = tensor.untyped_storage(), tensor.storage_offset()
    return tensor.new_empty(0).set_(storage, offset, tensor.shape, tensor.stride())
