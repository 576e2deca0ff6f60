"""BatchNorm over the last axis: a norm module as the kernels see it, its reference, and its primitives."""

import functools
from typing import Any, NamedTuple, cast

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from astm_fast.backends import plain, sync
from astm_fast.backends.cpu_guard import CPU, guard, pointer
from astm_fast.backends.primitive import Backend, ShapesOnly, empty_floats, primitive, run
from astm_fast.kernels.interface import D_BETA, D_GAMMA, GRAD_TERM, NORM_ROWS, RSTD, SCALE, Gradient, Norm
from astm_fast.ops.context import Context, refuse_double_backward
from astm_fast.ops.hooks import is_untouched
from astm_fast.ops.weights import as_dense

BatchNorm = nn.BatchNorm1d | nn.SyncBatchNorm
_BATCH_NORMS = nn.BatchNorm1d, nn.SyncBatchNorm


def synchronize_norms(model: nn.Module, group: "dist.ProcessGroup | None" = None) -> nn.Module:
    """Make the model's norms share their statistics over the group (by default all processes), in place.

    `group` is a `torch.distributed` process group. Returns `model`.
    `nn.SyncBatchNorm.convert_sync_batchnorm` has the same effect, but DDP refuses its result on a CPU.

    Example:
        >>> from astm_fast import create_model
        >>> store = torch.distributed.HashStore()  # under torchrun, init_process_group needs no arguments
        >>> torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
        >>> model = synchronize_norms(create_model("astmnet", widths=(8,)))
        >>> model(torch.randn(4, 3, 16, 25, 2)).sum().backward()
        >>> torch.distributed.destroy_process_group()
    """
    for module in model.modules():
        if isinstance(module, nn.BatchNorm1d):
            module.__dict__["shared_with"] = sync.group_name(group)
    return model


def is_plain_norm(module: nn.Module) -> bool:
    """Whether the kernels may stand in for it: PyTorch's BatchNorm, with gamma and beta and no hooks."""
    if not isinstance(module, _BATCH_NORMS):
        return False
    forward = type(module).forward
    if forward is not nn.BatchNorm1d.forward and forward is not nn.SyncBatchNorm.forward:
        return False
    # A parametrised gamma, and that of a replica of `nn.DataParallel`, has no entry here at all.
    parameters = module._parameters
    if parameters.get("weight", True) is None or parameters.get("bias", True) is None:
        return False
    return is_untouched(module)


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
    """The name of the processes that share the module's statistics, or ""."""
    if not module.training:
        return ""
    if isinstance(module, nn.SyncBatchNorm):
        return sync.group_name(module.process_group)
    name = module.__dict__.get("shared_with", "")
    return name if name and dist.is_available() and dist.is_initialized() else ""


def _tensors(module: BatchNorm) -> tuple[Any, ...]:
    """Gamma, beta, the running mean and variance, and the count of steps."""
    parameters, buffers = module._parameters, module._buffers
    if type(module) is nn.BatchNorm1d and "weight" in parameters and "bias" in parameters:
        # The same values, without the microsecond that each takes through `nn.Module.__getattr__`.
        running = buffers["running_mean"], buffers["running_var"], buffers["num_batches_tracked"]
        return parameters["weight"], parameters["bias"], *running
    return module.weight, module.bias, module.running_mean, module.running_var, module.num_batches_tracked


def describe(module: BatchNorm | None, bias: Tensor | None = None) -> Norm:
    """The module for the kernels. `bias` is that of the layer before it."""
    if module is None:
        return Norm()
    if bias is not None:
        bias = as_dense(bias, torch.float32)
    gamma, beta, mean, var, steps = _tensors(module)
    training, momentum = _uses_batch(module), module.momentum
    if training and not module.track_running_stats:
        mean, var, steps = None, None, None
    if momentum is None:  # a cumulative average
        momentum = 1 / (int(steps) + 1) if training and steps is not None else 0.0
    return Norm(gamma, beta, bias, mean, var, steps, momentum, module.eps, training, _group(module))


