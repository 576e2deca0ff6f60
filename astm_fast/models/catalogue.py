"""Models and presets by name."""

import copy
from typing import Any

import torch

from astm_fast.models.agcn import AGCN, AGCN_WIDTHS
from astm_fast.models.astmnet import PAPER_WIDTHS, STGCN, ASTMNet
from astm_fast.models.high_order import EMSAGCN, MBAGCN
from astm_fast.models.network import Model

_OUR_PRESETS = {"small": (32, 32, 64, 64, 128, 128), "shallow": (64, 64, 128, 128)}
_ASTM_PRESETS = {"paper": PAPER_WIDTHS, "light": PAPER_WIDTHS[:10], **_OUR_PRESETS}
_AGCN_PRESETS = {"paper": AGCN_WIDTHS, **_OUR_PRESETS}

MODELS: dict[str, type[Any]] = {
    "astmnet": ASTMNet,
    "stgcn": STGCN,
    "agcn": AGCN,
    "mb-agcn": MBAGCN,
    "ems-agcn": EMSAGCN,
}
# The widths of each model's presets.
PRESETS = {
    name: _ASTM_PRESETS if issubclass(kind, ASTMNet) else _AGCN_PRESETS for name, kind in MODELS.items()
}


def list_models() -> list[str]:
    return list(MODELS)


def create_model(name: str, preset: str | None = None, **arguments: Any) -> Model:
    """The named model with the widths of `preset` (by default `paper`), unless `arguments` has its own."""
    if name not in MODELS:
        raise ValueError(f"unknown model {name!r}: expected one of {', '.join(MODELS)}")
    if (preset := preset or "paper") not in PRESETS[name]:
        raise ValueError(f"{name} has no preset {preset!r}: expected one of {', '.join(PRESETS[name])}")
    return MODELS[name](**{"widths": PRESETS[name][preset]} | arguments)


def count_flops(model: Model, frames: int = 64) -> int:
    """The floating-point operations in the products of one clip's forward pass, with every slot filled."""
    from torch.utils.flop_counter import FlopCounterMode  # imports Triton, which takes long

    shapes_only = copy.deepcopy(model).to("meta", torch.float32).eval()
    x = torch.empty(1, model.in_channels, frames, model.num_point, model.num_person, device="meta")
    with FlopCounterMode(display=False) as counter:
        shapes_only(x)
    return counter.get_total_flops()
