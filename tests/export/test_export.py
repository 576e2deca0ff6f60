import json
from dataclasses import replace

import numpy as np
import pytest
import torch

import astm_fast
from astm_fast.data import Clip
from astm_fast.export import Pipeline, export, export_program, input_shape, writing
from astm_fast.inference import Recognizer
from astm_fast.inference.segments import Rules, decode
from tests.inference import tiny
from tests.inference.tiny import CLASSES, body


@pytest.fixture(scope="module")
def one_slot():
    return tiny.recognizer()


def _windows(recognizer, people):
    """Every way in which raw points mark what is missing."""
    shape = (12, recognizer.layout.num_joints, recognizer.preprocessing.channels)
    bodies = [body(*shape, seed=i, scored=recognizer.preprocessing.scored) for i in range(7 * people)]
    windows = np.stack(bodies).reshape(7, people, *shape)
    dims = recognizer.preprocessing.dims
    windows[1, :, 2:9, 5] = np.nan
    windows[2, :, :2] = 0
    windows[3, :-1] = 0
    windows[4, ..., :dims] -= windows[4, :, :, :1, :dims]
    windows[5, ..., :dims] -= 3
    windows[5, :, 3:6, 0] = 0
    windows[6, :, 4:, 9, -1] = 0
    windows[6, :, 3:5, 7] = -1
    windows[6, :, 5:8, 11, -1] = 0.01
    windows[6, 1:2, :-2] = np.nan
    windows[1, :, [4, 6, 7]] = 0
    return windows


def _predict(recognizer, windows):
    clips = [recognizer.read(Clip(window, scored=recognizer.preprocessing.scored)) for window in windows]
    return np.array([prediction.probabilities for _, prediction in recognizer.classify(clips)])


def _assert_agrees(run, recognizer, people):
    windows = _windows(recognizer, people)
    expected = _predict(recognizer, windows)
    np.testing.assert_allclose(run(windows), expected, atol=1e-4)
    np.testing.assert_allclose(run(windows[:1]), expected[:1], atol=1e-4)
    padded = np.pad(windows, [(0, 0), (0, 0), (5, 283), (0, 0), (0, 0)])
    np.testing.assert_allclose(run(padded), expected, atol=1e-4)
    for frames in (1, 2, 3, 10):  # 95% of 10 frames is a tie for rounding
        short = windows[:, :, -frames:].copy()
        np.testing.assert_allclose(run(short), _predict(recognizer, short), atol=1e-4)
    windows[0] = 0
    assert np.isnan(run(windows)).all(1).tolist() == [True] + [False] * 6


@pytest.mark.parametrize(
    ("people", "options"),
    [
        (1, {}),
        (1, {"num_person": 2}),
        (2, {"repair": "gaps"}),
        (2, {"repair": "off"}),
        (3, {"num_person": 2}),
        (2, {"layout": "coco17", "dims": 2, "scored": True, "streams": "bone6+joint,joint"}),
    ],
)
def test_the_pipeline_equals_the_recognizer(people, options):
    recognizer = tiny.recognizer(**options)
    _assert_agrees(lambda points: Pipeline(recognizer)(torch.from_numpy(points)).numpy(), recognizer, people)


def _picture_model():
    """It takes two people in 2D with a confidence, and matches their picture's shape."""
    lengths = np.random.default_rng(0).uniform(0.5, 1, 18).tolist()
    kind = {"layout": "coco17", "dims": 2, "scored": True, "bone_lengths": lengths, "aspect": 16 / 9}
    return tiny.recognizer(["stgcn"], "joint", shallow=["stgcn"], num_person=2, **kind)


