"""Any model of a run, frozen, with the embedding and the graphs that a plain `nn.Module` does not offer."""

from contextlib import nullcontext
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from astm_fast.models import freeze
from astm_fast.models.network import Network
from astm_fast.nn import Graphs
from astm_fast.nn.spatial import collecting_graphs

# Prototypes hold dozens of vectors of the embedding's width. A judgement.
_WIDEST_EMBEDDING = 2048
# What the classifiers have read in the current call. Each thread has its own.
_classifier_inputs: ContextVar[list[Tensor] | None] = ContextVar("classifier_inputs", default=None)


class MemberModel:
    """`module` is a frozen copy of `model` on `device`. Threads may share it.

    The embedding of one of our models is the input of its `head`. That of any other is the input of the last
    `nn.Linear` that it calls with `num_class` outputs and a row for each clip. Without one, it is the logits.
    """

    def __init__(
        self, model: nn.Module, num_class: int, device: torch.device, dtype: torch.dtype = torch.float32
    ) -> None:
        self.module: Any = freeze(model, dtype).to(device)
        # `freeze` sets the precision of our own models only.
        self._autocasts = dtype == torch.bfloat16 and not isinstance(model, Network)
        self._ends_with_head = _runs_network_forward(model)
        if self._ends_with_head:
            return
        if isinstance(self.module, Network):
            classifiers = [self.module.head]
        else:
            classifiers = [layer for layer in self.module.modules() if _may_be_classifier(layer, num_class)]
        for classifier in classifiers:
            classifier.register_forward_pre_hook(_note_input)

    @torch.no_grad()
    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Logits (N, classes) and embeddings (N, width) of the model input `x` (N, C, T, V, M)."""
        if self._ends_with_head:
            embeddings = self.module.embed(x)
            return self.module.head(self.module.drop_out(embeddings)), embeddings

        inputs: list[Tensor] = []
        token = _classifier_inputs.set(inputs)
        try:
            with torch.autocast(x.device.type, torch.bfloat16) if self._autocasts else nullcontext():
                logits = self.module(x.clone())  # other members read `x` too, and this one may work in place
        finally:
            _classifier_inputs.reset(token)
        by_clip = [features for features in inputs if features.shape[:-1] == x.shape[:1]]
        return logits, by_clip[-1] if by_clip else logits

    def graphs(self, x: Tensor) -> list[Graphs]:
        """Those of each of our spatial modules in the model, for the first body of `x` (N, C, T, V, M)."""
        with collecting_graphs() as found, torch.inference_mode(False), torch.enable_grad():
            # For an input that needs a gradient, a frozen model replays no recording and skips no body.
            self.module(x.clone().requires_grad_().clone())
        return [
            Graphs(static.detach().cpu(), _first_body(adaptive), fused[0].detach().cpu())
            for static, adaptive, fused in found
        ]


def _first_body(graphs: Tensor | None) -> Tensor | None:
    return None if graphs is None else graphs[0].detach().cpu()


def _runs_network_forward(model: nn.Module) -> bool:
    """Whether calling the model does nothing but apply its head to its embedding."""
    altered = "forward" in vars(model) or model._forward_hooks or model._forward_pre_hooks
    return type(model).forward is Network.forward and not altered


def _may_be_classifier(layer: nn.Module, num_class: int) -> bool:
    if not isinstance(layer, nn.Linear):
        return False
    return layer.out_features == num_class and layer.in_features <= _WIDEST_EMBEDDING


def _note_input(layer: nn.Module, arguments: tuple[Tensor, ...]) -> None:
    if not torch.compiler.is_dynamo_compiling() and (inputs := _classifier_inputs.get()) is not None:
        inputs.extend(arguments[:1])
