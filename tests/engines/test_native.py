"""The native engine gives PyTorch's answers, without PyTorch."""

import json
import multiprocessing
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune

from astm_fast import create_model, list_models, use_backend
from astm_fast.data.clip import Clip
from astm_fast.data.pipeline.model_input import preprocess
from astm_fast.data.pipeline.preprocessing import Preprocessing, RepairedClip, repair_clip
from astm_fast.engines.native import NativeModel, model_input, processor
from astm_fast.engines.recorder import record_model
from astm_fast.layouts import get_layout
from astm_fast.models import PRESETS, ASTMNet, freeze
from astm_fast.models.frame_head import add_frame_head
from astm_fast.nn import TemporalConv
from benchmarks.workloads import calibrate, randomise
from tests.models import tiny

VARIANTS = [
    *((name, {}) for name in list_models()),
    ("astmnet", {"num_person": 1}),
    ("astmnet", {"num_person": 3, "drop_out": 0.5}),
    ("astmnet", {"graph_fusion": "summed"}),
    ("astmnet", {"graph_fusion": "summed", "graph_parts": "AB"}),
    ("astmnet", {"graph_parts": "BC", "asgm_blocks": 2, "temporal": "plain"}),
    ("astmnet", {"pooling": "joints"}),
    ("ctrgcn", {"adaptive": False}),
    ("mb-agcn", {"fusion": "adaptive", "precomputed": True}),
    ("mb-agcn", {"fusion": "concat_se", "scored": True}),
]


def native(model, frames):
    program, weights = record_model(model, frames)
    return NativeModel(json.loads(json.dumps(program)), weights)


@torch.no_grad()
def assert_same_answers(engine, model, x):
    logits, embeddings = engine(x.numpy())
    with use_backend("reference"):
        expected, embedded = model.eval()(x), model.embed(x)[:, -engine.embedding_width :]
    assert logits.dtype == embeddings.dtype == np.float32
    assert (engine.input_shape, engine.logits_shape) == (x.shape[1:], expected.shape[1:])
    np.testing.assert_allclose(logits, expected, rtol=1e-5, atol=1e-4)
    np.testing.assert_allclose(embeddings, embedded, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "options", "per_frame"),
    [(*variant, False) for variant in VARIANTS]
    + [(*variant, True) for variant in VARIANTS if variant[0] != "pose-rocket"],
)
def test_every_model_with_either_head(name, options, per_frame):
    model = tiny.tiny_model(name, **options)
    if per_frame:
        for network in getattr(model, "members", [model]):
            add_frame_head(network, 9)
            for layer in randomise(network.head).context:
                layer.weight.data /= 8  # for logits of the usual size
    engine = native(model, 9)
    assert model.training
    for clips, absent in [(1, []), (1, [(0, 0)]), (5, [(1, 1), (2, 0), (4, 0), (4, 1)])]:
        assert_same_answers(engine, model, tiny.tiny_clips(model, clips, 9, absent))


@pytest.mark.parametrize("preset", PRESETS["astmnet"])
def test_every_size_of_astmnet(preset):
    model = randomise(create_model("astmnet", preset=preset, num_class=5, graph="coco17"))
    calibrate(model, tiny.tiny_clips(model, 2, 16, absent=[]))
    assert_same_answers(native(model, 16), model, tiny.tiny_clips(model, 2, 16, seed=1))


