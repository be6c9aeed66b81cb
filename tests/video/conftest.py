import pytest


@pytest.fixture
def vision(vision_of):
    return vision_of("smolvlm")
