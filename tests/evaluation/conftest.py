from tests.training.conftest import _own_cache, ensemble  # noqa: F401
