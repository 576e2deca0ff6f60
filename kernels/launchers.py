"""The launcher of each primitive, by name."""

from collections.abc import Callable

from torch import Tensor

from astm_fast.kernels.activate import activate, activate_backward
from astm_fast.kernels.adaptive_graph import adaptive_graph
from astm_fast.kernels.adaptive_graph_backward import adaptive_graph_backward
from astm_fast.kernels.batch_norm import merge_moments, norm_affine
from astm_fast.kernels.graph_aggregate import graph_aggregate
from astm_fast.kernels.graph_aggregate_backward import graph_aggregate_backward
from astm_fast.kernels.temporal_branches import temporal_branches
from astm_fast.kernels.temporal_branches_backward import temporal_branches_backward
from astm_fast.kernels.temporal_conv import temporal_conv, temporal_conv_backward
from astm_fast.kernels.weights import cast_weights

_ALL: list[Callable[..., Tensor | None]] = [
    activate,
    activate_backward,
    adaptive_graph,
    adaptive_graph_backward,
    cast_weights,
    graph_aggregate,
    graph_aggregate_backward,
    merge_moments,
    norm_affine,
    temporal_branches,
    temporal_branches_backward,
    temporal_conv,
    temporal_conv_backward,
]
LAUNCHERS = {launcher.__name__: launcher for launcher in _ALL}
