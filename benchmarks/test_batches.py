"""What making model input costs: a training batch beside the step that it feeds, and one clip to predict."""

import numpy as np
import pytest
import torch

import astm_fast
from astm_fast.data.clip import Clip
from astm_fast.data.pipeline.augmentation import Augmentation
from astm_fast.data.pipeline.batches import Batcher
from astm_fast.data.pipeline.model_input import preprocess
from astm_fast.data.pipeline.preprocessing import Preprocessing
from astm_fast.data.store import ClipStore
from astm_fast.layouts import get_layout
from astm_fast.training.recipes import ALL_ROUND

STREAMS = ALL_ROUND
INDICES, SEED = torch.arange(16), torch.tensor([0, 0])
# For each preset: the layout, the people, the input's frames, and the longest clip.
WORKLOADS = {
    "shallow": ("kinect20", 1, 16, 100),
    "small": ("kinect20", 1, 32, 100),
    "paper": ("ntu25", 2, 64, 300),
}
AUGMENTATIONS = {"default": Augmentation(), "corrupted": Augmentation(rnd=0.3, cfo=0.3, ni=0.3)}


@pytest.fixture(params=WORKLOADS)
def workload(request, benchmark):
    name, people, frames, longest = WORKLOADS[request.param]
    layout, random = get_layout(name), np.random.default_rng(0)
    shapes = [(people, length, layout.num_joints, 3) for length in np.linspace(20, longest, 16, dtype=int)]
    store = ClipStore.from_clips(Clip(random.normal(size=shape).astype("f4"), layout) for shape in shapes)
    benchmark.group = f"model input, {request.param}"
    with astm_fast.use_backend("cpu"):
        yield request.param, store, Preprocessing(frames, people)


def check_and_time(benchmark, function, *arguments):
    with astm_fast.use_backend("reference"):
        expected = function(*arguments)
    torch.testing.assert_close(function(*arguments), expected, rtol=1e-4, atol=1e-4)
    benchmark(function, *arguments)


@pytest.mark.parametrize("augmentation", AUGMENTATIONS)
def test_batch(benchmark, workload, augmentation):
    _, store, preprocessing = workload
    batcher = Batcher(store, preprocessing, STREAMS, AUGMENTATIONS[augmentation])
    check_and_time(benchmark, batcher, INDICES, SEED)


def test_forward_and_backward_of_that_batch(benchmark, workload):
    preset, store, preprocessing = workload
    batch = Batcher(store, preprocessing, STREAMS)(INDICES)
    sizes = {"num_class": 10, "num_person": preprocessing.num_person, "in_channels": batch.shape[1]}
    model = astm_fast.create_model("astmnet", preset, graph=store.layout, **sizes)
    benchmark(lambda: torch.nn.functional.cross_entropy(model(batch), INDICES % 10).backward())
    assert model.head.weight.grad.isfinite().all()


def test_one_clip(benchmark, workload):
    _, store, preprocessing = workload
    check_and_time(benchmark, preprocess, [store[8]], store.layout, preprocessing, STREAMS)