def test_onnx_repairs_points_from_a_picture(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    recognizer = _picture_model()
    export(recognizer, tmp_path / "m.onnx", people=3)
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    _assert_agrees(lambda points: session.run(None, {"points": points})[0], recognizer, 3)


def test_onnx_of_an_ensemble_of_every_model(tmp_path):
    onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    # A run of ems-agcn is three members that are each an agcn.
    models = [name for name in astm_fast.list_models() if name != "ems-agcn"]
    # The repair is slow to trace, and the two other ONNX tests have it.
    preprocessing = {"num_person": 2, "smoothing": True, "repair": "off"}
    recognizer = tiny.recognizer(models, "motion9+bone9", shallow=["stgcn", "agcn"], **preprocessing)
    path = tmp_path / "m.onnx"
    assert export(recognizer, path) < 1e-4
    assert [file.name for file in tmp_path.iterdir()] == ["m.onnx"]
    model = onnx.load(path)
    assert {node.domain for node in model.graph.node} == {""}
    assert not any("Sequence" in node.op_type for node in model.graph.node)
    assert b"site-packages" not in path.read_bytes()
    session = onnxruntime.InferenceSession(path)
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == CLASSES
    assert [(it.name, it.shape) for it in session.get_inputs()] == [("points", ["batch", 2, "frames", 20, 3])]
    _assert_agrees(lambda points: session.run(["probabilities"], {"points": points})[0], recognizer, 2)


def test_onnx_of_a_model_of_frames_takes_windows(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    model = Recognizer(replace(tiny.frame_checkpoint(), temperature=20.0), precision="bf16")
    assert export(model, tmp_path / "m.onnx") < 1e-4
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    metadata = {key: json.loads(it) for key, it in session.get_modelmeta().custom_metadata_map.items()}
    assert (metadata["classes"][-1], metadata["frame_rate"]) == ("(background)", 10)
    assert session.get_inputs()[0].shape == ["batch", 1, 16, 20, 3]
    window = tiny.recording()[7:23]
    probabilities, nobody = session.run(None, {"points": np.stack([window, 0 * window])[:, None]})[0]
    found, expected = (
        decode(probabilities, model.classes, Rules(**metadata["rules"])),
        Recognizer(model.checkpoint).timeline(window),
    )
    assert expected and [(it.start, it.end, it.label) for it in found] == [
        (it.start, it.end, it.label) for it in expected
    ]
    assert np.isnan(nobody).all()


def test_torch_export(tmp_path):
    recognizer = tiny.recognizer(layout="coco17", dims=2, scored=True, shallow=["astmnet"])
    export(recognizer, tmp_path / "m.pt2")
    metadata = {"classes": ""}
    program = torch.export.load(tmp_path / "m.pt2", extra_files=metadata)
    assert json.loads(metadata["classes"]) == CLASSES
    assert "astm_fast" not in {getattr(node.target, "namespace", "") for node in program.graph.nodes}
    module = program.module()
    _assert_agrees(lambda points: module(torch.from_numpy(points)).numpy(), recognizer, 1)


def test_a_fixed_length_takes_shorter_clips_padded(one_slot):
    module = export_program(one_slot, frames=30).module()
    padded = torch.from_numpy(np.pad(body(17), [(0, 13), (0, 0), (0, 0)]))[None, None]
    np.testing.assert_allclose(
        module(padded)[0].detach(), one_slot.predict(body(17)).probabilities, atol=1e-4
    )
    assert input_shape(one_slot, 30, None) == ["batch", 1, 30, 20, 3]


@pytest.mark.parametrize("value", [0.2, np.nan])
def test_a_graph_that_disagrees_replaces_nothing(one_slot, tmp_path, monkeypatch, value):
    monkeypatch.setattr(writing, "export_program", lambda *_: None)
    monkeypatch.setattr(writing, "as_pt2", lambda *_: (b"new", lambda x: np.full((len(x), 5), value)))
    (tmp_path / "m.pt2").write_bytes(b"old")
    with pytest.raises(ValueError, match="was not written"):
        export(one_slot, tmp_path / "m.pt2")
    assert (tmp_path / "m.pt2").read_bytes() == b"old"


def test_bad_requests(one_slot, tmp_path):
    with pytest.raises(ValueError, match=r"must end in \.onnx"):
        export(one_slot, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match="frames must be"):
        export(one_slot, tmp_path / "m.onnx", frames=0)


def test_the_graph_gives_nan_for_a_clip_that_is_doubtful_throughout():
    model, points = tiny.recognizer(scored=True), body(channels=4, scored=True)
    batch = torch.from_numpy(np.stack([points, points * np.float32([1, 1, 1, 0.1])]))[:, None]
    sure, doubtful = Pipeline(model)(batch).detach().numpy()
    np.testing.assert_allclose(sure, model.predict(points).probabilities, atol=1e-4)
    assert np.isnan(doubtful).all()
