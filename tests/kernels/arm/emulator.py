"""Runs Python on this machine, and each call of a CPU kernel on an Arm processor that QEMU emulates.

`guest.cpp` is the Arm side and `host.cpp` this one. So any test, unchanged, can check the Arm kernels.
"""

import platform
import re
import shutil
from pathlib import Path

import pytest

from tests.kernels.emulation import Emulator, output_of

SETS = ["portable", "neon_dotprod", "neon_i8mm", "neon_bf16"]  # oldest first
NEWEST_CPU = "max,sve=off"  # the kernels use no SVE, which slows QEMU down

needs_tools = pytest.mark.skipif(
    platform.machine() != "x86_64" or not all(map(shutil.which, ["aarch64-linux-gnu-g++", "qemu-aarch64", "cmake"])),
    reason="needs x86-64 with Debian's g++-aarch64-linux-gnu, qemu-user and cmake",
)


class ArmEmulator(Emulator):
    def __init__(self, name, unoptimized=()):
        super().__init__(Path(__file__).parent, name, f"-DUNOPTIMIZED={';'.join(unoptimized)}")

    def products_of(self, name):
        """Which of the newer product instructions a set's code has."""
        (compiled,) = (self.folder / f"CMakeFiles/{name}.dir").rglob("*.o")
        assembly = output_of("aarch64-linux-gnu-objdump", "--disassemble", compiled)
        return set(re.findall(r"\t(sdot|smmla|bfdot|bfmmla)\t", assembly))

    def guest_on(self, cpu):
        return f"qemu-aarch64 -cpu {cpu} {self.folder}/guest"
