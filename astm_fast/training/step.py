"""One optimisation step: batch, forward, backward, schedule and update. On a GPU it is one CUDA graph.

A graph freezes Python numbers, so all that changes from step to step lives on the device: a step counter,
which picks the batch and the rate, and a log of losses that the host reads only now and then.
"""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from astm_fast.training import distributed
from astm_fast.training.capture import capture

# Given the step counter, an int64 tensor of shape (1,) on the device, returns inputs and labels.
Batches = Callable[[Tensor], tuple[Tensor, Tensor]]

_WARM_UP_STEPS = 2
_SCALER_STATE = ("scale", "_growth_tracker")


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    # A cast cached across a capture would go stale at the next update.
    if dtype == torch.float32:
        return torch.autocast(device.type, enabled=False)
    return torch.autocast(device.type, dtype, cache_enabled=False)


class TrainingStep:
    """Calling it trains `model` on one batch, without waiting for the device.

        step = TrainingStep(model.cuda(), lambda counter: (x, labels), rates=[0.1], dtype=torch.bfloat16)
        step()

    `rates` holds each step's learning rate, and repeats. `optimizer` is "sgd" (Nesterov) or "adamw", whose
    first beta is `momentum`. float16 brings loss scaling.

    With `average_gradients`, every process of the group starts from the first one's weights, and a step takes
    the mean of their gradients. That all-reduce is part of the graph. `share` weights this process's gradient
    when they share a batch unevenly. Call `close` before the group is destroyed.
    """

    def __init__(
        self,
        model: nn.Module,
        batches: Batches,
        rates: Sequence[float],
        *,
        optimizer: str = "sgd",
        momentum: float = 0.9,
        weight_decay: float = 0.0,
        label_smoothing: float = 0.0,
        dtype: torch.dtype = torch.float32,
        cuda_graph: bool = True,
        share: float = 1.0,
        average_gradients: bool = False,
    ) -> None:
        self.model, self.batches, self.dtype = model, batches, dtype
        self.label_smoothing, self.share = label_smoothing, share
        parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.device = parameters[0].device
        self._averaging = average_gradients and distributed.world_size() > 1
        if self._averaging:
            distributed.share_tensors([*model.parameters(), *model.buffers()])
        self.counter = torch.zeros(1, dtype=torch.int64, device=self.device)
        self.rates = torch.tensor(rates, dtype=torch.float32, device=self.device)
        # A row for each step: its mean loss, and the share of its clips that it got right.
        self.log = torch.zeros(len(rates), 2, dtype=torch.float32, device=self.device)
        self._rate = self.rates[0].clone()
        self.optimizer = _fused_optimizer(optimizer, parameters, self._rate, momentum, weight_decay)
        self.optimizer.zero_grad(set_to_none=True)
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=dtype == torch.float16)
        self._capturing = cuda_graph and self.device.type == "cuda"
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self) -> None:
        if self._capturing and self._graph is None:
            self._capture()
        if self._graph is None:
            return self._run()
        with torch.cuda.device(self.device):
            self._graph.replay()

    def close(self) -> None:
        """Free the graph. NCCL waits for ever to leave a group while a graph holds one of its collectives."""
        self._graph = None

    def set_weight_decay(self, weight_decay: float) -> None:
        (group,) = self.optimizer.param_groups
        if group["weight_decay"] != weight_decay:
            group["weight_decay"] = weight_decay
            self._graph = None

    def state(self) -> dict[str, Tensor]:
        """A copy, on the CPU, of all that a step changes outside the model."""
        state = {key: tensor.to("cpu", copy=True) for key, tensor in self._tensors().items()}
        scaler = self.scaler.state_dict()
        return state | {key: torch.tensor(scaler[key]) for key in _SCALER_STATE if key in scaler}

    def restore(self, state: dict[str, Tensor]) -> None:
        """Take up `state()` again. It copies in place, so that a captured graph stays valid."""
        for key, tensor in self._tensors().items():
            tensor.copy_(state[key])
        scaler = {key: state[key].item() for key in _SCALER_STATE if key in state}
        self.scaler.load_state_dict(self.scaler.state_dict() | scaler)

    def warm_up(self) -> None:
        """Compile kernels and create workspaces, then put back weights, statistics, momentum and seeds."""
        weights = {key: tensor.to("cpu", copy=True) for key, tensor in self.model.state_dict().items()}
        state = self.state()
        with torch.random.fork_rng(devices=[self.device] if self.device.type == "cuda" else []):
            for _ in range(_WARM_UP_STEPS):
                self._run()
                self.restore(state)
        self.model.load_state_dict(weights)

    def _run(self) -> None:
        row = self.counter % len(self.rates)
        self._rate.copy_(self.rates.index_select(0, row)[0])
        inputs, labels = self.batches(self.counter)
        with autocast(self.device, self.dtype):
            logits = self.model(inputs)
        loss = F.cross_entropy(logits.float(), labels, label_smoothing=self.label_smoothing)
        self.scaler.scale(loss * self.share).backward()
        if self._averaging:
            (group,) = self.optimizer.param_groups
            distributed.average_gradients(group["params"])
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad(set_to_none=True)
        right = (logits.argmax(1) == labels).float().mean()
        self.log.index_copy_(0, row, torch.stack([loss.detach(), right])[None])
        self.counter += 1

    def _capture(self) -> None:
        scaler = self.scaler.state_dict()
        with torch.cuda.device(self.device):
            self._graph = capture(self._run, self.warm_up, self.device, together=self._averaging)
        if self._graph is None:  # the device ran nothing, but Python may have stopped anywhere in the step
            self._capturing = False
            self.optimizer.zero_grad(set_to_none=True)
            self.scaler = torch.amp.GradScaler(self.device.type, enabled=self.scaler.is_enabled())
            self.scaler.load_state_dict(scaler)

    def _tensors(self) -> dict[str, Tensor]:
        (group,) = self.optimizer.param_groups
        return {"counter": self.counter} | {
            f"{i}.{key}": tensor
            for i, parameter in enumerate(group["params"])
            for key, tensor in self.optimizer.state[parameter].items()
        }


def _fused_optimizer(
    name: str, parameters: list[nn.Parameter], rate: Tensor, momentum: float, weight_decay: float
) -> torch.optim.Optimizer:
    """The state is made here, as zeros. That equals a fresh optimiser's, and no step is a special first."""
    optimizer: torch.optim.Optimizer
    if name == "sgd":
        optimizer = torch.optim.SGD(
            parameters, rate, momentum, weight_decay=weight_decay, nesterov=momentum > 0, fused=True
        )
        for parameter in parameters if momentum else ():
            optimizer.state[parameter] = {"momentum_buffer": torch.zeros_like(parameter)}
    elif name == "adamw":
        optimizer = torch.optim.AdamW(
            parameters,
            rate,
            (momentum, 0.999),
            weight_decay=weight_decay,
            fused=True,
            capturable=rate.is_cuda,
        )
        for parameter in parameters:
            optimizer.state[parameter] = {
                "step": torch.zeros_like(rate),
                "exp_avg": torch.zeros_like(parameter),
                "exp_avg_sq": torch.zeros_like(parameter),
            }
    else:
        raise ValueError(f"unknown optimizer {name!r}; expected sgd or adamw")
    return optimizer
