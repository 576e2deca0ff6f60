"""A run as one self-contained graph, from raw points to probabilities, for ONNX or `torch.export`."""

import importlib.util
import io
import json
import logging
import os
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from astm_fast import __version__
from astm_fast.checkpoint import Checkpoint
from astm_fast.data import Clip
from astm_fast.data.limits import check_shape
from astm_fast.data.missing import is_sentinel, rate_confidence
from astm_fast.data.pipeline.preprocessing import preprocess_reference, repair_clip
from astm_fast.files import write_atomically
from astm_fast.inference.prediction import at_least_one
from astm_fast.inference.recognizer import Recognizer
from astm_fast.inference.sliding import Sliding, plan_sliding
from astm_fast.inference.votes import spreading
from astm_fast.ops.high_order_features import parse_streams, stream_channels

OPSET = 18
# The most by which an exported probability may differ from the Recognizer's.
TOLERANCE = 1e-3
# Any length will do to trace a graph that takes them all.
_EXAMPLE_FRAMES = 23
_ONNX_PACKAGES = ("onnx", "onnxscript", "onnxruntime")

Runner = Callable[[np.ndarray], np.ndarray]


class Pipeline(nn.Module):
    """`Recognizer.predict` in plain PyTorch: raw points (N, M, T, V, C) to probabilities (N, classes).

    With a class for each frame, the points are windows, and the probabilities (N, T, actions + 1).
    A graph cannot raise, so a clip with nobody in it gets NaN.
    """

    def __init__(self, recognizer: Recognizer) -> None:
        super().__init__()
        self.checkpoint = recognizer.checkpoint
        self.members = nn.ModuleList(member.model for member in self.checkpoint.members)
        self.eval()

    def forward(self, points: Tensor) -> Tensor:
        run, missing = self.checkpoint, self._missing(points)
        points = torch.where(missing[..., None], torch.nan, points)
        # The members share one preprocessing, which makes each stream once.
        wanted = [parse_streams(member.streams) for member in run.members]
        names, kind = sorted(set().union(*wanted)), (run.preprocessing.dims, run.preprocessing.scored)
        x = preprocess_reference(points, run.layout, run.preprocessing, names)
        streams = dict(zip(names, x.split([stream_channels(name, *kind) for name in names], 1), strict=True))
        logits = [
            model(torch.cat([streams[name] for name in own], 1))
            for model, own in zip(self.members, wanted, strict=True)
        ]
        if run.preprocessing.scored and run.preprocessing.repair != "off":
            missing = missing | ~rate_confidence(points[..., -1])[1]
        nobody, probabilities = missing.flatten(1).all(1, keepdim=True), run.fuse(logits).softmax(1)
        if run.framing:
            to_frames = probabilities.new_tensor(_to_frames(run, points.shape[2]))
            return torch.where(nobody[..., None], torch.nan, to_frames @ probabilities.transpose(1, 2))
        return torch.where(nobody, torch.nan, probabilities)

    def _missing(self, points: Tensor) -> Tensor:
        """The rules by which `as_clip` finds missing joints, (N, M, T, V), without branches on the data."""
        layout, preprocessing = self.checkpoint.layout, self.checkpoint.preprocessing
        coordinates = points[..., : preprocessing.dims]
        zero = (coordinates == 0).all(-1)
        # Points that are already centred have a torso joint that is always 0, and others that are negative.
        torso = [(j, j) in (layout.hip, layout.centre, layout.neck) for j in range(layout.num_joints)]
        always = (zero | coordinates[..., 0].isnan()).all(2, keepdim=True)
        surrounded = (coordinates < 0).flatten(3).any(3, keepdim=True)
        origin = torch.tensor(torso, device=points.device) & always & surrounded
        missing = (zero & ~origin) | is_sentinel(coordinates.unbind(-1)) | ~points.isfinite().all(-1)
        return missing | (points[..., -1] <= 0) if preprocessing.scored else missing


def _sliding(run: Checkpoint, frames: int) -> Sliding:
    """For windows of so many frames, which last as long as the run's own."""
    assert run.framing is not None
    return plan_sliding(replace(run, frame_rate=run.framing.window), fps=frames)


def _to_frames(run: Checkpoint, frames: int) -> np.ndarray:
    return spreading(run.preprocessing.frames, frames, _sliding(run, frames).smoothing)


def _fixed_frames(recognizer: Recognizer, frames: int | None) -> int | None:
    """A graph for windows takes no other length: it would squeeze a whole recording into one, unnoticed."""
    framing = recognizer.checkpoint.framing
    return framing.window if framing and frames is None else frames


