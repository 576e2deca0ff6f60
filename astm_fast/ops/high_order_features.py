"""Streams: the joints, bones, motions and high-order features that a model takes as its channels."""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from astm_fast.backends import (
    constant_when_compiled,
    cpu,
    fall_back,
    needs_pytorch_ops,
    requested_backend,
    warn_once,
)
from astm_fast.backends.comparison import Result, compare, failure_of
from astm_fast.backends.cpu_guard import pointer
from astm_fast.backends.primitive import Backend, empty_floats, primitive, run
from astm_fast.bindings import extensions, features
from astm_fast.bindings.streams import (
    CENTRE,
    HIP,
    NECK,
    PARENT,
    PART,
    STREAMS,
    TABLE_ROWS,
    TIPS,
    USUAL_FPS,
    Streams,
    encode_streams,
    joint_columns,
    parse_streams,
)
from astm_fast.bindings.streams import stream_channels as stream_channels
from astm_fast.layouts import Layout, get_layout

# The most CUDA blocks of one launch. Each has scratch memory of its own, which this bounds; a judgement.
_GPU_TEAMS = 1024


class Variation(NamedTuple):
    """What augmentation does to each of N clips, as in `Variation` in csrc/high_order_features.h.

    Attributes:
        transforms: (N, D, D), which multiply the centred points.
        positions: (N, T) int64. Where in the crop each of the T frames is taken, in 1 / (T - 1) of a frame.
        hidden: (N, V) bool. Joints that are missing in every frame, before centring and scaling.
        stretches: (N, V). The share by which each joint's bone grows.
        noise: (N,). How far a noisy joint may move along each axis, in the units of the model's input.
        keys: (N,) int64. The keys of the `Draws` that pick the noisy joints, and their noise.
    """

    transforms: Tensor
    positions: Tensor
    hidden: Tensor
    stretches: Tensor
    noise: Tensor
    keys: Tensor


def high_order_features(
    x: Tensor, layout: Layout | str | Sequence[int], streams: Streams, *, scored: bool = False
) -> Tensor:
    """Stack `streams` of the points `x` as channels.

    A joint with a NaN is missing, and a channel that needs a missing joint is 0, as is every channel of an
    all-zero body, but for `partner`, to which only NaN means absent. `speed` takes the frames to be 30 a
    second. An input that needs a gradient, or that is being exported, takes the reference.

    Args:
        x: `(N, C, T, V, M)`: clips, channels, frames, joints, people. C is 2 or 3 coordinates, and then a
            confidence if `scored`.
        layout: the skeleton of V joints: a `Layout`, its name, or each joint's parent.
        streams: names from `STREAMS`, as a list or joined by "+".
        scored: whether the last channel is a confidence.

    Returns:
        `(N, stream_channels(streams, dims, scored), T, V, M)`, in the dtype of `x`.

    Example:
        >>> high_order_features(torch.randn(4, 3, 16, 25, 2), "ntu25", "joint+bone6").shape
        torch.Size([4, 9, 16, 25, 2])
    """
    layout = layout if isinstance(layout, Layout) else get_layout(layout)
    if not x.is_floating_point():
        raise TypeError(f"x must be a floating-point tensor, not {x.dtype}")
    if x.dim() != 5 or x.shape[1] - scored not in (2, 3) or x.shape[3] != layout.num_joints:
        raise ValueError(
            f"x must be (N, {2 + scored} or {3 + scored}, T, {layout.num_joints}, M) "
            f"for layout {layout.name} with scored={scored}, not {tuple(x.shape)}"
        )
    points = x.to(torch.promote_types(x.dtype, torch.float32))
    differentiated = x.requires_grad and torch.is_grad_enabled()
    if (
        torch.compiler.is_compiling()
        and not differentiated
        and _compiles(requested_backend(), points.device, points.dtype)
    ):
        return run("cpu", _describe(points.contiguous(), x.shape[4], layout, streams, scored)).to(x.dtype)
    module = None if differentiated or _traced() else native_module(points)
    if module is None:
        return high_order_features_reference(points, layout, streams, scored=scored).to(x.dtype)
    return launch(module, points.contiguous(), x.shape, layout, streams, scored).to(x.dtype)


