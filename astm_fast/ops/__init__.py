"""The public ops. Activations are channels-last: `(bodies, frames, joints, channels)`."""

from astm_fast.ops.adaptive_graph import adaptive_graph
from astm_fast.ops.channel_graph import channel_graph
from astm_fast.ops.graph_aggregate import graph_aggregate
from astm_fast.ops.high_order_features import high_order_features
from astm_fast.ops.temporal_branches import temporal_branches
from astm_fast.ops.temporal_conv import temporal_conv

__all__ = [
    "adaptive_graph",
    "channel_graph",
    "graph_aggregate",
    "high_order_features",
    "temporal_branches",
    "temporal_conv",
]
