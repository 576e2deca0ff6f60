"""Fixtures that name a back end, and that catch unwritten outputs and stray writes."""

import contextlib
import functools
import importlib.util
import math
import os
from typing import NamedTuple

import pytest
import torch

import astm_fast
from astm_fast.backends import load_backend

GPU = torch.cuda.is_available()
if not GPU:
    os.environ["TRITON_INTERPRET"] = "1"

ISAS = ("baseline", "avx2", "avx512", "neon")
BAND = 256


class Kernels(NamedTuple):
    name: str
    device: str
    dtype: torch.dtype
    repeats: int


def pytest_collection_modifyitems(items):
    for item in items:
        if not GPU and item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@contextlib.contextmanager
def on_cpu(isa):
    cpu = load_backend("cpu")
    if isa not in cpu.supported_isas():
        pytest.skip(f"this machine cannot run {isa}")
    with astm_fast.use_backend("cpu"), cpu.use_isa(isa):
        yield Kernels("cpu", "cpu", torch.float32, 2)


@functools.cache
def mend_triton_interpreter():
    """Triton 3.6's interpreter calls `int` on a 1-element array, which NumPy 2.5 refuses. 3.9's works."""
    if load_backend("triton").RELEASE >= (3, 9):
        return
    from triton.runtime import interpreter

    patch_tensor = interpreter._patch_lang_tensor

    def patch_with_index(tensor, *scope):
        patch_tensor(tensor, *scope)
        tensor.__index__ = lambda self: int(self.handle.data.item())

    interpreter._patch_lang_tensor = patch_with_index


@contextlib.contextmanager
def on_triton(dtype):
    if importlib.util.find_spec("triton") is None:
        pytest.skip("Triton is not installed")
    if not GPU:
        mend_triton_interpreter()
    with astm_fast.use_backend("triton"):
        yield Kernels("triton", "cuda" if GPU else "cpu", getattr(torch, dtype), 2 if GPU else 1)


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    """No test writes to the user's cache of prepared clips."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ASTM_FAST_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(params=ISAS)
def cpu_kernels(request):
    """The CPU back end, once for each instruction set that this machine runs."""
    with on_cpu(request.param) as kernels:
        yield kernels


@pytest.fixture(
    params=[
        *(f"cpu-{isa}" for isa in ISAS),
        "triton-float32",
        "triton-float16",
        pytest.param("triton-bfloat16", marks=pytest.mark.gpu),  # the interpreter gets bf16 wrong
    ]
)
def kernels(request):
    """Every back end with kernels. Triton runs on the GPU if there is one, else in its interpreter."""
    name, variant = request.param.split("-")
    with (on_cpu if name == "cpu" else on_triton)(variant) as kernels:
        yield kernels


@pytest.fixture
def guard_bands(monkeypatch):
    """Back ends allocate NaN-filled tensors between two bands, which must be untouched at the end."""
    buffers = []

    def empty(shape, dtype, device):
        buffers.append(torch.full((math.prod(shape) + 2 * BAND,), 7.0, dtype=dtype, device=device))
        return buffers[-1].data[BAND:-BAND].fill_(torch.nan).view(tuple(shape)).data

    for module in ("astm_fast.backends.cpu", "astm_fast.kernels.launch"):
        with contextlib.suppress(ModuleNotFoundError):
            monkeypatch.setattr(importlib.import_module(module), "empty", empty)
    yield
    assert all((buffer[:BAND] == 7).all() and (buffer[-BAND:] == 7).all() for buffer in buffers)
