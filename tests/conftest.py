import pytest

from specdec import Engine
from specdec.engine.controller import Controller
from specdec.kernels.cpu.backend import CpuKernels, instruction_sets
from specdec.proposers.tree import Prices
from tests.checkpoints import save_checkpoint


@pytest.fixture(scope="session", params=instruction_sets())
def cpu_kernels(request):
    """Each instruction set that this processor can run."""
    return CpuKernels(2, request.param)


@pytest.fixture(scope="session")
def verifier(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("verifier"))


@pytest.fixture(scope="session")
def drafter(tmp_path_factory):
    """Right about two times in three."""
    return save_checkpoint(tmp_path_factory.mktemp("drafter"), jitter=0.05)


@pytest.fixture(scope="session")
def engine(verifier, drafter):
    with Engine({"model": verifier, "device": "cpu"}, {"model": drafter, "device": "cpu"}, name="tiny") as engine:
        yield engine


@pytest.fixture
def free_drafts(monkeypatch):
    """Makes drafting cost nothing, so that trees grow as wide as they may."""
    monkeypatch.setattr(Controller, "_prices", lambda *_: Prices([0] * 300, 0, 0))
