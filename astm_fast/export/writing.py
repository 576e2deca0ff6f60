"""Making, checking and writing one exported file."""

import json
import os
import tempfile
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from astm_fast import __version__
from astm_fast.data import Clip
from astm_fast.data.pipeline.options import Picture
from astm_fast.data.pipeline.preprocessing import RepairedClip, repair_clip
from astm_fast.engines.recorder import record_model
from astm_fast.export.checking import Answers, answers, largest_difference, probe_clips
from astm_fast.export.graph_files import as_onnx, as_pt2
from astm_fast.export.network import Networks, checkpoint_of
from astm_fast.export.tracing import EXAMPLE_FRAMES, network_graph, whole_graph
from astm_fast.export.windows import fixed_frames, window_plan
from astm_fast.files import write_atomically
from astm_fast.inference.recognizer import Recognizer
from astm_fast.runs.exported import Recording, encode_export
from astm_fast.runs.storage import EXPORT_SUFFIX

# The most by which an export's answers may differ from the run's. Both are judgements, far above rounding:
# a graph runs on another runtime's operators, and an .astm file on the run's own kernels.
TOLERANCES = {EXPORT_SUFFIX: 1e-4, ".onnx": 1e-3, ".pt2": 1e-3}
# Trained runs in int8 differ by a few hundredths. This only stops one that eight bits do not suit.
_INT8_TOLERANCE = 0.25
_GRAPH_WRITERS = {".onnx": as_onnx, ".pt2": as_pt2}


class Exported(NamedTuple):
    """A file's `content`, how far its answers are from the run's, and a graph's inputs and outputs."""

    content: bytes
    difference: float
    signature: str = ""
    metadata: dict[str, Any] | None = None


def export(
    recognizer: Recognizer,
    path: str | os.PathLike[str],
    frames: int | None = None,
    people: int | None = None,
    *,
    network_only: bool = False,
    fps: float | None = None,
    picture: Picture | None = None,
    precision: str = "fp32",
) -> float:
    """Write an `.astm`, `.onnx` or `.pt2` file, once it has given the run's answers on generated clips.

    Args:
        recognizer: the run, which must have come from a checkpoint.
        path: its suffix chooses the format. An ONNX file's metadata also goes to `path` + ".json".
        frames: fixes T in a graph's points (N, M, T, V, C). By default it takes clips of any length, or
            the windows of a run that gives a class for each frame.
        people: M, by default the model's slots.
        network_only: write a graph of the models alone, with fixed shapes, from model input to logits.
        fps: the rate of the clips that a graph will be given, by default that of the training clips.
        picture: the width and height of the picture that a graph's points are fractions of.
        precision: "int8" makes an `.astm` file quicker, and about a quarter of the size.

    Returns:
        The largest difference between the file's answers and the run's in float32.

    Raises:
        ValueError: if the options do not suit the format, or the file's answers are not the run's.

    Example:
        >>> export(astm_fast.Recognizer.load("run"), "small.astm", precision="int8") < 0.25
        True
    """
    return write_export(
        recognizer, Path(path), frames, people, network_only, fps, picture, precision
    ).difference


def write_export(
    recognizer: Recognizer,
    path: Path,
    frames: int | None,
    people: int | None,
    network_only: bool,
    fps: float | None = None,
    picture: Picture | None = None,
    precision: str = "fp32",
) -> Exported:
    """`export`, with all that the command reports."""
    suffix, sized = path.suffix.lower(), frames is not None or people is not None
    if suffix not in TOLERANCES:
        raise ValueError(f"{path}: the name must end in .onnx, in .astm, or in .pt2 for torch.export")
    if suffix == EXPORT_SUFFIX and (sized or network_only):
        raise ValueError(f"{path}: --frames, --people and --network-only are for .onnx and .pt2 files")
    if precision not in ("fp32", "int8"):
        raise ValueError(f"{path}: the precision must be fp32 or int8, not {precision!r}")
    if precision == "int8" and suffix != EXPORT_SUFFIX:
        raise ValueError(f"{path}: a graph stays in fp32; choose int8 for an .astm file only")
    if network_only and sized:
        raise ValueError("--network-only has the model's own shapes, so it takes no --frames or --people")
    if (suffix == EXPORT_SUFFIX or network_only) and (fps, picture) != (None, None):
        raise ValueError(f"{path}: --fps and --picture are for a graph of raw points; give them to `predict`")
    recognizer = Recognizer(checkpoint_of(recognizer), "cpu")  # in float32, as the file is
    path.parent.mkdir(parents=True, exist_ok=True)

    if suffix == EXPORT_SUFFIX:
        exported = _recorded(recognizer, precision)
    elif network_only:
        exported = _network(recognizer, suffix)
    else:
        exported = _whole_graph(recognizer, suffix, frames, people, fps=fps, picture=picture)
    if not exported.difference <= (_INT8_TOLERANCE if precision == "int8" else TOLERANCES[suffix]):
        raise ValueError(
            f"{path} was not written: its answers are up to {exported.difference:.2g} from the run's"
        )
    write_atomically(path, exported.content)
    if suffix == ".onnx":  # a browser cannot read the metadata within the file
        write_atomically(Path(f"{path}.json"), json.dumps(exported.metadata, ensure_ascii=False).encode())
    return exported


