import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.special import softmax

import astm_fast
from astm_fast.data import Clip
from astm_fast.data.preprocessing import Preprocessing, preprocess
from astm_fast.export import Pipeline, export, export_program, writing
from astm_fast.export.network import Networks
from astm_fast.inference import Recognizer
from astm_fast.runs.familiarity import Likeness, Posture
from astm_fast.runs.prototypes import Prototypes
from astm_fast.runs.windows import Rules
from tests.inference import tiny
from tests.inference.tiny import CLASSES, body, decode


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


def _expected(recognizer, windows):
    clips = [Clip(window, scored=window.shape[-1] > recognizer.preprocessing.dims) for window in windows]
    predictions = [prediction for _, prediction in recognizer.classify(map(recognizer.read, clips))]
    return (
        [prediction.probabilities for prediction in predictions],
        [prediction.familiarity for prediction in predictions],
        [recognizer.embed(clip) for clip in clips],
    )


def _assert_agrees(run, recognizer, people):
    """`run` gives the probabilities, and perhaps the familiarity and the embedding after them."""

    def check(points, expected):
        for found, right in zip(run(points), expected, strict=False):
            np.testing.assert_allclose(found, right[: len(points)], atol=1e-4, rtol=1e-4, equal_nan=False)

    windows = _windows(recognizer, people)
    expected = _expected(recognizer, windows)
    for points in (windows, windows[:1], np.pad(windows, [(0, 0), (0, 0), (5, 283), (0, 0), (0, 0)])):
        check(points, expected)
    for frames in (1, 2, 3, 10):  # 95% of 10 frames is a tie for rounding
        short = windows[:, :, -frames:].copy()
        check(short, _expected(recognizer, short))
    if not recognizer.preprocessing.scored:
        confidence = np.random.default_rng(0).uniform(0, 100, (*windows.shape[:-1], 1)).astype(np.float32)
        rated = np.concatenate([windows, confidence], -1)
        check(rated, _expected(recognizer, rated))
    windows[0] = 0
    for output in run(windows):
        assert np.isnan(output).reshape(7, -1).all(1).tolist() == [True] + [False] * 6


def _eager(recognizer):
    pipeline = Pipeline(recognizer, all_outputs=True)
    return lambda points: [output.numpy() for output in pipeline(torch.from_numpy(points))]


def _calibrated(recognizer):
    """It knows the bodies of `_windows`, but for those that are too short to move."""
    run, windows = recognizer.checkpoint, _windows(recognizer, recognizer.preprocessing.num_person)
    embeddings = np.split(np.array(_expected(recognizer, windows)[2]), len(run.members), 1)
    members = [
        replace(member, prototypes=Prototypes.fit(own, np.arange(7) % 2))
        for member, own in zip(run.members, embeddings, strict=True)
    ]
    heights = np.linspace(-0.2, 0.2, run.layout.num_joints).tolist()
    posture = Posture(1, heights, most_scatter=1.1, most_tilt=100, least_movement=0.01)
    calibrated = Recognizer(replace(run, members=members, posture=posture, likeness=Likeness(0.3, 0.8)))
    assert 0 < np.count_nonzero(_expected(calibrated, windows)[1]) < 7
    return calibrated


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
    recognizer = _calibrated(tiny.recognizer(**options))
    _assert_agrees(_eager(recognizer), recognizer, people)


@pytest.mark.parametrize("scored", [False, True])
def test_a_hand_that_the_estimator_does_not_rate_is_believed(scored):
    recognizer = tiny.recognizer(["stgcn"], "joint", "hand21", ["stgcn"], scored=scored)
    windows = np.stack([body(12, 21, 4, seed, scored=True) for seed in range(2)])[:, None]
    windows[0, ..., -1] = windows[1, :, :, :5, -1] = 0
    expected = [recognizer.predict(window[0]).probabilities for window in windows]
    np.testing.assert_allclose(_eager(recognizer)(windows)[0], expected, atol=1e-4)


@pytest.mark.parametrize("crop", [0.95, 0.7])
def test_a_graph_crops_as_prediction_does(crop):
    preprocessing = Preprocessing(crop=crop)
    lengths = range(1, 5000 if crop == 0.95 else 2000)
    found = torch.stack(preprocessing.window(torch.tensor(lengths)), 1)
    assert found.tolist() == [list(preprocessing.window(length)) for length in lengths]


