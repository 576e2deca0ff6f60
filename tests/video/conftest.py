import pytest


@pytest.fixture(autouse=True)
def _fresh(tmp_path, monkeypatch):
    """No test finds another's poses, or the user's model."""
    monkeypatch.setenv("ASTM_FAST_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("ASTM_FAST_POSE_MODEL", raising=False)
    from tests.video.films import Dots  # without PyAV this skips the test; at the top it would stop pytest

    Dots.pictures.clear()
