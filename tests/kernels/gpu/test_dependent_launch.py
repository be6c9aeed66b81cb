import pytest
import torch

from specdec.kernels.cuda import dependent_launch, elementwise
from tests.kernels.gpu.compiler import compiled_for


@pytest.mark.parametrize(("capability", "is_used"), [(80, False), (90, False), (90, True)])
def test_a_kernel_waits_wherever_it_could_start_early(capability, is_used):
    with compiled_for(capability) as binaries, dependent_launch.forced(is_used):
        elementwise.soft_cap(torch.empty(1, 32, device="meta"), 30)
    (binary,) = binaries
    assert binary.launches_early == is_used
    assert ("griddepcontrol.wait" in binary.ptx) == (capability == 90)
