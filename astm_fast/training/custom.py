"""A loss and an optimiser of the user's own. Settings call each "custom", since a run stores no code."""

from functools import partial
from typing import Any

from torch import nn
from torch.optim import Optimizer

from astm_fast.training.settings import Settings


def custom_parts(loss: Any, optimizer: Any) -> dict[str, Any]:
    """Those of `train`'s two arguments that are code rather than a setting's value, by their names."""
    if isinstance(loss, type):
        raise ValueError(f"loss must be a function or a module; did you mean {loss.__name__}()?")
    if isinstance(loss, nn.Module) and any(parameter.requires_grad for parameter in loss.parameters()):
        raise ValueError(
            "the loss has parameters, which would be neither trained nor saved; put them in the model"
        )
    maker = optimizer.func if isinstance(optimizer, partial) else optimizer
    if isinstance(maker, Optimizer) or (isinstance(maker, type) and issubclass(maker, Optimizer)):
        raise ValueError(
            "optimizer must be a function of the model, such as "
            "lambda model: torch.optim.RMSprop(model.parameters(), lr=0.001)"
        )
    return {name: part for name, part in {"loss": loss, "optimizer": optimizer}.items() if callable(part)}


def require_custom_parts(settings: Settings, parts: dict[str, Any]) -> None:
    for name in ("loss", "optimizer"):
        if getattr(settings, name) == "custom" and name not in parts:
            raise ValueError(
                f"this run's {name} is your own, and a run stores no code; "
                f"pass it in Python, as in astm_fast.train(..., {name}=...)"
            )