def _recorded(recognizer: Recognizer, precision: str) -> Exported:
    run = checkpoint_of(recognizer)
    recordings = [Recording(*record_model(member.model, run.preprocessing.frames)) for member in run.members]
    content = encode_export(run, [one.in_int8() if precision == "int8" else one for one in recordings])
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, f"model{EXPORT_SUFFIX}")).write_bytes(content)
        loaded = Recognizer.load(file)
        probes = probe_clips(run, run.preprocessing.num_person, fixed_frames(run, None) or EXAMPLE_FRAMES)
        return Exported(
            content, largest_difference(partial(answers, loaded), partial(answers, recognizer), [probes])
        )


def _whole_graph(
    recognizer: Recognizer, suffix: str, frames: int | None, people: int | None, **source: Any
) -> Exported:
    run = recognizer.checkpoint
    graph = whole_graph(recognizer, frames, people, all_outputs=suffix == ".onnx", **source)
    _, people, frames, _, _ = graph.shape
    channels = [*"xyz"[: run.preprocessing.dims], "confidence"][: run.preprocessing.channels]
    metadata = (
        _metadata(recognizer)
        | {"channels": channels}
        | {key: value for key, value in source.items() if value}
    )
    if run.task.per_frame:
        plan = window_plan(run, frames)
        metadata["rules"] = plan.rules._asdict()
        if plan.durations:
            metadata["durations"] = plan.durations._asdict()
    content, runner = _GRAPH_WRITERS[suffix](graph, metadata)

    probes = probe_clips(run, people, frames)
    batches = [probes[:1, ..., : len(channels)], probes[1:]]
    if 2 in graph.free:
        batches += [probes[:2, :, :1], np.concatenate([probes, probes[:, :, ::-1], 0 * probes], axis=2)]
    difference = largest_difference(runner, partial(answers, recognizer, **source), batches)
    return Exported(content, difference, graph.signature(runner(probes)), metadata)


def _network(recognizer: Recognizer, suffix: str) -> Exported:
    run, networks = recognizer.checkpoint, Networks(recognizer)
    graph, streams = network_graph(networks), "+".join(networks.streams)
    metadata = _metadata(recognizer) | {"streams": streams}
    content, runner = _GRAPH_WRITERS[suffix](graph, metadata)

    def repaired(points: np.ndarray) -> list[RepairedClip]:
        return [repair_clip(recognizer.read(Clip(points, scored=True)), run.layout, run.preprocessing)]

    def found(points: np.ndarray) -> Answers:
        return runner(recognizer.engine.model_input(repaired(points), streams).numpy())

    def expected(points: np.ndarray) -> Answers:
        scores = recognizer.engine.score(repaired(points))
        outputs = networks.answers(
            *map(torch.from_numpy, (scores.logits, np.concatenate(scores.embeddings, 1)))
        )
        return {name: output.numpy() for name, output in zip(networks.outputs, outputs, strict=True)}

    probes = probe_clips(run, run.preprocessing.num_person, EXAMPLE_FRAMES)
    return Exported(
        content, largest_difference(found, expected, probes), graph.signature(found(probes[0])), metadata
    )


def _metadata(recognizer: Recognizer) -> dict[str, Any]:
    run = recognizer.checkpoint
    return {
        "classes": run.outputs,
        "layout": run.layout.to_dict(),
        "frame_rate": run.frame_rate,
        "astm_fast": __version__,
    }
