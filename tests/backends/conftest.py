import pytest
import torch

from astm_fast.backends import cpu


@pytest.fixture
def nan_outputs(monkeypatch):
    empty = cpu.empty
    monkeypatch.setattr(cpu, "empty", lambda *args: empty(*args).fill_(torch.nan))
