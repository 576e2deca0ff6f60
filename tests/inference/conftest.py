import pytest

from tests.inference import tiny


@pytest.fixture(scope="session")
def one_slot():
    return tiny.recognizer()


@pytest.fixture(scope="session")
def two_slots():
    return tiny.recognizer(num_person=2)
