"""Any model of a run, frozen, with the embedding and the graphs that a plain `nn.Module` does not offer."""

from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from astm_fast.models import Model, freeze
from astm_fast.models.network import Network
from astm_fast.nn import Graphs

# Prototypes hold a square matrix of the embedding's width.
_WIDEST_EMBEDDING = 2048
# What the classifiers have read in the current call. Each thread has its own.
_classifier_inputs: ContextVar[list[Tensor] | None] = ContextVar("classifier_inputs", default=None)


class MemberModel:
    """`module` is a frozen copy of `model` on `device`. Threads may share it.

    The embedding of one of our models is its `embed`. That of any other is the input of its classifier: the
    last `nn.Linear` that it calls with `num_class` outputs and a row for each clip. Without one, it is the
    logits themselves.
    """

    def __init__(self, model: nn.Module, num_class: int, device: torch.device) -> None:
        self.module: Any = freeze(model).to(device)
        self._has_embed = isinstance(model, Model) and type(model).embed is not Model.embed
        self._ends_with_head = self._has_embed and _runs_network_forward(model)
        if not self._has_embed:
            for layer in self.module.modules():
                if _may_be_classifier(layer, num_class):
                    layer.register_forward_pre_hook(_note_input)

    @torch.no_grad()
    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Logits (N, classes) and embeddings (N, width) of the model input `x` (N, C, T, V, M)."""
        if self._ends_with_head:
            embeddings = self.module.embed(x)
            return self.module.head(self.module.drop_out(embeddings)), embeddings

        inputs: list[Tensor] = []
        token = _classifier_inputs.set(inputs)
        try:
            logits = self.module(x.clone())  # other members read `x` too, and this one may work in place
        finally:
            _classifier_inputs.reset(token)
        if self._has_embed:
            return logits, self.module.embed(x)
        by_clip = [features for features in inputs if features.shape[:-1] == (len(x),)]
        return logits, by_clip[-1] if by_clip else logits

    def graphs(self, x: Tensor) -> list[Graphs]:
        """As `Model.graphs`. Any other module has none."""
        has_graphs = isinstance(self.module, Model) and type(self.module).graphs is not Model.graphs
        return self.module.graphs(x) if has_graphs else []


def _runs_network_forward(model: nn.Module) -> bool:
    """Whether calling the model does nothing but apply its head to its embedding."""
    altered = "forward" in vars(model) or model._forward_hooks or model._forward_pre_hooks
    return type(model).forward is Network.forward and not altered


def _may_be_classifier(layer: nn.Module, num_class: int) -> bool:
    if not isinstance(layer, nn.Linear):
        return False
    return layer.out_features == num_class and layer.in_features <= _WIDEST_EMBEDDING


def _note_input(layer: nn.Module, arguments: tuple[Tensor, ...]) -> None:
    if not torch.compiler.is_compiling() and (inputs := _classifier_inputs.get()) is not None:
        inputs.extend(arguments[:1])
