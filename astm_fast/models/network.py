"""What all models share: their interface, and the way from clips to features and logits."""

from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn

from astm_fast.models.bodies import body_weights, find_absent, skipping, to_bodies
from astm_fast.models.chain import Chain, Output, through
from astm_fast.models.graph import GraphLike, resolve_graph
from astm_fast.nn import Graphs
from astm_fast.nn.layer import any_parameter, treats_bodies_alike
from astm_fast.nn.spatial import collecting_graphs
from astm_fast.ops.context import Context, check_shapes, start_context

# In inference on a CPU, bodies go through the network in groups of about this many rows (frames x joints)
# for each thread. It is a judgement: two bodies of 64 frames and 25 joints.
_CACHED_ROWS = 3200

# From the last block's bodies, `(B, T, V, width)`, to a feature of each, `(B, ...)`.
Pool = Callable[[Tensor], Tensor]


class PoolingHead(nn.Module):
    """A head that pools in its own way. Any other module as `model.head` reads the mean, `(N, width)`."""

    def pool(self, bodies: Tensor) -> Tensor:
        """From `(B, T, V, width)` to `(B, features)`. `forward` gets its mean over a clip's people."""
        raise NotImplementedError


def _mean(bodies: Tensor) -> Tensor:
    return bodies.mean((1, 2))


def _unpooled(bodies: Tensor) -> Tensor:
    return bodies


class Model(nn.Module):
    """What every built-in model is: a module from clips `(N, C, T, V, M)` to logits `(N, num_class)`.

    T may be any length, and an absent person is all zeros. Input of another shape is a `ValueError`.

    Attributes:
        config: the constructor's arguments, apart from the graph.

    Methods:
        forward_features(x): the last block's output `(N, M, steps, V, width)`, before any pooling.
        embed(x): the pooled feature `(N, width)` that the classifier reads.
        graphs(x): each block's graphs; those that depend on the input are `(N, M, K, s, V, V)`.

    Example:
        >>> from astm_fast import create_model
        >>> model, x = create_model("astmnet", widths=(8, 16)), torch.randn(4, 3, 16, 25, 2)
        >>> model.forward_features(x).shape, model.embed(x).shape
        (torch.Size([4, 2, 8, 25, 16]), torch.Size([4, 16]))
    """

    def __init__(
        self,
        graph: GraphLike,
        graph_args: Mapping[str, Any] | None,
        num_point: int | None,
        num_class: int,
        num_person: int,
        in_channels: int,
        drop_out: float,
        widths: Sequence[int],
        options: Mapping[str, Any],
    ) -> None:
        super().__init__()
        counts = {"num_class": num_class, "num_person": num_person, "in_channels": in_channels}
        for name, count in counts.items():
            if not isinstance(count, Integral) or count < 1:
                raise ValueError(f"{name} must be a whole number of 1 or more, not {count!r}")
        if not len(widths) or any(not isinstance(n, Integral) or n < 4 or n % 4 for n in widths):
            raise ValueError(f"widths must be one or more positive multiples of 4, not {list(widths)}")
        self.layout, self.adjacency = resolve_graph(graph, graph_args, num_point)
        self.num_point, self.num_person, self.in_channels = self.adjacency.shape[1], num_person, in_channels
        self.config: dict[str, Any] = {name: int(count) for name, count in counts.items()}
        self.config |= {"drop_out": drop_out, "widths": [int(width) for width in widths], **options}

    def forward_features(self, x: Tensor) -> Tensor:
        """The last block's output for clips `(N, C, T, V, M)`, before any pooling and without the head.

        It is `(N, M, steps, V, width)`, where `steps` is what the blocks' strides leave of the T frames.
        """
        raise NotImplementedError

    def embed(self, x: Tensor) -> Tensor:
        """The pooled feature of each clip, which the classifier reads: `(N, C, T, V, M)` to `(N, width)`."""
        raise NotImplementedError

    def graphs(self, x: Tensor) -> list[Graphs]:
        """Each block's graphs for the clips `x`; those that depend on the input are `(N, M, K, s, V, V)`."""
        raise NotImplementedError

    def _check(self, x: Tensor) -> None:
        try:
            check_shapes(x=(x, f"B {self.in_channels} T {self.num_point} {self.num_person}"))
        except ValueError as error:
            raise ValueError(f"{error}; the axes are clips, channels, frames, joints and people") from None


