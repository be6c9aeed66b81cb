import pytest


@pytest.fixture
def adapter(adapter_of):
    return adapter_of("smolvlm")
