import importlib.util

import pytest

from tests.conftest import on_triton

collect_ignore_glob = [] if importlib.util.find_spec("triton") else ["test_*.py"]


@pytest.fixture
def triton_kernels():
    """The Triton back end in float32: on the GPU if there is one, else in its interpreter."""
    with on_triton("float32") as kernels:
        yield kernels
