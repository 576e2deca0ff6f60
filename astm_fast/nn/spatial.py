"""The spatial half of a block: three graph convolutions that differ in where their graph comes from."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike
from torch import Tensor, nn

from astm_fast.backends.recording import noted
from astm_fast.nn.layer import Layer, batch_norm, constant, normal
from astm_fast.nn.shortcuts import Projection, is_closed_projection
from astm_fast.ops.activate import Value, add_relu, materialize
from astm_fast.ops.adaptive_graph import Similarity, fuse_graph, motion_similarity
from astm_fast.ops.batch_norm import is_plain_norm
from astm_fast.ops.context import Context, check_shapes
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


_collected: contextvars.ContextVar[list[Graphs] | None] = contextvars.ContextVar("graphs", default=None)


@contextlib.contextmanager
def collecting_graphs() -> Iterator[list[Graphs]]:
    """A list that gets the graphs of each spatial module that runs meanwhile, in this thread."""
    found: list[Graphs] = []
    token = _collected.set(found)
    try:
        yield found
    finally:
        _collected.reset(token)


class Spatial(Layer):
    """The base of the modules that mix the joints of each frame along a graph.

    It computes `relu(norm(graph_aggregate(x, graph(x), weight)) + shortcut(x))`, from
    `(B, T, V, in_channels)` to `(B, T, V, out_channels)`. For a new kind of graph, override a method below.

    Args:
        adjacency: the physical graph, `(K, V, V)`, indexed `[subset, source, target]`. A *subset* is a kind
            of edge, with weights of its own.
        bias: whether each subset's product has a bias.
        residual: whether the shortcut is added. It is a `Projection` where the width changes.

    Methods:
        static_graph(): `(K, V, V)`, the graph that all bodies share.
        graph(x): `(B, K, s, V, V)`, a graph for each body and each of `s <= T` segments of its frames.

    Example:
        >>> class TwoHops(Spatial):
        ...     def static_graph(self):
        ...         return self.physical_graph + self.physical_graph @ self.physical_graph
        >>> from astm_fast.layouts import get_layout
        >>> TwoHops(16, 32, get_layout("coco17").adjacency())(torch.randn(4, 30, 17, 16)).shape
        torch.Size([4, 30, 17, 32])
    """

    physical_graph: Tensor
    _parts = "norm", "shortcut"
    _products: ClassVar = {"weight": by_subset, "reduce": one_matrix, "embedding": one_matrix}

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
        self.norm: nn.Module = batch_norm(out_channels, gamma=1e-6 if residual else 1.0)
        projected = residual and in_channels != out_channels
        self.shortcut: nn.Module | None = (
            Projection(in_channels, out_channels, bias=bias) if projected else None
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> "Spatial":
        """After a change of dtype the graph is as exact as the new one allows."""
        before = self.physical_graph
        super()._apply(fn, *args, **kwargs)
        if self.physical_graph is not before:
            self.physical_graph = self.physical_graph.new_tensor(self.adjacency)
        return self

    def static_graph(self) -> Tensor:
        """The part of the graph that is the same for every body, `(K, V, V)`."""
        return self.physical_graph

    def graph(self, x: Tensor) -> Tensor:
        """The graph for `x`, `(B, K, s, V, V)`: one for each of `s <= T` equal segments of the frames."""
        context = self._start(x)
        return self._unpadded(self._graph(context.take(x), context))

    def _adaptive_graph(self, x: Tensor, context: Context) -> Tensor | None:
        """The part of the graph that depends on `x`, which the papers call C, if there is one."""
        return None

    def _graph(self, x: Tensor, context: Context) -> Tensor:
        """`graph(x)` in the form of `pad_graph`."""
        return self._for_all_bodies(self.static_graph(), x, context)

    def _for_all_bodies(self, static: Tensor, x: Tensor, context: Context) -> Tensor:
        """`static` for each body of `x`, in the form of `pad_graph`."""
        count = x.shape[0]

        def make() -> Tensor:
            return pad_graph(static[None, :, None].expand(count, -1, -1, -1, -1), context)

        if context.constants is None or not x.is_cpu or torch.compiler.is_compiling():
            return make()
        # A recorded program reads only what was there before it, so fewer bodies get a view of the most.
        kept: dict[int, Tensor] = context.remember((self, "graphs"), dict)
        largest = max(list(kept.values()), key=len, default=None)
        if largest is None or len(largest) < count:
            kept.clear()
            return kept.setdefault(count, make())
        return kept.setdefault(count, largest[:count])

    def _unpadded(self, graph: Tensor) -> Tensor:
        return graph[..., : self.joints, : self.joints]

    def _adaptive_alone(
        self, x: Tensor, embedding: Tensor, similarity: Similarity, segments: int, context: Context
    ) -> Tensor:
        """C, in the form of `pad_graph`."""
        physical = self.physical_graph
        zeros, ones = context.remember(
            (self, "C alone"), lambda: (torch.zeros_like(physical), physical.new_ones(self.subsets))
        )
        return fuse_graph(x, embedding, similarity, zeros, ones, segments, context)

    def _has_our_graph(self) -> bool:
        return type(self).graph is Spatial.graph and "graph" not in self.__dict__

    def _has_our_shortcut(self) -> bool:
        shortcut = self._modules.get("shortcut")
        if shortcut is None:
            return self.in_channels == self.out_channels or not self.residual
        return is_closed_projection(shortcut, self.in_channels, self.out_channels, 1)

    def _runs_our_code(self) -> bool:
        return super()._runs_our_code() and self._has_our_graph()

    def _is_closed(self) -> bool:
        return self._runs_our_code() and is_plain_norm(self.norm) and self._has_our_shortcut()

    def _users_graph(self, x: Tensor, context: Context) -> Tensor:
        graph = self.graph(x)
        pattern = f"B {self.subsets} s {self.joints} {self.joints}"
        sizes = check_shapes(x=(x, "B T V C"), graph=(graph, pattern))
        if sizes["s"] > sizes["T"]:
            raise ValueError(f"expected at most one graph a frame, not {sizes['s']} for {sizes['T']} frames")
        return pad_graph(graph, context)

    def _show_graphs(self, x: Tensor, context: Context, graph: Tensor | None = None) -> None:
        """Hand the graphs to `collecting_graphs`, if it is waiting for them."""
        if not torch.compiler.is_compiling() and (found := _collected.get()) is not None:
            fused = self._unpadded(self._graph(x, context) if graph is None else graph)
            found.append(Graphs(self.static_graph(), self._adaptive_graph(x, context), fused))

    def _aggregate(self, x: Tensor, for_graph: Tensor, context: Context) -> Value:
        """`norm(aggregate(x, graph(x)))` with our own graph. `for_graph` is `x` once more."""
        graph = self._graph(for_graph, context)
        self._show_graphs(x, context, graph)
        return self._on_graph(x, graph, context)

    def _on_graph(self, x: Tensor, graph: Tensor, context: Context) -> Value:
        """`norm(aggregate(x, graph))`, for a graph from `pad_graph`."""
        biases = self.bias
        bias = None if biases is None else context.remember((self, "bias"), lambda: biases.sum(0))
        return aggregate_norm(x, graph, self.weight, bias, self.norm, context)

    def _compute(self, x: Tensor, context: Context, aliases: Sequence[Tensor] = ()) -> Value:
        """`aliases` are `x` twice more, from `fork`. A block gives them, and has found this module closed."""
        closed = len(aliases) > 0
        for_graph, shortcut = aliases if closed else (x, x)
        if closed or self._has_our_graph():
            y = self._aggregate(x, for_graph, context)
        else:
            graph = self._users_graph(x, context)
            self._show_graphs(x, context, graph)
            y = self._on_graph(x, graph, context)
        if not self.residual:
            return add_relu(y, None, context)
        module: Any = self._modules.get("shortcut")
        if closed or self._has_our_shortcut():
            return add_relu(y, shortcut if module is None else module._compute(shortcut, context), context)
        return torch.relu(materialize(y, context) + (x if module is None else module(x.contiguous())))


class ASGM(Spatial):
    """ASTM-Net's spatial module, on the graph `A + B + alpha * C`, which its paper calls the 3A-Graph.

    `A` is the skeleton, `B` is learned, and `C` says how alike two joints move in a segment of the clip.
    The shapes and the first three arguments are those of `Spatial`.

    Args:
        reduction: `in_channels` over the depth of the motion's embedding, which is at least 4.
        segments: the runs of frames that each have a `C` of their own.
        graph_parts: the letters of the parts to keep.
        graph_fusion: with "summed", the segments' `C` are added up into one graph, which is then normalised
            over the source joint.

    Example:
        >>> from astm_fast.layouts import get_layout
        >>> module, x = ASGM(16, 32, get_layout("coco17").adjacency()), torch.randn(2, 30, 17, 16)
        >>> module(x).shape, module.graph(x).shape
        (torch.Size([2, 30, 17, 32]), torch.Size([2, 3, 4, 17, 17]))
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

    def _adaptive_graph(self, x: Tensor, context: Context) -> Tensor | None:
        if "C" not in self.parts:
            return None
        similarity = motion_similarity(self.theta, self.phi)
        return self._unpadded(self._adaptive_alone(x, self.reduce, similarity, self.segments, context))

    def _graph(self, x: Tensor, context: Context) -> Tensor:
        if "C" not in self.parts:
            static = self.static_graph()
            return self._for_all_bodies(_normalised(static) if self.summed else static, x, context)
        base, similarity = context.remember(
            self, lambda: (self.static_graph(), motion_similarity(self.theta, self.phi))
        )
        alpha = self.alpha
        if not self.summed:
            return fuse_graph(x, self.reduce, similarity, base, alpha, self.segments, context)
        adaptive = self._adaptive_alone(x, self.reduce, similarity, self.segments, context)
        total = base[:, None] + alpha[:, None, None, None] * self._unpadded(adaptive).sum(2, keepdim=True)
        graph = pad_graph(_normalised(total), context)
        return noted(context.backend, "summed_graph", graph, adaptive=adaptive, base=base, alpha=alpha)


