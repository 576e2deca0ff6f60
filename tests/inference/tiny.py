"""Small runs with random weights, and random bodies to feed them."""

from dataclasses import replace

import numpy as np
import torch

from astm_fast.checkpoint import Checkpoint
from astm_fast.data.actions import BACKGROUND
from astm_fast.data.pipeline.model_input import preprocess_reference
from astm_fast.data.pipeline.preprocessing import Preprocessing
from astm_fast.inference import Recognizer
from astm_fast.inference.segments import Segment, Segmenter
from astm_fast.layouts import get_layout
from astm_fast.models.frame_head import add_frame_head
from astm_fast.models.registry import get_model_spec
from astm_fast.runs import Framing
from astm_fast.training.ensembles import build_members
from astm_fast.training.settings import Settings
from benchmarks.workloads import calibrate, randomise

CLASSES = ["<b>", "=1+1", "$x$", "走る", "wave"]


def body(frames=20, joints=20, channels=3, seed=0, pace=0.05, scored=False):
    rng = np.random.default_rng(seed)
    points = 3 + rng.normal(0, 0.3, (joints, channels)) + rng.normal(0, pace, (frames, joints, channels))
    if scored:
        points[..., -1] = rng.uniform(0.3, 1, (frames, joints))
    return points.astype(np.float32)


def checkpoint(models=("astmnet",), streams=None, layout="kinect20", shallow=(), **preprocessing):
    layout, preprocessing = get_layout(layout), Preprocessing(frames=8, **preprocessing)
    shape = (20, layout.num_joints, preprocessing.channels)
    bodies = [
        body(*shape, seed=seed, scored=preprocessing.scored) for seed in range(6 * preprocessing.num_person)
    ]
    points = torch.from_numpy(np.stack(bodies)).unflatten(0, (6, -1))
    members, widths = [], (8, 16)
    for name in models:
        inputs = streams or get_model_spec(name).streams or "joint+joint_motion"
        settings = Settings(model=name, streams=inputs, widths=widths[:1] if name in shallow else widths)
        for it in build_members(settings, layout, preprocessing, len(CLASSES)):
            x = preprocess_reference(points, layout, preprocessing, it.streams)
            calibrate(randomise(it.model, len(members)), x)
            with torch.no_grad():  # otherwise one class wins on every clip
                it.model.head.bias -= it.model.eval()(x).mean(0)
            members.append(replace(it, name=f"{name} {it.name}", model=it.model.eval()))
    return Checkpoint(layout, preprocessing, CLASSES, 12, members)


def recognizer(*args, **options):
    return Recognizer(checkpoint(*args, **options))


def sure(checkpoint):
    """Random weights give even probabilities, and so no action would ever be found."""
    return replace(checkpoint, temperature=0.02, frame_rate=10.0)


def frame_checkpoint(durations=(), **preprocessing):
    """With a class for each frame: four actions and the background."""
    run = checkpoint(trim=False, crop=1.0, **preprocessing)
    model = run.members[0].model
    framing = Framing(16, shortest=2, bridge=1, smoothing=3, durations=durations)
    add_frame_head(model, run.preprocessing.frames, framing.phases)
    randomise(model.head)
    windows = torch.from_numpy(recording()).reshape(4, 1, 15, 20, 3)
    x = preprocess_reference(windows, run.layout, run.preprocessing, run.members[0].streams)
    with torch.no_grad():
        model.head.classifier.bias -= model(x).mean((0, 2))
    return replace(sure(run), classes=[*CLASSES[:-1], BACKGROUND], framing=framing)


def phase_checkpoint():
    """As `frame_checkpoint`, but it tells each action's phases apart, as a run that is trained now does."""
    return replace(frame_checkpoint(durations=(6, 9, 12, 15)), temperature=1.0)


def recording(seed=0):
    """60 frames, whose pose and pace change every 15."""
    paces = [0.02, 0.9, 0.05, 0.4]
    return np.concatenate([body(15, seed=seed + i, pace=pace) for i, pace in enumerate(paces)])


def assert_same(got, expected, tolerance=1e-5):
    np.testing.assert_allclose(got.probabilities, expected.probabilities, atol=tolerance, equal_nan=False)


def assert_differs(one, other):
    assert np.abs(one.probabilities - other.probabilities).max() > 1e-3


def decode(probabilities, classes, rules):
    """The actions in a whole recording's probabilities (T, classes + 1), with the background last."""
    segmenter = Segmenter(classes, rules)
    events = segmenter.push(probabilities) + segmenter.close()
    return [
        Segment(event.start, event.end, event.label, event.confidence)
        for event in events
        if event.end is not None
    ]
