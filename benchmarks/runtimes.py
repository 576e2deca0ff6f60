"""Peers that run the baseline from a file, in inference. Each is specialised to the batch size."""

import functools
import hashlib
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from benchmarks.baseline import Baseline
from benchmarks.contenders import Outputs
from benchmarks.results import CACHE, hardware
from benchmarks.workloads import Case

Session = Callable[[Tensor], Tensor]

_CALIBRATION_CLIPS = 16


def cached(model: Baseline, setting: str, suffix: str, write: Callable[[Path], object]) -> Path:
    """The file that `write` makes, kept until the weights, the baselines' source or `setting` change."""
    digest = hashlib.sha256(f"{setting} {torch.__version__}".encode())
    for file in sorted(Path(inspect.getfile(Baseline)).parent.glob("*.py")):
        digest.update(file.read_bytes())
    for parameter in model.parameters():
        digest.update(parameter.detach().numpy().tobytes())
    path = CACHE / f"{digest.hexdigest()[:16]}{suffix}"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_stem(f"{path.stem}-part")
        write(unfinished)
        unfinished.replace(path)
    return path


def onnx_file(model: Baseline, case: Case) -> Path:
    """It has a free batch size, so one export serves all cases."""

    def write(path: Path) -> None:
        example = case.but(batch=2).clips()[0]
        program = torch.onnx.export(
            model, (example,), dynamic_shapes=({0: "batch"},), dynamo=True, verbose=False
        )
        assert program is not None
        program.save(path)

    return cached(model, case.shape, ".onnx", write)


def calibration_clips(case: Case) -> Tensor:
    """What the peers' quantisers take their ranges from. They include the clips that are timed."""
    return case.but(batch=_CALIBRATION_CLIPS, second_person=1.0).clips()[0]


def quantised_onnx_file(model: Baseline, case: Case) -> Path:
    """ONNX Runtime's static quantiser, with the types that its manual names for x86 and a scale a channel."""
    from onnxruntime import quantization

    def write(path: Path) -> None:
        quantization.quant_pre_process(onnx_file(model, case), path, skip_symbolic_shape=True)
        feeds = ({"x": clip[None].numpy()} for clip in calibration_clips(case))
        reader: Any = SimpleNamespace(get_next=lambda: next(feeds, None))
        quantization.quantize_static(
            path, path, reader, per_channel=True, activation_type=quantization.QuantType.QUInt8
        )

    return cached(model, f"{case.shape} int8", ".onnx", write)


def onnx_runtime(model: Baseline, case: Case, int8: bool = False) -> Session:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_free_dimension_override_by_name("batch", case.batch)
    options.add_session_config_entry("session.force_spinning_stop", "1")  # spin within a call, not after it
    file = (quantised_onnx_file if int8 else onnx_file)(model, case)
    session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
    name = session.get_inputs()[0].name
    return lambda x: torch.from_numpy(session.run(None, {name: x.numpy()})[0])


def openvino(model: Baseline, case: Case, float32: bool = True, int8: bool = False) -> Session:
    """Without `float32` it chooses the precision, which is bfloat16 where the processor has that.

    With `int8`, that is the precision of what NNCF's quantiser leaves in floating point.
    """
    # Importing OpenVINO or NNCF sends usage statistics unless this package fails to import.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    from openvino import Core, save_model

    def quantise(path: Path) -> None:
        import nncf

        clips = nncf.Dataset(list(calibration_clips(case)[:, None].numpy()))
        graph = nncf.quantize(core.read_model(file), clips, subset_size=_CALIBRATION_CLIPS)
        path.mkdir(exist_ok=True)
        save_model(graph, path / "model.xml", compress_to_fp16=False)

    core, file = Core(), onnx_file(model, case)
    graph = core.read_model(cached(model, case.shape, ".nncf", quantise) / "model.xml" if int8 else file)
    graph.reshape(list(case.clips()[0].shape))
    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    if float32:
        settings["INFERENCE_PRECISION_HINT"] = "f32"
    request = core.compile_model(graph, "CPU", settings).create_infer_request()
    return lambda x: torch.from_numpy(request.infer([x.numpy()], share_inputs=True)[0])


def inductor(model: Baseline, case: Case, float32: bool = True) -> Session:
    """`torch.compile`'s compiler with freezing, which folds norms and packs weights.

    It compiles ahead of time, because `torch.compile` cannot keep a frozen graph on disk.
    """
    from torch._inductor import aoti_compile_and_package, aoti_load_package

    def write(path: Path) -> None:
        with torch.no_grad(), torch.autocast("cpu", torch.bfloat16, enabled=not float32):
            program = torch.export.export(model, (case.clips()[0],))
            aoti_compile_and_package(program, package_path=str(path), inductor_configs={"freezing": True})

    setting = f"{case.shape} {case.batch} {float32} {torch.get_num_threads()} {hardware('cpu')}"
    return aoti_load_package(str(cached(model, setting, ".pt2", write)))


RUNTIMES: dict[str, Callable[[Baseline, Case], Session]] = {
    "onnxruntime": onnx_runtime,
    "openvino": openvino,
    "openvino-default": functools.partial(openvino, float32=False),
    "onnxruntime-int8": functools.partial(onnx_runtime, int8=True),
    "openvino-int8": functools.partial(openvino, int8=True),
    "openvino-default-int8": functools.partial(openvino, float32=False, int8=True),
    "compile": inductor,
    "compile-bf16": functools.partial(inductor, float32=False),
}


class RuntimeStep:
    """Inference of the baseline by one of `RUNTIMES`."""

    def __init__(self, contender: str, case: Case, models: tuple[torch.nn.Module, Baseline]) -> None:
        self.x, self.session = case.clips()[0], RUNTIMES[contender](models[1], case)

    def __call__(self) -> Tensor:
        return self.session(self.x)

    def first_outputs(self) -> Outputs:
        return Outputs(self())
