"""Runs Python with a library, `host.so`, that puts another processor's instruction sets in place of this one's."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def output_of(*command, **options):
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)
    assert result.returncode == 0, result.stdout
    return result.stdout


class Emulator:
    def __init__(self, sources, name, *definitions):
        """The build stays in the checkout, so that the next run compiles only what has changed."""
        self.folder = ROOT / "build" / name
        output_of("cmake", "-S", sources, "-B", self.folder, *definitions)
        output_of("cmake", "--build", self.folder)

    def python(self, *arguments, **variables):
        variables |= {"LD_PRELOAD": f"{self.folder}/host.so"}
        return output_of(sys.executable, *arguments, cwd=ROOT, env=os.environ | variables)

    def run_tests(self, keywords, **variables):
        """Returns the ids of the kernels' and the promise's tests that match, all of which must pass."""
        files = "tests/kernels/test_cpu.py", "tests/kernels/test_packing.py", "tests/engine/test_promise.py"
        report = self.python("-m", "pytest", "-x", "-rp", *files, "-k", keywords, **variables)
        return [line for line in report.splitlines() if line.startswith("PASSED")]

    def check_thoroughly(self, keywords, **variables):
        engine = "(llama-bf16 or llama-w4a8) and (test_chains_change_nothing or test_the_prefill_chunk_changes_nothing)"
        passed = self.run_tests(f"{keywords} and (not test_promise or {engine})", **variables)
        assert len(passed) > 600
        assert any("test_promise" in line for line in passed)
