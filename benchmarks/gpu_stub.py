"""As much of a GPU as Triton and the models need to go through their motions without one."""

import contextlib
import importlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from astm_fast.backends import triton as backend
from astm_fast.kernels import launch
from astm_fast.models import network
from astm_fast.nn import layer
from astm_fast.ops.context import Context


class Driver:
    """A Triton driver for a GPU of that compute capability, such as 90. `launcher` gets every launch."""

    def __init__(self, capability: int, launcher: Callable[..., None] = lambda *args: None) -> None:
        self.capability, self.launcher = capability, launcher

    def get_current_device(self) -> str:
        return f"sm_{self.capability}"

    def get_current_stream(self, device: Any) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.capability, 32)


@contextlib.contextmanager
def targeting(driver: Driver) -> Iterator[None]:
    """Plans are made and compiled for the driver's GPU. Triton keeps that driver afterwards."""
    triton.runtime.driver.set_active(driver)
    with mock.patch.object(launch, "capability", lambda _: driver.capability):
        yield


@contextlib.contextmanager
def as_on_a_gpu(dtype: torch.dtype) -> Iterator[None]:
    """Models take a GPU's path under autocast to `dtype`, wherever their tensors are."""
    with contextlib.ExitStack() as stack:
        for caller in (network, layer):
            stack.enter_context(
                mock.patch.object(caller, "start_context", lambda *_: Context("triton", dtype))
            )
        for name in ("adaptive_graph", "temporal_conv"):
            module = importlib.import_module(f"astm_fast.ops.{name}")
            stack.enter_context(mock.patch.object(module, "worth_recomputing", lambda x: True))
        yield


class _Uncompiled(triton.compiler.CompiledKernel):
    """Takes the place of a compiled kernel, with all of its Python but the launcher."""

    def __init__(self, source: Any, **_: Any) -> None:
        self.src, self.name, self.hash = source, source.name, source.hash()
        self.module = self.function = self.packed_metadata = object()
        self._run = triton.runtime.driver.active.launcher

    def __del__(self) -> None:
        pass

    run = property(lambda self: self._run)


@contextlib.contextmanager
def stubbed(driver: Driver, dtype: torch.dtype = torch.bfloat16) -> Iterator[None]:
    """The host does all of its work for the driver's GPU, but nothing is compiled or computed."""
    with (
        targeting(driver),
        as_on_a_gpu(dtype),
        mock.patch.object(backend, "needs_check", lambda _: False),
        mock.patch.object(triton.compiler, "compile", _Uncompiled),
    ):
        yield
