"""The spatial half of a block: three graph convolutions that differ in where their graph comes from."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import Tensor

from astm_fast.backends.interface import Similarity
from astm_fast.nn.layer import Layer, batch_norm, constant, normal
from astm_fast.nn.shortcuts import Projection
from astm_fast.ops.activate import Value, add_relu
from astm_fast.ops.adaptive_graph import fuse_graph, motion_similarity
from astm_fast.ops.context import Context
from astm_fast.ops.graph_aggregate import aggregate_norm, pad_graph
from astm_fast.ops.weights import by_subset, one_matrix


class Graphs(NamedTuple):
    """A block's graphs, indexed `[..., source, target]`.

    `static` is `A + B`, `(K, V, V)`. `adaptive` is `C` for each body and segment, `(..., K, s, V, V)`, if the
    block has one. `fused` is the graph that the block applies.
    """

    static: Tensor
    adaptive: Tensor | None
    fused: Tensor


class Spatial(Layer):
    """`relu(norm(aggregate(x, graph(x))) + shortcut(x))`, on the physical graph `adjacency`, `(K, V, V)`."""

    physical_graph: Tensor
    products: ClassVar = {"weight": by_subset, "reduce": one_matrix, "embedding": one_matrix}

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        adjacency: ArrayLike,
        bias: bool = False,
        residual: bool = True,
    ) -> None:
        self.adjacency = np.array(adjacency, dtype=np.float64)
        if self.adjacency.ndim != 3 or self.adjacency.shape[1] != self.adjacency.shape[2]:
            raise ValueError(f"expected a graph of shape (K, V, V), not {self.adjacency.shape}")
        super().__init__(in_channels, out_channels, self.adjacency.shape[1])
        self.subsets, self.residual = len(self.adjacency), residual
        graph = torch.tensor(self.adjacency, dtype=torch.get_default_dtype())
        self.register_buffer("physical_graph", graph, persistent=False)
        self.weight = normal(
            self.subsets, out_channels, in_channels, variance=2 / (self.subsets * in_channels)
        )
        self.bias = constant(self.subsets, out_channels) if bias else None
        self.norm = batch_norm(out_channels, gain=1e-6 if residual else 1.0)
        projected = residual and in_channels != out_channels
        self.shortcut = Projection(in_channels, out_channels, bias=bias) if projected else None

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> "Spatial":
        """After a change of dtype the graph is as exact as the new one allows."""
        before = self.physical_graph
        super()._apply(fn, *args, **kwargs)
        if self.physical_graph is not before:
            self.physical_graph = self.physical_graph.new_tensor(self.adjacency)
        return self

    def static_graph(self) -> Tensor:
        raise NotImplementedError

    def adaptive_graph(self, x: Tensor, context: Context) -> Tensor | None:
        """`C` alone."""
        return None

    def graph(self, x: Tensor, context: Context) -> Tensor:
        """The graph to apply, in the form of `pad_graph`."""
        return pad_graph(self.static_graph()[None, :, None].expand(x.shape[0], -1, -1, -1, -1), context)

    def _unpadded(self, graph: Tensor) -> Tensor:
        return graph[..., : self.joints, : self.joints]

    def _adaptive_alone(
        self, x: Tensor, embedding: Tensor, similarity: Similarity, segments: int, context: Context
    ) -> Tensor:
        zeros, ones = torch.zeros_like(self.physical_graph), self.physical_graph.new_ones(self.subsets)
        return self._unpadded(fuse_graph(x, embedding, similarity, zeros, ones, segments, context))

    def compute(self, x: Tensor, context: Context, *aliases: Tensor) -> Value:
        uses: Sequence[Tensor] = aliases or (x, x)
        graph = self.graph(uses[0], context)
        if context.graphs is not None:
            context.graphs.append(
                Graphs(self.static_graph(), self.adaptive_graph(x, context), self._unpadded(graph))
            )
        biases = self.bias
        bias = None if biases is None else context.remember((self, "bias"), lambda: biases.sum(0))
        y = aggregate_norm(x, graph, self.weight, bias, self.norm, context)
        shortcut = uses[1] if self.shortcut is None else self.shortcut(uses[1], context)
        return add_relu(y, shortcut if self.residual else None, context)


class ASGM(Spatial):
    """ASTM-Net's spatial module, on the 3A-Graph `A + B + alpha * C`.

    `graph_parts` names the parts to keep. With `graph_fusion="summed"` the segments' `C` are added up into
    one graph, which is then normalised over the source joint.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        adjacency: ArrayLike,
        reduction: int = 8,
        segments: int = 4,
        graph_parts: str = "ABC",
        graph_fusion: str = "segments",
    ) -> None:
        super().__init__(in_channels, out_channels, adjacency)
        self.parts, self.segments, self.summed = graph_parts.upper(), segments, graph_fusion == "summed"
        if not self.parts or set(self.parts) - set("ABC"):
            raise ValueError(
                f"graph_parts must be one or more of the letters A, B and C, not {graph_parts!r}"
            )
        if graph_fusion not in ("segments", "summed"):
            raise ValueError(f"graph_fusion must be 'segments' or 'summed', not {graph_fusion!r}")
        if reduction < 1 or segments < 1:
            raise ValueError(f"reduction and segments must be 1 or more, not {reduction} and {segments}")
        if "B" in self.parts:
            self.learned_graph = constant(*self.adjacency.shape)
        if "C" in self.parts:
            depth = max(in_channels // reduction, 4)
            self.reduce = normal(self.subsets, depth, in_channels, variance=1 / in_channels)
            self.theta = normal(self.subsets, out_channels, depth, variance=1 / depth)
            self.phi = normal(self.subsets, out_channels, depth, variance=1 / depth)
            self.alpha = constant(self.subsets)

    def static_graph(self) -> Tensor:
        graph = self.physical_graph if "A" in self.parts else torch.zeros_like(self.physical_graph)
        return graph + self.learned_graph if "B" in self.parts else graph

    def adaptive_graph(self, x: Tensor, context: Context) -> Tensor | None:
        if "C" not in self.parts:
            return None
        return self._adaptive_alone(
            x, self.reduce, motion_similarity(self.theta, self.phi), self.segments, context
        )

    def graph(self, x: Tensor, context: Context) -> Tensor:
        if self.summed:
            graph = self.static_graph()[None, :, None].expand(x.shape[0], -1, -1, -1, -1)
            adaptive = self.adaptive_graph(x, context)
            if adaptive is not None:
                graph = graph + self.alpha[:, None, None, None] * adaptive.sum(2, keepdim=True)
            return pad_graph(F.layer_norm(graph.mT, graph.shape[-1:]).mT, context)
        if "C" not in self.parts:
            return super().graph(x, context)
        base, similarity = context.remember(
            self, lambda: (self.static_graph(), motion_similarity(self.theta, self.phi))
        )
        return fuse_graph(x, self.reduce, similarity, base, self.alpha, self.segments, context)


class AdaptiveGraphConv(Spatial):
    """AGCN's spatial module: `A + B + C`, with one `C` a body. `embedding` holds theta, then phi."""

    def __init__(self, in_channels: int, out_channels: int, adjacency: ArrayLike) -> None:
        super().__init__(in_channels, out_channels, adjacency, bias=True)
        depth = max(out_channels // 4, 1)
        self.embedding = normal(2, self.subsets, depth, in_channels, variance=2 / in_channels)
        self.embedding_bias = constant(2, self.subsets, depth)
        self.learned_graph = constant(*self.adjacency.shape, value=1e-6)

    def _similarity(self) -> Similarity:
        return Similarity(1 / self.embedding.shape[2], bias=self.embedding_bias)

    def static_graph(self) -> Tensor:
        return self.physical_graph + self.learned_graph

    def adaptive_graph(self, x: Tensor, context: Context) -> Tensor:
        return self._adaptive_alone(x, self.embedding, self._similarity(), 1, context)

    def graph(self, x: Tensor, context: Context) -> Tensor:
        base, ones = context.remember(
            self, lambda: (self.static_graph(), self.physical_graph.new_ones(self.subsets))
        )
        return fuse_graph(x, self.embedding, self._similarity(), base, ones, 1, context)


class MaskedGraphConv(Spatial):
    """ST-GCN's spatial module: the physical graph times a learned mask, with no shortcut of its own."""

    def __init__(self, in_channels: int, out_channels: int, adjacency: ArrayLike) -> None:
        super().__init__(in_channels, out_channels, adjacency, residual=False)
        self.mask = constant(*self.adjacency.shape, value=1.0)

    def static_graph(self) -> Tensor:
        return self.physical_graph * self.mask
