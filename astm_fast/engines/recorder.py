"""Records a PyTorch model for the native engine, in the form that `engines.native.reading` describes."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from astm_fast.backends import recording
from astm_fast.backends.primitive import run
from astm_fast.bindings.program import Slot
from astm_fast.engines.native.reading import VERSION
from astm_fast.kernels.interface import SHIFT, Activation, Weight
from astm_fast.models import EMSAGCN, MBAGCN, freeze
from astm_fast.models.chain import through
from astm_fast.models.frame_head import FrameHead
from astm_fast.models.frozen import own_class
from astm_fast.models.joint_head import JointHead
from astm_fast.models.network import Network
from astm_fast.models.pose_rocket import StandardisedLinear
from astm_fast.nn.layer import is_closed, treats_bodies_alike
from astm_fast.ops.activate import Activate, add_relu, materialize
from astm_fast.ops.batch_norm import identity_affine, is_plain_norm
from astm_fast.ops.channel_graph import FrameMean
from astm_fast.ops.context import Context
from astm_fast.ops.hooks import is_untouched
from astm_fast.ops.temporal_conv import project
from astm_fast.ops.weights import by_tap

# PyTorch's own modules in the built-in models.
_TORCH_MODULES = nn.ModuleList, nn.ParameterList, nn.BatchNorm1d, nn.SyncBatchNorm, nn.Linear, nn.Dropout

Json = dict[str, Any]


@torch.no_grad()
def record_model(model: nn.Module, frames: int) -> tuple[Json, dict[str, np.ndarray]]:
    """The kernel calls and the weights with which `NativeModel` gives the answers of `model` in eval mode.

    Args:
        model: a built-in model, with one of our heads. It is left as it is. One with a
            module, a method or a hook of one's own raises `ValueError`, since a recording holds no code.
        frames: the length T of the clips that the recording will take.

    Returns:
        The program, in JSON's types, and its float32 weights by name.

    Example:
        >>> program, weights = record_model(astm_fast.create_model("astmnet", num_class=5), frames=64)
        >>> program["input_shape"]
        [3, 64, 25, 2]
    """
    frozen: Any = freeze(model).to("cpu", torch.float32)
    if obstacle := _obstacle(frozen):
        raise ValueError(
            f"cannot export {own_class(model).__name__} for the native engine, which runs only the built-in "
            f"models, as they are built: {obstacle}"
        )
    recorder, config = _Recorder(frames), frozen.config

    def streams(names: Sequence[str]) -> Json:
        return {"layout": frozen.layout.to_dict(), "names": list(names), "scored": bool(config["scored"])}

    if isinstance(frozen, EMSAGCN):
        members: Any = zip(frozen.members, config["streams"], config["weights"], strict=True)
        networks = [recorder.network(member, streams([name]), factor) for member, name, factor in members]
    elif isinstance(frozen, MBAGCN) and not config["precomputed"]:
        networks = [recorder.network(frozen, streams(config["streams"]))]
    else:
        networks = [recorder.network(frozen)]
    shape = frozen.in_channels, frames, frozen.num_point, frozen.num_person
    return {"version": VERSION, "input_shape": list(map(int, shape)), "networks": networks}, recorder.weights


def _obstacle(model: nn.Module) -> str | None:
    """What the model does that a recording would leave out, if anything."""
    if not isinstance(model, Network | EMSAGCN):
        return "it is not one of them"
    for name, module in model.named_modules():
        kind, where = own_class(module), name or "the model"
        if kind not in _TORCH_MODULES and not kind.__module__.startswith("astm_fast."):
            return f"{where} is of the class {kind.__name__}"
        replaced = any(callable(value) and hasattr(kind, key) for key, value in vars(module).items())
        if replaced or not (is_untouched(module) or kind is nn.ParameterList):  # which is never called
            return f"{where} has a hook or a replaced method"
    networks: Any = model.members if isinstance(model, EMSAGCN) else [model]
    misplaced = {module for network in networks for module in _misplaced(network)}
    found = (name for name, module in model.named_modules() if module in misplaced)
    return next((f"{name} is not what the built-in models have in that place" for name in found), None)


def _misplaced(network: Network) -> list[nn.Module]:
    """The parts that are of a known class, but that no kernel takes where they stand."""
    head, layers = network.head, [layer for chain in network._chains() for layer in chain]
    linear = [] if isinstance(head, JointHead | StandardisedLinear) else [head]
    if isinstance(head, FrameHead):
        linear, layers = [head.reduce, head.classifier], [*layers, *head.context]
    norms = network._input_norms()
    return [
        *(norm for norm in norms if not is_plain_norm(norm)),
        *(layer for layer in layers if not is_closed(layer)),
        *(module for module in (*norms, *layers) if not treats_bodies_alike(module, apart=True)),
        *(layer for layer in linear if type(layer) is not nn.Linear),
        *([] if type(network.drop_out) is nn.Dropout else [network.drop_out]),
    ]


class _Recorder:
    """Gathers the weights of the networks that it records."""

    def __init__(self, frames: int) -> None:
        self.frames = frames
        self.weights: dict[str, np.ndarray] = {}

    def network(self, network: Network, streams: Json | None = None, factor: float = 1.0) -> Json:
        head = network.head
        x = torch.zeros(1, network.in_channels, 1, network.num_point, network.num_person, dtype=torch.float32)
        zeros = torch.zeros_like(network._features(x), dtype=torch.float64)
        # An input norm is an affine map of each value, so two inputs show it, whatever its axes' order is.
        exact = copy.deepcopy(network).double()
        at_zero, at_one = exact._to_bodies(zeros), exact._to_bodies(zeros + 1)
        shift = torch.cat(at_zero, 3)

        def blocks(context: Context, *inputs: Tensor) -> Tensor:
            bodies, _ = network._through_blocks(inputs, context, through)
            if isinstance(head, JointHead):
                halves = head.pool(bodies).view(1, -1, 1, bodies.shape[3])
                return recording.noted(context.backend, "halves", halves, x=bodies)
            return bodies if isinstance(head, FrameHead) else run(context.backend, FrameMean(bodies, None))

        def logits(context: Context, pooled: Tensor) -> Tensor:
            if isinstance(head, JointHead | StandardisedLinear):
                matrix, bias = context.remember(head, head.as_linear)
                out = head(pooled.flatten(1))[:, None, None]
                return recording.noted(context.backend, "linear", out, x=pooled, matrix=matrix, bias=bias)
            return (_frame_head if isinstance(head, FrameHead) else _linear)(head, pooled, context)

        body_shapes = [(1, self.frames, *part.shape[2:]) for part in at_zero]
        blocks_program, (_, steps, _, width) = self._program(blocks, body_shapes)
        spread = head.spread(torch.eye(steps)[None])[0] if isinstance(head, FrameHead) else None
        return {
            "streams": streams,
            "scale": self._weight(torch.cat(at_one, 3) - shift),
            "shift": self._weight(shift),
            "blocks": blocks_program,
            "head": self._program(logits, [(1, steps, 1, width)])[0],
            "spread": None if spread is None else self._weight(spread),
            "factor": float(factor),
        }

    def _program(
        self, function: Callable[..., Tensor], shapes: Sequence[Sequence[int]]
    ) -> tuple[Json, tuple[int, ...]]:
        """What `function(context, *inputs)` does to inputs of these shapes, and the shape of its result."""
        context = Context(recording.NAME, torch.float32, constants={})
        inputs = [torch.zeros(shape, dtype=torch.float32) for shape in shapes]
        trace = recording.trace(lambda *inputs: function(context, *inputs), inputs)
        if trace is None:
            raise ValueError("cannot export the model for the native engine: part of it has no CPU kernel")
        names: dict[Slot, str] = {}

        def described(value: Any) -> Any:
            if isinstance(value, Weight):
                value = value.value
            if isinstance(value, tuple):
                return [described(item) for item in value]
            if isinstance(value, Slot):
                return names.setdefault(value, f"x{len(names)}")
            return self._weight(value) if isinstance(value, Tensor) else value

        program = {
            "inputs": {described(slot): list(slot.shape) for slot in trace.inputs},
            "steps": [
                {
                    "kernel": step.kernel,
                    "inputs": {field: described(value) for field, value in step.inputs.items()},
                    "outputs": [[described(slot), list(slot.shape)] for slot in step.outputs],
                }
                for step in trace.steps
            ],
            "result": described(trace.result),
        }
        return program, trace.result.shape

    def _weight(self, tensor: Tensor) -> str:
        name = f"w{len(self.weights)}"
        self.weights[name] = np.array(tensor.numpy(force=True), np.float32, order="C")
        return name


def _plus(x: Tensor, bias: Tensor | None, residual: Tensor | None, context: Context) -> Tensor:
    def make_affine() -> Tensor:
        affine = identity_affine(x.shape[3], x.device)
        affine[SHIFT] = 0 if bias is None else bias
        return affine

    affine = context.remember(("plus", bias, x.shape[3]), make_affine)
    return run(context.backend, Activate(x, Activation(affine, residual), relu=False, bodies=None))


def _linear(layer: Any, x: Tensor, context: Context) -> Tensor:
    """An `nn.Linear`, on the kernels."""
    return _plus(
        project(context.backend, x, context.weight(layer.weight, by_tap), None), layer.bias, None, context
    )


def _frame_head(head: Any, x: Tensor, context: Context) -> Tensor:
    """`FrameHead.forward` up to its `spread`, on the kernels."""
    x = _linear(head.reduce, x, context)
    for layer in head.context:
        x = _plus(x, None, materialize(add_relu(layer._compute(x, context), None, context), context), context)
    return _linear(head.classifier, x, context)