@torch.no_grad()
def export_program(
    recognizer: Recognizer, frames: int | None = None, people: int | None = None
) -> torch.export.ExportedProgram:
    """Trace the `Pipeline` for any number of clips of `people` people, by default the model's slots.

    The clips may have any length, unless `frames` fixes it. Windows have the run's, or `frames`.
    """
    frames = _fixed_frames(recognizer, frames)
    example = torch.zeros(2, *_example_shape(recognizer, frames, people))
    pipeline = Pipeline(Recognizer(recognizer.checkpoint, "cpu"))
    free = {axis: torch.export.Dim(name) for axis, name in _free_axes(frames).items()}
    try:
        return torch.export.export(pipeline, (example,), dynamic_shapes=[free], strict=False)
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise ValueError(
            "torch.export cannot trace this model for any batch size. A model of your own must not branch on "
            f"its values, and must write x.shape[0] for len(x). The cause: {cause}"
        ) from error


def input_shape(recognizer: Recognizer, frames: int | None, people: int | None) -> list[int | str]:
    """Of the graph's points, with a name for each axis that is free."""
    frames = _fixed_frames(recognizer, frames)
    sizes = (1, *_example_shape(recognizer, frames, people))
    return [_free_axes(frames).get(axis, size) for axis, size in enumerate(sizes)]


def _free_axes(frames: int | None) -> dict[int, str]:
    return {0: "batch", 2: "frames"} if frames is None else {0: "batch"}


def _example_shape(
    recognizer: Recognizer, frames: int | None, people: int | None
) -> tuple[int, int, int, int]:
    preprocessing = recognizer.preprocessing
    shape = (
        at_least_one("people", preprocessing.num_person if people is None else people),
        at_least_one("frames", _EXAMPLE_FRAMES if frames is None else frames),
        recognizer.layout.num_joints,
        preprocessing.channels,
    )
    check_shape(shape)
    return shape


def export(
    recognizer: Recognizer, path: str | os.PathLike[str], frames: int | None = None, people: int | None = None
) -> float:
    """Write a `.onnx` or `.pt2` file, once it has given the Recognizer's answers on generated clips.

    Args:
        frames: fixes T in the graph's points (N, M, T, V, C). By default it takes clips of any length, or
            the windows of a run that gives a class for each frame.
        people: M, by default the model's slots.

    Returns:
        The largest difference between their probabilities.
    """
    recognizer = Recognizer(recognizer.checkpoint, "cpu")  # in float32, as the graph is
    frames = _fixed_frames(recognizer, frames)
    path, shape = Path(path), _example_shape(recognizer, frames, people)
    writers: dict[str, Callable[..., tuple[bytes, Runner]]] = {
        ".onnx": partial(_as_onnx, free_axes=_free_axes(frames)),
        ".pt2": _as_pt2,
    }
    if path.suffix.lower() not in writers:
        raise ValueError(f"{path}: the name must end in .onnx, or in .pt2 for torch.export")
    if path.suffix.lower() == ".pt2" and torch.__version__ < "2.9":
        raise ValueError(
            f"{path}: PyTorch 2.8 cannot save a graph with NaN in it; upgrade it, or write .onnx"
        )
    absent = [name for name in _ONNX_PACKAGES if importlib.util.find_spec(name) is None]
    if absent and path.suffix.lower() == ".onnx":
        raise ValueError(f"ONNX export needs {', '.join(absent)}: pip install {' '.join(absent)}")
    path.parent.mkdir(parents=True, exist_ok=True)
    description: dict[str, Any] = {
        "classes": list(recognizer.checkpoint.classes),
        "layout": recognizer.layout.to_dict(),
        "channels": [*"xyz"[: recognizer.preprocessing.dims], "confidence"][: shape[3]],
        "frame_rate": recognizer.checkpoint.frame_rate,
        "astm_fast": __version__,
    }
    if recognizer.checkpoint.framing and frames:
        description["rules"] = _sliding(recognizer.checkpoint, frames).rules._asdict()
    metadata = {key: json.dumps(value, ensure_ascii=False) for key, value in description.items()}
    with _quiet():
        program = export_program(recognizer, frames, people)
        content, run = writers[path.suffix.lower()](program, metadata)

    probes = _probes(shape, recognizer.preprocessing.scored)
    batches = [probes[:1], probes[1:]]
    if frames is None:
        batches += [probes[:2, :, :1], np.concatenate([probes, probes[:, :, ::-1], 0 * probes], axis=2)]
    error = float(np.max([_difference(recognizer, run, batch) for batch in batches]))
    if not error <= TOLERANCE:
        raise ValueError(f"{path} was not written: its probabilities are up to {error:.2g} from the run's")
    write_atomically(path, content)
    return error


