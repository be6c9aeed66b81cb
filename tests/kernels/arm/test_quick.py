"""The Arm kernels under QEMU, in about a minute and a half. `thorough.py` has the rest."""

from collections import defaultdict
from typing import get_args

import pytest

from specdec.config import InstructionSet
from tests.kernels.arm.emulator import NEWEST_CPU, SETS, ArmEmulator, needs_tools

pytestmark = needs_tools


@pytest.fixture(scope="module")
def emulator():
    """The newest set has nearly all of the Arm code, so it alone is compiled as it is shipped."""
    return ArmEmulator("arm-quick", unoptimized=SETS[:-1])


@pytest.mark.parametrize(("cpu", "count"), [("cortex-a72", 1), ("neoverse-n1", 2), ("max", 4)])
def test_a_processor_gets_the_sets_that_it_can_run(emulator, cpu, count):
    script = "import _specdec_cpu; print(*_specdec_cpu.instruction_sets())"
    names = emulator.python("-c", script, ARM_GUEST=emulator.guest_on(cpu)).split()
    assert names == SETS[:count][::-1]
    assert set(names) <= set(get_args(InstructionSet))


def test_the_newest_set_uses_every_product(emulator):
    assert emulator.products_of("neon_bf16") == {"sdot", "smmla", "bfdot", "bfmmla"}


def test_the_linker_gives_no_set_a_newer_ones_copy_of_a_function(emulator):
    """The map lists under each symbol the file whose copy was kept, and then the other files that name it."""
    ages = defaultdict(list)
    for line in (emulator.folder / "guest.map").read_text().partition("Cross Reference Table")[2].splitlines():
        if not line.startswith(" "):
            symbol = line
        ages[symbol].append(next((age for age, name in enumerate(SETS) if f"/{name}.dir/" in line), 0))
    shared = {symbol: found for symbol, found in ages.items() if any(found) and "::kernels " not in symbol}
    assert sum(len(set(found)) > 1 for found in shared.values()) > 10
    assert [symbol for symbol, found in shared.items() if found[0] > min(found)] == []


def test_the_kernels_match_the_reference_and_keep_the_promise(emulator):
    newest = "neon_bf16 and True and not unmasked and not attention_gives_a"
    every_set = "test_linear_matches_the_reference and False and 13-96-576"
    engine = "test_chains_change_nothing and llama-bf16-neon_bf16-colocated"
    keywords = f"({newest}) or ({every_set}) or ({engine})"
    passed = "\n".join(emulator.run_tests(keywords, ARM_GUEST=emulator.guest_on(NEWEST_CPU)))
    for word in *SETS, "row_invariant", "bits_of_plain_decoding", "test_chains_change_nothing":
        assert word in passed