def is_constant(module: BatchNorm | None) -> bool:
    """Whether the norm is known before its input is, and no gradient will be asked for."""
    return not torch.is_grad_enabled() and (module is None or not _uses_batch(module))


def identity_affine(channels: int, device: torch.device) -> Tensor:
    """The affine that leaves every channel as it is."""
    affine = torch.zeros(NORM_ROWS, channels, dtype=torch.float32, device=device)
    affine[SCALE] = 1
    affine[RSTD] = 1
    return affine


def constant_affine(module: BatchNorm, bias: Tensor | None, channels: int, context: Context) -> Tensor:
    """The affine of a norm that uses its running statistics. Layers may share the norm, but not the bias."""

    def make() -> Tensor:
        return run(context.backend, NormAffine(None, describe(module, bias), channels))

    if context.constants is None or torch.compiler.is_compiling():
        return make()
    key = module, channels, id(bias)
    if key in context.constants or bias is None or context.lasts(bias):
        return context.remember(key, lambda: (make(), bias))[0]  # while the bias is kept, its id is its own
    return make()


def affine_after(backend: Backend, out: Tensor, moments: Tensor | None, norm: Norm) -> Tensor | None:
    """Within a primitive's `run`: the affine of the norm after `out`, if any, from `out`'s moments."""
    if norm.gamma is None:
        return None
    if norm.training and not norm.group and out.numel() == out.shape[-1]:
        raise ValueError(f"a norm in training needs more than 1 value a channel, not {tuple(out.shape)}")
    if moments is not None and norm.group:
        merge = functools.partial(backend.fill, MergeMoments(moments))
        moments = sync.gather_moments(moments, norm.group, merge)
    return NormAffine(moments, norm, out.shape[-1]).run(backend)


class NormBackward:
    """The part of a Function's backward that belongs to the norm after it.

    Such a Function returns `(raw, affine)`, which stands for `affine(raw)`. Its one consumer answers with the
    gradient of that value in the place of `raw`'s, and the norm's sums in the place of `affine`'s.
    """

    def __init__(self, norm: Norm, backend: str) -> None:
        self.channels = 0 if norm.gamma is None else norm.gamma.shape[0]
        self.has_bias, self.training, self.group = norm.bias is not None, norm.training, norm.group
        self.backend = backend

    def __call__(
        self, grad: Tensor, raw: Tensor | None, sums: Tensor | None
    ) -> tuple[Gradient, tuple[Tensor | None, Tensor | None, Tensor | None]]:
        """The gradient of `raw`, and those of the norm's gamma and beta, and of the bias before it."""
        refuse_double_backward()
        if sums is None:
            return Gradient(grad.contiguous()), (None, None, None)
        own = sums if self.channels == sums.shape[1] else sums.narrow(1, 0, self.channels)
        dbias = None
        if self.has_bias:
            dbias = torch.zeros_like(own[D_BETA]) if self.training else own[GRAD_TERM] * own[D_BETA]
        if self.group:
            sums = run(self.backend, SharedSums(sums, self.group))
        return Gradient(grad.contiguous(), raw, sums), (own[D_GAMMA], own[D_BETA], dbias)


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


def _update_running(norm: Norm, mean: Tensor, unbiased_var: Tensor, momentum: float | Tensor) -> None:
    if norm.running_mean is not None and norm.running_var is not None:
        norm.running_mean.add_(momentum * (mean - norm.running_mean))
        norm.running_var.add_(momentum * (unbiased_var - norm.running_var))
    if norm.steps is not None:
        norm.steps.add_(1)


