"""Whether kernels may do a module's work without calling it."""

from torch import nn


def is_untouched(module: nn.Module) -> bool:
    """Whether calling the module calls its class's `forward` and nothing else."""
    return not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
        or type(module).__call__ is not nn.Module.__call__
        or has_global_hooks()
    )


def has_global_hooks() -> bool:
    everywhere = nn.modules.module
    return bool(
        everywhere._global_forward_hooks
        or everywhere._global_forward_pre_hooks
        or everywhere._global_backward_hooks
        or everywhere._global_backward_pre_hooks
    )
