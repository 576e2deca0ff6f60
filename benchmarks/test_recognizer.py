"""A trained run in use: one clip, a batch and a live stream. `recordings.py` times timelines."""

import importlib.util
import mmap
import statistics
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
import torch

import astm_fast
from astm_fast.checkpoint import Checkpoint, Member
from astm_fast.data.pipeline.model_input import preprocess
from astm_fast.data.pipeline.preprocessing import Preprocessing
from astm_fast.export import export
from astm_fast.inference import Recognizer
from benchmarks.measuring import interleaved
from benchmarks.runtimes import openvino
from benchmarks.workloads import CLASSES, Case, calibrate, randomise
from tests.repetitions.exercises import filmed, workout

PAPER = Case(training=False, batch=1)
STREAMS = "joint+joint_motion"


def recognizer_of(model, frames, streams):
    classes, preprocessing = list(map(str, range(CLASSES))), Preprocessing(frames, model.num_person)
    return Recognizer(
        Checkpoint(model.layout, preprocessing, classes, 48, [Member(streams, streams, model=model)])
    )


def recording(frames, joints=20):
    random = np.random.default_rng(0)
    return (random.normal(3, 0.3, (joints, 3)) + random.normal(0, 0.03, (frames, joints, 3))).astype("f4")


def squatting(times):
    """60 frames for each."""
    return filmed(workout(30, *[("squat", 50), 10] * times, 30)[0])


def model_input(recognizer, points):
    streams = recognizer.checkpoint.members[0].streams
    return preprocess([recognizer.read(points)], recognizer.layout, recognizer.preprocessing, streams)


def reference(recognizer, points):
    with astm_fast.use_backend("reference"):
        return recognizer.predict(points).probabilities


@pytest.fixture(autouse=True)
def _kernels():
    with astm_fast.use_backend("cpu"):
        yield


@pytest.fixture(scope="module")
def small():
    """What `train --preset small` makes of one-person Kinect clips, with random weights."""
    model = astm_fast.create_model("astmnet", "small", graph="kinect20", num_person=1, in_channels=6)
    calibrate(randomise(model), model_input(recognizer_of(model, 32, STREAMS), recording(48)))
    return recognizer_of(model, 32, STREAMS)


@pytest.mark.benchmark(group="one clip, small")
def test_predict_with_gaps(benchmark, small):
    points = recording(48)
    points[1::3] = points[10:30, 7] = 0
    np.testing.assert_allclose(small.predict(points).probabilities, reference(small, points), atol=1e-4)
    benchmark(small.predict, points)


@pytest.mark.benchmark(group="one clip, small")
@pytest.mark.parametrize("frames", [48, 300, 3000])
def test_predict(benchmark, small, frames):
    points = recording(frames)
    np.testing.assert_allclose(small.predict(points).probabilities, reference(small, points), atol=1e-4)
    benchmark(small.predict, points)


@pytest.mark.benchmark(group="one clip, small")
def test_its_model_alone(benchmark, small):
    model, x = small.checkpoint.members[0].model, model_input(small, recording(48))
    np.testing.assert_allclose(model(x).softmax(1)[0], reference(small, recording(48)), atol=1e-4)
    benchmark(model, x)


def test_paper_against_openvino(capsys):
    """One person in a model with two slots. Only our time includes the preprocessing."""
    pytest.importorskip("onnxscript")
    if importlib.util.find_spec("openvino") is None:
        pytest.skip("needs the peers extra")
    model, baseline = PAPER.models()
    recognizer, points = recognizer_of(model, PAPER.frames, "joint"), recording(80, PAPER.joints)
    x = model_input(recognizer, points)
    session = openvino(baseline, PAPER)
    expected = session(x).softmax(1)[0]
    np.testing.assert_allclose(recognizer.predict(points).probabilities, expected, atol=1e-3)
    runs = {"ours": lambda: recognizer.predict(points), "openvino": lambda: session(x)}
    ours, theirs = (1e3 * statistics.median(times) for times in interleaved(runs, 10, 0.25).values())
    with capsys.disabled():
        print(f"\npaper, one person: {ours:.1f} ms; OpenVINO {theirs:.1f} ms; {theirs / ours:.2f}x")


@pytest.mark.parametrize("clips", [16, 256])
def test_predict_batch(benchmark, small, clips):
    batch = [recording(30 + i % 40) for i in range(clips)]
    np.testing.assert_allclose(
        small.predict_batch(batch)[-1].probabilities, reference(small, batch[-1]), atol=1e-4
    )
    benchmark(small.predict_batch, batch)


@pytest.mark.parametrize("people", [1, 4])
def test_stream_of_240_frames(benchmark, small, people):
    frames = np.stack([recording(240) + 5 * person for person in range(people)], axis=1)

    def follow():
        stream = small.stream()
        return [stream.push(frame) for frame in frames][-1]

    np.testing.assert_allclose(follow()[0].raw.probabilities, reference(small, frames[-48:, 0]), atol=1e-4)
    benchmark(follow)


@pytest.fixture(scope="module")
def exported(small, tmp_path_factory):
    export(small, path := tmp_path_factory.mktemp("export") / "model.astm")
    return Recognizer.load(path)


@pytest.mark.parametrize("busy", [False, True], ids=["idle", "every core busy"])
def test_100_clips_with_an_export(benchmark, small, exported, busy):
    points, spin = recording(48), [sys.executable, "-c", "while True: pass"]
    np.testing.assert_allclose(exported.predict(points).probabilities, reference(small, points), atol=1e-4)
    with ExitStack() as stack:
        for _ in range(busy * torch.get_num_threads()):
            stack.callback(stack.enter_context(subprocess.Popen(spin)).kill)
        benchmark(lambda: [exported.predict(points) for _ in range(100)])


def test_explain(benchmark, small):
    assert benchmark(small.explain, recording(48)).label == small.predict(recording(48)).top(1)[0][0]


@pytest.mark.parametrize("squats", [50, 500])
def test_count(benchmark, squats):
    points = squatting(squats)
    assert abs(len(benchmark(astm_fast.find_repetitions, points, fps=30)) - squats) <= 1


@pytest.mark.parametrize("squats", [5, 50])
def test_count_live(benchmark, squats):
    points = squatting(squats)

    def follow():
        counter = astm_fast.RepetitionCounter(fps=30)
        return [repetition for frame in points for repetition in counter.push(frame)]

    assert len(benchmark.pedantic(follow, rounds=3)) == squats


def test_stream_memory_is_flat(small, capsys):
    """Over 100,000 frames of two people, who are each replaced by a new one every 500 frames."""
    stream, poses, held = small.stream(hop=48), np.stack([recording(500), recording(500) + 5], axis=1), []
    for frame in range(100_000):
        answer = stream.push(poses[frame % 500], [frame // 500, f"other {(frame + 250) // 500}"])
        if frame % 10_000 == 9_999:
            assert len(answer) == 2
            held.append(int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE / 1e6)
    with capsys.disabled():
        print(f"\nresident MB every 10,000 frames: {', '.join(f'{size:.1f}' for size in held)}")
    assert held[-1] - held[0] < 1
