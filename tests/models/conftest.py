import pytest

import astm_fast


@pytest.fixture
def on_kernels():
    """The CPU back end, with the best instruction set."""
    with astm_fast.use_backend("cpu"):
        yield


@pytest.fixture(params=["reference", "cpu"])
def backend(request):
    with astm_fast.use_backend(request.param):
        yield request.param