def _assert_has_no_float64(path):
    import onnx

    graph = onnx.shape_inference.infer_shapes(onnx.load(path)).graph
    types = {value.type.tensor_type.elem_type for value in graph.value_info}
    types |= {tensor.data_type for tensor in graph.initializer}
    assert onnx.TensorProto.FLOAT in types and onnx.TensorProto.DOUBLE not in types


def _picture_model():
    """It takes two people in 2D with a confidence, and matches their picture's shape."""
    lengths = np.random.default_rng(0).uniform(0.5, 1, 18).tolist()
    kind = {"layout": "coco17", "dims": 2, "scored": True, "bone_lengths": lengths, "aspect": 16 / 9}
    return tiny.recognizer(["stgcn"], "joint+speed+partner", shallow=["stgcn"], num_person=2, **kind)


def test_onnx_repairs_points_from_a_picture(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    recognizer = _calibrated(_picture_model())
    export(recognizer, tmp_path / "m.onnx", people=3)
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    _assert_agrees(lambda points: session.run(None, {"points": points}), recognizer, 3)
    assert [output.name for output in session.get_outputs()] == ["probabilities", "familiarity", "embedding"]
    _assert_has_no_float64(tmp_path / "m.onnx")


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
    assert sorted(file.name for file in tmp_path.iterdir()) == ["m.onnx", "m.onnx.json"]
    assert json.loads((tmp_path / "m.onnx.json").read_bytes())["classes"] == CLASSES
    _assert_has_no_float64(path)
    model = onnx.load(path)
    assert {node.domain for node in model.graph.node} == {""}
    assert not any("Sequence" in node.op_type for node in model.graph.node)
    assert b"site-packages" not in path.read_bytes()
    session = onnxruntime.InferenceSession(path)
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == CLASSES
    assert session.get_inputs()[0].shape == ["batch", 2, "frames", 20, "channels"]
    _assert_agrees(lambda points: session.run(None, {"points": points}), recognizer, 2)


def test_onnx_of_a_model_of_frames_takes_windows(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    model = Recognizer(tiny.phase_checkpoint(), precision="bf16")
    assert export(model, tmp_path / "m.onnx") < 1e-4
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    metadata = {key: json.loads(it) for key, it in session.get_modelmeta().custom_metadata_map.items()}
    assert (metadata["classes"][-1], metadata["frame_rate"]) == ("(background)", 10)
    assert (Rules(**metadata["rules"]), metadata["durations"]["typical"]) == (Rules(2, 1), [6, 9, 12, 15])
    assert session.get_inputs()[0].shape == ["batch", 1, 16, 20, "channels"]
    window = tiny.recording()[7:23]
    points = np.stack([window, 0 * window])[:, None]
    (probabilities, nobody), (phases, _) = session.run(["probabilities", "phases"], {"points": points})
    assert (probabilities.shape, phases.shape) == ((16, 5), (16, 4, 3))
    np.testing.assert_allclose(phases.sum(-1), probabilities[:, :-1], atol=1e-6)
    assert np.isnan(nobody).all()


def test_the_graph_and_the_rules_of_a_run_without_phases_give_its_timeline():
    model, window = Recognizer(replace(tiny.frame_checkpoint(), temperature=20.0)), tiny.recording()[7:23]
    probabilities, _, _ = Pipeline(model, all_outputs=True)(torch.from_numpy(window)[None, None])
    found = decode(probabilities[0].numpy(), model.classes, model.task.sliding().rules)
    expected = [(it.start, it.end, it.label) for it in model.timeline(window)]
    assert expected and [(it.start, it.end, it.label) for it in found] == expected


def test_the_network_of_a_run_with_phases_still_gives_logits_of_classes():
    model = Recognizer(tiny.phase_checkpoint())
    x = preprocess([model.read(body())], model.layout, model.preprocessing, "joint+joint_motion")
    logits, _, by_phase = Networks(model)(x)
    torch.testing.assert_close(logits.softmax(1)[:, 0], by_phase.softmax(1)[:, :3].sum(1))


def test_torch_export(tmp_path):
    recognizer = tiny.recognizer(layout="coco17", dims=2, scored=True, shallow=["astmnet"])
    export(recognizer, tmp_path / "m.pt2")
    metadata = {"classes": ""}
    program = torch.export.load(tmp_path / "m.pt2", extra_files=metadata)
    assert json.loads(metadata["classes"]) == CLASSES
    assert "astm_fast" not in {getattr(node.target, "namespace", "") for node in program.graph.nodes}
    module = program.module()
    _assert_agrees(lambda points: [module(torch.from_numpy(points)).numpy()], recognizer, 1)


def test_a_fixed_length_takes_shorter_clips_padded(one_slot):
    module = export_program(one_slot, frames=30).module()
    padded = torch.from_numpy(np.pad(body(17), [(0, 13), (0, 0), (0, 0)]))[None, None]
    np.testing.assert_allclose(
        module(padded)[0].detach(), one_slot.predict(body(17)).probabilities, atol=1e-4
    )


@pytest.mark.parametrize("value", [0.2, np.nan])
def test_a_graph_that_disagrees_replaces_nothing(one_slot, tmp_path, monkeypatch, value):
    wrong = b"new", lambda x: {"probabilities": np.full((len(x), 5), value)}
    monkeypatch.setitem(writing._GRAPH_WRITERS, ".pt2", lambda *_: wrong)
    (tmp_path / "m.pt2").write_bytes(b"old")
    with pytest.raises(ValueError, match="was not written"):
        export(one_slot, tmp_path / "m.pt2")
    assert (tmp_path / "m.pt2").read_bytes() == b"old"


def test_bad_requests(one_slot, tmp_path):
    with pytest.raises(ValueError, match=r"must end in \.onnx"):
        export(one_slot, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match="frames must be"):
        export(one_slot, tmp_path / "m.onnx", frames=0)
    with pytest.raises(ValueError, match=r"are for \.onnx and \.pt2"):
        export(one_slot, tmp_path / "m.astm", people=2)
    with pytest.raises(ValueError, match="takes no --frames"):
        export(one_slot, tmp_path / "m.onnx", frames=9, network_only=True)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("make", [tiny.checkpoint, tiny.frame_checkpoint, tiny.phase_checkpoint])
def test_an_astm_file_answers_as_its_run_and_is_not_exported_again(make, tmp_path):
    recognizer = Recognizer(make())
    assert export(recognizer, tmp_path / "m.astm") < 1e-4
    loaded = Recognizer.load(tmp_path / "m.astm")
    tiny.assert_same(loaded.predict(body()), recognizer.predict(body()), 1e-4)
    with pytest.raises(ValueError, match="cannot be exported again"):
        export(loaded, tmp_path / "m.onnx")


def test_the_network_alone_has_fixed_shapes_and_suits_nnapi(tmp_path):
    onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    from onnxruntime.tools.mobile_helpers.usability_checker import check_nnapi_partitions

    recognizer = tiny.recognizer(streams="bone+joint,joint", shallow=["astmnet"], num_person=2)
    export(recognizer, path := tmp_path / "m.onnx", network_only=True)
    streams = json.loads((tmp_path / "m.onnx.json").read_bytes())["streams"]
    x = preprocess([recognizer.read(body())], recognizer.layout, recognizer.preprocessing, streams)
    session = onnxruntime.InferenceSession(path)
    assert session.get_inputs()[0].shape == [1, 6, 8, 20, 2]
    logits, embedding = session.run(["logits", "embedding"], {"input": x.numpy()})
    np.testing.assert_allclose(softmax(logits[0]), recognizer.predict(body()).probabilities, atol=1e-4)
    np.testing.assert_allclose(embedding[0], recognizer.embed(body()), atol=1e-4)
    model = onnx.shape_inference.infer_shapes(onnx.load(path))
    stacks = {tensor.name: tensor.dims for tensor in model.graph.initializer if len(tensor.dims) > 2}
    products = [stacks.get(node.input[1]) for node in model.graph.node if node.op_type == "MatMul"]
    assert {tuple(dims[:-2]) for dims in products if dims} == {(2, 8, 3)}  # OpenCV 4 must broadcast none
    partitions = check_nnapi_partitions(model, True)
    assert (partitions.num_partitions, partitions.unsupported_ops) == (1, set())


def test_the_graph_gives_nan_for_a_clip_that_is_doubtful_throughout():
    model, points = tiny.recognizer(scored=True), body(channels=4, scored=True)
    batch = torch.from_numpy(np.stack([points, points * np.float32([1, 1, 1, 0.1])]))[:, None]
    sure, doubtful = Pipeline(model)(batch).detach().numpy()
    np.testing.assert_allclose(sure, model.predict(points).probabilities, atol=1e-4)
    assert np.isnan(doubtful).all()