def _difference(recognizer: Recognizer, run: Runner, batch: np.ndarray) -> float:
    # A `Clip` states the order of its axes, which would be guessed for a bare array.
    clips = [recognizer.read(Clip(points, scored=recognizer.preprocessing.scored)) for points in batch]
    if recognizer.checkpoint.framing:
        windows = [repair_clip(clip, recognizer.layout, recognizer.preprocessing) for clip in clips]
        expected = _to_frames(recognizer.checkpoint, batch.shape[2]) @ recognizer.step_probabilities(windows)
    else:
        expected = np.array([prediction.probabilities for _, prediction in recognizer.classify(clips)])
    return float(np.abs(run(np.ascontiguousarray(batch)) - expected).max())


def _as_onnx(
    program: torch.export.ExportedProgram, metadata: dict[str, str], free_axes: dict[int, str]
) -> tuple[bytes, Runner]:
    import onnx
    import onnxruntime

    exported = torch.onnx.export(
        program,
        (),
        input_names=["points"],
        output_names=["probabilities"],
        dynamic_shapes=[free_axes],
        opset_version=OPSET,
        dynamo=True,
        optimize=False,
        verbose=False,
    )
    assert exported is not None
    onnxruntime.disable_telemetry_events()
    model = _simplified(exported.model_proto)
    # The exporter notes each node's stack trace, which holds paths on this machine.
    for part in (model.graph, *model.graph.node, *model.graph.input, *model.graph.value_info):
        del part.metadata_props[:]
    onnx.helper.set_model_props(model, metadata)
    onnx.checker.check_model(model)
    content = model.SerializeToString()
    session = onnxruntime.InferenceSession(content, _session_options(), ["CPUExecutionProvider"])
    return content, lambda points: session.run(None, {"points": points})[0]


def _simplified(model: Any) -> Any:
    """With constants folded and idle nodes removed. The exporter's own rewriting is many times slower.

    ONNX Runtime's basic level keeps to standard operators, though it lists all of its own operator sets.
    """
    import onnx
    import onnxruntime
    import onnxscript.optimizer

    options = _session_options()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    with tempfile.TemporaryDirectory() as folder:
        options.optimized_model_filepath = os.path.join(folder, "model.onnx")
        onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        simple = onnx.load(options.optimized_model_filepath)
    del simple.opset_import[:]
    simple.opset_import.extend(model.opset_import)
    onnxscript.optimizer.fold_constants(
        simple
    )  # it also turns sequences, which few runtimes have, into splits
    onnxscript.optimizer.remove_unused_nodes(simple)
    return simple


def _session_options() -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3  # errors only
    return options


def _as_pt2(program: torch.export.ExportedProgram, metadata: dict[str, str]) -> tuple[bytes, Runner]:
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    file = io.BytesIO()
    torch.export.save(program, file, extra_files=metadata)
    module = torch.export.load(io.BytesIO(file.getvalue())).module()
    return file.getvalue(), lambda points: module(torch.from_numpy(points)).numpy()


def _probes(shape: tuple[int, int, int, int], scored: bool) -> np.ndarray:
    """Random bodies that drift, some with missing joints, an empty frame, absent people or padding."""
    people, frames, joints, channels = shape
    rng = np.random.default_rng(0)
    drift = rng.normal(0, 0.01, (8, *shape)).cumsum(axis=2) * rng.uniform(0.5, 2, (8, people, 1, 1, 1))
    points = (3 + rng.normal(0, 0.3, (8, people, 1, joints, channels)) + drift).astype(np.float32)
    if scored:
        points[..., -1] = rng.uniform(0.5, 1, points.shape[:-1])
    points[1, :, ::3, 1::4] = 0
    points[2, :, frames // 2 :, 1::3] = np.nan
    points[3, :, 1:2] = 0
    points[4, 1:] = 0
    points[5, :-1] = np.nan
    points[6, :, frames // 2 + 1 :] = 0
    points[7, :, 1::4, 2::5] = -1
    return points


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporters remark on their own internals; the check against the Recognizer is what counts."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logger.setLevel(level)
