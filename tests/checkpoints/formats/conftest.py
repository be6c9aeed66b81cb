import pytest

from tests.tiny_models import save_checkpoint


@pytest.fixture(scope="package")
def original(tmp_path_factory):
    """Its rows are whole blocks of 256, which two or three ranks have to cut through."""
    shape = {"hidden_size": 256, "intermediate_size": 768, "attention_bias": True, "mlp_bias": True}
    return save_checkpoint(tmp_path_factory.mktemp("original"), spread=0.05, **shape)
