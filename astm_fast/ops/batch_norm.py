"""BatchNorm over the last axis: its reference, and a norm module as the kernels see it."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from astm_fast.backends import primitives, sync
from astm_fast.backends.interface import D_BIAS, D_GAIN, GRAD_TERM, Gradient, Norm
from astm_fast.ops.context import Context, refuse_double_backward

BatchNorm = nn.BatchNorm1d | nn.SyncBatchNorm


def synchronize_norms(model: nn.Module, group: "dist.ProcessGroup | None" = None) -> nn.Module:
    """Make the model's norms share their statistics over the group (by default all processes), in place.

    `nn.SyncBatchNorm.convert_sync_batchnorm` has the same effect, but DDP refuses its result on a CPU.
    """
    for module in model.modules():
        if isinstance(module, nn.BatchNorm1d):
            module.__dict__["shared_with"] = sync.group_name(group)
    return model


def _uses_batch(module: BatchNorm) -> bool:
    return module.training or module.running_mean is None


def _group(module: BatchNorm) -> str:
    if not module.training:
        return ""
    if isinstance(module, nn.SyncBatchNorm):
        return sync.group_name(module.process_group)
    return module.__dict__.get("shared_with", "") if dist.is_available() and dist.is_initialized() else ""


def describe(module: BatchNorm | None, offset: Tensor | None = None) -> Norm:
    """The module for the kernels. `offset` is the bias of the layer before it."""
    if module is None:
        return Norm()
    gain, bias = module.weight, module.bias
    if gain is None or bias is None:
        raise ValueError(f"expected a norm with a gain and a bias, not {module}")
    training, momentum = _uses_batch(module), module.momentum
    running = module.running_mean, module.running_var, module.num_batches_tracked
    if training and not module.track_running_stats:
        running = None, None, None
    if momentum is None:
        momentum = 1 / (int(running[2]) + 1) if training and running[2] is not None else 0.0
    return Norm(gain, bias, offset, *running, momentum, module.eps, training, _group(module))


def is_constant(module: BatchNorm | None) -> bool:
    """Whether the norm is known before its input is, and no gradient will be asked for."""
    return not torch.is_grad_enabled() and (module is None or not _uses_batch(module))


def constant_affine(module: BatchNorm, offset: Tensor | None, channels: int, context: Context) -> Tensor:
    return context.remember(
        module, lambda: primitives.running_affine(context.backend, describe(module, offset), channels)
    )


class NormBackward:
    """The part of a Function's backward that belongs to the norm after it.

    Such a Function returns `(raw, affine)`, which stands for `affine(raw)`. Its one consumer answers with the
    gradient of that value in the place of `raw`'s, and the norm's sums in the place of `affine`'s.
    """

    def __init__(self, norm: Norm, backend: str) -> None:
        self.channels = 0 if norm.gain is None else norm.gain.shape[0]
        self.has_offset, self.training, self.group = norm.offset is not None, norm.training, norm.group
        self.backend = backend

    def __call__(
        self, grad: Tensor, raw: Tensor | None, sums: Tensor | None
    ) -> tuple[Gradient, tuple[Tensor | None, Tensor | None, Tensor | None]]:
        """The gradient of `raw`, and those of the norm's gain, bias and offset."""
        refuse_double_backward()
        if sums is None:
            return Gradient(grad.contiguous()), (None, None, None)
        own = sums if self.channels == sums.shape[1] else sums.narrow(1, 0, self.channels)
        doffset = None
        if self.has_offset:
            doffset = torch.zeros_like(own[D_BIAS]) if self.training else own[GRAD_TERM] * own[D_BIAS]
        if self.group:
            sums = primitives.shared_sums(self.backend, sums, self.group)
        return Gradient(grad.contiguous(), raw, sums), (own[D_GAIN], own[D_BIAS], doffset)


class _GroupSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: str) -> Tensor:
        ctx.group, total = group, x.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=sync.find_group(group))
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _GroupSum.apply(grad, ctx.group), None


def batch_norm_reference(x: Tensor, module: BatchNorm) -> Tensor:
    rows = x.reshape(-1, x.shape[-1])
    if not _group(module):
        return module(rows).view(x.shape)
    norm = describe(module)
    rows = rows.to(torch.promote_types(x.dtype, torch.float32))
    totals = _GroupSum.apply(torch.cat([rows.sum(0), rows.new_full((1,), len(rows))]), norm.group)
    count = totals[-1].detach()
    mean = totals[:-1] / count
    var = _GroupSum.apply((rows - mean).square().sum(0), norm.group) / count
    if norm.running_mean is not None and norm.running_var is not None and norm.steps is not None:
        with torch.no_grad():
            norm.running_mean.add_(norm.momentum * (mean - norm.running_mean))
            norm.running_var.add_(norm.momentum * (var * count / (count - 1).clamp(min=1) - norm.running_var))
            norm.steps.add_(1)
    return ((rows - mean) * (var + norm.eps).rsqrt() * module.weight + module.bias).to(x.dtype).view(x.shape)
