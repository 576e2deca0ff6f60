"""The modules that the models are made of. They take and return `(bodies, frames, joints, channels)`."""

from astm_fast.nn.block import Block
from astm_fast.nn.shortcuts import Projection, SqueezeExcite
from astm_fast.nn.spatial import ASGM, AdaptiveGraphConv, Graphs, MaskedGraphConv, Spatial
from astm_fast.nn.temporal import TMGM, FourBranches, SixBranches, TemporalConv
from astm_fast.nn.topology import ChannelGraphConv, LearnedGraphConv
from astm_fast.ops.batch_norm import synchronize_norms

__all__ = [
    "ASGM",
    "TMGM",
    "AdaptiveGraphConv",
    "Block",
    "ChannelGraphConv",
    "FourBranches",
    "Graphs",
    "LearnedGraphConv",
    "MaskedGraphConv",
    "Projection",
    "SixBranches",
    "Spatial",
    "SqueezeExcite",
    "TemporalConv",
    "synchronize_norms",
]
