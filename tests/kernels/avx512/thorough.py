"""`make test-avx512`: the AVX-512 and AMX kernels on any processor with AVX2, with their instructions in software."""

from pathlib import Path

import pytest

from tests.kernels.emulation import Emulator


@pytest.fixture(scope="module")
def emulator():
    return Emulator(Path(__file__).parent, "avx512")


@pytest.mark.parametrize("keywords", ["avx512_no_vnni", "avx512 and not avx512_", "avx512_bf16", "amx"])
def test_a_set_matches_the_reference_and_keeps_the_promise(emulator, keywords):
    emulator.check_thoroughly(keywords)
