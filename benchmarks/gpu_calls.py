"""The calls that a model makes to the Triton back end, recorded so that they can be compiled or timed."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch

from astm_fast.backends import triton as backend
from astm_fast.backends.primitive import PRIMITIVES
from astm_fast.kernels import launch, tiles
from astm_fast.kernels.interface import tensors_of
from astm_fast.kernels.plans import Plan
from astm_fast.models import create_model
from astm_fast.ops.high_order_features import stream_channels
from astm_fast.training.recipes import ALL_ROUND
from benchmarks.gpu_stub import Driver, as_on_a_gpu, targeting
from benchmarks.workloads import randomise


class Workload(NamedTuple):
    """A model and a batch. In `training`, norms use the batch's statistics and a backward pass follows."""

    model: str = "astmnet"
    preset: str | None = "paper"
    clips: int = 32
    frames: int = 64
    training: bool = True
    dtype: torch.dtype = torch.bfloat16
    layout: str = "ntu25"
    people: int = 2
    in_channels: int = 3
    forward_only: bool = False


WORKLOADS = {
    "train": Workload(),
    "infer": Workload(training=False),
    "single": Workload(clips=1, training=False),
    "small": Workload(preset="small", clips=8, frames=32),
    # The first member of the default recipe for small data sets, on NW-UCLA.
    "clips": Workload(
        preset="quick",
        clips=16,
        frames=16,
        layout="kinect20",
        people=1,
        in_channels=stream_channels(ALL_ROUND),
    ),
    "agcn": Workload("agcn"),
    "ctrgcn": Workload("ctrgcn"),
    "stgcnpp": Workload("stgcnpp"),
    "float32": Workload(clips=8, dtype=torch.float32),
}


def default_run() -> list[Workload]:
    """All that `astm-fast train` asks of the kernels on NW-UCLA, and on the synthetic clips.

    Each member takes its first statistics from a forward pass, trains in bfloat16, and is scored in float32.
    """
    # PoseRocket is plain PyTorch.
    members = [WORKLOADS["clips"], WORKLOADS["clips"]._replace(model="pose-tcn", preset=None)]
    phases: list[dict[str, Any]] = [{"forward_only": True}, {}, {"training": False, "dtype": torch.float32}]
    return [member._replace(**phase) for member in members for phase in phases]


class Call(NamedTuple):
    """A primitive's name, the primitive with its outputs, and the tile table's entries that it looks up."""

    name: str
    args: tuple[Any, ...]
    keys: list[str]

    def plan(self) -> Plan:
        """With the tiles that the table has now."""
        return Plan(backend.launch_call, self.args)

    def runner(self) -> Callable[[], Any]:
        plan, tensors = self.plan(), tensors_of(self.args)
        plan.load(tensors)
        return functools.partial(plan, tensors)


def record_calls(step: Callable[[], None], device: str) -> list[Call]:
    """The calls that `step` makes. On the meta device nothing is launched."""
    calls: list[Call] = []
    tile_key = tiles.tile_key

    def recorded(*args: Any) -> Any:
        calls.append(Call(PRIMITIVES[type(args[0]).__name__].name, args, []))
        return launch.launches_of(backend.launch_call, args)[1] if device == "meta" else calls[-1].runner()()

    def looked_up(*args: Any) -> str:
        calls[-1].keys.append(tile_key(*args))
        return calls[-1].keys[-1]

    with (
        mock.patch.multiple(backend, run=lambda call: call.run(backend), fill=recorded),
        mock.patch.object(tiles, "tile_key", looked_up),
    ):
        step()
    return calls


def record(workload: Workload, device: str) -> list[Call]:
    """One forward pass, and in training its backward pass."""
    options: Any = {
        "graph": workload.layout,
        "num_person": workload.people,
        "in_channels": workload.in_channels,
    }
    model: Any = randomise(create_model(workload.model, workload.preset, **options))
    model.to(device).train(workload.training)
    shape = workload.clips, workload.in_channels, workload.frames, model.num_point, workload.people
    x = torch.randn(shape, device=device)
    backward = workload.training and not workload.forward_only

    def step() -> None:
        with as_on_a_gpu(workload.dtype), torch.set_grad_enabled(backward):
            features = model.embed(x)
        if backward:
            features.backward(torch.randn_like(features))

    return record_calls(step, device)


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
