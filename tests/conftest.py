import pytest

from specdec.kernels.cpu.backend import CpuKernels, instruction_sets


@pytest.fixture(scope="session", params=instruction_sets())
def cpu_kernels(request):
    """Each instruction set that this processor can run."""
    return CpuKernels(2, request.param)