def _shared_batch_norm(rows: Tensor, norm: Norm) -> Tensor:
    dtype = rows.dtype
    rows = rows.to(torch.promote_types(dtype, torch.float32))
    totals = _GroupSum.apply(torch.cat([rows.sum(0), rows.new_full((1,), len(rows))]), norm.group)
    count = totals[-1].detach()
    mean = totals[:-1] / count
    var = _GroupSum.apply((rows - mean).square().sum(0), norm.group) / count
    with torch.no_grad():
        _update_running(norm, mean, var * count / (count - 1).clamp(min=1), norm.momentum)
    out = (rows - mean) * (var + norm.eps).rsqrt()
    if norm.gamma is not None:
        out = out * norm.gamma
    if norm.beta is not None:
        out = out + norm.beta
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


@primitive("norm_affine", triton="batch_norm")
class NormAffine(NamedTuple):
    """The norm as an affine `(5, channels)`: from the moments if any, else from the running statistics."""

    moments: Tensor | None
    norm: Norm
    channels: int

    def run(self, backend: Backend) -> Tensor:
        assert self.norm.gamma is not None
        affine = empty_floats(backend, self.norm.gamma, (NORM_ROWS, self.channels))
        backend.fill(self, affine)
        return affine

    def reference(self) -> plain.Results:
        norm = self.norm
        assert norm.gamma is not None and norm.beta is not None
        covered, bias = len(norm.gamma), 0 if norm.bias is None else norm.bias
        if self.moments is None:
            assert norm.running_mean is not None and norm.running_var is not None
            mean, var = norm.running_mean.double() - bias, norm.running_var.double()
            inv_count = torch.zeros_like(mean)
        else:
            count, mean, squares = plain.merged_moments(self.moments)[0, :, :covered]
            inv_count = 1 / count.clamp(min=1)
            var = squares * inv_count
            unbiased = squares / (count - 1).clamp(min=1)
            _update_running(norm, mean + bias, unbiased, norm.momentum * (count > 0).double())
        rstd = (var + norm.eps).rsqrt()
        scale = norm.gamma * rstd
        affine = identity_affine(self.channels, scale.device)
        affine[:, :covered] = torch.stack([scale, norm.beta - mean * scale, mean, rstd, inv_count])
        return [affine]

    def on_cpu(self, kernels: Any, affine: Tensor) -> None:
        moments, norm, channels = self
        parts = 0 if moments is None else moments.shape[0]
        if moments is not None and parts == 0:
            raise ValueError("moments must have at least one part")
        covered = (channels if norm.gamma is None else min(norm.gamma.numel(), channels),)
        running = guard.optional if parts and norm.running_mean is None else guard.given
        struct = (
            guard.given("gamma", norm.gamma, covered),
            guard.optional("beta", norm.beta, covered),
            guard.optional("bias", norm.bias, covered),
            running("running_mean", norm.running_mean, covered),
            running("running_var", norm.running_var, covered),
            pointer("steps", norm.steps, torch.int64, (), CPU) if parts else 0,
            *covered,
        )
        kernels.norm_affine(
            guard.optional("moments", moments, (parts, 3, channels)),
            parts,
            channels,
            struct,
            norm.momentum,
            norm.eps,
            guard.given("affine", affine, (NORM_ROWS, channels)),
        )


@primitive("merge_moments", triton="batch_norm")
class MergeMoments(NamedTuple):
    """All parts as one, `(1, 3, C)`, which its caller allocates."""

    moments: Tensor

    def reference(self) -> plain.Results:
        return [plain.merged_moments(self.moments)]

    def on_cpu(self, kernels: Any, out: Tensor) -> None:
        out.copy_(plain.merged_moments(self.moments))


@primitive("shared_sums")
class SharedSums(NamedTuple):
    """A norm's sums, with the terms that depend on the whole batch added up over the group."""

    sums: Tensor
    group: str

    def run(self, backend: Backend) -> Tensor:
        out = empty_floats(backend, self.sums)
        if not isinstance(backend, ShapesOnly):
            sync.reduce_sums(out.copy_(self.sums), self.group)
        return out
