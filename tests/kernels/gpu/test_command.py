import io
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from unittest.mock import patch

import pytest

from specdec.bench.gpu import main
from specdec.kernels.cuda.activations import Input

BARE_RUN = """
import runpy, sys
sys.modules.update(dict.fromkeys(["ray", "grpc", "fastapi", "bitsandbytes", "specdec.kernels.cpu"]))
from tests.kernels.gpu.interpreter import choose_the_interpreter
choose_the_interpreter()
runpy.run_module("specdec.bench.gpu", run_name="__main__")
"""


def run(*arguments):
    with redirect_stdout(io.StringIO()) as output:
        return main(arguments), output.getvalue()


def test_the_tiny_run_needs_neither_ray_nor_the_cpu_kernels(pytestconfig):
    output = subprocess.check_output([sys.executable, "-c", BARE_RUN, "--tiny"], cwd=pytestconfig.rootpath, text=True)
    for line in ("ok: attention", "ok: logits in bf16", "ok: replies", "| tiny gate_up | 2 |", "cached 140", "| top-p"):
        assert line in output
    for line in (
        "| Gated DeltaNet | 4 |",
        "| 1 of 2 experts",
        "| a tower's",
        "| a chain of 3 | 2 |",
        "| 28 x 28 | 1 |",
    ):
        assert line in output


@pytest.mark.usefixtures("interpreter")
def test_a_kernel_that_depends_on_the_row_count_fails_the_run():
    with patch("specdec.kernels.cuda.linear.Input", lambda x, *rest: Input(x + len(x) / 64, *rest)):
        status, output = run("--tiny", "--only", "kernels", "logits")
    assert status == 1
    for line in ("FAILED: linear in bf16 (", "FAILED: linear in bf16: rows alone", "Failed: kernels, logits."):
        assert line in output


@pytest.mark.usefixtures("interpreter")
def test_the_interpreter_is_refused_real_sizes():
    with redirect_stderr(io.StringIO()) as errors, pytest.raises(SystemExit):
        run()
    assert "add --tiny" in errors.getvalue()
