"""The optimiser of a training step, ours or the user's: its rate, and its state as named tensors."""

import inspect
import json
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

# Given the model, on its device, returns an optimiser of its parameters.
OptimizerFactory = Callable[[nn.Module], Optimizer]


class FusedOptimizer:
    """Nesterov's SGD, or AdamW. Its rate and its state are on the device, so a CUDA graph can hold it.

    The state is made at once, as zeros. That equals a fresh optimiser's, and no step is a special first.
    """

    capturable = True
    # What a scheduled rate is multiplied by.
    peak_rate = 1.0

    def __init__(
        self, name: str, parameters: list[nn.Parameter], momentum: float, weight_decay: float
    ) -> None:
        self._parameters = parameters
        self._rate = rate = torch.ones((), dtype=torch.float32, device=parameters[0].device)
        self.optimizer: Optimizer
        if name == "sgd":
            self.optimizer = torch.optim.SGD(
                parameters, rate, momentum, weight_decay=weight_decay, nesterov=momentum > 0, fused=True
            )
            if momentum:
                for parameter in parameters:
                    self.optimizer.state[parameter] = {"momentum_buffer": torch.zeros_like(parameter)}
        elif name == "adamw":
            betas = (momentum, 0.999)
            self.optimizer = torch.optim.AdamW(
                parameters, rate, betas, weight_decay=weight_decay, fused=True, capturable=rate.is_cuda
            )
            for parameter in parameters:
                self.optimizer.state[parameter] = {
                    "step": torch.zeros_like(rate),
                    "exp_avg": torch.zeros_like(parameter),
                    "exp_avg_sq": torch.zeros_like(parameter),
                }
        else:
            raise ValueError(f"unknown optimizer {name!r}; expected sgd, adamw or a function of the model")

    def set_rate(self, rate: Tensor) -> None:
        self._rate.copy_(rate)

    def state(self) -> dict[str, Tensor]:
        return {
            f"{index}.{key}": tensor
            for index, parameter in enumerate(self._parameters)
            for key, tensor in self.optimizer.state[parameter].items()
        }

    def restore(self, state: dict[str, Tensor]) -> None:
        """It copies in place, so that a captured graph stays valid."""
        for key, tensor in self.state().items():
            tensor.copy_(state[key])


class CustomOptimizer:
    """The user's optimiser. The rate that each of its groups starts with is the peak of the schedule."""

    capturable = False

    def __init__(self, factory: OptimizerFactory, model: nn.Module) -> None:
        self.optimizer = factory(model)
        if not isinstance(self.optimizer, Optimizer):
            raise ValueError(f"the optimizer function must return a torch Optimizer, not {self.optimizer!r}")
        closure = inspect.signature(self.optimizer.step).parameters.get("closure")
        if closure is not None and closure.default is closure.empty:
            raise ValueError(
                f"{type(self.optimizer).__name__} needs a closure, but a step computes its loss only once"
            )
        own = set(model.parameters())
        if not all(
            parameter in own for group in self.optimizer.param_groups for parameter in group["params"]
        ):
            raise ValueError("the optimizer has parameters that are not those of the model that it was given")
        # Some optimisers choose their own rate, and have none to schedule.
        self._peaks = [float(group.get("lr") or 0) for group in self.optimizer.param_groups]
        self.peak_rate = self._peaks[0]
        self._kind = type(self.optimizer).__name__

    def set_rate(self, rate: Tensor) -> None:
        share = float(rate)
        for group, peak in zip(self.optimizer.param_groups, self._peaks, strict=True):
            if peak:
                group["lr"] = peak * share

    def state(self) -> dict[str, Tensor]:
        """Its `state_dict` with no pickle: the tensors by number, and the rest as the bytes of JSON."""
        tensors: dict[str, Tensor] = {}
        outline = [self._kind, self._peaks, _to_json(self.optimizer.state_dict(), tensors)]
        text = bytearray(json.dumps(outline), "utf-8")
        return tensors | {"outline": torch.frombuffer(text, dtype=torch.uint8)}

    def restore(self, state: dict[str, Tensor]) -> None:
        kind, peaks, outline = json.loads(state["outline"].numpy().tobytes())
        if (kind, peaks) != (self._kind, self._peaks):
            raise ValueError(
                f"training began with the optimizer {kind} at the rates {peaks}, and cannot go on with "
                f"{self._kind} at {self._peaks}"
            )
        self.optimizer.load_state_dict(_from_json(outline, state))


def _to_json(value: Any, tensors: dict[str, Tensor]) -> Any:
    """Tensors move into `tensors`. What JSON lacks or would change becomes `{its kind: its content}`."""
    if isinstance(value, Tensor):
        key = str(len(tensors))
        tensors[key] = value
        return {"tensor": key}
    if isinstance(value, dict):
        return {"dict": [[key, _to_json(item, tensors)] for key, item in value.items()]}
    if isinstance(value, tuple):
        return {"tuple": [_to_json(item, tensors) for item in value]}
    if isinstance(value, list):
        return [_to_json(item, tensors) for item in value]
    if value is None or isinstance(value, int | float | str):
        return value
    raise ValueError(f"the optimizer's state holds a {type(value).__name__}, which a checkpoint cannot")


def _from_json(value: Any, tensors: dict[str, Tensor]) -> Any:
    match value:
        case {"tensor": key}:
            return tensors[key].clone()
        case {"dict": pairs}:
            return {key: _from_json(item, tensors) for key, item in pairs}
        case {"tuple": items}:
            return tuple(_from_json(item, tensors) for item in items)
        case list():
            return [_from_json(item, tensors) for item in value]
    return value
