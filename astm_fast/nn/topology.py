"""The spatial modules of ST-GCN++ and CTR-GCN. Both learn their whole graph, and add biases before it."""

from typing import ClassVar

import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import Tensor, nn

from astm_fast.nn.layer import constant, normal
from astm_fast.nn.spatial import Spatial
from astm_fast.ops.activate import Value
from astm_fast.ops.channel_graph import (
    Topology,
    channel_graph_norm,
    embed_reference,
    make_topology,
    refinement_reference,
)
from astm_fast.ops.context import Context
from astm_fast.ops.graph_aggregate import aggregate_norm, pad_graph
from astm_fast.ops.weights import one_matrix


class _BiasBeforeGraph(Spatial):
    """`y[v] = sum over k, u of (weight[k] x[u] + bias[k]) * graph[k, u, v]`."""

    bias: nn.Parameter

    def __init__(self, in_channels: int, out_channels: int, adjacency: ArrayLike) -> None:
        super().__init__(in_channels, out_channels, adjacency, bias=True)

    def _on_graph(self, x: Tensor, graph: Tensor, context: Context) -> Value:
        """On any graph, the bias is the weight of one more channel, which is 1."""
        weight = torch.cat([self.weight, self.bias[..., None]], 2)
        return aggregate_norm(F.pad(x, (0, 1), value=1.0), graph, weight, None, self.norm, context)


class LearnedGraphConv(_BiasBeforeGraph):
    """ST-GCN++'s spatial module: one learned graph for all bodies, which starts as the physical one.

    The shapes and arguments are those of `Spatial`.

    Example:
        >>> from astm_fast.layouts import get_layout
        >>> LearnedGraphConv(16, 32, get_layout("coco17").adjacency())(torch.randn(4, 30, 17, 16)).shape
        torch.Size([4, 30, 17, 32])
    """

    def __init__(self, in_channels: int, out_channels: int, adjacency: ArrayLike) -> None:
        super().__init__(in_channels, out_channels, adjacency)
        self.learned_graph = nn.Parameter(self.physical_graph.clone())

    def static_graph(self) -> Tensor:
        return self.learned_graph

    def _aggregate(self, x: Tensor, for_graph: Tensor, context: Context) -> Value:
        self._show_graphs(x, context)
        static = self.static_graph()

        def through_graph() -> Tensor:
            return (static.sum(1)[:, :, None] * self.bias[:, None]).sum(0, keepdim=True)

        joint_bias = context.remember((self, "joint bias"), through_graph)
        graph = self._for_all_bodies(static, x, context)
        return aggregate_norm(x, graph, self.weight, None, self.norm, context, joint_bias)


class ChannelGraphConv(_BiasBeforeGraph):
    """CTR-GCN's spatial module, on `ops.channel_graph`: a graph for each body and output channel.

    The shapes and the first three arguments are those of `Spatial`. `graph(x)` is the mean over the channels.

    Args:
        depth: that of the joints' embeddings. By default an eighth of `in_channels`, or 8 if that is below 4.
        adaptive: whether the graph that all bodies share is learned.

    Example:
        >>> from astm_fast.layouts import get_layout
        >>> ChannelGraphConv(16, 32, get_layout("coco17").adjacency())(torch.randn(4, 30, 17, 16)).shape
        torch.Size([4, 30, 17, 32])
    """

    _products: ClassVar = {"weight": one_matrix, "embedding": one_matrix}

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        adjacency: ArrayLike,
        depth: int | None = None,
        adaptive: bool = True,
    ) -> None:
        super().__init__(in_channels, out_channels, adjacency)
        if depth is None:
            depth = in_channels // 8 if in_channels >= 32 else 8
        if depth < 1:
            raise ValueError(f"the embeddings need a depth of 1 or more, not {depth}")
        self.embedding = normal(2, self.subsets, depth, in_channels, variance=2 / depth)
        self.embedding_bias = constant(2, self.subsets, depth)
        self.expand = normal(self.subsets, out_channels, depth, variance=2 / out_channels)
        self.expand_bias = constant(self.subsets, out_channels)
        self.alpha = constant(1)
        self.learned_graph = nn.Parameter(self.physical_graph.mT.contiguous()) if adaptive else None

    def static_graph(self) -> Tensor:
        """CTR-GCN reads the physical graph as `[target, source]`, so its edges point the other way."""
        return self.physical_graph.mT if self.learned_graph is None else self.learned_graph

    def _topology(self, context: Context) -> Topology:
        expand, graph_bias = self.alpha * self.expand, self.alpha * self.expand_bias
        return make_topology(self.static_graph(), expand, self.embedding_bias, graph_bias, self.bias, context)

    def _adaptive_graph(self, x: Tensor, context: Context) -> Tensor:
        expand, graph_bias = self.expand.mean(1, keepdim=True), self.expand_bias.mean(1)
        mean = Topology(self.static_graph(), expand, self.embedding_bias.flatten(), graph_bias, self.bias)
        e = embed_reference(x.to(self.embedding.dtype), self.embedding)
        return refinement_reference(e, mean).movedim(4, 2)

    def _graph(self, x: Tensor, context: Context) -> Tensor:
        graph = self.static_graph()[:, None] + self.alpha * self._adaptive_graph(x, context)
        return pad_graph(graph, context)

    def _aggregate(self, x: Tensor, for_graph: Tensor, context: Context) -> Value:
        self._show_graphs(x, context)
        topology = context.remember(self, lambda: self._topology(context))
        return channel_graph_norm(x, self.embedding, self.weight, topology, self.norm, context)
