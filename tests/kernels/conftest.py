import pytest

from tests.conftest import on_triton


@pytest.fixture
def triton_kernels():
    """The Triton back end in float32: on the GPU if there is one, else in its interpreter."""
    with on_triton("float32") as kernels:
        yield kernels
