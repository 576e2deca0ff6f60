"""What is left after a failed capture. The captures themselves are tested in test_step.py, on a GPU."""

import gc
import weakref
from unittest import mock

import pytest
import torch

from astm_fast.training import capture


@pytest.mark.parametrize("pytorch_ended_the_pools", [False, True])
def test_a_graph_stays_alive_only_if_the_host_allocator_points_to_it(pytorch_ended_the_pools, monkeypatch):
    class Graph:
        pass

    end = mock.Mock(side_effect=RuntimeError if pytorch_ended_the_pools else None)
    release = mock.Mock()
    monkeypatch.setattr(torch._C, "_cuda_endAllocateToPool", end, raising=False)
    monkeypatch.setattr(torch._C, "_cuda_releasePool", release, raising=False)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(capture, "_record", mock.Mock())
    monkeypatch.setattr(capture, "_abandoned", [])
    graph = Graph()
    alive = weakref.ref(graph)
    capture._recover(graph, torch.device("cuda", 1), (0, 7))
    del graph
    gc.collect()
    assert (alive() is None) == pytorch_ended_the_pools
    assert release.call_args_list == ([] if pytorch_ended_the_pools else [mock.call(1, (0, 7))])
    assert capture._record.call_count == 1  # the empty capture that resets the generator
