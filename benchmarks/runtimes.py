"""Inference runtimes as peers. Each runs an ONNX export, in float32, specialised to the batch size."""

import hashlib
import inspect
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

import astm_fast
from benchmarks.baseline import Baseline
from benchmarks.contenders import Outputs
from benchmarks.results import CACHE
from benchmarks.workloads import Case

Session = Callable[[np.ndarray], np.ndarray]


def exported(model: nn.Module, case: Case) -> Path:
    """The model as an ONNX file with a free batch size, kept until its weights or its source change."""
    folders = (
        [Path(inspect.getfile(Baseline)).parent]
        if isinstance(model, Baseline)
        else [Path(astm_fast.__file__).with_name(name) for name in ("ops", "nn", "models")]
    )
    digest = hashlib.sha256(f"{case.shape} {torch.__version__}".encode())
    for file in sorted(file for folder in folders for file in folder.glob("*.py")):
        digest.update(file.read_bytes())
    for parameter in model.parameters():
        digest.update(parameter.detach().numpy().tobytes())
    path = CACHE / f"{digest.hexdigest()[:16]}.onnx"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        example = case.but(batch=2).clips()[0]
        program = torch.onnx.export(
            model, (example,), dynamic_shapes=({0: "batch"},), dynamo=True, verbose=False
        )
        assert program is not None
        program.save(path.with_suffix(".part"))
        path.with_suffix(".part").replace(path)
    return path


def onnx_runtime(path: Path, shape: torch.Size) -> Session:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_free_dimension_override_by_name("batch", shape[0])
    options.add_session_config_entry("session.force_spinning_stop", "1")  # spin within a call, not after it
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    name = session.get_inputs()[0].name
    return lambda x: session.run(None, {name: x})[0]


def openvino(path: Path, shape: torch.Size) -> Session:
    # Importing OpenVINO sends usage statistics unless this package fails to import.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    from openvino import Core

    core = Core()
    model = core.read_model(path)
    model.reshape(list(shape))
    settings = {
        "INFERENCE_PRECISION_HINT": "f32",
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
    }
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda x: request.infer([x], share_inputs=True)[0]


RUNTIMES = {"onnxruntime": onnx_runtime, "openvino": openvino}
ON_OUR_GRAPH = "-our-graph"


class RuntimeStep:
    """Inference of the baseline, or of our own model if the contender's name ends in `ON_OUR_GRAPH`."""

    def __init__(self, contender: str, case: Case, models: tuple[nn.Module, Baseline]) -> None:
        self.x = case.clips()[0]
        path = exported(models[0 if contender.endswith(ON_OUR_GRAPH) else 1], case)
        self.session = RUNTIMES[contender.removesuffix(ON_OUR_GRAPH)](path, self.x.shape)

    def __call__(self) -> Tensor:
        return torch.from_numpy(self.session(self.x.numpy()))

    def first_outputs(self) -> Outputs:
        return Outputs(self())