class Network(Model):
    """A model of input norms, blocks and a head, which may be swapped. It keeps nothing between calls.

    A subclass with several input norms or lists of blocks overrides the four methods that name them.
    """

    input_norm: nn.Module
    blocks: nn.ModuleList

    def _add_head(self) -> None:
        self.drop_out: nn.Module = nn.Dropout(self.config["drop_out"])
        self.head: nn.Module = nn.Linear(self.config["widths"][-1], self.config["num_class"])

    def _new_input_norm(self, channels: int) -> nn.BatchNorm1d:
        return nn.BatchNorm1d(self.num_person * self.num_point * channels)

    def _features(self, x: Tensor) -> Tensor:
        return x

    def _input_norms(self) -> list[nn.Module]:
        return [self.input_norm]

    def _chains(self) -> list[nn.ModuleList]:
        return [self.blocks]

    def _to_bodies(self, x: Tensor) -> list[Tensor]:
        return [to_bodies(x, self.input_norm)]

    def _through_blocks(self, inputs: Sequence[Tensor], context: Context, chain: Chain) -> Output:
        return chain(self.blocks, inputs[0], context)

    def forward(self, x: Tensor) -> Tensor:
        """Clips `(N, C, T, V, M)`, with zeros for an absent person, to logits `(N, num_class)`."""
        return self.head(self.drop_out(self.embed(x)))

    def forward_features(self, x: Tensor) -> Tensor:
        return self._per_person(x, _unpooled)

    def forward_head(self, features: Tensor) -> Tensor:
        """The logits of `features`, `(N, M, steps, V, width)`, as `forward_features` gives them."""
        pooled = self._pool()(features.flatten(0, 1)).unflatten(0, features.shape[:2])
        return self.head(self.drop_out(pooled.mean(1)))

    def embed(self, x: Tensor) -> Tensor:
        return self._per_person(x, self._pool()).mean(1)

    def _pool(self) -> Pool:
        return self.head.pool if isinstance(self.head, PoolingHead) else _mean

    def _per_person(self, x: Tensor, pool: Pool) -> Tensor:
        """Each person's feature, `(N, M, ...)`. Bodies are pooled early, while they are still in cache."""
        context = self._start(x)
        x = self._features(x)
        inputs = self._to_bodies(x)
        inferring_on_cpu = x.is_cpu and not (torch.is_grad_enabled() or torch.compiler.is_compiling())
        if context.fused and inferring_on_cpu and self._keeps_bodies_apart(context):
            return self._in_groups(x, inputs, context, pool)
        if context.fused and self._may_skip(x):
            context = skipping(context, find_absent(x))
        features = self._pooled(inputs, context, pool, self._chain(context))
        return features.unflatten(0, (x.shape[0], self.num_person))

    def graphs(self, x: Tensor) -> list[Graphs]:
        context, slots = self._start(x), (x.shape[0], self.num_person)
        with collecting_graphs() as found:
            self._pooled(self._to_bodies(self._features(x)), context, _mean)
        return [
            Graphs(
                static, None if adaptive is None else adaptive.unflatten(0, slots), fused.unflatten(0, slots)
            )
            for static, adaptive, fused in found
        ]

    def _start(self, x: Tensor) -> Context:
        self._check(x)
        return start_context(x, any_parameter(self, x))

    def _may_skip(self, x: Tensor) -> bool:
        if x.shape[0] == 1 or self.num_person == 1:
            return False
        # Anomaly detection would take what skipped bodies leave in memory for a fault.
        anomalies = not torch.compiler.is_compiling() and torch.is_anomaly_enabled()
        if torch.is_grad_enabled() and (x.requires_grad or anomalies):
            return False
        return all(treats_bodies_alike(norm, people_in_channels=True) for norm in self._input_norms())

    def _pooled(
        self, inputs: Sequence[Tensor], context: Context, pool: Pool, chain: Chain = through
    ) -> Tensor:
        """Each body's feature, `(B, ...)`."""
        # The blocks leave the gradient of a skipped body unwritten, and the input norm sums over all bodies.
        taken = [context.take(context.present_only(x) if x.requires_grad else x) for x in inputs]
        bodies, context = self._through_blocks(taken, context, chain)
        return context.filled_in(pool(bodies))

    def _keeps_bodies_apart(self, context: Context) -> bool:
        norms = (
            treats_bodies_alike(norm, apart=True, people_in_channels=True) for norm in self._input_norms()
        )
        blocks = (treats_bodies_alike(module, apart=True) for chain in self._chains() for module in chain)
        return all(norms) and all(blocks)

    def _chain(self, context: Context) -> Chain:
        """What takes bodies through a list of blocks."""
        return through

    def _in_groups(self, x: Tensor, inputs: Sequence[Tensor], context: Context, pool: Pool) -> Tensor:
        """`_per_person` in inference on a CPU."""
        context, absent = context._replace(constants={}), find_absent(x)  # the groups share the constants
        if not absent.any():
            return self._pooled_in_groups(inputs, context, None, pool, through).unflatten(0, absent.shape)
        features = self._pooled_in_groups(inputs, context, body_weights(absent) > 0, pool, through)
        return skipping(context, absent).filled_in(features).unflatten(0, absent.shape)

    def _pooled_in_groups(
        self, inputs: Sequence[Tensor], context: Context, needed: Tensor | None, pool: Pool, chain: Chain
    ) -> Tensor:
        """`_pooled`, a few bodies at a time, so that activations stay in cache. It is 0 unless `needed`."""
        count, frames, joints, _ = inputs[0].shape
        size = max(_CACHED_ROWS // (frames * joints), 1) * torch.get_num_threads()
        if needed is None:
            groups = zip(*(bodies.split(size) for bodies in inputs), strict=True)
            return torch.cat([self._pooled(group, context, pool, chain) for group in groups])
        rows = needed.nonzero().flatten()
        parts = [
            self._pooled([bodies[some] for bodies in inputs], context, pool, chain)
            for some in rows.split(size)
        ]
        return parts[0].new_zeros(count, *parts[0].shape[1:]).index_copy_(0, rows, torch.cat(parts))


def block_shapes(in_channels: int, widths: Sequence[int]) -> list[tuple[int, int, int]]:
    """Each block's input width, width and stride: 2 wherever the width changes, but for the first block."""
    return [
        (before, width, 1 if index == 0 or before == width else 2)
        for index, (before, width) in enumerate(zip([in_channels, *widths[:-1]], widths, strict=True))
    ]