def _normalised(graph: Tensor) -> Tensor:
    """With mean 0 and variance 1 over the source joint."""
    return F.layer_norm(graph.mT, graph.shape[-1:]).mT


class AdaptiveGraphConv(Spatial):
    """AGCN's spatial module, on the skeleton plus a learned graph plus an attention map for each body.

    The shapes and arguments are those of `Spatial`. The parameter `embedding` holds theta, then phi.

    Example:
        >>> from astm_fast.layouts import get_layout
        >>> AdaptiveGraphConv(16, 32, get_layout("coco17").adjacency())(torch.randn(4, 30, 17, 16)).shape
        torch.Size([4, 30, 17, 32])
    """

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

    def _adaptive_graph(self, x: Tensor, context: Context) -> Tensor:
        return self._unpadded(self._adaptive_alone(x, self.embedding, self._similarity(), 1, context))

    def _graph(self, x: Tensor, context: Context) -> Tensor:
        base, ones = context.remember(
            self, lambda: (self.static_graph(), self.physical_graph.new_ones(self.subsets))
        )
        return fuse_graph(x, self.embedding, self._similarity(), base, ones, 1, context)


class MaskedGraphConv(Spatial):
    """ST-GCN's spatial module: the physical graph times a learned mask, with no shortcut of its own.

    The shapes and arguments are those of `Spatial`.

    Example:
        >>> from astm_fast.layouts import get_layout
        >>> MaskedGraphConv(16, 32, get_layout("coco17").adjacency())(torch.randn(4, 30, 17, 16)).shape
        torch.Size([4, 30, 17, 32])
    """

    def __init__(self, in_channels: int, out_channels: int, adjacency: ArrayLike) -> None:
        super().__init__(in_channels, out_channels, adjacency, residual=False)
        self.mask = constant(*self.adjacency.shape, value=1.0)

    def static_graph(self) -> Tensor:
        return self.physical_graph * self.mask
