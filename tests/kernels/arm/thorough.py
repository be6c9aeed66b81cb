"""`make test-arm`: every Arm set as it is shipped, on the oldest emulated processor that runs it."""

import pytest

from tests.kernels.arm.emulator import NEWEST_CPU, SETS, Emulator


@pytest.fixture(scope="module")
def emulator():
    return Emulator("arm")


def test_each_set_adds_its_own_products(emulator):
    assert list(map(emulator.products_of, SETS[:3])) == [set(), {"sdot"}, {"sdot", "smmla"}]


@pytest.mark.parametrize(
    ("name", "cpu"), list(zip(SETS, ["cortex-a72", "neoverse-n1", NEWEST_CPU, NEWEST_CPU], strict=True))
)
def test_a_set_matches_the_reference_and_keeps_the_promise(emulator, name, cpu):
    engine = "(llama-bf16 or llama-w4a8) and (test_chains_change_nothing or test_the_prefill_chunk_changes_nothing)"
    passed = emulator.run_tests(cpu, f"{name} and (not test_promise or {engine})")
    assert len(passed) > 600
    assert any("test_promise" in line for line in passed)
