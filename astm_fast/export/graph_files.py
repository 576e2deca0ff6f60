"""A graph as the bytes of an ONNX or `.pt2` file, with a function that runs those bytes."""

import gc
import importlib.util
import io
import json
import logging
import os
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from astm_fast.export.checking import Answers, Runner
from astm_fast.export.tracing import Graph

# The oldest that PyTorch's exporter writes.
OPSET = 18
_ONNX_PACKAGES = ("onnx", "onnxscript", "onnxruntime")


def as_onnx(graph: Graph, metadata: dict[str, Any]) -> tuple[bytes, Runner]:
    if absent := [name for name in _ONNX_PACKAGES if importlib.util.find_spec(name) is None]:
        raise ValueError(f"ONNX export needs {', '.join(absent)}: pip install {' '.join(absent)}")
    import onnx
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    with _tracing():
        exported = torch.onnx.export(
            graph.trace(),
            (),
            input_names=[graph.input],
            output_names=graph.outputs,
            dynamic_shapes=[graph.axis_names],
            opset_version=OPSET,
            dynamo=True,
            optimize=False,
            verbose=False,
        )
        assert exported is not None
        model = _simplified(exported.model_proto)
    if not graph.free:
        _spell_out_broadcasts(model)
    # The exporter notes where each node came from, with paths on this machine.
    for part in (model.graph, *model.graph.node, *model.graph.input, *model.graph.value_info):
        del part.metadata_props[:]
    onnx.helper.set_model_props(model, _as_texts(metadata))
    onnx.checker.check_model(model)
    content = model.SerializeToString()
    session = onnxruntime.InferenceSession(content, _session_options(), ["CPUExecutionProvider"])
    return content, lambda x: dict(zip(graph.outputs, session.run(None, {graph.input: x}), strict=True))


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
    # This also turns sequences, which few runtimes have, into splits.
    onnxscript.optimizer.fold_constants(simple)
    onnxscript.optimizer.remove_unused_nodes(simple)
    return simple


def _spell_out_broadcasts(model: Any) -> None:
    """Repeat each stack of constant matrices over its product's batch, which OpenCV 4 broadcasts wrongly."""
    import onnx
    import onnxscript.optimizer

    inferred = onnx.shape_inference.infer_shapes(model).graph
    shapes = {value.name: value.type.tensor_type.shape for value in (*inferred.value_info, *inferred.output)}
    stacks = {tensor.name: tensor for tensor in model.graph.initializer if len(tensor.dims) > 2}
    for node in model.graph.node:
        if node.op_type == "MatMul" and node.input[1] in stacks:
            stack = onnx.numpy_helper.to_array(stacks[node.input[1]])
            batch = [size.dim_value for size in shapes[node.output[0]].dim[:-2]]
            node.input[1] = f"{node.output[0]}_matrices"
            repeated = np.broadcast_to(stack, (*batch, *stack.shape[-2:]))
            model.graph.initializer.append(onnx.numpy_helper.from_array(repeated, node.input[1]))
    onnxscript.optimizer.remove_unused_nodes(model)


def _session_options() -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3  # errors only
    return options


def as_pt2(graph: Graph, metadata: dict[str, Any]) -> tuple[bytes, Runner]:
    if torch.__version__ < "2.9":
        raise ValueError("PyTorch 2.8 cannot save a .pt2 graph with NaN in it; upgrade it, or write .onnx")
    file = io.BytesIO()
    with _tracing():
        program = graph.trace()
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)
        torch.export.save(program, file, extra_files=_as_texts(metadata))
        module = torch.export.load(io.BytesIO(file.getvalue())).module()

    def run(x: np.ndarray) -> Answers:
        found = module(torch.from_numpy(x))
        outputs = found if len(graph.outputs) > 1 else [found]
        return {name: output.numpy() for name, output in zip(graph.outputs, outputs, strict=True)}

    return file.getvalue(), run


def _as_texts(metadata: dict[str, Any]) -> dict[str, str]:
    return {key: json.dumps(value, ensure_ascii=False) for key, value in metadata.items()}


@contextmanager
def _tracing() -> Iterator[None]:
    """Without the exporters' remarks on their own internals, and without two things that slow them.

    Those are the stack trace of each node, and the garbage collector's walks over a growing graph.
    """
    config, muted = vars(torch.fx.config), logging.root.manager.disable
    collecting, no_traces = gc.isenabled(), config.get("do_not_emit_stack_traces")
    logging.disable(max(muted, logging.WARNING))
    config["do_not_emit_stack_traces"] = True
    gc.disable()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(muted)
        config["do_not_emit_stack_traces"] = no_traces
        if collecting:
            gc.enable()