def high_order_features_reference(
    x: Tensor, layout: Layout, streams: Streams, *, scored: bool = False, speeds: Tensor | None = None
) -> Tensor:
    """`high_order_features` in plain PyTorch: any device, float64, differentiable and traceable.

    `speeds` (N, 1, T, V, M), with NaN where unknown, are the joints' own, if `x` is a resized clip.
    """
    table = joint_table(layout, 1, x.device)
    dims, frames = x.shape[1] - scored, x.shape[2]

    # Each quantity is a pair: its values, and where all the joints that they need are there.
    seen = x.isfinite().all(1, keepdim=True)
    x = torch.where(seen, x, 0)
    joint = x[:, :dims], seen

    def minus(a: tuple[Tensor, Tensor], b: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        return a[0] - b[0], a[1] & b[1]

    def relative_to(first: int, second: int, body: Sequence[Tensor] = joint) -> tuple[Tensor, Tensor]:
        a, b = ([part.index_select(3, table[row]) for part in body] for row in (first, second))
        return minus(joint, ((a[0] + b[0]) / 2, a[1] & b[1]))

    def motion(a: tuple[Tensor, Tensor], step: int) -> tuple[Tensor, Tensor]:
        later = (torch.arange(frames, device=x.device) + step).clamp(0, frames - 1)
        return minus((a[0].index_select(2, later), a[1].index_select(2, later)), a)

    def stream(name: str) -> list[tuple[Tensor, Tensor]]:
        if name in ("joint", "joint_motion"):
            return [joint if name == "joint" else motion(joint, 1)]
        if name == "motion9":
            ahead, behind = motion(joint, 2), motion(joint, -2)
            return [motion(joint, 1), ahead, (ahead[0] + behind[0], ahead[1] & behind[1])]
        if name == "joint9":
            count = seen.to(x.dtype).sum((2, 3), keepdim=True).clamp(min=1)
            mean = joint[0].sum((2, 3), keepdim=True) / count
            return [relative_to(CENTRE, CENTRE + 1), (joint[0] - mean, seen), relative_to(PART, PART + 1)]
        if name == "pose":
            return [relative_to(NECK, NECK + 1)]
        if name == "reach":
            offsets = [
                relative_to(NECK, NECK + 1),
                *(relative_to(tip, tip) for tip in range(TIPS, TABLE_ROWS)),
            ]
            return [(_length(offset), known) for offset, known in offsets]
        if name == "speed" and speeds is not None:
            return [((1 + speeds).log(), ~speeds.isnan())]
        if name == "speed":
            step, known = motion(joint, 1)
            return [((USUAL_FPS * _length(step)).log1p(), known)]
        if name == "partner":
            slots = torch.arange(x.shape[4], device=x.device)
            partners = (slots == 0).long().clamp(max=x.shape[4] - 1)
            other = joint[0].index_select(4, partners), seen.index_select(4, partners) & (partners != slots)
            offsets = [
                relative_to(NECK, NECK + 1, other),
                relative_to(HIP, HIP + 1, other),
                minus(joint, other),
            ]
            distances = [(_length(offset), known) for offset, known in offsets]
            return [*distances, motion(distances[0], 1)]
        bone = relative_to(PARENT, PARENT)
        if name in ("bone", "bone_motion"):
            return [bone if name == "bone" else motion(bone, 1)]
        landmarks = relative_to(PART, PART + 1), relative_to(CENTRE, CENTRE + 1)
        bone6 = [(_length(bone[0]), bone[1]), (_angles(bone[0]), bone[1])]
        bone6 += [(_length(offset), known) for offset, known in landmarks]
        return [bone, *bone6] if name == "bone9" else bone6

    score = [(x[:, dims:], seen)] if scored else []
    parts = [part for name in parse_streams(streams) for part in stream(name) + score]
    return torch.cat([torch.where(known, values, 0) for values, known in parts], 1)


def _length(vector: Tensor) -> Tensor:
    """With a gradient of 0, not NaN, at length 0."""
    squared = (vector * vector).sum(1, keepdim=True)
    return torch.where(squared > 0, torch.where(squared > 0, squared, 1).sqrt(), 0)


def _angles(bone: Tensor) -> Tensor:
    """The angle to each axis, with a finite gradient also for a bone along an axis or of no length."""
    length = _length(bone)
    cosine = torch.where(length > 0, bone / torch.where(length > 0, length, 1), 1)
    inside = cosine.abs() < 1
    return torch.where(inside, torch.where(inside, cosine, 0).acos(), (cosine < 0).to(bone.dtype) * math.pi)


def _traced() -> bool:
    return torch.compiler.is_compiling() or needs_pytorch_ops()


def joint_table(layout: Layout, people: int, device: torch.device) -> Tensor:
    """`joint_columns` as a tensor: (15, V * people) int32."""
    return (_joint_table if _traced() else _kept_joint_table)(layout, people, device)


def _joint_table(layout: Layout, people: int, device: torch.device) -> Tensor:
    return torch.tensor(joint_columns(layout, people), dtype=torch.int32, device=device)


# Never evicted, because a CUDA graph may hold a table's address.
_kept_joint_table = functools.cache(torch.inference_mode(False)(_joint_table))


def why_not(backend: str | None, device: torch.device, dtype: torch.dtype) -> str | None:
    """Why the kernel cannot take such points under the named back end, or `None` if it can."""
    if dtype != torch.float32:
        return f"the feature kernel does not take {dtype}"
    if device.type not in (("cpu",) if backend == "cpu" else ("cpu", "cuda")):
        return f"the feature kernel does not take tensors on {device.type}"
    return extensions.why_not("_cpu") if device.type == "cpu" else None


@constant_when_compiled
def _compiles(backend: str | None, device: torch.device, dtype: torch.dtype) -> bool:
    """Whether compiled code keeps the kernel. On a GPU it does not: the compiler fuses the reference."""
    if backend == "reference" or device.type != "cpu" or needs_pytorch_ops():
        return False
    return why_not(backend, device, dtype) is None


def native_module(points: Tensor) -> ModuleType | None:
    """The compiled module for `points`, or None for the reference."""
    requested = requested_backend()
    if requested == "reference" or points.is_meta:
        return None
    if reason := why_not(requested, points.device, points.dtype):
        fall_back("high_order_features", reason)
        return None
    if points.is_cpu:
        return getattr(extensions.load("_cpu"), str(cpu.active_isa()))
    # The GPU's kernel is CUDA C++, which the Triton back end does not promise. Its absence is never an error.
    module = extensions.load("_cuda")
    if module is None:
        reason = extensions.why_not("_cuda")
    elif refusal := _refusal(module, points.device) or _why_untrusted(module, points.device):
        reason = f"astm_fast._cuda does not run on {points.device}: {refusal}"
    else:
        return module
    warn_once(f"astm_fast runs high_order_features on the slower reference path: {reason}")
    return None


@functools.cache
def _refusal(module: ModuleType, device: torch.device) -> str | None:
    with torch.cuda.device(device):
        return module.why_not(device.index)


_verdicts: dict[torch.device, str | None] = {}


def _why_untrusted(module: ModuleType, device: torch.device) -> str | None:
    """The first use on a GPU, outside a capture, compares the kernel with the reference."""
    if device not in _verdicts and not torch.cuda.is_current_stream_capturing():
        failure = failure_of(check_features(device, module))
        _verdicts[device] = failure and f"it failed its check: {failure}"
    return _verdicts.get(device)


def check_features(device: torch.device, module: ModuleType | None = None) -> Iterator[Result]:
    """The kernel on every stream, with a missing joint and an absent person, if it is built."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(4, 3, 13, 25, 2, generator=generator, dtype=torch.float32, device="cpu").to(device)
    x[0, :, 3, 7] = torch.nan
    x[1, ..., 1] = 0
    layout, streams = get_layout("ntu25"), list(STREAMS)
    if module := module or native_module(x):
        got = launch(module, x, x.shape, layout, streams, False)
        pytorch = high_order_features_reference(x, layout, streams)
        exact = high_order_features_reference(x.cpu().double(), layout, streams)
        yield compare("high_order_features", "forward", [got], [pytorch], [exact], torch.finfo(x.dtype).eps)


_kept_encode = functools.lru_cache(maxsize=256)(encode_streams)


def _describe(
    points: Tensor, people: int, layout: Layout, streams: Streams, scored: bool
) -> "HighOrderFeatures":
    channels = points.shape[1] if points.dim() == 5 else points.shape[2]
    encode = encode_streams if torch.compiler.is_compiling() else _kept_encode
    numbers, out_channels = encode(
        streams if isinstance(streams, str) else tuple(streams), channels - scored, scored
    )
    by_joint, by_column = joint_table(layout, 1, points.device), joint_table(layout, people, points.device)
    return HighOrderFeatures(points, by_joint, by_column, numbers, out_channels, scored)


def launch(
    module: ModuleType,
    points: Tensor,
    shape: Sequence[int],
    layout: Layout,
    streams: Streams,
    scored: bool,
    windows: Tensor | None = None,
    variation: Variation | None = None,
    smoothing: bool = False,
) -> Tensor:
    """Run the kernel on `points` of `shape` (N, C, T, V, M), or on ragged clips that it brings to that shape.

    Ragged `points` are (rows, V, C); `windows` are those of `data.pipeline.resampling`.
    """
    call = _describe(points, shape[4], layout, streams, scored)
    # On a CPU this is pooled memory, whose pages are mapped already.
    out = cpu.empty((shape[0], call.out_channels, *shape[2:]), torch.float32, points.device)
    _fill(module, call, shape[1], out, windows, variation, smoothing)
    return out


@primitive("high_order_features")
class HighOrderFeatures(NamedTuple):
    """The streams of `points (N, C, T, V, M)`. The tables are `joint_table` for one person and for M.

    It has no Triton kernel, and so needs no `reference`. `check_features` checks its CUDA kernel.
    """

    points: Tensor
    by_joint: Tensor
    by_column: Tensor
    streams: tuple[int, ...]
    out_channels: int
    scored: bool

    def run(self, backend: Backend) -> Tensor:
        clips, _, *sizes = self.points.shape
        out = empty_floats(backend, self.points, (clips, self.out_channels, *sizes))
        backend.fill(self, out)
        return out

    def on_cpu(self, kernels: Any, out: Tensor) -> None:
        _fill(kernels, self, self.points.shape[1], out)


def _fill(
    module: ModuleType,
    call: HighOrderFeatures,
    channels: int,
    out: Tensor,
    windows: Tensor | None = None,
    variation: Variation | None = None,
    smoothing: bool = False,
) -> None:
    """Run the kernel of the CPU's module, or of the GPU's."""
    if not out.numel():
        return
    clips, _, frames, joints, _ = out.shape
    device, dims, on_gpu = out.device, channels - call.scored, out.is_cuda

    def address(name: str, tensor: Tensor | None, dtype: str, shape: Sequence[int]) -> int:
        return pointer(name, tensor, getattr(torch, dtype), shape, device)

    varied = features.NO_VARIATION
    if variation is not None:
        varied = (
            address("transforms", variation.transforms, "float32", (clips, dims, dims)),
            address("positions", variation.positions, "int64", (clips, frames)),
            address("hidden", variation.hidden, "bool", (clips, joints)),
            address("stretches", variation.stretches, "float32", (clips, joints)),
            address("noise", variation.noise, "float32", (clips,)),
            address("keys", variation.keys, "int64", (clips,)),
        )
    teams = min(clips, _GPU_TEAMS if on_gpu else torch.get_num_threads())
    scratch = cpu.empty(features.scratch_shape(teams, channels, out.shape), torch.float32, device)
    arguments = features.arguments(address, call, channels, scratch, out, windows, varied)
    with torch.cuda.device(device) if on_gpu else contextlib.nullcontext():
        queue = (device.index, torch.cuda.current_stream(device).cuda_stream) if on_gpu else (0, 0)
        module.high_order_features(*arguments, smoothing, *queue)
