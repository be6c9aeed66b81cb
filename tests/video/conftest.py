from functools import cache

import pytest

from specdec.models.vision.families import load_adapter
from tests.video.checkpoints import FAMILIES, save_video_checkpoint


@pytest.fixture(scope="session")
def video_model(tmp_path_factory):
    """Gives the folder of a family's checkpoint."""
    return cache(lambda family: save_video_checkpoint(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="session")
def adapter_of(video_model):
    return cache(lambda family: load_adapter(video_model(family)))


@pytest.fixture(params=FAMILIES)
def family(request):
    return request.param
