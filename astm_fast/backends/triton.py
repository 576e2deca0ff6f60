"""The GPU back end: the primitives of `astm_fast.kernels`."""

from collections.abc import Sequence

import torch
import triton
from torch import Tensor

from astm_fast.kernels import launch
from astm_fast.kernels.activate import activate, activate_backward
from astm_fast.kernels.adaptive_graph import adaptive_graph
from astm_fast.kernels.adaptive_graph_backward import adaptive_graph_backward
from astm_fast.kernels.batch_norm import norm_affine
from astm_fast.kernels.graph_aggregate import graph_aggregate, graph_aggregate_backward
from astm_fast.kernels.temporal_branches import temporal_branches, temporal_branches_backward
from astm_fast.kernels.temporal_conv import temporal_conv, temporal_conv_backward

__all__ = [
    "activate",
    "activate_backward",
    "adaptive_graph",
    "adaptive_graph_backward",
    "empty",
    "graph_aggregate",
    "graph_aggregate_backward",
    "norm_affine",
    "pack",
    "temporal_branches",
    "temporal_branches_backward",
    "temporal_conv",
    "temporal_conv_backward",
    "why_not",
]

MAX_JOINTS = 64
# The compute capabilities and Triton releases with which the whole test suite has passed on real hardware.
_PROVEN: set[tuple[tuple[int, ...], tuple[int, ...]]] = set()
_RELEASE = tuple(int(part) for part in triton.__version__.split(".")[:2])


def why_not(device: torch.device, dtype: torch.dtype, joints: int) -> str | None:
    if dtype not in (torch.float32, torch.float16, torch.bfloat16):
        return f"the Triton kernels take float32, float16 and bfloat16, not {dtype}"
    if joints > MAX_JOINTS:
        return f"the Triton kernels take up to {MAX_JOINTS} joints, not {joints}"
    if launch.INTERPRETED:
        return "Triton's interpreter computes bfloat16 wrongly" if dtype == torch.bfloat16 else None
    if device.type != "cuda" or torch.version.hip:
        return f"the Triton kernels need an NVIDIA GPU, and the input is on {device}"
    if (capability := torch.cuda.get_device_capability(device)) < (8, 0):
        return "the Triton kernels need sm_80 or later, not sm_{}{}".format(*capability)
    return None


def is_proven(device: torch.device) -> bool:
    return (torch.cuda.get_device_capability(device), _RELEASE) in _PROVEN


def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    return launch.empty(shape, dtype, device)


def pack(weight: Tensor) -> None:
    """The kernels read weights as they are."""
