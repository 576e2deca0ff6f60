"""BatchNorm over the last axis: its reference, and a norm module as the kernels see it."""

from typing import Any, cast

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules import module as _modules

from astm_fast.backends import primitives, sync
from astm_fast.backends.interface import D_BIAS, D_GAIN, GRAD_TERM, NORM_ROWS, RSTD, SCALE, Gradient, Norm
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


def is_plain_norm(module: nn.Module) -> bool:
    """Whether the kernels may stand in for it: PyTorch's BatchNorm, with gamma and beta and no hooks."""
    if not isinstance(module, BatchNorm) or "forward" in module.__dict__:
        return False
    forward = type(module).forward
    if forward is not nn.BatchNorm1d.forward and forward is not nn.SyncBatchNorm.forward:
        return False
    # A parametrised gamma, and that of a replica of `nn.DataParallel`, has no entry here at all.
    parameters = module._parameters
    if parameters.get("weight", True) is None or parameters.get("bias", True) is None:
        return False
    return not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or _modules._global_forward_hooks
        or _modules._global_forward_pre_hooks
        or _modules._global_backward_hooks
        or _modules._global_backward_pre_hooks
    )


def fusable(module: nn.Module | None, channels: int) -> BatchNorm | None:
    """The module if the kernels can apply it to this many channels, else `None`."""
    if module is None or not is_plain_norm(module):
        return None
    if module.num_features != channels:
        raise ValueError(f"expected a norm of {channels} channels, not {module}")
    return cast(BatchNorm, module)


def call_norm(x: Tensor, bias: Tensor | None, module: nn.Module | None, context: Context) -> Tensor:
    """`module(x + bias)` between two kernels, for a module that they cannot stand in for."""
    if module is None and bias is None:
        return x
    return context.on_reference(lambda x: norm_reference(x, bias, module), x)


def _uses_batch(module: BatchNorm) -> bool:
    return module.training or module.running_mean is None


def _group(module: nn.Module) -> str:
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


def identity_affine(x: Tensor) -> Tensor:
    """The affine that leaves the channels of `x` as they are."""
    affine = x.new_zeros((NORM_ROWS, x.shape[-1]), dtype=torch.float32)
    affine[SCALE] = 1
    affine[RSTD] = 1
    return affine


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


class _SharedStatistics(torch.overrides.TorchFunctionMode):
    """Makes `F.batch_norm` share its statistics, for a norm whose own forward and hooks must run."""

    def __init__(self, group: str) -> None:
        super().__init__()
        self.group = group

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = kwargs or {}
        if function is not F.batch_norm or not options["training"]:
            return function(*args, **options)
        rows, running_mean, running_var = args
        gamma, beta, momentum, eps = (options[name] for name in ("weight", "bias", "momentum", "eps"))
        norm = Norm(gamma, beta, None, running_mean, running_var, None, momentum, eps, True, self.group)
        return _shared_batch_norm(rows, norm)


def _shared_batch_norm(rows: Tensor, norm: Norm) -> Tensor:
    dtype = rows.dtype
    rows = rows.to(torch.promote_types(dtype, torch.float32))
    totals = _GroupSum.apply(torch.cat([rows.sum(0), rows.new_full((1,), len(rows))]), norm.group)
    count = totals[-1].detach()
    mean = totals[:-1] / count
    var = _GroupSum.apply((rows - mean).square().sum(0), norm.group) / count
    with torch.no_grad():
        if norm.running_mean is not None and norm.running_var is not None:
            unbiased = var * count / (count - 1).clamp(min=1)
            norm.running_mean.add_(norm.momentum * (mean - norm.running_mean))
            norm.running_var.add_(norm.momentum * (unbiased - norm.running_var))
        if norm.steps is not None:
            norm.steps.add_(1)
    out = (rows - mean) * (var + norm.eps).rsqrt()
    if norm.gain is not None:
        out = out * norm.gain
    if norm.bias is not None:
        out = out + norm.bias
    return out.to(dtype)


def batch_norm_reference(x: Tensor, module: nn.Module) -> Tensor:
    """Any module in a norm's place, applied to the rows of `x (..., C)`."""
    rows = x.reshape(-1, x.shape[-1])
    group = _group(module)
    if not group:
        out = module(rows)
    elif is_plain_norm(module):
        out = _shared_batch_norm(rows, describe(cast(BatchNorm, module)))
    else:
        with _SharedStatistics(group):
            out = module(rows)
    return out.reshape(x.shape)


def norm_reference(x: Tensor, bias: Tensor | None, module: nn.Module | None) -> Tensor:
    """`module(x + bias)`, where either may be missing."""
    if bias is not None:
        x = x + bias.to(x.dtype)
    return x if module is None else batch_norm_reference(x, module)
