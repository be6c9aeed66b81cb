import shutil
from pathlib import Path

import pytest


@pytest.fixture
def copy(verifier, tmp_path):
    """The tiny verifier, in a folder that a test may change."""
    return Path(shutil.copytree(verifier, tmp_path / "copy"))
