"""Runs a test on each path that makes model input, by name, so that a fallback cannot pass as a kernel."""

import contextlib
import functools

import numpy as np
import pytest
import torch

import astm_fast
from astm_fast.bindings import extensions
from astm_fast.data.clip import Clip
from astm_fast.layouts import get_layout
from astm_fast.ops.high_order_features import native_module
from tests.conftest import ISAS, on_cpu

KINECT = get_layout("kinect20")
CUDA = pytest.param("cuda", marks=pytest.mark.gpu)


@contextlib.contextmanager
def _device_of(path):
    if path == "cuda":
        assert extensions.why_not("_cuda") is None
        assert native_module(torch.empty(0, device="cuda")) is extensions.load("_cuda")
    with on_cpu(path) if path in ISAS else astm_fast.use_backend("triton" if path == "cuda" else path):
        yield "cuda" if path == "cuda" else "cpu"


def _on(*paths):
    def decorate(test):
        @functools.wraps(test)
        def run(device, **arguments):
            with _device_of(device) as name:
                test(device=name, **arguments)

        return pytest.mark.parametrize("device", paths)(run)

    return decorate


on_each_kernel = _on(*ISAS, CUDA)
on_each_path = _on("reference", *ISAS, CUDA)
on_the_cpu = _on("reference", *ISAS)


def random_clip(people, frames, layout=KINECT, dims=3, scored=False, missing=0.0, seed=0):
    random = np.random.default_rng(seed)
    points = random.normal(size=(people, frames, layout.num_joints, dims + scored)).astype(np.float32)
    points[..., dims:] = random.uniform(0.2, 1, points[..., dims:].shape)
    points[random.random(points.shape[:3]) < missing] = np.nan
    return Clip(points, layout, scored)
