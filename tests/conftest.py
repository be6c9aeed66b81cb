import gc
import os
import shutil
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub.constants import HF_HOME
from PIL import Image

from specdec import Engine
from specdec.cli import main
from specdec.ingress.media_decoder import MediaDecoder
from specdec.kernels.cpu.backend import CpuKernels, instruction_sets
from specdec.models.vision.families import load_family
from specdec.protocol.drafts import DraftCosts
from specdec.router import scheduler
from specdec.runtime.runner import ModelRunner
from specdec.sandbox import SandboxPool
from specdec.worker import loading, profiling
from specdec.worker.backlogs import Backlogs
from specdec.worker.planner import Planner
from tests.families import save_family
from tests.tiny_models import save_checkpoint
from tests.video.checkpoints import CURRENT_FAMILIES, FAMILIES, save_video_checkpoint

# The models are tiny, and idle threads would spin on the other tests' core.
torch.set_num_threads(1)
loading.default_threads = lambda: 1
profiling._SAMPLES_PER_POINT = 2  # beside other tests, more would time their passes no better
gc.set_threshold(20_000)  # at the usual 700, large imports spend much of their time collecting


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A module's tests share fixtures, and two Ray clusters would fight for ports. That long group goes first."""

    def starts_ray(item):
        return item.path.parent.name in ("cluster", "serving", "released")

    for item in items:
        item.add_marker(pytest.mark.xdist_group("ray" if starts_ray(item) else item.nodeid.split("::")[0]))
    items.sort(key=starts_ray, reverse=True)


def pytest_collection_finish():
    gc.freeze()  # or each full collection would spend a second on the modules and the tests themselves


@pytest.fixture(scope="session", autouse=True)
def own_cache_folder(tmp_path_factory):
    """For the descriptions of the tests' models. The hub's cache stays where it is."""
    os.environ.setdefault("HF_HOME", HF_HOME)
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def run(monkeypatch, capsys):
    def run(*arguments):
        """The exit status or message of a `specdec` command, and what it printed."""
        monkeypatch.setattr(sys, "argv", ["specdec", *map(str, arguments)])
        monkeypatch.setattr("specdec.cli.app.show_log", lambda: None)
        with pytest.raises(SystemExit) as caught:
            main()
        return caught.value.code, capsys.readouterr().out

    return run


@pytest.fixture(
    scope="session", params=[(name, one_stream) for name in instruction_sets() for one_stream in (False, True)], ids=str
)
def cpu_kernels(request):
    """Each instruction set that this processor can run, with each layout."""
    name, one_stream = request.param
    return CpuKernels(2, name, one_stream=one_stream)


@pytest.fixture(scope="session")
def verifier(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("verifier"))


@pytest.fixture
def copy(verifier, tmp_path):
    """The tiny verifier, in a folder that a test may change."""
    return Path(shutil.copytree(verifier, tmp_path / "copy"))


@pytest.fixture(scope="session")
def drafter(tmp_path_factory):
    """Right about two times in three."""
    return save_checkpoint(tmp_path_factory.mktemp("drafter"), jitter=0.05)


@pytest.fixture(scope="session")
def roomy(tmp_path_factory):
    """`verifier`, with a context that no test's stream reaches the end of."""
    return save_checkpoint(tmp_path_factory.mktemp("roomy"), max_position_embeddings=100_000)


@pytest.fixture(scope="session")
def engine(verifier, drafter):
    with Engine({"model": verifier, "device": "cpu"}, {"model": drafter, "device": "cpu"}, name="tiny") as engine:
        yield engine


@pytest.fixture(scope="module")
def decoding_in_process():
    """Spares each engine the seconds that a video model's sandboxes take to start."""
    run_in_sandbox = SandboxPool.run

    async def run_here(pool, method, *arguments, **options):
        if pool.server.build_host.func is not MediaDecoder:
            return await run_in_sandbox(pool, method, *arguments, **options)
        return method(decoder_for(*pool.server.build_host.args), *arguments)

    decoder_for = cache(MediaDecoder)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SandboxPool, "run", run_here)
        patch.setattr(Image, "MAX_IMAGE_PIXELS", Image.MAX_IMAGE_PIXELS)  # which a decoder changes
        yield


@pytest.fixture
def free_drafts(monkeypatch):
    """Makes a drafter's reading, its passes and a draft's rows cost nothing, so that trees grow as wide as they may."""
    monkeypatch.setattr(Planner, "_costs_in_seconds", lambda *_: DraftCosts(np.zeros(300)))
    monkeypatch.setattr(Planner, "_saved_by", lambda *_: 0)
    monkeypatch.setattr(Backlogs, "seconds", lambda _, __, rows: np.zeros((2, len(rows))))


@pytest.fixture
def without_graphs(monkeypatch):
    """For a test that watches the Python within a pass."""
    monkeypatch.setattr(ModelRunner, "replay", lambda _, stage, *shape: stage(*shape))


@pytest.fixture
def like_a_gpu(monkeypatch):
    from tests.simulated_gpu import simulate_a_gpu  # imports Triton

    simulate_a_gpu(monkeypatch)


@pytest.fixture(params=["cpu", "like a gpu"])
def either_device(request):
    if request.param != "cpu":
        request.getfixturevalue("like_a_gpu")


@pytest.fixture
def one_round_a_step(monkeypatch):
    """A tiny model would finish a whole reply within a few time slices."""
    monkeypatch.setattr(scheduler, "SLICE_SECONDS", 0)


@pytest.fixture(scope="session")
def text_model(tmp_path_factory):
    """Gives the folder of a checkpoint of `tests.families`, or with `jitter` of a drafter for it."""
    return cache(lambda name, jitter=0: save_family(tmp_path_factory.mktemp("family"), name, jitter=jitter))


@pytest.fixture(scope="session")
def video_model(tmp_path_factory):
    """Gives the folder of a family's checkpoint."""
    return cache(lambda family: save_video_checkpoint(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="session")
def vision_of(video_model):
    return cache(lambda family: load_family(video_model(family)))


@pytest.fixture(params=FAMILIES)
def family(request):
    return request.param


@pytest.fixture(params=FAMILIES + CURRENT_FAMILIES)
def any_family(request):
    return request.param
