import pytest

from astm_fast.inference import Recognizer
from tests.inference import tiny


@pytest.fixture(scope="session")
def one_slot():
    return tiny.recognizer()


@pytest.fixture(scope="session")
def two_slots():
    return tiny.recognizer(num_person=2)


@pytest.fixture(scope="session")
def of_clips():
    return Recognizer(tiny.sure(tiny.checkpoint()))


@pytest.fixture(scope="session")
def of_frames():
    return Recognizer(tiny.frame_checkpoint())


@pytest.fixture(scope="session")
def of_phases():
    return Recognizer(tiny.phase_checkpoint())


@pytest.fixture(params=["of_clips", "of_frames", "of_phases"])
def either(request):
    return request.getfixturevalue(request.param)
