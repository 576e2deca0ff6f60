"""The ways of running a case in PyTorch, each as a function that takes one step."""

import copy
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from astm_fast import use_backend
from astm_fast.models import freeze
from benchmarks.baseline import Baseline
from benchmarks.workloads import Case, relative_error

OURS = ("ours", "ours-frozen")
REFERENCE = "reference"  # our model without its kernels
PYTORCH_PEERS = ("eager", "channels-last", "compile", "compile-channels-last")


class Outputs(NamedTuple):
    """The logits of a step and, in training, all gradients as one vector in the baseline's order."""

    logits: Tensor
    gradients: Tensor | None = None

    def errors(self, expected: "Outputs") -> list[float]:
        return [
            relative_error(a, b)
            for a, b in zip(self, expected, strict=True)
            if a is not None and b is not None
        ]

    def match_in_float32(self, expected: "Outputs") -> bool:
        """Gradients get more room, because rounding flips some of a deep network's ReLUs.

        The share that flips is about the values' relative error, and each flip adds or drops a whole term of
        a gradient. So gradients err by about the square root of what logits do.
        """
        return all(error <= limit for error, limit in zip(self.errors(expected), (1e-3, 5e-2), strict=False))


class Step:
    """Inference, or forward, backward and fused SGD with Nesterov momentum. Calling it returns the logits."""

    def __init__(
        self,
        contender: str,
        case: Case,
        models: tuple[nn.Module, Baseline],
        device: str = "cpu",
        dtype: torch.dtype = torch.float32,
    ) -> None:
        self.ours, self.training, self.dtype = contender in (*OURS, REFERENCE), case.training, dtype
        # Naming the back end turns a fallback into an error.
        self.backend = REFERENCE if contender == REFERENCE else "cpu" if device == "cpu" else "triton"
        self.original, self.baseline = models[0 if self.ours else 1], models[1]
        self.x, self.labels = (tensor.to(device) for tensor in case.clips())
        self.model = copy.deepcopy(self.original).to(device).train(case.training)
        if contender.endswith("channels-last"):
            self.model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        if contender == "ours-frozen":
            self.model, self.dtype = freeze(self.model, dtype=dtype), torch.float32  # it needs no autocast
        compiled = contender.startswith("compile")
        self.forward = torch.compile(self.model, fullgraph=True, dynamic=False) if compiled else self.model
        if case.training:
            self.optimiser = torch.optim.SGD(
                self.model.parameters(), 1e-3, momentum=0.9, nesterov=True, weight_decay=4e-4, fused=True
            )

    def __call__(self) -> Tensor:
        autocast = torch.autocast(self.x.device.type, self.dtype, enabled=self.dtype != torch.float32)
        if not self.training:
            with use_backend(self.backend), torch.no_grad(), autocast:
                return self.forward(self.x)
        self.optimiser.zero_grad()
        with use_backend(self.backend), autocast:
            logits = self.forward(self.x)
            loss = F.cross_entropy(logits, self.labels)
        loss.backward()
        self.optimiser.step()
        return logits.detach()

    def rewind(self) -> None:
        """Put the first weights back, in place."""
        if self.training:
            self.model.load_state_dict(self.original.state_dict())

    def outputs(self, logits: Tensor) -> Outputs:
        """The results of the step that gave `logits`, on the CPU."""
        if not self.training:
            return Outputs(logits.cpu())
        grads = {key: p.grad.cpu() for key, p in self.model.named_parameters() if p.grad is not None}
        grads = self.baseline.converted(grads) if self.ours else grads
        vector = torch.cat([grads[key].flatten() for key, _ in self.baseline.named_parameters()])
        return Outputs(logits.cpu(), vector)

    def first_outputs(self) -> Outputs:
        self.rewind()
        return self.outputs(self())
