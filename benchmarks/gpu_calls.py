"""The calls that a model makes to the Triton back end, recorded so that they can be compiled or timed."""

import functools
import itertools
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch

from astm_fast.backends import registry
from astm_fast.backends.interface import tensors_of
from astm_fast.kernels import launch, tiles
from astm_fast.kernels.launchers import LAUNCHERS
from astm_fast.kernels.plans import Plan
from astm_fast.models import create_model
from astm_fast.models.bodies import body_weights, find_absent
from astm_fast.ops import weights
from astm_fast.ops.context import Context
from benchmarks.gpu_stub import Driver, targeting
from benchmarks.workloads import randomise


class Workload(NamedTuple):
    model: str = "astmnet"
    preset: str = "paper"
    clips: int = 32
    frames: int = 64
    training: bool = True
    dtype: torch.dtype = torch.bfloat16


WORKLOADS = {
    "train": Workload(),
    "infer": Workload(training=False),
    "single": Workload(clips=1, training=False),
    "small": Workload(preset="small", clips=8, frames=32),
    "agcn": Workload("agcn"),
    "float32": Workload(clips=8, dtype=torch.float32),
}


class Call(NamedTuple):
    """A primitive, its arguments, and the entries of the tile table that it looks up."""

    name: str
    args: tuple[Any, ...]
    keys: list[str]

    def plan(self) -> Plan:
        """With the tiles that the table has now."""
        return Plan(LAUNCHERS[self.name], self.args)

    def runner(self) -> Callable[[], Any]:
        plan, tensors = self.plan(), tensors_of(self.args)
        plan.load(tensors)
        return functools.partial(plan, tensors)


def record(workload: Workload, device: str) -> list[Call]:
    """One forward pass, and in training its backward pass. On the meta device nothing is launched."""
    calls: list[Call] = []
    tile_key = tiles.tile_key

    def recorded(name: str, *args: Any) -> Any:
        calls.append(Call(name, args, []))
        return launch.launches_of(LAUNCHERS[name], args)[1] if device == "meta" else calls[-1].runner()()

    def looked_up(*args: Any) -> str:
        calls[-1].keys.append(tile_key(*args))
        return calls[-1].keys[-1]

    model: Any = randomise(create_model(workload.model, workload.preset)).to(device).train(workload.training)
    x = torch.randn(workload.clips, 3, workload.frames, model.num_point, model.num_person, device=device)
    functions = {name: functools.partial(recorded, name) for name in LAUNCHERS}
    backend = types.SimpleNamespace(empty=launch.empty, **functions)
    with (
        mock.patch.object(registry, "_caller", lambda _: lambda function, args: function(backend, *args)),
        mock.patch.object(weights, "load_backend", lambda _: backend),
        mock.patch.object(tiles, "tile_key", looked_up),
        torch.set_grad_enabled(workload.training),
    ):
        context = Context(
            "triton", workload.dtype, body_weights(find_absent(x)) if workload.clips > 1 else None
        )
        features = model._pooled(model._to_bodies(model._features(x)), context)
        if workload.training:
            features.backward(torch.randn_like(features))
    return calls


class Timer:
    """Times calls on the GPU alone, by replaying them in a CUDA graph."""

    def __init__(self) -> None:
        self.stream, self.first = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.first, stream=self.stream):
            torch.zeros(1, device="cuda")  # this graph keeps a pool alive for the others

    def microseconds(self, calls: Sequence[Callable[[], Any]]) -> float:
        """The median time of all the calls together."""
        graph, repeats = torch.cuda.CUDAGraph(), -(-8 // len(calls))
        events = [torch.cuda.Event(enable_timing=True) for _ in range(10)]
        torch.cuda.synchronize()
        with torch.cuda.stream(self.stream):
            graph.capture_begin(self.first.pool())
            for call in calls * repeats:
                call()
            graph.capture_end()
            for event in events:
                graph.replay()
                event.record()
        self.stream.synchronize()
        times = sorted(start.elapsed_time(end) for start, end in itertools.pairwise(events))
        return 1000 * times[len(times) // 2] / repeats


def compile_calls(calls: list[Call], capability: int) -> list[Any]:
    """The calls' kernels, compiled for that GPU just as a launch would, with no GPU present."""
    with targeting(Driver(capability)):
        kernels = [kernel for call in calls for kernel in call.plan().compile(tensors_of(call.args))]
    return list({kernel.hash: kernel for kernel in kernels}.values())
