"""The calls that a model makes to the Triton back end, recorded so that they can be compiled or timed."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from astm_fast.backends import triton as backend
from astm_fast.kernels import launch, tiles
from astm_fast.models import create_model
from astm_fast.models.bodies import body_weights, find_absent
from astm_fast.ops.run import Run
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

    function: Callable[..., Any]
    args: tuple[Any, ...]
    keys: list[str]


@contextlib.contextmanager
def on_launch(handle: Callable[..., Any]) -> Iterator[None]:
    """Replace each launch by `handle(run, *args, **options)`, where `run` is the launch itself."""
    run = triton.JITFunction.run
    with mock.patch.object(triton.JITFunction, "run", lambda *args, **options: handle(run, *args, **options)):
        yield


def record(workload: Workload, device: str) -> list[Call]:
    """One forward pass, and in training its backward pass. On the meta device nothing is launched."""
    calls: list[Call] = []
    tile_key = tiles.tile_key

    def recorded(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            calls.append(Call(function, args, []))
            return function(*args)

        return call

    def looked_up(*args: Any) -> str:
        calls[-1].keys.append(tile_key(*args))
        return calls[-1].keys[-1]

    model: Any = randomise(create_model(workload.model, workload.preset)).to(device).train(workload.training)
    x = torch.randn(workload.clips, 3, workload.frames, model.num_point, model.num_person, device=device)
    names = set(backend.__all__) - {"empty", "pack", "why_not"}
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(backend, **{n: recorded(getattr(backend, n)) for n in names}))
        stack.enter_context(mock.patch.object(tiles, "tile_key", looked_up))
        stack.enter_context(torch.set_grad_enabled(workload.training))
        if device == "meta":
            stack.enter_context(mock.patch.object(launch, "overlaps_launches", lambda _: False))
            stack.enter_context(on_launch(lambda *args, **options: None))
        run = Run("triton", workload.dtype, body_weights(find_absent(x)) if workload.clips > 1 else None)
        features = model._pooled(model._to_bodies(model._features(x)), run)
        if workload.training:
            features.backward(torch.randn_like(features))
    return calls


class Timer:
    """Times calls on the GPU alone, by replaying them in a CUDA graph."""

    def __init__(self) -> None:
        self.stream, self.first = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.first, stream=self.stream):
            torch.zeros(1, device="cuda")  # this graph keeps a pool alive for the others

    def microseconds(self, calls: list[Call]) -> float:
        """The median time of all the calls together."""
        graph, repeats = torch.cuda.CUDAGraph(), -(-8 // len(calls))
        events = [torch.cuda.Event(enable_timing=True) for _ in range(10)]
        torch.cuda.synchronize()
        with torch.cuda.stream(self.stream):
            graph.capture_begin(self.first.pool())
            for call in calls * repeats:
                call.function(*call.args)
            graph.capture_end()
            for event in events:
                graph.replay()
                event.record()
        self.stream.synchronize()
        times = sorted(start.elapsed_time(end) for start, end in itertools.pairwise(events))
        return 1000 * times[len(times) // 2] / repeats


class _Target(NamedTuple):
    """As much of a driver as Triton needs to compile."""

    capability: int

    def get_current_device(self) -> str:
        return f"sm_{self.capability}"

    def get_current_stream(self, device: str) -> None:
        return None

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.capability, 32)


def compile_calls(calls: list[Call], capability: int) -> list[Any]:
    """The calls' kernels, compiled for that GPU just as a launch would, with no GPU present."""
    kernels: dict[str, Any] = {}

    def compile_only(run: Callable[..., Any], *args: Any, **options: Any) -> None:
        kernel = run(*args, **options | {"warmup": True})
        kernels[kernel.hash] = kernel

    triton.runtime.driver.set_active(_Target(capability))
    with on_launch(compile_only), mock.patch.object(launch, "overlaps_launches", lambda _: capability >= 90):
        for call in calls:
            call.function(*call.args)
    return list(kernels.values())
