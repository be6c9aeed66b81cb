"""Runs Python on this machine, and each call of a CPU kernel on an Arm processor that QEMU emulates.

`guest.cpp` is the Arm side and `host.cpp` this one. So any test, unchanged, can check the Arm kernels.
"""

import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
SETS = ["portable", "neon_dotprod", "neon_i8mm", "neon_bf16"]  # oldest first
NEWEST_CPU = "max,sve=off"  # the kernels use no SVE, which slows QEMU down

needs_tools = pytest.mark.skipif(
    platform.machine() != "x86_64" or not all(map(shutil.which, ["aarch64-linux-gnu-g++", "qemu-aarch64", "cmake"])),
    reason="needs x86-64 with Debian's g++-aarch64-linux-gnu, qemu-user and cmake",
)


def output_of(*command, **options):
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)
    assert result.returncode == 0, result.stdout
    return result.stdout


class Emulator:
    def __init__(self, name, unoptimized=()):
        """The build stays in the checkout, so that the next run compiles only what has changed."""
        self.folder = ROOT / "build" / name
        output_of("cmake", "-S", Path(__file__).parent, "-B", self.folder, f"-DUNOPTIMIZED={';'.join(unoptimized)}")
        output_of("cmake", "--build", self.folder)

    def products_of(self, name):
        """Which of the newer product instructions a set's code has."""
        (compiled,) = (self.folder / f"CMakeFiles/{name}.dir").rglob("*.o")
        assembly = output_of("aarch64-linux-gnu-objdump", "--disassemble", compiled)
        return set(re.findall(r"\t(sdot|smmla|bfdot|bfmmla)\t", assembly))

    def python(self, cpu, *arguments):
        own = {"LD_PRELOAD": f"{self.folder}/host.so", "ARM_GUEST": f"qemu-aarch64 -cpu {cpu} {self.folder}/guest"}
        return output_of(sys.executable, *arguments, cwd=ROOT, env=os.environ | own)

    def run_tests(self, cpu, keywords):
        """Returns the ids of the kernels' and the promise's tests that match, all of which must pass."""
        files = "tests/kernels/test_cpu.py", "tests/kernels/test_packing.py", "tests/engine/test_promise.py"
        report = self.python(cpu, "-m", "pytest", "-x", "-rp", *files, "-k", keywords)
        return [line for line in report.splitlines() if line.startswith("PASSED")]