@pytest.mark.parametrize("threads", [2, 3])
@pytest.mark.parametrize("options", [{}, {"graph_fusion": "summed"}])
def test_any_batch_on_any_number_of_threads(options, threads, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", str(threads))
    monkeypatch.setattr(processor, "_resting_until", 0.0)
    monkeypatch.setattr(processor, "_REST", 0)
    model = tiny.tiny_model(widths=(8,), **options)
    engine = native(freeze(model), 1)
    assert processor.thread_count() == threads
    for clips in (0, 1, 3):
        assert_same_answers(engine, model, tiny.tiny_clips(model, clips, 1))


@pytest.mark.parametrize("name", list_models())
def test_the_number_of_threads_changes_no_bit(name, monkeypatch):
    """Or an answer would depend on whether the threads are resting."""
    model = tiny.tiny_model(name)
    engine, x = native(model, 16), tiny.tiny_clips(model, 1, 16).numpy()
    monkeypatch.setattr(processor, "threads_for", lambda program: 1)
    alone = engine(x)
    monkeypatch.setattr(processor, "threads_for", lambda program: 2)
    np.testing.assert_equal(engine(x), alone)


def test_threads_that_were_slower_than_one_rest_for_a_while(monkeypatch):
    class Stalling:
        def run(self, memory, kernels, threads):
            used.append(threads)
            clock.now += seconds[threads]

    clock, used, seconds, program = SimpleNamespace(now=0.0), [], {1: 0.002, 2: 0.001}, Stalling()
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    monkeypatch.setattr(processor, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr(processor, "_resting_until", 0.0)

    def run(times):
        start, used[:] = clock.now, []
        for _ in range(times):
            processor.run(program, np.zeros((1, 1)), processor.threads_for(program))
        return clock.now - start

    run(4)
    assert used == [1, 2, 2, 2]
    seconds[2] = 0.06
    assert run(5000) < 1.1 * 5000 * seconds[1]
    seconds[2] = 0.001
    run(1000)
    assert used[-1] == 2


def test_threads_share_an_engine():
    model = tiny.tiny_model()
    batches = [tiny.tiny_clips(model, clips=1 + seed % 3, seed=seed).numpy() for seed in range(40)]
    alone, shared = native(model, 7), native(model, 7)
    with ThreadPoolExecutor(4) as pool:
        for got, x in zip(pool.map(shared, batches), batches, strict=True):
            np.testing.assert_equal(got, alone(x))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_process_does_not_wait_for_its_parents_threads(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    model = tiny.tiny_model(widths=(8,))
    engine, x = native(model, 7), tiny.tiny_clips(model).numpy()
    logits, _ = engine(x)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: np.testing.assert_allclose(engine(x)[0], logits, atol=1e-5), daemon=True
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_an_absent_person_costs_no_run_of_the_blocks(monkeypatch):
    model = tiny.tiny_model()
    engine, x = native(model, 7), tiny.tiny_clips(model, clips=3, absent=[(0, 1), (1, 1), (2, 0)]).numpy()
    engine(x)
    blocks, copies = engine._networks[0].blocks, []
    monkeypatch.setattr(blocks, "run", lambda workspaces, *_: copies.append(len(workspaces)))
    engine(x)
    assert sum(copies) == 3


def test_input_of_another_shape_is_refused():
    with pytest.raises(ValueError, match=r"\(3, 7, 7, 2\), not \(3, 8, 7, 2\)"):
        native(tiny.tiny_model(), 7)(np.zeros((1, 3, 8, 7, 2), np.float32))


class Own(ASTMNet):
    pass


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: nn.Sequential(model), "Sequential for the native engine.*not one of them"),
        (lambda model: setattr(model, "__class__", Own), "export Own .* the model is of the class Own"),
        (lambda model: model.blocks.append(nn.GELU()), "ASTMNet .* blocks.3 is of the class GELU"),
        (lambda model: model.blocks.append(nn.Linear(20, 20)), "blocks.3 is not what"),
        (lambda model: setattr(model, "head", nn.Identity()), "head is of the class Identity"),
        (lambda model: setattr(model, "head", TemporalConv(20)), "head is not what"),
        (lambda model: setattr(model, "drop_out", nn.Linear(20, 20)), "drop_out is not what"),
        (lambda model: setattr(model, "input_norm", nn.BatchNorm1d(42, affine=False)), "input_norm is not"),
        (lambda model: setattr(model.blocks[0].temporal.norm, "running_mean", None), "blocks.0 is not"),
        (lambda model: model.register_forward_hook(print), "the model has a hook"),
        (lambda model: setattr(model, "embed", abs), "the model has a hook or a replaced method"),
        (lambda model: prune.identity(model.blocks[1].spatial, "weight"), "blocks.1.spatial has a hook"),
        (lambda model: parametrize.register_parametrization(model.head, "weight", nn.Tanh()), "Parametrized"),
    ],
)
def test_a_model_with_code_of_its_own_is_refused_by_name(change, message):
    model = tiny.tiny_model()
    changed = change(model)
    with pytest.raises(ValueError, match=message):
        record_model(changed if isinstance(changed, nn.Sequential) else model, 7)


def damaged_clips(channels):
    rng = np.random.default_rng(0)
    for people, frames in [(1, 1), (2, 40), (3, 9)]:
        points = rng.uniform(0.5, 1, (people, frames, 17, channels)).astype(np.float32)
        points[rng.random(points.shape[:3]) < 0.1] = np.nan
        yield points


@pytest.mark.parametrize("crop", [(0, 1), (2, 3)])
@pytest.mark.parametrize("options", [{}, {"dims": 2, "scored": True, "smoothing": True, "num_person": 2}])
def test_model_input_is_that_of_preprocess(options, crop):
    layout, preprocessing = get_layout("coco17"), Preprocessing(frames=12, **options)
    clips = [Clip(points, scored=preprocessing.scored) for points in damaged_clips(preprocessing.channels)]
    clips[0] = repair_clip(clips[0], layout, preprocessing)
    for some in (clips, []):
        arguments = some, layout, preprocessing, "joint9+bone6+reach", crop
        np.testing.assert_array_equal(model_input(*arguments), preprocess(*arguments), strict=True)


@pytest.mark.parametrize("shape", [(1, 0, 17, 3), (1, 17, 1, 3)])
def test_a_repaired_clip_of_another_shape_never_reaches_the_kernel(shape):
    clip = RepairedClip(np.zeros(shape, np.float32), ())
    with pytest.raises(ValueError, match="expected repaired points"):
        model_input([clip], get_layout("coco17"), Preprocessing(), "joint")


def test_it_imports_no_pytorch():
    model = tiny.tiny_model("mb-agcn")
    x, recording = tiny.tiny_clips(model).numpy(), record_model(model, 7)
    script = """
import pickle, sys
import numpy as np
from astm_fast.engines.native import NativeModel
recording, x, expected = pickle.load(sys.stdin.buffer)
np.testing.assert_allclose(NativeModel(*recording)(x)[0], expected, atol=1e-5)
assert not {"torch", "triton", "scipy"} & set(sys.modules)
"""
    given = pickle.dumps((recording, x, NativeModel(*recording)(x)[0]))
    subprocess.run([sys.executable, "-c", script], input=given, check=True)
