"""Our own models' entries in the registry: their presets, their streams and their sizes."""

import copy
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from astm_fast.bindings.streams import parse_streams
from astm_fast.layouts import Layout
from astm_fast.models.agcn import AGCN, AGCN_WIDTHS
from astm_fast.models.astmnet import PAPER_WIDTHS, STGCN, ASTMNet
from astm_fast.models.ctrgcn import CTRGCN
from astm_fast.models.high_order import EMSAGCN, MBAGCN
from astm_fast.models.network import Model
from astm_fast.models.pose_rocket import PoseRocket
from astm_fast.models.pose_tcn import PoseTCN
from astm_fast.models.registry import Arguments, DataShape, ModelSpec, add_model
from astm_fast.models.stgcnpp import STGCNpp

DEFAULT_MODEL = "astmnet"
# The ASTM-Net of a default run on small data. Unlike the other presets, it also sets the head.
QUICK_PRESET, _QUICK = "quick", {"widths": (64, 64, 128), "pooling": "joints"}

_OUR_PRESETS = {"small": (32, 32, 64, 64, 128, 128), "shallow": (96, 96, 192)}
_ASTM_PRESETS = {"paper": PAPER_WIDTHS, "light": PAPER_WIDTHS[:10], **_OUR_PRESETS}
_AGCN_PRESETS = {"paper": AGCN_WIDTHS, **_OUR_PRESETS}

# The widths of each model's presets.
PRESETS: dict[str, Mapping[str, Sequence[int]]] = {
    "astmnet": _ASTM_PRESETS,
    "stgcn": _ASTM_PRESETS,
    "agcn": _AGCN_PRESETS,
    "mb-agcn": _AGCN_PRESETS,
    "ems-agcn": _AGCN_PRESETS,
    "ctrgcn": _AGCN_PRESETS,
    "stgcnpp": _AGCN_PRESETS,
}


class _BuiltIn(ModelSpec):
    built_in = True

    def stored_arguments(self, model: nn.Module, arguments: Mapping[str, Any]) -> Arguments:
        assert isinstance(model, Model)
        return model.config

    def fewest_weights(self, arguments: Mapping[str, Any], layout: Layout) -> float:
        if arguments.get("depth"):  # it would replace the widths, and a `config` never has it
            return math.inf
        widths = arguments["widths"]
        blocks = sum(width * width for width in widths) * arguments.get("temporal_kernel", 1)
        head = widths[-1] * arguments["num_class"]
        inputs = arguments["in_channels"] * max(arguments["num_person"] * layout.num_joints, widths[0])
        embeddings = sum(
            depth * width for depth, width in zip(arguments.get("depths") or (), widths, strict=False)
        )
        return max(blocks, head, inputs, embeddings)


class _SharedInputNorm(_BuiltIn):
    """No weight of ST-GCN++ depends on the number of people."""

    def fewest_weights(self, arguments: Mapping[str, Any], layout: Layout) -> float:
        return super().fewest_weights({**arguments, "num_person": 1}, layout)


class _OneLayer(_BuiltIn):
    """PoseRocket's width counts features, with no square matrix between them."""

    def fewest_weights(self, arguments: Mapping[str, Any], layout: Layout) -> float:
        inputs = arguments["in_channels"] * arguments["num_person"] * layout.num_joints
        return max(arguments["widths"][-1] * arguments["num_class"], inputs)


class _MultiBranch(_BuiltIn):
    """MB-AGCN gives each of two streams a branch, so it has to know where one ends."""

    def data_arguments(self, data: DataShape, streams: str) -> Arguments:
        names = parse_streams(streams)
        if len(names) != 2:
            raise ValueError(
                f"{self.name} takes two streams joined by '+', such as joint9+bone6, not {streams!r}"
            )
        raw_points = {"in_channels": data.dims + data.scored, "scored": data.scored}
        return super().data_arguments(data, streams) | raw_points | {"streams": names, "precomputed": True}


class _MultiStream(_BuiltIn):
    """EMS-AGCN's streams train separately, so its run is an ensemble of plain AGCNs."""

    @property
    def member_model(self) -> str:
        return "agcn"


def _presets(name: str) -> dict[str, Arguments]:
    return {preset: {"widths": widths} for preset, widths in PRESETS[name].items()}


add_model(_BuiltIn("astmnet", ASTMNet, _presets("astmnet") | {QUICK_PRESET: _QUICK}))
add_model(_BuiltIn("stgcn", STGCN, _presets("stgcn")))
add_model(_BuiltIn("agcn", AGCN, _presets("agcn")))
add_model(_MultiBranch("mb-agcn", MBAGCN, _presets("mb-agcn"), streams="joint9+bone6"))
add_model(_MultiStream("ems-agcn", EMSAGCN, _presets("ems-agcn"), streams="joint9,bone9,motion9"))
add_model(_BuiltIn("ctrgcn", CTRGCN, _presets("ctrgcn")))
add_model(_SharedInputNorm("stgcnpp", STGCNpp, _presets("stgcnpp")))
add_model(_BuiltIn("pose-tcn", PoseTCN))
add_model(_OneLayer("pose-rocket", PoseRocket))


def count_flops(model: nn.Module, frames: int = 64, shape: tuple[int, int, int] | None = None) -> int:
    """The floating-point operations in the products of one clip's forward pass, with every slot filled.

    A multiplication and an addition count as two; many papers count them as one.

    Args:
        model: any model that runs on PyTorch's `meta` device.
        frames: T.
        shape: (C, V, M) of its input, which only a built-in model knows itself.

    Example:
        >>> from astm_fast import create_model
        >>> round(count_flops(create_model("astmnet", "quick"), frames=16) / 1e9, 1)
        0.2
    """
    from torch.utils.flop_counter import FlopCounterMode  # imports Triton, which takes long

    shapes_only = copy.deepcopy(model).to("meta", torch.float32).eval()
    if shape is None:
        assert isinstance(model, Model), "only our models know their input"
        shape = model.in_channels, model.num_point, model.num_person
    x = torch.empty(1, shape[0], frames, *shape[1:], device="meta")
    with FlopCounterMode(display=False) as counter:
        shapes_only(x)
    return counter.get_total_flops()
