"""A traced program as the bytes of an ONNX or `.pt2` file, with a function that runs them."""

import io
import logging
import os
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

OPSET = 18

Runner = Callable[[np.ndarray], np.ndarray]


def as_onnx(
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


def as_pt2(program: torch.export.ExportedProgram, metadata: dict[str, str]) -> tuple[bytes, Runner]:
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    file = io.BytesIO()
    torch.export.save(program, file, extra_files=metadata)
    module = torch.export.load(io.BytesIO(file.getvalue())).module()
    return file.getvalue(), lambda points: module(torch.from_numpy(points)).numpy()


@contextmanager
def quiet() -> Iterator[None]:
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
