"""Proof, for a module of one's own, that the kernels give the reference's numbers."""

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from astm_fast.backends import kernels_of, use_backend, why_not
from astm_fast.models.frozen import copy_module, freeze

Outcome = dict[str, Tensor]

# A frozen model derives its constants, records its kernel calls, and only then replays them.
_FROZEN_CALLS = 3
# Rounding can flip a ReLU, which moves a gradient far more than any value.
_GRADIENT_SLACK = 500
# Now and then a flip exceeds even that. A fault shows with every draw of the weights, and a flip does not.
_DRAWS = 3


class _GradientMismatch(AssertionError):
    pass


def check_module(module: nn.Module, example: Tensor, tolerance: float = 1e-4) -> None:
    """Raise `AssertionError` unless the module computes the same on the kernels as on the reference.

    It compares the output, every gradient and every buffer after a training step, and the output in eval
    mode, plain and frozen. It works on copies, with noise added to each parameter, since zeros hide faults.

    Args:
        module: any module that takes one tensor and returns one.
        example: an input, on the module's device. Clips `(N, C, T, V, M)` are also tried with absent people.
        tolerance: the relative error allowed in values. Gradients may err 500 times as much.

    Raises:
        ValueError: the example's device and dtype have no kernels.

    Example:
        >>> from astm_fast.models import ASTMNet
        >>> model = ASTMNet(num_class=5, graph="coco17", widths=(8, 8))
        >>> model.blocks.insert(1, torch.nn.LayerNorm(8))
        >>> check_module(model, torch.randn(2, 3, 8, 17, 2))
    """
    if reason := why_not(kernels_of(example.device), example.device, example.dtype):
        raise ValueError(f"there are no kernels to check: {reason}")
    for seed in range(1, _DRAWS):
        with contextlib.suppress(_GradientMismatch):
            return _check_one_draw(module, example, tolerance, seed)
    _check_one_draw(module, example, tolerance, _DRAWS)


def _check_one_draw(module: nn.Module, example: Tensor, tolerance: float, seed: int) -> None:
    generator = torch.Generator().manual_seed(seed)
    module = copy_module(module)
    with torch.no_grad(), torch.random.fork_rng([example.device] if example.is_cuda else []):
        module.eval()(example.clone())  # gives lazy modules their weights
        for parameter in module.parameters():
            if parameter.is_floating_point():
                parameter.add_(torch.randn(parameter.shape, generator=generator).to(parameter), alpha=0.1)

    for case, x in _inputs(example.detach()):
        for run in (_training_step, _inference):
            got, expected = (_seeded(run, module, x, path) for path in (None, "reference"))
            _compare(got, expected, tolerance, case)


def _inputs(example: Tensor) -> Iterator[tuple[str, Tensor]]:
    yield "on the example", example
    if example.dim() == 5 and example.shape[4] > 1:
        clips = torch.cat([example, example.roll(1, 2), example.flip(2)])
        clips[1:, ..., -1] = 0
        yield "with absent people", clips


def _seeded(
    run: Callable[[nn.Module, Tensor], Outcome], module: nn.Module, x: Tensor, backend: str | None
) -> Outcome:
    with torch.random.fork_rng([x.device] if x.is_cuda else []), use_backend(backend):
        torch.manual_seed(0)
        return run(copy_module(module), x.clone())


def _training_step(module: nn.Module, x: Tensor) -> Outcome:
    # A model skips absent people only while its input needs no gradient.
    leaves = {"the input": x.requires_grad_()} if x.dim() != 5 else {}
    leaves |= {name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad}
    with torch.enable_grad():
        out = module.train()(x.clone())
        upstream = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out)
        gradients = torch.autograd.grad(out, list(leaves.values()), upstream, materialize_grads=True)
    outcome = {"the output in training": out.detach()}
    outcome |= {f"the gradient of {name}": gradient for name, gradient in zip(leaves, gradients, strict=True)}
    return outcome | {f"the buffer {name}": buffer for name, buffer in module.named_buffers()}


@torch.no_grad()
def _inference(module: nn.Module, x: Tensor) -> Outcome:
    outcome = {"the output in eval mode": module.eval()(x.clone())}
    frozen = freeze(module)
    return outcome | {
        f"the frozen output of call {call + 1}": frozen(x.clone()) for call in range(_FROZEN_CALLS)
    }


def _compare(got: Outcome, expected: Outcome, tolerance: float, case: str) -> None:
    sizes = {name: float(tensor.double().norm()) for name, tensor in expected.items()}
    # Some gradients should be 0, as a bias's before a norm, and are only the others' rounding noise.
    noise = 1e-3 * max((size for name, size in sizes.items() if name.startswith("the gradient")), default=0)
    for name, size in sizes.items():
        error = float((got[name].double() - expected[name].double()).norm())
        is_gradient = name.startswith("the gradient")
        allowed = _GRADIENT_SLACK * tolerance * (size + noise) if is_gradient else tolerance * size
        if not error <= allowed:
            kind = _GradientMismatch if is_gradient else AssertionError
            raise kind(f"{case}, {name} is off by {error:.3g}, where the reference's has size {size:.3g}")
