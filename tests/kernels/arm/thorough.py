"""`make test-arm`: every Arm set as it is shipped, on the oldest emulated processor that runs it."""

import pytest

from tests.kernels.arm.emulator import NEWEST_CPU, SETS, ArmEmulator


@pytest.fixture(scope="module")
def emulator():
    return ArmEmulator("arm")


def test_each_set_adds_its_own_products(emulator):
    assert list(map(emulator.products_of, SETS[:3])) == [set(), {"sdot"}, {"sdot", "smmla"}]


@pytest.mark.parametrize(
    ("name", "cpu"), list(zip(SETS, ["cortex-a72", "neoverse-n1", NEWEST_CPU, NEWEST_CPU], strict=True))
)
def test_a_set_matches_the_reference_and_keeps_the_promise(emulator, name, cpu):
    emulator.check_thoroughly(name, ARM_GUEST=emulator.guest_on(cpu))
