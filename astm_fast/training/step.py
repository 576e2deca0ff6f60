"""One optimisation step: batch, forward, backward, schedule and update. On a GPU it is one CUDA graph.

A graph freezes Python numbers, so all that changes from step to step lives on the device: a step counter,
which picks the batch and the rate, and a log of losses that the host reads only now and then.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from astm_fast import distributed
from astm_fast.training.capture import capture
from astm_fast.training.optimizers import CustomOptimizer, FusedOptimizer, OptimizerFactory

# Given the step counter, an int64 tensor of shape (1,) on the device, returns inputs and labels (N,).
Batches = Callable[[Tensor], tuple[Tensor, Tensor]]
# Given float32 logits (N, classes) and labels (N,), returns the mean loss, a scalar.
Loss = Callable[[Tensor, Tensor], Tensor]

_WARM_UP_STEPS = 2
_SCALER_STATE = ("scale", "_growth_tracker")


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    # A cast cached across a capture would go stale at the next update.
    if dtype == torch.float32:
        return torch.autocast(device.type, enabled=False)
    return torch.autocast(device.type, dtype, cache_enabled=False)


class TrainingStep:
    """Calling it trains `model` on one batch, without waiting for the device.

    Args:
        model: any module from inputs to logits, on its device.
        batches: a function from the step's number, an int64 tensor (1,) on the device, to inputs and labels.
        rates: each step's learning rate. They repeat.
        optimizer: "sgd" (Nesterov), or "adamw", whose first beta is `momentum`; or a function from the model
            to an optimiser of your own. `rates` then multiply its groups' own, and there is no CUDA graph.
        loss: by default the cross-entropy, with `label_smoothing`.
        dtype: of the forward pass. float16 brings loss scaling.
        cuda_graph: on a GPU, capture the whole step once, `batches` included, and replay it.
        average_gradients: every process of the group starts from the first one's weights, and a step takes
            the mean of their gradients. That all-reduce is part of the graph, so call `close` before the
            group is destroyed.
        share: the weight of this process's gradient, where the processes share a batch unevenly.

    Attributes:
        log: (steps, 2) on the device, with the loss and the accuracy at each of the `rates`.

    Example:
        >>> from astm_fast import create_model
        >>> x, labels = torch.randn(4, 3, 16, 25, 2), torch.arange(4)
        >>> step = TrainingStep(create_model("astmnet", widths=(8,)), lambda _: (x, labels), rates=[0.1] * 5)
        >>> for _ in range(5):
        ...     step()
        >>> bool(step.log[-1, 0] < step.log[0, 0])
        True
    """

    def __init__(
        self,
        model: nn.Module,
        batches: Batches,
        rates: Sequence[float],
        *,
        optimizer: str | OptimizerFactory = "sgd",
        momentum: float = 0.9,
        weight_decay: float = 0.0,
        loss: Loss | None = None,
        label_smoothing: float = 0.0,
        dtype: torch.dtype = torch.float32,
        cuda_graph: bool = True,
        share: float = 1.0,
        average_gradients: bool = False,
    ) -> None:
        self.model, self.batches, self.dtype = model, batches, dtype
        self.loss = partial(F.cross_entropy, label_smoothing=label_smoothing) if loss is None else loss
        self.share = share
        self._parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.device = self._parameters[0].device
        self._averaging = average_gradients and distributed.world_size() > 1
        if self._averaging:
            distributed.share_tensors([*model.parameters(), *model.buffers()])
        self.counter = torch.zeros(1, dtype=torch.int64, device=self.device)
        self.rates = torch.tensor(rates, dtype=torch.float32, device=self.device)
        # A row for each step: its mean loss, and the share of its clips that it got right.
        self.log = torch.zeros(len(rates), 2, dtype=torch.float32, device=self.device)
        self._updater: FusedOptimizer | CustomOptimizer
        if isinstance(optimizer, str):
            self._updater = FusedOptimizer(optimizer, self._parameters, momentum, weight_decay)
        else:
            self._updater = CustomOptimizer(optimizer, model)
        self.optimizer = self._updater.optimizer
        # What `rates` are multiplied by, in the optimiser's first group.
        self.peak_rate = self._updater.peak_rate
        self._drop_gradients()
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=dtype == torch.float16)
        self._capturing = cuda_graph and self._updater.capturable and self.device.type == "cuda"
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
        for group in self.optimizer.param_groups:
            if group["weight_decay"] != weight_decay:
                group["weight_decay"] = weight_decay
                self._graph = None

    def state(self) -> dict[str, Tensor]:
        """A copy, on the CPU, of all that a step changes outside the model."""
        tensors = {"counter": self.counter} | self._updater.state()
        state = {key: tensor.to("cpu", copy=True) for key, tensor in tensors.items()}
        scaler = self.scaler.state_dict()
        return state | {key: torch.tensor(scaler[key]) for key in _SCALER_STATE if key in scaler}

    def restore(self, state: dict[str, Tensor]) -> None:
        """Take up `state()` again. A captured graph stays valid."""
        self.counter.copy_(state["counter"])
        self._updater.restore(state)
        scaler = {key: state[key].item() for key in _SCALER_STATE if key in state}
        self.scaler.load_state_dict(self.scaler.state_dict() | scaler)

    def warm_up(self) -> None:
        """Compile kernels and create workspaces, then put back weights, statistics, momentum and seeds."""
        weights = {key: tensor.to("cpu", copy=True) for key, tensor in self.model.state_dict().items()}
        state = self.state()
        with torch.random.fork_rng(devices=[self.device] if self.device.type == "cuda" else []):
            # A fresh model's zeros would leave some GPU kernels without a telling first-use check.
            with torch.no_grad():
                for parameter in self._parameters:
                    parameter.add_(torch.randn_like(parameter), alpha=0.05)
            for _ in range(_WARM_UP_STEPS):
                self._run()
                self.restore(state)
        self.model.load_state_dict(weights)

    def _run(self) -> None:
        row = self.counter % len(self.rates)
        self._updater.set_rate(self.rates.index_select(0, row)[0])
        inputs, labels = self.batches(self.counter)
        with autocast(self.device, self.dtype):
            logits = self.model(inputs)
        loss = self.loss(logits.float(), labels)
        if loss.ndim:
            raise ValueError(
                f"the loss must be one number, the batch's mean, not of shape {tuple(loss.shape)}"
            )
        self.scaler.scale(loss * self.share).backward()
        if self._averaging:
            distributed.average_gradients(self._parameters)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self._drop_gradients()
        right = (logits.argmax(1) == labels).float().mean()
        self.log.index_copy_(0, row, torch.stack([loss.detach().float(), right])[None])
        self.counter += 1

    def _capture(self) -> None:
        scaler = self.scaler.state_dict()
        with torch.cuda.device(self.device):
            self._graph = capture(self._run, self.warm_up, self.device, together=self._averaging)
        if self._graph is None:  # the device ran nothing, but Python may have stopped anywhere in the step
            self._capturing = False
            self._drop_gradients()
            self.scaler = torch.amp.GradScaler(self.device.type, enabled=self.scaler.is_enabled())
            self.scaler.load_state_dict(scaler)

    def _drop_gradients(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None
