"""What all models share: their interface, and the way from clips to pooled features."""

import copy
import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from astm_fast.backends import cpu
from astm_fast.models.bodies import body_weights, find_absent, share_absent, to_bodies
from astm_fast.models.graph import GraphLike, resolve_graph
from astm_fast.models.replay import is_stock, replayed
from astm_fast.models.snapshot import Snapshot
from astm_fast.nn import Block, Graphs
from astm_fast.nn.layer import is_watched, product_parameters
from astm_fast.ops.activate import Value, materialize
from astm_fast.ops.context import Context, autocasting, check_shapes, start_context
from astm_fast.ops.weights import cast_together

# In inference on a CPU, bodies go through the network in groups of about this many rows (frames x joints)
# for each thread.
_CACHED_ROWS = 3200
# The clip lengths for which a model keeps the feature of an absent person.
_KEPT_LENGTHS = 64


class Model(nn.Module):
    """The interface of every model. `config` holds the constructor's arguments apart from the graph."""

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

    def embed(self, x: Tensor) -> Tensor:
        """The pooled feature of each clip, which the classifier reads."""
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
    """A model of input norms, blocks, pooling and a linear layer.

    A subclass supplies `_to_bodies` and `_through_blocks`, unless it has one `input_norm` and one `blocks`.
    """

    input_norm: nn.BatchNorm1d
    blocks: nn.ModuleList
    # Set by `freeze`: for each back end and precision, all that is derived from the parameters.
    _kept: dict[Hashable, dict[Hashable, Any]] | None = None
    _snapshot: Snapshot | None = None

    def _add_head(self) -> None:
        self.drop_out = nn.Dropout(self.config["drop_out"])
        self.head = nn.Linear(self.config["widths"][-1], self.config["num_class"])

    def _new_input_norm(self, channels: int) -> nn.BatchNorm1d:
        return nn.BatchNorm1d(self.num_person * self.num_point * channels)

    def _features(self, x: Tensor) -> Tensor:
        return x

    def _to_bodies(self, x: Tensor) -> list[Tensor]:
        return [to_bodies(x, self.input_norm)]

    def _through_blocks(self, inputs: Sequence[Tensor], context: Context) -> Tensor:
        return through(self.blocks, inputs[0], context)

    def _start(self, x: Tensor) -> Context:
        self._check(x)
        return start_context(x, self.head.weight, self.num_point)

    def _pooled(self, inputs: Iterable[Tensor], context: Context) -> Tensor:
        # The blocks leave the gradient of a skipped body unwritten, and the input norm sums over all bodies.
        taken = [context.take(context.present_only(x) if x.requires_grad else x) for x in inputs]
        return self._through_blocks(taken, context).mean((1, 2))

    def _constants(self, context: Context) -> dict[Hashable, Any] | None:
        if self._kept is None or torch.compiler.is_compiling():
            return None
        if self.head.weight.is_cuda and torch.cuda.is_current_stream_capturing():
            return self._kept.get((context.backend, context.dtype))  # what a capture makes has no values yet
        return self._kept.setdefault((context.backend, context.dtype), {})

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.drop_out(self.embed(x)))

    def embed(self, x: Tensor) -> Tensor:
        if self._kept is not None and torch.is_grad_enabled() and not x.requires_grad:
            with torch.no_grad():
                return self.embed(x)
        context = self._start(x)
        x = self._features(x)
        inputs, slots = self._to_bodies(x), (x.shape[0], self.num_person)
        if not context.fused or is_watched(self):
            return (
                self._pooled(inputs, Context(context.backend, context.dtype, watched=True))
                .unflatten(0, slots)
                .mean(1)
            )
        tracked = torch.is_grad_enabled()
        if not tracked and x.is_cpu and not torch.compiler.is_compiling():
            constants = self._cpu_constants(context)
            if constants is not None:
                return self._infer_in_cache(x, inputs, context._replace(constants=constants)).mean(1)
        constants = None if tracked else self._constants(context)
        # Anomaly detection would take what skipped bodies leave in memory for a fault.
        if 1 in slots or (tracked and (x.requires_grad or _detecting_anomalies())):
            context = Context(context.backend, context.dtype, None, constants)
            return self._pooled(inputs, context).unflatten(0, slots).mean(1)
        absent = find_absent(x)
        context = Context(context.backend, context.dtype, body_weights(absent), constants, absent=absent)
        return share_absent(
            context.present_only(self._pooled(inputs, context)).unflatten(0, slots), absent
        ).mean(1)

    def _cpu_constants(self, context: Context) -> dict[Hashable, Any] | None:
        """The constants of inference, or `None` if any norm may take its statistics from the batch."""
        if self._kept is not None:
            return self._constants(context)
        snapshot = self._snapshot
        if snapshot is None or not snapshot.is_current(self):
            self._snapshot = None
            if any(part.training or part._buffers.get("running_mean", 0) is None for part in self.modules()):
                return None
            if not Snapshot.sees_all_of(self):
                return {}
            snapshot = self._snapshot = Snapshot(self)
        return snapshot.constants.setdefault(context.backend, {})

    def _infer_in_cache(self, x: Tensor, inputs: Sequence[Tensor], context: Context) -> Tensor:
        """Pooled features `(N, M, C)`, a few bodies at a time, so that activations stay in cache."""
        clips, _, frames, joints, people = x.shape
        lasting = context.backend == "cpu" and (self._kept is not None or self._snapshot is not None)
        context = context._replace(repeatable=lasting and context.remember("stock", lambda: is_stock(self)))
        size = max(_CACHED_ROWS // (frames * joints), 1) * torch.get_num_threads()
        kept = self._kept is not None or context.repeatable
        absent = find_absent(x) if people > 1 else None
        if absent is None or not absent.any():
            groups = zip(*(bodies.split(size) for bodies in inputs), strict=True)
            return torch.cat([self._pooled(group, context) for group in groups]).unflatten(0, (clips, people))

        def nobody() -> Tensor:
            return self._pooled(self._to_bodies(torch.zeros_like(x[:1])), context)

        features = inputs[0].new_zeros(clips * people, self.head.in_features, dtype=context.dtype)
        needed = ~absent.flatten() if kept else body_weights(absent) > 0
        for rows in needed.nonzero().flatten().split(size):
            features[rows] = self._pooled([bodies[rows] for bodies in inputs], context)
        features = features.unflatten(0, (clips, people))
        if not kept:
            return share_absent(features, absent)
        shared: dict[Hashable, Tensor] = context.remember("nobody", dict)
        precision = torch.get_autocast_dtype("cpu") if autocasting(x.device) else None
        key = frames, precision, torch.get_num_threads(), cpu.active_isa()
        if (feature := shared.get(key)) is None:
            if len(shared) >= _KEPT_LENGTHS:
                shared.clear()
            feature = shared[key] = nobody()
        return torch.where(absent[..., None], feature, features)

    def graphs(self, x: Tensor) -> list[Graphs]:
        context, found = self._start(x), list[Graphs]()
        self._pooled(
            self._to_bodies(self._features(x)),
            Context(context.backend, context.dtype, watched=True, graphs=found),
        )
        slots = x.shape[0], self.num_person
        return [
            Graphs(
                static, None if adaptive is None else adaptive.unflatten(0, slots), fused.unflatten(0, slots)
            )
            for static, adaptive, fused in found
        ]

    def train(self, mode: bool = True) -> "Network":
        if mode and self._kept is not None:
            raise RuntimeError("a frozen model cannot train; train the model that it was made from")
        if mode:
            self._snapshot = None
        return super().train(mode)

    def _forget(self) -> None:
        self._snapshot = None
        if self._kept is not None:
            self._kept = {}

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> "Network":
        self._forget()
        return super()._apply(fn, *args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._forget()
        super()._load_from_state_dict(*args, **kwargs)

    def _replicate_for_data_parallel(self) -> "Network":
        replica = super()._replicate_for_data_parallel()
        replica._forget()
        return replica

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_kept": None if self._kept is None else {}, "_snapshot": None}


def _detecting_anomalies() -> bool:
    return not torch.compiler.is_compiling() and torch.is_anomaly_enabled()


def through(blocks: nn.ModuleList, x: Tensor, context: Context) -> Tensor:
    if context.repeatable and len(x):
        return replayed(functools.partial(through, blocks), blocks, x, context._replace(repeatable=False))
    # A wrapper around a block, such as a checkpoint's, must get and give a tensor.
    plain = [type(block) is Block and "forward" not in block.__dict__ for block in blocks]
    if (
        context.backend == "triton"
        and context.constants is None
        and not (context.watched or torch.compiler.is_compiling())
    ):
        layers: Any = itertools.compress(blocks, plain)
        parameters = [pair for layer in layers for pair in product_parameters(layer)]
        context = context._replace(weights=cast_together(context.backend, parameters, context.dtype))
    value: Value = x
    for block, chained in zip(blocks, plain, strict=True):
        value = block(value, context, True) if chained else block(materialize(value, context), context)
    return materialize(value, context)


def block_shapes(in_channels: int, widths: Sequence[int]) -> list[tuple[int, int, int]]:
    """Each block's input width, width and stride: 2 wherever the width changes, but for the first block."""
    return [
        (before, width, 1 if index == 0 or before == width else 2)
        for index, (before, width) in enumerate(zip([in_channels, *widths[:-1]], widths, strict=True))
    ]


M = TypeVar("M", bound=nn.Module)


def freeze(model: M) -> M:
    """A copy for inference that derives all it can from the parameters once, and is safe to share by threads.

    Its parameters change only through `load_state_dict` and `.to()`, and its modules not at all.
    """
    frozen = copy.deepcopy(model).eval().requires_grad_(False)
    for module in frozen.modules():
        if isinstance(module, Network):
            module._kept = {}
    return frozen
