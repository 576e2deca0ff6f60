import pytest

from tests.training.tiny import train


@pytest.fixture(autouse=True)
def _own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("ASTM_FAST_CACHE", str(tmp_path_factory.getbasetemp() / "cache"))


@pytest.fixture(scope="session")
def ensemble(tmp_path_factory):
    """A finished run of two members. Tests only read it."""
    return train(tmp_path_factory.mktemp("ensemble"), streams="joint,bone_motion")
